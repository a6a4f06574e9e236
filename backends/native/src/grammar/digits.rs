//! Ends a JSON number that would run on. JSON sets no limit, and a model that repeats itself finds none.

/// In a row: enough for any 64-bit integer, and for any double's precision.
const MAX_DIGITS: usize = 20;
/// Keeps a number within the range of a double.
const MAX_EXPONENT_DIGITS: usize = 2;

/// Where a JSON text stands.
#[derive(Clone, Copy, Default)]
pub(super) enum Digits {
    #[default]
    Between,
    String,
    Escape,
    /// With the digits that may still follow.
    Mantissa(usize),
    Exponent(usize),
}

impl Digits {
    pub(super) fn after(self, byte: u8) -> Self {
        match (self, byte) {
            (Self::String, b'"') => Self::Between,
            (Self::String, b'\\') => Self::Escape,
            (Self::String | Self::Escape, _) | (_, b'"') => Self::String,
            (Self::Between, b'0'..=b'9') => Self::Mantissa(MAX_DIGITS - 1),
            (Self::Mantissa(left), b'0'..=b'9') => Self::Mantissa(left.saturating_sub(1)),
            (Self::Mantissa(_), b'.') => Self::Mantissa(MAX_DIGITS),
            (Self::Mantissa(_), b'e' | b'E') => Self::Exponent(MAX_EXPONENT_DIGITS),
            (Self::Exponent(left), b'0'..=b'9') => Self::Exponent(left.saturating_sub(1)),
            (Self::Exponent(_), b'+' | b'-') => self,
            _ => Self::Between,
        }
    }

    /// Clears those of `numerals`, each a token and its leading digits, that are too many.
    pub(super) fn restrict(self, numerals: &[(u32, usize)], mask: &mut [u32]) {
        let (Self::Mantissa(left) | Self::Exponent(left)) = self else { return };
        for (token, _) in numerals.iter().filter(|(_, digits)| *digits > left) {
            mask[*token as usize / 32] &= !(1 << (token % 32));
        }
    }
}
