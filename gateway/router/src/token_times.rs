//! Measures the time between a reply's tokens, however its engine groups them.
//!
//! An engine may send several tokens at once, and without a tokenizer their number is known only at the end. So each
//! wait is divided among the tokens that it brought, and all are corrected once the reply's count is known.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use roundhouse_api::{Event, Usage};

/// Tokens that come this soon after the first of a chunk belong to that chunk.
const CHUNK_WINDOW: Duration = Duration::from_millis(5);

/// The waits between the tokens of one reply.
#[derive(Default)]
pub struct TokenTimes {
    /// The latest chunk of each choice.
    chunks: BTreeMap<usize, Chunk>,
    /// Waits of about the same length for a token are added up, so that a long reply takes no more memory.
    waits: BTreeMap<i32, Wait>,
    /// The tokens that the events have counted, which may be an estimate.
    seen: usize,
    shows_reasoning: bool,
}

/// Tokens of one choice that came together.
struct Chunk {
    began: Instant,
    latest: Instant,
    /// The time since the chunk before it began, if there was one.
    wait: Option<Duration>,
    tokens: usize,
}

#[derive(Default)]
struct Wait {
    seconds: f64,
    tokens: usize,
}

/// The index of a histogram's bucket. Each is 5% wider than the one before it.
pub(crate) fn bucket(seconds: f64) -> i32 {
    (seconds.max(1e-6).ln() * 20.0).round() as i32
}

/// The middle of a [`bucket`].
pub(crate) fn bucket_seconds(bucket: i32) -> f64 {
    (f64::from(bucket) / 20.0).exp()
}

impl TokenTimes {
    pub fn add(&mut self, event: &Event, now: Instant) {
        self.shows_reasoning |= matches!(event, Event::Reasoning { .. });
        let Event::Text { choice, tokens: tokens @ 1.., .. } = *event else { return };
        self.seen = self.seen.saturating_add(tokens);
        let mut wait = None;
        if let Some(chunk) = self.chunks.get_mut(&choice) {
            if now - chunk.began < CHUNK_WINDOW {
                chunk.tokens = chunk.tokens.saturating_add(tokens);
                chunk.latest = now;
                return;
            }
            wait = Some(now - chunk.began);
        }
        if let Some(closed) = self.chunks.insert(choice, Chunk { began: now, latest: now, wait, tokens })
            && let Some(wait) = closed.wait
        {
            self.add_wait(wait, closed.tokens);
        }
    }

    fn add_wait(&mut self, time: Duration, tokens: usize) {
        let wait = self.waits.entry(bucket(time.as_secs_f64() / tokens as f64)).or_default();
        wait.seconds += time.as_secs_f64();
        wait.tokens = wait.tokens.saturating_add(tokens);
    }

    /// How many tokens a finished reply had for each that its events counted. `None` if it had none.
    pub fn correction(&self, usage: Usage) -> Option<f64> {
        // A hosted API may count reasoning that it never sends.
        let hidden = if self.shows_reasoning { 0 } else { usage.reasoning_tokens };
        let sent = usage.output_tokens.saturating_sub(hidden);
        (sent > 0 && self.seen > 0).then(|| sent as f64 / self.seen as f64)
    }

    /// Returns pairs of a time for one token, in seconds, and the number of tokens that took so long. Every token
    /// but the first of each choice is among them.
    pub fn finish(mut self, correction: f64) -> Vec<(f64, usize)> {
        let chunks = std::mem::take(&mut self.chunks);
        for chunk in chunks.values() {
            match chunk.wait {
                Some(wait) => self.add_wait(wait, chunk.tokens),
                // The whole choice came at once, or nearly.
                None if chunk.tokens > 1 => self.add_wait(chunk.latest - chunk.began, chunk.tokens - 1),
                None => {}
            }
        }
        let timed: f64 = self.waits.values().map(|wait| wait.tokens as f64).sum();
        let intervals = (self.seen as f64 * correction - chunks.len() as f64).max(0.0);
        let mut timed_so_far = 0.0;
        let mut given = 0;
        let mut times = Vec::new();
        for wait in self.waits.values() {
            timed_so_far += wait.tokens as f64;
            let due = (intervals * timed_so_far / timed).round() as usize;
            times.push((wait.seconds / (wait.tokens as f64 * correction), due - given));
            given = due;
        }
        times
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each event is a time in milliseconds, a choice and its tokens. Returns milliseconds and their counts.
    fn measure(events: impl IntoIterator<Item = (u64, usize, usize)>, usage: Usage) -> Vec<(f64, usize)> {
        let start = Instant::now();
        let mut times = TokenTimes::default();
        for (ms, choice, tokens) in events {
            let event = Event::Text { choice, text: String::new(), tokens, logprobs: vec![] };
            times.add(&event, start + Duration::from_millis(ms));
        }
        let correction = times.correction(usage).unwrap();
        times
            .finish(correction)
            .into_iter()
            .map(|(seconds, count)| ((seconds * 1e3).round(), count))
            .collect()
    }

    fn output(output_tokens: usize) -> Usage {
        Usage { output_tokens, ..Usage::default() }
    }

    #[test]
    fn five_tokens_a_chunk_are_timed_one_by_one_however_they_are_counted() {
        let counted = (0..4).map(|chunk| (chunk * 100, 0, 5));
        let estimated = (0..4).map(|chunk| (chunk * 100, 0, 1));
        let in_bursts = (0..20).map(|token| (token / 5 * 100, 0, 1));
        assert_eq!(measure(counted, output(20)), [(20.0, 19)]);
        assert_eq!(measure(estimated, output(20)), [(20.0, 19)]);
        assert_eq!(measure(in_bursts, output(20)), [(20.0, 19)]);
    }

    #[test]
    fn choices_are_timed_apart() {
        let alternating = (0..10).map(|token| (token * 20, token as usize % 2, 1));
        assert_eq!(measure(alternating, output(10)), [(40.0, 8)]);
    }

    #[test]
    fn a_stall_stands_out_and_a_fast_engine_is_still_timed() {
        assert_eq!(measure([0, 10, 20, 520].map(|ms| (ms, 0, 1)), output(4)), [(10.0, 2), (500.0, 1)]);
        assert_eq!(measure((0..20).map(|ms| (ms, 0, 1)), output(20)), [(1.0, 19)]);
        assert_eq!(measure((0..3).map(|ms| (ms, 0, 1)), output(3)), [(1.0, 2)]);
    }

    #[test]
    fn reasoning_that_was_never_sent_does_not_speed_up_the_rest() {
        let usage = Usage { reasoning_tokens: 100, ..output(103) };
        assert_eq!(measure((0..3).map(|token| (token * 10, 0, 1)), usage), [(10.0, 2)]);
    }
}
