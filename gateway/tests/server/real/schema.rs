//! Requests and replies against OpenAI's own description of its API.

use serde_json::{Value, json};

use super::shared;
use crate::support::*;

fn specification() -> Value {
    let mut specification: Value = serde_json::from_str(&shared("specs/openai.json")).unwrap();
    // OpenAI itself sends these nulls: in a streamed completion, and for the first token of an echo.
    let choice = "/components/schemas/CreateCompletionResponse/properties/choices/items/properties";
    let logprobs = format!("{choice}/logprobs/anyOf/0/properties");
    for at in [
        format!("{choice}/finish_reason"),
        format!("{logprobs}/token_logprobs/items"),
        format!("{logprobs}/top_logprobs/items"),
        "/components/schemas/CreateCompletionResponse/properties/usage".to_owned(),
    ] {
        specification.pointer_mut(&at).unwrap()["nullable"] = json!(true);
    }
    translate_nullable(&mut specification);
    specification
}

fn translate_nullable(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(translate_nullable),
        Value::Object(map) => {
            let nullable =
                map.get("nullable") == Some(&json!(true)) && map.shift_remove("nullable").is_some();
            map.values_mut().for_each(translate_nullable);
            if nullable {
                *schema = json!({"anyOf": [schema.take(), {"type": "null"}]});
            }
        }
        _ => {}
    }
}

#[test]
#[ignore = "needs ../shared"]
fn replies_match_the_schemas() {
    let (specification, server) = (specification(), Server::of(&Model::random()));
    let streamed = || json!({"stream": true, "stream_options": {"include_usage": true}});
    let (scored, echoed) =
        (|| json!({"logprobs": true, "top_logprobs": 3, "n": 2}), || json!({"echo": true, "logprobs": 2}));
    for (name, replies) in [
        ("CreateChatCompletionResponse", vec![server.chat(json!({})), server.chat(scored())]),
        (
            "CreateChatCompletionStreamResponse",
            vec![server.chat(json!({"stream": true})), server.chat(merged(scored(), streamed()))],
        ),
        (
            "CreateCompletionResponse",
            [json!({}), echoed(), merged(echoed(), streamed())].map(|fields| server.complete(fields)).into(),
        ),
        ("ListModelsResponse", vec![server.get("/v1/models")]),
        ("Model", vec![server.get("/v1/models/m")]),
        (
            "ErrorResponse",
            vec![server.chat(json!({"n": 0})), server.chat(json!({"model": "x"})), server.get("/")],
        ),
    ] {
        let schema = json!({"$ref": format!("#/components/schemas/{name}"), "components": {"schemas": specification["components"]["schemas"]}});
        let validator = jsonschema::draft202012::new(&schema).unwrap();
        assert!(!validator.is_valid(&json!({})));
        for object in replies.iter().flat_map(Reply::objects) {
            validator.validate(&object).unwrap_or_else(|error| panic!("{name}: {error} in {object}"));
        }
    }
}

fn field_names(specification: &Value, schema: &Value) -> Vec<String> {
    if let Some(reference) = schema["$ref"].as_str() {
        return field_names(specification, specification.pointer(&reference[1..]).unwrap());
    }
    let own = schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys().cloned());
    own.chain(
        schema["allOf"].as_array().into_iter().flatten().flat_map(|part| field_names(specification, part)),
    )
    .collect()
}

#[test]
#[ignore = "needs ../shared"]
fn every_field_of_a_request_is_known() {
    let (specification, server) = (specification(), Server::over(&Fake::agreeable(), "", ""));
    for (name, send) in [
        ("CreateChatCompletionRequest", Server::chat as fn(_, _) -> _),
        ("CreateCompletionRequest", Server::complete),
    ] {
        let fields = field_names(&specification, &specification["components"]["schemas"][name]);
        assert!(fields.len() > 15);
        for field in fields {
            // No field takes this value, so only an unknown one gets through.
            let error = send(&server, json!({&field: -9.5})).error(400, "");
            assert_eq!(error["param"], field);
        }
    }
}
