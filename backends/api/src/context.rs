//! What the stages learn about a request. The caller's own wishes are in [`crate::Request`].

use std::sync::Arc;
use std::time::Duration;

use crate::{Delays, Error};

/// Passed from each stage to the next, until a backend accepts the request or a stage refuses it.
#[derive(Default)]
pub struct RequestContext {
    /// When the request began, in milliseconds since 1970. It is read only once, so that all policies agree on
    /// the day.
    pub began: Option<i64>,
    /// The path that the request came by, which decides the status of its errors.
    pub route: &'static str,
    pub is_streamed: bool,
    /// The caller's own `x-request-id`.
    pub client_request_id: Option<String>,
    /// The request's record, once the ledger has opened one.
    pub story: Option<Arc<dyn StoryLog>>,
    /// The only backend to use, for an operator who tries it.
    pub pinned_backend: Option<String>,
    /// The model's fallbacks that this caller may not use.
    pub barred_backends: Vec<String>,
    /// The most choices that may run at once, if a limit on concurrency says.
    pub max_sequences: Option<usize>,
    /// The output tokens that the caller's budgets still cover, if it has any.
    pub affordable_output_tokens: Option<usize>,
    /// What is left of the caller's limits. The response's headers show it, even after a refusal.
    pub limit_status: RateLimitStatus,
}

/// Takes what only the router sees of a request. A request that its first backend accepts never calls it.
pub trait StoryLog: Send + Sync {
    fn attempt(&self, backend: &Arc<str>, end: AttemptEnd);
    /// The time that was spent on a request which no backend has accepted.
    fn delays(&self, delays: Delays);
}

/// What came of a backend's turn with a request.
#[derive(Clone, Copy)]
pub enum AttemptEnd<'a> {
    Accepted,
    Failed(&'a Error),
    /// It was not asked, for this reason.
    Skipped(&'static str),
}

/// How many tokens a request may use, as counted for the backends that could serve it.
#[derive(Clone, Copy, Debug)]
pub struct RequestSize {
    pub prompt_tokens: usize,
    /// The most that all its choices together can generate.
    pub max_output_tokens: usize,
}

/// Some of a request's prompts, and their tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct PromptCount {
    pub prompts: usize,
    pub tokens: usize,
}

/// What is left of a caller's rates and budgets.
#[derive(Clone, Copy, Debug, Default)]
pub struct RateLimitStatus {
    pub requests: Option<Headroom>,
    pub tokens: Option<Headroom>,
    /// The setting of a budget that is spent, and only warns.
    pub spent_budget: Option<&'static str>,
}

/// What is left of one per-minute rate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Headroom {
    pub limit: u64,
    pub remaining: u64,
    /// Until the whole limit is there again.
    pub reset: Duration,
}
