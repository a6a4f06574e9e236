//! Tools, structured output, vectors, and the wire APIs beside OpenAI's chat and completions.

mod formats;
mod launcher;
mod lenience;
mod messages;
mod ollama;
mod prompts;
pub mod responses;
mod structured;
mod tgi;
mod thinking;
mod tokens;
mod tools;
mod vectors;

use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::engines::{Engine, Fault, Kind};
use crate::fleet::{Fleet, backend};

/// Shows tools, calls and reasoning as Qwen's does.
const TEMPLATE: &str = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}\
    {% for m in messages %}<|im_start|>{{ m.role }}\n\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
    {% for call in m.tool_calls or [] %}<tool_call>\n\
    {{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}\n</tool_call>{% endfor %}\
    <|im_end|>\n{% endfor %}<|im_start|>assistant\n\
    {% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}";

pub const CALL: &str = "<tool_call>\n{\"name\": \"signal\", \"arguments\": {\"track\": 4}}\n</tool_call>";
/// Reasoning, text and a call.
pub const TURN: &str =
    "<think>Why</think>Now.<tool_call>\n{\"name\": \"signal\", \"arguments\": {\"track\": 4}}\n</tool_call>";

pub fn schema() -> Value {
    json!({"type": "object", "properties": {"track": {"enum": [4, 5]}}, "required": ["track"]})
}

pub fn tools() -> Value {
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": schema()}});
    json!([tool("signal"), tool("lamp")])
}

/// A model that says what it is told to, at token level.
pub struct Scripted {
    pub server: Server,
    pub fake: Fake,
}

impl Scripted {
    pub fn new(texts: &[&str]) -> Self {
        Self::with(texts, TEMPLATE, "")
    }

    /// `entry` goes into the model's part of the config.
    pub fn with(texts: &[&str], template: &str, entry: &str) -> Self {
        let (fake, file) = (Fake::llama_server(saying(texts)), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, template).unwrap();
        Self { server: Server::over(&fake, "", &format!("chat_template = {:?}\n{entry}", file.path())), fake }
    }

    /// That of the last job.
    pub fn prompt(&self) -> String {
        spelled(&self.fake.last_job()["prompt"])
    }
}

/// A server at chat level, whose engine sends `deltas` and then says `stop`.
fn relaying(top: &str, deltas: &[Value]) -> (Server, Engine) {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::OpenAi);
    relay(&engine, deltas);
    (fleet.serve(&[top, &backend("a", Kind::OpenAi, &engine, ""), "models.m.backends = ['a']"]), engine)
}

fn relay(engine: &Engine, deltas: &[Value]) {
    let events = deltas.iter().map(|delta| json!({"choices": [{"delta": delta}]}));
    let events = events.chain([json!({"choices": [{"finish_reason": "stop"}]})]);
    engine.fail(Some(Fault::Status(200, events.map(|event| format!("data: {event}\n\n")).collect())));
}

/// The strings at `pointer` in each of `objects`, joined.
pub fn joined(objects: &[Value], pointer: &str) -> String {
    objects.iter().filter_map(|object| object.pointer(pointer)?.as_str()).collect()
}

/// The events' types, with repeats left out.
fn kinds(events: &[Value]) -> Vec<&str> {
    let mut kinds = Vec::from_iter(events.iter().map(|event| event["type"].as_str().unwrap()));
    kinds.dedup();
    kinds
}

/// The name and arguments of each call of a chat reply, streamed or not. Their numbers and ids are checked.
#[track_caller]
pub fn calls(reply: &Reply) -> Value {
    let (mut calls, mut ids) = (Vec::<(Value, String)>::new(), Vec::new());
    for piece in reply.pieces(0) {
        let listed = piece.get("delta").unwrap_or(&piece["message"])["tool_calls"].as_array();
        for call in listed.into_iter().flatten() {
            if let Some(id) = call["id"].as_str() {
                assert!(!id.is_empty() && !ids.contains(&call["id"]) && call["type"] == "function", "{call}");
                ids.push(call["id"].clone());
                calls.push((call["function"]["name"].clone(), String::new()));
            }
            assert!(piece["delta"].is_null() || call["index"] == calls.len() - 1, "{call}");
            calls.last_mut().unwrap().1 += call["function"]["arguments"].as_str().unwrap();
        }
    }
    calls.iter().map(|(name, text)| json!([name, serde_json::from_str::<Value>(text).expect(text)])).collect()
}

pub fn reasoning(reply: &Reply) -> String {
    ["/message/reasoning_content", "/delta/reasoning_content"].map(|at| joined(&reply.pieces(0), at)).concat()
}
