//! In sampling, seeds, choices and logprobs.

use serde_json::{Value, json};

use super::*;
use crate::tests::hop::Hop;

fn entries(hop: &mut Hop, change: fn(&mut Value)) -> &mut Hop {
    hop.list(ENTRIES, |entries| entries.iter_mut().for_each(change))
}

fn alternatives(entry: &mut Value) -> &mut Vec<Value> {
    entry["top_logprobs"].as_array_mut().unwrap()
}

fn each_score(entry: &mut Value, change: fn(f64) -> f64) {
    let apply = |token: &mut Value| token["logprob"] = json!(token["logprob"].as_f64().map(change));
    apply(entry);
    alternatives(entry).iter_mut().for_each(apply);
}

pub const FAULTS: Faults = &[
    ("sampling.greedy", |h| {
        h.chat()
            .is("temperature", 0)
            .is("logprobs", Value::Null)
            .only(|h| h.previous.raw == h.asked.raw)
            .set("temperature", 1)
    }),
    ("sampling.likeliest", |h| {
        h.chat().is("temperature", 0).has("logprobs").set("temperature", 1).set("seed", 1)
    }),
    ("sampling.temperature", |h| h.chat().is("temperature", 1.8).set("temperature", 0)),
    ("sampling.tiny_temperature", |h| h.is("temperature", 1e-7).set("temperature", 1)),
    ("sampling.top_p", |h| h.is("top_p", 1e-9).ignore("top_p")),
    ("sampling.top_k", |h| h.is("top_k", 1).set("top_k", 2)),
    ("sampling.top_k_rank", |h| h.is("top_k", 2).set("top_k", 3)),
    ("sampling.min_p", |h| h.ignore("min_p")),
    ("sampling.frequency_penalty", |h| h.ignore("frequency_penalty")),
    ("sampling.presence_penalty", |h| {
        h.is("temperature", 0).when(|body| body["presence_penalty"] != 3).ignore("presence_penalty")
    }),
    ("sampling.repetition_penalty", |h| h.ignore("repetition_penalty")),
    ("sampling.logit_bias", |h| h.is("logit_bias", json!({"75": 100})).set("logit_bias", json!({"70": 100}))),
    ("sampling.logit_bias_size", |h| h.mentions("\"75\":40").set("logit_bias", json!({"75": 100}))),
    ("defaults.temperature", |h| h.assume("temperature", 0.8)),
    ("defaults.top_p", |h| h.assume("top_p", 0.9)),
    ("defaults.top_k", |h| h.assume("top_k", 5)),
    ("defaults.min_p", |h| h.assume("min_p", 0.05)),
    ("defaults.frequency_penalty", |h| h.assume("frequency_penalty", 0.3)),
    ("defaults.presence_penalty", |h| h.assume("presence_penalty", 0.5)),
    ("defaults.repetition_penalty", |h| h.assume("repetition_penalty", 1.1)),
    ("seed.repeats", |h| h.chat().is("n", Value::Null).is("seed", 7).ignore("seed")),
    ("seed.zero", |h| h.is("seed", 0).ignore("seed")),
    ("seed.negative", |h| h.is("seed", -1).ignore("seed")),
    ("seed.large", |h| h.when(|body| body["seed"].as_u64() > Some(1 << 32)).refuse(500)),
    ("seed.completions", |h| h.raw().ignore("seed")),
    ("seed.choices", |h| h.has("n").ignore("seed")),
    ("seed.differs", |h| h.has("seed").set("seed", 1)),
    ("seed.absent", |h| h.assume("seed", 0)),
    ("n.count", |h| h.chat().is("n", 2).ignore("n")),
    ("n.completions", |h| h.raw().put("/choices/1/index", 0)),
    ("n.greedy", |h| {
        h.whole().is("stop", Value::Null).is("temperature", 0).put("/choices/1/message/content", "")
    }),
    ("n.independent", |h| {
        h.chat().has("n").has("seed").list("/choices", |all| all[1]["message"] = all[0]["message"].clone())
    }),
    ("n.streamed", |h| h.streamed().has("n").objects(|all| drop(all.remove(all.len() - 2)))),
    ("n.role", |h| {
        h.streamed().edit("/choices/0", |choice| {
            if choice["index"] == 1 && choice["delta"]["role"].is_string() {
                choice["delta"] = json!({})
            }
        })
    }),
    ("n.stop", |h| h.has("stop").reword("/choices/1/message/content", |text| format!("{text} and on"))),
    ("n.logprobs", |h| h.has("n").put("/choices/1/logprobs", Value::Null)),
    ("n.usage", |h| {
        h.has("n")
            .edit("/usage/prompt_tokens", |tokens| *tokens = json!(tokens.as_u64().map(|tokens| 2 * tokens)))
    }),
    ("logprobs.shape", |h| entries(h, |entry| entry["bytes"] = json!("text"))),
    ("logprobs.not_asked", |h| h.chat().set("logprobs", true)),
    ("logprobs.count", |h| {
        h.list(ENTRIES, |all| {
            all.push(json!({"token": "</s>", "logprob": -1, "bytes": null, "top_logprobs": []}))
        })
    }),
    ("logprobs.text", |h| h.is("temperature", 0).list(ENTRIES, |all| all.reverse())),
    ("logprobs.sampled", |h| {
        entries(h.is("top_logprobs", 5), |entry| {
            ["token", "bytes", "logprob"]
                .iter()
                .for_each(|name| entry[name] = entry["top_logprobs"][0][name].clone())
        })
    }),
    ("logprobs.range", |h| entries(h, |entry| each_score(entry, |score| score + 10.0))),
    ("logprobs.top_count", |h| h.is("top_logprobs", 3).set("top_logprobs", 4)),
    ("logprobs.top_absent", |h| h.is("logprobs", true).assume("top_logprobs", 20)),
    ("logprobs.top_order", |h| {
        entries(h.is("top_logprobs", 5), |entry| {
            alternatives(entry).rchunks_mut(2).take(1).for_each(<[_]>::reverse)
        })
    }),
    ("logprobs.top_agrees", |h| {
        entries(h, |entry| entry["logprob"] = json!(entry["logprob"].as_f64().map(|score| score + 0.1)))
    }),
    ("logprobs.finite", |h| {
        h.is("top_k", 1).put("/choices/0/logprobs/content/0/top_logprobs/1/logprob", Value::Null)
    }),
    ("logprobs.raw", |h| entries(h.is("temperature", 0.5), |entry| each_score(entry, |score| 4.0 * score))),
    ("logprobs.neutral", |h| {
        h.is("logprobs", true).content("user", |content| *content = json!("Another prompt"))
    }),
    ("logprobs.completions", |h| {
        h.raw().is("echo", Value::Null).remove("/choices/0/logprobs/token_logprobs")
    }),
    ("logprobs.completion_text", |h| h.raw().has("logprobs").reword(TEXT, |text| text.trim_start().into())),
    ("logprobs.offsets", |h| h.add("/choices/0/logprobs/text_offset/2", 1.0)),
];
