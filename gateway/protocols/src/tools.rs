//! Tools, into the one form that chat templates read: OpenAI's for chat.

use std::collections::HashSet;

use roundhouse_api::{Conversation, Error, ToolChoice};
use serde_json::{Value, json};

use crate::fields::{Field, Fields};

pub(crate) const MAX_TOOLS: usize = 512;

/// A tool that is in that form already. It is kept as it came, since the prompt shows it so.
pub(crate) fn nested(field: Field) -> Result<Value, Error> {
    let function = &field.value["function"];
    let wrong = |place: &str, expected| {
        Err(Error::invalid(&format!("{}.{place}", field.path), format!("must be {expected}")))
    };
    match (&field.value["type"], &function["parameters"], &function["strict"]) {
        _ if !field.value.is_object() => Err(field.wrong("an object")),
        (kind, ..) if !kind.is_null() && kind != "function" => wrong("type", "`function`"),
        _ if !function["name"].as_str().is_some_and(is_name) => wrong("function.name", NAME),
        (_, schema, _) if !schema.is_null() && !schema.is_object() => {
            wrong("function.parameters", "a JSON Schema object")
        }
        (.., strict) if !strict.is_null() && !strict.is_boolean() => {
            wrong("function.strict", "true or false")
        }
        _ => Ok(field.value),
    }
}

/// A tool whose fields stand beside its name. `schema` is what its parameters are called.
pub(crate) fn flat(name: String, fields: &mut Fields, schema: &'static str) -> Result<Value, Error> {
    let mut function = json!({"name": name});
    fields
        .get("description", Field::string)?
        .into_iter()
        .for_each(|text| function["description"] = text.into());
    fields.get(schema, Field::map)?.into_iter().for_each(|schema| function["parameters"] = schema.into());
    if fields.flag("strict")? {
        function["strict"] = true.into();
    }
    Ok(json!({"type": "function", "function": function}))
}

const NAME: &str = "1 to 128 letters, digits, and the marks _ - . : /";

/// It is written into the prompt, where it must be no mark of the model's.
fn is_name(name: &str) -> bool {
    (1..=128).contains(&name.chars().count())
        && name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
}

pub(crate) fn name(fields: &mut Fields) -> Result<String, Error> {
    let field = fields.require("name")?;
    if field.value.as_str().is_some_and(is_name) { field.string() } else { Err(field.wrong(NAME)) }
}

/// OpenAI's `tool_choice`, of chat or of Responses. A list of allowed tools takes the others out of `tools`.
pub(crate) fn choice(field: Field, tools: &mut Vec<Value>) -> Result<ToolChoice, Error> {
    let named = |choice: &Value| {
        let name =
            ["function", "custom"].into_iter().find_map(|kind| choice.get(kind)).unwrap_or(choice)["name"]
                .as_str()?;
        Some(choice["namespace"].as_str().map_or(name.into(), |space| qualified(space, name)))
    };
    let choice = &field.value;
    let allowed = field.value.get("allowed_tools").unwrap_or(&field.value);
    let mode = match allowed["tools"].as_array() {
        Some(listed) if choice["type"] == "allowed_tools" => {
            let names = HashSet::<_>::from_iter(listed.iter().filter_map(named));
            tools.retain(|tool| named(tool).is_some_and(|name| names.contains(&name)));
            allowed["mode"].as_str().or(Some("auto"))
        }
        _ => choice.as_str(),
    };
    match (mode, named(choice)) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        // TGI's spelling.
        (Some(name), _) if tools.iter().any(|tool| tool["function"]["name"] == name) => {
            Ok(ToolChoice::Named(name.into()))
        }
        (None, Some(name)) => Ok(ToolChoice::Named(name)),
        _ => Err(field.wrong("`none`, `auto`, `required`, or an object that names a function")),
    }
}

/// The name under which the model sees a tool of a namespace.
pub(crate) fn qualified(namespace: &str, name: &str) -> String {
    format!("{}__{name}", namespace.trim_end_matches('_'))
}

/// What the tools and the choice among them must agree on.
pub(crate) fn check(chat: &Conversation) -> Result<(), Error> {
    let mut names = HashSet::new();
    let mut all = chat.tools.iter().filter_map(|tool| tool["function"]["name"].as_str());
    if chat.may_call()
        && let Some(name) = all.find(|name| !names.insert(*name))
    {
        return Err(Error::invalid("tools", format!("has the name `{name}` twice")));
    }
    check_count(&chat.tools)?;
    match &chat.tool_choice {
        _ if chat.must_call() && chat.tools.is_empty() => {
            Err(Error::invalid("tool_choice", "must be `none` or `auto` without `tools`"))
        }
        ToolChoice::Named(name) if !names.contains(&**name) => {
            Err(Error::invalid("tool_choice", format!("names `{name:.200}`, which is not among the `tools`")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn check_count(tools: &[Value]) -> Result<(), Error> {
    if tools.len() > MAX_TOOLS {
        return Err(Error::invalid("tools", format!("must come to at most {MAX_TOOLS} functions")));
    }
    Ok(())
}
