//! Reads a tagged value whose lists and objects are themselves written as tags, one for each item or member.

use serde_json::Value;

use super::typing::{Types, item_schema, member_schema};
use crate::format::NestedStyle;
use crate::format::marker::KEY;

/// A value that is nested more deeply is passed on as a string.
const MAX_DEPTH: usize = 32;

/// The JSON of `text`, if that is all tags. `root` is the tool's schema, and `schema` the value's.
pub(super) fn to_json(mut text: &str, style: &NestedStyle, schema: &Value, root: &Value) -> Option<String> {
    let json = children(&mut text, style, schema, root, MAX_DEPTH)?;
    text.trim().is_empty().then_some(json)
}

/// The key of the tag that opens at the start of `text`, and the text after it.
fn open_tag<'a>(text: &'a str, style: &NestedStyle) -> Option<(&'a str, &'a str)> {
    let (before, after) = style.open.split_once(KEY)?;
    text.trim_start()
        .strip_prefix(before.trim_start())?
        .split_once(after)
        .filter(|(key, _)| !key.starts_with('/'))
}

/// Reads the run of tags at the start of `text`, as a list or an object.
fn children(
    text: &mut &str,
    style: &NestedStyle,
    schema: &Value,
    root: &Value,
    depth: usize,
) -> Option<String> {
    let (first_key, _) = open_tag(text, style)?;
    let is_list = first_key == style.item_key && member_schema(schema, first_key, root).is_null();
    let mut parts = Vec::new();
    while let Some((key, rest)) = open_tag(text, style) {
        *text = rest;
        let schema = if is_list { item_schema(schema, root) } else { member_schema(schema, key, root) };
        let close = style.close.replace(KEY, key);
        let json = if open_tag(text, style).is_some() {
            let json = children(text, style, schema, root, depth.checked_sub(1)?)?;
            *text = text.trim_start().strip_prefix(close.trim_start())?;
            json
        } else {
            let (value, rest) = text.split_once(&close)?;
            *text = rest;
            Types::of(schema, root).nested_json(value)
        };
        parts.push(if is_list { json } else { format!("{}: {json}", Value::from(key)) });
    }
    Some(if is_list { format!("[{}]", parts.join(", ")) } else { format!("{{{}}}", parts.join(", ")) })
}
