//! Parses JSON as clients write it: with a byte order mark, or with strings that were cut inside a character.

use roundhouse_api::surrogates::{REPLACEMENT, lone_surrogates};
use serde::de::DeserializeOwned;

/// Skips a byte order mark, and reads each lone surrogate as U+FFFD.
pub fn parse_json<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    serde_json::from_slice(json).or_else(|error| match replace_lone_surrogates(json) {
        Some(repaired) => serde_json::from_slice(&repaired),
        None => Err(error),
    })
}

/// For JSON that comes inside a string, as a call's arguments do, and is parsed later.
pub(crate) fn without_lone_surrogates(json: String) -> String {
    replace_lone_surrogates(json.as_bytes()).and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or(json)
}

/// Returns `None` if there are none.
fn replace_lone_surrogates(json: &[u8]) -> Option<Vec<u8>> {
    let mut repaired = None;
    for surrogate in lone_surrogates(json) {
        let repaired: &mut Vec<u8> = repaired.get_or_insert_with(|| json.to_vec());
        repaired[surrogate.place].copy_from_slice(REPLACEMENT.as_bytes());
    }
    repaired
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_surrogate_without_its_other_half_is_replaced() {
        for (json, text) in [
            (r#""a\ud83d""#, "a\u{fffd}"),
            (r#""\uDE82b""#, "\u{fffd}b"),
            (r#""\ud83d\ud83d\ude82\ude82""#, "\u{fffd}🚂\u{fffd}"),
            (r#""\ud83d\n\ud83d\u0041""#, "\u{fffd}\n\u{fffd}A"),
            (r#""\\ud83d\\\ud83d""#, "\\ud83d\\\u{fffd}"),
        ] {
            assert_eq!(parse_json::<String>(json.as_bytes()).unwrap(), text);
        }
        for broken in [r#""\ud83d"#, r#""\ud83""#, r#""\ud83d\"#] {
            assert!(parse_json::<String>(broken.as_bytes()).is_err());
        }
    }
}
