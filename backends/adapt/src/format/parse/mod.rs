//! Separates a model's text into reasoning, content and tool calls while it streams, in whatever format a
//! description gives.
//!
//! The result does not depend on how the text is split into pieces, and the time is linear in its length: the
//! parser holds text back until it is sure, and never looks ahead further than a fixed distance.

mod calls;
mod events;
mod literal;
mod nested;
mod object;
mod reasoning;
mod rules;
mod scan;
mod tagged;
#[cfg(test)]
mod tests;
mod typing;

use std::sync::Arc;

use serde_json::Value;

use self::events::EventQueue;
pub(crate) use self::events::ParseEvent;
use self::literal::LiteralReader;
pub(crate) use self::rules::CompiledFormat;
use self::rules::{Action, RuleSet};
pub(crate) use self::scan::JsonScanner;
use self::tagged::TaggedReader;
use super::marker::{Incomplete, Input, MAX_BLANKS, is_name_byte};
use super::{OutputSyntax, ReplyStart};

/// A tool that the model may call, as the parser needs to know it.
pub(crate) struct ToolSchema {
    pub(crate) name: String,
    pub(crate) parameters: Value,
}

/// Which part of a reply the parser is in.
#[derive(Clone)]
enum State {
    /// Before the text of a part: at the start, or after a marker or a call.
    Lead,
    Reasoning {
        is_begun: bool,
    },
    /// At a call within reasoning. It is only a draft if the model goes on to close the thought and say more.
    /// So it is held, and `scanned` bytes of it are known not to close the thought.
    CallInReasoning {
        scanned: usize,
    },
    Content,
    /// At the start of a reply that may be calls without markers. It is held to its end.
    Unmarked,
    /// At a marker of `lead` bytes before a JSON object, which is held until it is whole.
    CallObject {
        syntax: usize,
        lead: usize,
        scanned: usize,
        scanner: JsonScanner,
    },
    Arguments {
        syntax: usize,
        tool: Option<usize>,
        reader: Reader,
    },
}

/// The reader of the open call's arguments.
#[derive(Clone)]
enum Reader {
    Literal(LiteralReader),
    Tagged(Box<TaggedReader>),
}

/// A marker that has been found in the text that is not yet read.
struct Found {
    action: Action,
    length: usize,
    name: String,
}

/// How much more text will come.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Open,
    /// The model ended its turn.
    Whole,
    /// A limit ended it.
    Cut,
}

/// A streaming parser for one choice.
#[derive(Clone)]
pub(crate) struct Parser {
    /// Each step takes a reference. One to the format itself would be counted in memory that all threads write.
    syntax: Arc<OutputSyntax>,
    /// Empty if the model may call none.
    tools: Arc<[ToolSchema]>,
    state: State,
    ending: Ending,
    /// The end of the text so far. All before `cursor` has been read.
    buffer: String,
    cursor: usize,
    /// The bytes of the text that came before `buffer`.
    dropped: usize,
    events: EventQueue,
    /// Where in the text the last call or answer began, and where that call's arguments did.
    part_start: Option<usize>,
    arguments_start: usize,
    /// White space beside markers. It is content only if there is content on both sides of them.
    blanks_before: String,
    blanks_after: String,
    has_marker: bool,
    has_content: bool,
    has_called: bool,
    /// The open part only ends like reasoning, and is a message to a built-in tool.
    drops_reasoning: bool,
}

impl Parser {
    pub(crate) fn new(syntax: &OutputSyntax, tools: Arc<[ToolSchema]>) -> Self {
        let state = match syntax.start {
            ReplyStart::Answering => State::Content,
            ReplyStart::Thinking => State::Reasoning { is_begun: false },
            ReplyStart::Free | ReplyStart::WillThink | ReplyStart::AnswerOpened => State::Lead,
        };
        Self {
            syntax: Arc::new(syntax.clone()),
            tools,
            state,
            ending: Ending::Open,
            buffer: String::new(),
            cursor: 0,
            dropped: 0,
            events: EventQueue::default(),
            part_start: None,
            arguments_start: 0,
            blanks_before: String::new(),
            blanks_after: String::new(),
            has_marker: false,
            has_content: false,
            has_called: false,
            drops_reasoning: false,
        }
    }

    pub(crate) fn push(&mut self, text: &str) {
        self.buffer.drain(..self.cursor);
        self.dropped += std::mem::take(&mut self.cursor);
        self.buffer.push_str(text);
        self.ending = Ending::Open;
    }

    /// Says that the text has ended, so that what was held for a marker is given out. `is_whole` says that the
    /// model chose to end.
    pub(crate) fn end(&mut self, is_whole: bool) {
        self.ending = if is_whole { Ending::Whole } else { Ending::Cut };
    }

    /// `None` until more is pushed.
    pub(crate) fn next(&mut self) -> Option<ParseEvent> {
        while self.events.0.is_empty() && self.step().is_ok() {}
        self.events.0.pop_front()
    }

    pub(crate) fn is_thinking(&self) -> bool {
        matches!(self.state, State::Reasoning { .. } | State::CallInReasoning { .. })
    }

    /// Whether the text is within what is, or may turn out to be, a call.
    pub(crate) fn is_in_call(&self) -> bool {
        !matches!(self.state, State::Lead | State::Reasoning { .. } | State::Content)
    }

    /// Whether the text may still open with reasoning, or is within that.
    pub(crate) fn may_reason(&self) -> bool {
        self.syntax.format.description.reasoning.is_some() && self.is_before_answer()
    }

    pub(crate) fn is_before_answer(&self) -> bool {
        matches!(self.state, State::Lead) || self.is_thinking()
    }

    /// Reads on without events, until the answer or a call begins. Returns how many bytes of the whole text are
    /// known to come before that: reasoning, markers, and the white space after them.
    pub(crate) fn skip_to_answer(&mut self) -> usize {
        let mut is_stuck = false;
        loop {
            let text = self.input().text;
            let before = match self.state {
                State::Lead if self.has_marker => {
                    self.position() + text.len() - text.trim_ascii_start().len()
                }
                State::Lead => 0,
                _ => self.position(),
            };
            if is_stuck {
                return before;
            }
            is_stuck = self.step().is_err();
            self.events = EventQueue::default();
            if !self.is_before_answer() {
                return before;
            }
        }
    }

    /// Goes on as if a thought had just been closed. The engine has taken it out of the text.
    pub(crate) fn note_reasoning(&mut self) {
        self.has_marker = true;
    }

    /// Discards the text that is held, and that of a `Call` or `Answer` event that was just returned. Returns
    /// the number of bytes discarded.
    pub(crate) fn abandon(&mut self) -> usize {
        let start = self.part_start.take().unwrap_or(self.position());
        self.discard_from(start)
    }

    /// Discards the arguments of the last call, and all after them. Returns the number of bytes discarded.
    pub(crate) fn abandon_arguments(&mut self) -> usize {
        self.discard_from(self.arguments_start)
    }

    /// Goes on as if the head of a call to this tool had just been read.
    pub(crate) fn enter_call(&mut self, name: &str) {
        self.begin_call(0, name.into(), 0);
    }

    /// Goes on as if a whole call had just been read.
    pub(crate) fn leave_call(&mut self) {
        self.has_called = true;
        self.state = State::Lead;
    }

    fn discard_from(&mut self, start: usize) -> usize {
        self.cursor = self.buffer.len();
        self.events = EventQueue::default();
        self.state = State::Lead;
        self.ending = Ending::Open;
        self.part_start = None;
        self.has_marker = true;
        self.position().saturating_sub(start)
    }

    fn position(&self) -> usize {
        self.dropped + self.cursor
    }

    fn input(&self) -> Input<'_> {
        // In a text that was cut, the start of a marker stays just that.
        Input { text: &self.buffer[self.cursor..], is_final: self.ending == Ending::Whole }
    }

    fn tool(&self, name: &str) -> Option<usize> {
        self.tools.iter().position(|tool| tool.name == name)
    }

    fn give(&mut self, kind: fn(String) -> ParseEvent, bytes: usize) {
        if !(self.drops_reasoning && self.is_thinking()) {
            self.events.text(kind, &self.buffer[self.cursor..][..bytes]);
        }
        self.cursor += bytes;
    }

    /// Reads a little. An error means that nothing more can be read of the text so far.
    fn step(&mut self) -> Result<(), Incomplete> {
        let syntax = self.syntax.clone();
        let format = &syntax.format;
        let rules = format.rules(!self.tools.is_empty());
        match self.state {
            State::Lead => self.lead(if self.has_called { &rules.after_call } else { &rules.lead }),
            State::Reasoning { is_begun } => self.reasoning(&rules.reasoning, is_begun),
            State::CallInReasoning { scanned } => self.call_in_reasoning(scanned),
            State::Content => self.content(&rules.content),
            State::Unmarked => self.unmarked(),
            State::CallObject { syntax, lead, scanned, scanner } => {
                self.call_object(syntax, lead, scanned, scanner)
            }
            State::Arguments { .. } => self.arguments(),
        }
    }

    /// The marker that stands `at` bytes into the unread text.
    fn marker_at(&self, rules: &RuleSet, at: usize) -> Result<Option<Found>, Incomplete> {
        let input = self.input().after(at);
        let is_offered = |name: &str| self.tool(name).is_some();
        let found = match rules.find(input, is_offered) {
            Err(Incomplete) if self.ending == Ending::Cut => {
                match rules.find(Input { is_final: true, ..input }, is_offered)? {
                    None | Some((Action::Skip, _)) if self.is_start_of_marker(rules, input.text) => {
                        return Ok(Some(Found {
                            action: Action::Skip,
                            length: input.text.len(),
                            name: String::new(),
                        }));
                    }
                    found => found,
                }
            }
            found => found?,
        };
        Ok(found.map(|(action, found)| Found { action, length: found.length, name: found.name.into() }))
    }

    /// Whether `rest`, which a limit has cut off within a pattern, is to be dropped as part of a marker. A word
    /// or a lone bracket is more likely content, unless it comes just after another marker.
    fn is_start_of_marker(&self, rules: &RuleSet, rest: &str) -> bool {
        let follows_marker = self.has_marker && matches!(self.state, State::Lead);
        let is_word = rest.trim_end().bytes().all(is_name_byte);
        (rest.len() > 1 && !is_word)
            || (follows_marker
                && (self.has_called || rest.bytes().take(1).any(|byte| rules.may_start_with(byte))))
    }

    /// Gives out the text before the next marker that `counts`, less the blanks that lead up to it. Returns the
    /// length of those blanks, and the marker.
    fn give_until_marker(
        &mut self,
        kind: fn(String) -> ParseEvent,
        rules: &RuleSet,
        counts: impl Fn(&Self, &Found) -> bool,
    ) -> Result<(usize, Found), Incomplete> {
        let text = self.input().text;
        let mut candidates = text.bytes().enumerate().filter(|(_, byte)| rules.may_start_with(*byte));
        let next = candidates.find_map(|(at, _)| match self.marker_at(rules, at) {
            Ok(Some(found)) if counts(self, &found) => Some((at, Ok(found))),
            Ok(_) => None,
            Err(Incomplete) => Some((at, Err(Incomplete))),
        });
        let (at, found) = next.unwrap_or((text.len(), Err(Incomplete)));
        let blanks = text[..at].bytes().rev().take(MAX_BLANKS).take_while(u8::is_ascii_whitespace).count();
        let blanks = if rules.is_empty() { 0 } else { blanks };
        self.give(kind, at - blanks);
        Ok((blanks, found?))
    }

    fn lead(&mut self, rules: &RuleSet) -> Result<(), Incomplete> {
        let text = &self.buffer[self.cursor..];
        let blanks = text.len() - text.trim_ascii_start().len();
        self.blanks_after += &text[..blanks];
        self.cursor += blanks;
        if self.input().text.is_empty() {
            if self.ending != Ending::Open && !self.has_marker {
                self.events.text(ParseEvent::Content, &std::mem::take(&mut self.blanks_after));
            }
            return Err(Incomplete);
        }
        // An answer's marker may be an ordinary word, and the answer begin with that word too.
        let is_repeated = |found: &Found| found.action == Action::OpenAnswer && self.part_start.is_some();
        if let Some(found) = self.marker_at(rules, 0)?.filter(|found| !is_repeated(found)) {
            self.follow(found);
            return Ok(());
        }
        // A model that has marked its text as the answer has not forgotten its markers.
        let is_marked_answer = self.part_start.is_some();
        let may_be_all = !self.tools.is_empty() && !self.has_content && !self.has_called && !is_marked_answer;
        let input = Input { is_final: self.ending != Ending::Open, ..self.input() };
        if may_be_all && object::may_be_unmarked(input, |name| self.tool(name).is_some())? {
            self.state = State::Unmarked;
        } else {
            self.begin_content(0);
        }
        Ok(())
    }

    /// Acts on the marker at the cursor.
    fn follow(&mut self, Found { action, length, name }: Found) {
        self.state = State::Lead;
        match action {
            Action::Call(syntax) => self.begin_call(syntax, name, length),
            Action::CallObject(syntax) => {
                self.state = State::CallObject {
                    syntax,
                    lead: length,
                    scanned: length,
                    scanner: JsonScanner::default(),
                };
                return;
            }
            Action::OpenReasoning
            | Action::OpenBuiltinCall
            | Action::CloseReasoning
            | Action::OpenAnswer
            | Action::Skip => {
                self.part_start = (action == Action::OpenAnswer).then_some(self.position());
                self.cursor += length;
                self.drops_reasoning = action == Action::OpenBuiltinCall;
                if matches!(action, Action::OpenReasoning | Action::OpenBuiltinCall) {
                    self.state = State::Reasoning { is_begun: false };
                }
            }
        }
        self.has_marker = true;
        self.blanks_after.clear();
    }

    /// The first `bytes` of the unread text are content, whatever they look like.
    fn begin_content(&mut self, bytes: usize) {
        let before = std::mem::take(&mut self.blanks_before);
        let after = std::mem::take(&mut self.blanks_after);
        let blanks = if self.has_content || !self.has_marker { before + &after } else { String::new() };
        self.part_start = self.part_start.or(Some(if self.has_marker { self.position() } else { 0 }));
        self.events.push(ParseEvent::Answer);
        self.events.text(ParseEvent::Content, &blanks);
        self.give(ParseEvent::Content, bytes);
        self.has_content = true;
        self.state = State::Content;
    }

    fn content(&mut self, rules: &RuleSet) -> Result<(), Incomplete> {
        self.part_start = None;
        self.has_content = true;
        let Ok((blanks, found)) = self.give_until_marker(ParseEvent::Content, rules, |_, _| true) else {
            if self.ending != Ending::Open {
                self.give(ParseEvent::Content, self.input().text.len());
            }
            return Err(Incomplete);
        };
        self.blanks_before = self.input().text[..blanks].to_owned();
        self.cursor += blanks;
        self.follow(found);
        Ok(())
    }
}
