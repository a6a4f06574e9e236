//! Ollama's own routes.

mod encode;
mod messages;
mod models;

use roundhouse_api::{
    Constraint, Conversation, Error, Grammar, Message, Prompt, Request, RequestKind, Role, Sampling,
};
use serde_json::json;

use self::encode::Writer;
pub(super) use self::models::{running, show, tags, version};
use super::decode_context::{DecodeContext, ReasoningHint};
use super::fields::{Field, Fields};
use super::reply::Encoder;
use super::{Decoded, content, grammar, openai, tools, vectors};
use crate::response::Response;

pub(super) fn chat(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let request = shared(fields, context)?;
    let writer = Writer::new(true, fields)?;
    let mut messages =
        fields.get("messages", |field| messages::messages(field, context))?.unwrap_or_default();
    let tools =
        fields.get("tools", |field| field.list(0..=tools::MAX_TOOLS, tools::nested))?.unwrap_or_default();
    if messages.is_empty() {
        return Ok((request, writer.loaded()));
    }
    let last = messages.pop_if(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    let prefill = last.map(|last| last.content).unwrap_or_default();
    let chat = Conversation { messages, tools: tools.into(), prefill, ..Conversation::default() };
    tools::check(&chat)?;
    Ok((content::chat_request(chat, request), writer.encoder()))
}

pub(super) fn generate(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let request = shared(fields, context)?;
    let writer = Writer::new(false, fields)?;
    fields.refuse("suffix", &[json!("")], "text is only appended, not inserted")?;
    fields.refuse(
        "template",
        &[json!("")],
        "the model's own template is used; send a whole prompt with `raw`",
    )?;
    fields.refuse("context", &[json!([])], "send the earlier turns to /api/chat")?;
    let prompt = fields.text("prompt")?;
    let system = fields.text("system")?;
    let is_raw = fields.flag("raw")?;
    let images = messages::images(fields)?;
    if prompt.is_empty() && images.is_empty() {
        return Ok((request, writer.loaded()));
    } else if is_raw && !(system.is_empty() && images.is_empty()) {
        return Err(Error::invalid("raw", "cannot go with `system` or `images`"));
    } else if is_raw {
        return Ok((Request { prompts: vec![Prompt::Text(prompt)], ..request }, writer.encoder()));
    }
    let system = (!system.is_empty()).then(|| Message::new(Role::System, system));
    let messages =
        system.into_iter().chain([Message { images, ..Message::new(Role::User, prompt) }]).collect();
    Ok((
        content::chat_request(Conversation { messages, ..Conversation::default() }, request),
        writer.encoder(),
    ))
}

fn shared(fields: &mut Fields, context: &mut DecodeContext) -> Result<Request, Error> {
    let usual = Sampling { temperature: 0.8, top_k: 40, top_p: 0.9, ..Sampling::default() };
    let mut request = Request { model: fields.text("model")?, n: 1, usual, ..Request::default() };
    if let Some(mut options) = fields.get("options", Field::object)? {
        request.sampling = openai::sampling(&mut options)?;
        let penalty = options.get("repeat_penalty", |field| field.number(0.01..=100.0))?;
        request.sampling.repetition_penalty = penalty.or(request.sampling.repetition_penalty);
        request.typical_p =
            options.get("typical_p", |field| field.number(0.0..=1.0))?.filter(|share| *share < 1.0);
        let most = options.get("num_predict", |field| field.integer(i64::MIN..=i64::MAX))?;
        request.max_tokens = most.filter(|most| *most > 0).map(|most| most as usize);
        request.seed = options.get("seed", openai::seed)?.filter(|seed| *seed != u64::MAX);
        request.stop = options.get("stop", openai::stops)?.unwrap_or_default();
        context.rest_are_hints(options);
    }
    if let Some(format) = fields.take("format").filter(|format| format.value != "") {
        let grammar = if format.value == "json" { Grammar::Object } else { grammar::schema(format)? };
        request.format = Some(Constraint::new(grammar, "format"));
    }
    match fields.take("think") {
        Some(Field { value: serde_json::Value::Bool(thinks), path }) => {
            context.hint_reasoning(Some(path), ReasoningHint::Thinking(thinks))
        }
        effort => effort.into_iter().try_for_each(|effort| context.hint_effort(effort))?,
    }
    let alternatives = fields.get("top_logprobs", |field| field.integer(0..=20))?.unwrap_or(0) as u8;
    request.logprobs = fields.flag("logprobs")?.then_some(alternatives);
    // A prompt that is too long is refused, and never cut.
    context.hints(fields, &["truncate", "shift"]);
    Ok(request)
}

pub(super) fn embed(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let input = fields.take("input").filter(|input| input.value != "" && input.value != json!([]));
    let request = embedding(input, fields, context)?;
    let dimensions = fields.count("dimensions", 0)?.filter(|width| *width > 0);
    if request.prompts.is_empty() {
        return Ok((
            request,
            Encoder::Immediate(Box::new(|metadata| {
                Response::json(&json!({"model": metadata.model, "embeddings": []}))
            })),
        ));
    }
    let encoder = Encoder::whole(move |metadata, mut whole| {
        whole
            .vectors
            .iter_mut()
            .try_for_each(|vector| vectors::shorten(vector, dimensions.unwrap_or(vector.len())))?;
        Ok(Response::json(&encode::Embeddings::new(metadata, whole.vectors)))
    });
    Ok((request, encoder))
}

/// The older route, for one text.
pub(super) fn embeddings(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let prompt = Field { path: "prompt".into(), value: fields.require("prompt")?.string()?.into() };
    Ok((
        embedding(Some(prompt), fields, context)?,
        Encoder::json(|_, whole| json!({"embedding": whole.vectors.first()})),
    ))
}

fn embedding(
    input: Option<Field>,
    fields: &mut Fields,
    context: &mut DecodeContext,
) -> Result<Request, Error> {
    fields.take("keep_alive");
    fields.get("options", Field::object)?.into_iter().for_each(|options| context.rest_are_hints(options));
    Ok(Request {
        model: fields.text("model")?,
        kind: RequestKind::Embed,
        prompts: input.map(vectors::inputs).transpose()?.unwrap_or_default(),
        truncate: fields.get("truncate", Field::boolean)?.unwrap_or(true).then_some(usize::MAX),
        n: 1,
        ..Request::default()
    })
}
