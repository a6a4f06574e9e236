//! Anthropic's Messages.

use serde_json::json;

use super::*;

fn body(fields: Value) -> Value {
    let tool = json!({"name": "signal", "input_schema": schema()});
    merged(json!({"model": "m", "messages": says("Hi"), "max_tokens": 500, "tools": [tool]}), fields)
}

#[test]
fn each_block_has_its_own_start_deltas_and_stop() {
    let call = json!({"index": 0, "id": "call_abcdef", "function": {"name": "signal", "arguments": "{\"track\": 4}"}});
    let (server, _engine) = relaying(
        "",
        &[json!({"reasoning": "Why"}), json!({"content": "Now."}), json!({"tool_calls": [call]})],
    );
    let events = server.post("/v1/messages", body(json!({"stream": true}))).ok().objects();
    let block = "content_block_start content_block_delta content_block_stop ";
    assert_eq!(
        kinds(&events).join(" "),
        format!("message_start {}message_delta message_stop", block.repeat(3))
    );
    let of_block = |index| Vec::from_iter(events.iter().filter(|event| event["index"] == index).cloned());
    let texts = [(0, "thinking"), (1, "text"), (2, "partial_json")];
    assert_eq!(
        texts.map(|(index, key)| joined(&of_block(index), &format!("/delta/{key}"))),
        ["Why", "Now.", "{\"track\": 4}"]
    );
    assert_eq!(
        (joined(&events, "/content_block/id"), joined(&events, "/delta/stop_reason")),
        ("call_abcdef".into(), "tool_use".into())
    );
}

#[test]
fn an_agents_next_turn_continues_the_same_prompt_and_its_hints_are_named() {
    let model = Scripted::new(&[TURN, "ok"]);
    let turn = |messages: Value, billing: &str| {
        let system = json!([
            {"type": "text", "text": format!("x-anthropic-billing-header: cch={billing};")},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ]);
        let thinking = json!({"type": "enabled", "budget_tokens": 1024});
        body(
            json!({"system": system, "messages": messages, "thinking": thinking, "context_management": {"edits": []}}),
        )
    };
    let (reply, before) = (model.server.post("/v1/messages", turn(says("Hi"), "1")).ok(), model.prompt());
    assert_eq!(before, "[signal]{start}system\nBe brief.{end}\n{start}user\nHi{end}\n{start}assistant\n");
    let ignored = "system[].cache_control, thinking.budget_tokens, context_management";
    assert_eq!(reply.header("x-roundhouse-ignored"), Some(ignored));

    let content = &reply.json()["content"];
    assert_eq!(content[2]["input"], json!({"track": 4}));
    let result = json!([{"type": "tool_result", "tool_use_id": content[2]["id"], "content": "Set"}]);
    let messages = json!([says("Hi")[0], {"role": "assistant", "content": content}, {"role": "user", "content": result}]);
    let mut next = turn(messages, "2");
    let usage = model.server.post("/v1/messages", next.clone()).ok().json()["usage"].take();
    assert_eq!(
        model.prompt(),
        format!("{before}{TURN}{{end}}\n{{start}}tool\nSet{{end}}\n{{start}}assistant\n")
    );
    next["max_tokens"].take();
    assert_eq!(
        model.server.post("/v1/messages/count_tokens", next).json(),
        json!({"input_tokens": usage["input_tokens"]})
    );
}

#[test]
fn endings_and_errors_have_anthropics_words() {
    let model = Scripted::with(&["go west now"], TEMPLATE, "max_total_tokens = 99");
    let send = |fields| model.server.post("/v1/messages", body(fields));
    for (fields, expected) in [
        (json!({}), json!(["go west now", "end_turn", null])),
        (json!({"max_tokens": 2}), json!(["go", "max_tokens", null])),
        (json!({"stop_sequences": ["x", " west"]}), json!(["go", "stop_sequence", " west"])),
    ] {
        let reply = send(fields).json();
        assert_eq!(
            json!([reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]]),
            expected
        );
    }
    send(json!({"messages": [says("Hi")[0], {"role": "assistant", "content": "Let us"}]})).ok();
    assert!(model.prompt().ends_with("</think>Let us"));

    let long = send(json!({"messages": says(&"a".repeat(99))}));
    let error =
        json!({"type": "invalid_request_error", "message": "prompt is too long: 141 tokens > 98 maximum"});
    assert_eq!(
        (long.status, long.json()),
        (400, json!({"type": "error", "error": error, "request_id": null}))
    );
    assert_eq!(send(json!({"model": "other"})).json()["error"]["type"], "not_found_error");
    model.fake.play(Script::Pieces(vec![token("a", 97, 1)]));
    assert_eq!(kinds(&send(json!({"stream": true})).objects()).last(), Some(&"error"));
}
