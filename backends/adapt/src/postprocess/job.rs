//! One call to an engine for one choice, with what is needed to interpret its outputs.

use roundhouse_api::Generation;

use crate::postprocess::output_state::OutputState;
use crate::postprocess::transcript::Transcript;

/// What one engine is asked to generate for one choice.
#[derive(Clone)]
pub(crate) struct Job {
    /// The index of the choice in the reply.
    pub(crate) choice: usize,
    pub(crate) generation: Generation,
    pub(crate) prompt_tokens: usize,
    /// Whether our tokenizer counted the prompt. If not, token counts are estimates until the engine reports
    /// them.
    pub(crate) exact: bool,
    /// The most tokens that this job may produce. It is enforced here, even if the engine was sent no limit.
    pub(crate) room: usize,
    /// The state to start from, for a choice that has no token yet. It depends on the engine's level.
    pub(crate) opening: Option<Box<(OutputState, Transcript)>>,
}
