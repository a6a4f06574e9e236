//! Finds how a template writes a call's arguments: as JSON, as Python, with a quoting of its own, or between tags.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, json};

use super::calls::written_calls;
use super::{KEYS, Prober, VALUES, common_end, common_start};
use crate::format::marker::{KEY, TYPE};
use crate::format::{ArgumentStyle, LiteralStyle, NestedStyle, TaggedStyle};

/// A turn of calls, taken apart.
pub(super) struct Layout<'a> {
    pub(super) style: ArgumentStyle,
    /// The texts before, between and after the calls' arguments.
    pub(super) around: Vec<&'a str>,
}

impl<'a> Layout<'a> {
    /// `text` has calls of two strings each, with holes for the keys.
    pub(super) fn of(prober: &Prober, text: &'a str) -> Option<Self> {
        static BRACKETED: LazyLock<Regex> = LazyLock::new(|| {
            let [first, second] = VALUES;
            let key = r#"["']?\{key\}["']?\s*[:=]\s*"#;
            let source = format!(r"([{{(])\s*{key}(\S+?){first}\S+?\s*,\s*{key}\S+?{second}\S+?\s*[}})]");
            Regex::new(&source).expect("the pattern is valid")
        });
        let Some(found) = BRACKETED.captures(text) else { return Self::tagged(prober, text) };
        let (whole, [bracket, quote]) = found.extract();
        let style = if serde_json::from_str::<Value>(whole).is_ok() {
            ArgumentStyle::Json
        } else {
            let has_escapes = written_value(prober, json!(r"zq\zq"))?.contains(r"zq\\zq");
            ArgumentStyle::Literal(LiteralStyle {
                is_python: bracket == "(",
                quote: quote.into(),
                has_escapes,
            })
        };
        Some(Self { style, around: BRACKETED.split(text).collect() })
    }

    fn tagged(prober: &Prober, text: &'a str) -> Option<Self> {
        let parts = Vec::from_iter(text.split(VALUES[0]).flat_map(|part| part.split(VALUES[1])));
        let [before, between, .., after] = parts[..] else { return None };
        let (close, rest) = between.split_at(common_start(between, after));
        let (separator, open) = rest.split_at(rest.len() - common_end(before, rest));
        if !open.contains(KEY) || close.trim().is_empty() {
            return None;
        }
        let mut around = vec![before.strip_suffix(open)?];
        if let [_, _, between_calls, _, _] = parts[..] {
            around.push(between_calls.strip_prefix(close)?.strip_suffix(open)?);
        }
        around.push(&after[close.len()..]);
        let mut style = TaggedStyle {
            open: open.into(),
            close: close.into(),
            separator: separator.into(),
            ..TaggedStyle::default()
        };
        style.wrapper = wrapper(prober, &style);
        style.nested = nested(prober, &style);
        find_type_words(prober, &mut style);
        Some(Self { style: ArgumentStyle::Tagged(style), around })
    }
}

/// What the template writes from the key of a call's only argument on.
fn written_value(prober: &Prober, value: Value) -> Option<String> {
    let text = written_calls(prober, &[json!({KEYS[0]: value})])?;
    Some(text.split_once(KEYS[0])?.1.replace(KEYS[0], KEY))
}

/// What the template puts around a string that has markup in it.
fn wrapper(prober: &Prober, style: &TaggedStyle) -> Option<(String, String)> {
    const MARKUP: &str = "zq<&\nzq";
    let text = written_value(prober, MARKUP.into())?;
    let (before, after) = text.split_once(MARKUP)?;
    let start = before.strip_prefix(style.open.split_once(KEY)?.1)?;
    let (end, _) = after.split_once(&style.close)?;
    (!start.is_empty()).then(|| (start.into(), end.into()))
}

/// The markers around the members and items of a value, if the template writes those as tags too.
fn nested(prober: &Prober, style: &TaggedStyle) -> Option<NestedStyle> {
    let around = |value: Value| {
        let text = written_value(prober, value)?;
        let (before, after) = text.split_once(VALUES[0])?;
        let open = before.strip_prefix(style.open.split_once(KEY)?.1)?;
        let (close, _) = after.split_once(&style.close)?;
        Some((open.replace(KEYS[1], KEY), close.replace(KEYS[1], KEY)))
    };
    let (open, close) = around(json!({KEYS[1]: VALUES[0]}))?;
    let (item_open, _) = around(json!([VALUES[0]]))?;
    let (before, after) = open.split_once(KEY)?;
    let item_key = item_open.strip_prefix(before)?.strip_suffix(after)?.to_owned();
    Some(NestedStyle { open, close, item_key })
}

/// If the opening marker differs in one word between a string and a number, makes that word a hole.
fn find_type_words(prober: &Prober, style: &mut TaggedStyle) -> Option<()> {
    let (before_key, after_key) = style.open.split_once(KEY)?;
    let number = written_value(prober, json!(4711))?;
    let (after_number_key, _) = number.split_once("4711")?;
    let (at, _) = after_key.char_indices().zip(after_number_key.chars()).find(|((_, a), b)| a != b)?.0;
    let lead = after_key[..at].trim_end_matches(char::is_alphanumeric);
    let rest = after_key[lead.len()..].trim_start_matches(char::is_alphanumeric);
    let samples = [
        ("string", json!("zq")),
        ("number", json!(1)),
        ("boolean", json!(true)),
        ("array", json!([1])),
        ("object", json!({"zq": 1})),
        ("null", json!(null)),
    ];
    let words = samples.into_iter().filter_map(|(kind, sample)| {
        let text = written_value(prober, sample)?;
        let (word, _) = text.strip_prefix(lead)?.split_once(rest)?;
        Some((kind, word.to_owned()))
    });
    style.type_words = words.collect();
    style.open = [before_key, KEY, lead, TYPE, rest].concat();
    Some(())
}
