//! In the shape of replies, streams and counts.

use serde_json::{Value, json};

use super::*;
use crate::tests::proxy::Quirk;
use crate::wire::{MODELS, text};

pub const FAULTS: Faults = &[
    ("models.shape", |h| h.at(MODELS).remove("/data/0/owned_by")),
    ("models.listed", |h| h.at(MODELS).put("/data/0/id", "another")),
    ("models.retrieve", |h| h.at("/v1/models/toy").put("/id", "another")),
    ("models.unknown", |h| h.at("/v1/models/absent").refuse(500)),
    ("chat.shape", |h| h.chat().whole().put("/object", "chat")),
    ("chat.nulls", |h| h.remove("/choices/0/message/refusal")),
    ("chat.content_type", |h| h.chat().whole().gave(200).header("content-type", "text/plain")),
    ("chat.unique_id", |h| h.chat().whole().put("/id", "chatcmpl-1")),
    ("chat.created", |h| h.chat().put("/created", 1_700_000_000_000u64)),
    ("chat.model", |h| h.chat().put("/model", "gpt-3.5-turbo")),
    ("chat.one_choice", |h| h.chat().whole().is("n", Value::Null).put("/choices/0/index", 1)),
    ("chat.null_fields", |h| h.mentions("\"stop\":null").refuse(400)),
    ("chat.hints", |h| h.has("user").set("temperature", 2)),
    ("chat.unknown_fields", |h| h.has("num_ctx").refuse(500)),
    ("chat.template_kwargs", |h| {
        h.has("chat_template_kwargs")
            .request(|body| body["messages"] = body["chat_template_kwargs"]["messages"].take())
    }),
    ("chat.large_body", |h| {
        h.only(|h| h.asked.raw.as_ref().is_some_and(|raw| raw.len() > 2 << 20))
            .refuse(413)
            .put("", "too large")
    }),
    ("chat.audio", |h| h.ignore("audio")),
    ("completions.shape", |h| h.raw().whole().put("/object", "completion")),
    ("completions.nulls", |h| h.raw().whole().is("logprobs", Value::Null).remove("/choices/0/logprobs")),
    ("completions.raw", |h| h.raw().is("prompt", "a").set("prompt", "<user>a<assistant>")),
    ("completions.default_length", |h| h.raw().assume("max_tokens", 100)),
    ("completions.zero_tokens", |h| h.raw().is("max_tokens", 0).set("max_tokens", 1)),
    ("completions.prompt_list", |h| {
        h.when(|body| body["prompt"][1].is_string()).put("/choices/0/index", 1).put("/choices/1/index", 0)
    }),
    ("completions.token_ids", |h| {
        h.when(|body| body["prompt"][0] == 70)
            .request(|body| body["prompt"] = body["prompt"].to_string().into())
    }),
    ("completions.echo", |h| h.whole().is("logprobs", Value::Null).ignore("echo")),
    ("completions.echo_streamed", |h| h.streamed().ignore("echo")),
    ("completions.echo_logprobs", |h| {
        h.has("echo").only(|h| h.previous.raw == h.asked.raw).remove("/choices/0/logprobs/token_logprobs/3")
    }),
    ("completions.suffix", |h| h.ignore("suffix")),
    ("stream.content_type", |h| h.chat().streamed().gave(200).header("content-type", "application/json")),
    ("stream.framing", |h| h.chat().streamed().objects(|all| all.insert(1, json!("ping")))),
    ("stream.done", |h| h.chat().streamed().objects(|all| drop(all.pop()))),
    ("stream.shape", |h| h.chat().streamed().put("/object", "chat.completion")),
    ("stream.nulls", |h| {
        h.chat()
            .streamed()
            .objects(|all| drop(all[0]["choices"][0].as_object_mut().unwrap().remove("finish_reason")))
    }),
    ("stream.role", |h| h.is("tools", Value::Null).is("n", Value::Null).remove("/choices/0/delta/role")),
    ("stream.role_once", |h| {
        h.chat().streamed().objects(|all| all[1]["choices"][0]["delta"]["role"] = json!("assistant"))
    }),
    ("stream.one_id", |h| h.chat().streamed().objects(|all| all[1]["id"] = json!("another"))),
    ("stream.one_finish", |h| {
        h.chat()
            .streamed()
            .is("tools", Value::Null)
            .objects(|all| all.insert(all.len() - 1, all[all.len() - 2].clone()))
    }),
    ("stream.finish_last", |h| {
        h.chat().streamed().objects(|all| all[1..].rchunks_mut(3).take(1).for_each(|end| end.swap(0, 1)))
    }),
    ("stream.unbuffered", |h| h.when(|body| body["max_tokens"].as_u64() < Some(100)).quirk(Quirk::Buffered)),
    ("stream.off", |h| h.chat().is("stream", false).set("stream", true)),
    ("stream.completion_shape", |h| h.raw().streamed().remove("/model")),
    ("stream.completion_done", |h| h.raw().streamed().objects(|all| drop(all.pop()))),
    ("parity.chat_text", |h| h.chat().streamed().objects(|all| all[1]["choices"][0]["delta"] = json!({}))),
    ("parity.completion_text", |h| h.raw().streamed().reword(TEXT, |text| text.trim_start().into())),
    ("parity.finish_reason", |h| {
        h.chat().streamed().edit(FINISH, |finish| {
            if finish == "length" {
                *finish = json!("stop")
            }
        })
    }),
    ("parity.usage", |h| h.chat().streamed().add("/usage/prompt_tokens", 1.0)),
    ("parity.logprobs", |h| h.chat().streamed().ignore("logprobs")),
    ("parity.seeded", |h| h.streamed().has("seed").set("seed", 99)),
    ("usage.present", |h| h.chat().whole().remove("/usage")),
    ("usage.total", |h| h.add("/usage/total_tokens", 1.0)),
    ("usage.output", |h| {
        h.chat().is("max_tokens", 12).add("/usage/completion_tokens", -1.0).add("/usage/total_tokens", -1.0)
    }),
    ("usage.prompt", |h| h.chat().mentions("Hello the the").add("/usage/prompt_tokens", -15.0)),
    ("usage.cached_prompt", |h| {
        h.chat()
            .only(|h| h.previous.raw == h.asked.raw)
            .mentions(" a a a")
            .put("/usage/prompt_tokens", 1)
            .remove("/usage/prompt_tokens_details")
    }),
    ("usage.cached_tokens", |h| h.add("/usage/prompt_tokens_details/cached_tokens", 16.0)),
    ("usage.prompt_list", |h| h.when(|body| body["prompt"][1].is_string()).put("/usage/prompt_tokens", 3)),
    ("usage.chunk", |h| h.chat().ignore("stream_options")),
    ("usage.completion_chunk", |h| h.raw().ignore("stream_options")),
    ("usage.one_chunk", |h| {
        h.has("stream_options").objects(|all| all[0]["usage"] = all[all.len() - 2]["usage"].clone())
    }),
    ("usage.not_asked", |h| h.streamed().set("stream_options", json!({"include_usage": true}))),
    ("isolation.crowd", |h| h.only(|h| h.others > 5).set("temperature", 1.5)),
    ("isolation.limits", |h| {
        h.only(|h| h.others > 0 && h.previous.json["messages"] == h.asked.json["messages"])
            .then(|h| h.asked.json["max_tokens"] = h.previous.json["max_tokens"].clone())
    }),
    ("isolation.streams", |h| h.streamed().only(|h| h.others > 0).put("/id", "shared")),
    ("isolation.settings", |h| {
        h.only(|h| h.previous.json["logit_bias"]["70"] == 100).assume("logit_bias", json!({"70": 100}))
    }),
    ("isolation.prefix", |h| {
        h.mentions("Now count")
            .only(|h| text(&h.previous.json["messages"][0]["content"]).ends_with("on it?"))
            .then(|h| h.asked = h.previous.clone())
    }),
    ("isolation.tenants", |h| {
        h.only(|h| h.asked.key.as_deref() == Some("second-secret"))
            .then(|h| h.asked.key = h.previous.key.clone())
    }),
];
