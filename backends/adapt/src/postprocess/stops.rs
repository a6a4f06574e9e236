//! Finds stop strings in streamed text, so that no part of one is ever sent to the client.

use std::sync::Arc;

/// Holds back text that may be the start of a stop string.
pub(crate) struct StopMatcher {
    stops: Arc<[String]>,
    held: String,
}

impl StopMatcher {
    pub(crate) fn new(stops: Arc<[String]>) -> Self {
        Self { stops, held: String::new() }
    }

    /// Returns the text that can be sent, and which stop string follows it. A match that ends in
    /// `text` counts only if `armed`.
    pub(crate) fn push(&mut self, text: &str, armed: bool) -> (String, Option<usize>) {
        let old = self.held.len();
        self.held.push_str(text);
        let held = &self.held;
        let find = |(which, stop): (usize, &String)| {
            let from = held.ceil_char_boundary((old + 1).saturating_sub(stop.len()));
            held[from..].find(stop.as_str()).map(|at| (from + at, which))
        };
        if armed && let Some((start, which)) = self.stops.iter().enumerate().filter_map(find).min() {
            self.held.truncate(start);
            return (self.flush(), Some(which));
        }
        let may_grow = |at: &usize| self.stops.iter().any(|stop| stop.starts_with(&held[*at..]));
        let safe = held.char_indices().map(|(at, _)| at).find(may_grow).unwrap_or(held.len());
        (self.held.drain(..safe).collect(), None)
    }

    pub(crate) fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_sent_is_exactly_what_precedes_the_first_stop() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut word = |longest| {
            (0..rng.usize(1..=longest)).map(|_| rng.choice(['a', 'b', 'é']).unwrap()).collect::<String>()
        };
        for _ in 0..3000 {
            let strings = [word(5), word(5)];
            let tokens = [(); 6].map(|()| word(3));
            let mut stops = StopMatcher::new(strings.clone().into());
            let mut seen = String::new();
            let mut sent = String::new();
            let stopped = tokens.iter().any(|token| {
                let (text, stopped) = stops.push(token, true);
                seen += token;
                sent += &text;
                assert_eq!(stopped.is_some(), strings.iter().any(|stop| seen.contains(stop)));
                stopped.inspect(|which| assert!(seen[sent.len()..].starts_with(&strings[*which]))).is_some()
            });
            let first = strings.iter().filter_map(|stop| seen.find(stop)).min();
            assert_eq!(
                sent + &stops.flush(),
                seen[..first.unwrap_or(seen.len())],
                "{strings:?} {tokens:?} {stopped}"
            );
        }
    }

    #[test]
    fn a_match_that_ended_while_disarmed_does_not_count_later() {
        let mut stops = StopMatcher::new(["ab".to_owned()].into());
        assert_eq!(stops.push("xab", false), ("x".into(), None));
        assert_eq!(stops.push("a", true), ("ab".into(), None));
        assert_eq!(stops.push("b", true), (String::new(), Some(0)));
    }
}
