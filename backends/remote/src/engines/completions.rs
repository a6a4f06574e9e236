//! The events of `/v1/completions`, with ids where an engine adds them.

use roundhouse_api::{Alternative, Error, Generation, Input, Level, Output, Scores, Token};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::chat::{Usage, trim_end};
use super::logprobs::Entry;
use crate::dialect::client::parse;
use crate::dialect::repeats::Varying;
use crate::dialect::stream::{Chunk, StreamState, finish_reason};

#[derive(Deserialize)]
struct Event {
    choices: Vec<Choice>,
    usage: Option<Usage>,
    nvext: Option<Nvext>,
}

#[derive(Default, Deserialize)]
struct Nvext {
    completion_token_ids: Option<Vec<u32>>,
}

#[derive(Default, Deserialize)]
struct Choice {
    text: Option<String>,
    token_ids: Option<Vec<u32>>,
    logprobs: Option<Columns>,
    finish_reason: Option<String>,
}

/// The logprobs of a completion, which this API gives as parallel lists.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Columns {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Option<Vec<Option<Top>>>,
}

/// The alternatives at one position, in either of the forms that engines use.
#[derive(Deserialize)]
#[serde(untagged)]
enum Top {
    Named(Map<String, Value>),
    List(Vec<Entry>),
}

impl Columns {
    fn rows(self, job: &Generation) -> Vec<(Vec<u8>, Scores)> {
        let alternative = |(name, logprob): (String, Option<f32>)| {
            let id = if job.input.level() == Level::Tokens { name.strip_prefix("token_id:") } else { None };
            Alternative {
                id: id.and_then(|id| id.parse().ok()),
                logprob: logprob.unwrap_or(f32::NEG_INFINITY),
                bytes: name.into(),
            }
        };
        let mut tops = self.top_logprobs.into_iter().flatten();
        let row = |(token, logprob): (String, Option<f32>)| {
            let pairs: Vec<_> = match tops.next().flatten() {
                Some(Top::Named(top)) => {
                    top.into_iter().map(|(name, it)| (name, it.as_f64().map(|it| it as f32))).collect()
                }
                Some(Top::List(top)) => top.into_iter().map(|entry| (entry.token, entry.logprob)).collect(),
                None => vec![],
            };
            // The chosen token is among them, however unlikely, and may be first.
            let mut top = Vec::from_iter(pairs.into_iter().map(alternative));
            top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
            (token.into(), Scores { logprob: logprob.unwrap_or(f32::NEG_INFINITY), top })
        };
        self.tokens.into_iter().zip(self.token_logprobs).map(row).collect()
    }
}

pub(super) fn read(event: &[u8], job: &Generation, state: &mut StreamState) -> Result<Chunk, Error> {
    let Event { choices, usage, nvext } = parse(event)?;
    let choice = choices.into_iter().next().unwrap_or_default();
    let mut chunk = Chunk {
        counts: usage.map(Usage::counts).unwrap_or_default(),
        finish: finish_reason(choice.finish_reason.as_deref())?,
        ..Chunk::default()
    };
    let mut scores = choice.logprobs.unwrap_or_default().rows(job);
    if let (Input::Tokens(prompt), true) = (&job.input, job.prompt_logprobs && state.events == 0) {
        chunk.prompt_scores =
            scores.drain(..prompt.len().min(scores.len())).skip(1).map(|row| row.1).collect();
    }
    let ids = choice.token_ids.or(nvext.unwrap_or_default().completion_token_ids);
    let mut text = choice.text.unwrap_or_default();
    match ids {
        Some(ids) if job.input.level() == Level::Tokens => {
            let mut scores = scores.into_iter().map(|row| row.1);
            chunk.outputs =
                ids.into_iter().map(|id| Output::Token(Token::of_id(id, scores.next()))).collect();
            chunk.varying = &[Varying::Spelling(r#""text":"#), Varying::Id(r#""token_ids":"#)];
        }
        // An engine too old to give ids still gives their text.
        _ => {
            chunk.varying = &[Varying::Text(r#""text":"#)];
            trim_end(&mut text, &mut scores, chunk.finish);
            if !text.is_empty() || !scores.is_empty() {
                chunk.outputs.push(Output::Text { text, scores });
            }
        }
    }
    Ok(chunk)
}
