//! A request's id is 32 hexadecimal digits. The first 12 are the time at which it came, so the ledger, which is
//! ordered by time, finds it without an index.

use std::fmt;
use std::time::UNIX_EPOCH;

const RANDOM_BITS: u32 = 80;

/// The reply's `x-request-id`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RequestId(u128);

impl RequestId {
    /// For a request that comes now.
    pub fn new(random: u128) -> Self {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        Self(now << RANDOM_BITS | random >> (u128::BITS - RANDOM_BITS))
    }

    pub fn parse(text: &str) -> Option<Self> {
        if text.len() != 32 || text.starts_with('+') {
            return None;
        }
        u128::from_str_radix(text, 16).ok().map(Self)
    }

    /// When the request came, in milliseconds since 1970.
    pub fn time(self) -> i64 {
        (self.0 >> RANDOM_BITS) as i64
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// What an engine gets as `x-request-id`. vLLM names a sequence by it, so no two jobs may have the same: a
/// request's first job has the request's id, and its later ones add `-1`, `-2` and so on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobId {
    pub request: RequestId,
    pub number: u32,
}

impl JobId {
    pub fn of(request_id: &str, number: u32) -> Option<Self> {
        Some(Self { request: RequestId::parse(request_id)?, number })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.request.fmt(f)?;
        if self.number > 0 { write!(f, "-{}", self.number) } else { Ok(()) }
    }
}
