//! In where a reply ends: limits, stop strings, the context, and hanging up.

use serde_json::{Value, json};

use super::*;
use crate::tests::hop::Hop;
use crate::tests::proxy::Mishap::*;
use crate::tests::proxy::Quirk::*;
use crate::tests::toy::model::WORDS;
use crate::wire::{items, text};

fn stop(body: &Value) -> &str {
    text(&body["stop"][0])
}

fn too_long(hop: &mut Hop) -> &mut Hop {
    hop.came("/error/code", "context_length_exceeded")
}

pub const FAULTS: Faults = &[
    ("length.max_tokens", |h| h.chat().is("max_tokens", 3).set("max_tokens", 4)),
    ("length.completions", |h| {
        h.raw().is("max_tokens", 3).set("max_tokens", 12).put("/usage/completion_tokens", 3)
    }),
    ("length.max_completion_tokens", |h| h.ignore("max_completion_tokens")),
    ("length.one_token", |h| h.chat().is("tools", Value::Null).is("max_tokens", 1).set("max_tokens", 2)),
    ("length.finish_reason", |h| h.chat().whole().came(FINISH, "length").put(FINISH, "stop")),
    ("length.no_default", |h| h.chat().is("max_completion_tokens", Value::Null).assume("max_tokens", 128)),
    ("length.end", |h| h.is("stop", Value::Null).came(FINISH, "stop").put(FINISH, "eos_token")),
    ("length.end_token", |h| {
        h.mentions("Say yes").came(FINISH, "stop").reword(CONTENT, |text| format!("{text}</s>"))
    }),
    ("length.min_tokens", |h| h.ignore("min_tokens")),
    ("length.ignore_eos", |h| h.ignore("ignore_eos")),
    ("stop.string", |h| h.chat().when(|body| body["stop"].is_string()).ignore("stop")),
    ("stop.completions", |h| {
        h.raw().has("stop").then(|h| {
            let stop = text(&h.asked.json["stop"]).to_owned();
            h.reword(TEXT, |text| format!("{text}{stop}"));
        })
    }),
    ("stop.finish_reason", |h| h.has("stop").whole().put(FINISH, "stop_sequence")),
    ("stop.earliest", |h| {
        h.when(|body| items(&body["stop"]).len() == 2).request(|body| body["stop"] = body["stop"][0].take())
    }),
    ("stop.across_tokens", |h| h.whole().when(|body| stop(body).trim_start().contains(' ')).ignore("stop")),
    ("stop.streamed", |h| {
        h.streamed().has("stop").came(FINISH, "stop").then(|h| {
            let start = String::from_iter(stop(&h.asked.json).chars().take(1));
            h.objects(|all| {
                all.iter_mut()
                    .rev()
                    .skip(1)
                    .take(1)
                    .for_each(|last| last["choices"][0]["delta"]["content"] = json!(start))
            });
        })
    }),
    ("stop.inside_token", |h| {
        h.when(|body| {
            items(&body["stop"]).len() == 1
                && WORDS.iter().any(|word| word[1..word.len() - 1].contains(stop(body)))
        })
        .ignore("stop")
    }),
    ("stop.at_start", |h| h.has("stop").came(CONTENT, "").then(|h| h.answer = None).ignore("stop")),
    ("stop.released", |h| {
        h.streamed().has("stop").came(FINISH, "length").objects(|all| drop(all.remove(all.len() - 3)))
    }),
    ("stop.prompt", |h| h.raw().has("stop").when(|body| body["prompt"] == stop(body)).set("max_tokens", 0)),
    ("stop.literal", |h| h.when(|body| stop(body) == ".+").set("stop", " ")),
    ("stop.case", |h| {
        h.when(|body| stop(body).chars().all(|c| !c.is_lowercase()) && !stop(body).is_empty())
            .request(|body| body["stop"] = stop(body).to_lowercase().into())
    }),
    ("stop.many", |h| {
        h.when(|body| items(&body["stop"]).len() > 4)
            .request(|body| body["stop"] = items(&body["stop"])[..4].into())
    }),
    ("stop.usage", |h| h.has("stop").put("/usage/completion_tokens", 12)),
    ("stop.token_ids", |h| h.is("stop_token_ids", [70]).ignore("stop_token_ids")),
    ("context.chat", |h| too_long(h.chat().whole().when(|body| body["messages"][1].is_null())).overlook()),
    ("context.history", |h| {
        too_long(h.when(|body| body["messages"][2].is_object()))
            .then(|h| h.answer = None)
            .messages(|all| drop(all.drain(..2)))
    }),
    ("context.completions", |h| too_long(h.raw()).overlook()),
    ("context.streamed", |h| {
        too_long(h.streamed()).reply(|answer| (answer.status, answer.is_events) = (200, true))
    }),
    ("context.code", |h| too_long(h).put("/error/code", "bad_request")),
    ("context.message", |h| too_long(h.chat()).put("/error/message", "too long")),
    ("context.large_limit", |h| h.when(|body| body["max_tokens"].as_u64() > Some(400)).refuse(400)),
    ("context.full", |h| h.came("/usage/total_tokens", 400).add("/usage/completion_tokens", 18.0)),
    ("cancel.neighbour", |h| h.streamed().is("max_tokens", 12).quirk(UpsetBy(LeftMidStream))),
    ("cancel.mid_stream", |h| h.only(|h| h.others > 0).quirk(WorksOnAfter(LeftMidStream))),
    ("cancel.early", |h| h.quirk(WorksOnAfter(LeftEarly))),
    ("cancel.unstreamed", |h| h.quirk(WorksOnAfter(LeftUnstreamed))),
    ("cancel.many", |h| {
        h.only(|h| h.mishaps.iter().filter(|mishap| **mishap == LeftMidStream).count() > 40).refuse(429)
    }),
    ("isolation.bad_neighbour", |h| h.quirk(UpsetBy(Refusal))),
];
