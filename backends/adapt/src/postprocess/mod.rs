//! Everything that happens to an engine's output: decoding tokens, finding stop strings, separating reasoning
//! and tool calls, and counting. Doing it here gives a reply the same shape from every engine.

pub(crate) mod choice;
pub(crate) mod job;
pub(crate) mod output_state;
mod stops;
pub(crate) mod transcript;
