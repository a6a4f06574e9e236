//! Separates a model's text into reasoning, content and tool calls while it streams. The result does not
//! depend on how the text is split into pieces.

mod harmony;
mod json;
#[cfg(test)]
mod tests;
mod xml;

use std::collections::VecDeque;
use std::sync::Arc;

pub(crate) use self::json::JsonScanner;
use crate::preprocess::constraints::Tool;
use crate::preprocess::syntax::{CallFormat, FUNCTION, OutputSyntax, ReplyStart};

/// The most white space beside a mark that is taken for part of it.
const BLANKS: usize = 64;
/// The most that comes before a call's name is known, unless its arguments do.
const HEAD_BYTES: usize = 512;

/// What the parser has found in the text.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ParseEvent {
    Reasoning(String),
    ThoughtEnd,
    /// Content begins, or begins again after a call.
    Answer,
    Content(String),
    Call(String),
    Arguments(String),
    CallEnd,
}

/// Which part of a reply the parser is in.
#[derive(Clone, Debug)]
enum State {
    /// Where a thought may open.
    Start,
    Thought {
        is_begun: bool,
    },
    /// Before the answer, or after a call. Here a call may be bare JSON.
    Lead {
        skips_blanks: bool,
    },
    Text,
    CallHead(json::CallHead),
    Arguments(JsonScanner),
    /// The rest of the object that held the arguments.
    Tail(JsonScanner),
    Xml(xml::Call),
    Header,
    Message(harmony::Channel),
}

/// A streaming parser for one choice. It holds back text that may be the start of a marker.
#[derive(Clone)]
pub(crate) struct Parser {
    syntax: OutputSyntax,
    /// Empty if the model may call none.
    tools: Arc<[Tool]>,
    state: State,
    held: String,
    ready: VecDeque<ParseEvent>,
    /// The number of bytes that the last `Call` or `Answer` event consumed.
    undo: usize,
    has_called: bool,
}

impl Parser {
    pub(crate) fn new(syntax: OutputSyntax, tools: Arc<[Tool]>) -> Self {
        let state = match (syntax.format, syntax.opening) {
            (CallFormat::Harmony, ReplyStart::Answering) => State::Message(harmony::Channel::Final),
            (CallFormat::Harmony, ReplyStart::Thinking) => State::Message(harmony::Channel::Analysis),
            (CallFormat::Harmony, _) => State::Header,
            (_, ReplyStart::Answering) => State::Text,
            (_, ReplyStart::Thinking) => State::Thought { is_begun: false },
            _ => State::Start,
        };
        Self { syntax, tools, state, held: String::new(), ready: VecDeque::new(), undo: 0, has_called: false }
    }

    pub(crate) fn push(&mut self, text: &str) {
        self.held.push_str(text);
    }

    /// `None` until more is pushed.
    pub(crate) fn next(&mut self) -> Option<ParseEvent> {
        while self.ready.is_empty() && self.step() {}
        self.ready.pop_front()
    }

    pub(crate) fn is_thinking(&self) -> bool {
        matches!(self.state, State::Thought { .. } | State::Message(harmony::Channel::Analysis))
    }

    /// Discards the text that is held, and the text of a `Call` or `Answer` event that was just returned.
    /// Returns the number of bytes discarded. Text that is pushed next is parsed as if it followed a call.
    pub(crate) fn abandon(&mut self) -> usize {
        self.ready.clear();
        self.state = State::Lead { skips_blanks: true };
        self.has_called = true;
        std::mem::take(&mut self.held).len() + std::mem::take(&mut self.undo)
    }

    /// Gives out what was held for a mark that never came. `is_whole` says that the model chose to end.
    pub(crate) fn end(&mut self, is_whole: bool) {
        let rest = std::mem::take(&mut self.held);
        match std::mem::replace(&mut self.state, State::Text) {
            State::Thought { .. } | State::Message(harmony::Channel::Analysis) => {
                self.give(ParseEvent::Reasoning, rest.trim_ascii_end().into())
            }
            State::Message(harmony::Channel::Call) => self.give(ParseEvent::Arguments, rest),
            State::Xml(call) if is_whole => self.give(ParseEvent::Arguments, call.close(&rest)),
            State::Arguments(_) | State::Tail(_) | State::Xml(_) => {}
            State::Header if rest.contains("<|") => {}
            State::Lead { .. } if self.has_called => {}
            _ => self.give(ParseEvent::Content, rest),
        }
    }

    /// Returns whether there may be more to do.
    fn step(&mut self) -> bool {
        self.undo = 0;
        match std::mem::replace(&mut self.state, State::Text) {
            State::Start => self.start(),
            State::Thought { is_begun } => self.thought(is_begun),
            State::Lead { skips_blanks } => self.lead(skips_blanks),
            State::Text => self.text(),
            State::CallHead(head) => self.head(head),
            State::Arguments(scanner) => self.arguments(scanner),
            State::Tail(scanner) => self.tail(scanner),
            State::Xml(call) => self.parameters(call),
            State::Header => self.header(),
            State::Message(channel) => self.message(channel),
        }
    }

    fn start(&mut self) -> bool {
        let blanks = self.leading_blanks();
        let open = self.syntax.thought.map(|thought| thought.open);
        match begins(&self.held[blanks..], open.as_slice()) {
            Found::Whole(_, mark) => {
                self.take(blanks + mark.len());
                self.go(State::Thought { is_begun: false })
            }
            Found::Partial(_) => self.wait(State::Start),
            Found::Nothing => self.go(State::Lead { skips_blanks: false }),
        }
    }

    fn thought(&mut self, is_begun: bool) -> bool {
        if !is_begun {
            self.skip_blanks();
        }
        let is_begun = is_begun || !self.held.is_empty();
        let close = self.syntax.thought.map(|thought| thought.close);
        let Some((blanks, mark)) = self.give_until(ParseEvent::Reasoning, close.as_slice()) else {
            return self.wait(State::Thought { is_begun });
        };
        self.take(blanks + mark.len());
        self.ready.push_back(ParseEvent::ThoughtEnd);
        self.go(State::Lead { skips_blanks: true })
    }

    fn lead(&mut self, skips_blanks: bool) -> bool {
        if skips_blanks {
            self.skip_blanks();
        }
        let format = self.syntax.format;
        let blanks = self.leading_blanks();
        let rest = &self.held[blanks..];
        let glue = if self.has_called { format.glue() } else { &[] };
        let may_be_bare = !self.tools.is_empty() && (format == CallFormat::Llama3 || self.has_called);
        match [begins(rest, self.openers()), begins(rest, glue)] {
            _ if rest.is_empty() => self.wait(State::Lead { skips_blanks }),
            [Found::Whole(_, mark), _] => self.open(blanks, mark),
            [_, Found::Whole(_, mark)] => {
                self.take(mark.len());
                self.go(State::Lead { skips_blanks })
            }
            [Found::Partial(_), _] | [_, Found::Partial(_)] => self.wait(State::Lead { skips_blanks }),
            _ if may_be_bare && rest.starts_with('{') => {
                self.go(State::CallHead(json::CallHead::bare(blanks)))
            }
            _ => self.answer(0),
        }
    }

    fn text(&mut self) -> bool {
        match self.give_until(ParseEvent::Content, self.openers()) {
            Some((blanks, mark)) => self.open(blanks, mark),
            None => self.wait(State::Text),
        }
    }

    fn open(&mut self, at: usize, opener: &str) -> bool {
        let opened = at + opener.len();
        self.go(State::CallHead(json::CallHead::after(opened, if opener == FUNCTION { at } else { opened })))
    }

    /// What is held is content after all: its first `bytes` without being looked at again.
    fn answer(&mut self, bytes: usize) -> bool {
        self.ready.push_back(ParseEvent::Answer);
        let text = self.take(bytes);
        self.give(ParseEvent::Content, text);
        self.undo = bytes;
        self.go(State::Text)
    }

    /// A call that starts at `start` of what is held, and whose head ends at `end`.
    fn call(&mut self, name: String, start: usize, end: usize, state: State) -> bool {
        self.take(end);
        self.ready.push_back(ParseEvent::Call(name));
        self.undo = end - start;
        self.has_called = true;
        self.go(state)
    }

    fn openers(&self) -> &'static [&'static str] {
        if self.tools.is_empty() { &[] } else { self.syntax.format.openers() }
    }

    /// Gives out all that is before the first of `marks` and the blanks that lead up to it. If one is there,
    /// returns it, after the bytes of those blanks.
    fn give_until(
        &mut self,
        kind: fn(String) -> ParseEvent,
        marks: &[&'static str],
    ) -> Option<(usize, &'static str)> {
        let (at, mark) = find(&self.held, marks).place(self.held.len());
        let blanks = self.held[..at].bytes().rev().take(BLANKS).take_while(u8::is_ascii_whitespace).count();
        let blanks = if marks.is_empty() { 0 } else { blanks };
        let text = self.take(at - blanks);
        self.give(kind, text);
        mark.map(|mark| (blanks, mark))
    }

    fn give(&mut self, kind: fn(String) -> ParseEvent, text: String) {
        if !text.is_empty() {
            self.ready.push_back(kind(text));
        }
    }

    fn take(&mut self, bytes: usize) -> String {
        self.held.drain(..bytes).collect()
    }

    fn leading_blanks(&self) -> usize {
        self.held.bytes().take(BLANKS).take_while(u8::is_ascii_whitespace).count()
    }

    fn skip_blanks(&mut self) {
        self.take(self.held.len() - self.held.trim_ascii_start().len());
    }

    /// Enters `state`, and tells the caller to keep parsing.
    fn go(&mut self, state: State) -> bool {
        self.state = state;
        true
    }

    /// Enters `state`, and tells the caller that more text is needed.
    fn wait(&mut self, state: State) -> bool {
        self.state = state;
        false
    }
}

/// The result of searching a text for markers.
#[derive(Clone, Copy)]
enum Found {
    Whole(usize, &'static str),
    /// The text ends in what may become one.
    Partial(usize),
    Nothing,
}

impl Found {
    /// Where the text stops being safe to give out, and the mark if one is there.
    fn place(self, length: usize) -> (usize, Option<&'static str>) {
        match self {
            Self::Whole(at, mark) => (at, Some(mark)),
            Self::Partial(at) => (at, None),
            Self::Nothing => (length, None),
        }
    }
}

fn begins(text: &str, marks: &[&'static str]) -> Found {
    match marks.iter().find(|mark| text.starts_with(**mark)) {
        Some(mark) => Found::Whole(0, mark),
        None if marks.iter().any(|mark| mark.starts_with(text)) => Found::Partial(0),
        None => Found::Nothing,
    }
}

fn find(text: &str, marks: &[&'static str]) -> Found {
    let found = text.char_indices().find_map(|(at, _)| match begins(&text[at..], marks) {
        Found::Whole(_, mark) => Some(Found::Whole(at, mark)),
        Found::Partial(_) => Some(Found::Partial(at)),
        Found::Nothing => None,
    });
    found.unwrap_or(Found::Nothing)
}
