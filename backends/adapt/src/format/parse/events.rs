//! What the parser finds, and the queue in which its readers leave that.

use std::collections::VecDeque;

/// What the parser has found in the text.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ParseEvent {
    Reasoning(String),
    ThoughtEnd,
    /// Content begins, or begins again after a call.
    Answer,
    Content(String),
    Call(String),
    /// The argument with this name begins in the next `Arguments`.
    Key(String),
    /// The arguments cannot be read from here on, and are passed on as they were written.
    Malformed,
    /// A piece of the arguments, as JSON.
    Arguments(String),
    CallEnd,
}

#[derive(Clone, Default)]
pub(super) struct EventQueue(pub(super) VecDeque<ParseEvent>);

impl EventQueue {
    pub(super) fn push(&mut self, event: ParseEvent) {
        self.0.push_back(event);
    }

    pub(super) fn text(&mut self, kind: fn(String) -> ParseEvent, text: &str) {
        if !text.is_empty() {
            self.push(kind(text.into()));
        }
    }

    pub(super) fn arguments(&mut self, json: &str) {
        match self.0.back_mut() {
            Some(ParseEvent::Arguments(earlier)) => earlier.push_str(json),
            _ => self.text(ParseEvent::Arguments, json),
        }
    }
}

/// `text` as it stands between the quotes of a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}
