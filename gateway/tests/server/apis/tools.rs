//! Tool calls and reasoning, through OpenAI's chat.

use serde_json::json;

use super::*;
use crate::fleet::streamed;

fn asking(fields: Value) -> Value {
    merged(json!({"tools": tools(), "max_tokens": 500}), fields)
}

#[test]
fn a_turn_of_reasoning_text_and_two_calls_is_the_same_whole_and_streamed() {
    let said = [TURN, "\n", &CALL.replace("signal", "lamp")].concat();
    let Scripted { server, .. } = &Scripted::new(&[&said]);
    for fields in [json!({}), streamed("m", json!({"max_tokens": 500}))] {
        let reply = server.chat(asking(fields));
        reply.assert_says("Now.", "tool_calls");
        assert_eq!(calls(&reply), json!([["signal", {"track": 4}], ["lamp", {"track": 4}]]));
        assert_eq!((reasoning(&reply), reply.usage()[2]), ("Why".into(), said.len() as u64 + 1));
        let thought =
            &reply.objects().pop().unwrap()["usage"]["completion_tokens_details"]["reasoning_tokens"];
        assert!((3..="<think>Why</think>".len() as u64).contains(&thought.as_u64().unwrap()), "{thought}");
    }
    let single = server.chat(asking(json!({"parallel_tool_calls": false})));
    assert_eq!(
        (calls(&single), single.choice(0).1),
        (json!([["signal", {"track": 4}]]), "tool_calls".into())
    );
    let idle = server.chat(asking(json!({"tool_choice": "none"})));
    assert!(calls(&idle) == json!([]) && idle.choice(0).0.contains(CALL));
    assert_eq!(server.chat(asking(json!({"max_tokens": 60}))).choice(0).1, "length");
}

#[test]
fn calls_that_an_engine_numbers_and_names_badly_are_put_right() {
    let piece = |call| json!({"tool_calls": [merged(json!({"index": 0}), call)]});
    let (server, engine) = relaying(
        "",
        &[
            piece(json!({"id": "0", "function": {"name": "signal", "arguments": "{\"track\""}})),
            piece(json!({"function": {"arguments": ": 4}"}})),
            piece(json!({"function": {"name": "signal", "arguments": "{\"track\": 5}"}})),
            piece(json!({"id": "0", "function": {"name": "lamp"}})),
        ],
    );
    for stream in [false, true] {
        let reply = server.chat(asking(json!({"stream": stream, "parallel_tool_calls": true})));
        reply.assert_says("", "tool_calls");
        assert_eq!(calls(&reply), json!([["signal", {"track": 4}], ["signal", {"track": 5}], ["lamp", {}]]));
        assert!(!stream || reply.pieces(0)[0]["delta"]["role"] == "assistant");
    }
    assert_eq!(engine.requests()[0].body["tools"], tools());
    relay(&engine, &[json!({"content": "No."})]);
    let refused = server.chat(asking(json!({"tool_choice": "required"})));
    assert_eq!(refused.error(502, "made no call")["code"], "invalid_output");
    relay(&engine, &[piece(json!({"function": {"name": "lamp", "arguments": "{\"track\": 6}"}}))]);
    server.chat(asking(json!({"tool_choice": "required"}))).error(502, "does not fit the schema");
}

#[test]
fn text_amid_a_calls_arguments_comes_after_them() {
    let piece = |function| json!({"tool_calls": [{"index": 0, "function": function}]});
    let (start, end) = (json!({"name": "lamp", "arguments": "{\"track\":"}), json!({"arguments": "4}"}));
    let (server, _engine) = relaying("", &[piece(start), json!({"content": "So."}), piece(end)]);
    let tools = json!([{"name": "lamp", "input_schema": schema()}]);
    let body = json!({"model": "m", "max_tokens": 9, "messages": says("Hi"), "tools": tools, "stream": true});
    let events = server.post("/v1/messages", body).objects();
    assert_eq!(
        ["/delta/partial_json", "/delta/text"].map(|at| joined(&events, at)),
        ["{\"track\":4}", "So."]
    );
}

#[test]
fn a_call_that_a_stop_string_cuts_short_is_not_given_as_finished() {
    assert_eq!(Scripted::new(&[CALL]).server.chat(asking(json!({"stop": "ack"}))).choice(0).1, "length");
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_whichever_tool_has_it() {
    let mut tools = tools();
    tools[1]["function"]["parameters"]["properties"]["all"] =
        json!({"allOf": vec![json!({"anyOf": [{}, {}]}); 30]});
    let fields = json!({"tools": tools, "tool_choice": "required", "stream": true});
    Server::of(&Model::random()).chat(asking(fields)).error(400, "multiplied out");
}

#[test]
fn words_beside_a_call_reach_a_template_that_would_drop_them() {
    let template = TEMPLATE.replace("{{ m.content }}", "{{ '' if m.tool_calls else m.content }}");
    let model = Scripted::with(&["ok"], &template, "");
    let call = json!({"id": "a", "type": "function", "function": {"name": "signal", "arguments": "{}"}});
    let turn = json!({"role": "assistant", "content": "At once.", "tool_calls": [call]});
    let result = json!({"role": "tool", "tool_call_id": "a", "content": "Set"});
    model.server.chat(asking(json!({"messages": [says("Hi")[0], turn, result]}))).ok();
    assert!(model.prompt().contains("At once.{end}\n{start}assistant\n<tool_call>"), "{}", model.prompt());
}

#[test]
fn a_wish_to_think_is_only_named_where_the_engine_has_no_field_for_it() {
    let (fleet, files) = (Fleet::new(), tempfile::tempdir().unwrap());
    fleet.model.write(files.path());
    std::fs::write(files.path().join("chat_template.jinja"), TEMPLATE).unwrap();
    let engine = fleet.engine(Kind::OpenAi);
    relay(&engine, &[json!({"content": "ok"})]);
    let model = format!("models.m = {{ backends = ['a'], tokenizer = {:?} }}", files.path());
    let server = fleet.serve(&[&backend("a", Kind::OpenAi, &engine, ""), &model]);
    server.post("/v1/messages", json!({"model": "m", "max_tokens": 9, "messages": says("Hi")})).ok();
    let reply =
        server.post("/v1/responses", json!({"model": "m", "input": "Hi", "reasoning": {"effort": "low"}}));
    assert_eq!(reply.ok().header("x-roundhouse-ignored"), Some("reasoning.effort"));
}

#[test]
fn earlier_calls_and_reasoning_reach_the_template_however_they_are_sent_back() {
    let model = Scripted::new(&["ok"]);
    for (turn, arguments, shown) in [
        (json!({"content": null, "reasoning": "Why"}), "{\"track\":4}", "{\"track\": 4}"),
        (json!({"content": "", "reasoning_content": "Why"}), "", "{}"),
        (json!({"reasoning": "Why"}), "{oops", "\"{oops\""),
    ] {
        let call =
            json!({"id": "a", "type": "function", "function": {"name": "signal", "arguments": arguments}});
        let turn = merged(turn, json!({"role": "assistant", "tool_calls": [call]}));
        let result = json!({"role": "tool", "tool_call_id": "a", "content": "Set"});
        model
            .server
            .chat(asking(json!({"messages": [says("Hi")[0], turn, result]})))
            .assert_says("ok", "stop");
        let called = CALL.replace("{\"track\": 4}", shown);
        assert_eq!(
            model.prompt(),
            format!(
                "[signal][lamp]{{start}}user\nHi{{end}}\n{{start}}assistant\n<think>Why</think>{called}{{end}}\n\
                 {{start}}tool\nSet{{end}}\n{{start}}assistant\n"
            )
        );
    }
}

#[test]
fn a_forced_call_is_held_to_a_grammar_once_the_model_has_thought() {
    let model = Scripted::new(&["Why</think>I refuse.", "{\"name\": \"lamp\"}", "{\"track\": 5}", ""]);
    let reply = model.server.chat(asking(json!({"tool_choice": "required"})));
    assert_eq!((calls(&reply), reasoning(&reply)), (json!([["lamp", {"track": 5}]]), "Why".into()));
    reply.assert_says("", "tool_calls");
    let jobs = model.fake.jobs();
    assert_eq!(jobs[1]["json_schema"]["properties"]["name"]["enum"], json!(["signal", "lamp"]));
    assert_eq!(
        (&jobs[0]["json_schema"], &jobs[2]["json_schema"]["required"]),
        (&json!(null), &json!(["track"]))
    );
    let lead = "<think>Why</think><tool_call>\n{\"name\": \"lamp\", \"arguments\":";
    assert!(spelled(&jobs[2]["prompt"]).ends_with(lead), "{}", spelled(&jobs[2]["prompt"]));
}

#[test]
fn a_strict_tool_that_the_model_chooses_gets_its_arguments_from_the_grammar() {
    let model = Scripted::new(&[&CALL.replace('4', "99"), "{\"track\": 5}", ""]);
    let mut strict = tools();
    strict[0]["function"]["strict"] = true.into();
    assert_eq!(
        calls(&model.server.chat(asking(json!({"tools": strict})))),
        json!([["signal", {"track": 5}]])
    );
    model.fake.play(saying(&[CALL, "{\"track\": 99}"]));
    model.server.chat(asking(json!({"tools": strict}))).error(502, "does not fit the schema");
}

#[test]
fn a_model_that_knows_no_tools_is_told_of_them_and_can_be_made_to_call() {
    let server = Server::of(&Model::random());
    let named = json!({"type": "function", "function": {"name": "lamp"}});
    for (choice, seed) in [json!("required"), named].into_iter().flat_map(|it| [(it.clone(), 1), (it, 2)]) {
        let fields =
            json!({"tool_choice": choice, "temperature": 1, "seed": seed, "parallel_tool_calls": false});
        let reply = server.chat(asking(fields));
        reply.assert_says("", "tool_calls");
        let call = &calls(&reply)[0];
        assert!(call[0] == "lamp" || (call[0] == "signal" && choice == "required"), "{call}");
        assert!(jsonschema::is_valid(&schema(), &call[1]), "{call}");
    }
    let shown = server.post("/chat_tokenize", asking(json!({"messages": says("Hi")}))).ok().json();
    assert!(shown["templated_text"].as_str().unwrap().contains(&tools()[1]["function"].to_string()));
}

#[test]
fn the_operator_can_name_the_format_and_keep_reasoning_in_the_content() {
    let said = "<think>Why</think>[TOOL_CALLS]lamp[ARGS]{\"track\": 4}";
    let model = Scripted::with(&[said], TEMPLATE, "tool_format = 'Mistral'\nseparate_reasoning = false");
    let reply = model.server.chat(asking(json!({})));
    reply.assert_says("<think>Why</think>", "tool_calls");
    assert_eq!(calls(&reply), json!([["lamp", {"track": 4}]]));
}

#[test]
fn an_image_is_passed_on_only_as_data_or_from_a_listed_host() {
    let (server, engine) = relaying("image_hosts = ['images.example']", &[json!({"content": "ok"})]);
    let showing = |url: &str| {
        let content =
            json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]);
        server.chat(json!({"messages": [{"role": "user", "content": content}]}))
    };
    for url in ["https://images.example/a.png", "data:image/png;base64,AA=="] {
        showing(url).ok();
        assert_eq!(
            engine.requests().pop().unwrap().body["messages"][0]["content"][0]["image_url"]["url"],
            url
        );
    }
    showing("https://other.example/a.png").error(400, "`image_hosts`");
}
