//! Errors, in the shape of each API.

use http::StatusCode;
use roundhouse_api::{Cause, Error, ErrorKind};
use serde_json::{Value, json};

use crate::response::Response;
use crate::routes::canonical_path;

/// A group of routes whose errors have the same shape.
#[derive(Clone, Copy, PartialEq)]
pub enum ApiFamily {
    OpenAi,
    Anthropic,
    Tgi,
    Ollama,
}

impl ApiFamily {
    pub fn of(path: &str) -> Self {
        match &*canonical_path(path) {
            "" | "/generate" | "/generate_stream" | "/invocations" | "/chat_tokenize" | "/info" | "/ping" => {
                Self::Tgi
            }
            path if path.starts_with("/v1/messages") => Self::Anthropic,
            path if path.starts_with("/api/") => Self::Ollama,
            _ => Self::OpenAi,
        }
    }

    pub fn refusal(self, error: &Error) -> Response {
        let (status, body) = self.describe(error);
        let is_blank = self == Self::Tgi && error.kind == ErrorKind::Unauthorized;
        let mut response = Response {
            status,
            ..if is_blank { Response::empty("text/plain") } else { Response::json(&body) }
        };
        if error.kind == ErrorKind::BudgetSpent {
            // OpenAI's and Anthropic's clients would otherwise try any 429 again at once.
            response = response.with("x-should-retry", "false");
        }
        let seconds = error.retry_after.map(|wait| wait.as_secs_f64().ceil().max(1.0));
        match seconds.or((status == StatusCode::TOO_MANY_REQUESTS).then_some(1.0)) {
            Some(seconds) => response.with("retry-after", seconds.to_string()),
            None if error.kind == ErrorKind::Unauthorized => response.with("www-authenticate", "Bearer"),
            None => response,
        }
    }

    /// For a failed health check, which TGI's callers know by its `error_type`.
    pub fn unhealthy(self, error: &Error) -> Response {
        let mut body = self.body(error);
        body["error_type"] = "healthcheck".into();
        Response { body: Response::json(&body).body, ..self.refusal(error) }
    }

    pub(crate) fn body(self, error: &Error) -> Value {
        self.describe(error).1
    }

    fn describe(self, error: &Error) -> (StatusCode, Value) {
        let (status, kind, code) = openai(error.kind);
        match self {
            Self::OpenAi => (
                status,
                json!({"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}),
            ),
            Self::Anthropic => anthropic(status, error),
            Self::Tgi => tgi(status, error),
            Self::Ollama => (status, json!({"error": error.message})),
        }
    }
}

fn anthropic(status: StatusCode, error: &Error) -> (StatusCode, Value) {
    let status = if error.kind == ErrorKind::Overloaded {
        StatusCode::from_u16(529).unwrap_or(status)
    } else {
        status
    };
    let kind = match status.as_u16() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        504 => "timeout_error",
        529 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Agents shorten their history when they meet these words.
    let message = match (error.kind, error.excess) {
        (ErrorKind::ContextLength, Some((tokens, most))) => {
            format!("prompt is too long: {tokens} tokens > {most} maximum")
        }
        (ErrorKind::ContextLength, None) => format!("prompt is too long: {error}"),
        _ => error.message.clone(),
    };
    (status, json!({"type": "error", "error": {"type": kind, "message": message}, "request_id": null}))
}

fn tgi(status: StatusCode, error: &Error) -> (StatusCode, Value) {
    use ErrorKind::*;
    let message = error
        .message
        .replace("`parameters.", "`")
        .replace("`prompt`", "`inputs`")
        .replace("`echo`", "`decoder_input_details`");
    let invalid = StatusCode::UNPROCESSABLE_ENTITY;
    let (status, kind, message) = match (error.kind, error.param.as_deref().unwrap_or_default(), error.excess)
    {
        (ContextLength, _, Some((tokens, most))) => (
            invalid,
            "validation",
            format!("Input validation error: `inputs` must have less than {most} tokens. Given: {tokens}"),
        ),
        _ if error.cause == Some(Cause::Template) => {
            (invalid, "template_error", format!("Template error: {message}"))
        }
        (Invalid | Unsupported, param, _) if param.starts_with("tool") => {
            (invalid, "tool_error", format!("Tool error: {message}"))
        }
        (Invalid | Unsupported | ContextLength, ..) => {
            (invalid, "validation", format!("Input validation error: {message}"))
        }
        (Overloaded, ..) => (status, "overloaded", "Model is overloaded".into()),
        (RateLimited | BudgetSpent, ..) => (status, "overloaded", message),
        _ if error.cause == Some(Cause::ClosedEarly) => {
            (StatusCode::INTERNAL_SERVER_ERROR, "incomplete_generation", message)
        }
        (BadBackend | InvalidOutput | Internal, ..) => (
            StatusCode::FAILED_DEPENDENCY,
            "generation",
            format!("Request failed during generation: {message}"),
        ),
        _ => (status, if status.is_client_error() { "validation" } else { "generation" }, message),
    };
    (status, json!({"error": message, "error_type": kind}))
}

/// What metrics and traces call an error.
pub fn error_code(kind: ErrorKind) -> &'static str {
    openai(kind).2
}

/// The status, and OpenAI's `type` and `code`, of each kind.
fn openai(kind: ErrorKind) -> (StatusCode, &'static str, &'static str) {
    const REQUEST: &str = "invalid_request_error";
    match kind {
        ErrorKind::Invalid => (StatusCode::BAD_REQUEST, REQUEST, "invalid_value"),
        ErrorKind::Unsupported => (StatusCode::BAD_REQUEST, REQUEST, "unsupported_parameter"),
        ErrorKind::ContextLength => (StatusCode::BAD_REQUEST, REQUEST, "context_length_exceeded"),
        ErrorKind::Unauthorized => (StatusCode::UNAUTHORIZED, REQUEST, "invalid_api_key"),
        ErrorKind::Forbidden => (StatusCode::FORBIDDEN, REQUEST, "forbidden"),
        ErrorKind::Cancelled => (StatusCode::FORBIDDEN, REQUEST, "cancelled"),
        ErrorKind::UnknownModel => (StatusCode::NOT_FOUND, REQUEST, "model_not_found"),
        ErrorKind::UnknownRoute => (StatusCode::NOT_FOUND, REQUEST, "unknown_url"),
        ErrorKind::NotFound => (StatusCode::NOT_FOUND, REQUEST, "not_found"),
        ErrorKind::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, REQUEST, "method_not_allowed"),
        ErrorKind::Conflict => (StatusCode::CONFLICT, REQUEST, "conflict"),
        ErrorKind::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, REQUEST, "request_too_large"),
        ErrorKind::RateLimited => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", "rate_limit_exceeded"),
        ErrorKind::BudgetSpent => (StatusCode::TOO_MANY_REQUESTS, "insufficient_quota", "insufficient_quota"),
        ErrorKind::StoreDown => (StatusCode::SERVICE_UNAVAILABLE, "server_error", "store_unavailable"),
        ErrorKind::Overloaded => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", "engine_overloaded"),
        ErrorKind::Internal => (StatusCode::INTERNAL_SERVER_ERROR, "server_error", "internal_error"),
        ErrorKind::BadBackend => (StatusCode::BAD_GATEWAY, "server_error", "backend_error"),
        ErrorKind::InvalidOutput => (StatusCode::BAD_GATEWAY, "server_error", "invalid_output"),
        ErrorKind::Unavailable | ErrorKind::Unreachable => {
            (StatusCode::SERVICE_UNAVAILABLE, "server_error", "unavailable")
        }
        ErrorKind::Timeout => (StatusCode::GATEWAY_TIMEOUT, "server_error", "backend_timeout"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tgis_labels_follow_an_errors_cause_and_not_its_words() {
        let label = |error: Error| ApiFamily::Tgi.body(&error)["error_type"].take();
        let reworded = Error { message: "gone".into(), ..Error::closed_early() };
        assert_eq!(label(reworded), "incomplete_generation");
        assert_eq!(label(Error::new(ErrorKind::BadBackend, Error::closed_early().message)), "generation");
        assert_eq!(label(Error::invalid("messages", "are odd").caused_by(Cause::Template)), "template_error");
        assert_eq!(label(Error::invalid("messages", "mention a template")), "validation");
    }
}
