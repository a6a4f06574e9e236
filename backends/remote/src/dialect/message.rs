//! Writes a message as OpenAI's API has it, with those of its optional fields that the engine takes.

use roundhouse_api::{Message, Role, ToolCall};
use serde_json::{Value, json};

use crate::dialect::FieldNames;

pub(crate) fn openai(message: &Message, names: &FieldNames) -> Value {
    let role = if message.role == Role::Developer { Role::System } else { message.role };
    let mut value = json!({"role": role, "content": content(message)});
    if let Some(id) = &message.tool_call_id {
        value["tool_call_id"] = id.as_str().into();
    }
    if !message.tool_calls.is_empty() {
        value["tool_calls"] = message.tool_calls.iter().map(|call| tool_call(call, names)).collect();
    }
    let signatures = message.tool_calls.iter().filter_map(|call| call.signature.as_ref());
    let details = Vec::from_iter(signatures.flat_map(|signature| &signature.reasoning_details));
    set(&mut value, names, "name", json!(message.name));
    set(&mut value, names, "reasoning_content", json!(message.reasoning));
    if !details.is_empty() {
        set(&mut value, names, "reasoning_details", json!(details));
    }
    value
}

/// Sets an optional field, under the engine's name for it, if the engine has one.
pub(crate) fn set(object: &mut Value, names: &FieldNames, name: &str, value: Value) {
    if let Some((theirs, _)) = names.get(name)
        && !value.is_null()
    {
        object[theirs] = value;
    }
}

fn content(message: &Message) -> Value {
    if message.images.is_empty() {
        return message.content.as_str().into();
    }
    let text = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
    let mut parts = Vec::new();
    let mut from = 0;
    for image in &message.images {
        let mut part = json!({"type": "image_url", "image_url": {"url": image.url}});
        if let Some(detail) = image.detail {
            part["image_url"]["detail"] = detail.into();
        }
        parts.extend(text(&message.content[from..image.at]).into_iter().chain([part]));
        from = image.at;
    }
    parts.into_iter().chain(text(&message.content[from..])).collect()
}

fn tool_call(call: &ToolCall, names: &FieldNames) -> Value {
    let mut value = json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
    if let Some(signature) = &call.signature {
        set(&mut value, names, "extra_content", json!(signature.extra_content));
    }
    value
}
