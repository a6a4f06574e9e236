//! Requests and replies against OpenAI's and TGI's own descriptions of their APIs.

use roundhouse_testkit::*;
use serde_json::{Value, json};

use super::shared;
use crate::apis::responses::respond;
use crate::apis::{Scripted, TURN, tools};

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

pub(super) fn translate_nullable(schema: &mut Value) {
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
            vec![server.chat(json!({"n": 0})), server.chat(json!({"model": "x"})), server.get("/absent")],
        ),
    ] {
        assert_fit(&specification, name, replies.iter().flat_map(Reply::objects));
    }
}

pub(super) fn assert_fit(specification: &Value, name: &str, objects: impl IntoIterator<Item = Value>) {
    let schema = json!({"$ref": format!("#/components/schemas/{name}"), "components": {"schemas": specification["components"]["schemas"]}});
    let validator = jsonschema::draft202012::new(&schema).unwrap();
    assert!(!validator.is_valid(&json!({})));
    for object in objects {
        validator.validate(&object).unwrap_or_else(|error| panic!("{name}: {error} in {object}"));
    }
}

#[test]
#[ignore = "needs ../shared"]
fn calls_and_responses_match_the_schemas() {
    let (specification, Scripted { server, .. }) = (specification(), &Scripted::new(&[TURN]));
    let chat =
        |stream| server.chat(json!({"tools": tools(), "max_tokens": 500, "stream": stream})).ok().objects();
    let tools = json!([{"type": "function", "name": "signal", "parameters": {}, "strict": false}]);
    let respond = |stream, most| {
        respond(server, json!({"stream": stream, "max_output_tokens": most, "tools": tools})).ok().objects()
    };
    assert_fit(&specification, "CreateChatCompletionResponse", chat(false));
    assert_fit(&specification, "CreateChatCompletionStreamResponse", chat(true));
    assert_fit(&specification, "Response", [respond(false, 500), respond(false, 20)].concat());
    assert_fit(&specification, "ResponseStreamEvent", [respond(true, 500), respond(true, 20)].concat());
}

/// Where `theirs` has a value, ours has one of the same kind. Clients read a missing field as null.
fn assert_alike(ours: &Value, theirs: &Value, path: &str) {
    match (ours, theirs) {
        (_, Value::Null) => {}
        (Value::Object(_), Value::Object(fields)) => fields
            .iter()
            .for_each(|(name, value)| assert_alike(&ours[name], value, &format!("{path}.{name}"))),
        (Value::Array(ours), Value::Array(theirs)) => {
            let first = ours.first().unwrap_or(&Value::Null);
            theirs.first().into_iter().for_each(|theirs| assert_alike(first, theirs, path))
        }
        _ => assert_eq!(std::mem::discriminant(ours), std::mem::discriminant(theirs), "{path}: {ours}"),
    }
}

#[test]
#[ignore = "needs ../shared"]
fn replies_have_the_shape_of_tgis() {
    let mut specification: Value = serde_json::from_str(&shared("specs/tgi.json")).unwrap();
    translate_nullable(&mut specification);
    let server = Server::of(&Model::random());
    let generate = |path, more| {
        let parameters = json!({"details": true, "max_new_tokens": 3, "do_sample": true, "top_n_tokens": 2});
        server.post(path, json!({"inputs": "A", "parameters": merged(parameters, more)})).ok()
    };
    let whole = generate("/generate", json!({"decoder_input_details": true, "best_of": 2}));
    for (name, reply) in [
        ("GenerateResponse", whole),
        ("StreamResponse", generate("/generate_stream", json!({}))),
        ("TokenizeResponse", generate("/tokenize", json!({}))),
        ("ChatTokenizeResponse", server.post("/chat_tokenize", json!({"messages": says("Hi")}))),
        ("Info", server.get("/info")),
        ("ErrorResponse", server.post("/generate", json!({}))),
    ] {
        assert_fit(&specification, name, reply.objects());
    }

    let streamed = json!({"model": "tgi", "stream": true, "stream_options": {"include_usage": true}});
    let calling = json!({"tools": tools(), "tool_choice": "signal", "max_tokens": 99});
    for (file, reply) in [
        ("chat_llama--flash_llama_simple", server.chat(json!({}))),
        ("completion_prompts--chat_openai_usage", server.chat(streamed.clone())),
        ("completion_prompts--flash_llama_completion_single_prompt", server.complete(json!({}))),
        ("completion_prompts--flash_llama_completion_stream_usage", server.chat(streamed.clone())),
        ("flash_llama--flash_llama_all_params", generate("/generate", json!({}))),
        ("flash_llama--flash_llama_simple", generate("/generate", json!({}))),
        ("tools_llama--flash_llama_grammar_tools_nostream", server.chat(calling.clone())),
        ("tools_llama--flash_llama_grammar_tools_openai", server.chat(merged(calling, streamed))),
    ] {
        let (ours, theirs): (_, Value) = (
            reply.ok().objects(),
            serde_json::from_str(&shared(&format!("tgi-replies/{file}.json"))).unwrap(),
        );
        let Some(events) = theirs.as_array() else {
            assert_alike(&ours[0], &theirs, file);
            continue;
        };
        // Our first event only has the role.
        assert_alike(&ours[1], &events[0], file);
        if events.last().unwrap()["usage"].is_object() {
            assert_alike(ours.last().unwrap(), events.last().unwrap(), file);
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
