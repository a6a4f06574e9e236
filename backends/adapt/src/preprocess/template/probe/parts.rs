//! Finds the markers around a model's reasoning and around its answer.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::json;

use super::{ANSWER, Prober, THOUGHT, USER, after_prompt, common_start, plain_arguments, said};
use crate::format::marker::{has_tag, tags, units};
use crate::format::{AnswerMarkers, ReasoningMarkers, ReplyFormat};

/// `without_thinking` is the prompt with reasoning switched off.
pub(super) fn find(prober: &Prober, source: &str, without_thinking: &str) -> ReplyFormat {
    let prompt = prober.after_user(None).unwrap_or_default();
    let turn = prober.after_user(Some(said("assistant", ANSWER))).unwrap_or_default();
    let (before, after) = turn.split_once(ANSWER).unwrap_or_default();
    let mut format = ReplyFormat::default();
    let shown = shown_reasoning(prober, &prompt);
    format.reasoning =
        shown.clone().or_else(|| paired_reasoning(prober, source, &[&prompt, without_thinking], after));

    let mut open = after_prompt(before, &prompt);
    if let Some(reasoning) = &mut format.reasoning {
        // An answer without reasoning may still come after an empty thought.
        if let Some((_, rest)) = open.split_once(reasoning.close.trim()) {
            open = rest;
        }
        open = open.strip_prefix(reasoning.open.trim()).unwrap_or(open);
        if shown.is_some() && !open.trim().is_empty() {
            reasoning.gap = reasoning.gap.strip_suffix(open).unwrap_or(&reasoning.gap).to_owned();
        }
    }
    // The prompt may have more between the user's words and the turn than a finished conversation has.
    if !open.trim().is_empty() && !prompt.trim_end().ends_with(open.trim()) {
        format.answer = AnswerMarkers {
            open: open.into(),
            close: tags(after).next().unwrap_or_default().into(),
            ..AnswerMarkers::default()
        };
        format.framing.extend(tags(after).map(str::to_owned));
        separate_message_start(&mut format);
    } else if let Some((open, close)) = instructed_answer(prober, &format) {
        format.answer = AnswerMarkers { open, close, needs_thinking: true, ..AnswerMarkers::default() };
    }
    if let Some(reasoning) = &format.reasoning {
        format.framing.extend(tags(&reasoning.gap).map(str::to_owned));
    }
    format
}

/// The markers that the template writes around a message's reasoning.
fn shown_reasoning(prober: &Prober, prompt: &str) -> Option<ReasoningMarkers> {
    let blocks = json!([{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]);
    let mut turns = vec![json!({"role": "assistant", "content": blocks})];
    if let Some(key) = prober.history.reasoning_key {
        turns = vec![said("assistant", ANSWER), prober.calling(&[plain_arguments()])];
        turns.iter_mut().for_each(|turn| turn[key] = THOUGHT.into());
    }
    let mut texts = turns.into_iter().filter_map(|turn| prober.after_user(Some(turn)));
    // A template that knows no blocks prints them as they are.
    let text = texts.find(|text| {
        text.contains(THOUGHT)
            && !text.contains(&format!("{THOUGHT}'"))
            && !text.contains(&format!("{THOUGHT}\""))
    })?;
    let (before, after) = text.split_once(THOUGHT)?;

    let between = after.split(ANSWER).next()?;
    let close = tags(between).next().or_else(|| between.split_whitespace().next())?;
    let (padding, rest) = between.split_once(close)?;
    let gap = if after.contains(ANSWER) { rest } else { "" };
    let own = before.strip_prefix(prompt).filter(|own| !own.trim().is_empty());
    let marker = units(before.trim_end()).pop()?;
    let mut open = own.unwrap_or(&before[before.trim_end().len() - marker.len()..]);
    // The prompt may open a thought with words of its own, which a finished turn leaves out.
    if let Some(at) = prompt.rfind(open)
        && !has_tag(&prompt[at + open.len()..])
    {
        open = &prompt[at..];
    }
    padding.trim().is_empty().then(|| ReasoningMarkers::new(open, &[padding, close].concat(), gap))
}

/// A pair of tags in the source that the template treats as reasoning, though it never writes any: its prompt
/// ends in one, it cuts them out of earlier answers, or their name says so. `turn_end` follows an answer.
fn paired_reasoning(
    prober: &Prober,
    source: &str,
    prompts: &[&str],
    turn_end: &str,
) -> Option<ReasoningMarkers> {
    static CLOSING: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"</[^<>\s]{1,40}>|\[/\w{1,40}\]").expect("the pattern is valid"));
    let mut closes = Vec::from_iter(CLOSING.find_iter(source).map(|found| found.as_str()));
    closes.sort_unstable();
    closes.dedup();
    let before_user = prober.prompt().unwrap_or_default();
    let before_user = before_user.rsplit_once(USER).map_or("", |(before, _)| before).trim_end();
    closes.into_iter().find_map(|close| {
        let open = close.replacen('/', "", 1);
        if turn_end.contains(close) || before_user.ends_with(&open) {
            return None;
        }
        let earlier = [
            said("user", USER),
            said("assistant", &[&open, THOUGHT, close, ANSWER].concat()),
            said("user", USER),
        ];
        let is_reasoning = prompts.iter().any(|prompt| prompt.trim_end().ends_with(&open))
            || ["think", "thought"].iter().any(|word| close.to_lowercase().contains(word))
            || prober
                .render(&earlier, true)
                .is_some_and(|text| text.contains(ANSWER) && !text.contains(THOUGHT));
        is_reasoning.then(|| ReasoningMarkers::new(&open, close, "\n\n"))
    })
}

/// Where each part of a reply is a message, the markers of both start with that of a message.
fn separate_message_start(format: &mut ReplyFormat) {
    let Some(reasoning) = &mut format.reasoning else { return };
    let start = &reasoning.open[..common_start(&reasoning.open, &format.answer.open)];
    format.framing.extend(tags(start).map(str::to_owned));
    if has_tag(start) {
        reasoning.other_opens.push(reasoning.open[start.len()..].into());
        format.answer.other_opens.push(format.answer.open[start.len()..].into());
    }
}

/// The second pair of tags in a prompt that tells the model to reason within one pair and answer within another.
fn instructed_answer(prober: &Prober, format: &ReplyFormat) -> Option<(String, String)> {
    static PAIR: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(<\w+>)(</\w+>)").expect("the pattern is valid"));
    let reasoning = format.reasoning.as_ref()?;
    let prompt = prober.with_variable("tools", json!(null)).prompt()?;
    let (_, rest) =
        prompt.split_once(USER)?.0.split_once(&[&reasoning.open[..], &reasoning.close].concat())?;
    let (_, [open, close]) = PAIR.captures(rest.lines().next()?)?.extract();
    (open[1..] == close[2..]).then(|| (open.into(), close.into()))
}
