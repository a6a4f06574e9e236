use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Map, Value};

use crate::{Conversation, Error, SamplingOverrides};

/// Who is asking.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Caller {
    pub tenant: Arc<str>,
    /// Callers share cached prefixes only if their salts are equal.
    pub cache_salt: Arc<str>,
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

/// What a caller wants generated, whichever API it came by. Its values are within their ranges.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub caller: Caller,
    pub model: String,
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt. They are numbered prompt by prompt.
    pub n: usize,
    /// `None` is the rest of the context.
    pub max_tokens: Option<usize>,
    pub min_tokens: usize,
    pub sampling: SamplingOverrides,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(u32, f64)>,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// Report logprobs, with this many alternatives.
    pub logprobs: Option<u8>,
    /// Start each choice with its prompt.
    pub echo: bool,
    /// Fields unknown to the gateway, which the operator has it pass to the engine.
    pub forwarded: Map<String, Value>,
    pub allowance: Option<Arc<dyn Allowance>>,
}

/// Lets a policy refuse a request by its size, which only routing learns.
#[async_trait]
pub trait Allowance: Debug + Send + Sync {
    /// Asked before each attempt, once the prompts are counted for its backend, and before it queues.
    /// An attempt replaces the one before it. `output_tokens` is the most that all choices can take.
    async fn reserve(&self, prompt_tokens: usize, output_tokens: usize) -> Result<(), Error>;
}
