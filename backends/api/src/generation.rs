//! What goes to an engine for one sequence, and what comes back.

use std::sync::Arc;

use futures::stream::BoxStream;
use serde_json::{Map, Value};

use crate::{
    Capabilities, Constraint, Conversation, Error, FinishReason, Level, PromptImage, Sampling, Signature,
};

/// A prompt as an engine is sent it, at one of the three [`Level`]s.
#[derive(Clone, Debug)]
pub enum Input {
    Tokens(Arc<[u32]>),
    /// The engine parses its control tokens, and adds the tokenizer's usual BOS.
    Text(Arc<str>),
    Chat(Arc<Conversation>),
}

impl Input {
    pub fn level(&self) -> Level {
        match self {
            Self::Tokens(_) => Level::Tokens,
            Self::Text(_) => Level::Text,
            Self::Chat(_) => Level::Chat,
        }
    }
}

/// One sequence to generate. It fits its `capabilities`, and is cheap to clone.
#[derive(Clone, Debug)]
pub struct Generation {
    pub capabilities: Arc<Capabilities>,
    pub adapter: Option<Arc<str>>,
    pub input: Input,
    /// Those among the tokens of `input`.
    pub images: Arc<[PromptImage]>,
    /// `None`, the rest of the context, is for a prompt that only the engine can count.
    pub max_tokens: Option<usize>,
    pub min_tokens: usize,
    pub sampling: Sampling,
    pub typical_p: Option<f64>,
    pub seed: Option<u64>,
    pub logit_bias: Arc<[(u32, f64)]>,
    /// Empty where the model has no tokenizer. The caller ends the sequence at one, if the engine does not.
    pub end_tokens: Arc<[u32]>,
    /// No end token may be drawn.
    pub ignore_eos: bool,
    /// These end it too, whatever `ignore_eos` says.
    pub stop_tokens: Arc<[u32]>,
    /// The caller looks for these itself. An engine that stops at them still tells its counts.
    pub stop_hints: Arc<[String]>,
    /// It binds the output from its first token.
    pub constraint: Option<Constraint>,
    /// The caller reads special tokens, so an engine that gives only text is to spell them.
    pub keep_special_tokens: bool,
    pub logprobs: Option<u8>,
    pub prompt_logprobs: bool,
    pub cache_salt: Arc<str>,
    /// False if an engine without cache salts may have another caller's prompt cached, and is not to use that.
    pub may_use_cache: bool,
    pub trace: Option<Arc<crate::Trace>>,
    pub id: Option<crate::JobId>,
    pub forwarded: Arc<Map<String, Value>>,
}

impl Generation {
    /// A job with no limit, and with every setting neutral.
    pub fn new(capabilities: Arc<Capabilities>, input: Input) -> Self {
        Self {
            capabilities,
            adapter: None,
            input,
            images: Arc::default(),
            max_tokens: None,
            min_tokens: 0,
            sampling: Sampling::default(),
            typical_p: None,
            seed: None,
            logit_bias: [].into(),
            end_tokens: [].into(),
            ignore_eos: false,
            stop_tokens: [].into(),
            stop_hints: [].into(),
            constraint: None,
            keep_special_tokens: false,
            logprobs: None,
            prompt_logprobs: false,
            cache_salt: "".into(),
            may_use_cache: true,
            trace: None,
            id: None,
            forwarded: Arc::default(),
        }
    }

    /// Every id that ends the sequence.
    pub fn ending_tokens(&self) -> impl Iterator<Item = u32> {
        let end_tokens: &[u32] = if self.ignore_eos { &[] } else { &self.end_tokens };
        self.stop_tokens.iter().chain(end_tokens).copied()
    }
}

/// Starts with [`Output::Prefilled`], and ends with [`Output::Finished`] or with an error. One that
/// just closes has failed. Dropping it cancels the job.
pub type Outputs = BoxStream<'static, Result<Output, Error>>;

/// One step of what an engine yields for one sequence, before `adapt` makes events of it.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// `scores`, if asked for, has every token of the prompt but the first.
    Prefilled {
        cached_tokens: usize,
        scores: Vec<Scores>,
    },
    /// The engine is at work, and has nothing to show yet.
    Progress,
    Token(Token),
    /// One token or more: the engine does not say. `scores` has each with what it spells.
    Text {
        text: String,
        scores: Vec<(Vec<u8>, Scores)>,
    },
    Reasoning(String),
    Call(ToolCallDelta),
    /// The sequence's totals. They may come before its last tokens.
    Counted(Counts),
    /// Ends the stream, like `Finished`: the engine gave up by a rule of its own, and may be asked for the rest.
    /// Where that cannot be right, the sequence ends with this error, or with none as if at its length.
    Interrupted(Option<Error>),
    Finished(FinishReason),
}

/// A piece of a tool call, from an engine that parses them itself. Engines number and name them unreliably.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCallDelta {
    pub index: Option<usize>,
    pub id: String,
    pub name: String,
    pub arguments: String,
    /// It counts only in the piece that opens a call.
    pub signature: Option<Box<Signature>>,
}

/// Usually one token; several where the engine does not report each.
#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub count: usize,
    /// Of the last token, as are the scores.
    pub id: Option<u32>,
    /// `None` leaves it to the tokenizer to spell the id.
    pub bytes: Option<Vec<u8>>,
    pub scores: Option<Scores>,
}

impl Token {
    pub fn of_id(id: u32, scores: Option<Scores>) -> Self {
        Self { count: 1, id: Some(id), bytes: None, scores }
    }
}

/// The token counts that an engine reports for a sequence. `None` is a count that it did not give.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub prompt: Option<usize>,
    pub cached: Option<usize>,
    pub output: Option<usize>,
    pub reasoning: Option<usize>,
}

/// The model's own logprobs at one position, before any sampling setting.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    pub logprob: f32,
    /// The likeliest first.
    pub top: Vec<Alternative>,
}

/// The tokenizer spells the id, if there are both.
#[derive(Clone, Debug, PartialEq)]
pub struct Alternative {
    pub id: Option<u32>,
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

impl Alternative {
    pub fn of_id(id: u32, logprob: f32) -> Self {
        Self { id: Some(id), bytes: Vec::new(), logprob }
    }
}
