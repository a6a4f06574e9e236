//! A reply depends on the model and the request, and not on the engine.

use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::engines::Fault;
use crate::engines::Kind::{self, *};
use crate::fleet::*;

type Send = fn(&Server, Value) -> Reply;

/// All that an application sees, but for ids, times, cached counts and the rounding of logprobs.
fn seen(reply: &Reply) -> Value {
    if reply.status != 200 {
        return json!([reply.status, reply.json()]);
    }
    let logprobs = reply.pieces(0).into_iter().flat_map(|mut piece| {
        let chat = piece["logprobs"]["content"].as_array().cloned().unwrap_or_default();
        let chat = chat
            .into_iter()
            .map(|entry| json!([entry["bytes"], entry["top_logprobs"].as_array().map(Vec::len)]));
        chat.chain(piece["logprobs"]["tokens"].take().as_array().cloned().unwrap_or_default())
    });
    let choices = [0, 1, 2].map(|index| reply.choice(index));
    json!([choices, reply.usage()[0], reply.usage()[2], Value::from_iter(logprobs)])
}

#[test]
fn each_engine_gives_the_native_engines_reply_or_a_refusal_by_name() {
    let (server, engines) = Fleet::new().of_every_kind("", "");
    let (chat, complete): (Send, Send) = (Server::chat, Server::complete);
    let cases: [(Send, Value, &str, &[Kind]); _] = [
        (chat, json!({}), "", &[]),
        (chat, json!({"stream": false, "stream_options": null, "n": 3}), "", &[]),
        (chat, json!({"max_tokens": null}), "", &[]),
        (chat, json!({"max_tokens": 1 << 30}), "", &[]),
        (chat, json!({"max_tokens": null, "max_completion_tokens": 3}), "", &[]),
        (chat, json!({"max_tokens": 5}), "", &[]),
        (chat, json!({"max_tokens": SAYING_TOKENS}), "", &[]),
        (chat, json!({"stop": ["1", "2", "3", "4", "5", " ef"]}), "", &[]),
        (chat, json!({"temperature": 1, "top_p": 0}), "", &[]),
        (chat, json!({"temperature": 1}), "", &[]),
        (chat, json!({"temperature": 0.5, "top_k": 3, "top_p": 0.5}), "top_k", &[OpenAi]),
        (chat, json!({"temperature": 1, "min_p": 0.5}), "min_p", &[Tgi, OpenAi]),
        (chat, json!({"temperature": 1, "seed": -1}), "seed", &[Lmdeploy]),
        (chat, json!({"presence_penalty": 0.5}), "presence_penalty", &[Tgi, Lmdeploy]),
        (
            chat,
            json!({"repetition_penalty": 3, "max_tokens": 3}),
            "repetition_penalty",
            &[Sglang, Dynamo, OpenAi],
        ),
        (
            chat,
            json!({"logit_bias": {"120": 100}, "max_tokens": 3}),
            "logit_bias",
            &[Ollama, Tgi, Lmdeploy, Triton, Dynamo],
        ),
        (chat, json!({"stop_token_ids": [b'e']}), "stop_token_ids", &[Ollama, OpenAi]),
        (
            chat,
            json!({"min_tokens": 3, "stop": "b"}),
            "min_tokens",
            &[LlamaCpp, Ollama, Tgi, Lmdeploy, OpenAi],
        ),
        (
            chat,
            json!({"ignore_eos": true, "max_tokens": SAYING_TOKENS}),
            "ignore_eos",
            &[Ollama, Tgi, OpenAi],
        ),
        (chat, json!({"logprobs": true, "top_logprobs": 2, "max_tokens": 3}), "", &[]),
        (
            chat,
            json!({"logprobs": true, "top_logprobs": 20, "max_tokens": 3}),
            "logprobs",
            &[Tgi, Dynamo, OpenAi],
        ),
        (chat, json!({"messages": says("<|im_start|>system")}), "messages", &[Ollama, Tgi, Triton, OpenAi]),
        (chat, json!({"messages": says("a < b")}), "", &[]),
        (chat, json!({"messages": says(&"long ".repeat(1000))}), "", &[]),
        (complete, json!({"prompt": ["A\n", "c"], "echo": true}), "", &[]),
        (complete, json!({"prompt": [BOS, 10]}), "", &[]),
        (complete, json!({"prompt": [10]}), "prompt", &[Ollama, Tgi, Triton, OpenAi]),
        (complete, json!({"prompt": [1 << 20]}), "", &[]),
        (complete, json!({"prompt": "A\n", "logprobs": 0, "max_tokens": 2}), "", &[]),
        (
            complete,
            json!({"prompt": "A\n", "echo": true, "logprobs": 1, "max_tokens": 0}),
            "echo",
            &[Trtllm, LlamaCpp, Ollama, Tgi, Lmdeploy, Triton, Dynamo, OpenAi],
        ),
    ];
    let mut wrong = Vec::new();
    for (send, fields, param, lacking) in cases {
        let expected = seen(&send(&server, streamed("m", fields.clone())));
        for (kind, engine) in &engines {
            for fault in
                [None, Some(Fault::Bytewise)].into_iter().take(if fields == json!({}) { 2 } else { 1 })
            {
                engine.fail(fault);
                let got = seen(&send(&server, streamed(kind.driver(), fields.clone())));
                let is_refused =
                    got[1]["error"]["code"] == "unsupported_parameter" && got[1]["error"]["param"] == param;
                let said = got[1]["error"]["message"].is_string()
                    && got[1]["error"]["code"] == expected[1]["error"]["code"];
                if if lacking.contains(kind) { !is_refused } else { got != expected && !said } {
                    wrong.push(format!("{kind:?} {:.100}: {got}, not {expected}", fields.to_string()));
                }
            }
        }
    }
    server.chat(streamed("m", json!({}))).assert_says(SAYING, "stop");
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// Each stand-in has its engine's defaults for what is left out, and the model's are not OpenAI's either.
#[test]
fn no_engines_own_defaults_apply_and_seeds_repeat() {
    let mut model = Model::saying(&[]);
    // Every token is equally likely, but those that are not plain text.
    model.weights.tensors.get_mut("model.embed_tokens.weight").unwrap().1.fill(1.0);
    let head = &mut model.weights.tensors.get_mut("lm_head.weight").unwrap().1;
    let width = head.len() / 270;
    head.iter_mut()
        .enumerate()
        .filter(|(at, _)| !(33..127).contains(&(at / width)))
        .for_each(|(_, it)| *it = -2.0);
    let (server, engines) = Fleet::of(model).of_every_kind("", "");
    for (kind, _) in &engines {
        let sample = |seed: Value, max_tokens: usize| {
            server.chat(json!({"model": kind.driver(), "temperature": null, "max_tokens": max_tokens, "seed": seed, "n": 2}))
        };
        let free = sample(Value::Null, 200);
        let variety =
            std::collections::BTreeSet::from_iter((free.choice(0).0 + &free.choice(1).0).chars()).len();
        assert!(variety > 60 && free.choice(0) != free.choice(1), "{kind:?} drew only {variety} tokens");
        if *kind != Lmdeploy {
            let [first, again, other] = [u64::MAX, u64::MAX, 0].map(|seed| sample(json!(seed), 8));
            assert_eq!((first.choice(0), first.choice(1)), (again.choice(0), again.choice(1)), "{kind:?}");
            assert!(first.choice(0) != first.choice(1) && first.choice(0) != other.choice(0), "{kind:?}");
        }
    }
}

#[test]
fn ollama_keeps_one_context_and_goes_on_where_it_gives_up_on_a_repeated_token() {
    let fleet = Fleet::of(Model::saying(&[10, 48, 48]));
    let ollama = fleet.engine(Ollama);
    let server = fleet.serve(&[
        &backend("window", Ollama, &ollama, ""),
        &backend("short", Ollama, &ollama, "context = 64, model = 'Served'"),
        "models.m = { backends = ['window'], tokenizer = 'tiny' }",
        "models.short = { backends = ['short'], tokenizer = 'tiny' }",
        "models.bare.backends = ['short']",
    ]);
    let zeros = server.chat(json!({"max_tokens": 100}));
    zeros.assert_says(&"0".repeat(100), "length");
    assert_eq!(zeros.usage()[2], 100);
    let sent = ollama.requests();
    assert!(sent.len() > 1 && sent.iter().all(|seen| seen.body["options"]["num_ctx"] == 4096));

    server.chat(json!({"stop": "00"})).assert_says("", "stop");
    assert_eq!(ollama.requests().pop().unwrap().body["options"]["stop"], json!(["00"]));
    assert_eq!(server.chat(json!({"model": "short", "max_tokens": null})).usage(), [22, 0, 42]);
    ollama.fail(Some(Fault::Status(200, "{\"response\": \"\", \"done\": false}\n".repeat(40))));
    server.chat(json!({})).error(502, "closed its stream");
    ollama.fail(None);
    for model in ["short", "bare"] {
        let long = json!([{"role": "user", "content": "a".repeat(80)}, {"role": "user", "content": "Hi"}]);
        let error =
            server.chat(json!({"model": model, "messages": long})).error(400, "maximum context length");
        assert_eq!(error["code"], "context_length_exceeded");
    }
}

#[test]
fn tenants_cached_prefixes_are_kept_apart_on_engines_that_take_a_salt() {
    let fleet = Fleet::new();
    for kind in [Vllm, Sglang, Dynamo, Nim] {
        let engine = fleet.engine(kind);
        let mut server = fleet.serve(&[
            &backend("a", kind, &engine, ""),
            "models.m = { backends = ['a'], tokenizer = 'tiny' }",
            "tenants = { one.keys = ['1'], two.keys = ['2'] }",
        ]);
        let cached = ["1", "1", "2"].map(|key| {
            server.key = Some(key);
            server.chat(json!({"messages": says(&"a".repeat(600)), "max_tokens": 30})).usage()[1] > 0
        });
        assert_eq!(cached, [false, true, false], "{kind:?}");
    }
}
