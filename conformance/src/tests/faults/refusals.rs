//! In what is refused, and how.

use serde_json::{Value, json};

use super::*;
use crate::tests::hop::Hop;
use crate::tests::toy::KEYS;
use crate::wire::Key;

fn admit(hop: &mut Hop) -> &mut Hop {
    hop.then(|hop| hop.asked.key = Some(KEYS[0].into()))
}

pub const FAULTS: Faults = &[
    ("auth.missing_key", |h| admit(h.chat().only(|h| h.asked.key.is_none()))),
    ("auth.wrong_key", |h| admit(h.only(|h| h.asked.key.as_deref() == Some(Key::WRONG)))),
    ("auth.shape", |h| h.gave(401).put("", json!({"error": "Unauthorized"}))),
    ("auth.secret", |h| h.gave(401).put("/error/message", format!("{} is wrong", Key::WRONG))),
    ("auth.other_routes", |h| admit(h.at("/invocations"))),
    ("errors.shape", |h| h.gave(400).came("/error/code", Value::Null).put("/error/code", 400)),
    ("errors.nulls", |h| h.remove("/error/param")),
    ("errors.content_type", |h| h.gave(400).header("content-type", "text/plain")),
    ("errors.names_field", |h| {
        h.gave(400).came("/error/code", Value::Null).put("/error/message", "type must be number")
    }),
    ("errors.streamed", |h| {
        h.streamed().is("temperature", "hot").reply(|answer| (answer.status, answer.is_events) = (200, true))
    }),
    ("errors.malformed_json", |h| h.only(|h| h.asked.raw.is_some() && h.asked.json.is_null()).refuse(500)),
    ("errors.not_an_object", |h| h.when(Value::is_array).refuse(500)),
    ("errors.no_messages", |h| h.chat().has("model").is("messages", Value::Null).refuse(500)),
    ("errors.empty_messages", |h| h.is("messages", json!([])).overlook()),
    ("errors.unknown_role", |h| h.mentions("stoker").overlook()),
    ("errors.content", |h| {
        h.content("user", |content| {
            if content.is_number() {
                *content = content.to_string().into()
            }
        })
    }),
    ("errors.wrong_type", |h| h.is("top_p", "high").ignore("top_p")),
    ("errors.temperature", |h| h.is("temperature", -1).set("temperature", 0)),
    ("errors.top_p", |h| h.is("top_p", 1.5).set("top_p", 1)),
    ("errors.penalty", |h| h.is("presence_penalty", 3).set("presence_penalty", 2)),
    ("errors.n", |h| h.is("n", 0).set("n", 1)),
    ("errors.top_logprobs", |h| h.is("top_logprobs", -2).set("top_logprobs", 0)),
    ("errors.max_tokens", |h| h.is("max_tokens", -5).ignore("max_tokens")),
    ("errors.unknown_model", |h| h.set("model", "toy")),
    ("errors.unknown_route", |h| h.at("/v1/no-such-route").put("", "404 page not found")),
    ("errors.wrong_method", |h| h.chat().only(|h| h.asked.raw.is_none()).refuse(500)),
    ("errors.empty_prompt", |h| h.is("prompt", json!([])).overlook()),
    ("errors.prompt_id", |h| h.raw().mentions("99999999").refuse(500)),
    ("errors.bias_id", |h| h.mentions("\"99999999\"").ignore("logit_bias")),
    ("errors.stop_id", |h| h.is("stop_token_ids", [99_999_999]).ignore("stop_token_ids")),
];
