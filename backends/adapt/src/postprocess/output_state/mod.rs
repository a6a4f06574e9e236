//! Decides what a choice's text means, and where a grammar has to take over.
//!
//! An engine holds a whole job to one grammar, or to none. A reply that thinks freely and then must be JSON,
//! or that turns out to call a strict tool, is therefore generated as several jobs, called segments. Each
//! segment's input is the prompt and the earlier segments, which the engine has cached, and then a prefix
//! that we write for the model, such as the start of a tool call.

mod relayed;

use std::sync::Arc;

use roundhouse_api::{Constraint, Error, FinishReason};
use serde_json::Value;

use crate::postprocess::parse::{JsonScanner, ParseEvent, Parser};
use crate::preprocess::constraints::{CompiledConstraint, OutputConstraints};
use crate::preprocess::syntax::{CallFormat, OutputSyntax, ReplyStart};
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
}

impl OutputState {
    /// For a reply whose prompt our template rendered. Also returns the prefix to append to that prompt.
    pub(crate) fn steered(constraints: Arc<OutputConstraints>, mut syntax: OutputSyntax) -> (Self, String) {
        let mut output_state = Self { syntax: Some(syntax), ..Self::plain(constraints) };
        let prefix = match (output_state.is_forced(), syntax.opening, syntax.thought) {
            (true, ReplyStart::WillThink, Some(thought)) => {
                syntax.opening = ReplyStart::Thinking;
                thought.open.to_owned()
            }
            (true, ReplyStart::Thinking, _) | (false, ..) => String::new(),
            (true, ..) => output_state.enter_forced_segment(),
        };
        let has_marks = syntax.thought.is_some() || syntax.format == CallFormat::Harmony;
        let tools = &output_state.constraints.tools;
        output_state.parser = (has_marks || !tools.is_empty()).then(|| Parser::new(syntax, tools.clone()));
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
        }
    }

    /// Whether this reply can come to have more than one segment.
    pub(crate) fn may_transition(&self) -> bool {
        self.syntax.is_some() && self.constraints.any_constraint().is_some()
    }

    /// Whether stop strings apply now. They end an answer, but not the reasoning or the call that leads to
    /// one.
    pub(crate) fn heeds_stops(&self) -> bool {
        match self.segment {
            Segment::Free => !(self.may_transition() && self.constraints.constrain_the_answer()),
            segment => segment == Segment::Answer,
        }
    }

    /// Whether the parser needs to see this special token, which is otherwise dropped from the text.
    pub(crate) fn reads(&self, token: &str) -> bool {
        self.syntax.is_some_and(|syntax| syntax.has(token, !self.constraints.tools.is_empty()))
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
            Segment::Free if needs_constrained_answer && is_whole && self.ids.is_empty() => {
                return Ok(self.after_thought());
            }
            // The model has made a call, and was cut off before it began another.
            Segment::Free if needs_constrained_answer && self.call.is_none() && !self.ids.is_empty() => {
                return Ok(Transition::End(FinishReason::ToolCalls));
            }
            Segment::Free if !needs_constrained_answer || self.is_thinking() || self.call.is_some() => {
                if let Some(parser) = &mut self.parser {
                    parser.end(is_whole);
                }
                self.follow(deltas, false)?;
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
                ParseEvent::Arguments(text) => self.arguments(text, deltas),
                ParseEvent::ThoughtEnd if may_transition && self.is_forced() => {
                    return Ok(Some(self.after_thought()));
                }
                ParseEvent::Answer if may_transition && constraints.constrain_the_answer() => {
                    let rewind = self.abandon();
                    let transition = if self.ids.is_empty() {
                        Transition::Steer(rewind, self.enter_forced_segment())
                    } else {
                        Transition::End(FinishReason::ToolCalls)
                    };
                    return Ok(Some(transition));
                }
                ParseEvent::ThoughtEnd | ParseEvent::Answer => {}
                ParseEvent::Call(name) => match constraints.tools.iter().position(|tool| tool.name == name) {
                    Some(tool) if may_transition && self.compiled(tool).is_some() => {
                        return Ok(Some(Transition::Steer(self.abandon(), self.head(tool))));
                    }
                    None if constraints.must_call && !self.ids.is_empty() => {
                        return Ok(Some(Transition::End(FinishReason::ToolCalls)));
                    }
                    _ => self.open_call(name, Default::default(), deltas)?,
                },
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

    fn format(&self) -> CallFormat {
        self.syntax.map_or(CallFormat::Plain, |syntax| syntax.format)
    }

    /// Enters the segment that the constraints force next, and returns its prefix.
    fn enter_forced_segment(&mut self) -> String {
        let format = self.format();
        match (self.constraints.must_call, self.constraints.forced_tool) {
            (true, Some(tool)) => return format.opening().to_owned() + &self.head(tool),
            (true, None) => self.segment = Segment::ToolName,
            (false, _) => self.segment = Segment::Answer,
        }
        format.answer().to_owned() + if self.segment == Segment::ToolName { format.opening() } else { "" }
    }

    /// Enters the arguments of a call to `tool`, and returns the call's text up to them.
    fn head(&mut self, tool: usize) -> String {
        self.segment = Segment::Arguments(tool);
        self.format().head(&self.constraints.tools[tool].name)
    }

    /// Closes the reasoning, and moves on to the forced segment.
    fn after_thought(&mut self) -> Transition {
        let thought = self.syntax.and_then(|syntax| syntax.thought);
        let prefix = match (thought, &self.parser) {
            (Some(thought), Some(parser)) if parser.is_thinking() => [thought.close, thought.gap].concat(),
            (Some(thought), _) if self.is_forced() => thought.gap.to_owned(),
            _ => String::new(),
        };
        let rewind = self.abandon();
        let lead = self.enter_forced_segment();
        // A `ToolName` segment is later rewound with its whole prefix, so keep the part that must be written again.
        self.unvalidated = if self.segment == Segment::ToolName { prefix.clone() } else { String::new() };
        Transition::Steer(rewind, prefix + &lead)
    }

    fn end_tool_name(&mut self) -> Result<Transition, Error> {
        let text = std::mem::take(&mut self.unvalidated);
        let (before, json) = text.split_at(text.find('{').unwrap_or(0));
        let named: Value = serde_json::from_str(json).unwrap_or_default();
        let tool = self.constraints.tools.iter().position(|tool| named["name"] == tool.name);
        let tool = tool.ok_or_else(|| unmet("tool_choice", "it named no tool"))?;
        Ok(Transition::Steer(Rewind::Segment, [before, self.format().opening(), &self.head(tool)].concat()))
    }

    fn end_arguments(&mut self, deltas: &mut Vec<Delta>) -> Result<Transition, Error> {
        if self.call.is_none() {
            return Err(unmet("tools", "it wrote no arguments"));
        }
        self.close_call(deltas)?;
        self.abandon();
        self.segment = Segment::Free;
        Ok(match self.format().closing() {
            Some(closing) if !self.constraints.single_call => {
                Transition::Steer(Rewind::Bytes(0), closing.into())
            }
            _ => Transition::End(FinishReason::ToolCalls),
        })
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
