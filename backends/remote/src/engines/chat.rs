//! The events of `/v1/chat/completions`.

use roundhouse_api::{Alternative, Counts, Error, FinishReason, Generation, Output, Scores, ToolCallDelta};
use serde::Deserialize;
use serde_json::Value;

use crate::dialect::client::parse;
use crate::dialect::stream::{Chunk, StreamState, finish_reason};

#[derive(Deserialize)]
struct Event {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
}

#[derive(Deserialize)]
struct Choice {
    /// A server that cannot stream sends the whole message.
    #[serde(alias = "message")]
    delta: Option<Delta>,
    logprobs: Option<Logprobs>,
    finish_reason: Option<String>,
}

#[derive(Default, Deserialize)]
struct Delta {
    content: Option<String>,
    refusal: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<Call>>,
}

#[derive(Deserialize)]
pub(super) struct Call {
    index: Option<usize>,
    id: Option<String>,
    function: Option<Function>,
}

#[derive(Default, Deserialize)]
struct Function {
    name: Option<String>,
    /// A piece of JSON, or from some engines the whole object.
    #[serde(default)]
    arguments: Value,
}

impl Call {
    pub(super) fn output(self) -> Output {
        let Function { name, arguments } = self.function.unwrap_or_default();
        let arguments = match arguments {
            Value::String(text) => text,
            Value::Null => String::new(),
            whole => whole.to_string(),
        };
        Output::Call(ToolCallDelta {
            index: self.index,
            id: self.id.unwrap_or_default(),
            name: name.unwrap_or_default(),
            arguments,
        })
    }
}

#[derive(Deserialize)]
struct Logprobs {
    content: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
pub(super) struct Entry {
    pub(super) token: String,
    pub(super) logprob: Option<f32>,
    bytes: Option<Vec<u8>>,
    top_logprobs: Option<Vec<Entry>>,
}

impl Entry {
    pub(super) fn scores(self) -> (Vec<u8>, Scores) {
        let top = self.top_logprobs.into_iter().flatten().map(|other| {
            let (bytes, Scores { logprob, .. }) = other.scores();
            Alternative { id: None, bytes, logprob }
        });
        let logprob = self.logprob.unwrap_or(f32::NEG_INFINITY);
        (self.bytes.unwrap_or_else(|| self.token.into()), Scores { logprob, top: top.collect() })
    }
}

#[derive(Deserialize)]
pub(super) struct Usage {
    prompt_tokens: Option<usize>,
    completion_tokens: Option<usize>,
    prompt_tokens_details: Option<Details>,
    completion_tokens_details: Option<Details>,
}

#[derive(Deserialize)]
struct Details {
    cached_tokens: Option<usize>,
    reasoning_tokens: Option<usize>,
}

impl Usage {
    pub(super) fn counts(self) -> Counts {
        let cached = self.prompt_tokens_details.and_then(|details| details.cached_tokens);
        // Some fill the object with zeros until the end.
        let told = |count: Option<usize>| count.filter(|count| *count > 0);
        let reasoning = told(self.completion_tokens_details.and_then(|details| details.reasoning_tokens));
        Counts { prompt: told(self.prompt_tokens), cached, output: told(self.completion_tokens), reasoning }
    }
}

pub(super) fn read(event: &[u8], _: &Generation, _: &mut StreamState) -> Result<Chunk, Error> {
    let Event { choices, usage } = parse(event)?;
    if choices.is_none() && usage.is_none() {
        return Err(crate::dialect::refusal::unexpected());
    }
    let mut chunk = Chunk { counts: usage.map(Usage::counts).unwrap_or_default(), ..Chunk::default() };
    let Some(choice) = choices.into_iter().flatten().next() else { return Ok(chunk) };
    chunk.finish = finish_reason(choice.finish_reason.as_deref())?;

    let Delta { content, refusal, reasoning, reasoning_content, tool_calls } =
        choice.delta.unwrap_or_default();
    let reasoning = [reasoning_content, reasoning].into_iter().flatten().find(|text| !text.is_empty());
    let mut text: String = [content, refusal].into_iter().flatten().collect();
    let entries = choice.logprobs.and_then(|logprobs| logprobs.content).unwrap_or_default();
    let mut scores = Vec::from_iter(entries.into_iter().map(Entry::scores));
    trim_end(&mut text, &mut scores, chunk.finish);
    let has_text = !text.is_empty() || (!scores.is_empty() && reasoning.is_none());
    chunk.outputs.extend(reasoning.map(Output::Reasoning));
    if has_text {
        chunk.outputs.push(Output::Text { text, scores });
    }
    chunk.outputs.extend(tool_calls.into_iter().flatten().map(Call::output));
    Ok(chunk)
}

/// Drops the score that some engines give the end token, and the U+FFFD for a character that the limit cut short.
pub(super) fn trim_end(text: &mut String, scores: &mut Vec<(Vec<u8>, Scores)>, finish: Option<FinishReason>) {
    match finish {
        Some(FinishReason::Stop) => {
            drop(scores.pop_if(|(bytes, _)| bytes.is_empty() || !text.as_bytes().ends_with(bytes)))
        }
        Some(FinishReason::Length) => text.truncate(text.trim_end_matches(char::REPLACEMENT_CHARACTER).len()),
        _ => {}
    }
}
