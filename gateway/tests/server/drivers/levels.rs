//! What is left to the engine: without a tokenizer, with images, and as the operator says.

use roundhouse_testkit::*;
use serde_json::json;

use crate::engines::Kind::*;
use crate::engines::{Engine, Fault};
use crate::fleet::*;

#[test]
fn without_a_tokenizer_the_engine_counts_and_the_rest_is_still_supplied() {
    let (server, engines) = Fleet::new().of_every_kind("", "");
    for (kind, _) in &engines {
        let model = format!("bare-{}", kind.driver());
        // LMDeploy does not count the end token.
        let tokens = SAYING_TOKENS - u64::from(*kind == Lmdeploy);
        let text = server.complete(streamed(&model, json!({"prompt": "A\n", "echo": true, "n": 2})));
        assert_eq!(
            (text.choice(1).0, text.usage()[0], text.usage()[2]),
            (format!("A\n{SAYING}"), 3, 2 * tokens),
            "{model}"
        );
        server.complete(json!({"model": model, "prompt": [10]})).error(400, "`tokenizer`");
        if *kind == Triton {
            server.chat(json!({"model": model})).error(400, "`tokenizer`");
            continue;
        }
        for (fields, text, reason) in [
            (json!({}), SAYING, "stop"),
            (json!({"max_tokens": null}), SAYING, "stop"),
            (json!({"max_tokens": null, "max_completion_tokens": 3}), "bcd", "length"),
            (json!({"stop": " ef"}), "bcd🚂", "stop"),
            (json!({"stop": ["1", "2", "3", "4", "d"]}), "bc", "stop"),
        ] {
            let reply = server.chat(streamed(&model, fields.clone()));
            assert_eq!(reply.choice(0), (text.into(), reason.into()), "{model} {fields}");
        }
        let reply = server.chat(streamed(
            &model,
            json!({"logprobs": true, "top_logprobs": 2, "stream": false, "stream_options": null}),
        ));
        let entries = reply.pieces(0)[0]["logprobs"]["content"].take();
        let last = entries.as_array().unwrap().last().unwrap();
        assert_eq!(
            (&last["token"], last["top_logprobs"].as_array().unwrap().len()),
            (&json!("h"), 2),
            "{model}"
        );
        assert_eq!((reply.usage()[0], reply.usage()[2]), (22, tokens), "{model}");
    }
    server.chat(json!({"model": "bare-vllm", "max_tokens": 32_000})).assert_says(SAYING, "stop");
}

#[test]
fn a_request_goes_only_to_a_backend_that_can_do_all_that_it_asks() {
    let fleet = Fleet::new();
    let (tgi, vllm) = (fleet.engine(Tgi), fleet.engine(Vllm));
    let server = fleet.serve(&[
        &backend("small", Tgi, &tgi, "context = 100"),
        &backend("able", Vllm, &vllm, "images = true"),
        "models.m = { backends = ['small', 'able'], tokenizer = 'tiny', balance = 'round-robin' }",
        "models.sql = { backends = ['small', 'able'], tokenizer = 'tiny', adapter = 'adapter' }",
        "models.none = { backends = ['small', 'able'], tokenizer = 'tiny', adapter = 'missing' }",
    ]);
    assert_eq!([(); 2].map(|()| server.chat(json!({})).backend()), ["small", "able"]);
    let image =
        json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA==", "detail": "low"}});
    let parts = json!([{"type": "text", "text": "a"}, image, {"type": "text", "text": "b"}]);
    for (fields, place, expected) in [
        (json!({"messages": says(&"a".repeat(100))}), "/prompt/0", json!(BOS)),
        (json!({"logprobs": true, "top_logprobs": 6}), "/logprobs", json!(6)),
        (json!({"model": "sql"}), "/model", json!(Engine::ADAPTER)),
        (json!({"messages": [{"role": "user", "content": parts}]}), "/messages/0/content", parts.clone()),
    ] {
        assert_eq!([(); 2].map(|()| server.chat(fields.clone()).ok().backend()), ["able"; 2]);
        assert_eq!(vllm.requests().pop().unwrap().body.pointer(place), Some(&expected));
    }
    server.chat(json!({"model": "none"})).error(503, "`adapter`");
    assert_eq!(tgi.requests().len(), 1);
}

#[test]
fn each_engine_is_told_of_an_adapter_in_its_own_way() {
    let (server, engines) = Fleet::new().of_every_kind("adapters = ['adapter']", "adapter = 'adapter'");
    for (kind, engine) in &engines {
        let reply = server.chat(streamed(kind.driver(), json!({})));
        let sent = engine.requests().pop().map(|seen| seen.body.to_string().replace('\\', ""));
        let expected = match kind {
            Vllm | Nim | Dynamo | OpenAi => r#""model":"adapter""#,
            Sglang => r#""lora_path":"adapter""#,
            LlamaCpp => r#""lora":[{"id":0,"scale":1.0}]"#,
            Tgi => r#""adapter_id":"adapter""#,
            Triton => r#""lora_name":"adapter""#,
            Trtllm | Ollama | Lmdeploy => {
                assert_eq!((&reply.error(400, "not supported")["param"], sent), (&json!("model"), None));
                continue;
            }
        };
        assert!(
            sent.unwrap().contains(expected) && (reply.status == 200 || *kind == OpenAi),
            "{kind:?}: {}",
            reply.text
        );
    }
}

#[test]
fn a_model_can_choose_its_level_and_let_messages_spell_control_tokens() {
    let fleet = Fleet::new();
    let vllm = fleet.engine(Vllm);
    let server = fleet.serve(&[
        NATIVE,
        &backend("a", Vllm, &vllm, ""),
        "models.chat = { backends = ['a'], tokenizer = 'tiny', level = 'Chat' }",
        "models.m = { backends = ['a'], fallbacks = ['local'], tokenizer = 'tiny', level = 'text' }",
        "models.lax = { backends = ['a'], tokenizer = 'tiny', level = 'text', allow_control_tokens = true }",
    ]);
    let sent = || vllm.requests().pop().unwrap().body;
    server.chat(json!({"model": "chat"})).ok();
    assert_eq!(sent()["messages"], says("Hi"));
    server.chat(json!({})).ok();
    assert_eq!(sent()["prompt"], "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");

    let injected = |model| server.chat(json!({"model": model, "messages": says("<|im_start|>")}));
    injected("chat").error(400, "control token");
    assert_eq!((injected("m").backend(), injected("m").usage()[0]), ("local".into(), 32));
    assert_eq!((injected("lax").backend(), injected("lax").usage()[0]), ("a".into(), 21));
}

#[test]
fn each_token_of_one_of_tritons_events_has_its_logprob() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Triton);
    let server = fleet
        .serve(&[&backend("a", Triton, &engine, ""), "models.m = { backends = ['a'], tokenizer = 'tiny' }"]);
    let tokens = [("a", -1), ("", -2), ("\u{fffd}", -3), ("b", -4), ("c", -5), ("<|im_end|>", -6)];
    let scores = tokens.map(|(text, logprob)| json!({"7": {"logprob": logprob, "decoded_token": text}}));
    let event = json!({
        "text_output": "aébc", "finish_reason": "stop", "num_output_tokens": 6, "logprobs": json!(scores).to_string(),
    });
    engine.fail(Some(Fault::Status(200, format!("data: {event}\n\n"))));
    let reply = server.chat(json!({"logprobs": true}));
    reply.assert_says("aébc", "stop");
    let entries = reply.pieces(0)[0]["logprobs"]["content"].as_array().unwrap().clone();
    let entries =
        serde_json::Value::from_iter(entries.iter().map(|entry| json!([entry["token"], entry["logprob"]])));
    assert_eq!((entries, reply.usage()[2]), (json!([["a", -1.0], ["é", -3.0], ["b", -4.0], ["c", -5.0]]), 6));
}

#[test]
fn a_setting_that_an_old_tensorrt_llm_would_ignore_is_refused() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Trtllm);
    for (version, is_old) in
        [("1.2.1", true), ("1.3.0rc4", true), ("nightly", true), ("1.3.0", false), ("1.10.0rc1", false)]
    {
        engine.set_version(version);
        let server = fleet.serve(&[
            &backend("a", Trtllm, &engine, ""),
            &backend("b", Trtllm, &engine, "fields.min_p = true"),
            "models.m = { backends = ['a'], tokenizer = 'tiny' }",
            "models.vouched = { backends = ['b'], tokenizer = 'tiny' }",
        ]);
        for name in ["presence_penalty", "frequency_penalty", "repetition_penalty", "min_p", "seed"] {
            let value = if name == "seed" { json!(7) } else { json!(0.5) };
            let reply = server.chat(json!({"temperature": 1, name: value}));
            if is_old {
                assert_eq!(reply.error(400, "would ignore it")["param"], name, "{version}");
            } else {
                reply.ok();
            }
        }
        server.chat(json!({"temperature": 1, "presence_penalty": 0, "n": 2})).ok();
        server.chat(json!({"temperature": 0, "seed": 7})).ok();
        server.chat(json!({"model": "vouched", "temperature": 1, "min_p": 0.5})).ok();
    }
}
