//! Respells a schema's `pattern` for our parsers, and widens it to a regular expression in the strict sense, which is
//! all that grammars have.

use std::ops::Range;

use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{AssertionKind, Ast};

const LOOK_AROUNDS: [&str; 4] = ["(?=", "(?!", "(?<=", "(?<!"];
/// A `-` beside one of these is a character, and not a range.
const SETS: [&str; 6] = [r"\d", r"\D", r"\s", r"\S", r"\w", r"\W"];

/// Respells what JavaScript or Python takes, and our parsers refuse or read otherwise.
pub(super) fn portable(source: &str) -> String {
    let mut written = String::new();
    let mut in_class = false;
    let mut previous = "";
    let mut rest = source;
    while !rest.is_empty() {
        let length = if !in_class && rest.starts_with("[^]") {
            "[^]".len()
        } else {
            let chars = if rest.starts_with('\\') { 2 } else { 1 };
            rest.chars().take(chars).map(char::len_utf8).sum()
        };
        let (piece, after) = rest.split_at(length);
        let is_beside_set = SETS.iter().any(|set| previous == *set || after.starts_with(set));
        written += match piece {
            "[^]" => r"[\s\S]",
            r"\Z" => "$",
            "-" if in_class && is_beside_set => r"\-",
            "[" if in_class && !after.starts_with(':') => r"\[",
            other => other,
        };
        if piece == "[" || piece == "]" {
            in_class = piece == "[";
        }
        previous = piece;
        rest = after;
    }
    written
}

/// Returns `source` without its look-arounds, word boundaries and inner anchors, which only narrow what it matches.
/// `None` if that is not enough, as for a backreference.
pub(super) fn regular(source: &str) -> Option<String> {
    let source = without_look_arounds(&portable(source));
    let ast = Parser::new().parse(&source).ok()?;
    let mut assertions = Vec::new();
    find_assertions(&ast, true, true, &mut assertions);
    let mut regular = String::new();
    let mut from = 0;
    for assertion in assertions {
        regular += &source[from..assertion.start];
        from = assertion.end;
    }
    Some(regular + &source[from..])
}

/// The parser knows no look-around, so these are found by counting brackets.
fn without_look_arounds(source: &str) -> String {
    let mut kept = String::new();
    let mut is_escaped = false;
    let mut in_class = false;
    // The groups that are open in a look-around, with that itself.
    let mut depth = 0;
    for (at, c) in source.char_indices() {
        let is_syntax = !is_escaped && !in_class;
        if is_syntax && c == '(' && (depth > 0 || LOOK_AROUNDS.iter().any(|it| source[at..].starts_with(it)))
        {
            depth += 1;
        }
        if depth == 0 {
            kept.push(c);
        } else if is_syntax && c == ')' {
            depth -= 1;
        }
        if !is_escaped && (c == '[' || c == ']') {
            in_class = c == '[';
        }
        is_escaped = !is_escaped && c == '\\';
    }
    kept
}

/// Lists, in order, the assertions other than an anchor at its own end of the pattern.
fn find_assertions(ast: &Ast, is_first: bool, is_last: bool, found: &mut Vec<Range<usize>>) {
    match ast {
        Ast::Assertion(assertion) => match assertion.kind {
            AssertionKind::StartLine | AssertionKind::StartText if is_first => {}
            AssertionKind::EndLine | AssertionKind::EndText if is_last => {}
            _ => found.push(assertion.span.start.offset..assertion.span.end.offset),
        },
        Ast::Group(group) => find_assertions(&group.ast, is_first, is_last, found),
        Ast::Repetition(repetition) => find_assertions(&repetition.ast, false, false, found),
        Ast::Alternation(branches) => {
            branches.asts.iter().for_each(|branch| find_assertions(branch, is_first, is_last, found))
        }
        Ast::Concat(concat) => {
            let parts = Vec::from_iter(concat.asts.iter().filter(|part| !matches!(part, Ast::Flags(_))));
            for (place, part) in parts.iter().enumerate() {
                find_assertions(part, is_first && place == 0, is_last && place + 1 == parts.len(), found);
            }
        }
        _ => {}
    }
}
