//! OpenAI's two generation requests, into one [`Request`].

use roundhouse_api::{Conversation, Error, ErrorKind, Prompt, Request, SamplingOverrides};
use serde_json::{Value, json};

use super::Api;
use super::fields::{Field, Fields, Unknown};
use super::messages::messages;

const MAX_N: i64 = 128;
/// Prompts times `n`.
const MAX_CHOICES: usize = 512;
/// In one body; most of them may be the ids of a prompt.
const MAX_VALUES: usize = 2_000_000;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_IDS: usize = 1024;
const MAX_BIASES: usize = 16_384;
const MAX_ALTERNATIVES: i64 = 20;
const MAX_TOOLS: usize = 512;

const NO_TOOL_CALLS: &str = "this version does not make tool calls";
const NO_GRAMMAR: &str = "this version does not constrain output";

pub(super) struct Decoded {
    pub(super) request: Request,
    pub(super) stream: bool,
    pub(super) include_usage: bool,
    pub(super) unknown: Vec<Unknown>,
}

pub(super) fn decode(api: Api, body: &[u8]) -> Result<Decoded, Error> {
    let malformed = |problem: String| Error::new(ErrorKind::Invalid, format!("the request's body {problem}"));
    if body.len() > MAX_VALUES && count_values(body) > MAX_VALUES {
        return Err(Error::new(
            ErrorKind::TooLarge,
            format!("the request's body has over {MAX_VALUES} JSON values"),
        ));
    }
    let json = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
    let Value::Object(map) = json.map_err(|error| malformed(format!("is not valid JSON: {error}")))? else {
        return Err(malformed("must be a JSON object".into()));
    };
    let (mut fields, mut unknown) = (Fields::root(map), Vec::new());
    let mut request = shared(&mut fields, api)?;
    match api {
        Api::Chat => chat(&mut fields, &mut request, &mut unknown)?,
        Api::Completions => completion(&mut fields, &mut request)?,
    }
    if let Some(most) = request.max_tokens.filter(|most| *most < request.min_tokens) {
        return Err(Error::invalid("min_tokens", format!("must be at most `max_tokens`, which is {most}")));
    }

    let (stream, mut include_usage) = (fields.flag("stream")?, false);
    if let Some(mut options) = fields.get("stream_options", Field::object)? {
        if !stream {
            return Err(Error::invalid("stream_options", "is allowed only when `stream` is true"));
        }
        include_usage = options.flag("include_usage")?;
        options.flag("include_obfuscation")?;
        options.finish(&mut unknown);
    }
    fields.finish(&mut unknown);
    Ok(Decoded { request, stream, include_usage, unknown })
}

/// Every value but the outermost follows a comma or an opening bracket.
fn count_values(json: &[u8]) -> usize {
    let (mut quoted, mut escaped) = (false, false);
    let opens_a_value = |byte: &&u8| {
        quoted ^= **byte == b'"' && !escaped;
        escaped = **byte == b'\\' && !escaped;
        !quoted && b",[{".contains(byte)
    };
    json.iter().filter(opens_a_value).count()
}

/// The fields that both APIs have.
fn shared(fields: &mut Fields, api: Api) -> Result<Request, Error> {
    let model = fields.get("model", Field::string)?.unwrap_or_default();
    let top_k = fields
        .get("top_k", |field| field.integer(-1..=i64::MAX))?
        .map(|k| k.clamp(0, u32::MAX.into()) as u32);
    let mut sampling = SamplingOverrides { top_k, ..SamplingOverrides::default() };
    for (name, value, range) in sampling.numbers() {
        *value = fields.get(name, |field| field.number(range))?;
    }
    let mut limit =
        |name| fields.get(name, |field| Ok(field.integer(i64::from(api == Api::Chat)..=i64::MAX)? as usize));
    let max_tokens = [limit("max_tokens")?, limit("max_completion_tokens")?].into_iter().flatten().min();

    let end_user = fields.get("user", Field::string)?.or(fields.get("safety_identifier", Field::string)?);

    // These cannot change a reply.
    for name in ["service_tier", "prompt_cache_key", "prompt_cache_retention"] {
        fields.get(name, Field::string)?;
    }
    for name in ["metadata", "prompt_cache_options", "prediction"] {
        fields.get(name, Field::map)?;
    }
    fields.flag("store")?;

    fields.refuse(
        "response_format",
        &[json!({"type": "text"})],
        &format!("{NO_GRAMMAR}; the only type is `text`"),
    )?;
    // Other servers' names for the same. Ignoring one would pass off free text as constrained.
    for name in [
        "structured_outputs",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
        "grammar",
        "json_schema",
    ] {
        fields.refuse(name, &[json!("")], NO_GRAMMAR)?;
    }

    Ok(Request {
        model,
        end_user,
        n: fields.get("n", |field| field.integer(1..=MAX_N))?.unwrap_or(1) as usize,
        max_tokens,
        min_tokens: fields.get("min_tokens", |field| field.integer(0..=i64::MAX))?.unwrap_or(0) as usize,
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

fn chat(fields: &mut Fields, request: &mut Request, unknown: &mut Vec<Unknown>) -> Result<(), Error> {
    let messages = messages(fields.require("messages")?, unknown)?;
    let alternatives = fields.get("top_logprobs", |field| field.integer(0..=MAX_ALTERNATIVES))?.unwrap_or(0);
    request.logprobs = fields.flag("logprobs")?.then_some(alternatives as u8);
    if alternatives > 0 && request.logprobs.is_none() {
        return Err(Error::invalid("top_logprobs", "is allowed only when `logprobs` is true"));
    }

    let tools = fields
        .get("tools", |field| field.list(0..=MAX_TOOLS, |tool| tool.map().map(Value::Object)))?
        .unwrap_or_default();
    match fields.take("tool_choice").map(|choice| choice.value) {
        Some(choice) if choice == "none" => {}
        _ if !tools.is_empty() => {
            return Err(Error::unsupported(
                "tools",
                format!("{NO_TOOL_CALLS}, so `tool_choice` must be `none`"),
            ));
        }
        Some(choice) if choice != "auto" => {
            return Err(Error::invalid("tool_choice", "must be `none` or `auto` without `tools`"));
        }
        _ => {}
    }
    fields.flag("parallel_tool_calls")?;
    fields.refuse("functions", &[json!([])], NO_TOOL_CALLS)?;
    fields.refuse("function_call", &[json!("none"), json!("auto")], NO_TOOL_CALLS)?;
    fields.refuse("modalities", &[json!(["text"]), json!([])], "the only one is `text`")?;
    fields.refuse("audio", &[], "replies are text")?;
    fields.refuse("verbosity", &[json!("medium")], "the only one is `medium`")?;
    fields.refuse("web_search_options", &[], "there is no web search")?;
    fields.refuse("moderation", &[], "there is no moderation")?;
    fields.refuse("echo", &[json!(false)], "only /v1/completions repeats its prompt")?;

    let efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max"].map(|effort| (effort, effort));
    request.prompts = vec![Prompt::Chat(Conversation {
        messages,
        tools,
        reasoning_effort: fields.get("reasoning_effort", |field| field.one_of(&efforts))?.map(str::to_owned),
        template_variables: fields.get("chat_template_kwargs", Field::map)?.unwrap_or_default(),
    })];
    Ok(())
}

fn completion(fields: &mut Fields, request: &mut Request) -> Result<(), Error> {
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
    fields.refuse("chat_template_kwargs", &[json!({})], "a plain prompt goes through no template")
}

fn prompt(field: Field) -> Result<Prompt, Error> {
    match field.value {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(_) => field.list(1..=MAX_VALUES, Field::token_id).map(Prompt::Tokens),
        _ => Err(field.wrong("a string, a list of token ids, or a list of either")),
    }
}

fn seed(field: Field) -> Result<u64, Error> {
    let (unsigned, wrong) = (field.value.as_u64(), field.wrong("a 64-bit integer"));
    unsigned.or_else(|| Some(field.integer(i64::MIN..=i64::MAX).ok()? as u64)).ok_or(wrong)
}

fn stops(field: Field) -> Result<Vec<String>, Error> {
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
