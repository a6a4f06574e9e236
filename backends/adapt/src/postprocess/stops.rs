//! Finds stop strings in streamed text, so that no part of one is ever sent to the client.
//!
//! They apply from the answer on. One that ended the reasoning would leave the client with no answer at all.

use std::sync::Arc;

use crate::format::parse::Parser;

/// Holds back text that may be the start of a stop string.
pub(crate) struct StopMatcher {
    stops: Arc<[String]>,
    held: String,
    /// `None` once the answer has begun.
    answer_finder: Option<Box<AnswerFinder>>,
}

/// Reads ahead of the reply's own parser, to find where the answer begins.
struct AnswerFinder {
    parser: Parser,
    /// The text that may yet turn out to be the answer's, and the bytes that came before it.
    undecided: String,
    passed: usize,
}

impl AnswerFinder {
    /// Takes the text that is now known to come before the answer.
    fn take_reasoning(&mut self) -> String {
        let length = self.parser.skip_to_answer().saturating_sub(self.passed);
        self.passed += length;
        self.undecided.drain(..length).collect()
    }
}

impl StopMatcher {
    pub(crate) fn new(stops: Arc<[String]>) -> Self {
        Self { stops, held: String::new(), answer_finder: None }
    }

    /// Lets pass the reasoning that a reply opens with. `parser` is the reply's, before it has read anything.
    pub(crate) fn skip_reasoning(&mut self, parser: Option<&Parser>) {
        self.answer_finder = None;
        if let Some(parser) = parser
            && parser.may_reason()
            && !self.stops.is_empty()
        {
            let finder = AnswerFinder { parser: parser.clone(), undecided: String::new(), passed: 0 };
            self.answer_finder = Some(finder.into());
        }
    }

    /// Notes that the engine has sent reasoning apart from the text.
    pub(crate) fn note_reasoning(&mut self) {
        if let Some(finder) = &mut self.answer_finder {
            finder.parser.note_reasoning();
        }
    }

    /// Returns the text that can be sent, and which stop string follows it. A match that ends in
    /// `text` counts only if `armed`.
    pub(crate) fn push(&mut self, text: &str, armed: bool) -> (String, Option<usize>) {
        let Some(finder) = &mut self.answer_finder else { return self.push_answer(text, armed) };
        finder.parser.push(text);
        finder.undecided += text;
        let reasoning = finder.take_reasoning();
        match self.answer_finder.take_if(|finder| !finder.parser.is_before_answer()) {
            Some(finder) => {
                let (answer, stop) = self.push_answer(&finder.undecided, armed);
                (reasoning + &answer, stop)
            }
            None => (reasoning, None),
        }
    }

    /// Takes the end of the text. Returns the rest that can be sent, and which stop string follows it.
    pub(crate) fn finish(&mut self, armed: bool) -> (String, Option<usize>) {
        // What waited to become a marker of reasoning, and never did, is the answer.
        let Some(finder) = self.answer_finder.take_if(|finder| !finder.parser.is_thinking()) else {
            return (self.flush(), None);
        };
        let (answer, stop) = self.push_answer(&finder.undecided, armed);
        (answer + &self.flush(), stop)
    }

    fn push_answer(&mut self, text: &str, armed: bool) -> (String, Option<usize>) {
        if self.stops.is_empty() {
            return (text.into(), None);
        }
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
        match self.answer_finder.take() {
            Some(finder) => finder.undecided,
            None => std::mem::take(&mut self.held),
        }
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
