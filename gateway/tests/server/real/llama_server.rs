//! The llama.cpp driver against a real llama-server, beside the native engine on the same weights.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use super::reference::cases;
use super::{SMOL, given, serve};
use crate::support::*;

struct Both {
    server: Server,
    llama: Child,
}

impl Drop for Both {
    fn drop(&mut self) {
        let _ = (self.llama.kill(), self.llama.wait());
    }
}

/// Serves "m" through llama-server, with one slot, and "native" on our own engine.
fn start() -> Both {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let config = tempfile::NamedTempFile::new().unwrap();
    let text = format!(
        "backends.old = {{ driver = 'llamacpp', url = 'http://127.0.0.1:{port}', api_key = 'k' }}
        backends.local = {{ driver = 'native', model = '{SMOL}' }}
        models.m = {{ backends = ['old'], tokenizer = '{SMOL}' }}
        models.native.backends = ['local']"
    );
    std::fs::write(&config, text).unwrap();
    // The gateway starts first, and finds the engine once that is up.
    let server = serve(&["--config", config.path().to_str().unwrap()]);
    let mut llama = Command::new(given("LLAMA_SERVER"));
    llama.arg("-m").arg(given("SMOL_GGUF")).args([
        "--host",
        "127.0.0.1",
        "--port",
        &port,
        "--api-key",
        "k",
        "-np",
        "1",
        "-c",
        "2048",
    ]);
    let both = Both { server, llama: llama.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap() };
    eventually("llama-server answers", || both.server.metric("backend_up", "old") == 1.0);
    both
}

#[test]
#[ignore = "needs ../shared, SmolLM2, LLAMA_SERVER and SMOL_GGUF"]
fn an_application_cannot_tell_the_engines_apart() {
    let Both { server, .. } = &start();
    let same = |send: fn(&Server, Value) -> Reply, fields: Value| {
        let [llama, native] =
            ["m", "native"].map(|model| send(server, merged(json!({"model": model}), fields.clone())));
        let seen = |reply: &Reply| (reply.choice(0), reply.choice(1), reply.usage()[0], reply.usage()[2]);
        assert_eq!(seen(&llama), seen(&native), "{fields}");
        [llama, native]
    };
    // Among these is a reply with emoji, whose ids llama-server leaves out.
    for case in cases().iter().filter(|case| case.prompt_ids.len() < 100 && !case.certain().is_empty()) {
        let streamed = json!({"stream": true, "stream_options": {"include_usage": true}});
        same(
            Server::chat,
            merged(json!({"messages": case.messages, "max_tokens": case.certain().len().min(24)}), streamed),
        );
    }

    let france = || json!({"messages": cases()[0].messages, "max_tokens": 12});
    for fields in [
        json!({"n": 2}),
        json!({"stop": "of Fr"}),
        json!({"stop_token_ids": [cases()[0].output_ids[3]]}),
        json!({"max_completion_tokens": 3}),
        json!({"ignore_eos": true, "max_tokens": 8}),
        json!({"logit_bias": {"260": 100}}),
        json!({"temperature": 1e-7}),
        json!({"temperature": 1.5, "top_p": 1e-9}),
        json!({"temperature": 1.5, "top_k": 1}),
        json!({"temperature": 1.5, "min_p": 1}),
    ] {
        same(Server::chat, merged(france(), fields));
    }
    same(Server::complete, json!({"prompt": ["1, 2, 3,", "A B C D"], "echo": true, "max_tokens": 3}));
    same(Server::complete, json!({"prompt": "1, 2, 3,", "repetition_penalty": 5, "max_tokens": 2}));

    let biased = json!({"prompt": [504, 504, 504, 314], "logit_bias": {"504": 60}, "repetition_penalty": 10, "max_tokens": 1});
    same(Server::complete, biased);

    let [llama, native] = same(Server::chat, merged(france(), json!({"logprobs": true, "top_logprobs": 2})));
    let [llama, native] =
        [llama, native].map(|reply| reply.pieces(0)[0]["logprobs"]["content"].as_array().unwrap().clone());
    assert_eq!((llama.len(), native.len()), (7, 7));
    for (llama, native) in llama.iter().zip(native) {
        assert_eq!((&llama["bytes"], llama["top_logprobs"].as_array().unwrap().len()), (&native["bytes"], 2));
        assert!((llama["logprob"].as_f64().unwrap() - native["logprob"].as_f64().unwrap()).abs() < 0.1);
    }
    assert!(server.chat(merged(france(), json!({"stop": "capital"}))).usage()[1] > 30);
}

#[test]
#[ignore = "needs SmolLM2, LLAMA_SERVER and SMOL_GGUF"]
fn seeds_limits_hang_ups_and_a_killed_engine_are_handled() {
    let mut both = start();
    let sampled = |seed: Option<u64>| {
        both.server.complete(json!({"temperature": 2, "seed": seed, "ignore_eos": true})).choice(0)
    };
    assert_eq!(sampled(Some(u32::MAX.into())), sampled(Some(u32::MAX.into())));
    assert_ne!(sampled(None), sampled(None));
    both.server.complete(json!({"prompt": vec![1; 2048]})).error(400, "is 2048 tokens");
    both.server.complete(json!({"prompt": [49152]})).error(400, "0 to 49151");

    let started = |server: &Server| {
        let mut lines =
            std::io::BufRead::lines(std::io::BufReader::new(server.open(json!({"stream": true}))))
                .map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with("data:")));
        lines
    };
    drop(started(&both.server));
    let mut lines = started(&both.server);
    assert_eq!(both.server.metric("requests_total", "cancelled"), 1.0);
    both.llama.kill().unwrap();
    assert!(
        lines
            .find(|line| line.contains("\"error\"") || line.contains("[DONE]"))
            .unwrap()
            .contains("backend_error")
    );
}
