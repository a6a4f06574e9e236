//! A request's bytes, as a JSON object.

use roundhouse_api::{Error, ErrorKind};
use serde_json::Value;

use crate::fields::Fields;
use crate::json::parse_json;

/// In one body; most of them may be the ids of a prompt.
pub(crate) const MAX_VALUES: usize = 2_000_000;

pub(crate) fn parse(body: &[u8]) -> Result<Fields, Error> {
    let malformed = |problem: String| Error::new(ErrorKind::Invalid, format!("the request's body {problem}"));
    if body.len() > MAX_VALUES && count_values(body) > MAX_VALUES {
        return Err(Error::new(
            ErrorKind::TooLarge,
            format!("the request's body has over {MAX_VALUES} JSON values"),
        ));
    }
    match parse_json(body).map_err(|error| malformed(format!("is not valid JSON: {error}")))? {
        Value::Object(map) => Ok(Fields::root(map)),
        _ => Err(malformed("must be a JSON object".into())),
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
