//! Schemas, regexes and choices.

use serde_json::json;

use super::*;

fn of_schema(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}})
}

#[test]
fn structured_output_is_enforced_under_every_field_name() {
    let server = Server::of(&Model::random());
    let said = |fields| {
        let reply = server.chat(merged(json!({"temperature": 1, "seed": 1, "max_tokens": 200}), fields));
        assert_eq!(reply.choice(0).1, "stop");
        reply.choice(0).0
    };
    let schema = json!({
        "type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"], "additionalProperties": false,
        "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"enum": ["red", "green"]}},
    });
    for fields in [
        of_schema(schema.clone()),
        json!({"response_format": {"type": "json", "value": schema}}),
        json!({"response_format": {"type": "json_object", "value": schema}}),
        json!({"structured_outputs": {"json": schema}}),
        json!({"guided_json": schema.to_string()}),
    ] {
        assert!(jsonschema::is_valid(&schema, &serde_json::from_str(&said(fields)).unwrap()));
    }
    for fields in [
        json!({"response_format": {"type": "regex", "value": "[0-9]{3}"}}),
        json!({"structured_outputs": {"regex": "[0-9]{3}"}}),
        json!({"guided_regex": "[0-9]{3}"}),
        json!({"structured_outputs": {"choice": ["123", "456"]}}),
        json!({"guided_choice": ["123", "456"]}),
    ] {
        let said = said(fields);
        assert!(said.len() == 3 && said.parse::<u32>().is_ok(), "{said}");
    }
    let any = json!({"response_format": {"type": "json_object"}, "logit_bias": {"125": 100}});
    assert_eq!(serde_json::from_str::<Value>(&said(any)).unwrap(), json!({}));
    server.complete(json!({"guided_choice": ["🚂"]})).assert_says("🚂", "stop");
    let parameters = json!({"grammar": {"type": "regex", "value": "yes"}});
    let reply = server.post("/generate", json!({"inputs": "A", "parameters": parameters}));
    assert_eq!(reply.json(), json!({"generated_text": "yes"}));
}

#[test]
fn a_reply_that_breaks_its_form_is_an_error_and_one_that_is_cut_says_so() {
    let fake = Fake::llama_server(saying(&["{\"track\": 6}"]));
    let server = Server::over(&fake, "", "");
    let fields = || merged(of_schema(schema()), json!({"max_tokens": 99}));
    for _ in 0..4 {
        let error = server.chat(fields()).error(502, "does not fit the schema");
        assert_eq!((&error["code"], &error["param"]), (&json!("invalid_output"), &json!("response_format")));
    }
    let streamed = server.chat(merged(fields(), json!({"stream": true})));
    assert!(streamed.late_error().contains("does not fit") && streamed.choice(0).1.is_empty());
    assert_eq!((&fake.last_job()["json_schema"], server.metric("backend_engines", "")), (&schema(), 1.0));
    server.chat(of_schema(schema())).assert_says("{\"track\"", "length");
    server.chat(merged(fields(), json!({"stop": ":"}))).error(400, "cut short");
}

#[test]
fn a_model_that_thinks_is_held_to_the_form_only_afterwards() {
    let model = Scripted::new(&["Why</think>No.", "{\"track\": 4}"]);
    let reply = model.server.chat(merged(of_schema(schema()), json!({"max_tokens": 99})));
    reply.assert_says("{\"track\": 4}", "stop");
    assert_eq!((reasoning(&reply), &model.fake.jobs()[0]["json_schema"]), ("Why".into(), &json!(null)));
}

#[test]
fn each_engine_is_sent_its_own_spelling_or_the_request_is_refused() {
    let (server, _engines) = Fleet::of(Model::random()).of_every_kind("", "");
    let mut closed = schema();
    closed["additionalProperties"] = false.into();
    let mut refused = Vec::new();
    for model in Kind::ALL.map(Kind::driver) {
        for (name, form) in [("guided_json", closed.clone()), ("guided_regex", json!("[4-5]{2}"))] {
            let reply = server.chat(json!({"model": model, name: form, "max_tokens": 99}));
            if reply.status == 200 {
                // The gateway has checked the text.
                assert_eq!(reply.choice(0).1, "stop", "{model}");
            } else {
                assert_eq!(reply.error(400, "")["param"], name);
                refused.push(format!("{model} {name}"));
            }
        }
    }
    let expected = "ollama guided_regex, lmdeploy guided_json, lmdeploy guided_regex, openai guided_json, openai guided_regex";
    assert_eq!(refused.join(", "), expected);
}
