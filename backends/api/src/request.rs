use std::fmt::Debug;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Constraint, Conversation, Error, Sampling, SamplingOverrides, Task, Trace};

/// Who is asking.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Caller {
    pub tenant: Arc<str>,
    /// Callers share cached prefixes only if their salts are equal.
    pub cache_salt: Arc<str>,
    /// What the ledger calls the key. It is no secret, and is empty for a caller without one.
    pub key: Arc<str>,
    /// The key's own.
    pub rates: Rates,
}

/// `None` is no limit.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Rates {
    pub requests_per_minute: Option<NonZeroU32>,
    pub tokens_per_minute: Option<NonZeroU32>,
    pub max_concurrent: Option<NonZeroU32>,
}

/// Where a caller stands against its limits. The policies note it, for a reply's headers.
#[derive(Clone, Copy, Debug, Default)]
pub struct RateLimitStatus {
    pub requests: Option<Headroom>,
    pub tokens: Option<Headroom>,
    /// The setting of a budget that is spent, and only warns.
    pub spent_budget: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Headroom {
    pub limit: u64,
    pub remaining: u64,
    /// Until the whole limit is there again.
    pub reset: Duration,
}

#[derive(Clone, Debug)]
pub enum Prompt {
    Tokens(Vec<u32>),
    Text(String),
    Chat(Conversation),
}

impl Prompt {
    /// Roughly its size in bytes, as a measure of the work to prepare it.
    pub fn weight(&self) -> usize {
        match self {
            Self::Tokens(ids) => ids.len(),
            Self::Text(text) => text.len(),
            Self::Chat(chat) => chat.weight(),
        }
    }

    /// The parameter that an error about this prompt names.
    pub fn param(&self) -> &'static str {
        if matches!(self, Self::Chat(_)) { "messages" } else { "prompt" }
    }
}

/// What is to be done with the prompts.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum RequestKind {
    #[default]
    Generate,
    Embed,
    /// Score each against this query.
    Rerank(Arc<str>),
    /// Tell the text and the ids of the one prompt. No engine is asked.
    Tokenize {
        adds_special: bool,
    },
}

impl RequestKind {
    /// `None` if any model will do.
    pub fn task(&self) -> Option<Task> {
        match self {
            Self::Generate => Some(Task::Generate),
            Self::Embed => Some(Task::Embed),
            Self::Rerank(_) => Some(Task::Rerank),
            Self::Tokenize { .. } => None,
        }
    }
}

/// What a caller wants, whichever API it came by. Its values are within their ranges.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub id: String,
    /// In milliseconds since 1970. The first policy that needs it sets it, so that all agree on the day.
    pub began: Option<i64>,
    pub caller: Caller,
    /// The person whom the caller says that it acts for.
    pub end_user: Option<String>,
    pub model: String,
    /// Fallbacks that this caller may not use.
    pub barred_backends: Vec<String>,
    /// The only backend to use, for an operator who tries it.
    pub pinned_backend: Option<String>,
    pub trace: Option<Arc<Trace>>,
    pub kind: RequestKind,
    pub prompts: Vec<Prompt>,
    /// A text of more tokens, or of more than the context takes, is cut: a prompt keeps its end, and a
    /// passage its start.
    pub truncate: Option<usize>,
    /// Choices for each prompt. They are numbered prompt by prompt.
    pub n: usize,
    /// `None` is the rest of the context.
    pub max_tokens: Option<usize>,
    pub min_tokens: usize,
    pub sampling: SamplingOverrides,
    /// What holds where neither that nor the model's defaults give a value.
    pub usual: Sampling,
    pub typical_p: Option<f64>,
    pub format: Option<Constraint>,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(u32, f64)>,
    pub stop: Vec<String>,
    /// The caller must learn which of them ended a choice, so no engine is told of them.
    pub exact_stops: bool,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// Report logprobs, with this many alternatives.
    pub logprobs: Option<u8>,
    /// Report each token in an event of its own.
    pub token_events: bool,
    /// Start each choice with its prompt.
    pub echo: bool,
    /// Fields unknown to the gateway, which the operator has it pass to the engine.
    pub forwarded: Map<String, Value>,
    pub quota_reserver: Option<Arc<dyn QuotaReserver>>,
    pub rate_limit_status: Arc<Mutex<RateLimitStatus>>,
}

/// Lets a policy refuse a request by its size, which only routing learns.
#[async_trait]
pub trait QuotaReserver: Debug + Send + Sync {
    /// Asked before each attempt, once the prompts are counted for its backend, and before it queues.
    /// An attempt replaces the one before it. `output_tokens` is the most that all choices can take.
    async fn reserve(&self, prompt_tokens: usize, output_tokens: usize) -> Result<(), Error>;
}
