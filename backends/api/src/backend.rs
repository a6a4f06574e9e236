use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use serde_json::{Map, Value};

use crate::{Error, FinishReason, Sampling};

/// An engine, used at the level of tokens: it runs the model and samples, and no more.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Cheap enough to ask before each request: a remote driver remembers the answer for a moment.
    async fn probe(&self) -> Result<Status, Error>;
    /// Returns once the engine has accepted the job.
    async fn generate(&self, job: Generation) -> Result<Outputs, Error>;
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// The most tokens in one sequence, prompt and output together.
    pub context: usize,
    /// `None` if the engine does not say.
    pub vocabulary: Option<usize>,
    /// Running and queued together. `None` if the queue has no limit.
    pub max_sequences: Option<usize>,
    pub features: Features,
    pub load: Option<Load>,
}

/// What not every engine can do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Features {
    pub min_tokens: bool,
    pub prompt_logprobs: bool,
    pub cache_salt: bool,
    /// Reports the id of every token, even of one that ends inside a character.
    pub every_id: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub kv_tokens: usize,
    pub kv_capacity: usize,
    pub preemptions: u64,
}

/// One sequence to generate. It fits the backend's [`Status`].
#[derive(Clone, Debug)]
pub struct Generation {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub sampling: Sampling,
    pub seed: u64,
    pub logit_bias: Vec<(u32, f64)>,
    /// The caller ends the sequence at any of these, if the engine does not.
    pub stop_tokens: Vec<u32>,
    /// If not empty, the model's end tokens, none of which may be drawn.
    pub banned_end_tokens: Vec<u32>,
    pub logprobs: Option<u8>,
    pub prompt_logprobs: bool,
    pub cache_salt: Arc<str>,
    pub forwarded: Map<String, Value>,
}

/// Starts with [`Output::Prefilled`], and ends with [`Output::Finished`] or with an error. One that
/// just closes has failed. Dropping it cancels the job.
pub type Outputs = BoxStream<'static, Result<Output, Error>>;

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// `scores`, if asked for, has every token of the prompt but the first.
    Prefilled {
        cached_tokens: usize,
        scores: Vec<Scores>,
    },
    Token(Token),
    Finished(FinishReason),
}

/// Usually one token; several where the engine does not report each.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub count: usize,
    /// Of the last token, as are the scores.
    pub id: Option<u32>,
    /// `None` leaves it to the tokenizer to spell the id.
    pub bytes: Option<Vec<u8>>,
    pub scores: Option<Scores>,
}

/// The model's own logprobs at one position, before any sampling setting.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    pub logprob: f32,
    pub top: Vec<(u32, f32)>,
}
