//! Keys, tenants' limits, and what is open to whom.

use std::io::Read;

use roundhouse_testkit::*;
use serde_json::json;

const TENANTS: &str = "admin_key = 'admin'
cors_origins = ['https://app.example/']
models.'team/other'.backends = ['local']
tenants.a = { keys = ['key-a', 'key-a2'], models = ['m'] }
tenants.b = { keys = ['key-b'], cache_group = 'a' }
tenants.c = { keys = ['key-c'], cache_group = 'a', max_concurrent = 2 }
tenants.slow = { keys = ['key-slow'], requests_per_minute = 1 }";

fn with_tenants() -> Server {
    let backend = "[backends.local]\ndriver = 'native'\nmodel = 'tiny'\nthreads = 1";
    Server::with_config(&Model::random(), &format!("models.m.backends = ['local']\n{TENANTS}\n{backend}"))
}

#[test]
fn every_route_but_health_needs_a_key() {
    let mut server = with_tenants();
    let openai = "/tokenize /detokenize /metrics /health/../v1/models /v1/models /v1/models/m /v1/completions \
        /v1/chat/completions /v1/responses /v1/embeddings /v1/rerank /v2/rerank /rerank /v1/usage /admin/keys /new";
    let others = "/ /generate /generate_stream /invocations /chat_tokenize /info /v1/messages /v1/messages/count_tokens \
        /api/chat /api/generate /api/embed /api/embeddings /api/show /api/tags /api/ps /api/version";
    for key in [None, Some("key-"), Some("key-a3"), Some("")] {
        server.key = key;
        // All at once, since the refusal of each wrong key is slowed.
        std::thread::scope(|scope| {
            for method in ["GET", "POST", "OPTIONS"] {
                let server = &server;
                for path in openai.split(' ').chain(others.split(' ')) {
                    scope.spawn(move || {
                        let reply = server.request(method, path, &[], "{}");
                        assert_eq!(
                            (reply.status, reply.header("www-authenticate")),
                            (401, Some("Bearer")),
                            "{path}"
                        );
                    });
                }
                scope.spawn(move || {
                    let refusal = server.request(method, "/v1/models", &[], "").error(401, "Bearer");
                    assert_eq!(refusal["code"], "invalid_api_key");
                });
            }
            let post = |path| server.post(path, json!({}));
            scope.spawn(move || assert_eq!(post("/generate").text, ""));
            scope.spawn(move || {
                assert_eq!(post("/v1/messages").json()["error"]["type"], "authentication_error")
            });
            scope.spawn(move || assert!(post("/api/chat").json()["error"].is_string()));
        });
        server.get("/health").ok();
        server.get("/ping").ok();
    }
    server.key = None;
    server
        .request("GET", "/v1/models", &[("authorization", "bearer  key-a2"), ("host", "llm.example")], "")
        .ok();
    server.key = Some("key-a");
    server.get("/new").error(404, "/new");
    server.get("/v1/completions").error(405, "POST");
    server.chat(json!({"messages": says("a private prompt")})).ok();
    assert!(!server.log().contains("key-") && !server.log().contains("private"));
}

#[test]
fn a_bad_key_is_refused_before_the_body_is_sent() {
    let (server, mut status) = (with_tenants(), [0; 12]);
    server
        .send("POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 1000\r\n\r\n")
        .read_exact(&mut status)
        .unwrap();
    assert_eq!(&status, b"HTTP/1.1 401");
}

#[test]
fn metrics_need_the_admin_key_or_their_own_listener() {
    let mut server = Server::native(
        &Model::random(),
        "metrics_listen = '127.0.0.1:0'\nadmin_key = 'admin'\ntenants.a.keys = ['key-a']",
        "",
    );
    server.key = Some("key-a");
    server.get("/metrics").error(401, "admin key");
    server.key = Some("admin");
    server.get("/metrics").ok();
    server.get("/v1/models").error(401, "API key");

    server.key = None;
    server.address = server.log().split("http://").nth(1).unwrap().split('/').next().unwrap().to_owned();
    assert_eq!(server.metric("backend_up", "local"), 1.0);
    server.get("/v1/models").error(404, "no route");
}

#[test]
fn a_tenant_sees_only_its_own_models() {
    let mut server = with_tenants();
    server.key = Some("key-b");
    assert_eq!(server.get("/v1/models").json()["data"].as_array().unwrap().len(), 2);
    for path in ["/v1/models/team/other", "/v1/models/team%2Fother"] {
        assert_eq!(server.get(path).json()["id"], "team/other");
    }
    server.chat(json!({"model": "gpt"})).error(404, "you may use: m, team/other");

    server.key = Some("key-a");
    assert!(!server.get("/v1/models").text.contains("other"));
    assert_eq!(server.get("/v1/models/team/other").error(404, "you may use: m")["code"], "model_not_found");
    server.chat(json!({"model": "team/other"})).error(404, "you may use: m");
    assert!(!server.chat(json!({"model": "gpt"})).text.contains("other"));
}

#[test]
fn a_spent_rate_says_when_to_retry() {
    let mut server = with_tenants();
    server.key = Some("key-slow");
    server.chat(json!({})).ok();
    let refused = server.complete(json!({"stream": true}));
    refused.error(429, "requests_per_minute");
    assert!((1..=60).contains(&refused.header("retry-after").unwrap().parse::<u32>().unwrap()));
    server.key = Some("key-a");
    server.chat(json!({})).ok();
}

#[test]
fn aborted_streams_give_their_slots_back() {
    let fake = Fake::llama_server(Script::Stall(vec![token("a", 1, 1)]));
    let mut server =
        Server::over(&fake, "admin_key = 'admin'\ntenants.a = { keys = ['key-a'], max_concurrent = 2 }", "");
    server.key = Some("key-a");
    for _ in 0..25 {
        let mut streams = [(); 2].map(|()| server.open(json!({"stream": true})));
        for stream in &mut streams {
            let mut status = [0; 12];
            stream.read_exact(&mut status).unwrap();
            assert_eq!(&status, b"HTTP/1.1 200");
        }
        assert!(server.chat(json!({})).header("retry-after").is_some());
        drop(streams);
        eventually("nothing is in flight", || server.metric("requests_in_flight", "") == 0.0);
    }
    assert_eq!(server.metric("requests_total", "cancelled"), 50.0);
    server.chat(json!({"stop": "a"})).ok();
}

#[test]
fn tenants_share_cached_prefixes_only_within_a_group() {
    let mut server = with_tenants();
    for (key, cached) in [("key-a", 0), ("key-b", 0), ("key-a2", 592), ("key-c", 592), ("key-slow", 0)] {
        server.key = Some(key);
        assert_eq!(server.complete(json!({"prompt": vec![1; 600]})).usage()[1], cached, "{key}");
    }
}

#[test]
fn without_keys_other_sites_are_kept_out() {
    let server = Server::of(&Model::random());
    for host in ["localhost", "LOCALHOST:80", "127.0.0.1:8000", "[::1]:8000"] {
        server.request("GET", "/v1/models", &[("host", host)], "").ok();
    }
    for header in [
        ("host", "evil.example"),
        ("host", "localhost.evil.example:8000"),
        ("origin", "https://evil.example"),
        ("origin", "null"),
    ] {
        server.request("POST", "/v1/completions", &[header], "{}").error(403, header.0);
    }
    let preflight = server.request("OPTIONS", "/v1/completions", &[("origin", "http://localhost:3000")], "");
    assert_eq!((preflight.status, preflight.header("access-control-allow-origin")), (405, None));
}

#[test]
fn with_keys_listed_origins_may_call_from_a_browser() {
    let server = with_tenants();
    for (origin, status, allowed) in
        [("https://app.example", 200, true), ("https://evil.example", 401, false)]
    {
        let reply = server.request("OPTIONS", "/v1/completions", &[("origin", origin)], "");
        assert_eq!(
            (reply.status, reply.header("access-control-allow-origin")),
            (status, allowed.then_some(origin))
        );
    }
}
