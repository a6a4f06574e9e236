//! What a model said, read alike from chat and completions, whole or streamed.

use std::collections::BTreeMap;

use serde_json::Value;

#[derive(Default)]
pub(crate) struct Choice {
    pub(crate) content: String,
    pub(crate) reasoning: String,
    /// Empty until one is given.
    pub(crate) finish: String,
    pub(crate) tokens: Vec<Token>,
    pub(crate) calls: BTreeMap<u64, ToolCall>,
}

#[derive(Default)]
pub(crate) struct ToolCall {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) arguments: String,
}

pub(crate) struct Token {
    pub(crate) text: String,
    /// The token's bytes. If the server gives none, they are those of `text`.
    pub(crate) bytes: Vec<u8>,
    /// NaN if it is not a number.
    pub(crate) logprob: f64,
    pub(crate) top: Vec<Token>,
}

pub(crate) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Choice {
    /// Adds a whole choice, or the next piece of a streamed one.
    pub(super) fn add(&mut self, choice: &Value) {
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        self.content += choice["text"].as_str().unwrap_or(text(&message["content"]));
        self.reasoning += message["reasoning_content"].as_str().unwrap_or(text(&message["reasoning"]));
        if let Some(finish) = choice["finish_reason"].as_str() {
            self.finish = finish.to_owned();
        }
        for (place, piece) in items(&message["tool_calls"]).iter().enumerate() {
            let index = choice["delta"]["tool_calls"][place]["index"].as_u64().unwrap_or(place as u64);
            let call = self.calls.entry(index).or_default();
            call.id += text(&piece["id"]);
            call.name += text(&piece["function"]["name"]);
            call.arguments += text(&piece["function"]["arguments"]);
        }
        let logprobs = &choice["logprobs"];
        self.tokens.extend(items(&logprobs["content"]).iter().map(Token::of_chat));
        for (place, token) in items(&logprobs["tokens"]).iter().enumerate() {
            let top = logprobs["top_logprobs"][place].as_object().into_iter().flatten();
            let mut top = Vec::from_iter(top.map(|(token, logprob)| Token::new(token, logprob)));
            top.sort_by(|a, b| b.logprob.total_cmp(&a.logprob));
            self.tokens.push(Token { top, ..Token::new(text(token), &logprobs["token_logprobs"][place]) });
        }
    }

    /// The reasoning and then the content: a thinking model may say nothing else in a short reply.
    pub(crate) fn said(&self) -> String {
        format!("{}{}", self.reasoning, self.content)
    }

    /// Each call's name and arguments, without its id or the spacing of its JSON.
    pub(crate) fn called(&self) -> Vec<(String, Value)> {
        let parse = |arguments: &str| serde_json::from_str(arguments).unwrap_or_else(|_| arguments.into());
        self.calls.values().map(|call| (call.name.clone(), parse(&call.arguments))).collect()
    }
}

impl Token {
    fn new(text: &str, logprob: &Value) -> Self {
        let logprob = logprob.as_f64().unwrap_or(f64::NAN);
        Self { text: text.to_owned(), bytes: text.into(), logprob, top: Vec::new() }
    }

    fn of_chat(entry: &Value) -> Self {
        let mut token = Self::new(text(&entry["token"]), &entry["logprob"]);
        if let Some(bytes) = entry["bytes"].as_array() {
            token.bytes = bytes.iter().map(|byte| byte.as_u64().unwrap_or(0) as u8).collect();
        }
        token.top = items(&entry["top_logprobs"]).iter().map(Self::of_chat).collect();
        token
    }

    /// How far the likeliest token is ahead of the next.
    pub(crate) fn lead(&self) -> Option<f64> {
        Some(self.top.first()?.logprob - self.top.get(1)?.logprob).filter(|lead| *lead >= 0.0)
    }

    /// How far `other` is behind this token; at least this far, if it is not among the alternatives.
    pub(crate) fn ahead_of(&self, other: &Self) -> Option<f64> {
        self.lead()?;
        Some(self.logprob - self.score_of(other).unwrap_or(self.top.last()?.logprob))
    }

    /// The logprob that `other` has in this token's place.
    pub(crate) fn score_of(&self, other: &Self) -> Option<f64> {
        let found = std::iter::once(self).chain(&self.top).find(|token| token.bytes == other.bytes);
        found.map(|token| token.logprob)
    }
}
