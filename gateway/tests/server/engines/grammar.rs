//! A stand-in keeps to a grammar, if that is spelled as its engine spells it, by dictating one text that fits.

use regex_syntax::hir::{Class, Hir, HirKind};
use roundhouse_engine::{GrammarState, Guide};
use serde_json::{Value, json};

use super::Fault;
use super::Kind::*;
use super::errors::{Answer, Halt};
use super::exchange::Exchange;
use super::fields::{count, items};

pub fn guide(x: &Exchange) -> Answer<Option<Box<dyn Guide>>> {
    if matches!(x.fault, Some(Fault::IgnoresGrammars)) {
        return Ok(None);
    }
    let text = |value: &Value| {
        value.as_str().map_or(value.clone(), |text| serde_json::from_str(text).unwrap_or_default())
    };
    let (body, null) = (&x.seen.body, Value::Null);
    let vllm = |form: Value| {
        (
            form.get("json_object").map_or(form["json"].clone(), |_| json!({})),
            form["regex"].clone(),
            form["choice"][0].clone(),
        )
    };
    let typed = |format: &Value, schema, regex| match format["type"].as_str() {
        Some("json") => (format[schema].clone(), null.clone(), null.clone()),
        _ => (null.clone(), format[regex].clone(), null.clone()),
    };
    let (schema, regex, choice) = match (x.kind, &body["response_format"]) {
        (Tgi, format) => typed(body.pointer("/parameters/grammar").unwrap_or(format), "value", "value"),
        (Trtllm, format) => typed(format, "schema", "regex"),
        (_, format) if format["type"] == "json_object" => (json!({}), null.clone(), null),
        (_, format) if format["type"] == "json_schema" => {
            (format["json_schema"]["schema"].clone(), null.clone(), null)
        }
        (Vllm | Nim, _) => vllm(body["structured_outputs"].clone()),
        (Triton, _) => vllm(text(&text(&body["sampling_parameters"])["structured_outputs"])),
        (Sglang, _) => {
            let fields = body.get("sampling_params").unwrap_or(body);
            (text(&fields["json_schema"]), fields["regex"].clone(), null)
        }
        // The rules that the driver writes are regexes too.
        (LlamaCpp, _) => (
            body["json_schema"].clone(),
            json!(body["grammar"].as_str().and_then(|it| it.strip_prefix("root ::= "))),
            null,
        ),
        (Ollama, _) => (body["format"].clone(), null.clone(), null),
        (Dynamo, _) => (body["guided_json"].clone(), body["guided_regex"].clone(), null),
        (Lmdeploy, format) => (null.clone(), format["regex_schema"].clone(), null),
        (OpenAi, _) => return Ok(None),
    };
    let said = match (regex.as_str(), choice.as_str()) {
        _ if schema.is_object() => instance(&schema, &schema).map(|value| value.to_string()),
        (Some(regex), _) => matching(regex),
        (_, Some(choice)) => Some(choice.into()),
        _ => return Ok(None),
    };
    let said = said.ok_or_else(|| Halt::Invalid("the grammar does not compile".into()))?;
    Ok(Some(Box::new(Dictation(x.model.encode(&said, false)))))
}

fn instance(schema: &Value, root: &Value) -> Option<Value> {
    if let Some(reference) = schema["$ref"].as_str() {
        return instance(root.pointer(reference.strip_prefix('#')?)?, root);
    } else if let Some(first) = schema.pointer("/oneOf/0") {
        return instance(first, root);
    }
    Some(match schema["type"].as_str() {
        _ if let Some(value) = schema.get("const").or(schema.pointer("/enum/0")) => value.clone(),
        Some("boolean") => true.into(),
        Some("integer") => schema["minimum"].as_i64().unwrap_or(0).into(),
        Some("string") => matching(schema["pattern"].as_str().unwrap_or_default())?.into(),
        Some("array") => {
            vec![instance(&schema["items"], root)?; count(&schema["minItems"]).unwrap_or(0)].into()
        }
        _ => {
            let names = items(&schema["required"]).iter().filter_map(Value::as_str);
            Value::Object(
                names
                    .map(|name| Some((name.into(), instance(&schema["properties"][name], root)?)))
                    .collect::<Option<_>>()?,
            )
        }
    })
}

fn matching(regex: &str) -> Option<String> {
    fn shortest(hir: &Hir) -> String {
        match hir.kind() {
            HirKind::Literal(bytes) => String::from_utf8_lossy(&bytes.0).into(),
            HirKind::Class(Class::Unicode(class)) => class.ranges()[0].start().into(),
            HirKind::Repetition(repeated) => shortest(&repeated.sub).repeat(repeated.min as usize),
            HirKind::Alternation(choices) => shortest(&choices[0]),
            other => other.subs().iter().map(shortest).collect(),
        }
    }
    Some(shortest(&regex_syntax::parse(regex).ok()?))
}

/// The ids that are still to come.
#[derive(Clone)]
struct Dictation(Vec<u32>);

impl Guide for Dictation {
    fn allow(&mut self, mask: &mut [u32]) -> GrammarState {
        mask.fill(0);
        self.0.iter().take(1).for_each(|id| mask[*id as usize / 32] = 1 << (id % 32));
        if self.0.is_empty() { GrammarState::MayEnd } else { GrammarState::Open }
    }

    /// It has the end token drawn, as other engines do.
    fn advance(&mut self, _: u32) -> GrammarState {
        self.0.remove(0);
        GrammarState::Open
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}
