//! The one error type. Its kind, and never its text, decides the status and whether to retry.

use std::fmt;
use std::time::Duration;

/// Decides an error's status, and whether another backend is worth trying.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    /// A valid request for something that cannot be honoured here.
    Unsupported,
    ContextLength,
    Unauthorized,
    Forbidden,
    UnknownModel,
    UnknownRoute,
    NotFound,
    WrongMethod,
    /// The name is taken, or the thing cannot be changed here.
    Conflict,
    TooLarge,
    /// A tenant's own limit.
    RateLimited,
    BudgetSpent,
    /// What holds the keys, the limits or the usage does not answer.
    StoreDown,
    /// The engine's queue is full.
    Overloaded,
    Unavailable,
    /// No connection could be made, so the engine never saw the request.
    Unreachable,
    /// The engine failed, or said something that makes no sense.
    BadBackend,
    /// A finished reply lacks the form that was asked for. The engine may be well.
    InvalidOutput,
    Timeout,
    /// By the operator.
    Cancelled,
    Internal,
}

impl ErrorKind {
    /// Whether the request itself is at fault, so that the error does not count against an engine's health.
    pub fn is_callers_fault(self) -> bool {
        matches!(self, Self::Invalid | Self::Unsupported | Self::ContextLength)
    }

    /// Whether the same request could succeed on another backend.
    pub fn is_backend_specific(self) -> bool {
        use ErrorKind::*;
        matches!(
            self,
            Unsupported | ContextLength | Overloaded | Unavailable | Unreachable | BadBackend | Timeout
        )
    }
}

/// What went wrong, where an API tells apart errors of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The model has no chat template, or that cannot render the conversation.
    Template,
    /// The engine's stream ended without a finish reason.
    ClosedEarly,
    /// The budget of a key, a member or an end user, and not their tenant's.
    InnerBudget,
}

/// The message is shown to the caller. It never holds a key or a backend's address.
#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub kind: ErrorKind,
    pub cause: Option<Cause>,
    pub message: String,
    pub param: Option<String>,
    pub retry_after: Option<Duration>,
    /// For a prompt that is too long, where they are known: at least its tokens, and the most that fit.
    pub excess: Option<(usize, usize)>,
    /// After its first colon, the message has an engine's own words, which may repeat the prompt.
    pub quotes: bool,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            cause: None,
            message: message.into(),
            param: None,
            retry_after: None,
            excess: None,
            quotes: false,
        }
    }

    /// `problem` goes on from the parameter's name: "must be ...".
    pub fn invalid(param: &str, problem: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, format!("`{param}` {problem}")).about(param)
    }

    pub fn unsupported(param: &str, reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, format!("`{param}` is not supported: {reason}")).about(param)
    }

    /// For a parameter that a driver has no way to pass on.
    pub fn unhonoured(param: &str) -> Self {
        Self::unsupported(param, "this model's engine cannot honour it")
    }

    pub fn silent(wait: Duration) -> Self {
        Self::new(ErrorKind::Timeout, format!("the engine said nothing for {} s", wait.as_secs()))
    }

    pub fn closed_early() -> Self {
        Self::new(ErrorKind::BadBackend, "the engine closed its stream before it had finished")
            .caused_by(Cause::ClosedEarly)
    }

    /// What may be logged of it.
    pub fn unquoted(&self) -> &str {
        match self.message.split_once(':') {
            Some((own, _)) if self.quotes => own,
            _ => &self.message,
        }
    }

    /// What may be stored of it. An error about a request or a reply may quote either, after a colon or in quotes.
    pub fn without_callers_text(&self) -> &str {
        let message = self.unquoted();
        if !matches!(self.kind, ErrorKind::Invalid | ErrorKind::Unsupported | ErrorKind::InvalidOutput) {
            return message;
        }
        let after_param = self
            .param
            .as_ref()
            .and_then(|param| message.strip_prefix('`')?.strip_prefix(param.as_str())?.strip_prefix('`'));
        let rest = after_param.unwrap_or(message);
        let quoted = rest.find([':', '`', '"']).into_iter().chain(rest.find(" '")).min();
        message[..message.len() - rest.len() + quoted.unwrap_or(rest.len())].trim_end()
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub fn caused_by(self, cause: Cause) -> Self {
        Self { cause: Some(cause), ..self }
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
