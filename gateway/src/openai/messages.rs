//! The `messages` of a chat request.

use roundhouse_api::{Error, Image, Message, Role, ToolCall};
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
        let said = [
            fields.get("content", |field| content(field, None, unknown))?,
            fields.get("refusal", Field::string)?,
        ];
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
        let images = (role == Role::User).then_some(&mut message.images);
        message.content = content(fields.require("content")?, images, unknown)?;
    }
    if role == Role::Tool {
        message.tool_call_id = fields.get("tool_call_id", Field::string)?;
    }
    fields.finish(unknown);
    Ok(message)
}

enum Part {
    Text(String),
    Image(Image),
}

/// Parts of text are joined by line breaks. `images` is `None` for a role that can have none.
fn content(
    field: Field,
    images: Option<&mut Vec<Image>>,
    unknown: &mut Vec<Unknown>,
) -> Result<String, Error> {
    let parts = match field.value {
        Value::String(text) => return Ok(text),
        Value::Array(_) => field.list(0..=MAX_PARTS, |field| part(field, images.is_some(), unknown))?,
        _ => return Err(field.wrong("a string, or a list of text parts")),
    };
    let (mut text, mut found, mut after_text) = (String::new(), Vec::new(), false);
    for part in parts {
        let follows_text = std::mem::replace(&mut after_text, matches!(part, Part::Text(_)));
        match part {
            Part::Text(more) => text.extend([if follows_text { "\n" } else { "" }, &more]),
            Part::Image(image) => found.push(Image { at: text.len(), ..image }),
        }
    }
    images.into_iter().for_each(|images| images.append(&mut found));
    Ok(text)
}

fn part(field: Field, takes_images: bool, unknown: &mut Vec<Unknown>) -> Result<Part, Error> {
    let mut fields = field.object()?;
    let kind = fields.require("type")?;
    let part = match kind.value.as_str() {
        Some("image_url") if takes_images => Part::Image(image(fields.require("image_url")?, unknown)?),
        Some("image_url") => {
            return Err(Error::unsupported(&kind.path, "only a user's message can have images"));
        }
        Some(medium @ ("input_audio" | "file")) => {
            return Err(Error::unsupported(
                &kind.path,
                format!("only `text` and `image_url` are taken, not `{medium}`"),
            ));
        }
        _ => Part::Text(fields.require(kind.one_of(&[("text", "text"), ("refusal", "refusal")])?)?.string()?),
    };
    fields.take("prompt_cache_breakpoint");
    fields.finish(unknown);
    Ok(part)
}

/// An engine would fetch any other URL, from inside the operator's network.
fn image(field: Field, unknown: &mut Vec<Unknown>) -> Result<Image, Error> {
    let mut fields = field.object()?;
    let url = fields.require("url")?;
    let (path, url) = (url.path.clone(), url.string()?);
    if !url
        .split_once(',')
        .is_some_and(|(kind, _)| kind.starts_with("data:image/") && kind.ends_with(";base64"))
    {
        return Err(Error::unsupported(&path, "an image must be a `data:image/...;base64,` URL"));
    }
    let details = ["auto", "low", "high", "original"].map(|detail| (detail, detail));
    let detail = fields.get("detail", |field| field.one_of(&details))?;
    fields.finish(unknown);
    Ok(Image { at: 0, url, detail })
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
