//! The schemas against OpenAI's own description of its API.

use serde_json::{Value, json};

use super::toy::{Asked, KEYS, Toy};
use crate::schema::{Nulls, validate};
use crate::wire::{CHAT, COMPLETIONS, EMBEDDINGS, MODELS, Request};

fn specification() -> Value {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared/specs/openai.json");
    let mut specification: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    // OpenAI itself sends these nulls: in a streamed completion, and for the first token of an echo.
    let logprobs = "choices/items/properties/logprobs/anyOf/0/properties";
    let in_logprobs = ["token_logprobs", "top_logprobs"].map(|list| format!("{logprobs}/{list}/items"));
    for at in ["usage", "choices/items/properties/finish_reason", &in_logprobs[0], &in_logprobs[1]] {
        let at = format!("/components/schemas/CreateCompletionResponse/properties/{at}");
        specification.pointer_mut(&at).unwrap()["nullable"] = json!(true);
    }
    // It forgets to say so.
    specification["components"]["schemas"]["Model"]["type"] = json!("object");
    for at in places(&specification["components"]["schemas"]).iter().rev() {
        let schema = specification["components"]["schemas"].pointer_mut(at).unwrap();
        if schema["nullable"] == true {
            *schema = json!({"anyOf": [schema.take(), {"type": "null"}]});
        }
    }
    specification
}

/// The pointer to each value within `value`, a parent before its children.
fn places(value: &Value) -> Vec<String> {
    let fields = value
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, child)| (name.replace('~', "~0").replace('/', "~1"), child));
    let items =
        value.as_array().into_iter().flatten().enumerate().map(|(place, child)| (place.to_string(), child));
    let below = fields
        .chain(items)
        .flat_map(|(name, child)| places(child).into_iter().map(move |rest| format!("/{name}{rest}")));
    [String::new()].into_iter().chain(below).collect()
}

/// `good` with each of its values in turn left out, or replaced by one of another kind.
fn damaged(good: &Value) -> Vec<Value> {
    let mut all = Vec::new();
    for at in places(good).iter().skip(1) {
        for other in [json!(null), json!(7), json!(0.5), json!("word"), json!([]), json!({})] {
            all.push(good.clone());
            *all.last_mut().unwrap().pointer_mut(at).unwrap() = other;
        }
        let ((parent, name), mut without) = (at.rsplit_once('/').unwrap(), good.clone());
        without.pointer_mut(parent).unwrap().as_object_mut().map(|fields| fields.shift_remove(name));
        all.push(without);
    }
    all
}

#[test]
#[ignore = "needs ../shared"]
fn the_schemas_accept_and_reject_what_the_specification_does() {
    let schemas = specification()["components"]["schemas"].take();
    let chat = |extra: Value| {
        let plain = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "logprobs": true, "top_logprobs": 1});
        Request::post(CHAT, plain).with(extra)
    };
    let tools = json!({"tools": [{"function": {"name": "lamp", "parameters": {"type": "boolean"}}}]});
    let text =
        Request::post(COMPLETIONS, json!({"prompt": "Hi", "max_tokens": 1, "echo": true, "logprobs": 1}));
    let mut disagreements = Vec::new();
    for (ours, theirs, requests) in [
        ("chat", "CreateChatCompletionResponse", vec![chat(json!({})), chat(tools.clone())]),
        (
            "chat_chunk",
            "CreateChatCompletionStreamResponse",
            vec![chat(json!({})).metered(), chat(tools).streamed()],
        ),
        ("completion", "CreateCompletionResponse", vec![text.metered(), text]),
        ("embeddings", "CreateEmbeddingResponse", vec![Request::post(EMBEDDINGS, json!({"input": "Hi"}))]),
        ("models", "ListModelsResponse", vec![Request::get(MODELS)]),
        ("error", "ErrorResponse", vec![chat(json!({"n": 0}))]),
    ] {
        let schema =
            json!({"$ref": format!("#/components/schemas/{theirs}"), "components": {"schemas": schemas}});
        let theirs = jsonschema::draft202012::new(&schema).unwrap();
        for request in requests {
            let raw = request.json.is_object().then(String::new);
            let asked = Asked { path: request.path, key: Some(KEYS[0].into()), raw, json: request.json };
            for good in Toy::default().answer(&asked).objects.iter().filter(|object| object.is_object()) {
                theirs.validate(good).unwrap_or_else(|error| panic!("{error} in {good}"));
                let agrees =
                    |value: &Value| theirs.is_valid(value) == validate(ours, Nulls::Exact, value).is_ok();
                disagreements.extend(
                    damaged(good).into_iter().filter(|value| !agrees(value)).map(|value| value.to_string()),
                );
            }
        }
    }
    assert!(disagreements.is_empty(), "{disagreements:#?}");
}
