//! The config's JSON Schema, for editors. It is derived from the types that read the config, so the two
//! cannot drift apart. The doc comment of each key is its description.

use std::borrow::Cow;

use roundhouse_api::SamplingOverrides;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::Value;

use super::Config;
use crate::syntax::Address;

pub fn schema() -> Value {
    let mut settings = SchemaSettings::draft07().with_transform(RecursiveTransform(fit_to_toml));
    settings.inline_subschemas = true;
    let mut schema = settings.into_generator().into_root_schema_for::<Config>().to_value();
    schema["properties"]["listen"]["default"] = Address::default().0.to_string().into();
    schema
}

/// Takes out what describes only the Rust types: the null of an `Option`, which TOML lacks, the widths of
/// numbers, the types' names, and defaults that are resolved later.
fn fit_to_toml(schema: &mut Schema) {
    for keyword in ["default", "format", "title"] {
        schema.remove(keyword);
    }
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|name| name != "null");
        if let [only] = &types[..] {
            let only = only.clone();
            schema.insert("type".into(), only);
        }
    }
}

/// Stands for a model's `defaults`, which is a word or a table.
pub(super) struct DefaultsSchema;

impl JsonSchema for DefaultsSchema {
    fn schema_name() -> Cow<'static, str> {
        "Defaults".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"const": "model"}, generator.subschema_for::<SamplingOverrides>()]})
    }
}
