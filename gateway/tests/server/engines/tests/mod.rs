//! The stand-ins by themselves, so that one which has turned lax cannot let a driver's mistake pass.

mod replies;
mod service;

use std::io::Read;

use roundhouse_testkit::{ENDS, Model, merged, says};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Engine;
use super::Kind::{self, *};

/// What follows a line feed: "an", a character of four tokens, " gate", and the end.
const REPLY: [u32; 7] = [256, 0xf0, 0x9f, 0x9a, 0x82, 258, ENDS[0]];

fn each(kinds: &[Kind], check: impl Fn(Kind, &Engine)) {
    let folder = folder();
    kinds.iter().for_each(|&kind| check(kind, &Engine::start(kind, folder.path())));
}

fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    Model::saying(&[&[10], &REPLY[..]].concat()).write(folder.path());
    folder
}

/// A request on the lowest route, with `values` among its sampling values, and where its events have text.
fn lowest(kind: Kind, prompt: &str, values: Value) -> (&'static str, Value, &'static str) {
    let ids = prompt.as_bytes();
    let completions = |body| ("/v1/completions", merged(body, values.clone()), "/choices/0/text");
    let (path, body, text) = match kind {
        Vllm | Nim => completions(json!({"prompt": ids, "return_token_ids": true})),
        Trtllm => completions(json!({"prompt": ids})),
        Dynamo => completions(json!({"prompt": ids, "nvext": {"extra_fields": ["completion_token_ids"]}})),
        Sglang => ("/generate", json!({"input_ids": ids, "sampling_params": values}), "/text"),
        Lmdeploy => ("/generate", merged(json!({"input_ids": ids}), values), "/text"),
        LlamaCpp => {
            ("/completion", merged(json!({"prompt": ids, "return_tokens": true}), values), "/content")
        }
        Ollama => (
            "/api/generate",
            json!({"prompt": prompt, "raw": true, "shift": false, "options": values}),
            "/response",
        ),
        Tgi => ("/generate_stream", json!({"inputs": prompt, "parameters": values}), "/token/text"),
        Triton => {
            let body = json!({"text_input": prompt, "sampling_parameters": values.to_string()});
            ("/v2/models/served/generate_stream", body, "/text_output")
        }
        OpenAi => chat(prompt, values),
    };
    (path, merged(body, json!({"model": Engine::MODEL, "stream": true})), text)
}

fn chat(prompt: &str, values: Value) -> (&'static str, Value, &'static str) {
    let body = json!({"model": Engine::MODEL, "messages": says(prompt), "stream": true});
    ("/v1/chat/completions", merged(body, values), "/choices/0/delta/content")
}

struct Heard {
    status: u16,
    /// Whether the body ended properly.
    whole: bool,
    body: String,
    events: Vec<Value>,
    text: String,
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent()
}

fn post(engine: &Engine, (path, body, text): (&str, Value, &str)) -> Heard {
    let request = agent().post(format!("{}{path}", engine.url)).content_type("application/json");
    let (mut response, mut bytes) = (request.send(body.to_string()).unwrap(), vec![]);
    let whole = response.body_mut().as_reader().read_to_end(&mut bytes).is_ok();
    let body = String::from_utf8_lossy(&bytes).into_owned();
    let lines = body.lines().map(|line| line.trim_start_matches("data: "));
    let events: Vec<Value> = lines.filter_map(|line| serde_json::from_str(line).ok()).collect();
    let text = events.iter().filter_map(|event| event.pointer(text)?.as_str()).collect();
    Heard { status: response.status().as_u16(), whole, body, events, text }
}
