//! Keeps enough of a reply to compare it with another, in bounded memory.

use std::collections::BTreeMap;

use roundhouse_api::{Event, FinishReason, Usage};

use crate::shadow_results::Outcome;

/// The most text that is kept of one reply. The rest is only hashed.
const MAX_KEPT_BYTES: usize = 32 << 10;
const REASONING: usize = 0;
const CONTENT: usize = 1;

/// What is compared of a reply.
#[derive(Default)]
pub(super) struct Summary {
    usage: Usage,
    pub(super) choices: BTreeMap<usize, ChoiceSummary>,
    kept_bytes: usize,
}

/// What one choice has said.
pub(super) struct ChoiceSummary {
    /// Its reasoning, its content, and then the name and the arguments of each call.
    pub(super) parts: Vec<Vec<u8>>,
    /// Where text first had to be left out of `parts`.
    cut: Option<Position>,
    /// Of the reasoning, the content and the calls.
    hashes: [blake3::Hasher; 3],
    pub(super) finish_reason: Option<FinishReason>,
}

/// A place in a choice's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub(super) part: usize,
    pub(super) byte: usize,
}

impl Default for ChoiceSummary {
    fn default() -> Self {
        Self { parts: vec![vec![], vec![]], cut: None, hashes: Default::default(), finish_reason: None }
    }
}

impl Summary {
    pub(super) fn add(&mut self, event: &Event) {
        self.usage.count(event);
        let Some(index) = event.choice() else { return };
        let choice = self.choices.entry(index).or_default();
        let has_room = self.kept_bytes < MAX_KEPT_BYTES;
        let (part, text) = match event {
            Event::Reasoning { text, .. } => (REASONING, text),
            Event::Text { text, .. } => (CONTENT, text),
            Event::Call { name, .. } => {
                choice.hashes[2].update(b"\0");
                let part = choice.parts.len();
                if has_room {
                    choice.parts.extend([vec![], vec![]]);
                }
                (part, name)
            }
            Event::Arguments { text, .. } => ((choice.parts.len() - 1).max(CONTENT + 1), text),
            // An engine that stops at a string itself does not say so.
            Event::Finished { reason: FinishReason::StopString(_), .. } => {
                choice.finish_reason = Some(FinishReason::Stop);
                return;
            }
            Event::Finished { reason, .. } => {
                choice.finish_reason = Some(*reason);
                return;
            }
            _ => return,
        };
        if text.is_empty() {
            return;
        }
        choice.hashes[part.min(2)].update(text.as_bytes());
        match choice.parts.get_mut(part) {
            Some(kept) if has_room => {
                kept.extend_from_slice(text.as_bytes());
                self.kept_bytes += text.len();
            }
            _ => {
                let here = Position { part, byte: choice.part(part).len() };
                choice.cut = Some(choice.cut.map_or(here, |cut| cut.min(here)));
            }
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.kept_bytes >= MAX_KEPT_BYTES
    }

    /// The first difference. Sampled replies differ even on one engine, so only their prompts are compared.
    pub(super) fn compare(&self, other: &Self, is_greedy: bool) -> Outcome {
        let pairs = || self.choices.values().zip(other.choices.values());
        if self.usage.prompt_tokens != other.usage.prompt_tokens {
            Outcome::DifferentPromptTokens
        } else if !is_greedy {
            Outcome::Sampled
        } else if pairs().any(|(ours, theirs)| !ours.says_the_same(theirs)) {
            Outcome::UncheckedText
        } else if pairs().any(|(ours, theirs)| ours.finish_reason != theirs.finish_reason) {
            Outcome::DifferentFinishReason
        } else {
            Outcome::Same
        }
    }

    /// Where each choice that differs parts from the other's. `None` if one does so past the text that was kept.
    pub(super) fn partings(&self, other: &Self) -> Option<BTreeMap<usize, Position>> {
        let mut partings = BTreeMap::new();
        for ((index, ours), theirs) in self.choices.iter().zip(other.choices.values()) {
            if !ours.says_the_same(theirs) {
                partings.insert(*index, ours.parting(theirs)?);
            }
        }
        Some(partings)
    }
}

impl ChoiceSummary {
    pub(super) fn part(&self, index: usize) -> &[u8] {
        self.parts.get(index).map_or(&[], Vec::as_slice)
    }

    fn says_the_same(&self, other: &Self) -> bool {
        self.hashes.iter().zip(&other.hashes).all(|(ours, theirs)| ours.finalize() == theirs.finalize())
    }

    /// The first byte at which the two differ. `None` if they do not, as far as their text was kept.
    pub(super) fn parting(&self, other: &Self) -> Option<Position> {
        let parts = self.parts.len().max(other.parts.len());
        let part = (0..parts).find(|part| self.part(*part) != other.part(*part))?;
        let pairs = self.part(part).iter().zip(other.part(part));
        let position = Position { part, byte: pairs.take_while(|(ours, theirs)| ours == theirs).count() };
        let is_kept = [self.cut, other.cut].into_iter().flatten().all(|cut| position < cut);
        is_kept.then_some(position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(events: &[Event]) -> Summary {
        let mut summary = Summary::default();
        events.iter().for_each(|event| summary.add(event));
        summary
    }

    fn text(text: &str) -> Event {
        Event::Text { choice: 0, text: text.into(), tokens: 1, logprobs: vec![] }
    }

    #[test]
    fn reasoning_content_and_calls_are_compared_apart_however_they_are_chunked() {
        let reasoning = |text: &str| Event::Reasoning { choice: 0, text: text.into(), tokens: 0 };
        let call =
            |name: &str| Event::Call { choice: 0, id: name.into(), name: name.into(), signature: None };
        let live = summary(&[reasoning("so"), text("a"), text("b")]);
        for (events, outcome) in [
            (vec![reasoning("s"), reasoning("o"), text("ab")], Outcome::Same),
            (vec![reasoning("no"), text("ab")], Outcome::UncheckedText),
            (vec![text("soab")], Outcome::UncheckedText),
            (vec![reasoning("so"), text("a"), call("b")], Outcome::UncheckedText),
        ] {
            assert_eq!(live.compare(&summary(&events), true), outcome, "{events:?}");
        }
    }

    #[test]
    fn a_difference_past_the_kept_text_is_found_but_not_placed() {
        let long = text(&"a".repeat(MAX_KEPT_BYTES));
        let [live, mirrored] = ["b", "c"].map(|last| summary(&[long.clone(), text(last)]));
        assert_eq!(live.compare(&mirrored, true), Outcome::UncheckedText);
        assert_eq!(live.partings(&mirrored), None);
        let early = summary(&[text("ab")]);
        assert_eq!(live.partings(&early).unwrap()[&0], Position { part: CONTENT, byte: 1 });
    }
}
