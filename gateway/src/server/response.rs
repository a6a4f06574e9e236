use bytes::Bytes;
use futures::stream::BoxStream;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value;

pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body,
}

pub enum Body {
    Whole(Bytes),
    /// Server-sent events, each already framed.
    Events(BoxStream<'static, String>),
}

impl Response {
    pub fn new(content_type: &'static str, body: Body) -> Self {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]);
        Self { status: StatusCode::OK, headers, body }
    }

    pub fn json(value: &Value) -> Self {
        Self::new("application/json", Body::Whole(value.to_string().into()))
    }

    /// Adds a header. Text from outside goes through [`header_text`] first.
    pub fn with(mut self, name: &'static str, value: impl AsRef<str>) -> Self {
        self.headers.extend(
            HeaderValue::from_str(value.as_ref())
                .ok()
                .map(|value| (http::HeaderName::from_static(name), value)),
        );
        self
    }
}

/// Any text, percent-encoded so that it is one item of a header's list.
pub fn header_text(text: &str) -> String {
    const SPECIAL: &AsciiSet = &CONTROLS.add(b' ').add(b',').add(b'%').add(b'"');
    utf8_percent_encode(text, SPECIAL).to_string()
}
