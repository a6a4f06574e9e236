//! The one request type that every wire API decodes into, so that policies and backends need know no API.

use std::num::NonZeroU32;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Constraint, Conversation, KeyProfile, Sampling, SamplingOverrides, Task, Trace};

/// Who is asking.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Caller {
    pub tenant: Arc<str>,
    /// Callers share cached prefixes only if their salts are equal.
    pub cache_salt: Arc<str>,
    /// What the ledger calls the key. It is no secret, and is empty for a caller without one.
    pub key: Arc<str>,
    /// The key's owner and its own limits, if it has either.
    pub profile: Option<Arc<KeyProfile>>,
}

impl Caller {
    /// The person whose key it is.
    pub fn owner(&self) -> Option<&Arc<str>> {
        self.profile.as_ref()?.owner.as_ref()
    }
}

/// Limits on requests and tokens a minute, and on sequences at once. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Rates {
    /// Requests in a minute
    pub requests_per_minute: Option<NonZeroU32>,
    /// Prompt and output tokens in a minute
    pub tokens_per_minute: Option<NonZeroU32>,
    /// Sequences at once: one for a request, or one for each of its choices that runs
    pub max_concurrent: Option<NonZeroU32>,
}

/// One input of a request, in the form that the caller sent it.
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
    /// Tell the ids of the one prompt. No engine is asked.
    Tokenize {
        adds_special: bool,
        /// Without this, only the ids are told, which takes far less time.
        shows_text: bool,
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
    pub caller: Caller,
    /// The person whom the caller says that it acts for.
    pub end_user: Option<String>,
    pub model: String,
    pub trace: Option<Arc<Trace>>,
    pub kind: RequestKind,
    pub prompts: Vec<Prompt>,
    /// A text of more tokens, or of more than the context takes, is cut: a prompt keeps its end, and a
    /// passage its start.
    pub truncate: Option<usize>,
    /// A document to rerank is cut to so many tokens of its own, which leave out the query.
    pub max_document_tokens: Option<usize>,
    /// Which of an encoder's own prompts its texts get, in place of its default one.
    pub prompt_name: Option<String>,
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
}

impl Request {
    /// The slots that it can use at once: one for each choice, or one for a batch of texts.
    pub fn sequences(&self) -> usize {
        if self.kind == RequestKind::Generate { self.prompts.len() * self.n } else { 1 }
    }
}
