//! The course of one choice: what its text means, and where a grammar has to take over.
//!
//! An engine holds a whole job to one grammar, or to none. A reply that thinks freely and then must be JSON,
//! or that has turned out to call a strict tool, is therefore several jobs, its segments. Each goes on from the
//! prompt and the segments before it, which the engine has cached, and from the words that lead into it.

mod relayed;

use std::sync::Arc;

use roundhouse_api::{Constraint, Error, FinishReason};
use serde_json::Value;

use crate::postprocess::parse::{JsonScanner, ParseEvent, Parser};
use crate::preprocess::constraints::{CompiledConstraint, OutputConstraints};
use crate::preprocess::syntax::{CallFormat, OutputSyntax, ReplyStart};
use crate::preprocess::validator::unmet;

/// A piece of the reply.
pub(crate) enum Delta {
    Reasoning(String),
    Content(String),
    Call { id: String, name: String },
    Arguments(String),
}

/// The end of a segment.
pub(crate) enum Transition {
    /// Take back some output, write this for the model, and go on.
    Steer(Rewind, String),
    End(FinishReason),
}

pub(crate) enum Rewind {
    Bytes(usize),
    /// All of the segment, with the words that led into it.
    Segment,
}

#[derive(Clone, Copy, PartialEq)]
enum Segment {
    Free,
    /// The model names the tool that it will call.
    ToolName,
    Arguments(usize),
    Answer,
}

#[derive(Clone)]
struct Call {
    tool: Option<usize>,
    /// What it was called by an engine.
    label: relayed::EngineLabel,
    arguments: String,
    nesting: JsonScanner,
    is_whole: bool,
}

#[derive(Clone)]
pub(crate) struct OutputState {
    constraints: Arc<OutputConstraints>,
    /// `None` where the engine has the template, and so is given all constraints at once.
    syntax: Option<OutputSyntax>,
    parser: Option<Parser>,
    segment: Segment,
    /// The text that is to be checked.
    unvalidated: String,
    call: Option<Call>,
    /// Content that came amid a call's arguments, and waits for their end.
    deferred: String,
    ids: Vec<String>,
}

impl OutputState {
    /// For a reply whose prompt was made here. Returns what to write after that prompt.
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
        let (unvalidated, deferred, ids) = Default::default();
        Self {
            constraints,
            syntax: None,
            parser: None,
            segment: Segment::Free,
            unvalidated,
            call: None,
            deferred,
            ids,
        }
    }

    /// For this segment.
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

    pub(crate) fn may_transition(&self) -> bool {
        self.syntax.is_some() && self.constraints.any_constraint().is_some()
    }

    /// A stop string ends what may be the answer, and nothing that only leads up to one.
    pub(crate) fn heeds_stops(&self) -> bool {
        match self.segment {
            Segment::Free => !(self.may_transition() && self.constraints.constrain_the_answer()),
            segment => segment == Segment::Answer,
        }
    }

    /// Whether a special token that is spelled so is to be read.
    pub(crate) fn reads(&self, token: &str) -> bool {
        self.syntax.is_some_and(|syntax| syntax.has(token, !self.constraints.tools.is_empty()))
    }

    pub(crate) fn reads_marks(&self) -> bool {
        self.syntax.is_some() && self.parser.is_some()
    }

    pub(crate) fn is_thinking(&self) -> bool {
        self.segment == Segment::Free && self.parser.as_ref().is_some_and(Parser::is_thinking)
    }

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

    /// The engine has ended this segment.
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
            // It only might have called again.
            Segment::Free if needs_constrained_answer && self.call.is_none() && !self.ids.is_empty() => {
                return Ok(Transition::End(FinishReason::ToolCalls));
            }
            Segment::Free if !needs_constrained_answer || self.is_thinking() || self.call.is_some() => {
                self.parser.iter_mut().for_each(|parser| parser.end(is_whole));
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

    fn follow(&mut self, deltas: &mut Vec<Delta>, may_transition: bool) -> Result<Option<Transition>, Error> {
        let (constraints, may_transition) =
            (self.constraints.clone(), may_transition && self.syntax.is_some());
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

    /// Enters the segment that is due, and returns the words that lead into it.
    fn enter_forced_segment(&mut self) -> String {
        let format = self.format();
        match (self.constraints.must_call, self.constraints.forced_tool) {
            (true, Some(tool)) => return format.opening().to_owned() + &self.head(tool),
            (true, None) => self.segment = Segment::ToolName,
            (false, _) => self.segment = Segment::Answer,
        }
        format.answer().to_owned() + if self.segment == Segment::ToolName { format.opening() } else { "" }
    }

    fn head(&mut self, tool: usize) -> String {
        self.segment = Segment::Arguments(tool);
        self.format().head(&self.constraints.tools[tool].name)
    }

    fn after_thought(&mut self) -> Transition {
        let thought = self.syntax.and_then(|syntax| syntax.thought);
        let prefix = match (thought, &self.parser) {
            (Some(thought), Some(parser)) if parser.is_thinking() => [thought.close, thought.gap].concat(),
            (Some(thought), _) if self.is_forced() => thought.gap.to_owned(),
            _ => String::new(),
        };
        let (rewind, lead) = (self.abandon(), self.enter_forced_segment());
        // A pick is taken back with all its words, and these must stay.
        self.unvalidated = if self.segment == Segment::ToolName { prefix.clone() } else { String::new() };
        Transition::Steer(rewind, prefix + &lead)
    }

    fn end_tool_name(&mut self) -> Result<Transition, Error> {
        let text = std::mem::take(&mut self.unvalidated);
        let (before, tool_name_grammar) = text.split_at(text.find('{').unwrap_or(0));
        let tool_name_grammar: Value = serde_json::from_str(tool_name_grammar).unwrap_or_default();
        let tool = self.constraints.tools.iter().position(|tool| tool_name_grammar["name"] == tool.name);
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
        Ok(match self.format().closing().filter(|_| !self.constraints.single_call) {
            Some(closing) => Transition::Steer(Rewind::Bytes(0), closing.into()),
            None => Transition::End(FinishReason::ToolCalls),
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
        deltas
            .extend((!self.deferred.is_empty()).then(|| Delta::Content(std::mem::take(&mut self.deferred))));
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
            nesting: JsonScanner::default(),
            is_whole: false,
        });
        deltas.push(Delta::Call { id, name });
        Ok(())
    }

    fn arguments(&mut self, text: String, deltas: &mut Vec<Delta>) {
        let Some(call) = &mut self.call else { return };
        let text = if call.arguments.is_empty() { text.trim_start().to_owned() } else { text };
        call.is_whole = call.is_whole || call.nesting.read(&text).is_some();
        call.arguments += &text;
        deltas.extend((!text.is_empty()).then_some(Delta::Arguments(text)));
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
        let is_bound = self.constraints.tools[tool].is_strict || self.constraints.must_call;
        self.compiled(tool)
            .filter(|_| is_bound)
            .map_or(Ok(()), |compiled| compiled.validator.verify(&arguments))
    }
}
