//! From the bytes of tokens to text that is safe to send: whole characters, and no piece of a stop string.

use std::sync::Arc;

/// Holds back the start of a character until the rest arrives. What is held at the end is dropped:
/// the limit cut a character short, and half of one is no text.
#[derive(Default)]
pub(crate) struct Characters {
    held: Vec<u8>,
}

impl Characters {
    pub(crate) fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.held.len() - if unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.held[..whole]).into_owned();
        self.held.drain(..whole);
        text
    }

    pub(crate) fn held(&self) -> usize {
        self.held.len()
    }
}

/// Holds back text that may be the start of a stop string.
pub(crate) struct Stops {
    stops: Arc<[String]>,
    held: String,
}

impl Stops {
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
        if let Some((start, which)) = self.stops.iter().enumerate().filter(|_| armed).filter_map(find).min() {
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
    fn any_split_of_any_bytes_gives_the_same_characters() {
        let mut rng = fastrand::Rng::with_seed(1);
        let parts: [&[u8]; 6] = [b"a", "é".as_bytes(), "🚂".as_bytes(), b"\xf0\x9f", b"\x80", b"\xff"];
        for _ in 0..3000 {
            let mut bytes: Vec<u8> =
                (0..rng.usize(0..8)).flat_map(|_| parts[rng.usize(..parts.len())]).copied().collect();
            bytes.push(b'.');
            let mut characters = Characters::default();
            let text: String = bytes.chunks(rng.usize(1..5)).map(|chunk| characters.push(chunk)).collect();
            assert_eq!(text, String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn what_is_sent_is_exactly_what_precedes_the_first_stop() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut word = |longest| {
            (0..rng.usize(1..=longest)).map(|_| rng.choice(['a', 'b', 'é']).unwrap()).collect::<String>()
        };
        for _ in 0..3000 {
            let (strings, tokens) = ([word(5), word(5)], [(); 6].map(|()| word(3)));
            let mut stops = Stops::new(strings.clone().into());
            let (mut seen, mut sent) = (String::new(), String::new());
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
        let mut stops = Stops::new(["ab".to_owned()].into());
        assert_eq!(stops.push("xab", false), ("x".into(), None));
        assert_eq!(stops.push("a", true), ("ab".into(), None));
        assert_eq!(stops.push("b", true), (String::new(), Some(0)));
    }
}
