//! OpenAI's Responses.

use serde_json::json;

use super::*;

pub fn respond(server: &Server, fields: Value) -> Reply {
    let tool = json!({"type": "function", "name": "signal", "parameters": schema()});
    server.post("/v1/responses", merged(json!({"model": "m", "input": "Hi", "tools": [tool]}), fields))
}

#[test]
fn a_stream_over_a_chat_only_engine_has_the_whole_sequence_of_events() {
    let call = json!({"index": 0, "id": "call_abcdef", "function": {"name": "signal", "arguments": "{}"}});
    let deltas = [
        json!({"reasoning": "Why"}),
        json!({"content": "No"}),
        json!({"content": "w."}),
        json!({"tool_calls": [call]}),
    ];
    let (server, _engine) = relaying("", &deltas);
    let streamed = respond(&server, json!({"stream": true})).ok();
    assert!(streamed.text.ends_with("}\n\ndata: [DONE]\n\n"));
    let events = streamed.objects();
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed";
    assert_eq!(kinds(&events).join(" ").replace("response.", ""), expected);
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));
    assert_eq!(joined(&events, "/delta"), "WhyNow.{}");

    let (first, last) = (&events[0]["response"], &events.last().unwrap()["response"]);
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    assert_eq!(
        (&last["id"], &last["output"]),
        (&first["id"], &done.map(|event| event["item"].clone()).collect())
    );
    let whole = respond(&server, json!({})).json();
    for output in [&last["output"], &whole["output"]] {
        let told =
            json!([output[0]["content"][0]["text"], output[1]["content"][0]["text"], output[2]["call_id"]]);
        assert_eq!(told, json!(["Why", "Now.", "call_abcdef"]));
    }
}

#[test]
fn a_response_sent_back_with_a_result_continues_the_same_prompt() {
    let model = Scripted::new(&[TURN, "ok"]);
    let (first, before) =
        (respond(&model.server, json!({"instructions": "Be brief."})).json(), model.prompt());
    let result =
        json!({"type": "function_call_output", "call_id": first["output"][2]["call_id"], "output": "Set"});
    let input = [says("Hi").as_array().unwrap(), first["output"].as_array().unwrap(), &[result][..]].concat();
    let reply = respond(&model.server, json!({"instructions": "Be brief.", "input": input})).ok();
    assert_eq!(
        model.prompt(),
        format!("{before}{TURN}{{end}}\n{{start}}tool\nSet{{end}}\n{{start}}assistant\n")
    );
    assert_eq!(
        (reply.header("x-roundhouse-ignored"), &reply.json()["usage"]["output_tokens"]),
        (None, &json!(3))
    );
}

#[test]
fn namespaces_and_custom_tools_are_functions_and_hosted_tools_are_named() {
    let patch = "<tool_call>\n{\"name\": \"patch\", \"arguments\": {\"input\": \"a\\nb\"}}\n</tool_call>";
    let model = Scripted::new(&[&[&CALL.replace("signal", "yard__signal"), patch].concat()]);
    let tools = json!([
        {"type": "web_search"}, {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "yard", "tools": [{"type": "function", "name": "signal"}]},
    ]);
    let reply =
        respond(&model.server, json!({"tools": tools, "include": ["reasoning.encrypted_content"]})).ok();
    assert_eq!(
        reply.header("x-roundhouse-ignored"),
        Some("tools[].web_search, include.reasoning.encrypted_content")
    );
    let output = &reply.json()["output"];
    assert_eq!(
        json!([output[0]["namespace"], output[0]["name"], output[1]["type"], output[1]["input"]]),
        json!(["yard", "signal", "custom_tool_call", "a\nb"])
    );
}

#[test]
fn a_response_that_fails_or_is_cut_short_says_why() {
    let model = Scripted::with(&["{\"track\": 6}"], TEMPLATE, "max_total_tokens = 99");
    let respond = |fields| {
        respond(&model.server, merged(json!({"tools": [], "reasoning": {"effort": "none"}}), fields))
    };
    assert_eq!(
        respond(json!({"previous_response_id": "a"})).error(400, "not stored")["param"],
        "previous_response_id"
    );
    assert_eq!(respond(json!({"input": "a".repeat(99)})).error(400, "99")["code"], "context_length_exceeded");
    let cut = respond(json!({"max_output_tokens": 2})).json();
    assert_eq!(
        json!([cut["status"], cut["incomplete_details"]]),
        json!(["incomplete", {"reason": "max_output_tokens"}])
    );
    let format = json!({"type": "json_schema", "name": "a", "schema": schema()});
    let events = respond(json!({"text": {"format": format}, "stream": true})).objects();
    assert!(kinds(&events).ends_with(&["error", "response.failed"]), "{events:?}");
    let error = &events[events.len() - 2];
    assert_eq!([&error["code"], &error["error"]["code"]], ["invalid_output"; 2]);
}

#[test]
fn tools_in_an_item_of_the_input_join_the_others() {
    let model = Scripted::new(&[&CALL.replace("signal", "yard__lamp")]);
    let function = |name| json!({"type": "function", "name": name});
    let yard = json!({"type": "namespace", "name": "yard", "tools": [function("lamp")]});
    let input = json!([
        {"type": "additional_tools", "role": "developer", "tools": [yard, function("signal")]},
        {"role": "user", "content": "Hi"},
        {"type": "tool_search_output", "call_id": "a", "tools": [function("horn")]},
    ]);
    let reply = respond(&model.server, json!({"input": input})).ok();
    assert!(model.prompt().starts_with("[yard__lamp][signal][horn]{start}user\nHi"), "{}", model.prompt());
    let call = &reply.json()["output"][0];
    assert_eq!(json!([call["namespace"], call["name"]]), json!(["yard", "lamp"]));
    assert_eq!(reply.header("x-roundhouse-ignored"), None);
}

#[test]
fn a_response_tells_the_settings_that_were_in_effect() {
    let model = Scripted::with(&["ok"], TEMPLATE, "defaults = { temperature = 0.5, top_p = 0.25 }");
    let fields =
        json!({"top_p": 0.75, "frequency_penalty": 1, "reasoning": {"effort": "none"}, "stream": true});
    let events = respond(&model.server, fields).objects();
    let [first, last] = [&events[0]["response"], &events.last().unwrap()["response"]];
    for response in [first, last] {
        let told =
            ["temperature", "top_p", "presence_penalty", "frequency_penalty"].map(|name| &response[name]);
        assert_eq!(json!(told), json!([0.5, 0.75, 0.0, 1.0]));
        assert_eq!(response["reasoning"], json!({"effort": "none", "summary": null}));
        assert_eq!(response["tools"][0]["strict"], false);
    }
    assert!(first["completed_at"].is_null() && last["completed_at"].as_u64() >= last["created_at"].as_u64());
}
