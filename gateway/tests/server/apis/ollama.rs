//! Ollama's own routes.

use serde_json::json;

use super::*;

#[test]
fn a_chat_streams_lines_unless_told_not_to_and_a_call_comes_whole() {
    let model = Scripted::new(&[TURN]);
    for stream in [None, Some(false)] {
        let body = json!({"model": "m:latest", "messages": says("Hi"), "tools": tools(), "stream": stream});
        let reply = model.server.post("/api/chat", body).ok();
        assert_eq!(reply.header("content-type") == Some("application/x-ndjson"), stream.is_none());
        let lines = reply.objects();
        assert_eq!(
            [joined(&lines, "/message/thinking"), joined(&lines, "/message/content")],
            ["Why", "Now."]
        );
        let calls = Value::from_iter(
            lines.iter().filter_map(|line| line.pointer("/message/tool_calls/0/function")).cloned(),
        );
        assert_eq!(calls, json!([{"index": 0, "name": "signal", "arguments": {"track": 4}}]));
        let (last, rest) = lines.split_last().unwrap();
        assert!(rest.iter().all(|line| line["done"] == false));
        let prompt = model.fake.last_job()["prompt"].as_array().unwrap().len();
        assert_eq!(
            json!([last["done"], last["done_reason"], last["prompt_eval_count"], last["eval_count"]]),
            json!([true, "stop", prompt, TURN.len() + 1])
        );
    }
}

#[test]
fn generate_applies_the_template_unless_raw_and_takes_ollamas_options() {
    let model = Scripted::new(&["go west"]);
    let generate = |fields| {
        model
            .server
            .post("/api/generate", merged(json!({"model": "m", "prompt": "Hi", "stream": false}), fields))
    };
    let options = json!({"num_predict": 2, "repeat_penalty": 1.5, "seed": -1, "num_ctx": 4096, "newer": 1});
    let reply = generate(json!({"system": "Be brief.", "options": options}));
    assert_eq!(json!([reply.json()["response"], reply.json()["done_reason"]]), json!(["go", "length"]));
    assert_eq!(reply.header("x-roundhouse-ignored"), Some("options.num_ctx, options.newer"));
    assert_eq!(model.prompt(), "{start}system\nBe brief.{end}\n{start}user\nHi{end}\n{start}assistant\n");
    let job = model.fake.last_job();
    assert_eq!(
        json!([job["temperature"], job["top_k"], job["repeat_penalty"], job["seed"]]),
        json!([0.8, 40, 1.5, -1])
    );
    generate(json!({"raw": true})).ok();
    assert_eq!(model.prompt(), "{bos}Hi");
    assert_eq!(generate(json!({"prompt": ""})).json()["done_reason"], "load");
    let absent = generate(json!({"model": "other"}));
    assert!(absent.status == 404 && absent.json()["error"].is_string());
    assert_eq!(generate(json!({"format": "json", "raw": true})).status, 502);
}

#[test]
fn models_are_listed_and_shown() {
    let Scripted { server, .. } = &Scripted::new(&[""]);
    assert_eq!(server.get("/api/tags").json()["models"][0]["name"], "m");
    assert_eq!(server.get("/api/ps").json()["models"][0]["context_length"], Fake::CONTEXT);
    let shown = server.post("/api/show", json!({"name": "m"})).json();
    assert_eq!(
        (&shown["capabilities"], &shown["template"]),
        (&json!(["completion", "tools", "thinking"]), &json!(TEMPLATE))
    );
    assert_eq!(server.request("HEAD", "/api/version", &[], "").status, 200);
}
