//! A reply, as far as it has been read.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use base64::prelude::*;
use http::HeaderMap;
use serde_json::Value;
use tokio::time::Instant;

use super::choice::{Choice, items};
use super::events::Event;

const EXCERPT_CHARS: usize = 400;

/// A server's response, both as it came and as the choices that it holds.
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
    /// Null for a stream, and for what is not JSON.
    pub(crate) json: Value,
    pub(crate) events: Vec<Event>,
    pub(crate) choices: BTreeMap<u64, Choice>,
    /// The last that came.
    pub(crate) usage: Value,
    /// When each event with output came, and how long the first choice's content then was.
    pub(crate) pieces: Vec<(Instant, usize)>,
    pub(crate) sent: Instant,
    pub(crate) ended: Instant,
}

impl Reply {
    pub(super) fn new(status: u16, headers: HeaderMap, sent: Instant) -> Self {
        let (body, json, events, choices, usage, pieces) = Default::default();
        Self { status, headers, body, json, events, choices, usage, pieces, sent, ended: sent }
    }

    /// Stands for a reply that never came, with the status 0.
    pub(crate) fn broken(cause: String, sent: Instant) -> Self {
        Self { body: cause.into(), ended: Instant::now(), ..Self::new(0, HeaderMap::new(), sent) }
    }

    /// Takes in a whole reply or one chunk, and tells whether it held output.
    pub(super) fn add(&mut self, object: &Value) -> bool {
        if object["usage"].is_object() {
            self.usage = object["usage"].clone();
        }
        let mut grew = false;
        for piece in items(&object["choices"]) {
            let choice = self.choices.entry(piece["index"].as_u64().unwrap_or(0)).or_default();
            let before = choice.content.len() + choice.reasoning.len();
            choice.add(piece);
            grew |= choice.content.len() + choice.reasoning.len() > before;
            grew |= !items(&piece["delta"]["tool_calls"]).is_empty();
        }
        grew
    }

    pub(crate) fn is_ok(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub(crate) fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    pub(crate) fn first(&self) -> &Choice {
        static NONE: LazyLock<Choice> = LazyLock::new(Choice::default);
        self.choices.values().next().unwrap_or(&NONE)
    }

    pub(crate) fn said(&self) -> String {
        self.first().said()
    }

    pub(crate) fn chunks(&self) -> impl DoubleEndedIterator<Item = &Value> {
        self.events.iter().map(|event| &event.json).filter(|json| !json.is_null())
    }

    /// Every choice of every chunk, in order.
    pub(crate) fn deltas(&self) -> impl Iterator<Item = &Value> {
        self.chunks().flat_map(|chunk| items(&chunk["choices"]))
    }

    /// An absurd count is as good as none, and so sums cannot overflow.
    pub(crate) fn count(&self, name: &str) -> Option<u64> {
        self.usage[name].as_u64().filter(|tokens| *tokens <= u32::MAX.into())
    }

    /// An error that came in spite of the status.
    pub(crate) fn late_error(&self) -> Option<&Value> {
        let is_error = |object: &&Value| !object["error"].is_null() || object["object"] == "error";
        self.chunks().chain([&self.json]).find(is_error)
    }

    /// An error's words, wherever this server puts them.
    pub(crate) fn message(&self) -> String {
        let places = [&self.json["error"]["message"], &self.json["error"], &self.json["message"]];
        places.into_iter().find_map(Value::as_str).map_or_else(|| self.text().into_owned(), str::to_owned)
    }

    pub(crate) fn summary(&self) -> String {
        format!("status {}: {}", self.status, excerpt(self.text().trim()))
    }
}

pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// An embedding, given as numbers or as base64 of little-endian float32. Empty if it is neither.
pub(crate) fn vector(embedding: &Value) -> Vec<f64> {
    match embedding.as_str() {
        Some(text) => {
            let bytes = BASE64_STANDARD.decode(text).unwrap_or_default();
            bytes.as_chunks().0.iter().map(|number| f32::from_le_bytes(*number).into()).collect()
        }
        None => items(embedding).iter().filter_map(Value::as_f64).collect(),
    }
}

/// 0 for vectors of unlike widths.
pub(crate) fn cosine(a: &[f64], b: &[f64]) -> f64 {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let scale = (dot(a, a) * dot(b, b)).sqrt();
    if a.len() == b.len() && scale > 0.0 { dot(a, b) / scale } else { 0.0 }
}
