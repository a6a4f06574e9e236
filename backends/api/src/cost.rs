//! Estimates the memory that a request will hold, before any of it is spent on rendering or compiling.

use std::collections::HashSet;

use serde_json::Value;

use crate::{Error, Grammar, Prompt, Request};

/// The most that all grammars of one request may take once they are compiled.
const MAX_GRAMMAR_BYTES: usize = 64 << 20;
/// A prompt is held as it came, as it is rendered or relayed, and in the body that goes to the engine.
const PROMPT_COPIES: usize = 3;
/// A grammar's text is held as it came, in its validator, and in the body that goes to the engine.
const GRAMMAR_COPIES: usize = 3;
const VALUE_BYTES: usize = 2 * size_of::<Value>();
const COMPILED_VALUE_BYTES: usize = 256;

// The size of a regular expression's automaton, for each copy of one of its parts.
const PATTERN_BYTES: usize = 4 << 10;
const CHARACTER_BYTES: usize = 64;
const ANY_CHARACTER_BYTES: usize = 1 << 10;
const UNICODE_CLASS_BYTES: usize = 20 << 10;

impl Request {
    /// Roughly the bytes that the request holds while it is open. Fails if its grammars are over their limit.
    pub fn memory_bytes(&self) -> Result<usize, Error> {
        let prompts: usize = self.prompts.iter().map(prompt_bytes).sum();
        let forwarded: usize = self.forwarded.values().map(value_bytes).sum();
        Ok(PROMPT_COPIES * (prompts + forwarded) + self.grammar_bytes()?)
    }

    /// Roughly the size of the request's grammars once they are compiled, which also tells how long that takes.
    pub fn grammar_bytes(&self) -> Result<usize, Error> {
        let mut bytes = 0;
        if let Some(format) = &self.format {
            bytes = match &*format.grammar {
                Grammar::Object => 0,
                Grammar::Choice(choices) => {
                    choices.iter().map(|choice| VALUE_BYTES + GRAMMAR_COPIES * choice.len()).sum()
                }
                Grammar::Schema(schema) => schema_bytes(schema, &mut HashSet::new()),
                Grammar::Regex(source) => pattern_bytes(source, UNICODE_CLASS_BYTES),
            };
            check_limit(bytes, format.param)?;
        }
        for prompt in &self.prompts {
            let Prompt::Chat(chat) = prompt else { continue };
            for tool in chat.tools.iter().filter(|tool| chat.is_enforced(tool)) {
                bytes =
                    bytes.saturating_add(schema_bytes(&tool["function"]["parameters"], &mut HashSet::new()));
                check_limit(bytes, "tools")?;
            }
        }
        Ok(bytes)
    }
}

fn check_limit(bytes: usize, param: &str) -> Result<(), Error> {
    if bytes <= MAX_GRAMMAR_BYTES {
        return Ok(());
    }
    let problem = format!(
        "is too large: compiled, the request's grammars would be over the limit of {} MiB. \
         Patterns that repeat a class such as `\\p{{L}}` many times cost most",
        MAX_GRAMMAR_BYTES >> 20
    );
    Err(Error::invalid(param, problem))
}

fn prompt_bytes(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Tokens(ids) => size_of_val(&ids[..]),
        Prompt::Text(text) => text.len(),
        Prompt::Chat(chat) => {
            let images =
                chat.messages.iter().flat_map(|message| &message.images).map(|image| image.url.len());
            let names = chat.template_variables.keys().map(String::len);
            let texts = chat.texts().map(str::len).chain(names).chain(images).sum::<usize>();
            size_of_val(&chat.messages[..]) + texts + chat.values().map(value_bytes).sum::<usize>()
        }
    }
}

fn value_bytes(value: &Value) -> usize {
    VALUE_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(value_bytes).sum(),
            Value::Object(map) => map.iter().map(|(name, item)| name.len() + value_bytes(item)).sum(),
            _ => 0,
        }
}

/// A pattern that is among those `seen` is not compiled again.
fn schema_bytes<'a>(schema: &'a Value, seen: &mut HashSet<&'a str>) -> usize {
    let mut bytes = COMPILED_VALUE_BYTES + GRAMMAR_COPIES * schema.as_str().map_or(0, str::len);
    for item in schema.as_array().into_iter().flatten() {
        bytes = bytes.saturating_add(schema_bytes(item, seen));
    }
    for (name, item) in schema.as_object().into_iter().flatten() {
        bytes = bytes.saturating_add(GRAMMAR_COPIES * name.len()).saturating_add(schema_bytes(item, seen));
    }
    let named = schema["patternProperties"].as_object().into_iter().flat_map(|map| map.keys());
    for pattern in named.map(String::as_str).chain(schema["pattern"].as_str()) {
        if seen.insert(pattern) {
            // In a schema, `\w` and `\d` stand for ASCII characters only.
            bytes = bytes.saturating_add(pattern_bytes(pattern, 4 * CHARACTER_BYTES));
        }
    }
    bytes
}

/// Dialects differ in where a class in brackets ends.
#[derive(Clone, Copy, PartialEq)]
enum Classes {
    /// As in JavaScript: at the first `]`.
    Flat,
    /// As in Rust: one may hold another, and a `]` that comes first is a member.
    Nested,
}

/// The size in whichever dialect makes the pattern larger. `shorthand_bytes` is the size of a class such as `\w`.
fn pattern_bytes(pattern: &str, shorthand_bytes: usize) -> usize {
    let size = |classes| multiply_out(pattern, shorthand_bytes, classes);
    size(Classes::Flat).max(size(Classes::Nested))
}

/// Multiplies out a pattern's counted repetitions. It needs no valid syntax, since dialects differ in that.
fn multiply_out(pattern: &str, shorthand_bytes: usize, classes: Classes) -> usize {
    // The size of what came before each group that is open.
    let mut outer = Vec::new();
    let mut before: usize = 0;
    // The part that a repetition would apply to.
    let mut last: usize = 0;
    let mut rest = pattern.chars();
    while let Some(character) = rest.next() {
        let part = match character {
            '(' => {
                outer.push(before.saturating_add(last));
                before = 0;
                last = 0;
                continue;
            }
            '{' if let Some((copies, after)) = repetition(rest.as_str()) => {
                last = last.saturating_mul(copies);
                rest = after.chars();
                continue;
            }
            '*' | '+' | '?' => continue,
            ')' => {
                let group = before.saturating_add(last);
                before = outer.pop().unwrap_or(0);
                last = 0;
                group
            }
            '[' => class_bytes(&mut rest, shorthand_bytes, classes),
            '\\' => escape_bytes(&mut rest, shorthand_bytes),
            '.' => ANY_CHARACTER_BYTES,
            _ => CHARACTER_BYTES * character.len_utf8(),
        };
        before = before.saturating_add(last);
        last = part;
    }
    outer.into_iter().chain([before, last]).fold(PATTERN_BYTES, usize::saturating_add)
}

/// Reads the `3}` or `1,3}` after a `{`. Returns the number of copies, and what follows.
fn repetition(text: &str) -> Option<(usize, &str)> {
    let end = text.find(|character: char| !character.is_ascii_digit() && !", ".contains(character))?;
    let after = text[end..].strip_prefix('}')?;
    let counts = text[..end].split(',').map(str::trim).filter(|count| !count.is_empty());
    Some((counts.map(|count| count.parse().unwrap_or(usize::MAX)).max()?.max(1), after))
}

/// Reads what follows a `[`, up to its `]`.
fn class_bytes(rest: &mut std::str::Chars, shorthand_bytes: usize, classes: Classes) -> usize {
    let mut bytes = CHARACTER_BYTES;
    let mut depth = 1;
    let mut is_empty = true;
    while let Some(character) = rest.next() {
        match character {
            ']' if classes == Classes::Flat || (depth == 1 && !is_empty) => break,
            ']' if !is_empty => depth -= 1,
            '[' => depth += 1,
            '\\' => bytes += escape_bytes(rest, shorthand_bytes),
            '^' => bytes += ANY_CHARACTER_BYTES,
            _ if character.is_ascii() => bytes += CHARACTER_BYTES / 8,
            _ => bytes += 4 * CHARACTER_BYTES,
        }
        is_empty &= character == '^';
    }
    bytes
}

/// Reads what follows a `\`.
fn escape_bytes(rest: &mut std::str::Chars, shorthand_bytes: usize) -> usize {
    let bytes = match rest.next() {
        Some('p' | 'P') => UNICODE_CLASS_BYTES,
        Some('w' | 'd' | 's') => return shorthand_bytes,
        Some('W' | 'D' | 'S') => return shorthand_bytes + ANY_CHARACTER_BYTES,
        Some('x' | 'u' | 'U') => 4 * CHARACTER_BYTES,
        _ => return CHARACTER_BYTES,
    };
    // The class's name, or the character's number, is no part of its own.
    if rest.as_str().starts_with('{') {
        rest.find(|character| *character == '}');
    } else if bytes == UNICODE_CLASS_BYTES {
        rest.next();
    }
    bytes
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Constraint, Conversation};

    fn with_patterns(count: usize, pattern: &str) -> Value {
        let property = |index| (format!("p{index}"), json!({"pattern": format!("{pattern}{index}")}));
        json!({"properties": Value::from_iter((0..count).map(property))})
    }

    fn is_taken(schema: Value) -> bool {
        let format = Some(Constraint::new(Grammar::Schema(schema), "response_format"));
        Request { format, ..Request::default() }.grammar_bytes().is_ok()
    }

    #[test]
    fn many_usual_patterns_are_taken_and_costly_ones_are_refused_however_they_are_written() {
        for usual in
            [r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", r"^(?!0)\d{1,20}$", r"^[\w.]{1,64}@\S+$"]
        {
            assert!(is_taken(with_patterns(1000, usual)), "{usual}");
        }
        assert!(is_taken(with_patterns(10, r"^[\p{L} ]{1,255}$")));
        for costly in [
            r"^\p{L}{1,100}x",
            r"\pL{100}",
            r"^[[]?\p{L}{1,100}x",
            r"[^]?\p{L}{100}",
            r"(?:(?:\P{Lu}){10}){10,}",
            r"[]\p{L}]{100}",
            r"[^[a]\p{L}]+{ 100 }",
            r"(?=(.{50}){50})",
            r"a{99999999999999999999999}",
        ] {
            assert!(!is_taken(with_patterns(300, costly)), "{costly}");
        }
    }

    #[test]
    fn the_limit_is_on_all_enforced_tools_together() {
        let request = |strict: bool| {
            let parameters = with_patterns(5, r"\p{L}{100}");
            let tools = vec![json!({"function": {"strict": strict, "parameters": parameters}}); 10];
            Request {
                prompts: vec![Prompt::Chat(Conversation { tools: tools.into(), ..Default::default() })],
                ..Request::default()
            }
        };
        assert_eq!(request(false).grammar_bytes(), Ok(0));
        assert!(request(true).grammar_bytes().unwrap_err().message.contains("64 MiB"));
    }

    #[test]
    fn a_grammars_text_counts_too() {
        let long = "a".repeat(1 << 20);
        let named = json!({"properties": {&long: {}}});
        for grammar in
            [Grammar::Schema(json!({"const": long})), Grammar::Schema(named), Grammar::Choice(vec![long])]
        {
            let format = Some(Constraint::new(grammar, "response_format"));
            assert!(Request { format, ..Request::default() }.memory_bytes().unwrap() > 2 << 20);
        }
    }

    #[test]
    fn no_pattern_panics() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces = ["(", ")", "[", "]", "{", "}", "\\", "p", "9", ",", "é", ".", "^", "99999999999"];
        for _ in 0..20_000 {
            let pattern: String = (0..rng.usize(..16)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            assert!(pattern_bytes(&pattern, 1) >= PATTERN_BYTES, "{pattern}");
        }
    }
}
