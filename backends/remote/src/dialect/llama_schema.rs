//! Respells a JSON Schema for the converter in llama.cpp, which Ollama has too. That knows few escapes in a `pattern`,
//! wants both anchors, and matches a string's JSON and not its value. It fails on the rest, or ignores the pattern.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};
use roundhouse_api::schema::edit_each;
use serde_json::Value;

/// llama.cpp refuses a grammar that counts this far.
const MAX_REPETITIONS: u32 = 2000;
/// The work on one schema, in bytes of patterns read and written. `\p{L}` alone is written as 8 KB.
const BUDGET: usize = 1 << 20;
/// A longer pattern could pass the budget by itself.
const MAX_PATTERN_BYTES: usize = 1024;
/// The characters that JSON escapes by a letter, each with a pattern for its escape.
const ESCAPES: [(char, &str); 5] = [
    ('"', r"[\x5C][\x22]"),
    ('\\', r"[\x5C][\x5C]"),
    ('\n', r"[\x5C]n"),
    ('\r', r"[\x5C]r"),
    ('\t', r"[\x5C]t"),
];

/// Whatever cannot be respelled is taken out, and so left to the check of the finished reply.
pub(crate) fn respell(schema: &mut Value) {
    let mut spent = 0;
    edit_each(schema, &mut |keywords| {
        for keyword in ["minLength", "maxLength", "minItems", "maxItems"] {
            if keywords.get(keyword).and_then(Value::as_u64) >= Some(MAX_REPETITIONS.into()) {
                keywords.shift_remove(keyword);
            }
        }
        let Some(Value::String(source)) = keywords.get_mut("pattern") else { return };
        let is_affordable = spent < BUDGET && source.len() <= MAX_PATTERN_BYTES;
        let respelled = if is_affordable { pattern(source) } else { None };
        spent += source.len() + respelled.as_ref().map_or(0, String::len);
        match respelled {
            Some(respelled) => *source = respelled,
            None => drop(keywords.shift_remove("pattern")),
        }
    });
}

fn pattern(source: &str) -> Option<String> {
    // A schema's patterns have no flags, and to ignore the case of a large class is slow.
    if source.split("(?").skip(1).any(|group| !group.starts_with([':', '<', 'P'])) {
        return None;
    }
    let hir = regex_syntax::parse(&with_ascii_classes(source)).ok()?;
    // A pattern may match anywhere in a string, unless it is anchored.
    let anything = class(&ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]))? + "*";
    let padding = |anchor| if hir.properties().look_set().contains(anchor) { "" } else { &*anything };
    Some(format!("^{}{}{}$", padding(Look::Start), write(&hir)?, padding(Look::End)))
}

/// In a schema `\d` and `\w` are ASCII, and to our parser they are all of Unicode.
fn with_ascii_classes(source: &str) -> String {
    let mut written = String::new();
    let mut chars = source.chars();
    while let Some(c) = chars.next() {
        if c != '\\' {
            written.push(c);
            continue;
        }
        match chars.next() {
            Some('d') => written += "[0-9]",
            Some('D') => written += "[^0-9]",
            Some('w') => written += "[0-9A-Za-z_]",
            Some('W') => written += "[^0-9A-Za-z_]",
            Some('s') => written += r"[ \t\n\r]",
            other => written.extend([c].into_iter().chain(other)),
        }
    }
    written
}

fn write(hir: &Hir) -> Option<String> {
    let all = |parts: &[Hir]| parts.iter().map(write).collect::<Option<Vec<_>>>();
    Some(match hir.kind() {
        HirKind::Empty | HirKind::Look(Look::Start | Look::End) => String::new(),
        HirKind::Literal(bytes) => {
            str::from_utf8(&bytes.0).ok()?.chars().map(literal).collect::<Option<_>>()?
        }
        HirKind::Class(Class::Unicode(members)) => class(members)?,
        HirKind::Repetition(repeated) if repeated.min < MAX_REPETITIONS => {
            let count = match (repeated.min, repeated.max.filter(|most| *most < MAX_REPETITIONS)) {
                (0, None) => "*".into(),
                (1, None) => "+".into(),
                (0, Some(1)) => "?".into(),
                (least, None) => format!("{{{least},}}"),
                (least, Some(most)) if least == most => format!("{{{least}}}"),
                (least, Some(most)) => format!("{{{least},{most}}}"),
            };
            match repeated.sub.kind() {
                HirKind::Class(_) => write(&repeated.sub)? + &count,
                _ => format!("({}){count}", write(&repeated.sub)?),
            }
        }
        HirKind::Capture(group) => write(&group.sub)?,
        HirKind::Concat(parts) => all(parts)?.concat(),
        HirKind::Alternation(parts) => format!("({})", all(parts)?.join("|")),
        HirKind::Look(_) | HirKind::Class(Class::Bytes(_)) | HirKind::Repetition(_) => return None,
    })
}

fn literal(c: char) -> Option<String> {
    if c.is_ascii_alphanumeric() || " -_:/@,".contains(c) {
        return Some(c.into());
    }
    class(&ClassUnicode::new([ClassUnicodeRange::new(c, c)]))
}

/// One character of a class, as JSON writes it. `None` if the class has only control characters.
fn class(members: &ClassUnicode) -> Option<String> {
    let escaped =
        [('\0', '\x1f'), ('"', '"'), ('\\', '\\')].map(|(from, to)| ClassUnicodeRange::new(from, to));
    let mut plain = members.clone();
    plain.difference(&ClassUnicode::new(escaped));
    let range = |range: &ClassUnicodeRange| match range.len() {
        1 => code(range.start()),
        _ => format!("{}-{}", code(range.start()), code(range.end())),
    };
    let ranges = String::from_iter(plain.iter().map(range));
    let has = |c: char| members.iter().any(|range| (range.start()..=range.end()).contains(&c));
    let mut branches = Vec::from_iter(ESCAPES.iter().filter(|(c, _)| has(*c)).map(|(_, it)| it.to_string()));
    match (ranges.is_empty(), branches.is_empty()) {
        (true, true) => return None,
        (false, true) => return Some(format!("[{ranges}]")),
        (false, false) => branches.insert(0, format!("[{ranges}]")),
        (true, false) => {}
    }
    Some(format!("({})", branches.join("|")))
}

fn code(c: char) -> String {
    match u32::from(c) {
        _ if c.is_ascii_alphanumeric() || c == '_' => c.into(),
        code @ ..=0xFF => format!(r"\x{code:02X}"),
        code @ ..=0xFFFF => format!(r"\u{code:04X}"),
        code => format!(r"\U{code:08X}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pattern_is_written_with_anchors_plain_classes_and_json_escapes() {
        for (source, respelled) in [
            (r"^\d{4}$", "^[0-9]{4}$"),
            (r"^[\w.-]+?$", r"^[\x2D-\x2E0-9A-Z_a-z]+$"),
            (r"^(?<area>\+\d)?\/é$", r"^([\x2B][0-9])?/[\xE9]$"),
            ("^red$|^blue$", "^(red|blue)$"),
            (r#"^"\s$"#, r"^([\x5C][\x22])([\x20]|[\x5C]n|[\x5C]r|[\x5C]t)$"),
            (r"^\d{2,5000}$", "^[0-9]{2,}$"),
        ] {
            assert_eq!(pattern(source).unwrap(), respelled);
        }
        let open = pattern("^ab").unwrap();
        assert!(open.starts_with("^ab([") && open.ends_with(")*$"), "{open}");
    }

    #[test]
    fn what_llama_cpp_would_refuse_or_would_cost_too_much_is_left_out() {
        let mut schema = json!({"items": {"pattern": "^a{9999}$", "minLength": 1, "maxLength": 9999}});
        respell(&mut schema);
        assert_eq!(schema, json!({"items": {"minLength": 1}}));
        let mut letters = json!({"anyOf": vec![json!({"pattern": r"^\p{L}$"}); 2000]});
        respell(&mut letters);
        assert!(letters.to_string().len() < 2 * BUDGET);
    }
}
