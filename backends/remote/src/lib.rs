//! Backends over HTTP, one file per engine.

mod client;
mod llamacpp;

pub use client::{Client, Url};
pub use llamacpp::LlamaCpp;
