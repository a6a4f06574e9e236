//! Reads calls that are whole JSON objects and cannot be streamed: those whose name comes last, and those that
//! a model writes with none of its markers.

use std::sync::LazyLock;

use serde_json::Value;

use super::literal::to_json;
use super::rules::ARGUMENT_KEYS;
use super::scan::JsonScanner;
use crate::format::marker::{Incomplete, Input, Pattern, find_any, is_name_byte};

const FENCE: &str = "```";

/// A tool's name, and its arguments as JSON.
pub(super) type WholeCall = (String, String);

/// `keys` are those of the name and of the arguments in the model's format, if its calls are objects.
pub(super) fn whole_call(text: &str, keys: Option<&(String, String)>) -> Option<WholeCall> {
    call_of(&serde_json::from_str(&to_json(text)?).ok()?, keys, false)
}

fn call_of(object: &Value, keys: Option<&(String, String)>, needs_arguments: bool) -> Option<WholeCall> {
    let call = object.get("function").filter(|inner| inner.is_object()).unwrap_or(object);
    let name = keys.and_then(|(name, _)| call.get(name)).or(call.get("name"))?.as_str()?;
    let mut argument_keys = keys.map(|(_, key)| &key[..]).into_iter().chain(ARGUMENT_KEYS);
    let arguments = match argument_keys.find_map(|key| call.get(key)) {
        Some(Value::String(text)) => text.clone(),
        Some(Value::Null) => String::new(),
        Some(other) => other.to_string(),
        // Other members could be the arguments, and a call without them would be another call.
        None if needs_arguments || call.as_object()?.len() > 1 => return None,
        None => String::new(),
    };
    (!name.is_empty()).then(|| (name.to_owned(), arguments))
}

/// Whether a reply that starts with `input` may turn out to be nothing but calls without markers.
pub(super) fn may_be_unmarked(input: Input, is_offered: impl Fn(&str) -> bool) -> Result<bool, Incomplete> {
    static STARTS: LazyLock<Vec<Pattern>> = LazyLock::new(|| {
        let members = [r#""name": "{name}""#, r#""type": "function""#, r#""arguments":"#, r#""parameters":"#];
        let wrappers = ["", FENCE, "``` {type}", "<{type}>", "<{type}> ```", "<{type}> ``` {type}"];
        let leads = wrappers.into_iter().flat_map(|open| [format!("{open} {{"), format!("{open} [ {{")]);
        leads.flat_map(|lead| members.map(|member| Pattern::new(&format!("{lead} {member}")))).collect()
    });
    Ok(find_any(&STARTS, input)?.is_some_and(|found| found.name.is_empty() || is_offered(found.name)))
}

/// The calls of a reply that has nothing else, but perhaps a code fence or some tag around them.
pub(super) fn unmarked_calls(reply: &str) -> Option<Vec<WholeCall>> {
    let mut rest = reply.trim();
    if let Some(tagged) = rest.strip_prefix('<') {
        rest = tagged.split_once('>')?.1.trim();
    }
    if let Some((inner, name)) = rest.strip_suffix('>').and_then(|text| text.rsplit_once("</"))
        && name.bytes().all(is_name_byte)
    {
        rest = inner.trim();
    }
    if let Some(fenced) = rest.strip_prefix(FENCE) {
        rest = fenced.strip_suffix(FENCE)?.trim_start_matches(char::is_alphanumeric).trim();
    }
    let mut calls = Vec::new();
    while !rest.is_empty() {
        let (text, later) = rest.split_at(JsonScanner::default().read(rest)?);
        let value: Value = serde_json::from_str(&to_json(text)?).ok()?;
        for object in value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice) {
            calls.push(call_of(object, None, true)?);
        }
        rest = later.trim_start_matches([' ', '\n', ';', ',']);
    }
    Some(calls)
}
