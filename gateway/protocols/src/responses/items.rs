//! The `input` of a Responses request.

use roundhouse_api::{Error, Image, Message, Role, ToolCall};
use serde_json::{Value, json};

use super::STATELESS;
use super::tool_set::ToolSet;
use crate::content::{self, MAX_MESSAGES, Part};
use crate::decode_context::DecodeContext;
use crate::fields::{Field, Fields};
use crate::tools::qualified;

const ROLES: [(&str, Role); 4] = [
    ("system", Role::System),
    ("developer", Role::Developer),
    ("user", Role::User),
    ("assistant", Role::Assistant),
];

pub(super) fn input(
    field: Field,
    tool_set: &mut ToolSet,
    context: &mut DecodeContext,
) -> Result<Vec<Message>, Error> {
    if let Value::String(text) = field.value {
        return Ok(vec![Message::new(Role::User, text)]);
    }
    let mut messages = Vec::<Message>::new();
    for item in field.list(1..=MAX_MESSAGES, |field| item(field, tool_set, context))?.into_iter().flatten() {
        // One turn of the assistant's is several items: its reasoning, its words and each call.
        match messages.last_mut().filter(|last| last.role == Role::Assistant && item.role == Role::Assistant)
        {
            Some(turn) => {
                turn.content.extend([
                    if turn.content.is_empty() || item.content.is_empty() { "" } else { "\n" },
                    &item.content,
                ]);
                item.reasoning.iter().for_each(|more| turn.reasoning.get_or_insert_default().push_str(more));
                turn.tool_calls.extend(item.tool_calls);
                turn.images.extend(item.images);
            }
            None => messages.push(item),
        }
    }
    if messages.is_empty() { Err(Error::invalid("input", "must have a message")) } else { Ok(messages) }
}

fn item(field: Field, tool_set: &mut ToolSet, context: &mut DecodeContext) -> Result<Option<Message>, Error> {
    let path = field.path.clone();
    let mut fields = field.object()?;
    let kind = fields
        .get("type", Field::string)?
        .unwrap_or(if fields.has("role") || !fields.has("id") { "message" } else { "item_reference" }.into());
    let assistant = Message::new(Role::Assistant, "");
    let message = match &*kind {
        "message" => content::message(
            fields.require("role")?.one_of(&ROLES)?,
            content::parts(fields.require("content")?, context, part)?,
        ),
        "reasoning" => {
            let mut text = |name| {
                Ok(content::message(
                    assistant.role,
                    fields.get(name, |field| content::parts(field, context, part))?.unwrap_or_default(),
                )
                .content)
            };
            let (whole, summary): (Result<_, Error>, Result<_, Error>) = (text("content"), text("summary"));
            context.hints(&mut fields, &["encrypted_content"]);
            Message { reasoning: [whole?, summary?].into_iter().find(|text| !text.is_empty()), ..assistant }
        }
        "function_call" | "custom_tool_call" => {
            let id = fields.require("call_id")?.string()?;
            let name = fields.require("name")?.string()?;
            let name = fields
                .get("namespace", Field::string)?
                .map_or(name.clone(), |namespace| qualified(&namespace, &name));
            let arguments = if kind == "function_call" {
                fields.text("arguments")?
            } else {
                json!({"input": fields.text("input")?}).to_string()
            };
            Message { tool_calls: vec![ToolCall { id, name, arguments, signature: None }], ..assistant }
        }
        "function_call_output" | "custom_tool_call_output" => Message {
            tool_call_id: Some(fields.require("call_id")?.string()?),
            name: fields.get("name", Field::string)?,
            ..content::message(Role::Tool, content::parts(fields.require("output")?, context, part)?)
        },
        "additional_tools" | "tool_search_output" => {
            tool_set.add(fields.require("tools")?, context)?;
            for name in ["id", "status", "role", "call_id", "execution"] {
                fields.take(name);
            }
            fields.finish(&mut context.unknown);
            return Ok(None);
        }
        "item_reference" | "compaction" => return Err(Error::unsupported(&path, STATELESS)),
        _ if fields.has("role") => {
            return Err(Error::invalid(&format!("{path}.type"), "must be `message`, since it has a `role`"));
        }
        // The trace of a tool that only OpenAI runs.
        hosted => {
            context.ignore(format!("{path}.{hosted}"));
            return Ok(None);
        }
    };
    // Clients send items back as they got them.
    ["id", "status", "phase"].into_iter().for_each(|name| drop(fields.take(name)));
    fields.finish(&mut context.unknown);
    Ok(Some(message))
}

fn part(kind: Field, fields: &mut Fields, context: &mut DecodeContext) -> Result<Option<Part>, Error> {
    ["annotations", "logprobs", "parsed"].into_iter().for_each(|name| drop(fields.take(name)));
    Ok(Some(match kind.value.as_str().unwrap_or_default() {
        "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text" => {
            Part::Text(fields.require("text")?.string()?)
        }
        "refusal" => Part::Text(fields.require("refusal")?.string()?),
        "input_image" => {
            fields.refuse("file_id", &[], "files are not stored here; send `image_url`")?;
            Part::Image(Image {
                detail: content::detail(fields)?,
                ..content::image(fields.require("image_url")?, context)?
            })
        }
        _ => return Err(Error::unsupported(&kind.path, "only text and images are taken")),
    }))
}
