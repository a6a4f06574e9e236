//! The stand-ins by themselves, so that one which has turned lax cannot let a driver's mistake pass.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::Kind::{self, *};
use super::{Engine, Fault};
use crate::support::{ENDS, Model, eventually, merged, says};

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

#[test]
fn stand_ins_stream_text_in_their_own_forms() {
    each(&Kind::ALL, |kind, engine| {
        for fault in [None, Some(Fault::Bytewise)] {
            engine.fail(fault);
            let heard = post(engine, lowest(kind, "\n", json!({})));
            match kind {
                Sglang => assert_eq!(heard.events.last().unwrap()["text"], "an🚂 gate"),
                Tgi => assert_eq!(heard.text, "an🚂 gate<|im_end|>"),
                _ => assert_eq!(heard.text, "an🚂 gate", "{}: {}", kind.driver(), heard.body),
            }
            let terminated = !matches!(kind, LlamaCpp | Ollama | Tgi | Triton);
            assert_eq!((heard.whole, heard.body.ends_with("[DONE]\n\n")), (true, terminated), "{kind:?}");
        }
        let (seen, (path, body, _)) = (&engine.requests()[0], lowest(kind, "\n", json!({})));
        assert_eq!((&*seen.path, &seen.body), (path, &body));
        if kind != Triton {
            assert_eq!(post(engine, chat("Hi", json!({}))).text, "an🚂 gate", "{kind:?}");
        }
    });
}

#[test]
fn stand_ins_lose_the_ids_that_their_originals_lose() {
    each(&[Vllm, Trtllm, Dynamo, Lmdeploy, LlamaCpp, Tgi], |kind, engine| {
        let (path, expected): (_, &[u32]) = match kind {
            Vllm | Trtllm => ("/choices/0/token_ids", &REPLY),
            Dynamo => ("/nvext/completion_token_ids", &REPLY),
            Lmdeploy => ("/output_ids", &REPLY[..6]),
            LlamaCpp => ("/tokens", &[256, 0x82, 258, ENDS[0]]),
            _ => ("/token/id", &REPLY),
        };
        for fault in [None, Some(Fault::Bytewise)] {
            engine.fail(fault);
            let events = post(engine, lowest(kind, "\n", json!({"detokenize": false}))).events;
            let ids = events.iter().filter_map(|event| event.pointer(path)).flat_map(super::fields::items);
            assert_eq!(json!(Vec::from_iter(ids)), json!(expected), "{kind:?}");
        }
    });
}

#[test]
fn stand_ins_refuse_where_and_how_their_originals_do() {
    each(&Kind::ALL, |kind, engine| {
        let (wrong, status, words, long_status, long_words) = match kind {
            Vllm => {
                (json!({"stop": ["a", "b", "c", "d", "e"]}), 400, "Too many", 400, "maximum context length")
            }
            Nim => (json!({"cache_salt": "a/b"}), 400, "cache_salt", 400, "maximum context length"),
            Sglang => (json!({"top_k": 0}), 200, "top_k must be -1", 200, "maximum context length"),
            Trtllm => (json!({"cache_salt": "a"}), 400, "extra_forbidden", 200, "max_seq_len"),
            LlamaCpp => (json!({"n_predict": "1"}), 400, "n_predict", 400, "exceed_context_size_error"),
            Ollama => (json!({"stop": "a"}), 400, "type array", 400, "longer than the context length"),
            Tgi => (json!({"top_p": 1}), 200, "`top_p` must be", 200, "Input validation error"),
            Lmdeploy => (json!({"top_k": -1}), 400, "top_k", 400, "model context length"),
            Triton => (json!({"max_new_tokens": 1}), 500, "NoneType", 500, "maximum model length"),
            Dynamo => (json!({"return_token_ids": true}), 400, "Unsupported", 400, "maximum context length"),
            OpenAi => (json!({"top_k": 1}), 400, "Unrecognized", 400, "context_length_exceeded"),
        };
        let long = ("a".repeat(5000), json!({}), long_status, long_words);
        for (prompt, values, status, words) in [("\n".into(), wrong, status, words), long] {
            let heard = post(engine, lowest(kind, &prompt, values));
            assert!(heard.status == status && heard.body.contains(words), "{kind:?}: {}", heard.body);
        }
    });
}

#[test]
fn stand_ins_fail_on_demand() {
    each(&Kind::ALL, |kind, engine| {
        let under = |fault| {
            engine.fail(Some(fault));
            post(engine, lowest(kind, "\n", json!({})))
        };
        let cut = under(Fault::CloseAfter(1));
        assert_eq!((cut.whole, &*cut.text), (false, "an"), "{kind:?}");
        let failed = under(Fault::ErrorAfter(1));
        assert!(failed.whole && failed.text == "an" && failed.body.contains("out of memory"), "{kind:?}");
        let (overloaded, refused) = match kind {
            Sglang | Tgi => (200, 200),
            Triton => (503, 500),
            Dynamo => (529, 400),
            OpenAi => (429, 400),
            _ => (503, 400),
        };
        assert_eq!((under(Fault::Overloaded).status, under(Fault::BadRequest).status), (overloaded, refused));
        assert_eq!(under(Fault::Status(418, "tea".into())).status, 418);
        assert!(under(Fault::Html).body.starts_with("<!DOCTYPE"));
        assert!(under(Fault::Garbage).body.contains(char::REPLACEMENT_CHARACTER));
    });
}

#[test]
fn stand_ins_stop_when_they_are_hung_up_on() {
    each(&Kind::ALL, |kind, engine| {
        let (path, body, _) = lowest(kind, "\n", json!({}));
        let (head, body) =
            (format!("POST {path} HTTP/1.1\r\ncontent-type: application/json"), body.to_string());
        for fault in [Fault::StallAfter(1), Fault::Silent, Fault::EndlessLine] {
            engine.fail(Some(fault));
            let mut socket = TcpStream::connect(engine.address).unwrap();
            write!(socket, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
            eventually("the request opens", || engine.open() == 1);
            drop(socket);
            eventually("the request closes", || engine.open() == 0);
        }
    });
}

#[test]
fn stand_ins_report_their_health_and_give_their_port_back() {
    let folder = folder();
    for kind in Kind::ALL {
        let engine = Engine::start(kind, folder.path());
        let path = match kind {
            Ollama => "/api/version",
            Triton => "/v2/health/ready",
            Nim => "/v1/health/ready",
            OpenAi => "/v1/models",
            _ => "/health",
        };
        let (agent, url, address) = (agent(), format!("{}{path}", engine.url), engine.address);
        let status = || agent.get(&url).call().map(|response| response.status().as_u16()).ok();
        assert_eq!(status(), Some(200), "{kind:?}");
        engine.set_healthy(false);
        assert_eq!((status(), engine.probes()), (Some(503), 2), "{kind:?}");
        drop(engine);
        let _again = Engine::start_at(kind, folder.path(), address);
        eventually("it answers again", || status() == Some(200));
    }
}
