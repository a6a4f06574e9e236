//! Reads the ledger into the tables that `roundhouse usage` and the admin API show.

use roundhouse_api::{Error, ErrorKind};

use super::sql::{Lane, Row};
use super::{Cell, ColumnType, Store, Table, unavailable};
use crate::Day;

const MAX_ROWS: usize = 500_000;
const MAX_DAYS: i64 = 3660;
const SUMS: [(&str, ColumnType); 6] = [
    ("requests", ColumnType::Count),
    ("prompt_tokens", ColumnType::Count),
    ("cached_tokens", ColumnType::Count),
    ("output_tokens", ColumnType::Count),
    ("cost", ColumnType::Money),
    ("refused", ColumnType::Count),
];
const RECORD: [(&str, ColumnType); 14] = [
    ("time", ColumnType::Time),
    ("request_id", ColumnType::Text),
    ("tenant", ColumnType::Text),
    ("key", ColumnType::Text),
    ("end_user", ColumnType::Text),
    ("model", ColumnType::Text),
    ("backend", ColumnType::Text),
    SUMS[1],
    SUMS[2],
    SUMS[3],
    SUMS[4],
    ("first_token_ms", ColumnType::Count),
    ("duration_ms", ColumnType::Count),
    ("outcome", ColumnType::Text),
];

/// Totals are kept four times over, so that a report reads no finer rows than it shows.
#[derive(Clone, Copy)]
pub(super) struct Grain {
    pub(super) monthly: bool,
    pub(super) keyed: bool,
}

impl Grain {
    pub(super) const ALL: [Self; 4] = [
        Self { monthly: false, keyed: true },
        Self { monthly: false, keyed: false },
        Self { monthly: true, keyed: true },
        Self { monthly: true, keyed: false },
    ];

    pub(super) fn number(self) -> i64 {
        2 * i64::from(self.monthly) + i64::from(!self.keyed)
    }
}

/// A column that a usage report can be grouped by.
#[derive(Clone, Copy, PartialEq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = Dimension::unknown_name)]
pub enum Dimension {
    Day,
    Tenant,
    Key,
    Model,
}

impl Dimension {
    fn column(self) -> (&'static str, ColumnType) {
        (self.into(), if self == Self::Day { ColumnType::Day } else { ColumnType::Text })
    }

    fn unknown_name(word: &str) -> String {
        format!("`{word:.40}` is not one of tenant, key, model, day")
    }
}

/// Both days are included.
pub struct UsageFilter {
    pub from: Day,
    pub to: Day,
    pub tenant: Option<String>,
}

impl UsageFilter {
    /// The condition on the tenant, and its value.
    fn filter(&self) -> Result<(&'static str, Row), Error> {
        if !(0..MAX_DAYS).contains(&(self.to.0 - self.from.0)) {
            return Err(Error::invalid(
                "to",
                format!("must be from {} on, and within {MAX_DAYS} days of it", self.from),
            ));
        }
        Ok(self.tenant.as_deref().map_or(("", vec![]), |tenant| ("AND tenant = $1", vec![tenant.into()])))
    }

    /// Its single days, and its whole months by their first.
    fn periods(&self, by_day: bool) -> [Vec<String>; 2] {
        let mut periods = [Vec::new(), Vec::new()];
        let mut day = self.from;
        while day <= self.to {
            let is_month = !by_day && day == day.first_of_month() && day.last_of_month() <= self.to;
            periods[usize::from(is_month)].push(day.0.to_string());
            day = if is_month { day.last_of_month() } else { day }.next();
        }
        periods
    }
}

impl Store {
    /// Sums, sorted by `by`. A stored key's id is followed by its name.
    pub async fn usage(&self, selection: &UsageFilter, by: &[Dimension]) -> Result<Table, Error> {
        let (filter, values) = selection.filter()?;
        let mut columns = Vec::new();
        for column in by.iter().map(|dimension| dimension.column()) {
            columns.extend((!columns.contains(&column)).then_some(column));
        }
        let keyed = by.contains(&Dimension::Key);
        let groups = Vec::from_iter(columns.iter().map(|(name, _)| *name));

        let periods = [false, true].into_iter().zip(selection.periods(by.contains(&Dimension::Day)));
        let mut sources = Vec::from_iter(periods.filter(|(_, days)| !days.is_empty()).map(|(monthly, days)| {
            let grain = Grain { monthly, keyed }.number();
            format!(
                "SELECT day, tenant, key, model, requests, prompt_tokens, cached_tokens, output_tokens, cost, 0 AS refused
                FROM roundhouse_totals WHERE grain = {grain} AND day IN ({}) {filter}",
                days.join(", ")
            )
        }));
        sources.push(format!(
            "SELECT day, tenant, key, model, 0, 0, 0, 0, 0, refused
            FROM roundhouse_refusals WHERE day BETWEEN {} AND {} {filter}",
            selection.from.0, selection.to.0
        ));
        let sums =
            SUMS.map(|(name, _)| format!("CAST(coalesce(sum({name}), 0) AS BIGINT) AS {name}")).join(", ");
        let (selected, grouping) = match groups.join(", ") {
            groups if groups.is_empty() => (sums, groups),
            groups => (format!("{groups}, {sums}"), format!("GROUP BY {groups}")),
        };
        let mut sql = format!(
            "SELECT {selected} FROM ({}) AS totals {grouping} LIMIT {}",
            sources.join(" UNION ALL "),
            MAX_ROWS + 1
        );
        columns.extend(SUMS);
        if let Some(key) = groups.iter().position(|name| *name == "key") {
            let mut names = Vec::from_iter(columns.iter().map(|(name, _)| format!("sums.{name}")));
            names.insert(key + 1, "stored.name".into());
            columns.insert(key + 1, ("key_name", ColumnType::Text));
            let names = names.join(", ");
            sql = format!(
                "SELECT {names} FROM ({sql}) AS sums LEFT JOIN roundhouse_keys AS stored ON stored.id = sums.key"
            );
        }

        let mut rows: Vec<Vec<Cell>> = self.query(Lane::Report, &sql, values).await.map_err(unavailable)?;
        if rows.len() > MAX_ROWS {
            let message =
                format!("the report has over {MAX_ROWS} rows; ask for fewer days, or for one tenant");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        // Not by the database, whose order depends on its locale.
        rows.sort();
        Ok(Table { columns, rows })
    }

    /// The latest records, newest first.
    pub async fn requests(&self, selection: &UsageFilter, limit: usize) -> Result<Table, Error> {
        let (filter, values) = selection.filter()?;
        if !(1..=MAX_ROWS).contains(&limit) {
            return Err(Error::invalid("limit", format!("must be from 1 to {MAX_ROWS}")));
        }
        let sql = format!(
            "SELECT {} FROM roundhouse_requests WHERE time >= {} AND time < {} {filter} ORDER BY time DESC LIMIT {limit}",
            RECORD.map(|(name, _)| name).join(", "),
            selection.from.start(),
            selection.to.next().start(),
        );
        Ok(Table {
            columns: RECORD.into(),
            rows: self.query(Lane::Report, &sql, values).await.map_err(unavailable)?,
        })
    }
}
