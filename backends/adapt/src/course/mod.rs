//! The course of one choice: what its text means, and where a grammar has to take over.
//!
//! An engine holds a whole job to one grammar, or to none. A reply that thinks freely and then must be JSON,
//! or that has turned out to call a strict tool, is therefore several jobs, its legs. Each goes on from the
//! prompt and the legs before it, which the engine has cached, and from the words that lead into it.

mod relayed;

use std::sync::Arc;

use roundhouse_api::{Constraint, Error, FinishReason};
use serde_json::Value;

use crate::check::unmet;
use crate::demands::{Demands, Form};
use crate::parse::{Nesting, Parser, Piece};
use crate::syntax::{CallFormat, Opening, Syntax};

/// A piece of the reply.
pub(crate) enum Said {
    Reasoning(String),
    Content(String),
    Call { id: String, name: String },
    Arguments(String),
}

/// The end of a leg.
pub(crate) enum Turn {
    /// Take back some output, write this for the model, and go on.
    Steer(Back, String),
    End(FinishReason),
}

pub(crate) enum Back {
    Bytes(usize),
    /// All of the leg, with the words that led into it.
    Leg,
}

#[derive(Clone, Copy, PartialEq)]
enum Leg {
    Free,
    /// The model names the tool that it will call.
    Pick,
    Arguments(usize),
    Answer,
}

#[derive(Clone)]
struct Call {
    tool: Option<usize>,
    /// What it was called by an engine.
    label: relayed::Label,
    arguments: String,
    nesting: Nesting,
    is_whole: bool,
}

#[derive(Clone)]
pub(crate) struct Course {
    demands: Arc<Demands>,
    /// `None` where the engine has the template, and so is given all demands at once.
    syntax: Option<Syntax>,
    parser: Option<Parser>,
    leg: Leg,
    /// The text that is to be checked.
    bound: String,
    call: Option<Call>,
    /// Content that came amid a call's arguments, and waits for their end.
    aside: String,
    ids: Vec<String>,
}

impl Course {
    /// For a reply whose prompt was made here. Returns what to write after that prompt.
    pub(crate) fn steered(demands: Arc<Demands>, mut syntax: Syntax) -> (Self, String) {
        let mut course = Self { syntax: Some(syntax), ..Self::plain(demands) };
        let words = match (course.is_obliged(), syntax.opening, syntax.thought) {
            (true, Opening::WillThink, Some(thought)) => {
                syntax.opening = Opening::Thinking;
                thought.open.to_owned()
            }
            (true, Opening::Thinking, _) | (false, ..) => String::new(),
            (true, ..) => course.oblige(),
        };
        let has_marks = syntax.thought.is_some() || syntax.format == CallFormat::Harmony;
        let tools = &course.demands.tools;
        course.parser = (has_marks || !tools.is_empty()).then(|| Parser::new(syntax, tools.clone()));
        (course, words)
    }

    /// For a reply whose text is all content.
    pub(crate) fn plain(demands: Arc<Demands>) -> Self {
        let (bound, aside, ids) = Default::default();
        Self { demands, syntax: None, parser: None, leg: Leg::Free, bound, call: None, aside, ids }
    }

    /// For this leg.
    pub(crate) fn constraint(&self) -> Option<&Constraint> {
        match self.leg {
            Leg::Free if self.syntax.is_some() => None,
            Leg::Free | Leg::Answer => self.demands.format.as_ref().map(|form| &form.constraint),
            Leg::Pick => self.demands.pick.as_ref(),
            Leg::Arguments(tool) => self.form(tool).map(|form| &form.constraint),
        }
    }

    pub(crate) fn may_turn(&self) -> bool {
        self.syntax.is_some() && self.demands.any_constraint().is_some()
    }

    /// A stop string ends what may be the answer, and nothing that only leads up to one.
    pub(crate) fn heeds_stops(&self) -> bool {
        match self.leg {
            Leg::Free => !(self.may_turn() && self.demands.bind_the_answer()),
            leg => leg == Leg::Answer,
        }
    }

    /// Whether a special token that is spelled so is to be read.
    pub(crate) fn reads(&self, token: &str) -> bool {
        self.syntax.is_some_and(|syntax| syntax.has(token, !self.demands.tools.is_empty()))
    }

    pub(crate) fn reads_marks(&self) -> bool {
        self.syntax.is_some() && self.parser.is_some()
    }

    pub(crate) fn is_thinking(&self) -> bool {
        self.leg == Leg::Free && self.parser.as_ref().is_some_and(Parser::is_thinking)
    }

    pub(crate) fn read(&mut self, text: String, said: &mut Vec<Said>) -> Result<Option<Turn>, Error> {
        match (self.leg, &mut self.parser) {
            _ if text.is_empty() => {}
            (Leg::Free, Some(parser)) => {
                parser.push(&text);
                return self.follow(said, true);
            }
            (Leg::Free | Leg::Answer, _) => self.content(text, said),
            (Leg::Pick, _) => self.bound += &text,
            (Leg::Arguments(tool), _) => {
                if self.call.is_none() {
                    self.open_call(self.demands.tools[tool].name.clone(), Default::default(), said)?;
                }
                self.arguments(text, said);
            }
        }
        Ok(None)
    }

    /// The engine has ended this leg.
    pub(crate) fn end(&mut self, reason: FinishReason, said: &mut Vec<Said>) -> Result<Turn, Error> {
        let reason = match (reason, &self.call) {
            (FinishReason::StopString(_), Some(Call { is_whole: false, .. })) => FinishReason::Length,
            _ => reason,
        };
        let is_whole =
            matches!(reason, FinishReason::Stop | FinishReason::StopString(_) | FinishReason::ToolCalls);
        let owes = self.may_turn() && self.demands.bind_the_answer();
        match self.leg {
            Leg::Pick if is_whole => return self.picked(),
            Leg::Arguments(_) if is_whole => return self.called(said),
            Leg::Free if owes && is_whole && self.ids.is_empty() => return Ok(self.after_thought()),
            // It only might have called again.
            Leg::Free if owes && self.call.is_none() && !self.ids.is_empty() => {
                return Ok(Turn::End(FinishReason::ToolCalls));
            }
            Leg::Free if !owes || self.is_thinking() || self.call.is_some() => {
                self.parser.iter_mut().for_each(|parser| parser.end(is_whole));
                self.follow(said, false)?;
            }
            _ => {}
        }
        if !is_whole {
            self.say_aside(said);
            return Ok(Turn::End(reason));
        }
        self.close_call(said)?;
        match &self.demands.format {
            _ if !self.ids.is_empty() => return Ok(Turn::End(FinishReason::ToolCalls)),
            _ if self.demands.must_call => return Err(unmet("tool_choice", "it made no call")),
            Some(form) => form.check.verify(&self.bound).map_err(|error| match reason {
                FinishReason::StopString(_) => Error::invalid(
                    "stop",
                    format!("cut short the form that `{}` asks for", form.constraint.param),
                ),
                _ => error,
            })?,
            None => {}
        }
        Ok(Turn::End(if reason == FinishReason::ToolCalls { FinishReason::Stop } else { reason }))
    }

    fn follow(&mut self, said: &mut Vec<Said>, may_turn: bool) -> Result<Option<Turn>, Error> {
        let (demands, may_turn) = (self.demands.clone(), may_turn && self.syntax.is_some());
        while let Some(piece) = self.parser.as_mut().and_then(Parser::next) {
            match piece {
                Piece::Reasoning(text) => said.push(Said::Reasoning(text)),
                Piece::Content(text) => self.content(text, said),
                Piece::Arguments(text) => self.arguments(text, said),
                Piece::ThoughtEnd if may_turn && self.is_obliged() => return Ok(Some(self.after_thought())),
                Piece::Answer if may_turn && demands.bind_the_answer() => {
                    let back = self.abandon();
                    let turn = if self.ids.is_empty() {
                        Turn::Steer(back, self.oblige())
                    } else {
                        Turn::End(FinishReason::ToolCalls)
                    };
                    return Ok(Some(turn));
                }
                Piece::ThoughtEnd | Piece::Answer => {}
                Piece::Call(name) => match demands.tools.iter().position(|tool| tool.name == name) {
                    Some(tool) if may_turn && self.form(tool).is_some() => {
                        return Ok(Some(Turn::Steer(self.abandon(), self.head(tool))));
                    }
                    None if demands.must_call && !self.ids.is_empty() => {
                        return Ok(Some(Turn::End(FinishReason::ToolCalls)));
                    }
                    _ => self.open_call(name, Default::default(), said)?,
                },
                Piece::CallEnd => {
                    self.close_call(said)?;
                    if may_turn && demands.single_call {
                        return Ok(Some(Turn::End(FinishReason::ToolCalls)));
                    }
                }
            }
        }
        Ok(None)
    }

    /// Whether the model has no choice of what comes after its reasoning.
    fn is_obliged(&self) -> bool {
        self.demands.must_call || (self.demands.format.is_some() && self.demands.tools.is_empty())
    }

    fn format(&self) -> CallFormat {
        self.syntax.map_or(CallFormat::Plain, |syntax| syntax.format)
    }

    /// Enters the leg that is due, and returns the words that lead into it.
    fn oblige(&mut self) -> String {
        let format = self.format();
        match (self.demands.must_call, self.demands.only) {
            (true, Some(tool)) => return format.opening().to_owned() + &self.head(tool),
            (true, None) => self.leg = Leg::Pick,
            (false, _) => self.leg = Leg::Answer,
        }
        format.answer().to_owned() + if self.leg == Leg::Pick { format.opening() } else { "" }
    }

    fn head(&mut self, tool: usize) -> String {
        self.leg = Leg::Arguments(tool);
        self.format().head(&self.demands.tools[tool].name)
    }

    fn after_thought(&mut self) -> Turn {
        let thought = self.syntax.and_then(|syntax| syntax.thought);
        let words = match (thought, &self.parser) {
            (Some(thought), Some(parser)) if parser.is_thinking() => [thought.close, thought.gap].concat(),
            (Some(thought), _) if self.is_obliged() => thought.gap.to_owned(),
            _ => String::new(),
        };
        let (back, lead) = (self.abandon(), self.oblige());
        // A pick is taken back with all its words, and these must stay.
        self.bound = if self.leg == Leg::Pick { words.clone() } else { String::new() };
        Turn::Steer(back, words + &lead)
    }

    fn picked(&mut self) -> Result<Turn, Error> {
        let text = std::mem::take(&mut self.bound);
        let (before, pick) = text.split_at(text.find('{').unwrap_or(0));
        let pick: Value = serde_json::from_str(pick).unwrap_or_default();
        let tool = self.demands.tools.iter().position(|tool| pick["name"] == tool.name);
        let tool = tool.ok_or_else(|| unmet("tool_choice", "it named no tool"))?;
        Ok(Turn::Steer(Back::Leg, [before, self.format().opening(), &self.head(tool)].concat()))
    }

    fn called(&mut self, said: &mut Vec<Said>) -> Result<Turn, Error> {
        if self.call.is_none() {
            return Err(unmet("tools", "it wrote no arguments"));
        }
        self.close_call(said)?;
        self.abandon();
        self.leg = Leg::Free;
        Ok(match self.format().closing().filter(|_| !self.demands.single_call) {
            Some(closing) => Turn::Steer(Back::Bytes(0), closing.into()),
            None => Turn::End(FinishReason::ToolCalls),
        })
    }

    fn abandon(&mut self) -> Back {
        Back::Bytes(self.parser.as_mut().map_or(0, Parser::abandon))
    }

    fn form(&self, tool: usize) -> Option<&Form> {
        self.demands.tools[tool].form.as_ref()
    }

    fn content(&mut self, text: String, said: &mut Vec<Said>) {
        if self.demands.format.is_some() {
            self.bound += &text;
        }
        match &self.call {
            Some(Call { is_whole: false, .. }) if self.syntax.is_none() => self.aside += &text,
            _ => said.push(Said::Content(text)),
        }
    }

    fn say_aside(&mut self, said: &mut Vec<Said>) {
        said.extend((!self.aside.is_empty()).then(|| Said::Content(std::mem::take(&mut self.aside))));
    }

    fn open_call(&mut self, name: String, label: relayed::Label, said: &mut Vec<Said>) -> Result<(), Error> {
        self.close_call(said)?;
        let tool = self.demands.tools.iter().position(|tool| tool.name == name);
        if self.demands.must_call && tool.and_then(|tool| self.form(tool)).is_none() {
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
            nesting: Nesting::default(),
            is_whole: false,
        });
        said.push(Said::Call { id, name });
        Ok(())
    }

    fn arguments(&mut self, text: String, said: &mut Vec<Said>) {
        let Some(call) = &mut self.call else { return };
        let text = if call.arguments.is_empty() { text.trim_start().to_owned() } else { text };
        call.is_whole = call.is_whole || call.nesting.read(&text).is_some();
        call.arguments += &text;
        said.extend((!text.is_empty()).then_some(Said::Arguments(text)));
        if call.is_whole {
            self.say_aside(said);
        }
    }

    fn close_call(&mut self, said: &mut Vec<Said>) -> Result<(), Error> {
        if self.call.as_ref().is_some_and(|call| call.arguments.is_empty()) {
            self.arguments("{}".into(), said);
        }
        self.say_aside(said);
        let Some(Call { tool: Some(tool), arguments, .. }) = self.call.take() else { return Ok(()) };
        let is_bound = self.demands.tools[tool].is_strict || self.demands.must_call;
        self.form(tool).filter(|_| is_bound).map_or(Ok(()), |form| form.check.verify(&arguments))
    }
}
