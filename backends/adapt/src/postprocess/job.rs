//! One call to an engine for one choice, with what is needed to interpret its outputs.

use roundhouse_api::Generation;

use crate::postprocess::output_state::OutputState;
use crate::postprocess::transcript::Transcript;

#[derive(Clone)]
pub(crate) struct Job {
    pub(crate) choice: usize,
    pub(crate) generation: Generation,
    pub(crate) prompt_tokens: usize,
    /// Whether the tokenizer counted them.
    pub(crate) exact: bool,
    /// Holds even where the engine was sent no limit.
    pub(crate) room: usize,
    /// How a choice that has no token yet begins on this engine.
    pub(crate) opening: Option<Box<(OutputState, Transcript)>>,
}
