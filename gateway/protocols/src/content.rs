//! A message's text and images, which every API gives as a list of parts.

use roundhouse_api::{Conversation, Error, Image, Message, Prompt, Request, Role};
use serde_json::Value;

use crate::decode_context::DecodeContext;
use crate::fields::{Field, Fields};
use crate::json::without_lone_surrogates;
use crate::signature;

pub(crate) const MAX_MESSAGES: usize = 16_384;
pub(crate) const MAX_PARTS: usize = 4096;

/// One piece of a message's content.
pub(crate) enum Part {
    Text(String),
    Image(Image),
}

/// Reads a string, or each object of a list.
pub(crate) fn parts(
    field: Field,
    context: &mut DecodeContext,
    mut read: impl FnMut(Field, &mut Fields, &mut DecodeContext) -> Result<Option<Part>, Error>,
) -> Result<Vec<Part>, Error> {
    let part = |field: Field| {
        let mut fields = field.object()?;
        let part = read(fields.require("type")?, &mut fields, context)?;
        fields.finish(&mut context.unknown);
        Ok(part)
    };
    match field.value {
        Value::String(text) => Ok(vec![Part::Text(text)]),
        Value::Array(_) => Ok(field.list(0..=MAX_PARTS, part)?.into_iter().flatten().collect()),
        _ => Err(field.wrong("a string, or a list of text parts")),
    }
}

/// Parts of text are joined by line breaks.
pub(crate) fn message(role: Role, parts: Vec<Part>) -> Message {
    let mut message = Message::new(role, "");
    let mut after_text = false;
    for part in parts {
        let follows_text = std::mem::replace(&mut after_text, matches!(part, Part::Text(_)));
        match part {
            Part::Text(text) if message.content.is_empty() && !follows_text => message.content = text,
            Part::Text(text) => message.content.extend([if follows_text { "\n" } else { "" }, &text]),
            Part::Image(image) => message.images.push(Image { at: message.content.len(), ..image }),
        }
    }
    message
}

/// Engines take images only from the user, so those of tools' results follow the results, as the user's.
fn hand_over_images(messages: Vec<Message>) -> Vec<Message> {
    let mut handed = Vec::new();
    let mut images = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.role != Role::User {
            images.extend(message.images.drain(..).map(|image| Image { at: 0, ..image }));
        }
        handed.push(message);
        if !images.is_empty() && messages.peek().is_none_or(|next| next.role != Role::Tool) {
            handed.push(Message { images: std::mem::take(&mut images), ..Message::default() });
        }
    }
    handed
}

/// An engine fetches any other URL than a `data:` one, from inside the operator's network.
pub(crate) fn image(url: Field, context: &DecodeContext) -> Result<Image, Error> {
    let path = url.path.clone();
    let url = url.string()?;
    let hosts = &context.settings.image_hosts;
    let is_data = url
        .split_once(',')
        .is_some_and(|(kind, _)| kind.starts_with("data:image/") && kind.ends_with(";base64"));
    if is_data || hosts.iter().any(|host| host.serves(&url)) {
        return Ok(Image { at: 0, url, detail: None });
    }
    Err(Error::unsupported(
        &path,
        "an image must be a `data:image/...;base64,` URL, or come from one of the operator's `image_hosts`",
    ))
}

pub(crate) fn detail(fields: &mut Fields) -> Result<Option<&'static str>, Error> {
    fields.get("detail", |field| {
        field.one_of(&["auto", "low", "high", "original"].map(|detail| (detail, detail)))
    })
}

/// Makes a request of a conversation, in the form that templates and engines take.
pub(crate) fn chat_request(mut chat: Conversation, request: Request) -> Request {
    chat.messages = hand_over_images(chat.messages);
    for message in &mut chat.messages {
        signature::restore(message);
        for call in &mut message.tool_calls {
            call.arguments = without_lone_surrogates(std::mem::take(&mut call.arguments));
        }
    }
    Request { prompts: vec![Prompt::Chat(chat)], n: request.n.max(1), ..request }
}
