//! How a model writes its reasoning, its answer and its tool calls.
//!
//! A new family of models appears every month, so a format is data: a [`ReplyFormat`]. It is found by trying
//! the chat template, or is one of the few in `named`. `parse` reads any format, and `write` writes any.
//!
//! The texts in a description are markers. A marker may have holes, such as `{name}`; `marker` lists them.

pub(crate) mod marker;
pub(crate) mod named;
pub(crate) mod parse;
mod write;

use std::sync::Arc;

use self::parse::CompiledFormat;

/// All the markers that a model may write in a reply.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ReplyFormat {
    pub(crate) reasoning: Option<ReasoningMarkers>,
    pub(crate) answer: AnswerMarkers,
    /// The model's own way to write calls, and then any others that are read too.
    pub(crate) calls: Vec<CallSyntax>,
    /// Markers that frame the parts of a reply, and say nothing themselves.
    pub(crate) framing: Vec<String>,
}

impl ReplyFormat {
    /// Whether reasoning is a message of its own, which ends as any other does.
    pub(crate) fn reasons_in_a_message(&self) -> bool {
        self.reasoning.as_ref().is_some_and(|markers| self.framing.contains(&markers.close))
    }
}

/// The text that a model writes before and after its reasoning.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ReasoningMarkers {
    pub(crate) open: String,
    /// Other spellings of `open`, which are only read.
    pub(crate) other_opens: Vec<String>,
    /// Markers that open a message to one of the model's built-in tools. It ends as reasoning does, and is
    /// dropped, since nothing here runs such tools.
    pub(crate) builtin_opens: Vec<String>,
    pub(crate) close: String,
    /// What the model writes between the closing marker and the next part of its reply.
    pub(crate) gap: String,
}

impl ReasoningMarkers {
    pub(crate) fn new(open: &str, close: &str, gap: &str) -> Self {
        Self { open: open.into(), close: close.into(), gap: gap.into(), ..Self::default() }
    }
}

/// The text that a model writes around its answer. Most write none.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct AnswerMarkers {
    pub(crate) open: String,
    /// Other spellings of `open`, which are only read.
    pub(crate) other_opens: Vec<String>,
    pub(crate) close: String,
    /// Whether calls come after an answer even when that is empty.
    pub(crate) precedes_calls: bool,
    /// The model writes these markers only when reasoning is switched on.
    pub(crate) needs_thinking: bool,
}

/// One way to write calls: `opening`, then `head`, the arguments and `tail` for each call, then `closing`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct CallSyntax {
    pub(crate) opening: String,
    /// It holds the tool's name.
    pub(crate) head: String,
    pub(crate) arguments: ArgumentStyle,
    pub(crate) tail: String,
    /// What stands between two calls. `None` if a turn has only one.
    pub(crate) separator: Option<String>,
    pub(crate) closing: String,
    /// The `{index}` of a turn's first call.
    pub(crate) first_index: usize,
}

/// How the arguments of a call are written.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum ArgumentStyle {
    #[default]
    Json,
    Literal(LiteralStyle),
    Tagged(TaggedStyle),
}

/// Arguments as Python's `(key='value')`, or as an object with a quoting of its own.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LiteralStyle {
    pub(crate) is_python: bool,
    pub(crate) quote: String,
    /// Whether a backslash escapes the next character in a string that is a whole argument.
    pub(crate) has_escapes: bool,
}

/// Arguments as bare values between markers. Only the tool's schema, or a `{type}`, tells `4` from `"4"`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TaggedStyle {
    /// It holds the `{key}`. White space at its end is padding, and no part of the value.
    pub(crate) open: String,
    /// White space at its start is padding.
    pub(crate) close: String,
    pub(crate) separator: String,
    /// The `{type}` that is written for each type of JSON Schema.
    pub(crate) type_words: Vec<(&'static str, String)>,
    /// What may enclose a string that has markup in it, as CDATA does.
    pub(crate) wrapper: Option<(String, String)>,
    /// `None` if lists and objects are written as JSON or Python.
    pub(crate) nested: Option<NestedStyle>,
}

/// Lists and objects within a tagged value, with markers around each item and member.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NestedStyle {
    pub(crate) open: String,
    pub(crate) close: String,
    /// The `{key}` of a list's items.
    pub(crate) item_key: String,
}

impl ArgumentStyle {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Json => "JSON",
            Self::Literal(LiteralStyle { is_python: true, .. }) => "Python",
            Self::Literal(_) => "specially quoted",
            Self::Tagged(_) => "tagged",
        }
    }
}

/// The state in which a rendered prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReplyStart {
    /// It may open a thought, but is not expected to.
    Free,
    WillThink,
    Thinking,
    /// The prompt has written the marker that opens an answer.
    AnswerOpened,
    /// In the middle of its answer.
    Answering,
}

/// The format of one reply, and where the reply starts in it.
#[derive(Clone)]
pub(crate) struct OutputSyntax {
    pub(crate) format: Arc<CompiledFormat>,
    pub(crate) start: ReplyStart,
}
