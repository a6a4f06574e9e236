//! Makes unlike backends alike.
//!
//! Engines differ most in what they do around the model. So that is done here, once: the chat
//! template, tokenizing, defaults, the context check, tokens to text, stops and several choices.

mod choice;
mod model;
mod prepare;
mod serve;
mod shield;
mod stops;
mod template;
mod tokenizer;

pub use model::{Defaults, Model, TOKENIZER_FILES};
