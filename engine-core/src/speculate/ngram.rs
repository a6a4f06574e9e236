//! Guesses how a sequence goes on, from what followed its last tokens before: in itself, or in an earlier reply.
//!
//! Every guess is scored against the tokens that then come, whether or not it was computed. So a
//! sequence whose guesses miss costs only the search, and starts to draft again when they hit.

use super::history::Replies;

/// The weight of the newest guess in a rate of hits.
const ADAPTATION: f32 = 0.125;
const SHORTEST_MATCH: usize = 2;
pub(super) const LONGEST_MATCH: usize = 16;

/// Proposes draft tokens for one sequence, and learns how often they are right.
pub(crate) struct NgramProposer {
    own: Guess,
    earlier: Guess,
}

/// The last guess from one text, and how that text's guesses have fared.
#[derive(Default)]
struct Guess {
    /// How often the next token was right, after a short, a middling and a long match.
    hits: [f32; 3],
    tokens: Vec<u32>,
    /// The position of the first token, and the length of the match before it.
    from: usize,
    matched: usize,
}

impl Default for NgramProposer {
    fn default() -> Self {
        Self {
            own: Guess { hits: [0.2, 0.5, 0.85], ..Guess::default() },
            earlier: Guess { hits: [0.1, 0.35, 0.6], ..Guess::default() },
        }
    }
}

fn class(matched: usize) -> usize {
    usize::from(matched >= 4) + usize::from(matched >= 8)
}

impl Guess {
    /// Scores the last guess by what `tokens` have become, and takes a new one that follows a match of some length.
    fn replace(&mut self, tokens: &[u32], found: Option<(impl Iterator<Item = u32>, usize)>, most: usize) {
        for (index, (guessed, came)) in self.tokens.drain(..).zip(&tokens[self.from..]).enumerate() {
            let hits = &mut self.hits[class(self.matched + index)];
            *hits += ADAPTATION * (f32::from(guessed == *came) - *hits);
            if guessed != *came {
                break;
            }
        }
        if let Some((guess, matched @ SHORTEST_MATCH..)) = found {
            self.tokens.extend(guess.take(most));
            self.from = tokens.len();
            self.matched = matched;
        }
    }

    /// That its first token is right.
    fn chance(&self) -> f32 {
        if self.tokens.is_empty() { 0.0 } else { self.hits[class(self.matched)] }
    }

    fn worthwhile(&self, bar: f32) -> &[u32] {
        let mut chance = 1.0;
        let worthwhile = (self.matched..self.matched + self.tokens.len()).take_while(|matched| {
            chance *= self.hits[class(*matched)];
            chance >= bar
        });
        &self.tokens[..worthwhile.count()]
    }
}

impl NgramProposer {
    /// Up to `most` tokens after `tokens` whose chance of being right reaches `bar`, and that of the first.
    pub(super) fn draft(
        &mut self,
        tokens: &[u32],
        replies: Option<&Replies>,
        most: usize,
        bar: f32,
    ) -> (&[u32], f32) {
        // A match near the end is a repetition, which goes on with its own period.
        let own = longest_match(tokens)
            .map(|(source, matched)| (tokens[source..].iter().copied().cycle(), matched));
        self.own.replace(tokens, own, most);
        self.earlier.replace(tokens, replies.and_then(|replies| replies.continuation(tokens)), most);
        let best = if self.earlier.chance() > self.own.chance() { &self.earlier } else { &self.own };
        (best.worthwhile(bar), best.chance())
    }
}

/// Where the longest earlier copy of the last tokens ends, and its length. The latest wins a tie.
fn longest_match(tokens: &[u32]) -> Option<(usize, usize)> {
    let (last, earlier) = tokens.split_last()?;
    let mut best = (0, 0);
    let mut before = earlier.len();
    while let Some(index) = earlier[..before].iter().rposition(|token| token == last) {
        let pairs = tokens[..=index].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let matched = pairs.take_while(|(a, b)| a == b).count();
        if matched > best.1 {
            best = (index + 1, matched);
        }
        before = if matched == LONGEST_MATCH { 0 } else { index };
    }
    (best.1 >= SHORTEST_MATCH).then_some(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps that it takes to write `text` from `start` on, and the rows that are computed in vain.
    fn cost(text: &[u32], start: usize) -> (usize, usize) {
        let mut proposer = NgramProposer::default();
        let mut known = start;
        let mut steps = 0;
        let mut wasted = 0;
        while known < text.len() {
            let (draft, _) = proposer.draft(&text[..known], None, 7.min(text.len() - known - 1), 0.33);
            let right = draft.iter().zip(&text[known..]).take_while(|(a, b)| a == b).count();
            (known, steps, wasted) = (known + right + 1, steps + 1, wasted + draft.len() - right);
        }
        (steps, wasted)
    }

    #[test]
    fn a_copy_takes_few_steps() {
        let text = (0..400).collect::<Vec<u32>>().repeat(2);
        let (steps, wasted) = cost(&text, 400);
        assert!(steps < 60 && wasted == 0, "{steps} steps, {wasted} wasted");
    }

    #[test]
    fn drafting_stops_where_matches_mislead_and_starts_again_where_they_do_not() {
        let mut rng = fastrand::Rng::with_seed(1);
        // The same five tokens again and again, each time followed by something new.
        let misleading: Vec<u32> =
            (0..200).flat_map(|_| [rng.u32(9..), 1, 2, 3, 4, 5, rng.u32(9..)]).collect();
        assert!(cost(&misleading, 7).1 < misleading.len() / 10);
        let noise: Vec<u32> = (0..2000).map(|_| rng.u32(..12)).collect();
        let (steps, wasted) = cost(&noise, 10);
        assert!(wasted < 100, "{wasted} wasted");
        assert!(cost(&noise.repeat(2), 10).0 < steps + 300);
    }
}
