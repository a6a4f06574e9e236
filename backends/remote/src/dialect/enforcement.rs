//! Notices an engine that takes a grammar and does not apply it, as some do when they are started with or without
//! a certain option. None of them reports that option, but the first character of a reply shows it. So the request
//! is refused before anything has been sent, and not failed after the whole reply.

use futures::{StreamExt, TryStreamExt, stream};
use regex_syntax::hir::{Class, Hir, HirKind};
use roundhouse_api::{Constraint, Error, Generation, Grammar, Input, Output, Outputs, Token};

use crate::dialect::grammar;

/// How many outputs may be held back while they show nothing but whitespace.
const MAX_HELD: usize = 8;

/// Returns `outputs` unchanged, unless their text begins as the job's grammar does not allow.
pub(crate) async fn check_start(
    job: &Generation,
    mut outputs: Outputs,
    advice: &str,
) -> Result<Outputs, Error> {
    let Some(constraint) = &job.constraint else { return Ok(outputs) };
    let mut held = Vec::new();
    let mut bytes = Vec::new();
    while held.len() < MAX_HELD
        && bytes.trim_ascii().is_empty()
        && let Some(output) = outputs.try_next().await?
    {
        let text = text_of(&output, job, constraint);
        held.push(output);
        match text {
            Some(text) => bytes.extend(text),
            None => break,
        }
    }
    let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    // An engine that has the template may leave a thought in the content, and apply the grammar after it.
    let may_be_thought = matches!(job.input, Input::Chat(_)) && text.trim_start().starts_with('<');
    if !may_be_thought && !may_begin(&constraint.grammar, text) {
        return Err(Error::unsupported(
            constraint.param,
            format!("this model's engine ignores grammars: {advice}"),
        ));
    }
    Ok(stream::iter(held).map(Ok).chain(outputs).boxed())
}

/// What an output adds to the text. `None` for one that the grammar does not govern.
fn text_of(output: &Output, job: &Generation, constraint: &Constraint) -> Option<Vec<u8>> {
    match output {
        Output::Prefilled { .. } | Output::Progress | Output::Counted(_) => Some(vec![]),
        Output::Text { text, .. } => Some(text.clone().into()),
        Output::Token(Token { id: Some(id), .. }) if job.ending_tokens().any(|end| end == *id) => None,
        Output::Token(Token { bytes: Some(bytes), .. }) => Some(bytes.clone()),
        Output::Token(Token { id: Some(id), .. }) => Some(constraint.vocabulary.as_ref()?.bytes_of(*id)),
        _ => None,
    }
}

/// False only if the first character that is not whitespace rules the grammar out.
fn may_begin(grammar: &Grammar, text: &str) -> bool {
    let Some(first) = text.trim_start().chars().next() else { return true };
    match grammar {
        Grammar::Object => first == '{',
        Grammar::Schema(schema) => match schema["type"].as_str() {
            Some("object") => first == '{',
            Some("array") => first == '[',
            Some("string") => first == '"',
            _ => first.is_ascii_digit() || "{[\"-tfn".contains(first),
        },
        other => {
            let Some(hir) = grammar::regex(other).and_then(|source| regex_syntax::parse(&source).ok()) else {
                return true;
            };
            // Some tokenizers put a space before the first word.
            starts_with(&hir, first) || text.chars().next().is_some_and(|c| starts_with(&hir, c))
        }
    }
}

/// Whether some match of `hir` starts with `c`.
fn starts_with(hir: &Hir, c: char) -> bool {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => false,
        HirKind::Literal(bytes) => bytes.0.starts_with(c.encode_utf8(&mut [0; 4]).as_bytes()),
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().any(|range| (range.start()..=range.end()).contains(&c))
        }
        HirKind::Class(Class::Bytes(_)) => true,
        HirKind::Concat(parts) => {
            let optional = parts.iter().take_while(|part| part.properties().minimum_len() == Some(0)).count();
            parts.iter().take(optional + 1).any(|part| starts_with(part, c))
        }
        other => other.subs().iter().any(|sub| starts_with(sub, c)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_start_that_the_grammar_cannot_have_counts_against_an_engine() {
        for (grammar, possible, impossible) in [
            (Grammar::Object, &["", "\n", " {"][..], "<think>"),
            (Grammar::Schema(json!({"type": "array"})), &["["], "{"),
            (Grammar::Schema(json!({"enum": [null, -1]})), &["n", "-"], "Sure"),
            (Grammar::Regex(r"^-?(a|)\d{4}x".into()), &["-", "a", "7", " 7"], "x"),
            (Grammar::Choice(vec![" yes".into(), "é".into()]), &[" y", "é"], "y"),
        ] {
            assert!(possible.iter().all(|text| may_begin(&grammar, text)), "{grammar:?}");
            assert!(!may_begin(&grammar, impossible), "{grammar:?}");
        }
    }
}
