//! Finds each error of a config file, and not only the first.

use std::ops::Range;

use anyhow::{Result, bail};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const MAX_ERRORS: usize = 20;

/// What is wrong, and at which bytes of the file.
pub struct ConfigError(pub Option<Range<usize>>, pub String);

impl ConfigError {
    pub fn at<T>(place: &Spanned<T>, message: impl Into<String>) -> Self {
        Self(Some(place.span()), message.into())
    }
}

impl From<toml::de::Error> for ConfigError {
    /// Without the offending text, which may be a key.
    fn from(error: toml::de::Error) -> Self {
        let message = match error.message().rsplit_once(", expected ") {
            Some((found, expected)) if found.starts_with("invalid type: ") => {
                format!("the value should be {expected}")
            }
            Some((found, expected)) if let Some(name) = found.strip_prefix("unknown field ") => {
                let advice = suggestion(name.trim_matches('`'), quoted(expected));
                format!("{found}{}", advice.unwrap_or(format!(", expected {expected}")))
            }
            _ => error.message().to_owned(),
        };
        Self(error.span(), message)
    }
}

fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// The end of a message, if one of `known` is close to `name`.
pub fn suggestion<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<String> {
    let name = name.to_lowercase();
    let distance = |known: &'a str| (strsim::damerau_levenshtein(&name, &known.to_lowercase()), known);
    if name.len() >= 100 {
        return None;
    }
    let (_, nearest) = known.map(distance).min().filter(|(edits, _)| *edits <= name.len().div_ceil(4))?;
    Some(format!("; did you mean `{nearest}`?"))
}

/// After each error its key is taken out, and the rest is read again.
pub fn read_or_list<T>(text: &str, read: impl Fn(&Spanned<DeTable>) -> Result<T, ConfigError>) -> Result<T> {
    let (mut document, errors) = DeTable::parse_recoverable(text);
    let mut errors = Vec::from_iter(errors.into_iter().map(ConfigError::from));
    let mut gone = Vec::<String>::new();
    // What could not be parsed would only seem to have more errors.
    for _ in 0..if errors.is_empty() { 3 * MAX_ERRORS } else { 0 } {
        let mut error = match read(&document) {
            Ok(config) if errors.is_empty() => return Ok(config),
            Ok(_) => break,
            Err(error) => error,
        };
        // That list would lack what has been taken out.
        if !gone.is_empty()
            && let Some(list) = error.1.find("; the config has: ")
        {
            error.1.truncate(list);
        }
        let follows = !errors.is_empty() && misses_only(&error, &gone);
        let key = error.0.as_ref().and_then(|place| take_out(document.get_mut(), place));
        gone.extend(
            error
                .1
                .split_once("did you mean")
                .into_iter()
                .flat_map(|(_, meant)| quoted(meant))
                .map(str::to_owned),
        );
        errors.extend((!follows).then_some(error));
        let Some(key) = key else { break };
        gone.push(key);
    }
    let line = |place: Range<usize>| 1 + text.bytes().take(place.start).filter(|byte| *byte == b'\n').count();
    let mut lines = Vec::from_iter(
        errors.into_iter().take(MAX_ERRORS).map(|ConfigError(place, message)| (place.map(line), message)),
    );
    lines.sort_by_key(|(line, _)| *line);
    lines.dedup_by_key(|(line, _)| *line);
    let describe = |(line, message): (Option<usize>, String)| {
        line.map(|line| format!("line {line}: ")).unwrap_or_default() + &message
    };
    bail!(Vec::from_iter(lines.into_iter().map(describe)).join("\n"))
}

/// Whether a error only comes of what has been taken out, which may be the last model or tenant.
fn misses_only(ConfigError(place, message): &ConfigError, gone: &[String]) -> bool {
    let lacks = ["missing field", " no ", "needs "].iter().any(|words| message.contains(words));
    let is_gone = |name| gone.iter().any(|key| key == name);
    place.is_none() || message.contains("needs tenants") || (lacks && quoted(message).any(is_gone))
}

/// Removes the innermost key that `place` is in, or whose value it is in.
fn take_out(table: &mut DeTable, place: &Range<usize>) -> Option<String> {
    for (_, value) in table.iter_mut() {
        if let DeValue::Table(inner) = value.get_mut()
            && let Some(key) = take_out(inner, place)
        {
            return Some(key);
        }
    }
    let holds = |span: Range<usize>| span.start <= place.start && place.end <= span.end;
    let key =
        table.iter().find(|(key, value)| holds(key.span()) || holds(value.span()))?.0.get_ref().to_string();
    table.remove(&*key).map(|_| key)
}
