//! OpenAI's Responses. Nothing is stored, so each request brings its whole conversation.

mod echo;
mod encode;
mod items;
mod tool_set;

use roundhouse_api::{Conversation, Error, Message, Request, Role, ToolChoice};
use serde_json::json;

use self::echo::Echo;
use self::encode::Writer;
use self::tool_set::ToolSet;
use super::decode_context::DecodeContext;
use super::fields::{Field, Fields};
use super::{Decoded, content, grammar, openai, tools};

const STATELESS: &str = "responses are not stored here; send the earlier turns in `input`";

pub(super) fn decode(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    ["previous_response_id", "conversation", "prompt"]
        .into_iter()
        .try_for_each(|name| fields.refuse(name, &[], STATELESS))?;
    fields.refuse(
        "background",
        &[json!(false)],
        "responses are not stored here, so none could be fetched later",
    )?;
    let mut echo = Echo::of(fields);

    let mut messages = Vec::from_iter(
        fields.get("instructions", Field::string)?.map(|text| Message::new(Role::System, text)),
    );
    let mut tool_set = ToolSet::default();
    fields.get("tools", |field| tool_set.read(field, None, context))?;
    messages.extend(items::input(fields.require("input")?, &mut tool_set, context)?);
    let mut tools = std::mem::take(&mut tool_set.tools);
    let chat = Conversation {
        messages,
        tool_choice: fields
            .get("tool_choice", |field| tools::choice(field, &mut tools))?
            .unwrap_or(ToolChoice::Auto),
        single_call: fields.get("parallel_tool_calls", Field::boolean)? == Some(false),
        template_variables: fields.get("chat_template_kwargs", Field::map)?.unwrap_or_default(),
        tools: tools.into(),
        ..Conversation::default()
    };
    tools::check(&chat)?;

    let mut request = Request {
        model: fields.text("model")?,
        end_user: fields.get("user", Field::string)?.or(fields.get("safety_identifier", Field::string)?),
        max_tokens: fields.count("max_output_tokens", 1)?,
        sampling: openai::sampling(fields)?,
        seed: fields.get("seed", openai::seed)?,
        stop: fields.get("stop", openai::stops)?.unwrap_or_default(),
        logprobs: logprobs(fields, context)?,
        ..Request::default()
    };
    if let Some(mut text) = fields.get("text", Field::object)? {
        request.format =
            text.get("format", |field| grammar::format(field, "text.format", context))?.flatten();
        context.rest_are_hints(text);
    }
    if let Some(mut reasoning) = fields.get("reasoning", Field::object)? {
        reasoning.get("effort", |field| context.hint_effort(field))?;
        context.rest_are_hints(reasoning);
    }
    // These cannot change a reply.
    fields.get("metadata", Field::map)?;
    fields.get("prompt_cache_key", Field::string)?;
    for name in [
        "client_metadata",
        "service_tier",
        "stream_options",
        "prompt_cache_retention",
        "prompt_cache_options",
    ] {
        fields.take(name);
    }
    fields
        .take("truncation")
        .filter(|field| field.value != "disabled")
        .into_iter()
        .for_each(|field| context.ignore(field.path));
    context.hints(fields, &["store", "max_tool_calls", "context_management"]);

    echo.sampling = request.sampling;
    let writer = Writer::new(echo, tool_set);
    Ok((
        content::chat_request(chat, request),
        if fields.flag("stream")? { writer.stream() } else { writer.whole() },
    ))
}

fn logprobs(fields: &mut Fields, context: &mut DecodeContext) -> Result<Option<u8>, Error> {
    let mut is_wanted = false;
    let include = |field: Field| {
        match field.value == "message.output_text.logprobs" {
            true => is_wanted = true,
            false => context.ignore(format!("include.{}", field.string()?)),
        }
        Ok(())
    };
    fields.get("include", |field| field.list(0..=64, include))?;
    let alternatives = fields.get("top_logprobs", |field| field.integer(0..=20))?.unwrap_or(0) as u8;
    Ok((is_wanted || alternatives > 0).then_some(alternatives))
}
