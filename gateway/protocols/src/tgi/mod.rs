//! Text Generation Inference's own routes.

mod encode;

use roundhouse_api::{Error, Prompt, Request, Sampling, SamplingOverrides};
use serde_json::json;

use self::encode::Writer;
use super::decode_context::DecodeContext;
use super::fields::{Field, Fields};
use super::{Decoded, ProtocolSettings, grammar, openai};
use crate::response::Response;
use crate::{Catalog, resolve_model_name};

/// Which of its three shapes of reply a TGI route gives.
#[derive(Clone, Copy, PartialEq)]
enum ReplyShape {
    Object,
    Stream,
    /// A list of one reply, as Hugging Face's hosted API has it.
    List,
}

pub(super) fn generate(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    decode(fields, context, ReplyShape::Object, false)
}

pub(super) fn generate_stream(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    decode(fields, context, ReplyShape::Stream, false)
}

pub(super) fn root(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    let form = if fields.peek("stream").is_some_and(|stream| stream == true) {
        ReplyShape::Stream
    } else {
        ReplyShape::List
    };
    decode(fields, context, form, true)
}

/// SageMaker's one route.
pub(super) fn invocations(fields: &mut Fields, context: &mut DecodeContext) -> Decoded {
    match (fields.has("messages"), fields.has("prompt")) {
        (true, _) => openai::chat(fields, context),
        (_, true) => openai::completion(fields, context),
        _ => root(fields, context),
    }
}

fn decode(
    fields: &mut Fields,
    context: &mut DecodeContext,
    form: ReplyShape,
    repeats_prompt: bool,
) -> Decoded {
    let inputs = fields.require("inputs")?.string()?;
    if inputs.is_empty() {
        return Err(Error::invalid("inputs", "cannot be empty"));
    }
    fields.flag("stream")?;
    let absent = || Field { path: "parameters".into(), value: json!({"do_sample": true}) };
    let mut parameters = fields.take("parameters").unwrap_or_else(absent).object()?;
    let mut request = sampled(&mut parameters)?;
    let is_sampled = request.sampling.temperature != Some(0.0);

    let limits = context.settings.tgi;
    let mut at_most = |name, least: i64, most: usize| {
        parameters.get(name, |field| Ok(field.integer(least..=most as i64)? as usize))
    };
    let best_of = at_most("best_of", 1, limits.best_of)?.unwrap_or(1);
    let top = at_most("top_n_tokens", 0, limits.top_n_tokens)?.unwrap_or(0);
    request.stop = parameters.get("stop", openai::stops)?.unwrap_or_default();
    request.seed = parameters.get("seed", openai::seed)?;
    request.echo = parameters.flag("decoder_input_details")?;
    let too_many =
        format!("supports up to {} stop sequences. Given: {}", limits.stop_sequences, request.stop.len());
    for (is_wrong, name, problem) in [
        (request.stop.len() > limits.stop_sequences, "stop", &*too_many),
        (best_of > 1 && !is_sampled, "best_of", "above 1 needs sampling"),
        (best_of > 1 && request.seed.is_some(), "seed", "must not be set when `best_of` > 1"),
        (best_of > 1 && form == ReplyShape::Stream, "best_of", "!= 1 is not supported when streaming tokens"),
        (
            request.echo && form == ReplyShape::Stream,
            "decoder_input_details",
            "== true is not supported when streaming tokens",
        ),
    ] {
        if is_wrong {
            return Err(Error::invalid(name, problem));
        }
    }
    parameters.refuse("watermark", &[json!(false)], "no engine here makes one")?;

    let details = parameters.flag("details")? || request.echo;
    // TGI tells the seed that it drew. One that nobody sees would only keep a reply from being continued.
    if details && is_sampled && best_of == 1 {
        request.seed.get_or_insert_with(|| fastrand::u32(..).into());
    }
    let writer = Writer {
        is_list: form == ReplyShape::List,
        characters: inputs.chars().count(),
        prompt: if parameters.get("return_full_text", Field::boolean)?.unwrap_or(repeats_prompt) {
            inputs.clone()
        } else {
            String::new()
        },
        stops: request.stop.clone(),
        seed: if is_sampled { request.seed } else { None },
        has_prefill: request.echo,
        has_top: top > 0,
        details,
    };
    let request = Request {
        model: parameters
            .get("adapter_id", Field::string)?
            .or(fields.get("model", Field::string)?)
            .unwrap_or_default(),
        prompts: vec![Prompt::Text(inputs)],
        n: best_of,
        max_tokens: parameters.get("max_new_tokens", count)?,
        truncate: parameters.get("truncate", count)?,
        format: parameters.get("grammar", |field| grammar::format(field, "grammar", context))?.flatten(),
        logprobs: (details || best_of > 1 || form == ReplyShape::Stream).then_some(top as u8),
        exact_stops: true,
        token_events: true,
        ..request
    };
    parameters.finish(&mut context.unknown);
    Ok((request, if form == ReplyShape::Stream { writer.stream() } else { writer.whole() }))
}

/// Every value is given, since TGI's defaults hold here and not the model's.
fn sampled(parameters: &mut Fields) -> Result<Request, Error> {
    let temperature = parameters.get("temperature", |field| positive(field, 100.0))?;
    let repetition_penalty = parameters.get("repetition_penalty", |field| positive(field, 100.0))?;
    let top_p = parameters.get("top_p", fraction)?;
    let typical_p = parameters.get("typical_p", fraction)?;
    let top_k = parameters.get("top_k", count)?;
    let is_sampled = parameters.flag("do_sample")?
        || temperature.is_some_and(|it| it != 1.0)
        || top_p.or(typical_p).is_some()
        || top_k.is_some();
    let neutral = Sampling::default();
    let sampling = SamplingOverrides {
        temperature: Some(if is_sampled { temperature.unwrap_or(neutral.temperature) } else { 0.0 }),
        top_p: top_p.or(Some(neutral.top_p)),
        top_k: Some(top_k.map_or(neutral.top_k, |k| k.min(u32::MAX as usize) as u32)),
        min_p: Some(neutral.min_p),
        presence_penalty: Some(neutral.presence_penalty),
        frequency_penalty: parameters
            .get("frequency_penalty", |field| field.number(-2.0..=2.0))?
            .or(Some(neutral.frequency_penalty)),
        repetition_penalty: Some(
            repetition_penalty.map_or(neutral.repetition_penalty, |penalty| penalty.max(0.01)),
        ),
    };
    Ok(Request { sampling, typical_p, ..Request::default() })
}

fn positive(field: Field, most: f64) -> Result<f64, Error> {
    field
        .value
        .as_f64()
        .filter(|it| *it > 0.0 && *it <= most)
        .ok_or_else(|| field.wrong(format!("strictly positive, and at most {most}")))
}

fn fraction(field: Field) -> Result<f64, Error> {
    field.value.as_f64().filter(|it| *it > 0.0 && *it < 1.0).ok_or_else(|| field.wrong("> 0.0 and < 1.0"))
}

fn count(field: Field) -> Result<usize, Error> {
    let wrong = field.wrong("strictly positive, and whole");
    field.integer(1..=i64::MAX).map(|count| count as usize).or(Err(wrong))
}

/// A size that is not known is 0.
pub(super) fn info(catalog: &dyn Catalog, settings: &ProtocolSettings) -> Result<Response, Error> {
    let mut request = Request::default();
    resolve_model_name(catalog, &mut request)?;
    let model_info = catalog.authorize(&request.model)?.info();
    let limits = settings.tgi;
    let total = model_info.context.unwrap_or(0);
    Ok(Response::json(&json!({
        "model_id": request.model, "model_sha": null, "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": limits.max_concurrent_requests.map(usize::from).or(model_info.slots).unwrap_or(0),
        "max_best_of": limits.best_of, "max_stop_sequences": limits.stop_sequences,
        "max_input_tokens": model_info.max_prompt.unwrap_or(usize::MAX).min(total.saturating_sub(1)), "max_total_tokens": total,
        "validation_workers": std::thread::available_parallelism().map_or(1, usize::from),
        "max_client_batch_size": openai::MAX_CHOICES,
        "router": "roundhouse", "version": env!("CARGO_PKG_VERSION"), "sha": null, "docker_label": null,
    })))
}
