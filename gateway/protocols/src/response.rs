//! An HTTP response as a value, so that an encoder needs no connection.

use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use roundhouse_api::RateLimitStatus;
use serde::Serialize;

pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body,
}

/// A response's body: all its bytes, or a stream of framed events.
pub enum Body {
    Whole(Bytes),
    /// Each item is one or more server-sent events or lines, already framed.
    Events(BoxStream<'static, String>),
}

impl Response {
    pub fn new(content_type: &'static str, body: Body) -> Self {
        let mut headers = HeaderMap::with_capacity(16);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Self { status: StatusCode::OK, headers, body }
    }

    pub fn empty(content_type: &'static str) -> Self {
        Self::new(content_type, Body::Whole(Bytes::new()))
    }

    pub fn json(value: &impl Serialize) -> Self {
        Self::new("application/json", Body::Whole(serde_json::to_vec(value).unwrap_or_default().into()))
    }

    /// Adds a header. Text from outside goes through [`header_text`] first.
    pub fn with(mut self, name: &'static str, value: impl AsRef<str>) -> Self {
        if let Ok(value) = HeaderValue::from_str(value.as_ref()) {
            self.headers.insert(name, value);
        }
        self
    }

    /// OpenAI's headers for rates, whichever API replies.
    pub fn with_limit_status(mut self, status: RateLimitStatus) -> Self {
        for (headroom, [limit, remaining, reset]) in [
            (
                status.requests,
                [
                    "x-ratelimit-limit-requests",
                    "x-ratelimit-remaining-requests",
                    "x-ratelimit-reset-requests",
                ],
            ),
            (
                status.tokens,
                ["x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
            ),
        ] {
            let Some(headroom) = headroom else { continue };
            self.headers.insert(limit, headroom.limit.into());
            self.headers.insert(remaining, headroom.remaining.into());
            self = self.with(reset, span(headroom.reset));
        }
        match status.spent_budget {
            Some(setting) => self.with("x-roundhouse-budget-spent", setting),
            None => self,
        }
    }
}

/// As OpenAI writes one: `20ms`, `1.5s`, `6m0s`.
fn span(time: Duration) -> String {
    let minutes = time.as_millis() / 60_000;
    let milliseconds = time.as_millis() % 60_000;
    match (minutes, milliseconds) {
        (0, 1..1000) => format!("{milliseconds}ms"),
        (0, _) => format!("{}s", milliseconds as f64 / 1000.0),
        _ => format!("{minutes}m{}s", milliseconds as f64 / 1000.0),
    }
}

/// Any text, percent-encoded so that it is one item of a header's list.
pub fn header_text(text: &str) -> String {
    const SPECIAL: &AsciiSet = &CONTROLS.add(b' ').add(b',').add(b'%').add(b'"');
    utf8_percent_encode(text, SPECIAL).to_string()
}
