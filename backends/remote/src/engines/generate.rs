//! The events of SGLang's `/generate`, which LMDeploy's follow.

use roundhouse_api::{Alternative, Counts, Error, Generation, Output, Scores, Token};
use serde::Deserialize;
use serde_json::Value;

use crate::dialect::client::parse;
use crate::dialect::refusal::unexpected;
use crate::dialect::stream::{Chunk, StreamState, finish_reason};

#[derive(Deserialize)]
struct Event {
    output_ids: Option<Vec<u32>>,
    meta_info: Meta,
}

/// A score is a logprob, an id and perhaps more.
type Score = Vec<Value>;

#[derive(Deserialize)]
struct Meta {
    completion_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    finish_reason: Option<Value>,
    input_token_logprobs: Option<Vec<Score>>,
    input_top_logprobs: Option<Vec<Option<Vec<Score>>>>,
    output_token_logprobs: Option<Vec<Score>>,
    output_top_logprobs: Option<Vec<Option<Vec<Score>>>>,
}

pub(super) fn read(event: &[u8], _: &Generation, state: &mut StreamState) -> Result<Chunk, Error> {
    let Event { output_ids, meta_info: meta } = parse(event)?;
    let reason = meta.finish_reason.unwrap_or_default();
    if reason["type"] == "abort" {
        return Ok(Chunk { failure: Some(reason), ..Chunk::default() });
    }
    // Each list is the whole reply's, or only this event's. Either way it ends with what is new.
    let ids = output_ids.unwrap_or_default();
    let new = meta.completion_tokens.map_or(ids.len(), |total| total.saturating_sub(state.tokens));
    let ids = &ids[ids.len().checked_sub(new).ok_or_else(unexpected)?..];
    let mut scores = last(new, meta.output_token_logprobs, meta.output_top_logprobs).into_iter();
    state.tokens += new;
    let scored = match &meta.input_token_logprobs {
        Some(all) if state.events == 0 => all.len().saturating_sub(1),
        _ => 0,
    };
    Ok(Chunk {
        outputs: ids.iter().map(|id| Output::Token(Token::of_id(*id, scores.next()))).collect(),
        prompt_scores: last(scored, meta.input_token_logprobs, meta.input_top_logprobs),
        counts: Counts { cached: meta.cached_tokens, ..Counts::default() },
        finish: finish_reason(reason["type"].as_str())?,
        ..Chunk::default()
    })
}

/// The scores of the last `count` tokens.
fn last(count: usize, chosen: Option<Vec<Score>>, top: Option<Vec<Option<Vec<Score>>>>) -> Vec<Scores> {
    let logprob =
        |score: &Score| score.first().and_then(Value::as_f64).map_or(f32::NEG_INFINITY, |it| it as f32);
    let alternative =
        |score: Score| Some(Alternative::of_id(u32::deserialize(score.get(1)?).ok()?, logprob(&score)));
    let mut top = top.into_iter().flatten().rev();
    let scores = chosen.into_iter().flatten().rev().take(count).map(|chosen| Scores {
        logprob: logprob(&chosen),
        top: top.next().flatten().into_iter().flatten().filter_map(alternative).collect(),
    });
    Vec::from_iter(scores).into_iter().rev().collect()
}
