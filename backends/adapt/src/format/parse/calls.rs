//! The parser within a call. It hands the arguments to the reader for their style, or holds a call that cannot be
//! streamed until it is whole.

use serde_json::Value;

use super::literal::{LiteralContext, LiteralReader};
use super::object::{self, WholeCall};
use super::tagged::TaggedContext;
use super::{Ending, JsonScanner, ParseEvent, Parser, Reader, State};
use crate::format::ArgumentStyle;
use crate::format::marker::{Incomplete, Input};

impl Parser {
    pub(super) fn unmarked(&mut self) -> Result<(), Incomplete> {
        let text = self.input().text;
        let calls = match self.ending {
            Ending::Open => return Err(Incomplete),
            Ending::Whole => object::unmarked_calls(text),
            Ending::Cut => None,
        };
        match calls.filter(|calls| calls.iter().all(|(name, _)| self.tool(name).is_some())) {
            Some(calls) => self.give_whole_calls(calls, text.len()),
            None => self.begin_content(0),
        }
        Ok(())
    }

    pub(super) fn call_object(
        &mut self,
        syntax: usize,
        lead: usize,
        scanned: usize,
        mut scanner: JsonScanner,
    ) -> Result<(), Incomplete> {
        let text = self.input().text;
        let end = scanner.read(&text[scanned..]).map(|length| scanned + length);
        let keys = self.syntax.format.calls[syntax].object_keys.as_ref();
        match (end, self.ending) {
            (Some(end), _) => match object::whole_call(text[lead..end].trim(), keys) {
                Some(call) => self.give_whole_calls(vec![call], end),
                None => self.begin_content(end),
            },
            (None, Ending::Whole) => self.begin_content(text.len()),
            (None, Ending::Open | Ending::Cut) => {
                self.state = State::CallObject { syntax, lead, scanned: text.len(), scanner };
                return Err(Incomplete);
            }
        }
        Ok(())
    }

    /// Gives out calls that take up the next `length` bytes.
    fn give_whole_calls(&mut self, calls: Vec<WholeCall>, length: usize) {
        self.part_start = Some(self.position());
        self.arguments_start = self.position();
        self.cursor += length;
        for (name, arguments) in calls {
            self.events.push(ParseEvent::Call(name));
            self.events.arguments(&arguments);
            self.events.push(ParseEvent::CallEnd);
        }
        self.has_marker = true;
        self.blanks_after.clear();
        self.leave_call();
    }

    /// Begins a call whose head takes up the next `length` bytes.
    pub(super) fn begin_call(&mut self, syntax: usize, name: String, length: usize) {
        let reader = match self.syntax.format.description.calls.get(syntax).map(|syntax| &syntax.arguments) {
            Some(ArgumentStyle::Tagged(_)) => Reader::Tagged(Box::default()),
            Some(_) => Reader::Literal(LiteralReader::default()),
            None => return,
        };
        self.part_start = Some(self.position());
        self.cursor += length;
        self.arguments_start = self.position();
        self.has_called = true;
        self.state = State::Arguments { syntax, tool: self.tool(&name), reader };
        self.events.push(ParseEvent::Call(name));
    }

    pub(super) fn arguments(&mut self) -> Result<(), Incomplete> {
        let State::Arguments { syntax, tool, reader } = &mut self.state else { return Ok(()) };
        self.part_start = None;
        let input = Input { text: &self.buffer[self.cursor..], is_final: self.ending == Ending::Whole };
        let patterns = &self.syntax.format.calls[*syntax];
        let style = &self.syntax.format.description.calls[*syntax].arguments;
        // Models that write tagged arguments were trained on JSON ones too.
        if let Reader::Tagged(tagged) = reader
            && tagged.is_untouched()
            && input.text.trim_ascii_start().starts_with('{')
        {
            *reader = Reader::Literal(LiteralReader::default());
        }
        let (length, has_ended) = match (&mut *reader, style) {
            (Reader::Tagged(reader), ArgumentStyle::Tagged(style)) => {
                let parameters = tool.map_or(&Value::Null, |tool| &self.tools[tool].parameters);
                reader.read(input, TaggedContext { style, patterns, parameters }, &mut self.events)
            }
            (Reader::Literal(reader), ArgumentStyle::Literal(style)) => {
                reader.read(input, LiteralContext { style: Some(style), patterns }, &mut self.events)
            }
            (Reader::Literal(reader), _) => {
                reader.read(input, LiteralContext { style: None, patterns }, &mut self.events)
            }
            (Reader::Tagged(_), _) => (0, true),
        };
        self.cursor += length;
        match reader {
            _ if has_ended => {}
            _ if !input.is_final => return Err(Incomplete),
            Reader::Tagged(reader) => reader.close(&mut self.events),
            Reader::Literal(reader) => reader.flush(&mut self.events),
        }
        self.events.push(ParseEvent::CallEnd);
        self.leave_call();
        Ok(())
    }
}
