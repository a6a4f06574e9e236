//! What is done to a JSON Schema before it is compiled: its cost is bounded, and its idioms are respelled.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

/// The deepest nesting of subschemas and references.
const MAX_DEPTH: usize = 256;
/// The most properties of one object, or branches of one union. The compiler's time grows as their square.
const MAX_MEMBERS: usize = 2048;
/// The most subschemas, once references are filled in and combinations multiplied out.
const MAX_SIZE: usize = 1_000_000;

const UNENFORCED: &str = "not if contains uniqueItems propertyNames dependencies dependentRequired dependentSchemas \
    unevaluatedItems unevaluatedProperties $dynamicRef $recursiveRef";
const FORMATS: &str = "date-time time date duration email hostname ipv4 ipv6 uuid uri";
const NAMED: &str = "properties patternProperties $defs definitions";
const PLACED: &str = "items prefixItems additionalItems additionalProperties allOf anyOf oneOf";

fn is_among(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|other| other == word)
}

/// A keyword that is not enforced, with a value that asks for nothing.
fn is_idle(keyword: &str, value: &Value) -> bool {
    match keyword {
        "uniqueItems" => *value == false,
        "propertyNames" => *value == json!({"type": "string"}),
        // It is an annotation; those that are known are enforced as a favour.
        "format" => !value.as_str().is_some_and(|format| is_among(FORMATS, format)),
        _ => false,
    }
}

fn is_never(schema: &Value) -> bool {
    schema["not"] == json!({})
}

fn target<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(reference.strip_prefix('#')?)
}

/// Refuses, in time that is linear in the schema's text, what the compiler lacks or would choke on.
pub(super) fn check_cost(schema: &Value) -> Result<(), String> {
    CostEstimator { root: schema, references: HashMap::new(), pairs: 0 }.cost(schema, 0).map(drop)
}

/// Walks a schema to estimate what compiling it would cost.
struct CostEstimator<'a> {
    root: &'a Value,
    references: HashMap<&'a str, Cost>,
    /// Where two schemas hold at once, the compiler may copy all of one for each part of the other.
    pairs: usize,
}

/// The size of a schema as the compiler would expand it.
#[derive(Clone, Copy)]
struct Cost {
    size: usize,
    /// The most alternatives at any one place in it.
    width: usize,
}

impl<'a> CostEstimator<'a> {
    fn cost(&mut self, schema: &'a Value, depth: usize) -> Result<Cost, String> {
        if depth > MAX_DEPTH {
            return Err(format!("it has over {MAX_DEPTH} levels"));
        }
        let mut own = Cost { size: 1, width: 1 };
        let mut others = Vec::new();
        let keywords = if is_never(schema) { None } else { schema.as_object() };
        for (keyword, value) in keywords.into_iter().flatten() {
            let mut members = |members: Vec<&'a Value>| match members.len() {
                ..=MAX_MEMBERS => members.into_iter().map(|member| self.cost(member, depth + 1)).collect(),
                _ => Err::<Vec<Cost>, _>(format!("`{keyword}` has over {MAX_MEMBERS} entries")),
            };
            let list = || value.as_array().map_or(vec![value], Vec::from_iter);
            let parts = match keyword.as_str() {
                "properties" | "patternProperties" => {
                    let names = value.as_object().into_iter().flat_map(|map| map.keys());
                    own.size += names.map(String::len).sum::<usize>() / 256;
                    members(value.as_object().into_iter().flat_map(|map| map.values()).collect())?
                }
                "items" | "prefixItems" | "additionalItems" | "additionalProperties" | "required" => {
                    own.size += if keyword == "required" { bulk(value) } else { 0 };
                    members(list())?
                }
                "pattern" => vec![Cost { size: bulk(value), width: 1 }],
                other => {
                    match other {
                        "allOf" => others.extend(members(list())?),
                        "anyOf" | "oneOf" => others.push(union(&members(list())?)),
                        "enum" | "const" => {
                            let width =
                                list().iter().filter(|item| item.is_object() || item.is_array()).count();
                            others.push(Cost { size: bulk(value), width: width.max(1) });
                        }
                        "$ref" => others.push(self.reference(value.as_str().unwrap_or_default(), depth)?),
                        _ if is_among(UNENFORCED, other) && !is_idle(other, value) => {
                            return Err(format!("it uses `{other}`"));
                        }
                        _ => {}
                    }
                    continue;
                }
            };
            parts
                .iter()
                .for_each(|part| own = Cost { size: own.size + part.size, width: own.width.max(part.width) });
        }
        others.into_iter().try_fold(self.bounded(own)?, |one, other| {
            let other = self.bounded(other)?;
            self.pairs += (one.size - 1) * (other.size - 1);
            let size = (one.size - 1) * other.width + other.size * one.width;
            self.bounded(Cost { size, width: one.width * other.width })
        })
    }

    fn bounded(&self, cost: Cost) -> Result<Cost, String> {
        match cost.size.max(cost.width).max(self.pairs) {
            ..=MAX_SIZE => Ok(cost),
            _ => Err(format!(
                "with its references and combinations multiplied out, it has over {MAX_SIZE} parts"
            )),
        }
    }

    fn reference(&mut self, reference: &'a str, depth: usize) -> Result<Cost, String> {
        if let Some(cost) = self.references.get(reference) {
            return Ok(*cost);
        }
        let target = target(self.root, reference).ok_or_else(|| {
            format!("the `$ref` {reference:?} is no pointer into it, such as \"#/$defs/name\"")
        })?;
        // Within its own target, a reference stays a reference.
        self.references.insert(reference, Cost { size: 1, width: 1 });
        let cost = self.cost(target, depth + 1)?;
        self.references.insert(reference, cost);
        Ok(cost)
    }
}

fn union(branches: &[Cost]) -> Cost {
    let width = branches.iter().map(|branch| branch.width).sum::<usize>();
    Cost { size: 1 + branches.iter().map(|branch| branch.size).sum::<usize>(), width: width.max(1) }
}

fn bulk(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len() / 256,
        Value::Array(items) => items.iter().map(bulk).sum(),
        Value::Object(map) => map.iter().map(|(name, item)| name.len() / 256 + bulk(item)).sum(),
        _ => 0,
    }
}

/// The same schema, without what Pydantic and Zod write and the compiler refuses, and with some bounds.
pub(super) fn tidied(root: &Value) -> Value {
    tidy(root, root)
}

fn tidy(schema: &Value, root: &Value) -> Value {
    match schema {
        _ if is_never(schema) => false.into(),
        Value::Array(schemas) => schemas.iter().map(|schema| tidy(schema, root)).collect(),
        Value::Object(map) => {
            let entries = map.iter().filter(|(keyword, value)| !is_idle(keyword, value));
            let mut tidied =
                Value::from_iter(entries.map(|(keyword, value)| match (keyword.as_str(), value) {
                    ("oneOf", Value::Array(branches))
                        if !map.contains_key("anyOf") && is_tagged(branches, root) =>
                    {
                        ("anyOf", tidy(value, root))
                    }
                    (keyword, Value::Object(named)) if is_among(NAMED, keyword) => {
                        (keyword, named.iter().map(|(name, schema)| (name, tidy(schema, root))).collect())
                    }
                    (keyword, _) if is_among(PLACED, keyword) => (keyword, tidy(value, root)),
                    (keyword, _) => (keyword, value.clone()),
                }));
            for (keyword, bound) in
                bounds(schema).into_iter().filter(|(keyword, _)| !map.contains_key(*keyword))
            {
                tidied[keyword] = bound;
            }
            tidied
        }
        other => other.clone(),
    }
}

/// For values that cannot end just anywhere. A model that is not let stop where it wants to may never stop.
fn bounds(schema: &Value) -> Vec<(&'static str, Value)> {
    const LARGEST: i64 = 999_999_999_999_999;
    let is_open = ["const", "enum", "minLength"].iter().all(|keyword| schema.get(keyword).is_none());
    let is_modest = |keyword| schema[keyword].as_f64().is_none_or(|bound| bound.abs() < 1e12);
    match (schema["format"].as_str(), schema["multipleOf"].as_u64()) {
        _ if !is_open => vec![],
        // Down to nanoseconds.
        (Some("date-time"), _) => vec![("maxLength", 35.into())],
        (Some("time"), _) => vec![("maxLength", 24.into())],
        (Some("email"), _) => vec![("pattern", "^[^@]{1,64}@[^@]{1,100}$".into())],
        (_, Some(..=1000))
            if ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"].map(is_modest) == [true; 4] =>
        {
            vec![("minimum", (-LARGEST).into()), ("maximum", LARGEST.into())]
        }
        _ => vec![],
    }
}

/// Whether a property tells the branches apart. The compiler does not look for one behind a `$ref`.
fn is_tagged(branches: &[Value], root: &Value) -> bool {
    let objects =
        branches.iter().map(|branch| branch["$ref"].as_str().map_or(Some(branch), |to| target(root, to)));
    let objects =
        Vec::from_iter(objects.map_while(|object| object.filter(|object| object["type"] == "object")));
    let tells_apart = |name: &str| {
        let mut seen = HashSet::new();
        objects.iter().all(|object| {
            let tag = &object["properties"][name];
            let required = object["required"].as_array();
            let texts =
                tag.get("const").map(std::slice::from_ref).or(tag["enum"].as_array().map(Vec::as_slice));
            texts.is_some_and(|texts| {
                texts.iter().all(|text| text.as_str().is_some_and(|text| seen.insert(text)))
            }) && required.is_some_and(|required| required.iter().any(|other| other == name))
        })
    };
    let names = objects.first().and_then(|first| first["required"].as_array()).into_iter().flatten();
    objects.len() == branches.len() && names.filter_map(Value::as_str).take(16).any(tells_apart)
}
