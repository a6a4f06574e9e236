//! Real engines beside the native one, on the same weights.

use roundhouse_testkit::*;
use serde_json::{Value, json};

use super::in_front_of;
use super::processes::Process;
use super::reference::cases;

/// Sends one set of requests, valid and not, to both. `model` may refuse only the parameters in `lacking`;
/// one with a `~` before it means something else there, and is not compared.
fn assert_alike(server: &Server, model: &str, lacking: &[&str]) {
    let wrong = std::cell::RefCell::new(Vec::new());
    let same = |send: fn(&Server, Value) -> Reply, fields: Value| {
        let replies =
            [model, "native"].map(|model| send(server, merged(json!({"model": model}), fields.clone())));
        let [theirs, ours] = replies.each_ref().map(|reply| match reply.status {
            200 => json!([reply.choice(0), reply.choice(1), reply.usage()[0], reply.usage()[2]]),
            status => json!([status, reply.json()["error"]["code"], reply.json()["error"]["param"]]),
        });
        let is_excused = lacking
            .iter()
            .filter_map(|param| param.strip_prefix('~'))
            .any(|param| fields.get(param).is_some());
        if theirs != ours
            && !is_excused
            && !lacking.iter().any(|param| theirs == json!([400, "unsupported_parameter", param]))
        {
            wrong.borrow_mut().push(format!("{model} {:.200}: {theirs}, not {ours}", fields.to_string()));
        }
        replies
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
        json!({"max_tokens": 1 << 30}),
        json!({"ignore_eos": true, "max_tokens": 8}),
        json!({"min_tokens": 8, "max_tokens": 8}),
        json!({"logit_bias": {"260": 100}}),
        json!({"temperature": 1e-7}),
        json!({"temperature": 1.5, "top_p": 1e-9}),
        json!({"temperature": 1.5, "top_k": 1}),
        json!({"temperature": 1.5, "min_p": 1}),
        json!({"temperature": 3}),
        json!({"max_tokens": 0}),
        json!({"messages": []}),
        json!({"messages": says(&"one two ".repeat(5000))}),
        json!({"logit_bias": {"49152": 1}}),
    ] {
        same(Server::chat, merged(france(), fields));
    }
    for fields in [
        json!({"prompt": ["1, 2, 3,", "A B C D"], "echo": true, "max_tokens": 3}),
        json!({"prompt": "1, 2, 3,", "repetition_penalty": 2, "max_tokens": 2}),
        json!({"prompt": format!("1{}", "0".repeat(60)), "max_tokens": 40}),
        json!({"prompt": cases()[0].prompt_ids}),
        json!({"prompt": [504, 504, 504, 314], "logit_bias": {"504": 60}, "repetition_penalty": 10, "max_tokens": 1}),
        json!({"prompt": "1, 2, 3,", "echo": true, "logprobs": 1, "max_tokens": 0}),
        json!({"prompt": [49152]}),
        json!({"prompt": ""}),
    ] {
        same(Server::complete, fields);
    }
    let scored = same(Server::chat, merged(france(), json!({"logprobs": true, "top_logprobs": 2})));
    assert!(wrong.borrow().is_empty(), "{}", wrong.borrow().join("\n"));

    let [theirs, ours] =
        scored.map(|reply| reply.pieces(0)[0]["logprobs"]["content"].as_array().unwrap().clone());
    assert_eq!((theirs.len(), ours.len()), (7, 7));
    for (theirs, ours) in theirs.iter().zip(ours) {
        assert_eq!((&theirs["bytes"], &theirs["top_logprobs"][0]["bytes"]), (&ours["bytes"], &ours["bytes"]));
        assert_eq!(theirs["top_logprobs"].as_array().unwrap().len(), 2);
        assert!((theirs["logprob"].as_f64().unwrap() - ours["logprob"].as_f64().unwrap()).abs() < 0.1);
    }

    let sampled = |seed: Option<u64>| {
        server.complete(json!({"model": model, "temperature": 2, "seed": seed})).choice(0)
    };
    assert_eq!(sampled(Some(u32::MAX.into())), sampled(Some(u32::MAX.into())));
    assert_ne!(sampled(None), sampled(None));
}

#[test]
#[ignore = "needs ../shared, SmolLM2, LLAMA_SERVER and SMOL_GGUF"]
fn an_application_cannot_tell_llama_cpp_from_the_native_engine() {
    let llama = Process::llama_server("SMOL_GGUF", 1);
    let server = in_front_of(&[("m", &llama.settings)], "");
    assert_alike(&server, "m", &["min_tokens", "echo"]);
    let cached =
        [(); 2].map(|()| server.chat(json!({"messages": cases()[0].messages, "stop": "capital"})).usage()[1]);
    assert!(cached[1] > 30);
}

#[test]
#[ignore = "needs ../shared, SmolLM2, OLLAMA and SMOL_GGUF"]
fn an_application_cannot_tell_ollama_from_the_native_engine() {
    let ollama = Process::ollama("SMOL_GGUF");
    let server = in_front_of(&[("m", &ollama.settings)], "models.bare.backends = ['m']");
    assert_alike(&server, "m", &["stop_token_ids", "ignore_eos", "min_tokens", "logit_bias", "echo"]);
    server
        .chat(json!({"model": "bare", "messages": says(&"one two ".repeat(1500))}))
        .error(400, "maximum context length");
}

/// `docs/engines-on-a-cpu.md` says how to start each engine.
#[test]
#[ignore = "needs ../shared, SmolLM2, and ENGINE: a running engine's settings; ENGINE_LACKS lists what it refuses"]
fn an_application_cannot_tell_a_given_engine_from_the_native_one() {
    let (settings, lacking) =
        (std::env::var("ENGINE").unwrap(), std::env::var("ENGINE_LACKS").unwrap_or_default());
    assert_alike(&in_front_of(&[("m", &settings)], ""), "m", &Vec::from_iter(lacking.split(',')));
}
