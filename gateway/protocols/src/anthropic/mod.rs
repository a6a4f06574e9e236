//! Anthropic's Messages.

mod encode;
mod turns;

use roundhouse_api::{Conversation, Error, Request, Role, ToolChoice};
use serde_json::{Value, json};

use super::decode_context::{DecodeContext, ReasoningHint};
use super::fields::{Field, Fields};
use super::reply::Encoder;
use super::{Decoded, content, grammar, openai, tokens, tools};

pub(super) fn messages(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let max_tokens = fields.require("max_tokens")?.integer(1..=i64::MAX)? as usize;
    let request = Request { max_tokens: Some(max_tokens), ..request(fields, context)? };
    let stops = request.stop.clone();
    Ok((request, if fields.flag("stream")? { encode::stream(stops) } else { encode::whole(stops) }))
}

pub(super) fn count_tokens(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let encoder = Encoder::json(|_, whole| json!({"input_tokens": whole.tokenized.ids.len()}));
    Ok((tokens::counting(request(fields, context)?, false), encoder))
}

fn request(fields: &mut Fields, context: &mut DecodeContext) -> Result<Request, Error> {
    let mut messages = Vec::from_iter(fields.get("system", |field| turns::system(field, context))?.flatten());
    messages.extend(turns::turns(fields.require("messages")?, context)?);
    let last = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    let listed =
        fields.get("tools", |field| field.list(0..=tools::MAX_TOOLS, |field| tool(field, context)))?;
    let mut chat = Conversation {
        messages,
        prefill: last.map(|last| last.content).unwrap_or_default(),
        tools: listed.into_iter().flatten().flatten().collect(),
        ..Conversation::default()
    };
    if let Some(mut choice) = fields.get("tool_choice", Field::object)? {
        chat.tool_choice = match choice
            .require("type")?
            .one_of(&["auto", "any", "tool", "none"].map(|kind| (kind, kind)))?
        {
            "auto" => ToolChoice::Auto,
            "any" => ToolChoice::Required,
            "tool" => ToolChoice::Named(choice.require("name")?.string()?),
            _ => ToolChoice::None,
        };
        chat.single_call = choice.flag("disable_parallel_tool_use")?;
        choice.finish(&mut context.unknown);
    }
    tools::check(&chat)?;

    match fields.get("thinking", Field::object)? {
        Some(mut thinking) => {
            let thinks = thinking.require("type")?.string()? != "disabled";
            context.hint_reasoning(Some("thinking".into()), ReasoningHint::Thinking(thinks));
            context.rest_are_hints(thinking);
        }
        None => context.hint_reasoning(None, ReasoningHint::Thinking(false)),
    }
    let mut format =
        fields.get("output_format", |field| grammar::format(field, "output_format", context))?.flatten();
    if let Some(mut config) = fields.get("output_config", Field::object)? {
        format = config
            .get("format", |field| grammar::format(field, "output_config.format", context))?
            .flatten()
            .or(format);
        config.get("effort", |field| context.hint_effort(field))?;
        context.rest_are_hints(config);
    }
    fields.get("service_tier", Field::string)?;
    context.hints(
        fields,
        &["cache_control", "context_management", "container", "mcp_servers", "inference_geo", "speed"],
    );
    let metadata = fields.get("metadata", Field::map)?.unwrap_or_default();
    let request = Request {
        model: fields.text("model")?,
        end_user: metadata.get("user_id").and_then(Value::as_str).map(str::to_owned),
        sampling: openai::sampling(fields)?,
        stop: fields.get("stop_sequences", openai::stops)?.unwrap_or_default(),
        exact_stops: true,
        format,
        ..Request::default()
    };
    Ok(content::chat_request(chat, request))
}

/// `None` for one that only Anthropic can run or describe.
fn tool(field: Field, context: &mut DecodeContext) -> Result<Option<Value>, Error> {
    let path = field.path.clone();
    let mut fields = field.object()?;
    if let Some(kind) = fields.get("type", Field::string)?.filter(|kind| kind != "custom") {
        context.ignore(format!("{path}.{kind}"));
        return Ok(None);
    }
    let tool = tools::flat(tools::name(&mut fields)?, &mut fields, "input_schema")?;
    context
        .hints(&mut fields, &["cache_control", "defer_loading", "eager_input_streaming", "input_examples"]);
    fields.finish(&mut context.unknown);
    Ok(Some(tool))
}
