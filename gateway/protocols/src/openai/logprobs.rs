//! Logprobs, as OpenAI writes them.

use std::borrow::Cow;
use std::fmt::Write;

use roundhouse_api::TokenLogprobs;
use serde::Serialize;
use serde_json::{Map, Value, json};

/// A token with its logprob. A reply can have a hundred thousand, so it is a struct and no `Value`.
#[derive(Serialize)]
pub(crate) struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: Option<f64>,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

impl<'a> Entry<'a> {
    fn new(bytes: &'a [u8], logprob: Option<f32>) -> Self {
        Self { token: spelling(bytes), logprob: logprob.map(f64::from), bytes, top_logprobs: None }
    }
}

pub(crate) fn token_entries(tokens: &[TokenLogprobs]) -> Vec<Entry<'_>> {
    let entries = tokens.iter().map(|token| {
        let top = token.top.iter().map(|other| Entry::new(&other.bytes, Some(other.logprob)));
        Entry { top_logprobs: Some(top.collect()), ..Entry::new(&token.bytes, token.logprob) }
    });
    entries.collect()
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
fn spelling(bytes: &[u8]) -> Cow<'_, str> {
    let escape = |mut text: String, byte: &u8| {
        let _ = write!(text, "\\x{byte:02x}");
        text
    };
    str::from_utf8(bytes).map_or_else(|_| bytes.iter().fold("bytes:".to_owned(), escape).into(), Cow::from)
}
