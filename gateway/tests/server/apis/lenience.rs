//! What every API takes from clients that are a little off: half a character, and another base URL.

use serde_json::json;

use super::*;

#[test]
fn half_a_surrogate_pair_is_served_as_a_replacement_character_by_every_api() {
    let model = Scripted::new(&["ok"]);
    let result = json!([{"role": "tool", "tool_call_id": "a", "content": "cut HALF"}]);
    // Here the escape is inside JSON that is inside a string.
    let call = json!({"id": "a", "function": {"name": "signal", "arguments": r#"{"a": "cut \HALF"}"#}});
    for (path, body) in [
        ("/v1/chat/completions", json!({"messages": result})),
        ("/v1/chat/completions", json!({"messages": [{"role": "assistant", "tool_calls": [call]}]})),
        ("/v1/completions", json!({"prompt": "cut HALF"})),
        ("/v1/responses", json!({"input": "cut HALF"})),
        ("/v1/messages", json!({"messages": says("cut HALF"), "max_tokens": 9})),
        ("/api/chat", json!({"model": "m", "messages": result})),
        ("/generate", json!({"inputs": "cut HALF"})),
    ] {
        let body = body.to_string().replace(r"\\HALF", r"\\ud83d").replace("HALF", r"\ud83d");
        model.server.request("POST", path, &[], body).ok();
        let ids = model.fake.last_job()["prompt"].to_string();
        let expected = json!("cut \u{fffd}".as_bytes()).to_string();
        assert!(ids.contains(expected.trim_matches(['[', ']'])), "{path}: {}", model.prompt());
    }
}

#[test]
fn a_base_url_may_lack_v1_or_have_it_twice() {
    let Scripted { server, .. } = &Scripted::new(&["ok"]);
    let chat = json!({"messages": says("Hi"), "max_tokens": 9});
    for base in ["", "/v1/v1"] {
        let post = |path, body: &Value| server.post(&format!("{base}{path}"), body.clone());
        post("/chat/completions", &chat).assert_says("ok", "stop");
        post("/completions/", &json!({"prompt": "A"})).assert_says("ok", "stop");
        assert_eq!(post("/responses", &json!({"input": "Hi"})).json()["object"], "response");
        assert_eq!(post("/messages", &chat).json()["type"], "message");
        assert!(post("/messages/count_tokens", &chat).json()["input_tokens"].is_u64());
        assert_eq!(post("/messages", &json!({})).json()["type"], "error");
        post("/embeddings", &json!({})).error(400, "`input`");
        for path in ["/models", "/models/m"] {
            assert_eq!(
                server.get(&format!("{base}{path}")).ok().text,
                server.get(&format!("/v1{path}")).text
            );
        }
        server.get(&format!("{base}/chat/completions")).error(405, "takes POST");
    }
}
