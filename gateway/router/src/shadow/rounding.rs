//! Tells texts that part through floating-point rounding from texts that really differ.
//!
//! Two engines with the same weights give slightly different logits, so their greedy texts part at the first near
//! tie. A replay with logprobs shows how far the token that an engine took was ahead of the other engine's.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use roundhouse_api::{Event, Logprob, TokenLogprobs};

use super::summary::{ChoiceSummary, Position, Summary};

/// The largest gap in logprob that rounding may reverse. `conformance diff` has the same default.
pub(super) const TOLERANCE: f32 = 0.25;
/// How far a replay is read past a parting, and how far before one a token can start that decides it.
const MARGIN_BYTES: usize = 32;
/// The most tokens that are kept of one replay.
const MAX_TOKENS: usize = 8192;

/// A reply that was generated again with logprobs, as far as the places where two earlier replies parted.
pub(super) struct Replay {
    /// By the index of the choice.
    partings: BTreeMap<usize, Position>,
    summary: Summary,
    tokens: BTreeMap<usize, Vec<TokenLogprobs>>,
    token_count: usize,
}

impl Replay {
    pub(super) fn new(partings: &BTreeMap<usize, Position>) -> Self {
        Self {
            partings: partings.clone(),
            summary: Summary::default(),
            tokens: BTreeMap::new(),
            token_count: 0,
        }
    }

    /// Breaks once the rest of the reply is of no use.
    pub(super) fn add(&mut self, event: Event) -> ControlFlow<()> {
        self.summary.add(&event);
        if let Event::Text { choice, logprobs, .. } = event {
            self.token_count += logprobs.len();
            self.tokens.entry(choice).or_default().extend(logprobs);
        }
        let is_past = |(index, parting): (&usize, &Position)| {
            let choice = self.summary.choices.get(index);
            choice.is_some_and(|choice| choice.part(parting.part).len() > parting.byte + MARGIN_BYTES)
        };
        if self.partings.iter().all(is_past) || self.token_count >= MAX_TOKENS || self.summary.is_full() {
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    }

    /// The largest lead, over all choices that differ, of this engine's token over that of the `other` engine.
    /// `own` is what this engine said the first time. `None` if the logprobs do not tell.
    pub(super) fn lead(&self, other: &Summary, own: &Summary) -> Option<f32> {
        let mut leads = Vec::new();
        for (index, first_parting) in &self.partings {
            leads.push(self.lead_in_choice(*index, *first_parting, other, own));
        }
        let largest = leads.iter().flatten().copied().reduce(f32::max)?;
        (largest > TOLERANCE || !leads.contains(&None)).then_some(largest)
    }

    fn lead_in_choice(&self, index: usize, first: Position, other: &Summary, own: &Summary) -> Option<f32> {
        let replayed = self.summary.choices.get(&index)?;
        let mut rival = other.choices.get(&index)?;
        // The tie may have tipped the other way this time.
        if replayed.parting(rival).is_none_or(|parting| parting > first) {
            rival = own.choices.get(&index)?;
        }
        let parting = replayed.parting(rival)?;
        let is_cancelled_there =
            replayed.finish_reason.is_none() && parting.byte == replayed.part(parting.part).len();
        if is_cancelled_there && replayed.parts.iter().skip(parting.part + 1).all(Vec::is_empty) {
            return None;
        }
        let tokens = self.tokens.get(&index)?;
        let spelled = Vec::from_iter(tokens.iter().flat_map(|token| &token.bytes).copied());
        let offset = locate(&spelled, replayed, parting)?;
        lead_at(tokens, &spelled, offset, &rival.part(parting.part)[parting.byte..])
    }

    /// Whether the two score the text that they share otherwise, by more than rounding. A near tie is no excuse
    /// between two different models.
    pub(super) fn drifts_from(&self, other: &Self) -> bool {
        let mut distances = Vec::new();
        for (index, ours) in &self.tokens {
            for (ours, theirs) in ours.iter().zip(other.tokens.get(index).into_iter().flatten()) {
                if ours.bytes != theirs.bytes {
                    break;
                }
                distances.extend(distance(ours, theirs));
            }
        }
        distances.sort_by(f32::total_cmp);
        distances.get(distances.len() / 2).is_some_and(|median| *median > TOLERANCE)
    }
}

/// Finds a position of the parsed text in the bytes of the tokens, which also spell the markers around its parts.
fn locate(spelled: &[u8], choice: &ChoiceSummary, position: Position) -> Option<usize> {
    let find = |text: &[u8], from: usize| {
        let found = spelled[from..].windows(text.len()).position(|window| window == text)?;
        Some(from + found)
    };
    let mut searched = 0;
    for earlier in choice.parts.iter().take(position.part).filter(|part| !part.is_empty()) {
        // Some engines give no logprobs for reasoning.
        if let Some(start) = find(earlier, searched) {
            searched = start + earlier.len();
        }
    }
    let part = choice.part(position.part);
    if part.is_empty() {
        // After another part, it is not known which marker this one would have followed.
        return (searched == 0).then_some(0);
    }
    let known = &part[..part.len().min(position.byte + 1)];
    Some(find(known, searched)? + position.byte)
}

/// How far the token at `offset` was ahead of one that would have gone on with `rest` there.
fn lead_at(tokens: &[TokenLogprobs], spelled: &[u8], offset: usize, rest: &[u8]) -> Option<f32> {
    let mut leads = Vec::new();
    let mut end = 0;
    for token in tokens {
        let start = end;
        end += token.bytes.len();
        let is_last = end > offset;
        if !is_last && offset - start > MARGIN_BYTES {
            continue;
        }
        let logprob = token.logprob?;
        let wanted = [&spelled[start..offset], &rest[..rest.len().min(4 * MARGIN_BYTES)]].concat();
        let leads_there = |rival: &&Logprob| {
            if rival.bytes == token.bytes {
                return false;
            }
            let ends_the_text = wanted.is_empty() && is_marker(rival);
            let reaches_the_parting = is_last || start + rival.bytes.len() > offset;
            ends_the_text
                || (reaches_the_parting && !rival.bytes.is_empty() && wanted.starts_with(&rival.bytes))
        };
        leads.extend(token.top.iter().filter(leads_there).map(|rival| (logprob - rival.logprob).abs()));
        if is_last {
            // A token that is not listed is behind all that are.
            let least = token.top.iter().map(|rival| logprob - rival.logprob).reduce(f32::max);
            leads.extend(least.filter(|least| *least > TOLERANCE));
            break;
        }
    }
    leads.into_iter().reduce(f32::min)
}

/// Without a tokenizer, an end token is known only by how engines spell one.
fn is_marker(token: &Logprob) -> bool {
    token.is_special
        || token.bytes.is_empty()
        || (token.bytes.starts_with(b"<") && token.bytes.ends_with(b">"))
}

/// The mean gap in logprob between the alternatives that both list, or infinity if that is under half of them.
fn distance(ours: &TokenLogprobs, theirs: &TokenLogprobs) -> Option<f32> {
    let listed = ours.top.len().min(theirs.top.len());
    if listed == 0 {
        return None;
    }
    let gap = |one: &Logprob| {
        let gaps = theirs.top.iter().filter(|other| other.bytes == one.bytes);
        gaps.map(|other| (one.logprob - other.logprob).abs()).reduce(f32::min)
    };
    let gaps = Vec::from_iter(ours.top.iter().filter_map(gap));
    Some(if 2 * gaps.len() < listed { f32::INFINITY } else { gaps.iter().sum::<f32>() / gaps.len() as f32 })
}

#[cfg(test)]
mod tests {
    use roundhouse_api::FinishReason;

    use super::*;

    /// A token is the first of its alternatives. `text` is what it adds to the content.
    fn step(text: &str, top: [(&str, f32); 3]) -> Event {
        let top =
            top.map(|(token, logprob)| Logprob { id: None, is_special: false, bytes: token.into(), logprob });
        let bytes = top[0].bytes.clone();
        let logprob = Some(top[0].logprob);
        let token = TokenLogprobs { id: None, is_special: false, bytes, offset: 0, logprob, top: top.into() };
        Event::Text { choice: 0, text: text.into(), tokens: 1, logprobs: vec![token] }
    }

    fn saying(text: &str) -> Summary {
        let mut summary = Summary::default();
        summary.add(&Event::Text { choice: 0, text: text.into(), tokens: 1, logprobs: vec![] });
        summary
    }

    /// Says "Go in now", with each alternative `shift` further behind.
    fn replay(partings: &BTreeMap<usize, Position>, shift: f32) -> Replay {
        let mut replay = Replay::new(partings);
        for event in [
            step("", [("<marker>", 0.0), ("a", -20.0 - shift), ("b", -30.0 - shift)]),
            step("Go", [("Go", -1.0), ("Run", -1.125), ("Walk", -4.0)]),
            step(" in", [(" in", -1.0), (" into", -1.5 - shift), (" up", -6.0 - shift)]),
            step(" now", [(" now", 0.0), ("<end>", -7.0 - shift), ("!", -9.0 - shift)]),
            Event::Finished { choice: 0, reason: FinishReason::Stop },
        ] {
            assert!(replay.add(event).is_continue());
        }
        replay
    }

    fn lead(own: &str, other: &str) -> Option<f32> {
        let [own, other] = [own, other].map(saying);
        replay(&own.partings(&other).unwrap(), 0.0).lead(&other, &own)
    }

    #[test]
    fn the_lead_is_over_the_token_that_the_other_engine_took() {
        for (other, expected) in
            [("Run", 0.125), ("Walk", 3.0), ("Fly", 3.0), ("Go into it", 0.5), ("Go up", 5.0), ("Go in", 7.0)]
        {
            assert_eq!(lead("Go in now", other), Some(expected), "{other}");
        }
    }

    #[test]
    fn a_replay_that_tips_the_other_way_is_measured_against_its_own_first_reply() {
        assert_eq!(lead("Run", "Go in now"), Some(0.125));
    }

    #[test]
    fn a_reply_that_ends_at_the_parting_has_no_lead() {
        assert_eq!(lead("Go in now", "Go in now!"), None);
    }

    #[test]
    fn engines_drift_only_if_most_tokens_are_scored_otherwise() {
        let partings = saying("Go in now").partings(&saying("Go in now!")).unwrap();
        let drifts = |shift| replay(&partings, 0.0).drifts_from(&replay(&partings, shift));
        assert_eq!([0.0, 0.1, 2.0].map(drifts), [false, false, true]);
    }
}
