//! A place in a distributed trace, as W3C's Trace Context has it.

const MAX_STATE_BYTES: usize = 512;

/// The trace and span ids that a request passes on to its engine.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    pub id: u128,
    /// The span that an engine's work belongs to.
    pub span: u64,
    pub is_sampled: bool,
    /// `tracestate`, which is only passed on.
    pub state: Option<String>,
}

impl Trace {
    /// `None` for a `traceparent` that is not valid, which the standard says to ignore.
    pub fn parse(parent: &str, state: Option<&str>) -> Option<Self> {
        let mut parts = parent.trim().split('-');
        let mut number = |digits: usize| {
            let is_hex = |part: &&str| part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(parts.next().filter(|part| part.len() == digits).filter(is_hex)?, 16).ok()
        };
        let version = number(2)?;
        let id = number(32)?;
        let span = number(16)? as u64;
        let flags = number(2)?;
        let is_valid = version != 0xff && id != 0 && span != 0 && (version > 0 || parts.next().is_none());
        let state = state.filter(|state| state.len() <= MAX_STATE_BYTES).map(str::to_owned);
        is_valid.then_some(Self { id, span, is_sampled: flags & 1 == 1, state })
    }

    pub fn parent_header(&self) -> String {
        format!("00-{:032x}-{:016x}-{:02x}", self.id, self.span, u8::from(self.is_sampled))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_parent_is_passed_on() {
        let valid = "00-0000000000000000000000000000000a-000000000000000b-01";
        assert_eq!(Trace::parse(valid, None).unwrap().parent_header(), valid);
        for (from, to) in [
            ("a", "0"),
            ("b", "0"),
            ("a", "A"),
            ("00-00", "ff-00"),
            ("-01", "-01-"),
            ("-01", "-+1"),
            ("b-01", "b"),
        ] {
            assert_eq!(Trace::parse(&valid.replacen(from, to, 1), None), None, "{to}");
        }
    }
}
