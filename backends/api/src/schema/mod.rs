//! Takes out of a JSON Schema what no grammar can enforce, so that an engine enforces the rest and does not refuse
//! it all. What is left accepts every value that the schema does. The finished reply is checked against the whole.

mod pattern;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value, json};

/// Keywords that compare a value's parts with each other, or ask what a value is not.
const UNENFORCEABLE: [&str; 16] = [
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "uniqueItems",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
];
/// Keywords whose value maps names to schemas.
const NAMED: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// Keywords whose value is a schema, or a list of them.
const PLACED: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"];

/// Keywords through which other subschemas may evaluate a property or an item.
const APPLICATORS: [&str; 8] =
    ["allOf", "anyOf", "oneOf", "if", "dependentSchemas", "contains", "$ref", "$dynamicRef"];
/// Engines keep a number's bounds in 64 bits. Larger ones mostly stand for a type's whole range.
const LARGEST_BOUND: f64 = 1e18;

/// Returns a schema of the same meaning that a strict validator takes.
pub fn portable(schema: &Value) -> Value {
    let names_draft = schema.get("$schema").is_some();
    let mut portable = schema.clone();
    edit_each(&mut portable, &mut |keywords| {
        if let Some(Value::String(source)) = keywords.get_mut("pattern") {
            *source = pattern::portable(source);
        }
        // A tuple, as drafts before 2020 write it.
        if !names_draft && keywords.get("items").is_some_and(Value::is_array) {
            rename(keywords, "items", "prefixItems");
            rename(keywords, "additionalItems", "items");
        }
    });
    portable
}

/// Returns the part of `schema` that a grammar can enforce.
pub fn enforceable(schema: &Value) -> Value {
    let mut relaxed = schema.clone();
    edit_each(&mut relaxed, &mut relax);
    if relaxed != *schema {
        // Branches that were exclusive may overlap now.
        edit_each(&mut relaxed, &mut allow_overlap);
    }
    relaxed
}

/// Calls `edit` on a schema and then on each subschema, but not on data such as a `const` or a property's name.
pub fn edit_each(schema: &mut Value, edit: &mut impl FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| edit_each(schema, edit)),
        Value::Object(keywords) => {
            edit(keywords);
            for (keyword, value) in keywords {
                if PLACED.contains(&keyword.as_str()) {
                    edit_each(value, edit);
                } else if NAMED.contains(&keyword.as_str())
                    && let Value::Object(named) = value
                {
                    named.values_mut().for_each(|schema| edit_each(schema, edit));
                }
            }
        }
        _ => {}
    }
}

/// Lets an object have any property beside those that it lists.
pub fn drop_pattern_properties(keywords: &mut Map<String, Value>) {
    keywords.shift_remove("patternProperties");
    keywords.shift_remove("additionalProperties");
}

/// Does nothing if `to` is there already.
fn rename(keywords: &mut Map<String, Value>, from: &str, to: &str) {
    if !keywords.contains_key(to)
        && let Some(value) = keywords.shift_remove(from)
    {
        keywords.insert(to.into(), value);
    }
}

fn relax(keywords: &mut Map<String, Value>) {
    if !APPLICATORS.iter().any(|keyword| keywords.contains_key(*keyword)) {
        rename(keywords, "unevaluatedProperties", "additionalProperties");
        rename(keywords, "unevaluatedItems", "items");
    }
    for keyword in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"] {
        if keywords.get(keyword).and_then(Value::as_f64).is_some_and(|bound| bound.abs() > LARGEST_BOUND) {
            keywords.shift_remove(keyword);
        }
    }
    keywords.retain(|keyword, value| {
        // Zod writes this for a branch that no value takes.
        let is_never = keyword == "not" && *value == json!({});
        is_never || !UNENFORCEABLE.contains(&keyword.as_str())
    });
    if let Some(Value::String(source)) = keywords.get_mut("pattern") {
        match pattern::regular(source) {
            Some(regular) => *source = regular,
            None => drop(keywords.shift_remove("pattern")),
        }
    }
    if let Some(Value::Object(patterns)) = keywords.get("patternProperties")
        && patterns.keys().any(|source| pattern::regular(source).as_ref() != Some(source))
    {
        drop_pattern_properties(keywords);
    }
}

fn allow_overlap(keywords: &mut Map<String, Value>) {
    rename(keywords, "oneOf", "anyOf");
}
