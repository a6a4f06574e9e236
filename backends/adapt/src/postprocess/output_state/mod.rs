//! Decides what a choice's text means, and where a grammar has to take over.
//!
//! An engine holds a whole job to one grammar, or to none. A reply that thinks freely and then must be JSON,
//! or that turns out to call a strict tool, is therefore generated as several jobs, called segments. Each
//! segment's input is the prompt and the earlier segments, which the engine has cached, and then a prefix
//! that we write for the model, such as the start of a tool call.

mod checked;
mod forced;
mod relayed;

use std::sync::Arc;

use roundhouse_api::{Constraint, Error, FinishReason};

use self::checked::CheckedArguments;
use crate::format::parse::{JsonScanner, ParseEvent, Parser};
use crate::format::{OutputSyntax, ReplyStart};
use crate::preprocess::constraints::{CompiledConstraint, OutputConstraints};
use crate::preprocess::validator::unmet;

/// A piece of the reply, as the client will see it.
pub(crate) enum Delta {
    Reasoning(String),
    Content(String),
    Call { id: String, name: String },
    Arguments(String),
}

/// What happens at the end of a segment.
pub(crate) enum Transition {
    /// Take back some output, append this prefix, and start the next segment.
    Steer(Rewind, String),
    End(FinishReason),
}

/// How much of the output is taken back before the next segment.
pub(crate) enum Rewind {
    Bytes(usize),
    /// The whole segment, with its prefix.
    Segment,
}

/// What the model is writing in the current job, which decides the job's grammar.
#[derive(Clone, Copy, PartialEq)]
enum Segment {
    /// Anything: reasoning, content or calls.
    Free,
    /// The model names the tool that it will call.
    ToolName,
    /// The arguments of a call to the tool with this index.
    Arguments(usize),
    /// As JSON, the arguments that the model did not get right in its own format.
    Remainder,
    /// Content in the format that the request asks for.
    Answer,
}

/// The tool call that the model is writing.
#[derive(Clone)]
struct Call {
    tool: Option<usize>,
    /// How the engine identified the call, if the engine parsed it.
    label: relayed::EngineLabel,
    arguments: String,
    scanner: JsonScanner,
    is_whole: bool,
    /// For a call that must fit its schema, and is not written under a grammar.
    checked: Option<CheckedArguments>,
}

/// Where a choice stands in its reply: in reasoning, content or a tool call, and under which grammar.
#[derive(Clone)]
pub(crate) struct OutputState {
    constraints: Arc<OutputConstraints>,
    /// `None` where the engine has the template, and so is given all constraints at once.
    syntax: Option<OutputSyntax>,
    parser: Option<Parser>,
    segment: Segment,
    /// The text that must pass the format's validator when the reply ends.
    unvalidated: String,
    call: Option<Call>,
    /// Content that came amid a call's arguments, and waits for their end.
    deferred: String,
    /// The ids of the tool calls so far.
    ids: Vec<String>,
    /// The part of a forced call's prefix that is written again if the segment is taken back.
    before_call: String,
    /// The grammar of a `Remainder` segment.
    remainder: Option<Constraint>,
    /// The model has had its chance to name a tool without a grammar.
    has_tried_name: bool,
}

impl OutputState {
    /// For a reply whose prompt our template rendered. Also returns the prefix to append to that prompt.
    pub(crate) fn steered(constraints: Arc<OutputConstraints>, mut syntax: OutputSyntax) -> (Self, String) {
        let mut output_state = Self::plain(constraints);
        let mut prefix = String::new();
        if let (true, ReplyStart::WillThink, Some(markers)) =
            (output_state.is_forced(), syntax.start, &syntax.format.description.reasoning)
        {
            prefix.clone_from(&markers.open);
            syntax.start = ReplyStart::Thinking;
        }
        let tools = &output_state.constraints.schemas;
        if syntax.format.has_markers(!tools.is_empty()) {
            output_state.parser = Some(Parser::new(&syntax, tools.clone()));
        }
        let is_thinking = syntax.start == ReplyStart::Thinking;
        output_state.syntax = Some(syntax);
        if output_state.is_forced() && !is_thinking {
            prefix = output_state.enter_forced_segment("");
        }
        (output_state, prefix)
    }

    /// For a reply whose text is all content.
    pub(crate) fn plain(constraints: Arc<OutputConstraints>) -> Self {
        Self {
            constraints,
            syntax: None,
            parser: None,
            segment: Segment::Free,
            unvalidated: String::new(),
            call: None,
            deferred: String::new(),
            ids: Vec::new(),
            before_call: String::new(),
            remainder: None,
            has_tried_name: false,
        }
    }

    /// The grammar that the engine must enforce in the current segment.
    pub(crate) fn constraint(&self) -> Option<&Constraint> {
        match self.segment {
            Segment::Free if self.syntax.is_some() => None,
            Segment::Free | Segment::Answer => {
                self.constraints.format.as_ref().map(|compiled| &compiled.constraint)
            }
            Segment::ToolName => self.constraints.tool_name_grammar.as_ref(),
            Segment::Arguments(tool) => self.compiled(tool).map(|compiled| &compiled.constraint),
            Segment::Remainder => self.remainder.as_ref(),
        }
    }

    /// Whether this reply can come to have more than one segment.
    pub(crate) fn may_transition(&self) -> bool {
        self.syntax.is_some() && self.constraints.any_constraint().is_some()
    }

    pub(crate) fn parser(&self) -> Option<&Parser> {
        self.parser.as_ref()
    }

    /// Notes that the engine has sent reasoning apart from the text.
    pub(crate) fn note_reasoning(&mut self) {
        self.parser.iter_mut().for_each(Parser::note_reasoning);
    }

    /// Whether stop strings can apply in this segment. Where the answer is constrained, they apply only to that.
    pub(crate) fn heeds_stops(&self) -> bool {
        match self.segment {
            Segment::Free => !(self.may_transition() && self.constraints.constrain_the_answer()),
            segment => segment == Segment::Answer,
        }
    }

    /// Whether the parser needs to see this special token, which is otherwise dropped from the text. Within a
    /// call any may be part of a value.
    pub(crate) fn reads(&self, token: &str) -> bool {
        let may_call = !self.constraints.tools.is_empty();
        self.syntax.as_ref().is_some_and(|syntax| syntax.format.spells(token, may_call))
            || self.parser.as_ref().is_some_and(Parser::is_in_call)
    }

    pub(crate) fn reads_marks(&self) -> bool {
        self.syntax.is_some() && self.parser.is_some()
    }

    pub(crate) fn is_thinking(&self) -> bool {
        self.segment == Segment::Free && self.parser.as_ref().is_some_and(Parser::is_thinking)
    }

    /// Takes the next piece of text. Returns a transition if the segment must end here.
    pub(crate) fn read(
        &mut self,
        text: String,
        deltas: &mut Vec<Delta>,
    ) -> Result<Option<Transition>, Error> {
        match (self.segment, &mut self.parser) {
            _ if text.is_empty() => {}
            (Segment::Free, Some(parser)) => {
                parser.push(&text);
                return self.follow(deltas, true);
            }
            (Segment::Free | Segment::Answer, _) => self.content(text, deltas),
            (Segment::ToolName, _) => self.unvalidated += &text,
            (Segment::Arguments(tool), _) => {
                if self.call.is_none() {
                    self.open_call(self.constraints.tools[tool].name.clone(), Default::default(), deltas)?;
                }
                self.arguments(text, deltas);
            }
            (Segment::Remainder, _) => {
                let json = self.checked().map(|checked| checked.push_remainder(&text));
                self.arguments(json.unwrap_or_default(), deltas);
            }
        }
        Ok(None)
    }

    /// Takes the end of the engine's job. Validates the reply if it is complete, or starts the next segment.
    pub(crate) fn end(&mut self, reason: FinishReason, deltas: &mut Vec<Delta>) -> Result<Transition, Error> {
        let reason = match (reason, &self.call) {
            (FinishReason::StopString(_), Some(Call { is_whole: false, .. })) => FinishReason::Length,
            _ => reason,
        };
        let is_whole =
            matches!(reason, FinishReason::Stop | FinishReason::StopString(_) | FinishReason::ToolCalls);
        let needs_constrained_answer = self.may_transition() && self.constraints.constrain_the_answer();
        match self.segment {
            Segment::ToolName if is_whole => return self.end_tool_name(),
            Segment::Arguments(_) if is_whole => return self.end_arguments(deltas),
            Segment::Remainder if is_whole => return self.end_remainder(deltas),
            Segment::Free => {
                let is_in_call = self.parser.as_ref().is_some_and(Parser::is_in_call);
                // Where the answer is constrained, text that was held for a marker is no part of it.
                if !needs_constrained_answer || is_in_call || (self.is_thinking() && !is_whole) {
                    if let Some(parser) = &mut self.parser {
                        parser.end(is_whole);
                    }
                    let may_transition = is_whole && is_in_call;
                    if let Some(transition) = self.follow(deltas, may_transition)? {
                        return Ok(transition);
                    }
                }
                if needs_constrained_answer && is_whole && self.ids.is_empty() {
                    return Ok(self.force());
                }
                // The model has made a call, and was cut off before it began another.
                if needs_constrained_answer && self.call.is_none() && !self.ids.is_empty() {
                    return Ok(Transition::End(FinishReason::ToolCalls));
                }
            }
            _ => {}
        }
        if !is_whole {
            self.flush_deferred(deltas);
            return Ok(Transition::End(reason));
        }
        self.close_call(deltas)?;
        match &self.constraints.format {
            _ if !self.ids.is_empty() => return Ok(Transition::End(FinishReason::ToolCalls)),
            _ if self.constraints.must_call => return Err(unmet("tool_choice", "it made no call")),
            Some(compiled) => compiled.validator.verify(&self.unvalidated).map_err(|error| match reason {
                FinishReason::StopString(_) => Error::invalid(
                    "stop",
                    format!("cut short the form that `{}` asks for", compiled.constraint.param),
                ),
                _ => error,
            })?,
            None => {}
        }
        Ok(Transition::End(if reason == FinishReason::ToolCalls { FinishReason::Stop } else { reason }))
    }

    /// Handles all the events that the parser has ready.
    fn follow(&mut self, deltas: &mut Vec<Delta>, may_transition: bool) -> Result<Option<Transition>, Error> {
        let constraints = self.constraints.clone();
        let may_transition = may_transition && self.syntax.is_some();
        while let Some(piece) = self.parser.as_mut().and_then(Parser::next) {
            match piece {
                ParseEvent::Reasoning(text) => deltas.push(Delta::Reasoning(text)),
                ParseEvent::Content(text) => self.content(text, deltas),
                ParseEvent::Arguments(text) => {
                    let text = self.checked().map(|checked| checked.push(&text)).unwrap_or(text);
                    self.arguments(text, deltas);
                }
                ParseEvent::Key(_) | ParseEvent::Malformed | ParseEvent::CallEnd
                    if may_transition && self.check(&piece, deltas).is_err() =>
                {
                    return self.enter_remainder().map(Some);
                }
                ParseEvent::ThoughtEnd if may_transition && self.is_forced() => {
                    return Ok(Some(self.force()));
                }
                ParseEvent::Answer if may_transition && constraints.constrain_the_answer() => {
                    let transition = if self.ids.is_empty() {
                        self.force()
                    } else {
                        Transition::End(FinishReason::ToolCalls)
                    };
                    return Ok(Some(transition));
                }
                ParseEvent::ThoughtEnd | ParseEvent::Answer | ParseEvent::Key(_) | ParseEvent::Malformed => {}
                ParseEvent::Call(name) => {
                    if let Some(transition) = self.follow_call(name, may_transition, deltas)? {
                        return Ok(Some(transition));
                    }
                }
                ParseEvent::CallEnd => {
                    self.close_call(deltas)?;
                    if may_transition && constraints.single_call {
                        return Ok(Some(Transition::End(FinishReason::ToolCalls)));
                    }
                }
            }
        }
        Ok(None)
    }

    /// Whether the model has no choice of what comes after its reasoning.
    fn is_forced(&self) -> bool {
        self.constraints.must_call || (self.constraints.format.is_some() && self.constraints.tools.is_empty())
    }

    fn abandon(&mut self) -> Rewind {
        Rewind::Bytes(self.parser.as_mut().map_or(0, Parser::abandon))
    }

    fn compiled(&self, tool: usize) -> Option<&CompiledConstraint> {
        self.constraints.tools[tool].compiled.as_ref()
    }

    fn content(&mut self, text: String, deltas: &mut Vec<Delta>) {
        if self.constraints.format.is_some() {
            self.unvalidated += &text;
        }
        match &self.call {
            Some(Call { is_whole: false, .. }) if self.syntax.is_none() => self.deferred += &text,
            _ => deltas.push(Delta::Content(text)),
        }
    }

    fn flush_deferred(&mut self, deltas: &mut Vec<Delta>) {
        if !self.deferred.is_empty() {
            deltas.push(Delta::Content(std::mem::take(&mut self.deferred)));
        }
    }

    fn open_call(
        &mut self,
        name: String,
        label: relayed::EngineLabel,
        deltas: &mut Vec<Delta>,
    ) -> Result<(), Error> {
        self.close_call(deltas)?;
        let tool = self.constraints.tools.iter().position(|tool| tool.name == name);
        if self.constraints.must_call && tool.and_then(|tool| self.compiled(tool)).is_none() {
            return Err(unmet("tool_choice", "it called another tool"));
        }
        // Some engines count from 0 in each reply, and a conversation would then repeat its ids.
        let is_sound = label.id.len() > 5 && !self.ids.contains(&label.id);
        let id = if is_sound { label.id.clone() } else { format!("call_{:024x}", fastrand::u128(..1 << 96)) };
        self.ids.push(id.clone());
        self.call = Some(Call {
            tool,
            label,
            arguments: String::new(),
            scanner: JsonScanner::default(),
            is_whole: false,
            checked: None,
        });
        deltas.push(Delta::Call { id, name });
        Ok(())
    }

    fn arguments(&mut self, text: String, deltas: &mut Vec<Delta>) {
        let Some(call) = &mut self.call else { return };
        let text = if call.arguments.is_empty() { text.trim_start().to_owned() } else { text };
        call.is_whole = call.is_whole || call.scanner.read(&text).is_some();
        call.arguments += &text;
        if !text.is_empty() {
            deltas.push(Delta::Arguments(text));
        }
        if call.is_whole {
            self.flush_deferred(deltas);
        }
    }

    fn close_call(&mut self, deltas: &mut Vec<Delta>) -> Result<(), Error> {
        if self.call.as_ref().is_some_and(|call| call.arguments.is_empty()) {
            self.arguments("{}".into(), deltas);
        }
        self.flush_deferred(deltas);
        let Some(Call { tool: Some(tool), arguments, .. }) = self.call.take() else { return Ok(()) };
        let is_enforced = self.constraints.tools[tool].is_strict || self.constraints.must_call;
        match self.compiled(tool) {
            Some(compiled) if is_enforced => compiled.validator.verify(&arguments),
            _ => Ok(()),
        }
    }
}
