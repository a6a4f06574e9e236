//! Gives each error of an engine one of our kinds. This is the only place that reads an error's text: from
//! here on, the kind decides the status and whether to retry.

use roundhouse_api::{Error, ErrorKind};
use serde_json::Value;

use crate::dialect::client::Client;

/// Few engines give a long prompt a code of its own.
const TOO_LONG: [&str; 27] = [
    "too large to process",
    "max context size",
    "context_length_exceeded",
    "exceed_context_size",
    "context length",
    "context window",
    "maximum model length",
    "maximum allowed length",
    "max_model_len",
    "max-model-len",
    "max_seq_len",
    "default_max_tokens",
    "session_len",
    "`inputs` tokens +",
    "`inputs` must have less than",
    "should not exceed max_num_tokens",
    "exceeds maximum input length",
    "max_input_len",
    "max input length",
    "available context size",
    "prompt is too long",
    "input is too long",
    "maximum prompt length",
    "exceeds the maximum number of tokens",
    "exceeded model token limit",
    "reduce the length of the messages",
    "range of input length",
];

/// Whether an event of a stream is an error.
pub(crate) fn is_refusal(event: &str) -> bool {
    let is_error = |event: Value| !event["error"].is_null() || event["object"] == "error";
    event.contains("\"error\"") && serde_json::from_str(event).map(unlisted).is_ok_and(is_error)
}

/// Gemini sends an error as a list of one.
fn unlisted(body: Value) -> Value {
    match body {
        Value::Array(list) => list.into_iter().next().unwrap_or_default(),
        other => other,
    }
}

/// Finds the engine's own words in an error, or in a part of one.
fn reason(error: &Value) -> Option<String> {
    // A validator's finding, which says little without its place.
    if let (Some(finding), Some(place)) = (error["msg"].as_str(), error["loc"].as_array()) {
        let steps = place.iter().map(|step| step.as_str().map_or(step.to_string(), str::to_owned));
        return Some(format!("{finding} (at {})", Vec::from_iter(steps).join(".")));
    }
    // OpenRouter's own message only says that a provider failed.
    if let (Some(own), Some(providers)) = (error["message"].as_str(), error["metadata"]["raw"].as_str()) {
        return Some(format!("{own}: {providers}"));
    }
    match error {
        Value::String(text) if !text.trim().is_empty() => Some(text.trim().into()),
        Value::Array(list) => reason(list.first()?),
        Value::Object(_) => {
            let inner = ["message", "error", "detail", "errors", "msg"];
            inner.into_iter().find_map(|name| reason(error.get(name)?))
        }
        _ => None,
    }
}

/// The JSON of an error, or its plain text as a string. A page of HTML is not worth quoting.
fn parse_error(body: &[u8]) -> Value {
    // Triton frames even a refusal as an event.
    let body = body.strip_prefix(b"data:").unwrap_or(body).trim_ascii();
    match serde_json::from_slice(body) {
        Ok(json) => unlisted(json),
        Err(_) if body.first().is_some_and(u8::is_ascii_alphanumeric) => str::from_utf8(body).ok().into(),
        Err(_) => Value::Null,
    }
}

/// `status` is `None` for an error inside a stream.
pub(crate) fn refusal(client: &Client, status: Option<u16>, body: &[u8]) -> Error {
    let body = parse_error(body);
    let error = if body["error"].is_object() { &body["error"] } else { &body };
    let reason = reason(error).or_else(|| reason(&body));
    let reason = reason.as_deref().unwrap_or("no reason given");
    let coded = [&error["code"], &error["status_code"]].into_iter().find_map(Value::as_u64);
    let status = status.or(coded.and_then(|code| code.try_into().ok())).unwrap_or_else(|| tgi_status(reason));

    let title = client.dialect.title;
    let words = format!("{reason} {} {}", error["type"], error["code"]).to_lowercase();
    let message = format!("{title} answered {status}: {}", client.upstream.redact(reason));
    let kind = match status {
        // Gemini refuses a key with a 400.
        _ if matches!(status, 401 | 403) || (status == 400 && words.starts_with("api key not valid")) => {
            return bad_backend(format!("{title} refused the gateway's key; check the backend's `api_key`"));
        }
        500 if reason.starts_with("Failed to parse input at pos") => return broken_text(),
        429 | 529 => ErrorKind::Overloaded,
        503 if client.dialect.busy_is_503 => ErrorKind::Overloaded,
        503 => ErrorKind::Unavailable,
        400 | 413 | 422 | 500 if TOO_LONG.iter().any(|phrase| words.contains(phrase)) => {
            let message = format!("This model's maximum context length is exceeded; {message}");
            return Error { quotes: true, ..Error::new(ErrorKind::ContextLength, message) };
        }
        400 | 413 | 422 => ErrorKind::Invalid,
        408 | 504 => ErrorKind::Timeout,
        _ => ErrorKind::BadBackend,
    };
    Error { quotes: true, ..Error::new(kind, message) }
}

/// TGI refuses inside a 200, and on its chat route gives every cause the same code.
fn tgi_status(reason: &str) -> u16 {
    match reason.split(':').next() {
        Some("Model is overloaded") => 429,
        Some("Input validation error" | "Template error") => 422,
        _ => 500,
    }
}

/// llama-server's own message for this quotes the reply. The kind is `Unsupported` because the engine is not
/// unwell.
fn broken_text() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "llama-server cannot deliver this reply, in which the model wrote broken UTF-8",
    )
}

pub(crate) fn bad_backend(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::BadBackend, message)
}

pub(crate) fn unexpected() -> Error {
    bad_backend("the engine's reply is not in the form that its driver expects")
}
