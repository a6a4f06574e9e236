//! OpenAI's two generation requests, into one [`Request`].

use roundhouse_api::{Conversation, Error, Prompt, PromptEnd, Request, SamplingOverrides, ToolChoice};
use serde_json::{Value, json};

use super::encode::{Api, ClientKind, Writer};
use super::messages::messages;
use crate::body::MAX_VALUES;
use crate::decode_context::{DecodeContext, ReasoningHint, effort};
use crate::fields::{Field, Fields};
use crate::{Decoded, content, grammar, tools};

const MAX_N: i64 = 128;
/// Prompts times `n`.
pub(crate) const MAX_CHOICES: usize = 512;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_IDS: usize = 1024;
const MAX_BIASES: usize = 16_384;
const MAX_ALTERNATIVES: i64 = 20;

pub(crate) fn chat(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let request = chat_request(fields, context)?;
    finish(Api::Chat, request, fields, context)
}

pub(crate) fn completion(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let mut request = shared(fields, context, Api::Completions)?;
    let prompts = fields.require("prompt")?;
    let many = prompts.value.as_array().and_then(|list| list.first()).is_some_and(|first| !first.is_number());
    request.prompts = if many { prompts.list(1..=MAX_CHOICES, prompt)? } else { vec![prompt(prompts)?] };
    if request.prompts.len() * request.n > MAX_CHOICES {
        return Err(Error::invalid(
            "n",
            format!("times the number of prompts must be at most {MAX_CHOICES}"),
        ));
    }
    request.max_tokens.get_or_insert(request.min_tokens.max(16));
    request.logprobs =
        fields.get("logprobs", |field| field.integer(0..=MAX_ALTERNATIVES))?.map(|count| count as u8);
    request.echo = fields.flag("echo")?;
    fields.refuse("best_of", &[json!(1), json!(request.n)], "it can only be 1, or equal to `n`")?;
    fields.refuse("suffix", &[json!("")], "text is only appended, not inserted")?;
    fields.refuse("chat_template_kwargs", &[json!({})], "a plain prompt goes through no template")?;
    finish(Api::Completions, request, fields, context)
}

fn finish(api: Api, request: Request, fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    if let Some(most) = request.max_tokens.filter(|most| *most < request.min_tokens) {
        return Err(Error::invalid("min_tokens", format!("must be at most `max_tokens`, which is {most}")));
    }
    let stream = fields.flag("stream")?;
    let mut include_usage = false;
    if let Some(mut options) = fields.get("stream_options", Field::object)? {
        if !stream {
            return Err(Error::invalid("stream_options", "is allowed only when `stream` is true"));
        }
        include_usage = options.flag("include_usage")?;
        options.flag("include_obfuscation")?;
        options.finish(&mut context.unknown);
    }
    let spells_all =
        ["repetition_penalty", "logit_bias", "top_logprobs", "tool_choice"].map(|name| fields.spells(name));
    let client = match &*request.model {
        "tgi" if spells_all == [true; 4] && !fields.spells("stream_options") => ClientKind::TextGeneration,
        "tgi" => ClientKind::OfTgi,
        _ => ClientKind::Other,
    };
    let writer = Writer { api, logprobs: request.logprobs.is_some(), client };
    Ok((request, if stream { writer.stream(include_usage) } else { writer.whole() }))
}

/// The sampling values, by their names here.
pub(crate) fn sampling(fields: &mut Fields) -> Result<SamplingOverrides, Error> {
    let top_k = fields
        .get("top_k", |field| field.integer(-1..=i64::MAX))?
        .map(|k| k.clamp(0, u32::MAX.into()) as u32);
    let mut sampling = SamplingOverrides { top_k, ..SamplingOverrides::default() };
    for (name, value, range) in sampling.numbers() {
        *value = fields.get(name, |field| field.number(range))?;
    }
    Ok(sampling)
}

/// The fields that both APIs have.
fn shared(fields: &mut Fields, context: &mut DecodeContext, api: Api) -> Result<Request, Error> {
    let model = fields.text("model")?;
    let sampling = sampling(fields)?;
    let least = (api == Api::Chat).into();
    let limits = [fields.count("max_tokens", least)?, fields.count("max_completion_tokens", least)?];
    let end_user = fields.get("user", Field::string)?.or(fields.get("safety_identifier", Field::string)?);

    // These cannot change a reply.
    for name in ["service_tier", "prompt_cache_key", "prompt_cache_retention"] {
        fields.get(name, Field::string)?;
    }
    for name in ["metadata", "prompt_cache_options", "prediction"] {
        fields.get(name, Field::map)?;
    }
    fields.flag("store")?;

    Ok(Request {
        model,
        end_user,
        format: grammar::requested(fields, context)?,
        n: fields.get("n", |field| field.integer(1..=MAX_N))?.unwrap_or(1) as usize,
        max_tokens: limits.into_iter().flatten().min(),
        min_tokens: fields.count("min_tokens", 0)?.unwrap_or(0),
        sampling,
        seed: fields.get("seed", seed)?,
        logit_bias: fields.get("logit_bias", logit_bias)?.unwrap_or_default(),
        stop: fields.get("stop", stops)?.unwrap_or_default(),
        stop_token_ids: fields
            .get("stop_token_ids", |field| field.list(0..=MAX_STOP_IDS, Field::token_id))?
            .unwrap_or_default(),
        ignore_eos: fields.flag("ignore_eos")?,
        ..Request::default()
    })
}

pub(crate) fn chat_request(fields: &mut Fields, context: &mut DecodeContext) -> Result<Request, Error> {
    let mut request = shared(fields, context, Api::Chat)?;
    let messages = messages(fields.require("messages")?, context)?;
    let alternatives = fields.get("top_logprobs", |field| field.integer(0..=MAX_ALTERNATIVES))?.unwrap_or(0);
    request.logprobs = fields.flag("logprobs")?.then_some(alternatives as u8);
    if alternatives > 0 && request.logprobs.is_none() {
        return Err(Error::invalid("top_logprobs", "is allowed only when `logprobs` is true"));
    }

    let choice = fields.take("tool_choice");
    // Tools that cannot be called are only shown, so they may be of any kind.
    let is_idle = choice.as_ref().is_some_and(|choice| choice.value == "none");
    let tool = |tool: Field| if is_idle { tool.map().map(Value::Object) } else { tools::nested(tool) };
    let mut tools = fields.get("tools", |field| field.list(0..=tools::MAX_TOOLS, tool))?.unwrap_or_default();
    let tool_choice = choice.map_or(Ok(ToolChoice::Auto), |choice| tools::choice(choice, &mut tools))?;
    fields.refuse("functions", &[json!([])], "send `tools`")?;
    fields.refuse("function_call", &[json!("none"), json!("auto")], "send `tool_choice`")?;
    fields.refuse("modalities", &[json!(["text"]), json!([])], "the only one is `text`")?;
    fields.refuse("audio", &[], "replies are text")?;
    fields.refuse("verbosity", &[json!("medium")], "the only one is `medium`")?;
    fields.refuse("web_search_options", &[], "there is no web search")?;
    fields.refuse("moderation", &[], "there is no moderation")?;
    fields.refuse("echo", &[json!(false)], "only /v1/completions repeats its prompt")?;

    let reasoning_effort = fields.get("reasoning_effort", effort)?;
    if let Some(effort) = reasoning_effort {
        context.hint_reasoning(Some("reasoning_effort".into()), ReasoningHint::Effort(effort));
    }
    let chat = Conversation {
        messages,
        tools: tools.into(),
        tool_choice,
        single_call: fields.get("parallel_tool_calls", Field::boolean)? == Some(false),
        prefill: String::new(),
        prompt_end: prompt_end(fields)?,
        reasoning_effort: reasoning_effort.map(str::to_owned),
        template_variables: fields.get("chat_template_kwargs", Field::map)?.unwrap_or_default(),
    };
    tools::check(&chat).map(|()| content::chat_request(chat, request))
}

fn prompt_end(fields: &mut Fields) -> Result<PromptEnd, Error> {
    match (fields.flag("continue_final_message")?, fields.get("add_generation_prompt", Field::boolean)?) {
        (true, Some(true)) => Err(Error::invalid(
            "continue_final_message",
            "cannot be true together with `add_generation_prompt`",
        )),
        (true, _) => Ok(PromptEnd::WithinLastMessage),
        (false, Some(false)) => Ok(PromptEnd::AfterLastMessage),
        (false, _) => Ok(PromptEnd::NewTurn),
    }
}

fn prompt(field: Field) -> Result<Prompt, Error> {
    match field.value {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(_) => field.token_ids(1..=MAX_VALUES).map(Prompt::Tokens),
        _ => Err(field.wrong("a string, a list of token ids, or a list of either")),
    }
}

pub(crate) fn seed(field: Field) -> Result<u64, Error> {
    let unsigned = field.value.as_u64();
    let wrong = field.wrong("a 64-bit integer");
    unsigned.or_else(|| Some(field.integer(i64::MIN..=i64::MAX).ok()? as u64)).ok_or(wrong)
}

pub(crate) fn stops(field: Field) -> Result<Vec<String>, Error> {
    let stop = |field: Field| match field.value.as_str() {
        Some(text) if (1..=MAX_STOP_BYTES).contains(&text.len()) => field.string(),
        _ => Err(field.wrong(format!("a string of 1 to {MAX_STOP_BYTES} bytes"))),
    };
    match field.value {
        Value::String(_) => Ok(vec![stop(field)?]),
        Value::Array(_) => field.list(0..=MAX_STOPS, stop),
        _ => Err(field.wrong(format!("a string, or a list of up to {MAX_STOPS} strings"))),
    }
}

fn logit_bias(field: Field) -> Result<Vec<(u32, f64)>, Error> {
    let bias = |(token, bias): (&String, &Value)| {
        Some((token.parse().ok()?, bias.as_f64().filter(|bias| bias.abs() <= 100.0)?))
    };
    let biases = field
        .value
        .as_object()
        .filter(|map| map.len() <= MAX_BIASES)
        .and_then(|map| map.iter().map(bias).collect());
    biases.ok_or_else(|| {
        field.wrong(format!("an object that maps up to {MAX_BIASES} token ids to numbers from -100 to 100"))
    })
}
