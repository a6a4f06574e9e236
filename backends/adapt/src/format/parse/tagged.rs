//! Reads arguments that are bare values between markers, and turns them into JSON as they arrive.
//!
//! Nothing in such a value is escaped. So it may mention the very markers that end it, and a model may also
//! forget those. A marker therefore counts by what follows it.

use std::collections::HashSet;

use serde_json::Value;

use super::events::{EventQueue, ParseEvent, escaped};
use super::nested;
use super::rules::CallPatterns;
use super::typing::{Types, member_schema, property};
use crate::format::TaggedStyle;
use crate::format::marker::{Incomplete, Input, KEY, Match, Pattern, find_any};

/// The most white space at the end of a value that waits to be seen as padding.
const MAX_PADDING: usize = 8;
/// No spelling of null is longer, so a longer value is a string and can be streamed.
const LONGEST_NULL: usize = 16;

/// How far past the markers that end a call the closing marker of an open value is looked for.
const MAX_LOOKAHEAD: usize = 4096;

/// The state of one call's tagged arguments.
#[derive(Clone, Default)]
pub(super) struct TaggedReader {
    keys: HashSet<String>,
    has_members: bool,
    is_malformed: bool,
    value: Option<OpenValue>,
}

/// A value whose end has not come yet.
#[derive(Clone)]
struct OpenValue {
    key: String,
    types: Types,
    close: Pattern,
    /// The text so far. `None` for a string that is being streamed.
    held: Option<String>,
    /// Whether it began on a line of its own. The markers after it are then expected on theirs.
    is_padded: bool,
    /// It is in the format's wrapper, or may have tags within it, so nothing but `close` ends it.
    is_wrapped: bool,
    /// The opening markers that it has mentioned, less the closing ones.
    nesting: usize,
}

/// What a reader needs to know of the format and of the tool.
#[derive(Clone, Copy)]
pub(super) struct TaggedContext<'a> {
    pub(super) style: &'a TaggedStyle,
    pub(super) patterns: &'a CallPatterns,
    pub(super) parameters: &'a Value,
}

/// What a marker within a value turns out to be.
enum Finding {
    Text,
    /// A mention of the marker that opens a value, or of the one that closes it.
    MentionedOpen,
    MentionedClose,
    /// The closing marker, of this length.
    Closed(usize),
    /// What comes after a value, though that was not closed.
    LeftOpen,
}

impl TaggedContext<'_> {
    fn schema(&self, key: &str) -> &Value {
        member_schema(self.parameters, key, self.parameters)
    }

    /// The argument that a marker names. As an attribute, its name may have been escaped.
    fn key(&self, written: &str) -> String {
        let is_listed = property(self.parameters, written, self.parameters).is_some();
        if is_listed || !self.style.open.contains(&format!("\"{KEY}\"")) {
            return written.to_owned();
        }
        written.replace("&quot;", "\"").replace("&amp;", "&")
    }

    fn padding_before(&self) -> &str {
        &self.style.open[self.style.open.trim_end().len()..]
    }

    fn padding_after(&self) -> &str {
        &self.style.close[..self.style.close.len() - self.style.close.trim_start().len()]
    }

    /// Whether the call ends at the start of `input`, and the reply soon after, with the value of `key` still open.
    fn ends_call_before_prose(&self, input: Input, key: &str) -> Result<bool, Incomplete> {
        let Some(rest) = self.patterns.tail.skip(input)? else { return Ok(false) };
        if rest.text.len() > MAX_LOOKAHEAD || rest.text.contains(self.style.close.replace(KEY, key).trim()) {
            return Ok(false);
        }
        if rest.is_final { Ok(true) } else { Err(Incomplete) }
    }

    /// Whether the call ends at the start of `input`, and nothing but other calls follows it.
    fn ends_call(&self, input: Input) -> Result<bool, Incomplete> {
        let rest = match self.patterns.tail.skip(input)? {
            Some(rest) => rest,
            None => match find_any(&self.patterns.closers, input)? {
                Some(closer) => input.after(closer.length),
                None => return Ok(false),
            },
        };
        Ok(rest.is_over()? || find_any(&self.patterns.sequels, rest.after_blanks()?)?.is_some())
    }
}

impl TaggedReader {
    /// Returns the bytes of `input` that were read, and whether the arguments have ended there.
    pub(super) fn read(
        &mut self,
        input: Input,
        context: TaggedContext,
        events: &mut EventQueue,
    ) -> (usize, bool) {
        let mut at = 0;
        while at < input.text.len() {
            let rest = input.after(at);
            if self.value.is_some() {
                at += self.read_value(rest, context, events);
                if self.value.is_some() {
                    break;
                }
                continue;
            }
            match self.between_values(rest, context, events) {
                Ok(Some(length)) => at += length,
                Ok(None) => {
                    self.close(events);
                    return (at, true);
                }
                Err(Incomplete) => break,
            }
        }
        (at, false)
    }

    /// Ends the arguments where the model has ended its turn, unless that is within a value.
    pub(super) fn close(&mut self, events: &mut EventQueue) {
        if self.value.is_none() && !self.is_malformed {
            events.arguments(if self.has_members { "}" } else { "{}" });
        }
    }

    pub(super) fn is_untouched(&self) -> bool {
        self.keys.is_empty() && !self.is_malformed
    }

    /// Returns the bytes read, or `None` at the end of the arguments.
    fn between_values(
        &mut self,
        input: Input,
        context: TaggedContext,
        events: &mut EventQueue,
    ) -> Result<Option<usize>, Incomplete> {
        let TaggedContext { patterns, style, .. } = context;
        let character = &input.text[..input.text.ceil_char_boundary(1)];
        if find_any(&patterns.closers, input)?.is_some() || find_any(&patterns.sequels, input)?.is_some() {
            return Ok(None);
        }
        if !self.is_malformed {
            if character.trim_ascii().is_empty() {
                return Ok(Some(1));
            }
            if let Some(open) = find_any(&patterns.value_opens, input)? {
                return self.open_value(input, open, context, events).map(Some);
            }
            let strays = [Pattern::new(&style.separator), Pattern::new(&style.close)];
            if let Some(stray) = find_any(&strays, input)? {
                return Ok(Some(stray.length));
            }
            self.is_malformed = true;
            events.push(ParseEvent::Malformed);
        }
        events.arguments(character);
        Ok(Some(character.len()))
    }

    fn open_value(
        &mut self,
        input: Input,
        open: Match,
        context: TaggedContext,
        events: &mut EventQueue,
    ) -> Result<usize, Incomplete> {
        let style = context.style;
        let mut length = open.length;
        let padding = context.padding_before();
        let is_padded = !padding.is_empty() && input.after(length).starts_with(padding)?;
        if is_padded {
            length += padding.len();
        }
        let key = context.key(open.name);
        let mut types = Types::of(context.schema(&key), context.parameters);
        if !open.word.is_empty() {
            types = types.told(style.type_word("string") == Some(open.word));
        }
        let mut close = style.close.replace(KEY, open.name);
        let mut is_wrapped = style.nested.is_some();
        if let Some((start, end)) = &style.wrapper
            && input.after(length).starts_with(start)?
        {
            length += start.len();
            close.insert_str(0, end);
            types = types.told(true);
            is_wrapped = true;
        }
        self.keys.insert(key.clone());
        let close = Pattern::new(&close);
        let mut value =
            OpenValue { key, types, close, held: Some(String::new()), is_padded, is_wrapped, nesting: 0 };
        self.add_text(&mut value, "", events);
        self.value = Some(value);
        Ok(length)
    }

    /// Returns the bytes read.
    fn read_value(&mut self, input: Input, context: TaggedContext, events: &mut EventQueue) -> usize {
        let Some(mut value) = self.value.take() else { return 0 };
        let patterns = context.patterns;
        let markers =
            patterns.value_opens.iter().chain(&patterns.closers).chain([&value.close, &patterns.tail]);
        let first_bytes = Vec::from_iter(markers.filter_map(Pattern::first_byte));
        let candidates = input.text.bytes().enumerate().filter(|(_, byte)| first_bytes.contains(byte));
        let mut safe = input.text.len();
        for (at, _) in candidates {
            let text = &input.text[..at];
            match self.examine(&value, input.after(at), text.ends_with('\n'), context) {
                Ok(Finding::Text) => {}
                Ok(Finding::MentionedOpen) => value.nesting += 1,
                Ok(Finding::MentionedClose) => value.nesting = value.nesting.saturating_sub(1),
                Ok(Finding::Closed(length)) => {
                    self.end_value(
                        value,
                        text.strip_suffix(context.padding_after()).unwrap_or(text),
                        context,
                        events,
                    );
                    return at + length;
                }
                Ok(Finding::LeftOpen) => {
                    let has_lines =
                        context.style.close.contains('\n') || context.style.separator.contains('\n');
                    self.end_value(
                        value,
                        text.strip_suffix(if has_lines { "\n" } else { "" }).unwrap_or(text),
                        context,
                        events,
                    );
                    return at;
                }
                Err(Incomplete) => {
                    safe = at;
                    break;
                }
            }
        }
        let text = &input.text[..safe];
        // The padding shows that the model had finished the value when it ended its turn.
        if input.is_final
            && value.is_padded
            && let Some(text) = text.strip_suffix(context.padding_after())
        {
            self.end_value(value, text, context, events);
            return safe;
        }
        let blanks = text.bytes().rev().take(MAX_PADDING).take_while(u8::is_ascii_whitespace).count();
        self.add_text(&mut value, &text[..safe - blanks], events);
        self.value = Some(value);
        safe - blanks
    }

    fn examine(
        &self,
        value: &OpenValue,
        input: Input,
        starts_line: bool,
        context: TaggedContext,
    ) -> Result<Finding, Incomplete> {
        let patterns = context.patterns;
        if let Some(close) = value.close.find(input)? {
            let rest = input.after(close.length).after_blanks()?;
            let rest = Pattern::new(&context.style.separator).skip(rest)?.unwrap_or(rest).after_blanks()?;
            let next = find_any(&patterns.value_opens, rest)?;
            let is_end = if value.nesting == 0 {
                next.is_some()
                    || rest.is_over()?
                    || find_any(&patterns.closers, rest)?.is_some()
                    || find_any(&patterns.sequels, rest)?.is_some()
            } else {
                next.is_some_and(|next| self.is_awaited(next.name, context))
                    || rest.is_over()?
                    || context.ends_call(rest)?
            };
            return Ok(if is_end { Finding::Closed(close.length) } else { Finding::MentionedClose });
        }
        if value.is_wrapped {
            return Ok(Finding::Text);
        }
        if let Some(open) = find_any(&patterns.value_opens, input)? {
            let is_placed = !value.is_padded
                || starts_line
                || input.after(open.length).starts_with(context.padding_before())?;
            let is_next = value.nesting == 0 && is_placed && self.is_awaited(open.name, context);
            return Ok(if is_next { Finding::LeftOpen } else { Finding::MentionedOpen });
        }
        let is_left_open = context.ends_call(input)? || context.ends_call_before_prose(input, &value.key)?;
        Ok(if is_left_open { Finding::LeftOpen } else { Finding::Text })
    }

    /// Whether the tool may have an argument of this name, which the call has not had yet.
    fn is_awaited(&self, key: &str, context: TaggedContext) -> bool {
        let parameters = context.parameters;
        let takes_any = parameters["properties"].as_object().is_none_or(|listed| listed.is_empty());
        !self.keys.contains(key) && (takes_any || property(parameters, key, parameters).is_some())
    }

    fn add_text(&mut self, value: &mut OpenValue, text: &str, events: &mut EventQueue) {
        let Some(held) = &mut value.held else { return events.arguments(&escaped(text)) };
        held.push_str(text);
        if value.types.is_string() || (value.types.is_string_or_null() && held.len() > LONGEST_NULL) {
            self.begin_member(&value.key, events);
            events.arguments(&format!("\"{}", escaped(held)));
            value.held = None;
        }
    }

    fn end_value(
        &mut self,
        mut value: OpenValue,
        rest: &str,
        context: TaggedContext,
        events: &mut EventQueue,
    ) {
        self.add_text(&mut value, rest, events);
        let Some(text) = value.held else { return events.arguments("\"") };
        let json = match &context.style.nested {
            Some(style) => nested::to_json(&text, style, context.schema(&value.key), context.parameters)
                .or_else(|| Some(value.types.nested_json(&text))),
            None => value.types.json(&text),
        };
        if let Some(json) = json {
            self.begin_member(&value.key, events);
            events.arguments(&json);
        }
    }

    fn begin_member(&mut self, key: &str, events: &mut EventQueue) {
        events.push(ParseEvent::Key(key.into()));
        events.arguments(&format!("{}\"{}\": ", if self.has_members { ", " } else { "{" }, escaped(key)));
        self.has_members = true;
    }
}
