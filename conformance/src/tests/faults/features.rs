//! In tools, structured output, embeddings and the other APIs.

use serde_json::{Value, json};

use super::*;
use crate::tests::hop::Hop;
use crate::wire::EMBEDDINGS;

const CALL: &str = "/choices/0/message/tool_calls/0";
const PIECE: &str = "/choices/0/delta/tool_calls/0";

/// The server overlooks `keyword`, and the model writes `value`.
fn overlooking<'a>(hop: &'a mut Hop, keyword: &str, value: Value) -> &'a mut Hop {
    hop.mentions(keyword).put(CONTENT, json!({"zq": value}).to_string())
}

fn parameters(hop: &mut Hop, change: fn(&mut Value)) -> &mut Hop {
    hop.at("/generate").request(|body| change(&mut body["parameters"]))
}

pub const FAULTS: Faults = &[
    ("tools.prompt", |h| h.has("tools").add("/usage/prompt_tokens", -2.0)),
    ("tools.required", |h| h.is("tool_choice", "required").set("tool_choice", "none").put(FINISH, "stop")),
    ("tools.named", |h| {
        h.when(|body| body["tool_choice"]["function"]["name"] == "lamp").set("tool_choice", "required")
    }),
    ("tools.none", |h| h.is("tool_choice", "none").ignore("tool_choice")),
    ("tools.unknown_choice", |h| h.mentions("\"absent\"").ignore("tool_choice")),
    ("tools.shape", |h| h.edit(CALL, |call| call["type"] = json!("tool"))),
    ("tools.finish_reason", |h| h.whole().came(FINISH, "tool_calls").put(FINISH, "stop")),
    ("tools.arguments", |h| {
        h.edit(CALL, |call| call["function"]["arguments"] = json!("{\"colour\":\"blue\"}"))
    }),
    ("tools.unique_ids", |h| h.edit(CALL, |call| call["id"] = json!("call_0"))),
    ("tools.single", |h| h.ignore("parallel_tool_calls")),
    ("tools.round_trip", |h| h.mentions("\"refusal\"").refuse(400)),
    ("tools.parsed", |h| {
        h.has("tools")
            .streamed()
            .assume("tool_choice", "none")
            .put(DELTA, "<tool_call>{\"name\":\"lamp\"}</tool_call>")
    }),
    ("tools.streamed_role", |h| h.has("tools").remove("/choices/0/delta/role")),
    ("tools.streamed_opening", |h| {
        h.edit(PIECE, |piece| {
            if piece["index"] == 1 {
                piece["id"] = Value::Null
            }
        })
    }),
    ("tools.streamed_indexes", |h| h.add("/choices/0/delta/tool_calls/0/index", 1.0)),
    ("tools.streamed_arguments", |h| {
        h.edit(PIECE, |piece| {
            if piece["id"].is_string() {
                piece["function"]["arguments"] = json!("")
            }
        })
    }),
    ("tools.streamed_finish", |h| {
        h.has("tool_choice").streamed().edit(FINISH, |finish| {
            if finish == "tool_calls" {
                *finish = json!("stop")
            }
        })
    }),
    ("structured.text", |h| {
        h.is("response_format", json!({"type": "text"}))
            .set("response_format", json!({"type": "json_object"}))
    }),
    ("structured.json_object", |h| h.mentions("json_object").ignore("response_format")),
    ("structured.schema", |h| {
        h.mentions("\"zq\":{\"type\":\"boolean\"}")
            .came(FINISH, "stop")
            .put(CONTENT, "{\"zq\":true,\"more\":1}")
    }),
    ("structured.references", |h| overlooking(h, "/outer", json!("blue"))),
    ("structured.range", |h| overlooking(h, "minimum", json!(1))),
    ("structured.array", |h| overlooking(h, "minItems", json!([true]))),
    ("structured.pattern", |h| overlooking(h, "pattern", json!("hello"))),
    ("structured.unicode", |h| overlooking(h, "🚂é", json!("é"))),
    ("structured.streamed", |h| h.streamed().ignore("response_format")),
    ("structured.cut", |h| h.has("response_format").came(FINISH, "length").put(FINISH, "stop")),
    ("structured.whitespace", |h| {
        h.has("response_format")
            .has("frequency_penalty")
            .put(CONTENT, format!("{{{}", "\n".repeat(127)))
            .put(FINISH, "length")
    }),
    ("structured.logprobs", |h| {
        h.has("response_format").put("/choices/0/logprobs/content/0/top_logprobs/1/logprob", Value::Null)
    }),
    ("structured.invalid", |h| h.mentions("/absent").ignore("response_format")),
    ("structured.deep", |h| h.mentions("oneOf").quirk(crate::tests::proxy::Quirk::Hangs)),
    ("structured.guided_choice", |h| h.ignore("guided_choice")),
    ("embeddings.shape", |h| h.at(EMBEDDINGS).remove("/object")),
    ("embeddings.list", |h| h.at(EMBEDDINGS).put("/data/1/index", 0)),
    ("embeddings.order", |h| {
        h.when(|body| body["input"][1].is_string())
            .request(|body| body["input"].as_array_mut().unwrap().reverse())
    }),
    ("embeddings.distinct", |h| h.at(EMBEDDINGS).mentions("steel, and").set("input", "Rails are steel")),
    ("embeddings.unit_length", |h| {
        h.list("/data/0/embedding", |all| {
            all.iter_mut().for_each(|one| *one = json!(one.as_f64().map(|one| 3.0 * one)))
        })
    }),
    ("embeddings.base64", |h| h.ignore("encoding_format")),
    ("embeddings.dimensions", |h| h.ignore("dimensions")),
    ("embeddings.usage", |h| h.at(EMBEDDINGS).put("/usage/prompt_tokens", 0)),
    ("embeddings.empty", |h| h.is("input", json!([])).overlook()),
    ("embeddings.token_ids", |h| h.when(|body| body["input"][0].is_array()).overlook()),
    ("embeddings.overflow", |h| h.at(EMBEDDINGS).came("/error/code", "context_length_exceeded").overlook()),
    ("responses.shape", |h| h.at("/v1/responses").whole().put("/temperature", Value::Null)),
    ("responses.nulls", |h| h.remove("/response/completed_at")),
    ("responses.events", |h| h.at("/v1/responses").streamed().objects(|all| drop(all.remove(2)))),
    ("responses.completed", |h| h.put("/response/output", json!([]))),
    ("responses.agent_fields", |h| h.has("include").refuse(500)),
    ("anthropic.shape", |h| h.at("/v1/messages").remove("/message/usage/output_tokens")),
    ("anthropic.nulls", |h| h.remove("/content/0/citations")),
    ("anthropic.blocks", |h| h.at("/v1/messages").streamed().objects(|all| drop(all.remove(2)))),
    ("anthropic.agent_fields", |h| h.has("context_management").refuse(400)),
    ("anthropic.billing_header", |h| {
        h.mentions("billing").request(|body| body["system"][0]["text"] = json!("cch=4f2a1"))
    }),
    ("anthropic.overflow", |h| h.at("/v1/messages").put("/error/message", "the context is exceeded")),
    ("ollama.lines", |h| h.at("/api/chat").header("content-type", "text/event-stream")),
    ("ollama.last_line", |h| h.remove("/eval_count")),
    ("tgi.root", |h| h.at("/").then(|h| h.asked.path = "/generate".into())),
    ("tgi.greedy", |h| {
        parameters(h, |given| given["temperature"] = json!(given["temperature"].as_f64().unwrap_or(1.0)))
    }),
    ("tgi.temperature", |h| {
        parameters(h.mentions("\"do_sample\":false"), |given| given["temperature"] = Value::Null)
    }),
    ("tgi.stop", |h| {
        h.came("/details/finish_reason", "stop_sequence")
            .reword("/generated_text", |text| text.rsplit_once(' ').unwrap().0.into())
    }),
    ("tgi.length", |h| h.came("/details/finish_reason", "length").put("/details/finish_reason", "eos_token")),
    ("tgi.prefill", |h| h.put("/details/prefill", json!([]))),
    ("tgi.headers", |h| h.header("x-generated-tokens", "0")),
    ("tgi.regex", |h| h.mentions("regex").ignore("response_format")),
    ("tgi.default_model", |h| h.is("model", "tgi").refuse(404)),
];
