//! Reads the days or the times that a report or a list is to cover.

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use roundhouse_api::Error;
use roundhouse_policies::Day;

/// A query's `month`, `from` and `to`.
#[derive(Clone, Copy)]
pub(super) struct Period<'a> {
    pub(super) month: Option<&'a str>,
    pub(super) from: Option<&'a str>,
    pub(super) to: Option<&'a str>,
}

impl Period<'_> {
    pub(super) fn is_given(self) -> bool {
        self.month.or(self.from).or(self.to).is_some()
    }

    /// The first and the last day.
    pub(super) fn days(self) -> Result<(Day, Day), Error> {
        let day = |name, text: &str| {
            text.parse::<Day>().map_err(|problem| match time(text) {
                Some(_) => Error::invalid(
                    name,
                    "must be a date, since usage is summed by day; only lists take times",
                ),
                None => Error::invalid(name, format!("is wrong: {problem}")),
            })
        };
        if let Some(month) = self.month {
            if self.from.or(self.to).is_some() {
                return Err(Error::invalid("month", "cannot go with `from` or `to`"));
            }
            let first = format!("{}-01", month.trim()).parse::<Day>();
            let first = first.map_err(|_| Error::invalid("month", "must be a month such as 2026-01"))?;
            return Ok((first, first.last_of_month()));
        }
        // The rest of the month is empty, and a whole month is quicker to read.
        let to = self.to.map_or(Ok(Day::today().last_of_month()), |text| day("to", text))?;
        Ok((self.from.map_or(Ok(to.first_of_month()), |text| day("from", text))?, to))
    }

    /// In milliseconds since 1970. Both ends are included, and a date stands for its whole day.
    pub(super) fn times(self) -> Result<Range<i64>, Error> {
        if self.month.is_some() {
            let (first, last) = self.days()?;
            return Ok(first.start()..last.next().start());
        }
        let span = |name, text: &str| match (text.parse::<Day>(), time(text)) {
            (Ok(day), _) => Ok(day.start()..day.next().start()),
            (_, Some(time)) => Ok(time..time + 1),
            _ => Err(Error::invalid(
                name,
                "is not a date such as 2026-01-31, or a time such as 2026-01-31T14:30:00Z",
            )),
        };
        let end = self.to.map_or(Ok(Day::today().last_of_month().next().start()), |text| {
            span("to", text).map(|to| to.end)
        })?;
        let start = match self.from {
            Some(text) => span("from", text)?.start,
            None => Day::of(end - 1).first_of_month().start(),
        };
        if start >= end {
            return Err(Error::invalid("to", "must not be before `from`"));
        }
        Ok(start..end)
    }
}

/// A time without an offset is in UTC.
fn time(text: &str) -> Option<i64> {
    // In a query string, an offset's `+` that was not escaped arrives as a space.
    let text = match text.trim().rsplit_once(' ') {
        Some((time, offset)) if time.contains(':') => format!("{time}+{offset}"),
        _ => text.trim().to_owned(),
    };
    let time = text.parse::<Timestamp>().or_else(|_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?));
    time.ok().map(Timestamp::as_millisecond)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_time_gives_the_same_instant() {
        let start = |from| {
            Period { month: None, from: Some(from), to: Some("2030-01-01") }.times().map(|it| it.start)
        };
        for text in [
            "2026-01-31T14:30:00Z",
            "2026-01-31t14:30z",
            " 2026-01-31 14:30 ",
            "2026-01-31T16:30:00+02:00",
            "2026-01-31T16:30:00 02:00",
            "2026-01-31T09:30:00.000-05:00",
        ] {
            assert_eq!(start(text), Ok(1_769_869_800_000), "{text}");
        }
        for text in ["", "14:30", "2026-02-30", "31/01/2026", "2031-01-01"] {
            assert!(start(text).is_err(), "{text}");
        }
    }
}
