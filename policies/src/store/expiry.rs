//! Reads when a key is to expire.

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use roundhouse_api::Error;

/// A date, or a time without an offset, is in UTC.
pub(super) fn expiry(text: &str) -> Result<i64, Error> {
    let text = text.trim();
    let now = Timestamp::now();
    let time = text
        .parse::<Timestamp>()
        .or_else(|_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?))
        .or_else(|_| {
            now.to_zoned_datetime(TimeZone::UTC)
                .checked_add(text.to_lowercase().parse::<Span>()?)
                .map(Into::into)
        });
    match time {
        Ok(time) if time > now => Ok(time.as_millisecond()),
        Ok(_) => Err(Error::invalid("expires", "is in the past")),
        Err(_) => {
            Err(Error::invalid("expires", "must be a span such as 90d or 12h, a date, or an RFC 3339 time"))
        }
    }
}
