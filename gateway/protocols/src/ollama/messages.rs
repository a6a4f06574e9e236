//! The `messages` of `/api/chat`.

use std::collections::VecDeque;

use roundhouse_api::{Error, Image, Message, Role, ToolCall};
use serde_json::Value;

use crate::content::{MAX_MESSAGES, MAX_PARTS};
use crate::decode_context::DecodeContext;
use crate::fields::{Field, Fields};

const ROLES: [(&str, Role); 4] =
    [("system", Role::System), ("user", Role::User), ("assistant", Role::Assistant), ("tool", Role::Tool)];
/// How each kind of file begins, in base64.
const IMAGES: [(&str, &str); 4] = [("iVBORw", "png"), ("/9j/", "jpeg"), ("UklGR", "webp"), ("R0lGOD", "gif")];

pub(super) fn messages(field: Field, context: &mut DecodeContext) -> Result<Vec<Message>, Error> {
    let mut messages = field.list(0..=MAX_MESSAGES, |field| message(field, context))?;
    // Here calls need no ids, and results follow in their order. Templates and other engines need ids.
    let mut unanswered = VecDeque::new();
    for (turn, message) in messages.iter_mut().enumerate() {
        for (place, call) in message.tool_calls.iter_mut().enumerate().filter(|(_, call)| call.id.is_empty())
        {
            call.id = format!("call_{turn}_{place}");
        }
        match message.role {
            Role::Tool => message.tool_call_id = message.tool_call_id.take().or(unanswered.pop_front()),
            _ => unanswered = message.tool_calls.iter().map(|call| call.id.clone()).collect(),
        }
    }
    Ok(messages)
}

fn message(field: Field, context: &mut DecodeContext) -> Result<Message, Error> {
    let mut fields = field.object()?;
    let mut role = fields.require("role")?;
    role.value = role.value.as_str().map(str::to_lowercase).into();
    let message = Message {
        role: role.one_of(&ROLES)?,
        content: fields.text("content")?,
        images: images(&mut fields)?,
        name: fields.get("tool_name", Field::string)?,
        reasoning: fields.get("thinking", Field::string)?,
        tool_calls: fields.get("tool_calls", |field| field.list(0..=MAX_PARTS, call))?.unwrap_or_default(),
        tool_call_id: fields.get("tool_call_id", Field::string)?,
    };
    fields.finish(&mut context.unknown);
    Ok(message)
}

fn call(field: Field) -> Result<ToolCall, Error> {
    let mut fields = field.object()?;
    let mut function = fields.require("function")?.object()?;
    let arguments = Value::Object(function.get("arguments", Field::map)?.unwrap_or_default()).to_string();
    Ok(ToolCall {
        id: fields.text("id")?,
        name: function.require("name")?.string()?,
        arguments,
        signature: None,
    })
}

pub(super) fn images(fields: &mut Fields) -> Result<Vec<Image>, Error> {
    let image = |field: Field| {
        let data = field.value.as_str().unwrap_or_default();
        let kind = IMAGES.into_iter().find(|(start, _)| data.starts_with(start));
        let (_, kind) = kind.ok_or_else(|| field.wrong("a PNG, JPEG, WebP or GIF file, in base64"))?;
        Ok(Image { at: 0, url: format!("data:image/{kind};base64,{data}"), detail: None })
    };
    Ok(fields.get("images", |field| field.list(0..=MAX_PARTS, image))?.unwrap_or_default())
}
