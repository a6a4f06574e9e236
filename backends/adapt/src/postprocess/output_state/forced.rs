//! Makes a model write what a request demands: a call, a call that fits its schema, or an answer in a format.
//! The markers that lead up to it are written for the model, from the description of its own format.

use roundhouse_api::{Error, FinishReason};
use serde_json::Value;

use super::checked::{CheckedArguments, Deviation};
use super::{Delta, OutputState, Rewind, Segment, Transition};
use crate::format::marker::tags;
use crate::format::parse::{ParseEvent, Parser};
use crate::format::{ArgumentStyle, CallSyntax, ReplyFormat, ReplyStart};
use crate::preprocess::validator::unmet;

impl OutputState {
    fn format(&self) -> Option<&ReplyFormat> {
        Some(&self.syntax.as_ref()?.format.description)
    }

    fn call_syntax(&self) -> CallSyntax {
        self.format().and_then(|format| format.calls.first()).cloned().unwrap_or_default()
    }

    /// What the model has yet to write of the marker that opens an answer.
    fn answer_opening(&self) -> &str {
        match &self.syntax {
            Some(syntax) if syntax.start != ReplyStart::AnswerOpened => {
                &syntax.format.description.answer.open
            }
            _ => "",
        }
    }

    /// What stands before a turn's calls when there is no answer.
    fn empty_answer(&self) -> String {
        match self.format() {
            Some(format) if format.answer.precedes_calls => {
                [self.answer_opening(), &format.answer.close].concat()
            }
            _ => String::new(),
        }
    }

    /// Enters the segment that the constraints force next, and returns its prefix, which starts with `lead`.
    pub(super) fn enter_forced_segment(&mut self, lead: &str) -> String {
        if !self.constraints.must_call {
            self.segment = Segment::Answer;
            return [lead, self.answer_opening()].concat();
        }
        self.before_call = [lead, &self.empty_answer()].concat();
        let call = match self.constraints.forced_tool {
            Some(tool) => self.enter_arguments(tool),
            None => self.enter_tool_name(),
        };
        self.after_lead(&call)
    }

    /// What was written before a forced call, and then `call`. A marker or white space that both have is
    /// written once.
    fn after_lead(&self, call: &str) -> String {
        let lead = self.before_call.as_str();
        let shared = tags(call).next().filter(|tag| call.starts_with(tag) && lead.ends_with(tag));
        let mut call = &call[shared.map_or(0, str::len)..];
        if lead.ends_with(char::is_whitespace) {
            call = call.trim_start();
        }
        let joins_words = lead.ends_with(char::is_alphanumeric) && call.starts_with(char::is_alphanumeric);
        [lead, if joins_words { " " } else { "" }, call].concat()
    }

    /// Lets the model choose a tool. Where a call is not a JSON object, it first may do so in its own format.
    fn enter_tool_name(&mut self) -> String {
        let prefix = self.call_syntax().write_until_name();
        let object_start = prefix.rfind('{');
        if object_start.is_none()
            && !std::mem::replace(&mut self.has_tried_name, true)
            && let Some(parser) = &mut self.parser
        {
            parser.push(&prefix);
            return prefix;
        }
        self.segment = Segment::ToolName;
        object_start.map_or(self.answer_opening(), |at| &prefix[..at]).into()
    }

    /// Enters the arguments of a call to `tool`, and returns the call's text up to them.
    fn enter_arguments(&mut self, tool: usize) -> String {
        let syntax = self.call_syntax();
        let name = &self.constraints.tools[tool].name;
        let head = syntax.write_head(name, self.ids.len());
        if syntax.arguments == ArgumentStyle::Json {
            self.segment = Segment::Arguments(tool);
            // A tokenizer joins a space to the brace that follows it.
            return head.trim_end_matches(' ').into();
        }
        self.segment = Segment::Free;
        if let Some(parser) = &mut self.parser {
            parser.enter_call(name);
        }
        head
    }

    /// Closes the reasoning if it is open, takes back what the model has begun, and moves on to the forced segment.
    pub(super) fn force(&mut self) -> Transition {
        let is_thinking = self.is_thinking();
        let rewind = self.abandon();
        self.unvalidated.clear();
        if self.has_tried_name {
            let call = self.enter_tool_name();
            return Transition::Steer(Rewind::Segment, self.after_lead(&call));
        }
        let lead = match self.format().and_then(|format| format.reasoning.as_ref()) {
            Some(markers) if is_thinking => [&markers.close[..], &markers.gap].concat(),
            Some(markers) if self.is_forced() => markers.gap.clone(),
            _ => String::new(),
        };
        Transition::Steer(rewind, self.enter_forced_segment(&lead))
    }

    pub(super) fn end_tool_name(&mut self) -> Result<Transition, Error> {
        let named: Value = serde_json::from_str(&std::mem::take(&mut self.unvalidated)).unwrap_or_default();
        let tool = self.constraints.tools.iter().position(|tool| named["name"] == tool.name);
        let tool = tool.ok_or_else(|| unmet("tool_choice", "it named no tool"))?;
        let call = self.enter_arguments(tool);
        Ok(Transition::Steer(Rewind::Segment, self.after_lead(&call)))
    }

    /// Takes the start of a call that the model has begun by itself.
    pub(super) fn follow_call(
        &mut self,
        name: String,
        may_transition: bool,
        deltas: &mut Vec<Delta>,
    ) -> Result<Option<Transition>, Error> {
        let tool = self.constraints.tools.iter().position(|tool| tool.name == name);
        let is_bound = may_transition && tool.is_some_and(|tool| self.compiled(tool).is_some());
        match tool {
            Some(tool) if is_bound && self.call_syntax().arguments == ArgumentStyle::Json => {
                let rewind = self.abandon();
                return Ok(Some(Transition::Steer(
                    rewind,
                    self.enter_arguments(tool).trim_start_matches('\n').into(),
                )));
            }
            None if self.constraints.must_call && !self.ids.is_empty() => {
                return Ok(Some(Transition::End(FinishReason::ToolCalls)));
            }
            None if self.constraints.must_call && may_transition => return Ok(Some(self.force())),
            _ => self.open_call(name, Default::default(), deltas)?,
        }
        if let (true, Some(call)) = (is_bound, &mut self.call) {
            call.checked = Some(CheckedArguments::default());
        }
        Ok(None)
    }

    pub(super) fn end_arguments(&mut self, deltas: &mut Vec<Delta>) -> Result<Transition, Error> {
        self.end_call(Rewind::Bytes(0), String::new(), deltas)
    }

    /// Closes a call that a grammar has ended, and lets the model go on after `written` and the call's tail.
    fn end_call(
        &mut self,
        rewind: Rewind,
        written: String,
        deltas: &mut Vec<Delta>,
    ) -> Result<Transition, Error> {
        let tool = self
            .call
            .as_ref()
            .and_then(|call| call.tool)
            .ok_or_else(|| unmet("tools", "it wrote no arguments"))?;
        self.close_call(deltas)?;
        self.segment = Segment::Free;
        if let Some(parser) = &mut self.parser {
            parser.leave_call();
        }
        let syntax = self.call_syntax();
        if syntax.separator.is_none() || self.constraints.single_call {
            return Ok(Transition::End(FinishReason::ToolCalls));
        }
        let tail = syntax.write_tail(&self.constraints.tools[tool].name, self.ids.len().saturating_sub(1));
        Ok(Transition::Steer(rewind, written + &tail))
    }

    pub(super) fn checked(&mut self) -> Option<&mut CheckedArguments> {
        self.call.as_mut()?.checked.as_mut()
    }

    /// Checks the arguments up to `event`, if the open call is checked, and sends those that are right.
    pub(super) fn check(&mut self, event: &ParseEvent, deltas: &mut Vec<Delta>) -> Result<(), Deviation> {
        let constraints = self.constraints.clone();
        let compiled = self.call.as_ref().and_then(|call| constraints.tools[call.tool?].compiled.as_ref());
        let (Some(compiled), Some(checked)) = (compiled, self.checked()) else { return Ok(()) };
        let json = match event {
            ParseEvent::Key(key) => checked.begin_member(key, compiled)?,
            ParseEvent::CallEnd => checked.finish(compiled)?,
            _ => return Err(Deviation),
        };
        self.arguments(json, deltas);
        Ok(())
    }

    /// Takes back the open call's arguments, and asks for those that have not been sent under a grammar.
    pub(super) fn enter_remainder(&mut self) -> Result<Transition, Error> {
        let constraints = self.constraints.clone();
        let compiled = self.call.as_ref().and_then(|call| constraints.tools[call.tool?].compiled.as_ref());
        let remainder =
            compiled.zip(self.checked()).and_then(|(compiled, checked)| checked.remainder(compiled));
        self.remainder = Some(remainder.ok_or_else(|| unmet("tools", "it broke off within an argument"))?);
        self.segment = Segment::Remainder;
        let rewind = self.parser.as_mut().map_or(0, Parser::abandon_arguments);
        // The model sees the arguments that stand, so that the rest can agree with them.
        let sent = self.call.as_ref().map(|call| format!("{}}}", call.arguments)).unwrap_or_default();
        let written = serde_json::from_str(&sent).map(|sent| self.call_syntax().arguments.write(&sent));
        Ok(Transition::Steer(Rewind::Bytes(rewind), written.unwrap_or_default()))
    }

    /// Completes the call, and puts it into the transcript as the model would have written it.
    pub(super) fn end_remainder(&mut self, deltas: &mut Vec<Delta>) -> Result<Transition, Error> {
        let json = self.checked().map(|checked| checked.finish_remainder());
        self.arguments(json.unwrap_or_default(), deltas);
        let arguments = self.call.as_ref().and_then(|call| serde_json::from_str(&call.arguments).ok());
        let written = self.call_syntax().arguments.write(&arguments.unwrap_or_default());
        self.end_call(Rewind::Segment, written, deltas)
    }
}
