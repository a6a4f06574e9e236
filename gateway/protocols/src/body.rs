//! A request's bytes, as a JSON object.

use roundhouse_api::{Error, ErrorKind};
use serde_json::Value;

use crate::fields::Fields;
use crate::json::parse_json;

/// In one body; most of them may be the ids of a prompt.
pub(crate) const MAX_VALUES: usize = 2_000_000;
/// The nesting that `serde_json` refuses.
const MAX_DEPTH: usize = 128;

pub(crate) fn parse(body: &[u8]) -> Result<Fields, Error> {
    let malformed = |problem: String| Error::new(ErrorKind::Invalid, format!("the request's body {problem}"));
    if body.len() > MAX_VALUES && count_values(body) > MAX_VALUES {
        return Err(Error::new(
            ErrorKind::TooLarge,
            format!("the request's body has over {MAX_VALUES} JSON values"),
        ));
    }
    let value = match sonic_rs::from_slice(body) {
        Ok(value) if depth(&value) < MAX_DEPTH => Ok(value),
        // This slower parser mends what clients get wrong, and words the errors.
        _ => parse_json(body),
    };
    match value.map_err(|error| malformed(format!("is not valid JSON: {error}")))? {
        Value::Object(map) => Ok(Fields::root(map)),
        _ => Err(malformed("must be a JSON object".into())),
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Every value but the outermost follows a comma or an opening bracket.
fn count_values(json: &[u8]) -> usize {
    let mut quoted = false;
    let mut escaped = false;
    let opens_a_value = |byte: &&u8| {
        quoted ^= **byte == b'"' && !escaped;
        escaped = **byte == b'\\' && !escaped;
        !quoted && b",[{".contains(byte)
    };
    json.iter().filter(opens_a_value).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nesting_is_refused_from_its_limit_on() {
        let is_read = |depth: usize| {
            parse(format!("{{\"a\":{}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1)).as_bytes()).is_ok()
        };
        assert_eq!([MAX_DEPTH - 1, MAX_DEPTH, 200, 100_000].map(is_read), [true, false, false, false]);
    }
}
