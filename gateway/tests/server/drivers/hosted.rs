//! The `openai` driver, for servers that are each a little different.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use roundhouse_testkit::*;
use serde_json::json;

use crate::engines::{Fault, Kind};
use crate::fleet::*;

#[test]
fn reasoning_by_either_name_and_a_content_filter_come_through() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::OpenAi);
    let server = fleet.serve(&[&backend("a", Kind::OpenAi, &engine, ""), "models.m.backends = ['a']"]);
    let deltas = [
        json!({"reasoning": "one "}),
        json!({"reasoning_content": "two", "reasoning": "two"}),
        json!({"content": "\"error\""}),
    ];
    let events = deltas.into_iter().map(|delta| json!({"choices": [{"delta": delta}]})).chain([
        json!({"choices": [{"finish_reason": "content_filter"}], "error": null}),
        json!({"usage": {"prompt_tokens": 5, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}}),
    ]);
    engine.fail(Some(Fault::Status(
        200,
        events.map(|event| format!("event: chunk\r\ndata:{event}\r\n\r\n")).collect(),
    )));
    let (whole, streamed) = (server.chat(json!({})), server.chat(streamed("m", json!({}))));
    whole.assert_says("\"error\"", "content_filter");
    assert_eq!(
        (&whole.pieces(0)[0]["message"]["reasoning_content"], whole.usage()),
        (&json!("one two"), [5, 4, 2])
    );
    assert_eq!((&streamed.pieces(0)[0]["delta"]["role"], streamed.usage()), (&json!("assistant"), [5, 4, 2]));
}

#[test]
fn a_server_that_neither_streams_nor_gives_logprobs_is_served_and_stays_in_rotation() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::OpenAi);
    let server = fleet.serve(&[&backend("a", Kind::OpenAi, &engine, ""), "models.m.backends = ['a']"]);
    let whole = json!({"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]});
    engine.fail(Some(Fault::Status(200, whole.to_string())));
    server.chat(json!({})).assert_says("ok", "stop");
    (0..4).for_each(|_| {
        assert_eq!(server.chat(json!({"logprobs": true})).error(400, "gave none")["param"], "logprobs")
    });
    assert_eq!(server.metric("attempts_total", "failed"), 0.0);
}

#[test]
fn the_operator_says_which_fields_a_server_has_and_what_it_calls_them() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::Vllm);
    let fields = "fields = { max_tokens = 'max_completion_tokens', top_k = true, presence_penalty = false }";
    let server = fleet.serve(&[
        &backend("a", Kind::OpenAi, &engine, fields),
        &backend("b", Kind::OpenAi, &engine, "fields.max_tokens = false"),
        "models = { m.backends = ['a'], unlimited.backends = ['b'] }",
    ]);
    server.chat(json!({"max_tokens": 3, "temperature": 1, "top_k": 1})).assert_says("bcd", "length");
    let sent = engine.requests().pop().unwrap().body;
    assert_eq!(
        json!([sent["max_completion_tokens"], sent["top_k"], sent["max_tokens"], sent["presence_penalty"]]),
        json!([3, 1, null, null])
    );
    assert_eq!(
        server.chat(json!({"presence_penalty": 1})).error(400, "not supported")["param"],
        "presence_penalty"
    );
    server.chat(json!({"model": "unlimited", "max_tokens": 3})).assert_says("bcd", "length");
}

#[test]
fn a_private_ca_is_trusted_where_it_is_named_and_a_server_needs_no_list_of_models() {
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());
    let tls =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(ours.signing_key.serialize_der());
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls = Arc::new(tls.with_single_cert(vec![ours.cert.der().clone()], key.into()).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for socket in listener.incoming() {
            let mut stream = rustls::StreamOwned::new(
                rustls::ServerConnection::new(tls.clone()).unwrap(),
                socket.unwrap(),
            );
            let mut request = [0; 8192];
            let is_chat =
                stream.read(&mut request).is_ok() && request.starts_with(b"POST /api/chat/completions?v=1 ");
            let event = json!({"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]});
            let (status, body) =
                if is_chat { (200, format!("data: {event}\n\n")) } else { (404, String::new()) };
            let _ = write!(
                stream,
                "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
            let _ = stream.read_to_end(&mut Vec::new());
        }
    });

    let folder = tempfile::tempdir().unwrap();
    let lines = [("m", ours), ("other", other)].map(|(name, certified)| {
        let file = folder.path().join(name);
        std::fs::write(&file, format!("\u{feff}{}", certified.cert.pem().replace('\n', "\r\n"))).unwrap();
        format!(
            "backends.{name} = {{ driver = 'openai', url = 'HTTPS://localhost:{port}/?v=1', api_prefix = 'api/', model = 'any', ca_file = {file:?} }}
            models.{name}.backends = ['{name}']"
        )
    });
    let server = Server::with_config(&Model::random(), &lines.join("\n"));
    server.chat(json!({})).assert_says("ok", "stop");
    server.chat(json!({"model": "other"})).error(503, "certificate");
}

#[test]
fn output_that_an_engine_hides_until_its_count_is_charged_past_the_end_of_a_budget() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::OpenAi);
    let budget = "tenants.a = { keys = ['a'], tokens_per_day = 2000 }";
    let mut server =
        fleet.serve(&[&backend("a", Kind::OpenAi, &engine, ""), "models.m.backends = ['a']", budget]);
    server.key = Some("a");
    let long = json!([{"role": "assistant", "reasoning_content": "a".repeat(9000)}]);
    assert_eq!(server.chat(json!({"messages": long})).error(429, "budget")["code"], "insufficient_quota");

    let usage = json!({"prompt_tokens": 5, "completion_tokens": 5000});
    let event = json!({"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}], "usage": usage});
    engine.fail(Some(Fault::Status(200, format!("data: {event}\n\n"))));
    let reply = server.chat(json!({"max_tokens": null}));
    assert_eq!((reply.choice(0).1, reply.usage()), ("stop".into(), [5, 0, 5000]));
    server.chat(json!({})).error(429, "has 0 tokens left");
}
