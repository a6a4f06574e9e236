//! One call to an engine for one choice, with what is needed to interpret its outputs.

use roundhouse_api::Generation;

use crate::estimate::JobEstimate;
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
    /// How they are estimated, if they are.
    pub(crate) estimate: Option<Box<JobEstimate>>,
    /// The most tokens that this job may produce. It is enforced here, even if the engine was sent no limit.
    pub(crate) room: usize,
    /// The state to start from, for a choice that has no token yet. It depends on the engine's level.
    pub(crate) opening: Option<Box<(OutputState, Transcript)>>,
}

/// Hosted APIs refuse a `max_tokens` above their model's own limit, which is at least this for today's models.
const SAFE_MAX_TOKENS: usize = 8192;

impl Job {
    /// Has the engine itself stop after `tokens`, if only the engine can count them.
    pub(crate) fn limit_if_estimated(&mut self, tokens: usize) {
        let generation = &mut self.generation;
        let longest = match (generation.max_tokens, generation.capabilities.context) {
            (Some(asked), _) => asked,
            // Some engines refuse a limit that is past their context, and the prompt may be longer than it seems.
            (None, Some(context)) => context.saturating_sub(2 * self.prompt_tokens),
            (None, None) => SAFE_MAX_TOKENS,
        };
        if !self.exact && tokens < longest {
            generation.max_tokens = Some(tokens);
            generation.min_tokens = generation.min_tokens.min(tokens);
        }
    }
}
