//! Errors in OpenAI's shape.

use http::StatusCode;
use roundhouse_api::{Error, ErrorKind};
use serde_json::{Value, json};

use crate::server::Response;

/// The status, `type` and `code` of each kind.
fn describe(kind: ErrorKind) -> (StatusCode, &'static str, &'static str) {
    const REQUEST: &str = "invalid_request_error";
    match kind {
        ErrorKind::Invalid => (StatusCode::BAD_REQUEST, REQUEST, "invalid_value"),
        ErrorKind::Unsupported => (StatusCode::BAD_REQUEST, REQUEST, "unsupported_parameter"),
        ErrorKind::ContextLength => (StatusCode::BAD_REQUEST, REQUEST, "context_length_exceeded"),
        ErrorKind::Unauthorized => (StatusCode::UNAUTHORIZED, REQUEST, "invalid_api_key"),
        ErrorKind::Forbidden => (StatusCode::FORBIDDEN, REQUEST, "forbidden"),
        ErrorKind::UnknownModel => (StatusCode::NOT_FOUND, REQUEST, "model_not_found"),
        ErrorKind::UnknownRoute => (StatusCode::NOT_FOUND, REQUEST, "unknown_url"),
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, REQUEST, "not_found"),
        ErrorKind::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, REQUEST, "method_not_allowed"),
        ErrorKind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, REQUEST, "request_too_large"),
        ErrorKind::RateLimited => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", "rate_limit_exceeded"),
        ErrorKind::BudgetSpent => (StatusCode::TOO_MANY_REQUESTS, "insufficient_quota", "insufficient_quota"),
        ErrorKind::StoreDown => (StatusCode::SERVICE_UNAVAILABLE, "server_error", "store_unavailable"),
        ErrorKind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", "engine_overloaded"),
        ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "server_error", "internal_error"),
        ErrorKind::BadBackend => (StatusCode::BAD_GATEWAY, "server_error", "backend_error"),
        ErrorKind::Unavailable | ErrorKind::Unreachable => {
            (StatusCode::SERVICE_UNAVAILABLE, "server_error", "unavailable")
        }
        ErrorKind::Timeout => (StatusCode::GATEWAY_TIMEOUT, "server_error", "backend_timeout"),
    }
}

pub(super) fn error_body(error: &Error) -> Value {
    let (_, kind, code) = describe(error.kind);
    json!({"error": {"message": error.message, "type": kind, "param": error.param, "code": code}})
}

pub fn error_response(error: &Error) -> Response {
    let mut response = Response { status: describe(error.kind).0, ..Response::json(&error_body(error)) };
    if error.kind == ErrorKind::BudgetSpent {
        // OpenAI's clients would otherwise try any 429 again at once.
        response = response.with("x-should-retry", "false");
    }
    let seconds = error.retry_after.map(|wait| wait.as_secs_f64().ceil().max(1.0));
    match seconds.or((response.status == StatusCode::TOO_MANY_REQUESTS).then_some(1.0)) {
        Some(seconds) => response.with("retry-after", seconds.to_string()),
        None if error.kind == ErrorKind::Unauthorized => response.with("www-authenticate", "Bearer"),
        None => response,
    }
}
