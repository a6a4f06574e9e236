//! What is done to a JSON Schema before it is compiled: its cost is bounded, and its idioms are respelled.

use std::collections::HashMap;

use roundhouse_api::schema::{drop_pattern_properties, edit_each, enforceable};
use serde_json::{Map, Value, json};

/// The deepest nesting of subschemas and references.
const MAX_DEPTH: usize = 256;
/// The most properties of one object, or branches of one union. The compiler's time grows as their square.
const MAX_MEMBERS: usize = 2048;
/// The most subschemas, once references are filled in and combinations multiplied out.
const MAX_SIZE: usize = 1_000_000;

const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

fn is_never(schema: &Value) -> bool {
    schema["not"] == json!({})
}

fn target<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    root.pointer(reference.strip_prefix('#')?)
}

/// Refuses, in time that is linear in the schema's text, what the compiler would choke on.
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

/// The part of a schema that can be enforced, with Zod's idiom respelled and with some bounds.
pub(super) fn tidied(schema: &Value) -> Value {
    let mut tidied = enforceable(schema);
    edit_each(&mut tidied, &mut tidy);
    tidied
}

fn tidy(keywords: &mut Map<String, Value>) {
    // The only `not` that is left is that of a schema which takes no value.
    if keywords.contains_key("not") {
        keywords.clear();
        keywords.insert("allOf".into(), json!([false]));
    }
    // It is an annotation; those that are known are enforced as a favour.
    if !keywords.get("format").and_then(Value::as_str).is_some_and(|format| FORMATS.contains(&format)) {
        keywords.shift_remove("format");
    }
    for (keyword, bound) in bounds(keywords) {
        keywords.entry(keyword).or_insert(bound);
    }
}

/// Takes out what the compiler can enforce of an object only in simple cases: a count of properties, and several
/// `patternProperties`. `None` if there is neither.
pub(super) fn with_looser_objects(schema: &Value) -> Option<Value> {
    let mut relaxed = schema.clone();
    edit_each(&mut relaxed, &mut |keywords| {
        keywords.shift_remove("minProperties");
        keywords.shift_remove("maxProperties");
        if keywords.get("patternProperties").and_then(Value::as_object).is_some_and(|all| all.len() > 1) {
            drop_pattern_properties(keywords);
        }
    });
    (relaxed != *schema).then_some(relaxed)
}

/// For values that cannot end just anywhere. A model that is not let stop where it wants to may never stop.
fn bounds(schema: &Map<String, Value>) -> Vec<(&'static str, Value)> {
    const LARGEST: i64 = 999_999_999_999_999;
    let is_open = ["const", "enum", "minLength"].iter().all(|keyword| schema.get(*keyword).is_none());
    let is_modest =
        |keyword| schema.get(keyword).and_then(Value::as_f64).is_none_or(|bound| bound.abs() < 1e12);
    match (schema.get("format").and_then(Value::as_str), schema.get("multipleOf").and_then(Value::as_u64)) {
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
