use std::sync::Arc;

use futures::stream::BoxStream;

use crate::Error;

/// Ends with [`Event::Done`] or with an error. Dropping it cancels the work.
pub type Events = BoxStream<'static, Result<Event, Error>>;

/// A request that a backend has accepted.
pub struct Reply {
    pub backend: Arc<str>,
    pub events: Events,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Once for each prompt, however many choices it has.
    Prefilled {
        prompt_tokens: usize,
        cached_tokens: usize,
    },
    /// `tokens` were generated. Their text may come in a later event, or never.
    Text {
        choice: usize,
        text: String,
        tokens: usize,
        logprobs: Vec<TokenLogprobs>,
    },
    /// What an engine at chat level set apart from the text. A `Text` event counts its tokens.
    Reasoning {
        choice: usize,
        text: String,
    },
    Finished {
        choice: usize,
        reason: FinishReason,
    },
    /// Where an engine tells its counts only at the end, those of earlier events were estimates. These
    /// are the whole reply's, and replace them.
    Counted(Usage),
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    Length,
    /// A hosted API withheld the rest.
    ContentFilter,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub bytes: Vec<u8>,
    /// Characters of the choice's text before this token.
    pub offset: usize,
    /// `None` for the first token of a prompt, which nothing predicts.
    pub logprob: Option<f32>,
    pub top: Vec<Logprob>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
}

impl Usage {
    pub fn count(&mut self, event: &Event) {
        match event {
            Event::Prefilled { prompt_tokens, cached_tokens } => {
                self.prompt_tokens += prompt_tokens;
                self.cached_tokens += cached_tokens;
            }
            Event::Text { tokens, .. } => self.output_tokens += tokens,
            Event::Counted(usage) => *self = *usage,
            Event::Reasoning { .. } | Event::Finished { .. } | Event::Done => {}
        }
    }
}
