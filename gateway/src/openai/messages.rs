//! The `messages` of a chat request.

use roundhouse_api::{Error, Message, Role, ToolCall};
use serde_json::Value;

use super::fields::{Field, Unknown};

const MAX_MESSAGES: usize = 16_384;
const MAX_PARTS: usize = 4096;

const ROLES: [(&str, Role); 6] = [
    ("system", Role::System),
    ("developer", Role::Developer),
    ("user", Role::User),
    ("assistant", Role::Assistant),
    ("tool", Role::Tool),
    ("function", Role::Tool),
];

pub(super) fn messages(field: Field, unknown: &mut Vec<Unknown>) -> Result<Vec<Message>, Error> {
    field.list(1..=MAX_MESSAGES, |field| message(field, unknown))
}

fn message(field: Field, unknown: &mut Vec<Unknown>) -> Result<Message, Error> {
    let mut fields = field.object()?;
    let role = fields.require("role")?.one_of(&ROLES)?;
    let mut message = Message { role, name: fields.get("name", Field::string)?, ..Message::default() };
    if role == Role::Assistant {
        let said =
            [fields.get("content", |field| content(field, unknown))?, fields.get("refusal", Field::string)?];
        message.content =
            Vec::from_iter(said.into_iter().flatten().filter(|text| !text.is_empty())).join("\n");
        message.reasoning =
            fields.get("reasoning_content", Field::string)?.or(fields.get("reasoning", Field::string)?);
        let calls =
            fields.get("tool_calls", |field| field.list(0..=MAX_PARTS, |call| tool_call(call, unknown)))?;
        message.tool_calls = calls.unwrap_or_default();
        message
            .tool_calls
            .extend(fields.get("function_call", |field| function(String::new(), field, unknown))?);
        fields.refuse("audio", &[], "only text is taken")?;
        // Clients send a reply back as they got it.
        fields.take("annotations");
    } else {
        message.content = content(fields.require("content")?, unknown)?;
    }
    if role == Role::Tool {
        message.tool_call_id = fields.get("tool_call_id", Field::string)?;
    }
    fields.finish(unknown);
    Ok(message)
}

/// Parts are joined by line breaks.
fn content(field: Field, unknown: &mut Vec<Unknown>) -> Result<String, Error> {
    match field.value {
        Value::String(text) => Ok(text),
        Value::Array(_) => Ok(field.list(0..=MAX_PARTS, |field| part(field, unknown))?.join("\n")),
        _ => Err(field.wrong("a string, or a list of text parts")),
    }
}

fn part(field: Field, unknown: &mut Vec<Unknown>) -> Result<String, Error> {
    let mut fields = field.object()?;
    let kind = fields.require("type")?;
    if let Some(medium @ ("image_url" | "input_audio" | "file")) = kind.value.as_str() {
        return Err(Error::unsupported(&kind.path, format!("only `text` is taken, not `{medium}`")));
    }
    let text = fields.require(kind.one_of(&[("text", "text"), ("refusal", "refusal")])?)?.string()?;
    fields.take("prompt_cache_breakpoint");
    fields.finish(unknown);
    Ok(text)
}

fn tool_call(field: Field, unknown: &mut Vec<Unknown>) -> Result<ToolCall, Error> {
    let mut fields = field.object()?;
    fields.get("type", |kind| kind.one_of(&[("function", ())]))?;
    let id = fields.get("id", Field::string)?.unwrap_or_default();
    let call = function(id, fields.require("function")?, unknown)?;
    fields.finish(unknown);
    Ok(call)
}

fn function(id: String, field: Field, unknown: &mut Vec<Unknown>) -> Result<ToolCall, Error> {
    let mut fields = field.object()?;
    let name = fields.require("name")?.string()?;
    let arguments = fields.get("arguments", |field| {
        if field.value.is_object() { Ok(field.value.to_string()) } else { field.string() }
    })?;
    fields.finish(unknown);
    Ok(ToolCall { id, name, arguments: arguments.unwrap_or_default() })
}
