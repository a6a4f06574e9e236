//! Parses JSON as clients write it. JavaScript and Python cut strings between the halves of a surrogate pair, and
//! then write the half that is left as an escape, which is no character.

use serde::de::DeserializeOwned;

const ESCAPE_BYTES: usize = r"\ud83d".len();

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
    let mut at = 0;
    while at < json.len() {
        at += match code_unit(json, at) {
            Some(0xD800..=0xDBFF) if matches!(code_unit(json, at + ESCAPE_BYTES), Some(0xDC00..=0xDFFF)) => {
                2 * ESCAPE_BYTES
            }
            Some(0xD800..=0xDFFF) => {
                let repaired: &mut Vec<u8> = repaired.get_or_insert_with(|| json.to_vec());
                repaired[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                ESCAPE_BYTES
            }
            _ if json[at] == b'\\' => 2,
            _ => 1,
        };
    }
    repaired
}

/// The value of the `\u` escape that starts at `at`, if one does.
fn code_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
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
