//! The one stream of events that every wire API encodes from, whichever engine made the reply.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;

use crate::{Error, Signature};

/// Ends with [`Event::Done`] or with an error. Dropping it cancels the work.
pub type Events = BoxStream<'static, Result<Event, Error>>;

/// The events that the policies let through. Like [`Events`], it ends with `Done` or with an error.
pub type MeteredEvents = BoxStream<'static, Result<MeteredEvent, Error>>;

/// An event on its way to the caller, with the reply's usage up to and including it.
#[derive(Debug)]
pub struct MeteredEvent {
    pub event: Event,
    pub usage: Usage,
}

/// A request that a backend has accepted.
pub struct Reply {
    pub backend: Arc<str>,
    pub events: Events,
    pub delays: Delays,
}

/// How long a request spent in the gateway before a backend got it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delays {
    pub preparing: Duration,
    pub queueing: Duration,
}

/// One step of a reply.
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
    /// `tokens` of those that `Text` events have counted were reasoning. The text may be empty.
    Reasoning {
        choice: usize,
        text: String,
        tokens: usize,
    },
    /// Opens a tool call, and closes the one before it.
    Call {
        choice: usize,
        id: String,
        name: String,
        signature: Option<Box<Signature>>,
    },
    /// A piece of the open call's arguments.
    Arguments {
        choice: usize,
        text: String,
    },
    /// For a request that sets `token_events`: each token, even the end token and those of a stop string.
    /// `text` is the characters that it completes.
    Token {
        choice: usize,
        token: Box<TokenLogprobs>,
        text: String,
        is_last: bool,
    },
    /// An embedding, or one score, for each prompt.
    Vectors(Vec<Vec<f32>>),
    Tokenized(Box<Tokenized>),
    Finished {
        choice: usize,
        reason: FinishReason,
    },
    /// Where an engine tells its counts only at the end, those of earlier events were estimates. These
    /// are the whole reply's, and replace them.
    Counted(Usage),
    Done,
}

impl Event {
    pub fn choice(&self) -> Option<usize> {
        match self {
            Self::Text { choice, .. }
            | Self::Reasoning { choice, .. }
            | Self::Call { choice, .. }
            | Self::Arguments { choice, .. }
            | Self::Token { choice, .. }
            | Self::Finished { choice, .. } => Some(*choice),
            Self::Prefilled { .. }
            | Self::Vectors(_)
            | Self::Tokenized(_)
            | Self::Counted(_)
            | Self::Done => None,
        }
    }
}

/// Why a choice ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    /// The index into the request's stop strings. Without `exact_stops`, such an end may be reported as `Stop`.
    StopString(usize),
    ToolCalls,
    Length,
    /// A policy or a hosted API withheld the rest.
    ContentFilter,
}

/// A token with its log probability, and the likeliest alternatives.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub id: Option<u32>,
    pub is_special: bool,
    pub bytes: Vec<u8>,
    /// Characters of the choice's text before this token.
    pub offset: usize,
    /// `None` for the first token of a prompt, which nothing predicts.
    pub logprob: Option<f32>,
    pub top: Vec<Logprob>,
}

/// An alternative to a token, with its log probability.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    pub id: Option<u32>,
    pub is_special: bool,
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

/// A prompt as the model reads it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tokenized {
    pub text: String,
    pub ids: Vec<u32>,
    /// The bytes of `text` that each id stands for.
    pub spans: Vec<Range<usize>>,
}

/// The tokens that a request has used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    /// Among the output's.
    pub reasoning_tokens: usize,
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
            Event::Reasoning { tokens, .. } => self.reasoning_tokens += tokens,
            _ => {}
        }
    }
}
