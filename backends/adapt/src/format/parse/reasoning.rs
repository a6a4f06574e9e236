//! The parser within a thought, where a call may be the real one or only a draft of it.

use super::rules::{Action, RuleSet};
use super::{Ending, Found, ParseEvent, Parser, State};
use crate::format::marker::{Incomplete, Input};

impl Parser {
    pub(super) fn reasoning(&mut self, rules: &RuleSet, is_begun: bool) -> Result<(), Incomplete> {
        if !is_begun {
            self.cursor = self.buffer.len() - self.input().text.trim_ascii_start().len();
            // The prompt may have opened the thought, and the model open it again.
            let input = Input { is_final: self.ending != Ending::Open, ..self.input() };
            let open =
                self.syntax.format.description.reasoning.as_ref().map_or("", |markers| markers.open.trim());
            if input.text.is_empty() {
                return Err(Incomplete);
            } else if !open.is_empty() && input.starts_with(open)? {
                self.cursor += open.len();
                return Ok(());
            }
            self.state = State::Reasoning { is_begun: true };
        }
        let counts = |parser: &Self, found: &Found| {
            !matches!(found.action, Action::Call(_)) || parser.tool(&found.name).is_some()
        };
        let (blanks, found) = self.give_until_marker(ParseEvent::Reasoning, rules, counts)?;
        match found.action {
            Action::Call(_) => self.state = State::CallInReasoning { scanned: 0 },
            // The text was cut within a marker.
            Action::Skip => self.cursor = self.buffer.len(),
            _ => {
                self.cursor += blanks;
                self.events.push(ParseEvent::ThoughtEnd);
                self.follow(found);
            }
        }
        Ok(())
    }

    pub(super) fn call_in_reasoning(&mut self, scanned: usize) -> Result<(), Incomplete> {
        let syntax = self.syntax.clone();
        let format = &syntax.format;
        let close = format.description.reasoning.as_ref().map_or("", |markers| markers.close.trim());
        let input = self.input();
        let end = input.text[scanned..].find(close).map(|at| scanned + at);
        let unsure = input.text.floor_char_boundary(input.text.len().saturating_sub(close.len()));
        let is_last = end.map_or(Ok(true), |end| input.after(end + close.len()).is_over());
        match (is_last, self.ending) {
            (Ok(true), Ending::Whole) => self.state = State::Lead,
            (Ok(true) | Err(Incomplete), Ending::Open) => {
                self.state = State::CallInReasoning { scanned: end.unwrap_or(unsure) };
                return Err(Incomplete);
            }
            _ => {
                let draft = input.text[..end.unwrap_or(input.text.len())].trim_ascii_end();
                self.give(ParseEvent::Reasoning, draft.len());
                self.state = State::Reasoning { is_begun: true };
            }
        }
        self.has_marker = true;
        Ok(())
    }
}
