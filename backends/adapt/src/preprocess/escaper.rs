//! Keeps users' text from turning into control tokens.
//!
//! Before the template runs, a mark is put inside anything in the conversation that spells a control
//! token. The tokenizer then finds only the template's own, and takes the marks out of what is left.

use std::cell::Cell;

use aho_corasick::AhoCorasick;
use roundhouse_api::{Conversation, Message, ToolCall};
use serde_json::{Map, Value};

/// A Unicode noncharacter. One that the text has already is doubled, and so survives.
pub(crate) const MARK: char = '\u{fdd0}';

/// Marks text that spells a control token, so that the tokenizer reads it as ordinary text.
pub(crate) struct SpecialTokenEscaper {
    /// Sorted.
    tokens: Vec<String>,
    finder: AhoCorasick,
}

impl SpecialTokenEscaper {
    pub(crate) fn new(mut tokens: Vec<String>) -> anyhow::Result<Self> {
        tokens.retain(|token| token.chars().count() > 1);
        tokens.sort_unstable();
        Ok(Self { finder: AhoCorasick::new(&tokens)?, tokens })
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
    pub(crate) fn protect(&self, value: Value, deleted: &[String]) -> Value {
        match value {
            Value::String(text) => self.mark(&text, deleted).into(),
            Value::Array(items) => items.into_iter().map(|item| self.protect(item, deleted)).collect(),
            Value::Object(map) => map
                .into_iter()
                .map(|(key, item)| (self.mark(&key, deleted), self.protect(item, deleted)))
                .collect(),
            other => other,
        }
    }

    pub(crate) fn mark(&self, text: &str, deleted: &[String]) -> String {
        let mut starts: Vec<usize> =
            self.finder.find_overlapping_iter(text).map(|found| found.start()).collect();
        // The start of a token is completed if the template puts the rest beside it: from the next
        // string, or from beyond a part that it deletes.
        let cuts = deleted.iter().flat_map(|part| text.match_indices(part.as_str()).map(|(at, _)| at));
        for end in cuts.chain([text.len()]) {
            let tail = (end.saturating_sub(self.finder.max_pattern_len())..end)
                .filter(|at| text.is_char_boundary(*at));
            starts.extend(tail.filter(|at| self.begins_a_token(&text[*at..end])));
        }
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
