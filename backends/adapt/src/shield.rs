//! Keeps users' text from turning into control tokens.
//!
//! Before the template runs, a mark is put inside anything in the conversation that spells a control
//! token. The tokenizer then finds only the template's own, and takes the marks out of what is left.

use std::cell::Cell;

use aho_corasick::AhoCorasick;
use serde_json::Value;

/// A Unicode noncharacter. One that the text has already is doubled, and so survives.
pub(crate) const MARK: char = '\u{fdd0}';

pub(crate) struct Shield {
    /// Sorted.
    tokens: Vec<String>,
    finder: AhoCorasick,
}

impl Shield {
    pub(crate) fn new(mut tokens: Vec<String>) -> anyhow::Result<Self> {
        tokens.retain(|token| token.chars().count() > 1);
        tokens.sort_unstable();
        Ok(Self { finder: AhoCorasick::new(&tokens)?, tokens })
    }

    /// Marks every string in `value`, keys included.
    pub(crate) fn protect(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.mark(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.protect(item)).collect(),
            Value::Object(map) => {
                map.into_iter().map(|(key, item)| (self.mark(&key), self.protect(item))).collect()
            }
            other => other,
        }
    }

    fn mark(&self, text: &str) -> String {
        let mut starts: Vec<usize> =
            self.finder.find_overlapping_iter(text).map(|found| found.start()).collect();
        // A template may print the next string right after this one, and so complete a token.
        let tail = text.ceil_char_boundary(text.len().saturating_sub(self.finder.max_pattern_len()));
        starts.extend(
            text[tail..]
                .char_indices()
                .map(|(at, _)| tail + at)
                .filter(|at| self.begins_a_token(&text[*at..])),
        );
        starts.sort_unstable();

        let mut marked = String::with_capacity(text.len());
        for (at, c) in text.char_indices() {
            marked.push(c);
            if c == MARK || starts.binary_search(&at).is_ok() {
                marked.push(MARK);
            }
        }
        marked
    }

    fn begins_a_token(&self, text: &str) -> bool {
        let next = self.tokens.partition_point(|token| token.as_str() < text);
        self.tokens.get(next).is_some_and(|token| token.starts_with(text))
    }
}

/// A filter over a text's characters, in order, that takes the marks out again.
pub(crate) fn unmark() -> impl Fn(char) -> bool {
    let after_mark = Cell::new(false);
    move |c| {
        let keep = c != MARK || after_mark.get();
        after_mark.set(!keep);
        keep
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marked_texts_hold_no_token_even_side_by_side_and_lose_nothing() {
        let tokens = ["<s>", "<|a|>", "s><"];
        let shield = Shield::new(tokens.map(str::to_owned).into()).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let parts = ["<", "s", ">", "|", "a", "<s>", "<|a", "é", "\u{fdd0}"];
        for _ in 0..5000 {
            let texts = [(); 2]
                .map(|()| (0..rng.usize(0..6)).map(|_| parts[rng.usize(..parts.len())]).collect::<String>());
            let marked = texts.each_ref().map(|text| shield.mark(text)).concat();
            assert!(!tokens.iter().any(|token| marked.contains(token)), "{marked:?}");
            let keep = unmark();
            assert_eq!(marked.chars().filter(|c| keep(*c)).collect::<String>(), texts.concat());
        }
    }
}
