//! A real llama-server that is hung up on, and killed.

use std::io::{BufRead, BufReader};

use roundhouse_testkit::*;
use serde_json::json;

use super::processes::Process;
use super::{SMOL, in_front_of};
use crate::fleet::*;

#[test]
#[ignore = "needs SmolLM2, LLAMA_SERVER and SMOL_GGUF"]
fn limits_hang_ups_and_a_killed_engine_are_handled() {
    let llama = Process::llama_server("SMOL_GGUF", 1);
    let server = in_front_of(&[("m", &llama.settings)], "");
    server.complete(json!({"prompt": vec![1; 2048]})).error(400, "is 2048 tokens");
    let started = || {
        let mut lines = BufReader::new(server.open(json!({"stream": true}))).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with("data:")));
        lines
    };
    drop(started());
    let mut lines = started();
    assert_eq!(server.metric("requests_total", "cancelled"), 1.0);
    drop(llama);
    assert!(
        lines
            .find(|line| line.contains("\"error\"") || line.contains("[DONE]"))
            .unwrap()
            .contains("backend_error")
    );
}

#[test]
#[ignore = "needs SmolLM2, LLAMA_SERVER and SMOL_GGUF"]
fn twenty_streams_survive_a_kill_with_no_token_lost_or_repeated() {
    let llama = Process::llama_server("SMOL_GGUF", 20);
    let model = format!("models.m = {{ backends = ['old'], fallbacks = ['local'], tokenizer = '{SMOL}' }}");
    let server = in_front_of(&[("old", &llama.settings)], &model);
    // Counting has no near-ties, and its emoji are where llama-server gives no ids.
    let fields = |model, stream: usize| {
        let prompt: String = (0..4).map(|step| format!("{} 🚂 ", 11 + stream + step)).collect();
        streamed(model, json!({"prompt": prompt.trim_end(), "max_tokens": 40}))
    };
    let all = |model: &'static str, meanwhile: &mut dyn FnMut()| {
        std::thread::scope(|scope| {
            let (server, fields) = (&server, &fields);
            let streams = Vec::from_iter(
                (0..20).map(|stream| scope.spawn(move || server.complete(fields(model, stream)))),
            );
            meanwhile();
            let replies = streams.into_iter().map(|stream| stream.join().unwrap());
            Vec::from_iter(replies.map(|reply| (reply.choice(0), reply.usage()[0], reply.usage()[2])))
        })
    };
    let mut llama = Some(llama);
    let survived = all("m", &mut || {
        eventually("all have begun", || server.metric("time_to_first_token_seconds_count", "") == 20.0);
        std::thread::sleep(std::time::Duration::from_millis(500));
        llama = None;
    });
    assert_eq!(
        (server.metric("continuations_total", ""), server.metric("tokens_total", "output")),
        (20.0, 800.0)
    );
    assert_eq!(survived, all("native", &mut || {}));
}

#[test]
#[ignore = "needs SmolLM2, LLAMA_SERVER and SMOL_GGUF"]
fn patterns_hold_over_llama_cpp_as_over_the_native_engine() {
    let llama = Process::llama_server("SMOL_GGUF", 1);
    let server = in_front_of(&[("m", &llama.settings)], "");
    for text in [
        json!({"pattern": r"^\d{4}$"}),
        json!({"pattern": r"^(?!^[-+.]*$)[+-]?\d{1,3}\.\d{2}$"}),
        json!({"pattern": r"^[\w.-]{2,6}?@(?:a|bé)\/\S\s\D$"}),
        json!({"pattern": r#"^"\\\n\p{Lu}.$"#}),
        json!({"pattern": r"^yes$|^no$"}),
        json!({"pattern": r"^\bParis"}),
        json!({"maxLength": 100_000}),
    ] {
        let schema = json!({
            "type": "object", "properties": {"city": merged(json!({"type": "string"}), text.clone())},
            "required": ["city"], "additionalProperties": false,
        });
        for model in ["m", "native"] {
            let question = says("Give the capital of France, in JSON.");
            let reply = server
                .chat(json!({"model": model, "messages": question, "guided_json": schema, "max_tokens": 60}));
            // The gateway has checked the text against the schema.
            assert!(reply.status == 200 && reply.choice(0).1 == "stop", "{model} {text}: {}", reply.text);
        }
    }
}
