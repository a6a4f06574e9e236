//! Finds halves of surrogate pairs in JSON. JavaScript and Python cut strings between the halves of a pair, and then
//! write the half that is left as an escape, which is no character and which our parser refuses.

use std::ops::Range;

/// The escape of U+FFFD, which is as long as a surrogate's.
pub const REPLACEMENT: &str = r"\ufffd";

/// A `\u` escape of one half of a surrogate pair, without the other.
pub struct LoneSurrogate {
    pub place: Range<usize>,
    /// Whether it is the first half.
    pub is_high: bool,
}

pub fn lone_surrogates(json: &[u8]) -> impl Iterator<Item = LoneSurrogate> {
    let mut at = 0;
    std::iter::from_fn(move || {
        while at < json.len() {
            let place = at..at + REPLACEMENT.len();
            match code_unit(json, at) {
                Some(0xD800..=0xDBFF) if matches!(code_unit(json, place.end), Some(0xDC00..=0xDFFF)) => {
                    at += 2 * place.len();
                }
                Some(unit @ 0xD800..=0xDFFF) => {
                    at = place.end;
                    return Some(LoneSurrogate { place, is_high: unit < 0xDC00 });
                }
                _ if json[at] == b'\\' => at += 2,
                _ => at += 1,
            }
        }
        None
    })
}

/// The value of the `\u` escape that starts at `at`, if one does.
fn code_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + REPLACEMENT.len())?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
