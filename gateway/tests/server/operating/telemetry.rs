//! Metrics, logs and traces.

use std::io::Write;
use std::sync::{Arc, Mutex};

use roundhouse_testkit::*;
use serde_json::{Value, json};

use crate::engines::{Fault, Kind};
use crate::fleet::*;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

fn traced(server: &Server, flags: &str) -> Reply {
    let (parent, body) = (
        format!("00-{TRACE}-b7ad6b7169203331-{flags}"),
        json!({"messages": says("a private prompt"), "temperature": 0}),
    );
    server.request(
        "POST",
        "/v1/chat/completions",
        &[("traceparent", &parent), ("tracestate", "a=1")],
        body.to_string(),
    )
}

#[test]
fn a_span_continues_the_callers_trace_and_the_engine_continues_the_span() {
    let (fleet, exports) = (Fleet::new(), Arc::<Mutex<Vec<Value>>>::default());
    let (engine, received) = (fleet.engine(Kind::Vllm), exports.clone());
    let collector = Fake::listen(move |head, body, socket| {
        assert!(head.starts_with("POST /v1/traces ") && head.contains("x-team: a"), "{head}");
        received.lock().unwrap().push(serde_json::from_slice(body)?);
        socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")
    });
    let serve = |top: &str| {
        fleet.serve(&[
            top,
            &backend("a", Kind::Vllm, &engine, ""),
            "models.m = { backends = ['a'], tokenizer = 'tiny' }",
        ])
    };
    let passed_on = |text: &str| engine.requests().pop().unwrap().head.contains(text);
    traced(&serve(""), "01").ok();
    assert!(
        passed_on(&format!("traceparent: 00-{TRACE}-b7ad6b7169203331-01")) && passed_on("tracestate: a=1")
    );

    let mut server = serve(&format!("traces = {{ endpoint = '{collector}/', headers.x-team = 'a' }}"));
    traced(&server, "00").ok();
    server.complete(json!({"prompt": [9999]})).error(400, "");
    let [prompt, ..] = traced(&server, "01").usage();
    server.signal("-TERM");
    assert!(server.process.wait().unwrap().success());

    let exports = exports.lock().unwrap();
    let spans = exports
        .iter()
        .flat_map(|export| export["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap());
    let [refused, span] = Vec::from_iter(spans)[..] else { panic!("{exports:?}") };
    assert_eq!(
        json!([refused["name"], refused["status"]["code"], refused["parentSpanId"]]),
        json!(["text_completion m", 2, ""])
    );
    assert_eq!(
        json!([span["name"], span["traceId"], span["parentSpanId"], span["status"]["code"]]),
        json!(["chat m", TRACE, "b7ad6b7169203331", 0])
    );
    assert!(passed_on(&format!("traceparent: 00-{TRACE}-{}-01", span["spanId"].as_str().unwrap())));
    for (key, value) in [
        ("gen_ai.usage.input_tokens", json!({"intValue": prompt.to_string()})),
        ("gen_ai.request.temperature", json!({"doubleValue": 0.0})),
        ("gen_ai.response.finish_reasons", json!({"arrayValue": {"values": [{"stringValue": "stop"}]}})),
        ("roundhouse.backend", json!({"stringValue": "a"})),
    ] {
        assert!(
            span["attributes"].as_array().unwrap().contains(&json!({"key": key, "value": value})),
            "{key}"
        );
    }
    assert!(!span.to_string().contains("private"));
}

#[test]
fn metrics_and_json_logs_tell_how_a_request_fared_and_no_caller_can_add_a_label() {
    let fleet = Fleet::new();
    let engine = fleet.engine(Kind::Vllm);
    engine.fail(Some(Fault::Overloaded));
    let config = [
        NATIVE,
        &backend("a", Kind::Vllm, &engine, ""),
        "models.m = { backends = ['a'], fallbacks = ['local'], tokenizer = 'tiny' }",
    ];
    let folder = tempfile::tempdir().unwrap();
    fleet.model.write(&folder.path().join("tiny"));
    std::fs::write(folder.path().join("config"), config.join("\n")).unwrap();
    let mut command = roundhouse(&folder);
    command.args(["serve", "--config", "config", "--log-format", "JSON"]);
    let server = Server::spawn(command, folder);

    let reply = server.chat(json!({"max_tokens": 3})).ok();
    server.chat(json!({"model": "made-up"})).error(404, "");
    server.chat(json!({"logit_bias": {"9999": 1}})).error(400, "");
    let local = r#"model="m",backend="local""#;
    for (name, label, value) in [
        ("backend_time_to_first_token_seconds_count", local, 1.0),
        ("backend_time_between_tokens_seconds_count", local, 2.0),
        ("backend_queue_time_seconds_count", local, 1.0),
        ("backend_request_duration_seconds_count", local, 1.0),
        ("backend_tokens_total", "output", 3.0),
        ("retries_total", r#"backend="a""#, 1.0),
        ("errors_total", r#"tenant="anonymous",model="m",code="invalid_value""#, 1.0),
        ("http_responses_total", "404", 1.0),
    ] {
        assert_eq!(server.metric(name, label), value, "{name}");
    }
    assert!(
        !server.get("/metrics").text.contains("made-up")
            && !server.get("/admin/metrics").ok().text.contains("tenant=")
    );
    let lines = Vec::from_iter(server.log().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let ended = lines.iter().find(|line| line["message"] == "ended").unwrap();
    assert_eq!(
        json!([ended["id"], ended["backend"], ended["output_tokens"]]),
        json!([reply.header("x-request-id"), "local", 3])
    );
}
