//! A grammar, in each spelling that engines have. `None` is one that an engine cannot keep to.

use regex_syntax::hir::{Class, Hir, HirKind, Look};
use roundhouse_api::{Constraint, Grammar};
use serde_json::{Value, json};

use crate::dialect::llama_schema;

fn schema(grammar: &Grammar) -> Option<Value> {
    match grammar {
        Grammar::Object => Some(json!({"type": "object"})),
        Grammar::Schema(schema) => Some(schema.clone()),
        _ => None,
    }
}

fn llama_schema(grammar: &Grammar) -> Option<Value> {
    let mut schema = schema(grammar)?;
    llama_schema::respell(&mut schema);
    Some(schema)
}

pub(super) fn regex(grammar: &Grammar) -> Option<String> {
    match grammar {
        Grammar::Regex(regex) => Some(regex.clone()),
        Grammar::Choice(choices) => {
            Some(format!("({})", Vec::from_iter(choices.iter().map(|it| regex_syntax::escape(it))).join("|")))
        }
        _ => None,
    }
}

pub(crate) fn none(_: &Constraint) -> Option<Value> {
    None
}

pub(crate) fn openai(constraint: &Constraint) -> Option<Value> {
    let format = match &*constraint.grammar {
        Grammar::Object => json!({"type": "json_object"}),
        Grammar::Schema(schema) => {
            let mut labelled = json!({"name": "reply", "schema": schema});
            constraint.label.iter().for_each(|(name, value)| labelled[name] = value.clone());
            json!({"type": "json_schema", "json_schema": labelled})
        }
        _ => return None,
    };
    Some(json!({"response_format": format}))
}

fn structured(grammar: &Grammar) -> Value {
    match grammar {
        Grammar::Object => json!({"json_object": true}),
        Grammar::Schema(schema) => json!({"json": schema}),
        Grammar::Regex(regex) => json!({"regex": regex}),
        Grammar::Choice(choices) => json!({"choice": choices}),
    }
}

pub(crate) fn vllm(constraint: &Constraint) -> Option<Value> {
    Some(json!({"structured_outputs": structured(&constraint.grammar)}))
}

pub(crate) fn triton(constraint: &Constraint) -> Option<Value> {
    Some(json!({"sampling_parameters": {"structured_outputs": structured(&constraint.grammar).to_string()}}))
}

pub(crate) fn sglang(constraint: &Constraint) -> Option<Value> {
    openai(constraint).or_else(|| Some(json!({"regex": regex(&constraint.grammar)?})))
}

pub(crate) fn sglang_native(Constraint { grammar, .. }: &Constraint) -> Option<Value> {
    let field = schema(grammar).map(|schema| json!({"json_schema": schema.to_string()}));
    Some(json!({"sampling_params": field.unwrap_or_else(|| json!({"regex": regex(grammar)}))}))
}

pub(crate) fn trtllm(Constraint { grammar, .. }: &Constraint) -> Option<Value> {
    let format = schema(grammar).map(|schema| json!({"type": "json", "schema": schema}));
    Some(
        json!({"response_format": format.unwrap_or_else(|| json!({"type": "regex", "regex": regex(grammar)}))}),
    )
}

pub(crate) fn lmdeploy(constraint: &Constraint) -> Option<Value> {
    let regex = || {
        Some(
            json!({"response_format": {"type": "regex_schema", "regex_schema": regex(&constraint.grammar)?}}),
        )
    };
    openai(constraint).or_else(regex)
}

pub(crate) fn dynamo(Constraint { grammar, .. }: &Constraint) -> Option<Value> {
    Some(
        schema(grammar)
            .map_or_else(|| json!({"guided_regex": regex(grammar)}), |schema| json!({"guided_json": schema})),
    )
}

pub(crate) fn ollama(Constraint { grammar, .. }: &Constraint) -> Option<Value> {
    Some(json!({"format": llama_schema(grammar)?}))
}

/// It takes only the schema of an object with listed properties.
pub(crate) fn tgi(Constraint { grammar, .. }: &Constraint) -> Option<Value> {
    match schema(grammar) {
        Some(schema) => schema.get("properties").is_some().then(|| json!({"type": "json", "value": schema})),
        None => Some(json!({"type": "regex", "value": regex(grammar)})),
    }
}

pub(crate) fn llamacpp(Constraint { grammar, .. }: &Constraint) -> Option<Value> {
    if let Some(schema) = llama_schema(grammar) {
        return Some(json!({"json_schema": schema}));
    }
    let rule = gbnf(&regex_syntax::parse(&regex(grammar)?).ok()?)?;
    Some(json!({"grammar": format!("root ::= {rule}")}))
}

/// A regex as a rule of llama.cpp's. Every character is written by its number, so nothing needs quoting.
fn gbnf(hir: &Hir) -> Option<String> {
    let code = |c: char| format!("\\U{:08X}", u32::from(c));
    let all =
        |parts: &[Hir], between| Some(parts.iter().map(gbnf).collect::<Option<Vec<_>>>()?.join(between));
    Some(match hir.kind() {
        HirKind::Empty | HirKind::Look(Look::Start | Look::End) => String::new(),
        HirKind::Literal(bytes) => {
            str::from_utf8(&bytes.0).ok()?.chars().map(|c| format!("[{}]", code(c))).collect()
        }
        HirKind::Class(Class::Unicode(class)) => {
            // To its matcher, character 0 is the end of the text.
            let ranges = class
                .iter()
                .map(|range| format!("{}-{}", code(range.start().max('\u{1}')), code(range.end())));
            format!("[{}]", ranges.collect::<String>())
        }
        HirKind::Repetition(repeated) => {
            let most = repeated.max.map(|most| most.to_string()).unwrap_or_default();
            format!("({}){{{},{most}}}", gbnf(&repeated.sub)?, repeated.min)
        }
        HirKind::Capture(group) => gbnf(&group.sub)?,
        HirKind::Concat(parts) => all(parts, "")?,
        HirKind::Alternation(parts) => format!("({})", all(parts, "|")?),
        HirKind::Look(_) | HirKind::Class(Class::Bytes(_)) => return None,
    })
}
