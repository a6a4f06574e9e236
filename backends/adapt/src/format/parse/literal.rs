//! Reads arguments that are written with brackets and quotes, and turns them into JSON as they arrive: JSON
//! itself, Python's literals and calls, and objects with a quoting of their own.
//!
//! Valid JSON comes out as it went in. Other spellings of a value are translated, but nothing is added: what
//! the model left open stays open, and what cannot be read is passed on as it was written.

use serde::de::IgnoredAny;

use super::events::{EventQueue, ParseEvent, escaped};
use super::rules::CallPatterns;
use crate::format::LiteralStyle;
use crate::format::marker::{Incomplete, Input, MAX_BLANKS, find_any, is_name_byte};

/// Arguments that are nested more deeply are passed on as they were written.
const MAX_DEPTH: usize = 128;
const TRIPLE_QUOTE: &str = r#"""""#;

/// What may come next outside a string.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Expect {
    #[default]
    Value,
    Key,
    Colon,
    Comma,
    /// The arguments are malformed, and end only at a marker.
    Marker,
}

/// How the open string is quoted.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Quote {
    Double,
    Single,
    /// With Python's three double quotes.
    Triple,
    /// With the format's own marker.
    Own,
}

/// The state of one bracketed value that is being read.
#[derive(Clone, Debug, Default)]
pub(super) struct LiteralReader {
    expect: Expect,
    /// For each open bracket, whether it holds keys.
    brackets: Vec<bool>,
    quote: Option<Quote>,
    /// A key or a bare word that is not yet whole.
    word: String,
    /// A comma or the first brace, and the blanks after it. They wait, since a comma may be one too many.
    pending: String,
    is_done: bool,
}

/// What a reader needs to know of the format.
#[derive(Clone, Copy)]
pub(super) struct LiteralContext<'a> {
    /// `None` for JSON.
    pub(super) style: Option<&'a LiteralStyle>,
    pub(super) patterns: &'a CallPatterns,
}

impl<'a> LiteralContext<'a> {
    /// Where strings are in double quotes and have no escapes, one may itself begin with two more.
    fn has_triple_quotes(self) -> bool {
        self.style.is_some_and(|style| style.is_python && (style.has_escapes || style.quote != "\""))
    }

    fn own_quote(self) -> Option<&'a str> {
        self.style.map(|style| &style.quote[..]).filter(|quote| !["\"", "'"].contains(quote))
    }
}

/// A whole text as JSON, if it is one value in JSON's or Python's spelling.
pub(super) fn to_json(text: &str) -> Option<String> {
    let is_json = |text: &str| serde_json::from_str::<IgnoredAny>(text).is_ok();
    if is_json(text) {
        return Some(text.to_owned());
    }
    let mut events = EventQueue::default();
    let listed = format!("[{text}]");
    let context = LiteralContext { style: None, patterns: &CallPatterns::default() };
    let (length, _) =
        LiteralReader::default().read(Input { text: &listed, is_final: true }, context, &mut events);
    let json = String::from_iter(events.0.into_iter().filter_map(|event| match event {
        ParseEvent::Arguments(json) => Some(json),
        _ => None,
    }));
    let json = json.strip_prefix('[')?.strip_suffix(']')?;
    (length == listed.len() && is_json(json)).then(|| json.to_owned())
}

impl LiteralReader {
    /// Returns the bytes of `input` that were read, and whether the arguments have ended there.
    pub(super) fn read(
        &mut self,
        input: Input,
        context: LiteralContext,
        events: &mut EventQueue,
    ) -> (usize, bool) {
        let mut at = 0;
        while !self.is_done && at < input.text.len() {
            let step = match self.quote {
                Some(quote) => self.string(quote, input.after(at), context, events),
                None => self.token(input.after(at), context, events),
            };
            let Ok(length) = step else { break };
            at += length;
        }
        (at, self.is_done)
    }

    /// Gives out what waited for text that never came.
    pub(super) fn flush(&mut self, events: &mut EventQueue) {
        events.arguments(&std::mem::take(&mut self.pending));
        events.arguments(&std::mem::take(&mut self.word));
    }

    fn token(
        &mut self,
        input: Input,
        context: LiteralContext,
        events: &mut EventQueue,
    ) -> Result<usize, Incomplete> {
        let Some(c) = input.text.chars().next() else { return Err(Incomplete) };
        let text = &input.text[..c.len_utf8()];
        // In a list, a closing bracket is the list's.
        if c != ']' && find_any(&context.patterns.closers, input)?.is_some() {
            self.flush(events);
            self.is_done = true;
            return Ok(0);
        }
        if self.expect == Expect::Marker {
            events.arguments(text);
            return Ok(text.len());
        }
        if !self.word.is_empty() {
            let ends = if self.expect == Expect::Key { ":=,{}[]()\n" } else { ",}])\n" };
            if !ends.contains(c) {
                self.word.push(c);
                return Ok(text.len());
            }
            self.end_word(context, events);
            return Ok(0);
        }
        let may_open = matches!(self.expect, Expect::Key | Expect::Value) && !self.brackets.is_empty();
        if may_open
            && let Some(quote) = context.own_quote()
            && input.starts_with(quote)?
        {
            self.open_string(Quote::Own, events);
            return Ok(quote.len());
        }
        if may_open && context.has_triple_quotes() && input.starts_with(TRIPLE_QUOTE)? {
            self.open_string(Quote::Triple, events);
            return Ok(TRIPLE_QUOTE.len());
        }
        match (c, self.expect) {
            _ if c.is_ascii_whitespace() && self.brackets.is_empty() => {}
            _ if c.is_ascii_whitespace() && !self.pending.is_empty() => self.pending.push(c),
            _ if c.is_ascii_whitespace() => events.arguments(text),
            ('{' | '[' | '(', Expect::Value) if self.brackets.len() < MAX_DEPTH => {
                self.open_bracket(c, events)
            }
            ('}' | ']' | ')', _) if self.may_close(c) => self.close_bracket(events),
            (':' | '=', Expect::Colon) => {
                events.arguments(":");
                self.expect = Expect::Value;
            }
            (',', Expect::Comma) => {
                self.pending.push(',');
                self.expect = if self.brackets.last() == Some(&true) { Expect::Key } else { Expect::Value };
            }
            ('"', _) if may_open => self.open_string(Quote::Double, events),
            ('\'', _) if may_open => self.open_string(Quote::Single, events),
            _ if may_open && !",:={}[]()".contains(c) => self.word.push(c),
            _ => {
                self.give_up(events);
                return Ok(0);
            }
        }
        Ok(text.len())
    }

    fn give_up(&mut self, events: &mut EventQueue) {
        events.push(ParseEvent::Malformed);
        self.flush(events);
        self.expect = Expect::Marker;
    }

    fn open_bracket(&mut self, bracket: char, events: &mut EventQueue) {
        // A call's own round brackets hold keys. Any others are a tuple's.
        let has_keys = bracket == '{' || (bracket == '(' && self.brackets.is_empty());
        self.flush(events);
        if has_keys && self.brackets.is_empty() {
            self.pending.push('{');
        } else {
            events.arguments(if has_keys { "{" } else { "[" });
        }
        self.brackets.push(has_keys);
        self.expect = if has_keys { Expect::Key } else { Expect::Value };
    }

    fn may_close(&self, bracket: char) -> bool {
        match self.brackets.last() {
            Some(true) => bracket != ']' && matches!(self.expect, Expect::Key | Expect::Comma),
            Some(false) => bracket != '}',
            None => false,
        }
    }

    fn close_bracket(&mut self, events: &mut EventQueue) {
        events.arguments(std::mem::take(&mut self.pending).trim_start_matches(','));
        events.arguments(if self.brackets.pop() == Some(true) { "}" } else { "]" });
        self.expect = Expect::Comma;
        self.is_done = self.brackets.is_empty();
    }

    /// `key` is already escaped.
    fn give_key(&mut self, key: &str, events: &mut EventQueue) {
        let quoted = format!("\"{key}\"");
        if self.brackets.len() == 1 {
            events.push(ParseEvent::Key(serde_json::from_str(&quoted).unwrap_or_else(|_| key.to_owned())));
        }
        self.flush(events);
        events.arguments(&quoted);
        self.expect = Expect::Colon;
    }

    fn end_word(&mut self, context: LiteralContext, events: &mut EventQueue) {
        let written = std::mem::take(&mut self.word);
        let word = written.trim_ascii_end();
        if self.expect == Expect::Key {
            return self.give_key(&escaped(word), events);
        }
        let json = match &word.to_ascii_lowercase()[..] {
            "none" => "null".to_owned(),
            constant @ ("true" | "false" | "null") => constant.to_owned(),
            _ if word.parse::<serde_json::Number>().is_ok() => word.to_owned(),
            // A model that quotes with a marker sometimes forgets it.
            _ if context.own_quote().is_some_and(|quote| !word.contains(quote)) => {
                format!("\"{}\"", escaped(word))
            }
            _ => {
                self.word = written;
                return self.give_up(events);
            }
        };
        self.flush(events);
        events.arguments(&json);
        events.arguments(&written[word.len()..]);
        self.expect = Expect::Comma;
    }

    fn open_string(&mut self, quote: Quote, events: &mut EventQueue) {
        self.quote = Some(quote);
        if self.expect == Expect::Value {
            self.flush(events);
            events.arguments("\"");
        }
    }

    fn string(
        &mut self,
        quote: Quote,
        input: Input,
        context: LiteralContext,
        events: &mut EventQueue,
    ) -> Result<usize, Incomplete> {
        let closer = match quote {
            Quote::Double => "\"",
            Quote::Single => "'",
            Quote::Triple => TRIPLE_QUOTE,
            Quote::Own => context.own_quote().unwrap_or("\""),
        };
        let is_argument = self.brackets.len() == 1 && self.expect == Expect::Value;
        let is_raw_python =
            is_argument && context.style.is_some_and(|style| style.is_python && !style.has_escapes);
        if input.starts_with(closer)? {
            let rest = input.after(closer.len());
            let is_end = match quote {
                _ if is_raw_python => ends_python_argument(rest, context.patterns)?,
                // An apostrophe that should have been escaped.
                Quote::Single => {
                    rest.after_blanks()?.text.chars().next().is_none_or(|c| ",:=}])".contains(c))
                }
                Quote::Double | Quote::Triple | Quote::Own => true,
            };
            if is_end {
                self.close_string(events);
                return Ok(closer.len());
            }
        }
        let (length, json) = if input.text.starts_with('\\') && quote != Quote::Own && !is_raw_python {
            escape_sequence(input)?
        } else {
            let is_special = |c: char| c == '\\' || closer.starts_with(c);
            let next = input.text.char_indices().skip(1).find(|(_, c)| is_special(*c));
            let length = next.map_or(input.text.len(), |(at, _)| at);
            (length, escaped(&input.text[..length]))
        };
        if self.expect == Expect::Key {
            self.word += &json;
        } else {
            events.arguments(&json);
        }
        Ok(length)
    }

    fn close_string(&mut self, events: &mut EventQueue) {
        self.quote = None;
        if self.expect == Expect::Key {
            let key = std::mem::take(&mut self.word);
            return self.give_key(&key, events);
        }
        events.arguments("\"");
        self.expect = Expect::Comma;
    }
}

/// Where strings have no escapes, a quote ends one only before the next keyword or the end of the call.
fn ends_python_argument(rest: Input, patterns: &CallPatterns) -> Result<bool, Incomplete> {
    let mut rest = rest.after_blanks()?;
    if rest.starts_with(",")? {
        rest = rest.after(1).after_blanks()?;
        let keyword = rest.run(MAX_BLANKS, is_name_byte)?;
        if keyword > 0 {
            return rest.after(keyword).after_blanks()?.starts_with("=");
        }
    }
    if !rest.starts_with(")")? {
        return Ok(false);
    }
    let rest = rest.after(1).after_blanks()?;
    let rest = patterns.tail.skip(rest)?.unwrap_or(rest).after_blanks()?;
    let unclosed = if rest.starts_with("]")? { rest.after(1) } else { rest };
    Ok(find_any(&patterns.sequels, rest)?.is_some() || unclosed.is_over()?)
}

/// The length of the escape at the start of `input`, and its JSON. A backslash that starts none stands for
/// itself, as in `\d`.
fn escape_sequence(input: Input) -> Result<(usize, String), Incomplete> {
    let has_digits = |count| Ok(input.after(2).run(count, |byte| byte.is_ascii_hexdigit())? == count);
    Ok(match input.text.as_bytes().get(1) {
        None if !input.is_final => return Err(Incomplete),
        Some(b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't') => (2, input.text[..2].into()),
        Some(b'\'') => (2, "'".into()),
        Some(b'u') if has_digits(4)? => (6, input.text[..6].into()),
        Some(b'x') if has_digits(2)? => (4, format!("\\u00{}", &input.text[2..4])),
        _ => (1, "\\\\".into()),
    })
}
