//! What goes to an engine that reads whole texts, and what comes back.

use std::sync::Arc;

use crate::Capabilities;

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Generate,
    Embed,
    Rerank,
}

/// One job for an engine that embeds or reranks texts.
#[derive(Clone, Debug)]
pub struct Encoding {
    pub capabilities: Arc<Capabilities>,
    /// With one, each passage is scored against it. Without, each is embedded.
    pub query: Option<Arc<str>>,
    pub passages: Arc<[Passage]>,
    /// An engine that tokenizes may cut a passage that is too long.
    pub may_truncate: bool,
    pub adapter: Option<Arc<str>>,
    /// Fields unknown to the gateway, which the operator has it pass on.
    pub forwarded: serde_json::Map<String, serde_json::Value>,
    pub trace: Option<Arc<crate::Trace>>,
    pub id: Option<crate::JobId>,
}

/// One text to embed, or to score against a query.
#[derive(Clone, Debug, Default)]
pub struct Passage {
    pub text: String,
    /// All that the model reads: its special tokens and the query too. They fit the engine's context.
    /// Empty where the model has no tokenizer.
    pub ids: Vec<u32>,
    /// The ids from here on have the second token type.
    pub second_part: usize,
    /// How many of the first ids are the model's default prompt, with the special tokens before it.
    pub prompt_len: usize,
}

/// An engine's answer to an [`Encoding`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Vectors {
    /// For each passage in order: its embedding as the model pools and normalises it, or its one score, from
    /// 0 to 1.
    pub rows: Vec<Vec<f32>>,
    /// As the engine counted them, if it says.
    pub tokens: Option<usize>,
}
