//! gpt-oss's replies: messages, each with a header that names its channel and perhaps a recipient.

use super::{HEAD_BYTES, ParseEvent, Parser, State, find};
use crate::preprocess::syntax::{MESSAGE, MESSAGE_ENDS, START};

/// What a Harmony message holds: reasoning, the answer, or a tool call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Channel {
    Analysis,
    Final,
    Call,
}

impl Parser {
    pub(super) fn header(&mut self) -> bool {
        let window = &self.held[..self.held.floor_char_boundary(HEAD_BYTES)];
        let Some((header, _)) = window.split_once(MESSAGE) else {
            if self.held.len() < HEAD_BYTES {
                return self.wait(State::Header);
            }
            self.ready.push_back(ParseEvent::Answer);
            return self.go(State::Message(Channel::Final));
        };
        let start = if header.starts_with(START) { START.len() } else { 0 };
        let end = header.len() + MESSAGE.len();
        let recipient = header.split_once("to=").and_then(|(_, rest)| rest.split([' ', '<']).next());
        let name = recipient.map(|name| name.strip_prefix("functions.").unwrap_or(name));
        match name.filter(|name| !name.is_empty()) {
            Some(name) if !self.tools.is_empty() => {
                self.call(name.into(), start, end, State::Message(Channel::Call))
            }
            None if !header.contains("analysis") => {
                self.take(end);
                self.ready.push_back(ParseEvent::Answer);
                self.undo = end - start;
                self.go(State::Message(Channel::Final))
            }
            _ => {
                self.take(end);
                self.go(State::Message(Channel::Analysis))
            }
        }
    }

    pub(super) fn message(&mut self, channel: Channel) -> bool {
        let (kind, end): (fn(String) -> ParseEvent, _) = match channel {
            Channel::Analysis => (ParseEvent::Reasoning, Some(ParseEvent::ThoughtEnd)),
            Channel::Final => (ParseEvent::Content, None),
            Channel::Call => (ParseEvent::Arguments, Some(ParseEvent::CallEnd)),
        };
        let (at, mark) = find(&self.held, &MESSAGE_ENDS).place(self.held.len());
        let text = self.take(at);
        self.give(kind, text);
        let Some(mark) = mark else { return self.wait(State::Message(channel)) };
        self.take(mark.len());
        self.ready.extend(end);
        self.go(State::Header)
    }
}
