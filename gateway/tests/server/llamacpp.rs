//! The llama.cpp driver against a scripted server, for what a real one cannot be made to do.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use roundhouse_testkit::*;
use serde_json::{Value, json};

fn event(json: Value) -> Vec<u8> {
    format!("data: {json}\r\n\r\n").into()
}

#[test]
fn every_sampling_value_is_sent_and_only_listed_fields_are_forwarded() {
    let fake = Fake::agreeable();
    let server = Server::over(&fake, "", "forward_fields = ['mirostat', 'n_predict']\ndefaults = 'model'");
    let fields = json!({"max_tokens": null, "max_completion_tokens": 3, "temperature": null, "min_p": 0.25, "seed": 7,
        "repetition_penalty": 1.5, "logit_bias": {"5": -2}, "mirostat": 2, "n_predict": 99, "typical_p": 0.5});
    let reply = server.chat(fields).ok();
    assert_eq!(
        (reply.header("x-roundhouse-ignored"), reply.header("x-roundhouse-backend")),
        (Some("typical_p"), Some("old"))
    );
    let job = fake.last_job();
    let expected = json!({"n_predict": 3, "temperature": 0.6, "top_k": 20, "top_p": 1.0, "min_p": 0.25, "seed": 7, "repeat_penalty": 1.5,
        "presence_penalty": 0.0, "frequency_penalty": 0.0, "repeat_last_n": 25, "logit_bias": [[5, -2.0]], "mirostat": 2, "typical_p": null});
    expected.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&job[name], value, "{name}"));
}

#[test]
fn what_the_engine_cannot_do_is_refused() {
    let server = Server::over(&Fake::agreeable(), "", "");
    for (fields, param) in [
        (json!({"min_tokens": 1}), "min_tokens"),
        (json!({"echo": true, "logprobs": 1, "max_tokens": 0}), "echo"),
        (json!({"stop_token_ids": [0xf0]}), "stop_token_ids"),
    ] {
        assert_eq!(server.complete(fields).error(400, "not supported")["param"], param);
    }
    server.complete(json!({"echo": true, "max_tokens": 0})).assert_says("A", "length");
}

#[test]
fn a_character_split_across_reads_and_missing_its_ids_arrives_whole_and_is_counted() {
    let progress = event(json!({"prompt_progress": {"cache": 5}, "tokens": [0], "tokens_predicted": 0}));
    let train = token("🚂", 0x82, 3);
    let (head, tail) = train.split_at(train.iter().position(|byte| *byte == 0x9f).unwrap());
    let fake = Fake::llama_server(Script::Pieces(vec![
        progress,
        b":\n\n".into(),
        head.into(),
        tail.into(),
        finished("limit", 5),
    ]));
    let reply =
        Server::over(&fake, "", "").chat(json!({"stream": true, "stream_options": {"include_usage": true}}));
    reply.assert_says("🚂", "length");
    assert_eq!((reply.usage(), &reply.pieces(0)[0]["delta"]["role"]), ([22, 5, 5], &json!("assistant")));
}

#[test]
fn a_stream_that_breaks_off_is_an_error_and_is_not_restarted() {
    let five = || Vec::from_iter((1..=5).map(|total| token("a", 97, total)));
    let (fake, spare) = (Fake::agreeable(), Fake::agreeable());
    let server = Server::over(&fake, &spare.backend("spare"), "fallbacks = ['spare']");
    for (ending, cause) in [
        (vec![], "before it had finished"),
        (event(json!({"error": {"code": 500, "message": "out of memory"}})), "out of memory"),
        (b"data: <html>\n\n".into(), "not in the form"),
        (vec![b'x'; 33 << 20], "endless line"),
    ] {
        fake.play(Script::Pieces([five(), vec![ending]].concat()));
        let streamed = server.chat(json!({"stream": true}));
        streamed.assert_says("aaaaa", "");
        let error = streamed.objects().pop().unwrap();
        assert!(
            error["error"]["message"].as_str().unwrap().contains(cause) && !streamed.text.contains("[DONE]"),
            "{error}"
        );
        server.chat(json!({})).error(502, cause);
    }
    assert_eq!(spare.jobs().len(), 0);
}

#[test]
fn the_engines_refusals_keep_their_meaning_and_are_never_a_200() {
    let fake = Fake::agreeable();
    let config = format!(
        "{}\ntimeout_seconds = 1\napi_key = 'canary'\n[models.m]\nbackends = ['old']\ntokenizer = 'tiny'",
        fake.backend("old")
    );
    let server = Server::with_config(&Model::random(), &config);
    let refusal = |kind: &str| json!({"error": {"type": kind, "message": "no"}}).to_string();
    for (script, status, code) in [
        (Script::Status(400, refusal("exceed_context_size_error")), 400, "context_length_exceeded"),
        (Script::Status(503, refusal("unavailable_error")), 503, "unavailable"),
        (Script::Status(401, refusal("authentication_error")), 502, "backend_error"),
        (Script::Status(500, "<html>".into()), 502, "backend_error"),
    ] {
        fake.play(script);
        assert_eq!(server.chat(json!({"stream": true})).error(status, "llama-server")["code"], code);
    }
    fake.play(Script::Stall(vec![]));
    server.chat(json!({})).error(504, "said nothing");
    assert!(!server.log().contains("canary"));
}

#[test]
fn backends_take_turns_and_a_fallback_serves_what_they_cannot() {
    let (a, b) = (Fake::agreeable(), Fake::agreeable());
    let local = "[backends.local]\ndriver = 'native'\nmodel = 'tiny'\nthreads = 1";
    let model = "[models.m]\nbackends = ['a', 'b']\nfallbacks = ['local']\ntokenizer = 'tiny'\nbalance = 'round-robin'";
    let server =
        Server::with_config(&Model::random(), &[&a.backend("a"), &b.backend("b"), local, model].join("\n"));
    let served_by = |fields| server.chat(fields).ok().header("x-roundhouse-backend").unwrap().to_owned();
    assert_eq!([(); 4].map(|()| served_by(json!({}))), ["a", "b", "a", "b"]);
    assert_eq!(served_by(json!({"min_tokens": 1})), "local");
    a.play(Script::Status(503, String::new()));
    assert_eq!([(); 2].map(|()| served_by(json!({}))), ["b", "b"]);
    b.play(Script::Status(500, String::new()));
    assert_eq!(served_by(json!({})), "local");
}

#[test]
fn an_engine_that_hangs_is_not_waited_for_by_every_request() {
    let asked = Arc::new(AtomicUsize::new(0));
    let count = asked.clone();
    let url = Fake::listen(move |head, _, socket| {
        count.fetch_add(head.contains("/props").into(), SeqCst);
        socket.peek(&mut [0]).map(drop)
    });
    let config = format!(
        "backends.old = {{ driver = 'llamacpp', url = '{url}' }}\nmodels.m = {{ backends = ['old'], tokenizer = 'tiny' }}"
    );
    let server = Server::with_config(&Model::random(), &config);
    for _ in 0..4 {
        server.chat(json!({})).error(504, "said nothing");
    }
    assert!(asked.load(SeqCst) < 4);
}

#[test]
fn an_engine_that_is_down_fails_its_requests_but_not_the_gateway() {
    let url = Fake::listen(|_, _, _| Ok(()));
    let config = format!(
        "backends.old = {{ driver = 'llamacpp', url = '{url}' }}\nmodels.m = {{ backends = ['old'], tokenizer = 'tiny' }}"
    );
    let server = Server::with_config(&Model::random(), &config);
    server.get("/health").ok();
    assert!(!server.chat(json!({})).error(502, "does not answer").to_string().contains("127.0.0.1"));
    assert!(server.get("/metrics").text.contains("roundhouse_backend_up{backend=\"old\"} 0"));
}

#[test]
fn reading_the_prompt_is_timed_as_the_first_token() {
    let progress = event(json!({"prompt_progress": {"cache": 0, "processed": 1}, "tokens": [0]}));
    let fake = Fake::llama_server(Script::Stall(vec![progress]));
    let limits = "first_token_timeout_seconds = 2\nnext_token_timeout_seconds = 1";
    let config =
        format!("models.m = {{ backends = ['old'], tokenizer = 'tiny' }}\n{}\n{limits}", fake.backend("old"));
    Server::with_config(&Model::random(), &config).chat(json!({})).error(504, "for 2 s");
}

#[test]
fn a_token_that_the_server_chokes_on_is_drawn_again_and_the_reply_stays_out_of_the_log() {
    let choke = event(json!({"error": {"code": 500, "message": "Failed to parse input at pos 0: private"}}));
    let fake = Fake::llama_server(Script::Pieces(vec![token("a", 97, 1), choke]));
    let server = Server::over(&fake, "", "");
    assert!(
        server
            .chat(json!({"temperature": 1, "seed": 1, "stream": true}))
            .late_error()
            .contains("broken UTF-8")
    );
    server.complete(json!({"temperature": 1, "max_tokens": 3})).assert_says("aaa", "length");
    assert_eq!(spelled(&fake.last_job()["prompt"]), "{bos}Aaa");
    assert!(!server.log().contains("private") && server.metric("attempts_total", "failed") == 0.0);
}
