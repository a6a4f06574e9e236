//! Clients that hang up, stall, or speak unusual HTTP.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Barrier};

use roundhouse_testkit::*;
use serde_json::json;

/// Reads up to and including the first line that contains `text`.
pub fn read_until(reader: &mut BufReader<TcpStream>, text: &str) {
    assert!(reader.lines().any(|line| line.unwrap().contains(text)), "the connection closed before `{text}`");
}

/// The window is so long that no request here could end by itself.
#[test]
fn a_client_that_hangs_up_frees_the_engine_wherever_its_request_is() {
    let mut model = Model::random();
    model.weights.config["max_position_embeddings"] = json!(1 << 21);
    let server = Server::native(&model, "", "max_running = 1\nmax_queued = 1\nkv_cache_tokens = 2097152");
    let load_is = |running: f64, waiting: f64| {
        eventually("the load settles", || {
            let kv_is_held = server.metric("backend_kv_tokens", "") > 0.0;
            (server.metric("backend_running", ""), server.metric("backend_waiting", ""), kv_is_held)
                == (running, waiting, running > 0.0)
        })
    };

    let before_first_token = server.open(json!({"stream": true, "prompt": vec![1; 1 << 20]}));
    load_is(1.0, 0.0);
    let queued = server.open(json!({"stream": true}));
    load_is(1.0, 1.0);
    let refused = server.complete(json!({"stream": true}));
    assert_eq!(
        (&refused.error(429, "full")["code"], refused.header("retry-after")),
        (&json!("engine_overloaded"), Some("1"))
    );
    drop(queued);
    load_is(1.0, 0.0);
    drop(before_first_token);
    load_is(0.0, 0.0);

    let unstreamed = server.open(json!({}));
    load_is(1.0, 0.0);
    drop(unstreamed);
    load_is(0.0, 0.0);

    let mut mid_stream = BufReader::new(server.open(json!({"stream": true})));
    read_until(&mut mid_stream, "data:");
    drop(mid_stream);
    load_is(0.0, 0.0);
    assert_eq!(server.metric("requests_total", "cancelled"), 4.0);
}

#[test]
fn a_client_that_hangs_up_closes_the_remote_engines_connection() {
    for (pieces, stream) in [(vec![], true), (vec![token("a", 1, 1)], true), (vec![token("a", 1, 1)], false)]
    {
        let fake = Fake::llama_server(Script::Stall(pieces));
        let server = Server::over(&fake, "", "");
        let client = server.open(json!({"stream": stream}));
        eventually("the engine has the job", || fake.open_jobs() == 1);
        drop(client);
        eventually("the job is cancelled", || fake.open_jobs() == 0);
    }
}

#[test]
fn a_client_that_stops_reading_is_cut_off_and_is_no_fault_of_the_engine() {
    let fake = Fake::llama_server(Script::Endless("x".repeat(1000)));
    let config = format!(
        "write_timeout_seconds = 4\n{}\ntimeout_seconds = 2\n[models.m]\nbackends = ['old']\ntokenizer = 'tiny'",
        fake.backend("old")
    );
    let server = Server::with_config(&Model::random(), &config);
    let _stalled = server.open(json!({"stream": true}));
    eventually("the engine has the job", || fake.open_jobs() == 1);
    server.complete(json!({"stream": true, "max_tokens": 100})).assert_says(&"x".repeat(100_000), "length");

    eventually("the write times out", || {
        server.metric("requests_total", "cancelled") == 1.0 && fake.open_jobs() == 0
    });
    assert_eq!(server.metric("requests_total", "failed"), 0.0);
    // The engine had a gigabyte to give; only what fits the socket's buffers was taken.
    assert!(server.metric("tokens_total", "output") < 50_000.0);
}

#[test]
fn one_connection_serves_many_requests_and_answers_expect() {
    let server = Server::over(&Fake::agreeable(), "", "");
    let mut connection = BufReader::new(server.send("HEAD /health HTTP/1.1\r\nhost: localhost\r\n\r\n"));
    read_until(&mut connection, "200 OK");
    for _ in 0..2 {
        let body = json!({"model": "m", "prompt": "A", "stream": true}).to_string();
        let head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nexpect: 100-continue";
        write!(connection.get_mut(), "{head}\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
        read_until(&mut connection, "100 Continue");
        connection.get_mut().write_all(body.as_bytes()).unwrap();
        read_until(&mut connection, "[DONE]");
        assert!((&mut connection).lines().any(|line| line.unwrap() == "0"));
    }
}

#[test]
fn old_or_broken_http_gets_an_answer() {
    let server = Server::over(&Fake::agreeable(), "", "");
    let body = json!({"model": "m", "prompt": "A", "stream": true}).to_string();
    let old = format!("POST /v1/completions HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    for (request, ending) in [(old.as_str(), "data: [DONE]\n\n"), ("not http at all\r\n\r\n", "\r\n\r\n")] {
        let mut answer = String::new();
        server.send(request).read_to_string(&mut answer).unwrap();
        assert!(
            answer.ends_with(ending) && answer.contains(if request == old { " 200 " } else { " 400 " }),
            "{answer}"
        );
    }
}

#[test]
fn sigterm_lets_an_open_stream_finish() {
    let barrier = Arc::new(Barrier::new(2));
    let fake = Fake::llama_server(Script::Paused(token("a", 1, 1), barrier.clone(), finished("eos", 1)));
    let mut server = Server::over(&fake, "", "");
    let mut stream = BufReader::new(server.open(json!({"stream": true})));
    read_until(&mut stream, "data:");
    server.signal("-TERM");
    eventually("the server is stopping", || server.log().contains("stopping"));
    barrier.wait();
    read_until(&mut stream, "[DONE]");
    assert!(server.process.wait().unwrap().success());
}
