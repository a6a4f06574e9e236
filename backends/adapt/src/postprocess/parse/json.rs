//! Parses the head of a tool call, which names the tool, and arguments that are written in JSON.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::{HEAD_BYTES, ParseEvent, Parser, State, xml};
use crate::preprocess::syntax::{CallFormat, FUNCTION};

const NAME: &str = r"([\w.:/-]{1,128})";

fn pattern(source: String) -> Regex {
    Regex::new(&source).expect("the patterns here are valid")
}

/// Each ends where the arguments begin, or with their first brace.
static ENVELOPE: LazyLock<Regex> = LazyLock::new(|| {
    let kind = r#"(?:"type"\s*:\s*"function"\s*,\s*)?"#;
    pattern(format!(r#"^\{{\s*{kind}"name"\s*:\s*"{NAME}"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{{"#))
});
static NAMED: LazyLock<Regex> =
    LazyLock::new(|| pattern(format!(r"^{NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{{")));
static TAGGED: LazyLock<Regex> = LazyLock::new(|| pattern(format!("^{FUNCTION}{NAME}>")));

/// Follows JSON's brackets, to find where a value ends.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct JsonScanner {
    depth: usize,
    is_quoted: bool,
    is_escaped: bool,
}

impl JsonScanner {
    /// The bytes of `text` up to the value's end, if that is in it. A tag ends one that was left open.
    pub(crate) fn read(&mut self, text: &str) -> Option<usize> {
        for (at, byte) in text.bytes().enumerate() {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = self.is_quoted,
                b'"' => self.is_quoted ^= true,
                _ if self.is_quoted => {}
                b'<' => return Some(at),
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' if self.depth <= 1 => return Some(at + 1),
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
        }
        None
    }
}

/// The progress of the search for a call's name. The offsets are into the text that the parser holds.
#[derive(Clone, Debug, Default)]
pub(super) struct CallHead {
    /// The end of the opener, and where to look for the call.
    opened: usize,
    from: usize,
    /// With no opener, only the name of a tool makes it a call.
    is_bare: bool,
    scanned: usize,
    scanner: JsonScanner,
}

impl CallHead {
    pub(super) fn after(opened: usize, from: usize) -> Self {
        Self { opened, from, ..Self::default() }
    }

    pub(super) fn bare(from: usize) -> Self {
        Self { is_bare: true, ..Self::after(0, from) }
    }
}

impl Parser {
    pub(super) fn head(&mut self, mut head: CallHead) -> bool {
        let is_mistral = self.syntax.format == CallFormat::Mistral;
        let window = &self.held[head.from..self.held.floor_char_boundary(head.from + HEAD_BYTES)];
        let is_full = self.held.len() >= head.from + HEAD_BYTES;
        let call = window.trim_start_matches(|c: char| c.is_ascii_whitespace() || is_mistral && c == '[');
        let start = head.from + window.len() - call.len();
        let named = |pattern: &Regex| {
            pattern.captures(call).map(|found| (found[1].to_owned(), start + found[0].len()))
        };
        let is_tool = |name: &str| !head.is_bare || self.tools.iter().any(|tool| tool.name == name);

        if let Some((name, end)) = named(&TAGGED) {
            let state = State::Xml(xml::Call::new(self.tools.iter().position(|tool| tool.name == name)));
            return self.call(name, start, end, state);
        } else if is_mistral && let Some((name, end)) = named(&NAMED) {
            return self.call(name, start, end - 1, State::Arguments(JsonScanner::default()));
        } else if let Some((name, end)) = named(&ENVELOPE) {
            return match is_tool(&name) {
                true => self.call(name, start, end - 1, State::Arguments(JsonScanner::default())),
                false => self.answer(head.opened),
            };
        } else if !call.starts_with('{') {
            let may_come = FUNCTION.starts_with(call)
                || (is_mistral || call.starts_with(FUNCTION)) && !call.contains(['\n', '>']);
            return if may_come && !is_full {
                self.wait(State::CallHead(head))
            } else {
                self.answer(head.opened)
            };
        }

        // The name is not first, so the whole object is needed.
        let from = head.scanned.max(start);
        let end = head.scanner.read(&self.held[from..]).map(|length| from + length);
        head.scanned = self.held.len();
        let is_answer = head.is_bare && end.map_or(is_full, |end| end > head.from + HEAD_BYTES);
        let whole = end.and_then(|end| Some((whole_call(&self.held[start..end])?, end)));
        match whole.filter(|((name, _), _)| is_tool(name) && !is_answer) {
            Some(((name, arguments), end)) => {
                self.call(name, start, end, State::Lead { skips_blanks: true });
                self.give(ParseEvent::Arguments, arguments);
                self.ready.push_back(ParseEvent::CallEnd);
                true
            }
            None if end.is_none() && !is_answer => self.wait(State::CallHead(head)),
            None => self.answer(head.opened),
        }
    }

    pub(super) fn arguments(&mut self, mut scanner: JsonScanner) -> bool {
        let end = scanner.read(&self.held);
        let text = self.take(end.unwrap_or(self.held.len()));
        self.give(ParseEvent::Arguments, text);
        if end.is_none() {
            return self.wait(State::Arguments(scanner));
        }
        self.ready.push_back(ParseEvent::CallEnd);
        self.go(State::Tail(JsonScanner::default()))
    }

    pub(super) fn tail(&mut self, mut scanner: JsonScanner) -> bool {
        if scanner.depth == 0 {
            self.skip_blanks();
            match self.held.chars().next() {
                None => return self.wait(State::Tail(scanner)),
                Some('}' | ',') => scanner.depth = 1,
                // There was no object around them.
                Some(_) => return self.go(State::Lead { skips_blanks: true }),
            }
        }
        let end = scanner.read(&self.held);
        self.take(end.unwrap_or(self.held.len()));
        if end.is_some() {
            self.go(State::Lead { skips_blanks: true })
        } else {
            self.wait(State::Tail(scanner))
        }
    }
}

fn whole_call(text: &str) -> Option<(String, String)> {
    let call: Value = serde_json::from_str(text).ok()?;
    let arguments = match call.get("arguments").or(call.get("parameters")) {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Null) | None => String::new(),
        Some(other) => other.to_string(),
    };
    Some((call["name"].as_str().filter(|name| !name.is_empty())?.to_owned(), arguments))
}
