//! The `messages` of a chat request.

use roundhouse_api::{Error, Image, Message, Role, Signature, ToolCall};

use crate::content::{self, MAX_MESSAGES, MAX_PARTS, Part};
use crate::decode_context::DecodeContext;
use crate::fields::{Field, Fields, UnknownField};

const ROLES: [(&str, Role); 6] = [
    ("system", Role::System),
    ("developer", Role::Developer),
    ("user", Role::User),
    ("assistant", Role::Assistant),
    ("tool", Role::Tool),
    ("function", Role::Tool),
];

pub(super) fn messages(field: Field, context: &mut DecodeContext) -> Result<Vec<Message>, Error> {
    field.list(1..=MAX_MESSAGES, |field| message(field, context))
}

fn message(field: Field, context: &mut DecodeContext) -> Result<Message, Error> {
    let mut fields = field.object()?;
    let role = fields.require("role")?.one_of(&ROLES)?;
    let content =
        if role == Role::Assistant { fields.take("content") } else { Some(fields.require("content")?) };
    let parts = content.map(|field| {
        content::parts(field, context, |kind, fields, context| part(role, kind, fields, context))
    });
    let mut message = content::message(role, parts.transpose()?.unwrap_or_default());
    message.name = fields.get("name", Field::string)?;
    let unknown = &mut context.unknown;
    if role == Role::Assistant {
        let refusal = fields.text("refusal")?;
        if !message.content.is_empty() && !refusal.is_empty() {
            message.content.push('\n');
        }
        message.content += &refusal;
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
    } else if role == Role::Tool {
        message.tool_call_id = fields.get("tool_call_id", Field::string)?;
    }
    fields.finish(unknown);
    Ok(message)
}

fn part(
    role: Role,
    kind: Field,
    fields: &mut Fields,
    context: &mut DecodeContext,
) -> Result<Option<Part>, Error> {
    fields.take("prompt_cache_breakpoint");
    Ok(Some(match kind.value.as_str() {
        Some("image_url") if matches!(role, Role::User | Role::Tool) => {
            Part::Image(image(fields.require("image_url")?, context)?)
        }
        Some("image_url") => {
            return Err(Error::unsupported(&kind.path, "only a user's or a tool's message can have images"));
        }
        Some(medium @ ("input_audio" | "file")) => {
            return Err(Error::unsupported(
                &kind.path,
                format!("only `text` and `image_url` are taken, not `{medium}`"),
            ));
        }
        _ => Part::Text(fields.require(kind.one_of(&[("text", "text"), ("refusal", "refusal")])?)?.string()?),
    }))
}

fn image(field: Field, context: &mut DecodeContext) -> Result<Image, Error> {
    // Mistral's clients send the URL by itself.
    if field.value.is_string() {
        return content::image(field, context);
    }
    let mut fields = field.object()?;
    let detail = content::detail(&mut fields)?;
    let image = content::image(fields.require("url")?, context)?;
    fields.finish(&mut context.unknown);
    Ok(Image { detail, ..image })
}

fn tool_call(field: Field, unknown: &mut Vec<UnknownField>) -> Result<ToolCall, Error> {
    let mut fields = field.object()?;
    fields.get("type", |kind| kind.one_of(&[("function", ())]))?;
    let id = fields.text("id")?;
    // A stream's, which some clients keep.
    fields.take("index");
    let mut call = function(id, fields.require("function")?, unknown)?;
    if let Some(extra_content) = fields.get("extra_content", Field::map)? {
        call.signature =
            Some(Signature { extra_content: Some(extra_content.into()), ..Signature::default() }.into());
    }
    fields.finish(unknown);
    Ok(call)
}

fn function(id: String, field: Field, unknown: &mut Vec<UnknownField>) -> Result<ToolCall, Error> {
    let mut fields = field.object()?;
    let name = fields.require("name")?.string()?;
    let arguments = fields.get("arguments", |field| {
        if field.value.is_object() { Ok(field.value.to_string()) } else { field.string() }
    })?;
    fields.finish(unknown);
    Ok(ToolCall { id, name, arguments: arguments.unwrap_or_default(), signature: None })
}
