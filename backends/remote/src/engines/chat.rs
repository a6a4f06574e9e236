//! The events of `/v1/chat/completions`, with what hosted APIs add to OpenAI's form or write differently.

use roundhouse_api::{Counts, Error, FinishReason, Generation, Output, Scores, Signature, ToolCallDelta};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::logprobs::{self, Entry};
use crate::dialect::client::parse;
use crate::dialect::refusal::unexpected;
use crate::dialect::repeats::Varying;
use crate::dialect::stream::{Chunk, StreamState, finish_reason};

#[derive(Deserialize)]
struct Event {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    x_groq: Option<Groq>,
    /// With one of these three, an event that has nothing else is a greeting or a sign of life.
    id: Option<IgnoredAny>,
    object: Option<IgnoredAny>,
    r#type: Option<String>,
}

#[derive(Deserialize)]
struct Groq {
    usage: Option<Usage>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Option<Delta>,
    /// A server that cannot stream sends this instead. Perplexity sends both.
    message: Option<Delta>,
    #[serde(default, deserialize_with = "logprobs::entries")]
    logprobs: Vec<Entry>,
    finish_reason: Option<String>,
    /// Moonshot has it here.
    usage: Option<Usage>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Delta {
    /// A text, or a list of parts.
    content: Value,
    refusal: Option<String>,
    reasoning_content: Value,
    reasoning: Value,
    reasoning_text: Value,
    reasoning_details: Option<Vec<Value>>,
    tool_calls: Option<Vec<Call>>,
    function_call: Option<Function>,
    extra_content: Option<Value>,
}

#[derive(Default, Deserialize)]
pub(super) struct Call {
    index: Option<i64>,
    id: Option<String>,
    function: Option<Function>,
    extra_content: Option<Value>,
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
        self.signed_output(vec![])
    }

    fn is_named(&self) -> bool {
        self.function
            .as_ref()
            .and_then(|function| function.name.as_ref())
            .is_some_and(|name| !name.is_empty())
    }

    fn signed_output(self, reasoning_details: Vec<Value>) -> Output {
        let signature = Signature { extra_content: self.extra_content, reasoning_details };
        let Function { name, arguments } = self.function.unwrap_or_default();
        let arguments = match arguments {
            Value::String(text) => text,
            Value::Null => String::new(),
            whole => whole.to_string(),
        };
        Output::Call(ToolCallDelta {
            index: self.index.and_then(|index| index.try_into().ok()),
            id: self.id.unwrap_or_default(),
            name: name.unwrap_or_default(),
            arguments,
            signature: (signature != Signature::default()).then(|| signature.into()),
        })
    }
}

#[derive(Deserialize)]
pub(super) struct Usage {
    prompt_tokens: Option<usize>,
    completion_tokens: Option<usize>,
    total_tokens: Option<usize>,
    /// DeepSeek and Moonshot have the cached tokens here.
    prompt_cache_hit_tokens: Option<usize>,
    cached_tokens: Option<usize>,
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
        let cached = cached.or(self.prompt_cache_hit_tokens).or(self.cached_tokens);
        // Some fill the object with zeros until the end.
        let told = |count: Option<usize>| count.filter(|count| *count > 0);
        let reasoning = told(self.completion_tokens_details.and_then(|details| details.reasoning_tokens));
        let prompt = told(self.prompt_tokens);
        // Gemini and xAI count reasoning in the total, and not in `completion_tokens`.
        let beyond_prompt = self.total_tokens.zip(prompt).map(|(total, prompt)| total.saturating_sub(prompt));
        Counts { prompt, cached, output: told(self.completion_tokens.max(beyond_prompt)), reasoning }
    }
}

pub(super) fn read(event: &[u8], _: &Generation, state: &mut StreamState) -> Result<Chunk, Error> {
    let Event { choices, usage, x_groq, id, object, r#type } = parse(event)?;
    let is_chat_event = id.is_some() || object.is_some() || r#type.as_deref() == Some("ping");
    if choices.is_none() && usage.is_none() && !is_chat_event {
        return Err(unexpected());
    }
    let usage = usage.or(x_groq.and_then(|groq| groq.usage));
    let Some(choice) = choices.into_iter().flatten().next() else {
        return Ok(Chunk { counts: usage.map(Usage::counts).unwrap_or_default(), ..Chunk::default() });
    };
    let mut chunk = Chunk {
        counts: usage.or(choice.usage).map(Usage::counts).unwrap_or_default(),
        finish: finish_reason(choice.finish_reason.as_deref())?,
        ..Chunk::default()
    };

    let delta = choice.delta.or(choice.message).unwrap_or_default();
    let details = delta.reasoning_details.unwrap_or_default();
    let (thought, mut text) = split_content(delta.content);
    text.extend(delta.refusal);
    // Some send the same reasoning under two of these names.
    let named = [&delta.reasoning_content, &delta.reasoning, &delta.reasoning_text].map(text_of);
    let mut reasonings = named.into_iter().chain([details.iter().map(text_of).collect(), thought]);
    let reasoning = reasonings.find(|text| !text.is_empty());
    let mut scores = Vec::from_iter(choice.logprobs.into_iter().map(Entry::scores));
    trim_end(&mut text, &mut scores, chunk.finish);
    let has_text = !text.is_empty() || (!scores.is_empty() && reasoning.is_none());
    chunk.outputs.extend(reasoning.map(Output::Reasoning));
    if has_text {
        chunk.outputs.push(Output::Text { text, scores });
    }

    chunk.varying = match &chunk.outputs[..] {
        _ if !details.is_empty() || !state.reasoning_details.is_empty() => &[],
        [Output::Reasoning(_)] if delta.reasoning_content.is_null() => &[Varying::Text(r#""reasoning":"#)],
        [Output::Reasoning(_)] => &[Varying::Text(r#""reasoning_content":"#)],
        [] => &[Varying::Text(r#""arguments":"#)],
        _ => &[Varying::Text(r#""content":"#)],
    };
    state
        .reasoning_details
        .extend(details.into_iter().filter(|entry| entry["type"] == "reasoning.encrypted"));
    let mut calls = delta.tool_calls.unwrap_or_default();
    if calls.is_empty() && delta.function_call.is_some() {
        calls.push(Call { function: delta.function_call, ..Call::default() });
    }
    if let Some(first) = calls.first_mut() {
        first.extra_content = first.extra_content.take().or(delta.extra_content);
    }
    for call in calls {
        let details = if call.is_named() { std::mem::take(&mut state.reasoning_details) } else { vec![] };
        let output = call.signed_output(details);
        // Some fill the fields of a call with empty strings in every event.
        if output != Output::Call(ToolCallDelta::default()) {
            chunk.outputs.push(output);
        }
    }
    Ok(chunk)
}

/// Returns the reasoning and the answer in a delta's `content`. Parts without words, such as citations, add nothing.
fn split_content(content: Value) -> (String, String) {
    let parts = match content {
        Value::String(text) => return (String::new(), text),
        Value::Array(parts) => parts,
        part => vec![part],
    };
    let is_thought =
        |part: &&Value| part["type"] == "thinking" || part["type"] == "reasoning" || part["thought"] == true;
    let (thoughts, others): (Vec<_>, Vec<_>) = parts.iter().partition(is_thought);
    (thoughts.into_iter().map(text_of).collect(), others.into_iter().map(text_of).collect())
}

/// The words of a part. Mistral nests more parts under `thinking`, and Databricks under `summary`.
fn text_of(part: &Value) -> String {
    match part {
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        _ => {
            let names = ["text", "thinking", "summary", "refusal"];
            names.into_iter().filter_map(|name| part.get(name)).map(text_of).collect()
        }
    }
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
