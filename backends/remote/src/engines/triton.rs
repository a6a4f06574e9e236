//! Triton Inference Server with its vLLM backend, through `generate_stream`: text in and out.

use roundhouse_api::{
    Alternative, Capabilities, Counts, EngineDefaults, Error, Generation, Level, Output, Scores, Token,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::openai::{self, ENGINE};
use crate::dialect::body::add;
use crate::dialect::client::{Client, parse};
use crate::dialect::grammar;
use crate::dialect::probe::ModelCard;
use crate::dialect::refusal::{bad_backend, unexpected};
use crate::dialect::stream::{Chunk, StreamState, finish_reason};
use crate::dialect::with_model;
use crate::dialect::{Dialect, Fingerprint, RouteSpec};

const TEXT: RouteSpec = RouteSpec {
    level: Level::Text,
    path: "/v2/models/{model}/generate_stream",
    fields: &["prompt=text_input logprobs=return_logprobs"],
    nest: "sampling_parameters",
    nested: "max_tokens temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty seed \
        min_tokens stop stop_token_ids top_logprobs=logprobs adapter=lora_name skip_special_tokens",
    limits: &[("stop", 4.0)],
    ids: false,
    grammar: grammar::triton,
    finish: |_, body| {
        body["sampling_parameters"] = body["sampling_parameters"].to_string().into();
        for input in [
            "stream",
            "exclude_input_in_output",
            "return_finish_reason",
            "return_num_input_tokens",
            "return_num_output_tokens",
        ] {
            add(body, json!({input: true}));
        }
    },
    read,
    ..openai::TEXT
};

pub(super) const TRITON: Dialect = Dialect {
    name: "triton",
    title: "Triton",
    fingerprint: Fingerprint { path: "/v2", pointer: "/name", expected: Some("triton") },
    routes: &[TEXT],
    health: None,
    list: |client| Box::pin(list(client)),
    one_model: false,
    describe: |client, capabilities| Box::pin(describe(client, capabilities)),
    busy_is_503: true,
    reports_every_id: false,
    grammar_advice: Some(
        "with a `reasoning_parser` in model.json, vLLM waits for the end of a thought before it applies one",
    ),
    embedder: None,
    engine_defaults: |_, _, _| Box::pin(async { EngineDefaults::default() }),
    ..ENGINE
};

async fn list(client: &Client) -> Result<Vec<ModelCard>, Error> {
    let index = client.post("/v2/repository/index", &json!({"ready": true})).await?;
    let card = |model: &Value| ModelCard {
        name: model["name"].as_str().unwrap_or_default().into(),
        ..ModelCard::default()
    };
    let mut cards = Vec::from_iter(index.as_array().ok_or_else(unexpected)?.iter().map(card));
    // Each version of a model has an entry.
    cards.dedup();
    Ok(cards)
}

async fn describe(client: &Client, capabilities: &mut Capabilities) -> Result<(), Error> {
    let config = client.get(&with_model("/v2/models/{model}/config", &capabilities.model)).await?;
    let mut inputs = config["input"].as_array().into_iter().flatten();
    if inputs.any(|input| input["name"] == "return_finish_reason") {
        return Ok(());
    }
    Err(bad_backend(
        "this Triton model is not on the vLLM backend; use Triton's OpenAI frontend, with the `openai` driver",
    ))
}

#[derive(Deserialize)]
struct Event {
    text_output: String,
    finish_reason: Option<String>,
    num_input_tokens: Option<usize>,
    num_output_tokens: usize,
    /// JSON again: for each token, an object from ids to scores, the chosen one first.
    logprobs: Option<String>,
}

fn read(event: &[u8], job: &Generation, state: &mut StreamState) -> Result<Chunk, Error> {
    let event: Event = parse(event)?;
    let scored: Option<Vec<Map<String, Value>>> =
        parse(event.logprobs.as_deref().unwrap_or("null").as_bytes())?;
    let scored =
        scored.into_iter().flatten().map(scored_token).collect::<Option<Vec<_>>>().ok_or_else(unexpected)?;
    // A token is counted with its text. If the engine fails before that, another has to generate it again.
    let finish = finish_reason(event.finish_reason.as_deref())?;
    state.tokens = state.tokens.saturating_add(event.num_output_tokens);
    let is_due = !event.text_output.is_empty() || finish.is_some() || Some(state.tokens) > job.max_tokens;
    let outputs = if is_due {
        tokens(&event.text_output, std::mem::take(&mut state.tokens), scored)
    } else {
        Vec::from_iter((event.num_output_tokens > 0).then_some(Output::Progress))
    };
    Ok(Chunk {
        outputs,
        counts: Counts { prompt: event.num_input_tokens, ..Counts::default() },
        finish,
        ..Chunk::default()
    })
}

/// The text and the scores of one token.
fn scored_token(scores: Map<String, Value>) -> Option<(String, Scores)> {
    let text_of = |score: &Value| score["decoded_token"].as_str().unwrap_or_default().to_owned();
    let text = text_of(scores.values().next()?);
    let alternative = |(id, score): (String, Value)| Alternative {
        id: id.parse().ok(),
        bytes: text_of(&score).into(),
        logprob: score["logprob"].as_f64().map_or(f32::NEG_INFINITY, |it| it as f32),
    };
    let mut top = Vec::from_iter(scores.into_iter().map(alternative));
    let logprob = top.first()?.logprob;
    top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
    Some((text, Scores { logprob, top }))
}

/// Shares out the text of `count` tokens among the last of them, which are `scored`. A token that has no text of its
/// own, being part of a character, is counted with the next.
fn tokens(mut text: &str, count: usize, scored: Vec<(String, Scores)>) -> Vec<Output> {
    let token = |count, text: &str, scores| {
        Output::Token(Token { count, id: None, bytes: Some(text.into()), scores })
    };
    if scored.is_empty() {
        return vec![token(count, text, None)];
    }
    let mut outputs = Vec::new();
    let mut uncounted = count.saturating_sub(scored.len());
    let mut scored = scored.into_iter().peekable();
    while let Some((own, scores)) = scored.next() {
        uncounted += 1;
        let end = match scored.peek() {
            None => text.len(),
            Some(_) if let Some(start) = start_of(&own, text) => start + own.len(),
            Some((next, _)) => start_of(next, text).unwrap_or(0),
        };
        if end > 0 || scored.peek().is_none() {
            outputs.push(token(std::mem::take(&mut uncounted), &text[..end], Some(scores)));
            text = &text[end..];
        }
    }
    outputs
}

/// Where a token stands at the start of `text`. A space, or a character that took several tokens, may come before it.
fn start_of(token: &str, text: &str) -> Option<usize> {
    let mut starts = text.char_indices().take(3).map(|(start, _)| start);
    starts.find(|start| !token.is_empty() && text[*start..].starts_with(token))
}
