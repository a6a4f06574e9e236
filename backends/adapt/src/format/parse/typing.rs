//! Gives a bare value its type. In tagged arguments `4` may be a number or a string, and only the tool's schema
//! can tell.

use serde_json::Value;

use super::literal::to_json;

/// How many references and alternatives deep a type is looked for, and how many alternatives at each level.
const MAX_DEPTH: usize = 4;
const MAX_ALTERNATIVES: usize = 16;

/// The types of JSON Schema that a value may have. Empty if the schema does not say.
#[derive(Clone, Debug, Default)]
pub(super) struct Types(Vec<&'static str>);

impl Types {
    /// Those that `schema` allows. `root` is the tool's schema, which references point into.
    pub(super) fn of(schema: &Value, root: &Value) -> Self {
        let mut types = Vec::new();
        for schema in alternatives(schema, root, MAX_DEPTH) {
            let named =
                schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
            types.extend(named.iter().filter_map(|name| type_named(name.as_str()?)));
            types.extend(
                schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).map(type_of),
            );
            types.extend((schema["nullable"] == true).then_some("null"));
        }
        types.sort_unstable();
        types.dedup();
        Self(types)
    }

    /// Takes in the model's own word on whether the value is a string, as far as the schema leaves a choice.
    pub(super) fn told(mut self, is_string: bool) -> Self {
        if is_string && (self.0.is_empty() || self.allows("string")) {
            self.0 = vec!["string"];
        } else if !is_string && self.is_string() {
            self.0.push("null");
        } else if !is_string && self.0.iter().any(|kind| !["string", "null"].contains(kind)) {
            self.0.retain(|kind| *kind != "string");
        }
        self
    }

    pub(super) fn is_string(&self) -> bool {
        self.0 == ["string"]
    }

    /// Whether a text that does not spell null is a string.
    pub(super) fn is_string_or_null(&self) -> bool {
        self.allows("string") && self.0.iter().all(|kind| ["string", "null"].contains(kind))
    }

    fn allows(&self, kind: &str) -> bool {
        self.0.contains(&kind)
    }

    /// Like [`Types::json`], in a format where an empty list or object has no text.
    pub(super) fn nested_json(&self, text: &str) -> String {
        match [("array", "[]"), ("object", "{}")].into_iter().find(|(kind, _)| self.allows(kind)) {
            Some((_, empty)) if text.trim().is_empty() => empty.into(),
            _ => self.json(text).unwrap_or_else(|| "null".into()),
        }
    }

    /// The JSON of a value. `None` if the model left it empty, and it cannot be.
    pub(super) fn json(&self, text: &str) -> Option<String> {
        let may_be_string = self.0.is_empty() || self.allows("string");
        if text.trim().is_empty() && !may_be_string {
            return self.allows("null").then(|| "null".into());
        }
        let json = to_json(text.trim());
        let typed = match json.as_deref().map(kind_of) {
            // Quotes around what cannot be a string are one encoding too many.
            Some("string") if !may_be_string => {
                let inner = json.as_deref().and_then(|json| serde_json::from_str::<String>(json).ok());
                inner.and_then(|inner| to_json(&inner)).filter(|inner| self.allows(kind_of(inner))).or(json)
            }
            Some("string") | None => None,
            // A word such as `none` may well be meant as a string.
            Some("null") if may_be_string && !["null", "None"].contains(&text.trim()) => None,
            Some(kind) if self.allows(kind) || !self.allows("string") => json,
            Some(_) => None,
        };
        Some(typed.unwrap_or_else(|| Value::from(text).to_string()))
    }
}

/// The schema of an object's member `key`, if `schema` lists it.
pub(super) fn property<'a>(schema: &'a Value, key: &str, root: &'a Value) -> Option<&'a Value> {
    alternatives(schema, root, MAX_DEPTH).into_iter().find_map(|schema| schema["properties"].get(key))
}

/// The schema of an object's member `key`, listed or not. Null if there is none.
pub(super) fn member_schema<'a>(schema: &'a Value, key: &str, root: &'a Value) -> &'a Value {
    property(schema, key, root).unwrap_or(&schema["additionalProperties"])
}

/// The schema of a list's items. Null if there is none.
pub(super) fn item_schema<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let items = alternatives(schema, root, MAX_DEPTH).into_iter().find_map(|schema| schema.get("items"));
    items.unwrap_or(&Value::Null)
}

/// `schema`, and those that it refers to or is made of.
fn alternatives<'a>(schema: &'a Value, root: &'a Value, depth: usize) -> Vec<&'a Value> {
    let mut found = vec![schema];
    if depth > 0 {
        let target = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?));
        let branches = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array());
        for inner in branches.flatten().chain(target).take(MAX_ALTERNATIVES) {
            found.extend(alternatives(inner, root, depth - 1));
        }
    }
    found
}

fn type_named(name: &str) -> Option<&'static str> {
    let name = if name.eq_ignore_ascii_case("integer") { "number" } else { name };
    ["string", "number", "boolean", "array", "object", "null"]
        .into_iter()
        .find(|kind| kind.eq_ignore_ascii_case(name))
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The type of a valid JSON text.
fn kind_of(json: &str) -> &'static str {
    match json.trim_start().bytes().next() {
        Some(b'n') => "null",
        Some(b't' | b'f') => "boolean",
        Some(b'"') => "string",
        Some(b'[') => "array",
        Some(b'{') => "object",
        _ => "number",
    }
}
