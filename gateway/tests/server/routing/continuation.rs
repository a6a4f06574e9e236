//! A reply whose engine fails goes on elsewhere, wherever that can be right.

use roundhouse_testkit::*;
use serde_json::json;

use crate::engines::{Fault, Kind};
use crate::fleet::*;

#[test]
fn a_reply_goes_on_from_any_engine_and_any_token_and_is_charged_once() {
    let (server, engines) = Fleet::new().of_every_kind("", "fallbacks = ['local']");
    let mut replies = 0.0;
    for (kind, engine) in &engines {
        for tokens in [1, 3, 5, 8, 12] {
            // A reply that ends well keeps the engine in rotation.
            for fault in
                [Some(if tokens == 3 { Fault::ErrorAfter(tokens) } else { Fault::CloseAfter(tokens) }), None]
            {
                engine.fail(fault);
                let reply = server.chat(streamed(kind.driver(), json!({})));
                let seen = (reply.choice(0), reply.usage()[2], reply.backend());
                assert_eq!(
                    seen,
                    ((SAYING.into(), "stop".into()), SAYING_TOKENS, kind.driver().into()),
                    "after {tokens}"
                );
                replies += 1.0;
            }
        }
    }
    let counted = ["\"prompt\"", "\"output\""].map(|kind| server.metric("tokens_total", kind) / replies);
    assert_eq!(
        (counted, server.metric("continuations_total", "")),
        ([22.0, SAYING_TOKENS as f64], replies / 2.0)
    );
}

#[test]
fn any_engine_takes_over_with_stops_limits_logprobs_and_choices_intact() {
    let fleet = Fleet::new();
    let first = fleet.engine(Kind::Vllm);
    for kind in Kind::ALL.into_iter().filter(|kind| *kind != Kind::OpenAi) {
        let second = fleet.engine(kind);
        let server = fleet.serve(&[
            &backend("first", Kind::Vllm, &first, ""),
            &backend("second", kind, &second, ""),
            "models.m = { backends = ['first'], fallbacks = ['second'], same_model = ['second'], tokenizer = 'tiny' }",
        ]);
        let after = |tokens, fields| {
            first.fail(Some(Fault::CloseAfter(tokens)));
            server.chat(streamed("m", fields))
        };
        // Inside the emoji.
        let whole = after(5, json!({}));
        assert_eq!((whole.choice(0).0, whole.usage()[2]), (SAYING.into(), SAYING_TOKENS), "{kind:?}");
        after(9, json!({"stop": " efg"})).assert_says("bcd🚂", "stop");
        let limited = after(1, json!({"max_tokens": 3, "n": 2, "logprobs": true}));
        let scored = limited
            .pieces(1)
            .iter()
            .filter_map(|piece| piece["logprobs"]["content"].as_array())
            .flatten()
            .count();
        assert_eq!(
            (limited.choice(1), limited.usage()[2], scored),
            (("bcd".into(), "length".into()), 6, 3),
            "{kind:?}"
        );
        assert_eq!(server.metric("continuations_total", ""), 3.0);
        let penalised = after(1, json!({"repetition_penalty": 1.1}));
        assert_eq!(penalised.choice(0).0, if kind == Kind::Sglang { "b" } else { SAYING });
    }
}

#[test]
fn an_engine_that_stalls_is_left_and_its_job_cancelled() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::Tgi);
    engine.fail(Some(Fault::StallAfter(2)));
    let model = "models.m = { backends = ['a'], fallbacks = ['local'], tokenizer = './tiny/' }";
    let server =
        fleet.serve(&[NATIVE, &backend("a", Kind::Tgi, &engine, "next_token_timeout_seconds = 1"), model]);
    server.chat(streamed("m", json!({}))).assert_says(SAYING, "stop");
    eventually("the stalled job is cancelled", || engine.open() == 0);
}

#[test]
fn a_reply_that_cannot_be_continued_correctly_ends_in_an_error() {
    let fleet = Fleet::new();
    let engines = [Kind::Vllm, Kind::Vllm, Kind::Vllm, Kind::Ollama].map(|kind| (kind, fleet.engine(kind)));
    let lines = ["a", "b", "c", "other"]
        .iter()
        .zip(&engines)
        .map(|(name, (kind, engine))| backend(name, *kind, engine, ""));
    let server = fleet.serve(&[
        &Vec::from_iter(lines).join("\n"),
        &NATIVE.replace("'tiny'", &format!("{:?}", fleet.folder.path())),
        "models.m = { backends = ['a'], fallbacks = ['b', 'c'], tokenizer = 'tiny', forward_fields = ['novel'] }",
        "models.twice = { backends = ['a'], fallbacks = ['b', 'c'], tokenizer = 'tiny', continuations = 2 }",
        "models.never = { backends = ['a'], fallbacks = ['b'], tokenizer = 'tiny', continuations = 0 }",
        "models.other = { backends = ['a'], fallbacks = ['other', 'local'], tokenizer = 'tiny' }",
        "models.bare = { backends = ['a'], fallbacks = ['b'] }",
    ]);
    let [a, b, c, other] = engines.each_ref().map(|(_, engine)| engine);
    a.fail(Some(Fault::CloseAfter(2)));
    for (model, fields, cause) in [
        ("m", json!({"temperature": 1, "seed": 1}), "it has a seed"),
        ("m", json!({"frequency_penalty": 0.1}), "penalties"),
        ("m", json!({"novel": 1}), "forwarded"),
        ("bare", json!({}), "only its engine knows"),
        ("never", json!({}), "broke off"),
        ("other", json!({}), "broke off"),
    ] {
        let reply = server.chat(streamed(model, fields));
        reply.assert_says("bc", "");
        assert!(reply.late_error().contains(cause), "{model}: {}", reply.text);
    }
    assert_eq!((b.requests().len(), other.requests().len()), (0, 0));
    server.chat(streamed("m", json!({"seed": 1, "repetition_penalty": 1.1}))).assert_says(SAYING, "stop");

    b.fail(Some(Fault::CloseAfter(1)));
    let crasher = server.chat(streamed("m", json!({})));
    assert_eq!(
        (crasher.choice(0).0, crasher.late_error().is_empty(), c.requests().len()),
        ("bcd".into(), false, 0)
    );
    server.chat(streamed("twice", json!({}))).assert_says(SAYING, "stop");
}

#[test]
fn a_fallback_that_may_run_another_model_is_sent_messages_and_not_our_prompt() {
    let fleet = Fleet::new();
    // Ollama alone has another name for the model.
    let [first, namesake, other] = [Kind::Vllm, Kind::Vllm, Kind::Ollama].map(|kind| fleet.engine(kind));
    let server = fleet.serve(&[
        &backend("first", Kind::Vllm, &first, ""),
        &backend("namesake", Kind::Vllm, &namesake, ""),
        &backend("other", Kind::Ollama, &other, ""),
        "models.a = { backends = ['first'], fallbacks = ['namesake'], tokenizer = 'tiny' }",
        "models.b = { backends = ['first'], fallbacks = ['other'], tokenizer = 'tiny' }",
        "models.c = { backends = ['first'], fallbacks = ['other'], same_model = ['other'], tokenizer = 'tiny' }",
    ]);
    first.fail(Some(Fault::CloseAfter(0)));
    for (model, engine, is_sent_messages) in
        [("a", &namesake, false), ("b", &other, true), ("c", &other, false)]
    {
        server.chat(streamed(model, json!({}))).assert_says(SAYING, "stop");
        let sent = engine.requests().pop().unwrap();
        assert_eq!(sent.body.get("messages").is_some(), is_sent_messages, "{model}");
    }
}
