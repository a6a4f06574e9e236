//! Estimates token counts where no tokenizer here can count them.
//!
//! A text is measured by what it consists of: words, digits, Chinese characters and so on. Each kind starts with a
//! usual number of tokens, which is then learned from the counts that the backend reports.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use roundhouse_api::{Prompt, Role};

use crate::census::{Census, WORD_LETTERS};

/// Something that a prompt or a reply consists of.
#[derive(Clone, Copy)]
enum Kind {
    /// Up to five letters of a word.
    Letters,
    Digit,
    /// Punctuation, or a run of white space.
    Sign,
    /// A character of so many bytes: mostly Cyrillic, Greek or Arabic; Chinese, Japanese or Korean; an emoji.
    TwoBytes,
    ThreeBytes,
    FourBytes,
    /// A chunk of a reply that is so short that it is probably one token.
    ShortChunk,
    Message,
    Image,
    /// What a template adds once, such as a system prompt of its own.
    Template,
}

const KINDS: usize = Kind::Template as usize + 1;
/// The usual tokens for one of each kind, and the least and the most that can be learned. The least is what the best
/// tokenizers need for real text, so that a prompt of dashes, which takes far less, does not make later ones cheap.
const USUAL: [f64; KINDS] = [1.0, 1.0, 0.8, 0.6, 1.4, 2.5, 1.0, 5.0, 1000.0, 5.0];
const LEAST: [f64; KINDS] = [0.85, 0.25, 0.4, 0.2, 0.5, 1.0, 0.5, 2.0, 100.0, 1.0];
const MOST: [f64; KINDS] = [40.0, 8.0, 8.0, 8.0, 8.0, 8.0, 16.0, 50.0, 50_000.0, 2000.0];
const SPACES_OF_A_TOKEN: f64 = 8.0;
const SHORT_CHUNK_TOKENS: f64 = 3.0;
/// About how many reports a ratio is averaged over.
const MEMORY: f64 = 8.0;

/// How much of each [`Kind`] a text has.
#[derive(Clone, Copy, Default)]
pub(crate) struct Measure([f64; KINDS]);

impl Measure {
    pub(crate) fn of_prompt(prompt: &Prompt) -> Self {
        let mut measure = Self::default();
        match prompt {
            Prompt::Tokens(ids) => measure.add(Kind::ShortChunk, ids.len() as f64),
            Prompt::Text(text) => measure.add_text(text),
            Prompt::Chat(chat) => {
                chat.texts().for_each(|text| measure.add_text(text));
                chat.values()
                    .for_each(|value| measure.add_text(&serde_json::to_string(value).unwrap_or_default()));
                for message in &chat.messages {
                    // A result is wrapped twice: in its own markers, and in those of a turn.
                    measure.add(Kind::Message, if message.role == Role::Tool { 2.0 } else { 1.0 });
                    measure.add(Kind::Image, message.images.len() as f64);
                }
                measure.add(Kind::Template, 1.0);
            }
        }
        measure
    }

    pub(crate) fn add_text(&mut self, text: &str) {
        let census = Census::of(text);
        // A word has one token for its first letters, and a share of one for each further letter.
        let usual = census.words as f64 + census.later_letters as f64 / WORD_LETTERS as f64;
        self.add(Kind::Letters, usual + census.letters_of_long_runs as f64 / WORD_LETTERS as f64);
        self.add(Kind::Digit, census.digits as f64);
        // One space belongs to the word after it, and a token holds several more.
        let blanks = census.runs_of_spaces as f64 + census.later_spaces as f64 / SPACES_OF_A_TOKEN;
        self.add(Kind::Sign, census.signs as f64 + blanks);
        for (kind, count) in [Kind::TwoBytes, Kind::ThreeBytes, Kind::FourBytes].into_iter().zip(census.wide)
        {
            self.add(kind, count as f64);
        }
    }

    /// Adds one chunk of a reply. Most engines send a token in each, but some send many.
    pub(crate) fn add_chunk(&mut self, text: &str) {
        let mut chunk = Self::default();
        // Most are one short word, and need no measuring.
        if text.len() > 2 * WORD_LETTERS || !text.bytes().skip(1).all(|byte| byte.is_ascii_alphabetic()) {
            chunk.add_text(text);
        }
        if chunk.tokens(&USUAL) < SHORT_CHUNK_TOKENS {
            self.add(Kind::ShortChunk, 1.0);
        } else {
            self.0.iter_mut().zip(chunk.0).for_each(|(amount, more)| *amount += more);
        }
    }

    fn add(&mut self, kind: Kind, amount: f64) {
        self.0[kind as usize] += amount;
    }

    fn tokens(&self, ratios: &[f64; KINDS]) -> f64 {
        self.0.iter().zip(ratios).map(|(amount, ratio)| amount * ratio).sum()
    }
}

/// The tokens for one of each [`Kind`].
#[derive(Clone, Copy)]
pub(crate) struct Ratios {
    tokens: [f64; KINDS],
    /// How many reports each has been learned from. A report counts by the kind's share in it.
    evidence: [f64; KINDS],
}

impl Default for Ratios {
    fn default() -> Self {
        Self { tokens: USUAL, evidence: [0.0; KINDS] }
    }
}

impl Ratios {
    pub(crate) fn estimate(&self, measure: &Measure) -> usize {
        measure.tokens(&self.tokens).round() as usize
    }

    /// Shares the error out between the kinds: most to those that weigh most, and are least known.
    fn learn(&mut self, measure: &Measure, reported: usize) {
        let estimate = measure.tokens(&self.tokens);
        if estimate <= 0.0 || reported == 0 {
            return;
        }
        let shares: [f64; KINDS] = std::array::from_fn(|kind| measure.0[kind] * self.tokens[kind] / estimate);
        let squares: f64 = shares.iter().map(|share| share * share).sum();
        let error = reported as f64 / estimate - 1.0;
        for (kind, share) in shares.into_iter().enumerate() {
            let rate = 1.0 / (1.0 + self.evidence[kind]).min(MEMORY);
            let learned = self.tokens[kind] * (1.0 + rate * error * share / squares);
            self.tokens[kind] = learned.clamp(LEAST[kind], MOST[kind]);
            self.evidence[kind] += share;
        }
    }
}

/// The ratios for prompts and for replies. They are kept apart, since a reply may be charged for hidden reasoning.
#[derive(Clone, Copy, Default)]
pub(crate) struct TokenRatios {
    pub(crate) prompt: Ratios,
    pub(crate) output: Ratios,
}

/// What has been learned of one backend's tokens. Each tenant has ratios of its own, so that no other's odd texts
/// decide what it is charged.
#[derive(Default)]
pub struct TokenEstimator(Mutex<HashMap<Arc<str>, TokenRatios>>);

impl TokenEstimator {
    pub(crate) fn ratios(&self, tenant: &str) -> TokenRatios {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(tenant).copied().unwrap_or_default()
    }

    /// Each measure comes with the count that the engine reported for it, if it did.
    pub(crate) fn learn(
        &self,
        tenant: &Arc<str>,
        prompt: (&Measure, Option<usize>),
        output: (&Measure, Option<usize>),
    ) {
        let mut by_tenant = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let ratios = by_tenant.entry(tenant.clone()).or_default();
        ratios.prompt.learn(prompt.0, prompt.1.unwrap_or(0));
        ratios.output.learn(output.0, output.1.unwrap_or(0));
    }
}

/// The estimate for one job, which grows with its reply.
#[derive(Clone)]
pub(crate) struct JobEstimate {
    pub(crate) estimator: Arc<TokenEstimator>,
    pub(crate) tenant: Arc<str>,
    pub(crate) output_ratios: Ratios,
    pub(crate) prompt: Measure,
    pub(crate) output: Measure,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(text: &str) -> Measure {
        Measure::of_prompt(&Prompt::Text(text.into()))
    }

    #[test]
    fn the_first_estimate_follows_the_script() {
        for (text, tokens) in
            [("The night train is late again.", 7), ("3141592653", 10), ("火车又晚点了", 8), ("", 0)]
        {
            assert_eq!(Ratios::default().estimate(&measure(text)), tokens, "{text}");
        }
    }

    #[test]
    fn a_chunk_is_one_token_unless_it_is_long() {
        let estimate = |chunks: &[&str]| {
            let mut measure = Measure::default();
            chunks.iter().for_each(|chunk| measure.add_chunk(chunk));
            Ratios::default().estimate(&measure)
        };
        assert_eq!(estimate(&[" international", "火车", " ", "42"]), 4);
        assert_eq!(estimate(&[&" word".repeat(16)]), 16);
    }

    #[test]
    fn a_text_that_takes_very_few_tokens_does_not_make_prose_cheap() {
        let mut ratios = Ratios::default();
        for cheap in ["-", "a"] {
            ratios.learn(&measure(&cheap.repeat(10_000)), 100);
        }
        // The best tokenizers take 700 tokens for this.
        assert!(ratios.estimate(&measure(&"The night train is late again. ".repeat(100))) >= 550);
    }

    #[test]
    fn mixed_texts_are_estimated_within_a_tenth_after_some_reports_from_any_tokenizer() {
        let pieces = ["train ", "7", "火", "ж", "🚂", ","];
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let true_tokens = pieces.map(|piece| (piece.len() as f64 * (0.25 + 0.75 * rng.f64())).max(0.4));
            let mut ratios = Ratios::default();
            for report in 0..200 {
                // Mostly of one kind, as real texts are.
                let main = rng.usize(..pieces.len());
                let counts: [usize; 6] =
                    std::array::from_fn(|kind| rng.usize(..20) + 500 * usize::from(kind == main));
                let text: String =
                    pieces.iter().zip(counts).map(|(piece, count)| piece.repeat(count)).collect();
                let tokens: f64 =
                    true_tokens.iter().zip(counts).map(|(each, count)| each * count as f64).sum();
                let estimate = ratios.estimate(&measure(&text)) as f64;
                assert!(
                    report < 150 || (estimate / tokens - 1.0).abs() < 0.1,
                    "{seed}: {estimate} for {tokens}"
                );
                ratios.learn(&measure(&text), tokens as usize);
            }
        }
    }
}
