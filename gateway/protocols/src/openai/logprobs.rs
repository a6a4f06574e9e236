//! Logprobs, as OpenAI writes them.

use std::fmt::Write;

use roundhouse_api::TokenLogprobs;
use serde_json::{Map, Value, json};

pub(crate) fn token_entries(tokens: &[TokenLogprobs]) -> Value {
    let entry = |bytes: &[u8], logprob: Option<f32>| json!({"token": spelling(bytes), "logprob": logprob, "bytes": bytes});
    let content = tokens.iter().map(|token| {
        let mut chosen = entry(&token.bytes, token.logprob);
        chosen["top_logprobs"] =
            token.top.iter().map(|other| entry(&other.bytes, Some(other.logprob))).collect();
        chosen
    });
    content.collect()
}

pub(super) fn columns(tokens: &[TokenLogprobs]) -> Value {
    // Here the alternatives include the chosen token. Of two that are spelled alike, the likelier stands.
    let top = |token: &TokenLogprobs| {
        let mut top = Map::new();
        for (bytes, logprob) in token
            .top
            .iter()
            .map(|other| (&other.bytes, other.logprob))
            .chain([(&token.bytes, token.logprob?)])
        {
            top.entry(spelling(bytes)).or_insert(json!(logprob));
        }
        Some(top)
    };
    let column = |cell: &dyn Fn(&TokenLogprobs) -> Value| tokens.iter().map(cell).collect::<Value>();
    Value::from_iter([
        ("tokens", column(&|token| spelling(&token.bytes).into())),
        ("token_logprobs", column(&|token| token.logprob.into())),
        ("top_logprobs", column(&|token| top(token).into())),
        ("text_offset", column(&|token| token.offset.into())),
    ])
}

/// A token that is not whole characters is written as OpenAI writes it: `bytes:\xf0\x9f`.
fn spelling(bytes: &[u8]) -> String {
    let escape = |mut text: String, byte: &u8| {
        let _ = write!(text, "\\x{byte:02x}");
        text
    };
    str::from_utf8(bytes).map_or_else(|_| bytes.iter().fold("bytes:".to_owned(), escape), str::to_owned)
}
