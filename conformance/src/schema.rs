//! The shapes of replies: OpenAI's, those of Open Responses, and Anthropic's.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use jsonschema::Validator;
use serde_json::{Value, json};

use crate::wire::excerpt;

/// How strictly a null is told from an absent field.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Nulls {
    /// As the API has them: some fields must be there even when null, and others may not be null.
    Exact,
    /// A null and an absent field count as the same, as they do for most clients.
    Loose,
}

/// Checks `value` against an entry of `schemas.json`, and tells what is wrong with it.
pub(crate) fn validate(shape: &'static str, nulls: Nulls, value: &Value) -> Result<(), String> {
    type Compiled = HashMap<(&'static str, Nulls), Arc<Validator>>;
    static COMPILED: LazyLock<Mutex<Compiled>> = LazyLock::new(Mutex::default);
    let mut compiled = COMPILED.lock().expect("the schemas compile");
    let validator = compiled.entry((shape, nulls)).or_insert_with(|| compile(shape, nulls).into()).clone();
    drop(compiled);
    let mut value = value.clone();
    if nulls == Nulls::Loose {
        drop_nulls(&mut value);
    }
    problems(&validator, &value)
}

pub(crate) fn problems(validator: &Validator, value: &Value) -> Result<(), String> {
    let problems = validator.iter_errors(value).take(4).map(|error| match error.instance_path().as_str() {
        "" => excerpt(&error.to_string()),
        path => format!("at {path}, {}", excerpt(&error.to_string())),
    });
    let problems = Vec::from_iter(problems);
    if problems.is_empty() { Ok(()) } else { Err(problems.join("; ")) }
}

fn compile(shape: &str, nulls: Nulls) -> Validator {
    let mut shapes: Value = serde_json::from_str(include_str!("schemas.json")).expect("the schemas are JSON");
    if nulls == Nulls::Loose {
        excuse_nullable(&mut shapes);
    }
    let schema = json!({"$ref": format!("#/$defs/{shape}"), "$defs": shapes});
    jsonschema::draft202012::new(&schema).expect("the schemas are valid")
}

fn excuse_nullable(schema: &mut Value) {
    let Value::Object(map) = schema else { return };
    let properties = map.get("properties").cloned().unwrap_or_default();
    if let Some(Value::Array(required)) = map.get_mut("required") {
        required.retain(|name| {
            let field = &properties[name.as_str().unwrap_or_default()];
            let has_null = field["enum"].as_array().is_some_and(|values| values.contains(&Value::Null));
            !(has_null || field["type"][1] == "null" || name == "logprobs")
        });
    }
    map.values_mut().for_each(excuse_nullable);
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.retain(|_, value| !value.is_null());
            map.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
