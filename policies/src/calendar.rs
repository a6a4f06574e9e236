//! Days and months, in UTC.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;

const DAY_MS: i64 = 86_400_000;

/// Milliseconds since 1970.
pub(crate) fn now() -> i64 {
    Timestamp::now().as_millisecond()
}

/// Counted from 1970-01-01.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct Day(pub i64);

impl Day {
    pub fn today() -> Self {
        Self::of(now())
    }

    pub fn of(milliseconds: i64) -> Self {
        Self(milliseconds.div_euclid(DAY_MS))
    }

    /// In milliseconds since 1970.
    pub fn start(self) -> i64 {
        self.0.saturating_mul(DAY_MS)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub fn first_of_month(self) -> Self {
        Self(self.0 + 1 - i64::from(self.date().day()))
    }

    pub fn last_of_month(self) -> Self {
        let date = self.date();
        Self(self.0 + i64::from(date.days_in_month() - date.day()))
    }

    fn date(self) -> Date {
        Timestamp::from_millisecond(self.start())
            .map_or(Date::MAX, |time| Offset::UTC.to_datetime(time).date())
    }
}

impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.date().fmt(f)
    }
}

impl FromStr for Day {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let start =
            Date::strptime("%Y-%m-%d", text.trim()).and_then(|date| Offset::UTC.to_timestamp(date.into()));
        start
            .map(|start| Self::of(start.as_millisecond()))
            .map_err(|_| format!("`{text:.40}` is not a date such as 2026-01-31"))
    }
}
