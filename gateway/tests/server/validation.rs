//! Checks that a bad request is refused by name before any engine sees it.

use roundhouse_testkit::*;
use serde_json::{Value, json};

fn cases(table: Value) -> impl Iterator<Item = (Value, String, String)> {
    serde_json::from_value::<Vec<_>>(table).unwrap().into_iter()
}

#[test]
fn a_bad_field_is_named_with_its_allowed_values_before_any_engine_sees_it() {
    let fake = Fake::agreeable();
    let server = Server::over(&fake, "", "");
    let tool = json!({"type": "function", "function": {"name": "f"}});
    for (fields, param, allowed) in cases(json!([
        [{"model": 7}, "model", "a string"],
        [{"messages": []}, "messages", "1 to 16384"],
        [{"messages": [{"role": "bot", "content": ""}]}, "messages[0].role", "system, developer, user"],
        [{"messages": [{"role": "user"}]}, "messages[0].content", "is required"],
        [{"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type", "only `text`"],
        [{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://a/b.png"}}]}]}, "messages[0].content[0].image_url.url", "data:image/"],
        [{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}]}, "messages", "takes no images"],
        [{"temperature": 2.1}, "temperature", "from 0 to 2"],
        [{"top_p": "high"}, "top_p", "from 0 to 1"],
        [{"presence_penalty": -3}, "presence_penalty", "from -2 to 2"],
        [{"repetition_penalty": 0}, "repetition_penalty", "from 0.01"],
        [{"top_k": -2}, "top_k", "at least -1"],
        [{"n": 129}, "n", "from 1 to 128"],
        [{"max_tokens": 0}, "max_tokens", "at least 1"],
        [{"max_completion_tokens": 1.5}, "max_completion_tokens", "integer"],
        [{"min_tokens": 9}, "min_tokens", "at most `max_tokens`"],
        [{"stream": "yes"}, "stream", "true or false"],
        [{"stream_options": {}}, "stream_options", "`stream` is true"],
        [{"stop": vec!["a"; 65]}, "stop", "0 to 64"],
        [{"stop": [""]}, "stop[0]", "1 to 1024 bytes"],
        [{"top_logprobs": 2}, "top_logprobs", "`logprobs` is true"],
        [{"logprobs": true, "top_logprobs": 21}, "top_logprobs", "0 to 20"],
        [{"logit_bias": {"1": 101}}, "logit_bias", "-100 to 100"],
        [{"logit_bias": {"270": 1}}, "logit_bias", "0 to 269"],
        [{"stop_token_ids": [270]}, "stop_token_ids", "0 to 269"],
        [{"user": 7}, "user", "a string"],
        [{"tools": [tool, tool]}, "tools", "twice"],
        [{"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name", "letters"],
        [{"tools": [tool], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "not among"],
        [{"tool_choice": "required"}, "tool_choice", "`none` or `auto`"],
        [{"response_format": {"type": "xml"}}, "response_format.type", "json_object"],
        [{"guided_regex": "a("}, "guided_regex", "not valid"],
        [{"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "a second form"],
        [{"guided_regex": "a", "ignore_eos": true}, "guided_regex", "`ignore_eos`"],
        [{"guided_grammar": "root ::= 'a'"}, "guided_grammar", "a JSON schema"],
        [{"modalities": ["audio"]}, "modalities", "`text`"],
        [{"reasoning_effort": "high"}, "reasoning_effort", "no such setting"],
        [{"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "cannot replace `messages`"],
        [{"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "cannot replace `tools`"],
        [{"chat_template_kwargs": {"bos_token": ""}}, "chat_template_kwargs", "cannot replace `bos_token`"],
    ])) {
        assert_eq!(server.chat(fields).error(400, &allowed)["param"], param);
    }
    for (fields, param, allowed) in cases(json!([
        [{"prompt": null}, "prompt", "is required"],
        [{"prompt": []}, "prompt", "a list of 1"],
        [{"prompt": [1, 270]}, "prompt", "0 to 269"],
        [{"prompt": [[1], [-1]]}, "prompt[1][0]", "from 0"],
        [{"prompt": vec!["a"; 5], "n": 128}, "n", "at most 512"],
        [{"best_of": 2}, "best_of", "equal to `n`"],
        [{"suffix": "x"}, "suffix", "not supported"],
    ])) {
        assert_eq!(server.complete(fields).error(400, &allowed)["param"], param);
    }
    for (body, cause) in [("{", "line 1"), ("[]", "JSON object"), (&"[".repeat(100_000), "recursion limit")] {
        server.request("POST", "/v1/completions", &[], body).error(400, cause);
    }
    assert_eq!(fake.jobs().len(), 0);
}

#[test]
fn a_prompt_of_no_tokens_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let empty = folder.path().join("empty.jinja");
    std::fs::write(&empty, "").unwrap();
    let server = Server::over(&Fake::agreeable(), "", &format!("chat_template = '{}'", empty.display()));
    assert_eq!(server.chat(json!({})).error(400, "at least one token")["param"], "messages");
}

#[test]
fn nulls_and_fields_that_change_nothing_are_accepted() {
    let server = Server::over(&Fake::agreeable(), "unknown_fields = 'refuse'", "");
    let harmless = json!({
        "user": "u", "metadata": {"a": "b"}, "store": true, "service_tier": "auto", "prompt_cache_key": "k", "tools": [],
        "tool_choice": "auto", "parallel_tool_calls": false, "response_format": {"type": "text", "json_schema": null}, "modalities": ["text"],
        "stop": null, "n": 1.0, "seed": u64::MAX, "top_k": -1, "audio": null, "no_such_field": null,
        "messages": [{"role": "assistant", "content": "Hi", "refusal": null, "annotations": [], "tool_calls": null}],
    });
    assert_eq!(server.chat(harmless).ok().header("x-roundhouse-ignored"), None);
    let saved_on_windows = format!("\u{feff}{}\r\n", json!({"model": "m", "prompt": "A"}));
    server.request("POST", "/v1/completions/", &[], saved_on_windows).ok();
}

#[test]
fn unknown_fields_are_ignored_and_named() {
    let server = Server::over(&Fake::agreeable(), "", "");
    let messages = ["system", "user"].map(|role| json!({"role": role, "content": "Hi", "type": "message"}));
    let stops = Vec::from_iter((0..14).map(|i| format!("stop {i}")));
    let reply = server.chat(json!({"num_ctx": 4096, "messages": messages, "stop": stops})).ok();
    assert_eq!(reply.header("x-roundhouse-ignored"), Some("messages[].type, num_ctx"));

    let reply = server.chat(json!({"a\r\nx-evil: é,": 1})).ok();
    assert_eq!(reply.header("x-roundhouse-ignored"), Some("a%0D%0Ax-evil:%20%C3%A9%2C"));
    let reply = server.chat((0..50_000).map(|i| (format!("field_{i}"), 1)).collect()).ok();
    assert!(
        reply
            .header("x-roundhouse-ignored")
            .is_some_and(|names| names.len() < 2100 && names.ends_with("..."))
    );
    assert!(server.get("/metrics").text.contains("roundhouse_requests_with_ignored_fields_total 3"));
}

#[test]
fn unknown_fields_can_be_refused_with_a_suggestion() {
    let server = Server::over(&Fake::agreeable(), "unknown_fields = 'refuse'", "");
    assert_eq!(
        server.chat(json!({"temprature": 1})).error(400, "did you mean `temperature`?")["param"],
        "temprature"
    );
    server
        .chat(json!({"messages": [{"role": "user", "content": "", "nmae": "x"}]}))
        .error(400, "did you mean `name`?");
}

#[test]
fn mutated_requests_get_an_answer_or_a_clear_refusal() {
    let (server, mut rng) = (Server::of(&Model::random()), fastrand::Rng::with_seed(1));
    let odd = json!([null, true, -1, 0, 1, 3, 1e-320, 0.5, 1e300, u64::MAX, "", "é", [], [0], [[]], [""], {}, {"0": 1}]);
    let names = "messages prompt n seed stop stop_token_ids logit_bias logprobs top_logprobs echo top_k top_p min_p temperature \
        min_tokens stream stream_options repetition_penalty chat_template_kwargs tools tool_choice best_of max_completion_tokens";
    let names: Vec<&str> = names.split_whitespace().collect();
    let mut served = 0;
    for _ in 0..500 {
        let fields: Value =
            (0..2).map(|_| (names[rng.usize(..names.len())], odd[rng.usize(..18)].clone())).collect();
        let reply = if rng.bool() { server.chat(fields.clone()) } else { server.complete(fields.clone()) };
        if reply.status == 200 {
            assert!(["stop", "length"].contains(&reply.choice(0).1.as_str()), "{fields}");
            served += 1;
        } else {
            assert!(reply.error(400, "`")["param"].is_string(), "{fields}");
        }
    }
    assert!(served > 30);
}

#[test]
fn a_large_body_is_taken_up_to_the_limit() {
    let padded = |megabytes: usize| json!({"metadata": {"padding": "x".repeat(megabytes << 20)}});
    let server = Server::over(&Fake::agreeable(), "", "");
    server.chat(padded(5)).ok();
    server.chat(json!({"user": "\\\",".repeat(2_100_000)})).ok();
    let zeros = format!(r#"{{"user": "\\", "x": [{}0]}}"#, "0,".repeat(2_000_000));
    server.request("POST", "/v1/completions", &[], zeros).error(413, "2000000 JSON values");
    server.chat(padded(16)).error(413, "16777216 bytes");

    let server = Server::over(&Fake::agreeable(), "max_body_bytes = 1000", "");
    server
        .request("POST", "/v1/completions", &[("transfer-encoding", "chunked")], vec![b' '; 1001])
        .error(413, "1000 bytes");
}
