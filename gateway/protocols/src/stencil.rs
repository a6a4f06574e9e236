//! Writes the events that a stream has for every token. They differ in a value or two, so the rest is written once.

use serde_json::Value;

/// The text that stands for a value while a stencil is made, and how JSON writes it.
const HOLE: &str = "\0";
const WRITTEN_HOLE: &str = r#""\u0000""#;

/// An event that has been written but for `N` of its values.
pub(crate) struct Stencil<const N: usize> {
    head: String,
    /// What follows each value.
    tails: [String; N],
}

impl<const N: usize> Stencil<N> {
    /// `write` frames the event, with the text that it is given as each of those values. No text that a caller
    /// chose may follow the first of them.
    pub(crate) fn new(write: impl FnOnce(&str) -> String) -> Self {
        let written = write(HOLE);
        let mut parts = written.rsplitn(N + 1, WRITTEN_HOLE).map(str::to_owned);
        let mut tails = std::array::from_fn(|_| parts.next().unwrap_or_default());
        tails.reverse();
        Self { head: parts.next().unwrap_or_default(), tails }
    }

    pub(crate) fn fill(&self, values: [Value; N]) -> String {
        let mut event = Vec::with_capacity(self.head.len() + 128);
        event.extend_from_slice(self.head.as_bytes());
        for (value, tail) in values.iter().zip(&self.tails) {
            let _ = serde_json::to_writer(&mut event, value);
            event.extend_from_slice(tail.as_bytes());
        }
        String::from_utf8(event).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_filled_stencil_is_the_event_written_whole_whatever_its_texts_hold() {
        let write =
            |a: Value, b: Value| format!("data: {}\n\n", json!({"model": HOLE, "a": [a], "b": b, "c": 1}));
        let stencil = Stencil::new(|hole| write(hole.into(), hole.into()));
        for text in ["", HOLE, WRITTEN_HOLE, "a\"\n🚂"] {
            assert_eq!(stencil.fill([text.into(), 7.into()]), write(text.into(), 7.into()));
        }
    }
}
