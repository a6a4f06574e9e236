//! The `system` and `messages` of a Messages request.

use roundhouse_api::{Error, Message, Role, ToolCall};
use serde_json::Value;

use crate::content::{self, MAX_MESSAGES, Part};
use crate::decode_context::DecodeContext;
use crate::fields::{Field, Fields};

/// Claude Code opens its system prompt with this line, and changes the line in every request.
const BILLING: &str = "x-anthropic-billing-header:";

pub(super) fn system(field: Field, context: &mut DecodeContext) -> Result<Option<Message>, Error> {
    let mut parts = content::parts(field, context, plain_block)?;
    if let Some(Part::Text(first)) = parts.first_mut()
        && first.starts_with(BILLING)
    {
        *first = first.split_once('\n').map_or("", |(_, rest)| rest).trim_start().to_owned();
    }
    parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
    Ok((!parts.is_empty()).then(|| content::message(Role::System, parts)))
}

pub(super) fn turns(field: Field, context: &mut DecodeContext) -> Result<Vec<Message>, Error> {
    let turns = field.list(1..=MAX_MESSAGES, |field| turn(field, context))?;
    Ok(turns.into_iter().flatten().collect())
}

/// Each result of a tool is a message of its own, before the rest.
fn turn(field: Field, context: &mut DecodeContext) -> Result<Vec<Message>, Error> {
    let mut fields = field.object()?;
    let role = fields.require("role")?.one_of(&[
        ("user", Role::User),
        ("assistant", Role::Assistant),
        ("system", Role::System),
    ])?;
    let mut results = Vec::new();
    let mut tool_calls = Vec::new();
    let mut reasoning = None::<String>;
    let parts = content::parts(fields.require("content")?, context, |kind, fields, context| {
        match (role, kind.value.as_str().unwrap_or_default()) {
            (Role::Assistant, "thinking") => {
                reasoning.get_or_insert_default().push_str(&fields.text("thinking")?);
                fields.take("signature");
            }
            (Role::Assistant, "tool_use") => {
                let id = fields.text("id")?;
                let name = fields.require("name")?.string()?;
                let arguments =
                    Value::Object(fields.get("input", Field::map)?.unwrap_or_default()).to_string();
                tool_calls.push(ToolCall { id, name, arguments, signature: None });
                fields.take("caller");
            }
            (Role::User, "tool_result") => results.push(result(fields, context)?),
            _ => return plain_block(kind, fields, context),
        }
        context.hints(fields, &["cache_control"]);
        Ok(None)
    })?;
    fields.finish(&mut context.unknown);
    if !parts.is_empty() || results.is_empty() {
        results.push(Message { tool_calls, reasoning, ..content::message(role, parts) });
    }
    Ok(results)
}

fn result(fields: &mut Fields, context: &mut DecodeContext) -> Result<Message, Error> {
    let mut parts =
        fields.get("content", |field| content::parts(field, context, plain_block))?.unwrap_or_default();
    // Templates have no other place for it.
    if fields.flag("is_error")? {
        parts.insert(0, Part::Text("Error:".into()));
    }
    Ok(Message {
        tool_call_id: Some(fields.require("tool_use_id")?.string()?),
        ..content::message(Role::Tool, parts)
    })
}

fn plain_block(kind: Field, fields: &mut Fields, context: &mut DecodeContext) -> Result<Option<Part>, Error> {
    context.hints(fields, &["cache_control", "citations"]);
    Ok(Some(match kind.value.as_str().unwrap_or_default() {
        "text" => Part::Text(fields.require("text")?.string()?),
        "tool_reference" => Part::Text(fields.require("tool_name")?.string()?),
        "image" => {
            let mut source = fields.require("source")?.object()?;
            let url = match source.require("type")?.one_of(&[("base64", true), ("url", false)])? {
                true => {
                    let media = source.require("media_type")?;
                    let path = media.path.clone();
                    let data = source.require("data")?.string()?;
                    Field { path, value: format!("data:{};base64,{data}", media.string()?).into() }
                }
                false => source.require("url")?,
            };
            Part::Image(content::image(url, context)?)
        }
        "document" => {
            let mut source = fields.require("source")?.object()?;
            let form = source.require("type")?;
            if form.value != "text" {
                return Err(Error::unsupported(&form.path, "a document must be plain text"));
            }
            let texts = [fields.text("title")?, fields.text("context")?, source.require("data")?.string()?];
            Part::Text(Vec::from_iter(texts.into_iter().filter(|text| !text.is_empty())).join("\n"))
        }
        // Only Anthropic can read it.
        "redacted_thinking" => {
            context.hints(fields, &["data"]);
            return Ok(None);
        }
        _ => {
            return Err(Error::unsupported(
                &kind.path,
                format!("a block of the type {:.60} is not taken here", kind.value.to_string()),
            ));
        }
    }))
}
