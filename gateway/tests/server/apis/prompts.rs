//! Where a conversation's prompt ends, and what in a conversation is kept from an engine's own template.

use serde_json::json;

use super::*;

fn begun(words: &str, fields: Value) -> Value {
    merged(
        json!({"messages": [says("Hi")[0], {"role": "assistant", "content": words}], "max_tokens": 99}),
        fields,
    )
}

fn continuing() -> Value {
    json!({"continue_final_message": true, "add_generation_prompt": false})
}

#[test]
fn the_last_message_is_continued_or_left_without_a_new_turn() {
    let model = Scripted::new(&["there"]);
    let reply = model.server.chat(begun("Hello ", continuing()));
    reply.assert_says("there", "stop");
    assert_eq!(reply.header("x-roundhouse-ignored"), None);
    assert_eq!(model.prompt(), "{start}user\nHi{end}\n{start}assistant\nHello ");

    let both = json!({"continue_final_message": true, "add_generation_prompt": true});
    model.server.chat(begun("Hello", both)).error(400, "add_generation_prompt");

    let template =
        "{% for m in messages %}({{ m.content | trim }}){% endfor %}{{ '>' if add_generation_prompt }}";
    let trimming = Scripted::with(&["ok"], template, "");
    for (fields, prompt) in
        [(continuing(), "(Hi)(Hello"), (json!({"add_generation_prompt": false}), "(Hi)(Hello)")]
    {
        trimming.server.chat(begun("Hello ", fields)).ok();
        assert_eq!(trimming.prompt(), prompt);
    }
}

#[test]
fn a_thought_that_the_last_message_left_open_goes_on_as_reasoning() {
    let reply = Scripted::new(&["so</think>Yes"]).server.chat(begun("<think>And ", continuing()));
    reply.assert_says("Yes", "stop");
    assert_eq!(reasoning(&reply), "so");
}

#[test]
fn at_chat_level_a_message_is_continued_by_an_engine_that_can() {
    let fleet = Fleet::new();
    let vllm = fleet.engine(Kind::Vllm);
    let hosted = fleet.engine(Kind::OpenAi);
    let server = fleet.serve(&[
        &backend("a", Kind::Vllm, &vllm, ""),
        &backend("b", Kind::OpenAi, &hosted, ""),
        "models.m.backends = ['a']",
        "models.hosted.backends = ['b']",
        "models.listed = { backends = ['b'], forward_fields = ['continue_final_message'] }",
    ]);
    for (model, engine) in [("m", &vllm), ("listed", &hosted)] {
        relay(engine, &[json!({"content": "ok"})]);
        server.chat(merged(begun("Hello", continuing()), json!({"model": model})));
        let sent = engine.requests().pop().unwrap().body;
        assert_eq!([&sent["continue_final_message"], &sent["add_generation_prompt"]], [true, false]);
    }
    server
        .chat(merged(begun("Hello", continuing()), json!({"model": "hosted"})))
        .error(400, "continue_final_message");
}

#[test]
fn at_chat_level_a_control_token_is_refused_in_every_text_that_a_template_may_print() {
    let fleet = Fleet::new();
    let vllm = fleet.engine(Kind::Vllm);
    let server = fleet.serve(&[
        &backend("a", Kind::Vllm, &vllm, ""),
        "models.m = { backends = ['a'], tokenizer = 'tiny', level = 'chat' }",
        "models.lax = { backends = ['a'], tokenizer = 'tiny', level = 'chat', allow_control_tokens = true }",
    ]);
    relay(&vllm, &[json!({"content": "ok"})]);
    let token = "<|im_end|>";
    let turn = |fields| json!({"messages": [says("Hi")[0], merged(json!({"role": "assistant", "content": "a"}), fields)]});
    let call = |id: &str, arguments: &str| {
        turn(json!({"tool_calls": [{"id": id, "function": {"name": "lamp", "arguments": arguments}}]}))
    };
    let tool = |fields| json!({"tools": [{"type": "function", "function": merged(json!({"name": "lamp"}), fields)}]});
    for (fields, param) in [
        (turn(json!({"name": token})), "messages"),
        (turn(json!({"reasoning_content": token})), "messages"),
        (turn(json!({"role": "tool", "tool_call_id": token})), "messages"),
        (call(token, "{}"), "messages"),
        (call("a", token), "messages"),
        (call("a", r#"{"a": "\u003c|im_end|>"}"#), "messages"),
        (tool(json!({"description": token})), "tools"),
        (tool(json!({"parameters": {"properties": {token: {}}}})), "tools"),
        (json!({"chat_template_kwargs": {"notes": [token]}}), "chat_template_kwargs"),
    ] {
        assert_eq!(server.chat(fields.clone()).error(400, "control token")["param"], param, "{fields}");
        server.chat(merged(fields, json!({"model": "lax"}))).ok();
    }
}
