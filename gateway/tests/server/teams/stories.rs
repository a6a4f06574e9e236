//! What is told of one request, by its id.

use std::io::Write;
use std::sync::{Arc, Mutex};

use super::*;

fn story(server: &Server, reply: &Reply) -> Value {
    server.admin(&format!("/admin/requests/{}", reply.header("x-request-id").unwrap())).ok().json()
}

fn attempts(story: &Value) -> Vec<String> {
    let attempt =
        |it: &Value| format!("{} {} {}", it["backend"], it["outcome"], it["error"]["code"]).replace('"', "");
    story["attempts"].as_array().unwrap().iter().map(attempt).collect()
}

#[test]
fn a_story_has_each_attempt_and_why_it_failed_but_no_text() {
    let failing = Fake::llama_server(Script::Status(
        500,
        json!({"error": {"message": "choked on canary"}}).to_string(),
    ));
    let spare = Fake::agreeable();
    let price = "price = { input = 1_000_000, output = 0 }";
    let top = format!("admin_key = 'admin'\ntenants.a.keys = ['key-a']\n{}\n{price}", spare.backend("spare"));
    let server = Server::over(&failing, &top, "fallbacks = ['spare']\nsame_model = ['spare']");
    let ask = |fields| {
        server.with(
            "key-a",
            "POST",
            "/v1/completions",
            merged(json!({"model": "m", "prompt": "canary"}), fields),
        )
    };

    let reply = ask(json!({})).ok();
    let told = story(&server, &reply);
    assert_eq!(attempts(&told), ["old failed backend_error", "spare accepted null"]);
    assert_eq!(
        [&told["status"], &told["error"], &told["backend"]],
        [&json!(200), &Value::Null, &json!("spare")]
    );
    let [queue, prepare, generate, all] =
        ["queue_ms", "prepare_ms", "generate_ms", "duration_ms"].map(|it| told[it].as_u64().unwrap());
    assert_eq!(queue + prepare + generate, all);
    assert!(told["replica"].as_str().unwrap().ends_with(&format!("/{}", server.process.id())), "{told}");
    assert_eq!(
        server.admin(&format!("/admin/requests/{}", reply.json()["id"].as_str().unwrap())).json(),
        told
    );

    failing.play(Script::Pieces(vec![token("a", 97, 1)]));
    let continued = story(&server, &ask(json!({"stream": true})));
    assert_eq!(attempts(&continued), ["old failed backend_error", "spare accepted null"]);
    // The spare has read the prompt and the first token.
    assert_eq!(continued["backend_cost"], continued["prompt_tokens"].as_f64().unwrap() + 1.0, "{continued}");

    server.with("admin", "POST", "/admin/backends/old/drain", Value::Null).ok();
    spare.play(Script::Pieces(vec![token("a", 97, 1)]));
    let [streamed, whole] = [true, false].map(|stream| story(&server, &ask(json!({"stream": stream}))));
    assert_eq!(attempts(&whole), ["old skipped unavailable", "spare failed backend_error"]);
    assert_eq!([&streamed["status"], &whole["status"]], [200, 502]);
    assert!(streamed["error"]["code"] == "backend_error" && streamed["outcome"] == "failed", "{streamed}");
    assert!(![told, continued, streamed, whole].iter().any(|story| story.to_string().contains("canary")));
}

#[test]
fn a_refused_request_has_a_story_wherever_it_was_refused() {
    let site = Site::new(
        "max_body_bytes = 2000\ntenants = { a.keys = ['key-a'], b = { keys = ['key-b'], tokens_per_day = 1 }, c.keys = ['key-c'] }",
    );
    let server = site.serve();
    server.with("admin", "POST", "/admin/tenants/c/suspend", Value::Null).ok();
    let chat = |fields| merged(json!({"model": "m", "messages": says("canary")}), fields).to_string();
    for (key, path, body, tenant, code) in [
        ("canary", "/v1/chat/completions", chat(json!({})), "", "invalid_api_key"),
        ("key-c", "/v1/chat/completions", chat(json!({})), "c", "forbidden"),
        ("key-a", "/v1/chat/completions", "canary ".repeat(500), "a", "request_too_large"),
        ("key-a", "/v1/chat/completions", "{\"canary".into(), "a", "invalid_value"),
        (
            "key-a",
            "/v1/chat/completions",
            chat(json!({"messages": [{"role": "canary", "content": "x"}]})),
            "a",
            "invalid_value",
        ),
        (
            "key-a",
            "/v1/chat/completions",
            chat(json!({"messages": [{"role": "user", "content": [{"type": "canary"}]}]})),
            "a",
            "",
        ),
        ("key-a", "/v1/chat/completions", chat(json!({"tool_choice": "canary"})), "a", "invalid_value"),
        ("key-a", "/v1/chat/completions", chat(json!({"model": "large"})), "a", "model_not_found"),
        (
            "key-a",
            "/generate",
            json!({"inputs": "canary", "parameters": {"top_p": 7}}).to_string(),
            "a",
            "invalid_value",
        ),
        ("key-b", "/v1/chat/completions", chat(json!({})), "b", "insufficient_quota"),
    ] {
        let reply = server.request("POST", path, &[("x-api-key", key)], body);
        let told = story(&server, &reply);
        assert!(reply.status >= 400 && told["status"] == reply.status && told["tenant"] == tenant, "{told}");
        assert!(
            told["error"]["code"].as_str().unwrap().contains(code) && attempts(&told).is_empty(),
            "{told}"
        );
        assert!(!told.to_string().contains("canary") && told["error"]["message"] != "", "{told}");
    }
    assert_eq!(
        [server.list("/admin/requests").len(), server.list("/admin/requests?outcome=rejected").len()],
        [1, 9]
    );
    server.admin(&format!("/admin/requests/{}", "0".repeat(32))).error(404, "no request");
}

#[test]
fn a_callers_id_finds_its_requests_and_lists_take_times() {
    let site = Site::new("tenants.a.keys = ['key-a']");
    let server = site.serve();
    let ask = |key, id| {
        let body = engine::body(1, Ending::Stops).to_string();
        let reply =
            server.request("POST", "/v1/completions", &[("x-api-key", key), ("x-request-id", id)], body);
        // So that no two have the same time.
        std::thread::sleep(std::time::Duration::from_millis(2));
        story(&server, &reply)
    };
    let told =
        [ask("key-a", "order 7"), ask("key-a", "order 8"), ask("key-a", "order 9"), ask("wrong", "order 7")];
    let ids = |query: &str| {
        Vec::from_iter(
            server.list(&format!("/admin/requests?{query}")).iter().map(|it| it["request_id"].clone()),
        )
    };
    assert_eq!(ids("client_request_id=order+7"), [3, 0].map(|index| told[index]["request_id"].clone()));
    assert_eq!(server.admin("/admin/requests/order%208").json(), told[1]);
    let printed: Value =
        serde_json::from_str(&site.run(&format!("request {}", told[1]["request_id"].as_str().unwrap())))
            .unwrap();
    assert_eq!(printed, told[1]);
    let time = told[1]["time"].as_str().unwrap();
    assert_eq!(ids(&format!("from={time}&to={time}")), [told[1]["request_id"].clone()]);
    assert_eq!(ids(&format!("from={time}")).len(), 2);
    server.admin(&format!("/admin/usage?from={time}")).error(400, "must be a date");
}

#[test]
fn an_engine_gets_our_id_and_never_the_same_one_twice() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    let url = Fake::listen(move |head, _, socket| {
        noted
            .lock()
            .unwrap()
            .extend(head.lines().filter_map(|line| Some(line.strip_prefix("x-request-id: ")?.to_owned())));
        let answer = json!({"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]});
        let body = if head.starts_with("GET") {
            json!({"data": [{"id": "m"}]}).to_string()
        } else {
            format!("data: {answer}\n\ndata: [DONE]\n\n")
        };
        write!(socket, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{body}")
    });
    let config = format!("backends.a = {{ driver = 'openai', url = '{url}' }}\nmodels.m.backends = ['a']");
    let reply = Server::with_config(&Model::random(), &config).chat(json!({"n": 3})).ok();
    let id = reply.header("x-request-id").unwrap();
    let mut seen = seen.lock().unwrap();
    seen.sort();
    assert_eq!(*seen, [id.to_owned(), format!("{id}-1"), format!("{id}-2")]);
}
