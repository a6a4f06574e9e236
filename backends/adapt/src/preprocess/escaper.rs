//! Keeps users' text from turning into control tokens.
//!
//! Before the template runs, a mark is put inside anything in the conversation that spells a control
//! token. The tokenizer then finds only the template's own, and takes the marks out of what is left.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use memchr::memmem::Finder;
use roundhouse_api::{Conversation, Message, ToolCall};
use serde_json::{Map, Value};

/// A Unicode noncharacter. One that the text has already is doubled, and so survives.
const MARK: &str = "\u{fdd0}";

/// Marks text that spells a control token, so that the tokenizer reads it as ordinary text.
pub(crate) struct SpecialTokenEscaper {
    /// Sorted.
    tokens: Vec<String>,
    finder: AhoCorasick,
    /// For each byte, whether a token begins with it.
    is_first_byte: [bool; 256],
}

impl SpecialTokenEscaper {
    pub(crate) fn new(mut tokens: Vec<String>) -> anyhow::Result<Self> {
        tokens.retain(|token| token.chars().count() > 1);
        tokens.sort_unstable();
        let mut is_first_byte = [false; 256];
        tokens.iter().for_each(|token| is_first_byte[usize::from(token.as_bytes()[0])] = true);
        Ok(Self { finder: AhoCorasick::new(&tokens)?, is_first_byte, tokens })
    }

    /// Whether `text` spells a control token.
    pub(crate) fn finds(&self, text: &str) -> bool {
        self.finder.is_match(text)
    }

    /// The parameter of a chat request in which a text that a template may print spells a control token.
    pub(crate) fn find_in_conversation(&self, chat: &Conversation) -> Option<&'static str> {
        if chat.messages.iter().any(|message| self.finds_in_message(message)) {
            Some("messages")
        } else if chat.tools.iter().any(|tool| self.finds_in_json(tool)) {
            Some("tools")
        } else if self.finds_in_members(&chat.template_variables) {
            Some("chat_template_kwargs")
        } else {
            None
        }
    }

    fn finds_in_message(&self, message: &Message) -> bool {
        let is_in_call = |call: &ToolCall| {
            // Engines decode the arguments for the template, which undoes JSON's escapes.
            [&call.id, &call.name, &call.arguments].into_iter().any(|text| self.finds(text))
                || serde_json::from_str(&call.arguments).is_ok_and(|arguments| self.finds_in_json(&arguments))
        };
        let optional = [&message.name, &message.reasoning, &message.tool_call_id].into_iter().flatten();
        optional.chain([&message.content]).any(|text| self.finds(text))
            || message.tool_calls.iter().any(is_in_call)
    }

    fn finds_in_json(&self, value: &Value) -> bool {
        match value {
            Value::String(text) => self.finds(text),
            Value::Array(items) => items.iter().any(|item| self.finds_in_json(item)),
            Value::Object(members) => self.finds_in_members(members),
            _ => false,
        }
    }

    fn finds_in_members(&self, members: &Map<String, Value>) -> bool {
        members.iter().any(|(key, item)| self.finds(key) || self.finds_in_json(item))
    }

    /// Marks every string in `value`, keys included. `deleted` is what the template cuts out of strings.
    pub(crate) fn protect(&self, value: &mut Value, deleted: &[String]) {
        match value {
            Value::String(text) => {
                if let Cow::Owned(marked) = self.mark(text, deleted) {
                    *text = marked;
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.protect(item, deleted)),
            Value::Object(members) => {
                members.values_mut().for_each(|item| self.protect(item, deleted));
                if members.keys().any(|key| matches!(self.mark(key, deleted), Cow::Owned(_))) {
                    let marked = |(key, item): (String, Value)| (self.mark(&key, deleted).into_owned(), item);
                    *members = std::mem::take(members).into_iter().map(marked).collect();
                }
            }
            _ => {}
        }
    }

    pub(crate) fn mark<'a>(&self, text: &'a str, deleted: &[String]) -> Cow<'a, str> {
        let mut starts: Vec<usize> =
            self.finder.find_overlapping_iter(text).map(|found| found.start()).collect();
        // The start of a token is completed if the template puts the rest beside it: from the next
        // string, or from beyond a part that it deletes.
        let cuts = deleted.iter().flat_map(|part| text.match_indices(part.as_str()).map(|(at, _)| at));
        for end in cuts.chain([text.len()]) {
            let tail = (end.saturating_sub(self.finder.max_pattern_len())..end)
                .filter(|at| self.is_first_byte[usize::from(text.as_bytes()[*at])]);
            starts.extend(tail.filter(|at| self.begins_a_token(&text[*at..end])));
        }
        if is_marked(text) {
            starts.extend(text.match_indices(MARK).map(|(at, _)| at));
        }
        if starts.is_empty() {
            return text.into();
        }
        starts.sort_unstable();
        starts.dedup();

        let mut marked = String::with_capacity(text.len() + starts.len() * MARK.len());
        let mut copied = 0;
        for start in starts {
            let after_first_character = text.ceil_char_boundary(start + 1);
            marked.extend([&text[copied..after_first_character], MARK]);
            copied = after_first_character;
        }
        (marked + &text[copied..]).into()
    }

    fn begins_a_token(&self, text: &str) -> bool {
        let next = self.tokens.partition_point(|token| token.as_str() < text);
        self.tokens.get(next).is_some_and(|token| token.starts_with(text))
    }
}

pub(crate) fn is_marked(text: &str) -> bool {
    static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(MARK));
    FINDER.find(text.as_bytes()).is_some()
}

/// A filter over a text's characters, in order, that takes the marks out again.
pub(crate) fn unmark() -> impl Fn(char) -> bool {
    let after_mark = Cell::new(false);
    move |c| {
        let keep = !MARK.starts_with(c) || after_mark.get();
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
        let escaper = SpecialTokenEscaper::new(tokens.map(str::to_owned).into()).unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let parts = ["<", "s", ">", "|", "a", "<s>", "<|a", "é", "\u{fdd0}", "/x"];
        for _ in 0..5000 {
            let texts = [(); 2]
                .map(|()| (0..rng.usize(0..6)).map(|_| parts[rng.usize(..parts.len())]).collect::<String>());
            let marked =
                texts.each_ref().map(|text| escaper.mark(text, &["/x".into()]).replace("/x", "")).concat();
            assert!(!tokens.iter().any(|token| marked.contains(token)), "{marked:?}");
            let keep = unmark();
            assert_eq!(
                marked.chars().filter(|c| keep(*c)).collect::<String>(),
                texts.concat().replace("/x", "")
            );
        }
    }
}
