//! Makes unlike backends alike.
//!
//! Engines differ most in what they do around the model. So that is done here, once: the chat
//! template, tokenizing, defaults, the context check, tokens to text, stops, tool calls, reasoning,
//! grammars, counts and several choices.
//!
//! A [`Model`] reads a request into a [`Draft`] of its reply. The draft makes a [`Plan`] for any backend
//! that can write it, or the rest of it if another has failed.

mod chat;
mod check;
mod choice;
mod course;
mod deadlines;
mod demands;
mod draft;
mod files;
mod habits;
mod inspect;
mod model;
mod parse;
mod passages;
mod plan;
mod reading;
mod resume;
mod running;
mod shield;
mod stops;
mod syntax;
mod template;
mod tokenizer;
mod transcript;

pub use deadlines::Deadlines;
pub use draft::{Draft, Work};
pub use files::TOKENIZER_FILES;
pub use inspect::Facts;
pub use model::{Defaults, Model, Settings};
pub use plan::Plan;
pub use syntax::CallFormat;
