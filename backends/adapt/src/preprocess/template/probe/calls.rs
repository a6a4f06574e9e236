//! Finds the markers around a model's calls, by comparing a turn of one call, a turn of two, and an answer.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::arguments::Layout;
use super::{
    ANSWER, IDS, KEYS, Prober, TOOLS, after_prompt, common_end, common_start, plain_arguments, said,
};
use crate::format::marker::{ID, INDEX, KEY, NAME, has_tag, tags};
use crate::format::{CallSyntax, ReplyFormat};

/// Also notes in `format` what the calls show of the reply's other parts.
pub(super) fn find(prober: &Prober, format: &mut ReplyFormat) -> Option<CallSyntax> {
    let count = if prober.history.takes_one_call { 1 } else { 2 };
    let written = written_calls(prober, &vec![plain_arguments(); count])?;
    let (text, first_index) = with_holes(without_other_parts(&written, format));
    let layout = Layout::of(prober, &text)?;
    let arguments = layout.style;
    let syntax = match layout.around[..] {
        [before, after] => CallSyntax { head: before.into(), tail: after.into(), ..CallSyntax::default() },
        [before, between, after] => {
            let (rest, head) = between.split_at(between.len() - common_end(before, between));
            let (tail, separator) = rest.split_at(common_start(rest, after));
            CallSyntax {
                opening: before[..before.len() - head.len()].into(),
                head: head.into(),
                tail: tail.into(),
                separator: Some(separator.into()),
                closing: after[tail.len()..].into(),
                ..CallSyntax::default()
            }
        }
        _ => return None,
    };
    let syntax = CallSyntax { arguments, first_index, ..syntax };
    // Between calls that are messages stands what stands between any two messages.
    if has_tag(&format.answer.open) {
        format.answer.other_opens.extend(opening_beside_calls(prober));
        format.framing.extend(tags(syntax.separator.as_deref().unwrap_or_default()).map(str::to_owned));
    }
    syntax.head.contains(NAME).then_some(syntax)
}

/// What the template writes before the words that go with a call, which may not be what opens an answer.
fn opening_beside_calls(prober: &Prober) -> Option<String> {
    let mut turn = prober.calling(&[plain_arguments()]);
    turn["content"] = ANSWER.into();
    let text = prober.after_user(Some(turn))?;
    Some(text.split_once(ANSWER)?.0.strip_prefix(&prober.after_user(None)?)?.to_owned())
}

/// What the template writes for a turn of calls, less the start and the end that every turn has.
pub(super) fn written_calls(prober: &Prober, arguments: &[Value]) -> Option<String> {
    let turn = prober.after_user(Some(prober.calling(arguments)))?;
    let answer = prober.after_user(Some(said("assistant", ANSWER))).unwrap_or_default();
    let prompt = prober.after_user(None)?;
    let (before, after) = answer.split_once(ANSWER).unwrap_or_default();
    let start = common_start(&turn, before).max(turn.len() - after_prompt(&turn, &prompt).len());
    let calls = &turn[start..];
    Some(calls[..calls.len() - common_end(calls, after)].to_owned())
}

/// Takes an empty thought and an empty answer off the start of `text`.
fn without_other_parts<'a>(mut text: &'a str, format: &mut ReplyFormat) -> &'a str {
    let reasoning = format.reasoning.iter().flat_map(|markers| [&markers.open, &markers.close]);
    for marker in reasoning.chain([&format.answer.open]).filter(|marker| !marker.trim().is_empty()) {
        text = text.trim_start().strip_prefix(marker.trim()).unwrap_or(text);
    }
    if !format.answer.close.is_empty()
        && let Some(rest) = text.trim_start().strip_prefix(&format.answer.close)
    {
        format.answer.precedes_calls = true;
        text = rest;
    }
    text
}

/// `text` with holes in place of the made-up names, and the number of its first call if calls are numbered.
fn with_holes(text: &str) -> (String, usize) {
    static NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\b\d{1,4}\b").expect("the pattern is valid"));
    let mut text = text.to_owned();
    for (words, hole) in [(TOOLS, NAME), (IDS, ID), (KEYS, KEY)] {
        for word in words {
            text = text.replace(word, hole);
        }
    }
    let numbers =
        Vec::from_iter(NUMBER.find_iter(&text).filter_map(|found| found.as_str().parse::<usize>().ok()));
    match numbers[..] {
        [first, second] if second == first + 1 => (NUMBER.replace_all(&text, INDEX).into_owned(), first),
        _ => (text, 0),
    }
}
