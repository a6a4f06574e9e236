//! Calls in formats that only the model's template describes, through each API.

use serde_json::json;

use super::*;

/// A format that no model has: tagged arguments, and reasoning between markers of its own.
pub(super) const TAGGED: &str = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}\
    {% for m in messages %}<|im_start|>{{ m.role }}\n\
    {% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}{{ m.content }}\
    {% for call in m.tool_calls or [] %}<act>{{ call.function.name }}\
    {% for key, value in call.function.arguments.items() %}<k>{{ key }}</k><v>{{ value }}</v>{% endfor %}\
    </act>{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}";

const SAVE: &str = "<act>save<k>path</k><v>7</v><k>size</k><v>7</v></act>";

fn parameters() -> Value {
    let properties = json!({"path": {"type": "string"}, "size": {"type": "integer"}});
    json!({"type": "object", "properties": properties, "required": ["path", "size"]})
}

fn saving(fields: Value) -> Value {
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": parameters()}});
    merged(json!({"tools": [tool("save"), tool("copy")], "max_tokens": 500}), fields)
}

fn saved() -> Value {
    json!(["save", {"path": "7", "size": 7}])
}

/// A template whose calls cannot be told apart from their values.
fn unreadable() -> String {
    TAGGED.replace("<k>{{ key }}</k><v>{{ value }}</v>", " {{ value }}")
}

#[test]
fn a_format_that_only_the_template_knows_is_parsed_and_typed_by_the_schema() {
    let model = Scripted::with(&[&["<muse>Why</muse>Now.", SAVE, SAVE].concat()], TAGGED, "");
    for stream in [false, true] {
        let reply = model.server.chat(saving(json!({"stream": stream})));
        reply.assert_says("Now.", "tool_calls");
        assert_eq!((calls(&reply), reasoning(&reply)), (json!([saved(), saved()]), "Why".into()));
    }
    assert_eq!(model.prompt(), "[save][copy]{start}user\nHi{end}\n{start}assistant\n");
    let log = model.server.log();
    assert!(
        log.contains("parsed by Roundhouse") && log.contains("<act>NAME") && log.contains("<muse>"),
        "{log}"
    );
}

#[test]
fn a_call_within_a_thought_that_is_never_closed_is_a_call() {
    let model = Scripted::with(&[&["I will save it.\n", SAVE].concat()], &[TAGGED, "<muse>"].concat(), "");
    for stream in [false, true] {
        let reply = model.server.chat(saving(json!({"stream": stream})));
        reply.assert_says("", "tool_calls");
        assert_eq!((calls(&reply), reasoning(&reply)), (json!([saved()]), "I will save it.".into()));
    }
}

#[test]
fn a_reply_that_is_only_the_json_of_a_call_is_a_call() {
    let model =
        Scripted::new(&["```json\n{\"name\": \"save\", \"arguments\": {\"path\": \"7\", \"size\": 7}}\n```"]);
    let reply = model.server.chat(saving(json!({})));
    reply.assert_says("", "tool_calls");
    assert_eq!(calls(&reply), json!([saved()]));
}

#[test]
fn a_forced_call_is_begun_in_the_models_own_format() {
    let model = Scripted::with(&["<k>path</k><v>7</v><k>size</k><v>7</v></act>"], TAGGED, "");
    let named = json!({"type": "function", "function": {"name": "save"}});
    assert_eq!(calls(&model.server.chat(saving(json!({"tool_choice": named})))), json!([saved()]));
    assert!(model.prompt().ends_with("assistant\n<act>save"), "{}", model.prompt());

    model.fake.play(saying(&[&SAVE["<act>".len()..]]));
    assert_eq!(calls(&model.server.chat(saving(json!({"tool_choice": "required"})))), json!([saved()]));
    assert!(model.prompt().ends_with("assistant\n<act>"), "{}", model.prompt());
}

#[test]
fn a_strict_call_that_breaks_its_schema_gets_the_remaining_arguments_from_the_grammar() {
    let mut fields = saving(json!({"stream": true}));
    fields["tools"][0]["function"]["strict"] = true.into();
    for wrong in ["<k>size</k><v>big</v>", "<k>colour</k><v>red</v><k>size</k><v>1</v>", ""] {
        let said = format!("<act>save<k>path</k><v>7</v>{wrong}</act>");
        let model = Scripted::with(&[&said, "{\"size\": 7}", ""], TAGGED, "");
        assert_eq!(calls(&model.server.chat(fields.clone())), json!([saved()]), "{wrong}");
        assert_eq!(model.fake.jobs()[1]["json_schema"]["required"], json!(["size"]));
        assert!(model.prompt().ends_with(SAVE), "{}", model.prompt());
    }
}

#[test]
fn a_model_that_writes_noise_is_still_made_to_call_in_any_format() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, TAGGED).unwrap();
    let model = format!("models.m = {{ backends = ['local'], chat_template = {:?} }}", file.path());
    let server = Server::with_config(&Model::random(), &[crate::fleet::NATIVE, &model].join("\n"));
    let named = json!({"type": "function", "function": {"name": "lamp"}});
    for (choice, seed) in [json!("required"), named].into_iter().flat_map(|it| [(it.clone(), 1), (it, 2)]) {
        let fields = json!({"tools": tools(), "tool_choice": choice, "temperature": 1, "seed": seed, "max_tokens": 300});
        let reply = server.chat(fields);
        reply.assert_says("", "tool_calls");
        assert!(jsonschema::is_valid(&schema(), &calls(&reply)[0][1]), "{}", reply.text);
    }
}

#[test]
fn a_call_that_the_limit_cuts_is_left_out_of_a_whole_reply_and_never_completed_in_a_stream() {
    let model = Scripted::with(&[&[SAVE, SAVE].concat()], TAGGED, "");
    for more in 1..SAVE.len() - "</act>".len() {
        let fields = saving(json!({"max_tokens": SAVE.len() + more}));
        let reply = model.server.chat(fields.clone());
        reply.assert_says("", "length");
        assert_eq!(calls(&reply), json!([saved()]), "{more}");
        let streamed = model.server.chat(merged(fields, json!({"stream": true})));
        streamed.assert_says("", "length");
        let arguments = joined(&streamed.pieces(0), "/delta/tool_calls/0/function/arguments");
        assert_eq!(arguments.matches('}').count(), 1, "{arguments}");
    }

    let limit = SAVE.len() + 30;
    let tool = json!({"type": "function", "name": "save", "parameters": parameters()});
    let body = json!({"model": "m", "input": "Hi", "tools": [tool], "max_output_tokens": limit});
    assert_eq!(model.server.post("/v1/responses", body).json()["output"].as_array().unwrap().len(), 1);
    let tool = json!({"name": "save", "input_schema": parameters()});
    let body = json!({"model": "m", "messages": says("Hi"), "tools": [tool], "max_tokens": limit});
    assert_eq!(model.server.post("/v1/messages", body).json()["content"].as_array().unwrap().len(), 1);
    for stream in [false, true] {
        let tools = &saving(json!({}))["tools"];
        let body = json!({"model": "m", "messages": says("Hi"), "tools": tools, "stream": stream, "options": {"num_predict": limit}});
        let text = model.server.post("/api/chat", body).ok().text;
        assert_eq!(text.matches("save").count(), 1, "{text}");
    }
}

#[test]
fn calls_that_cannot_be_parsed_back_are_left_to_the_engine_or_refused() {
    let fleet = Fleet::new();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("odd.jinja"), unreadable()).unwrap();
    let vllm = fleet.engine(Kind::Vllm);
    let triton = fleet.engine(Kind::Triton);
    let entry = format!(
        "tokenizer = {:?}, chat_template = {:?}",
        fleet.folder.path(),
        folder.path().join("odd.jinja")
    );
    let config = [
        &backend("a", Kind::Vllm, &vllm, "")[..],
        &backend("b", Kind::Triton, &triton, ""),
        &format!("models.m = {{ backends = ['a'], {entry} }}"),
        &format!("models.raw = {{ backends = ['b'], {entry} }}"),
    ];
    let server = fleet.serve(&config);
    server.chat(json!({})).ok();
    server.chat(json!({"tools": tools()})).ok();
    let paths = Vec::from_iter(vllm.requests().into_iter().map(|request| request.path));
    assert_eq!(paths, ["/v1/completions", "/v1/chat/completions"]);
    server.chat(json!({"model": "raw", "tools": tools()})).error(400, "`tool_format`");

    std::fs::write(folder.path().join("r.toml"), config.join("\n")).unwrap();
    let checked = roundhouse(&folder).args(["check", "--config", "r.toml"]).output().unwrap();
    for said in [String::from_utf8(checked.stdout).unwrap(), server.log()] {
        assert!(said.contains("parsed by the engine") && said.contains("with tools are refused"), "{said}");
    }
}

#[test]
fn a_result_and_words_in_one_turn_reach_a_template_that_refuses_empty_turns() {
    let checks = "{% for m in messages %}\
        {% if m.role == 'assistant' and not m.content and not m.tool_calls %}{{ raise_exception('empty') }}{% endif %}\
        {% if m.role == 'user' and loop.index0 and loop.previtem.role == 'tool' %}{{ raise_exception('order') }}{% endif %}\
        {% endfor %}";
    let model = Scripted::with(&["ok"], &[checks, TAGGED].concat(), "");
    let call = json!({"type": "tool_use", "id": "a", "name": "save", "input": {"path": "7", "size": 7}});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": "Saved"});
    let messages = json!([
        says("Hi")[0],
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result, {"type": "text", "text": "Thanks"}]},
    ]);
    model.server.post("/v1/messages", json!({"model": "m", "max_tokens": 9, "messages": messages})).ok();
    assert!([SAVE, "Saved", "Thanks"].iter().all(|part| model.prompt().contains(part)), "{}", model.prompt());
}
