//! What is too large, on every route.

use std::io::{Read, Write};

use roundhouse_testkit::*;
use serde_json::{Value, json};

const ROUTES: &str = "/v1/chat/completions /v1/completions /v1/responses /v1/embeddings /v1/rerank /v1/messages \
    /v1/messages/count_tokens /tokenize /detokenize / /invocations /generate /generate_stream /chat_tokenize /api/chat \
    /api/generate /api/embed /api/embeddings /api/show /admin/keys /admin/backends/old/chat";

#[test]
fn endless_heads_and_bodies_and_deep_json_are_refused_on_every_route() {
    let fake = Fake::agreeable();
    let server = Server::over(&fake, "max_body_bytes = 300000", "");
    for path in ROUTES.split_whitespace() {
        let deep = server.request("POST", path, &[], format!(r#"{{"tenant": {}"#, "[".repeat(200_000)));
        assert!([400, 422].contains(&deep.status), "{path}: {deep:?}");
        let head = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\n");
        let (header, chunk) =
            (format!("x: {}\r\n", "a".repeat(8000)), format!("1000\r\n{}\r\n", " ".repeat(4096)));
        for (start, piece, status) in
            [("", header, b" 400"), ("transfer-encoding: chunked\r\n\r\n", chunk, b" 413")]
        {
            let (mut socket, mut line) = (server.send(&format!("{head}{start}")), [0; 12]);
            // Past both limits. What it sends after a refusal may be cut off.
            let _ = socket.write_all(piece.repeat(150).as_bytes());
            socket.read_exact(&mut line).unwrap();
            assert!(line.ends_with(status), "{path}");
        }
    }
    assert_eq!(fake.jobs().len(), 0);
}

#[test]
fn huge_lists_and_counts_are_refused_on_every_route() {
    let fake = Fake::agreeable();
    let (server, many) = (Server::over(&fake, "", ""), |item: Value| json!(vec![item; 20_000]));
    let turns = || many(says("a")[0].take());
    for (path, body, limit) in [
        ("/v1/chat/completions", json!({"messages": turns()}), "16384"),
        ("/v1/chat/completions", json!({"messages": says("a"), "n": 1e9}), "128"),
        ("/v1/completions", json!({"prompt": many(json!("a"))}), "512"),
        ("/v1/responses", json!({"input": turns()}), "16384"),
        ("/v1/responses", json!({"input": "a", "tools": many(json!({}))}), "512"),
        ("/v1/embeddings", json!({"input": many(json!("a"))}), "2048"),
        ("/v1/rerank", json!({"query": "a", "documents": many(json!("a"))}), "2048"),
        ("/v1/messages", json!({"messages": turns(), "max_tokens": 1}), "16384"),
        (
            "/v1/messages/count_tokens",
            json!({"messages": says("a"), "stop_sequences": many(json!("a"))}),
            "64",
        ),
        ("/generate", json!({"inputs": "a", "parameters": {"best_of": 1e9}}), "1 to 2"),
        ("/api/chat", json!({"messages": turns()}), "16384"),
        ("/api/embed", json!({"input": many(json!("a"))}), "2048"),
    ] {
        let reply = server.post(path, body);
        assert!([400, 422].contains(&reply.status) && reply.text.contains(limit), "{path}: {reply:?}");
    }
    assert_eq!(fake.jobs().len(), 0);
}
