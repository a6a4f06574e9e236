//! Ends a JSON number or a nesting that would run on. JSON sets no limit, and a model that repeats itself finds none.

/// The most digits in a row: enough for any 64-bit integer, and for any double's precision.
const MAX_DIGITS: usize = 20;
/// Keeps a number within the range of a double.
const MAX_EXPONENT_DIGITS: usize = 2;
/// The deepest nesting of objects and arrays.
const MAX_DEPTH: usize = 32;

/// The kind of JSON token that a text ends in, and how deeply it is nested there.
#[derive(Clone, Copy, Default)]
pub(super) struct JsonPosition {
    within: Within,
    depth: usize,
}

/// The kind of JSON token that is being written.
#[derive(Clone, Copy, Default)]
enum Within {
    #[default]
    Nothing,
    String,
    Escape,
    /// With the digits that may still follow.
    Mantissa(usize),
    Exponent(usize),
}

impl JsonPosition {
    pub(super) fn after(self, byte: u8) -> Self {
        use Within::*;
        let within = match (self.within, byte) {
            (String, b'"') => Nothing,
            (String, b'\\') => Escape,
            (String | Escape, _) | (_, b'"') => String,
            (Nothing, b'0'..=b'9') => Mantissa(MAX_DIGITS - 1),
            (Mantissa(left), b'0'..=b'9') => Mantissa(left.saturating_sub(1)),
            (Mantissa(_), b'.') => Mantissa(MAX_DIGITS),
            (Mantissa(_), b'e' | b'E') => Exponent(MAX_EXPONENT_DIGITS),
            (Exponent(left), b'0'..=b'9') => Exponent(left.saturating_sub(1)),
            (Exponent(_), b'+' | b'-') => self.within,
            _ => Nothing,
        };
        let depth = match (within, byte) {
            (Nothing, b'{' | b'[') => self.depth + 1,
            (Nothing, b'}' | b']') => self.depth.saturating_sub(1),
            _ => self.depth,
        };
        Self { within, depth }
    }

    fn nests_too_deep(mut self, word: &[u8]) -> bool {
        let limit = self.depth.max(MAX_DEPTH);
        self.depth + word.len() > limit
            && word.iter().any(|byte| {
                self = self.after(*byte);
                self.depth > limit
            })
    }
}

/// Masks out the tokens that would make a JSON number too long or a nesting too deep.
pub(super) struct GrammarLimits {
    /// Each token that starts with digits, and the number of those.
    numerals: Vec<(usize, usize)>,
    /// Each token that has an opening bracket, and its bytes.
    openers: Vec<(usize, Vec<u8>)>,
    /// A mask of those that are more than whitespace.
    solid: Vec<u32>,
}

impl GrammarLimits {
    pub(super) fn new(words: &[Vec<u8>]) -> Self {
        let digits = words.iter().map(|word| word.iter().take_while(|byte| byte.is_ascii_digit()).count());
        let openers =
            words.iter().enumerate().filter(|(_, word)| word.iter().any(|byte| b"{[".contains(byte)));
        let bit = |bits: u32, word: &Vec<u8>| bits << 1 | u32::from(!word.trim_ascii().is_empty());
        Self {
            numerals: digits.enumerate().filter(|(_, digits)| *digits > 0).collect(),
            openers: openers.map(|(token, word)| (token, word.clone())).collect(),
            solid: words.chunks(32).map(|words| words.iter().rev().fold(0, bit)).collect(),
        }
    }

    /// Clears the tokens that would pass a limit. False if that leaves only whitespace.
    pub(super) fn restrict(&self, position: JsonPosition, mask: &mut [u32]) -> bool {
        let mut clear = |token: usize| mask[token / 32] &= !(1 << (token % 32));
        if let Within::Mantissa(left) | Within::Exponent(left) = position.within {
            self.numerals.iter().filter(|(_, digits)| *digits > left).for_each(|(token, _)| clear(*token));
        }
        let openers = self.openers.iter();
        openers.filter(|(_, word)| position.nests_too_deep(word)).for_each(|(token, _)| clear(*token));
        mask.iter().zip(&self.solid).any(|(allowed, solid)| allowed & solid != 0)
    }
}
