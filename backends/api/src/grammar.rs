//! Structured output in one form, so that each backend can enforce it in its own way or refuse it.

use std::fmt::Debug;
use std::sync::Arc;

use serde_json::{Map, Value};

/// The form that a text must have. An end token may be drawn only once it is complete.
#[derive(Clone, Debug, PartialEq)]
pub enum Grammar {
    /// Any JSON object.
    Object,
    /// JSON that this schema accepts.
    Schema(Value),
    /// The whole text matches.
    Regex(String),
    /// Exactly one of these.
    Choice(Vec<String>),
}

/// A grammar that a reply must follow, with the request parameter that asked for it.
#[derive(Clone, Debug)]
pub struct Constraint {
    pub grammar: Arc<Grammar>,
    /// The parameter that a refusal names.
    pub param: &'static str,
    /// A schema's `name`, `description` and `strict`, for an engine that reads them.
    pub label: Map<String, Value>,
    /// In a job, the model's, if it has a tokenizer.
    pub vocabulary: Option<Arc<dyn Vocabulary>>,
}

impl Constraint {
    pub fn new(grammar: Grammar, param: &'static str) -> Self {
        Self { grammar: grammar.into(), param, label: Map::new(), vocabulary: None }
    }
}

/// A model's tokens, as a backend needs them to turn a grammar into masks.
pub trait Vocabulary: Debug + Send + Sync {
    /// What each id spells, which may be part of a character. `None` is a token that leaves no text. This is
    /// slow: keep what is made of it for as long as the same `Arc` comes.
    fn token_bytes(&self) -> Vec<Option<Vec<u8>>>;

    /// What one id spells, even a special one.
    fn bytes_of(&self, id: u32) -> Vec<u8>;

    /// The ids of a piece of a reply, as the tokenizer splits it. They may spell something else, or be none.
    fn ids(&self, text: &str) -> Vec<u32>;
}
