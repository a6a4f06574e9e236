//! Reports, as the command line and the admin API both ask for them and show them.

use std::borrow::Cow;
use std::fmt::Write;
use std::str::FromStr;

use clap::{Args, ValueEnum};
use jiff::Timestamp;
use roundhouse_api::Error;
use roundhouse_policies::{Cell, ColumnType, Day, Dimension, Money, Store, Table, UsageFilter};
use serde::Deserialize;

const DEFAULT_RECORDS: usize = 100;

#[derive(Clone, Copy, ValueEnum)]
pub enum ReportFormat {
    Table,
    Json,
    Csv,
}

/// Which usage to report, and how to group it.
#[derive(Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UsageQuery {
    /// What to group by: any of tenant, key, model and day, apart by commas [default: tenant]
    #[arg(long, value_name = "COLUMNS")]
    by: Option<String>,
    /// Only this tenant
    #[arg(long, value_name = "NAME")]
    pub tenant: Option<String>,
    /// A month in UTC, such as 2026-01 [default: this one]
    #[arg(long)]
    month: Option<String>,
    /// The first day, such as 2026-01-15 [default: the first of the last day's month]
    #[arg(long, value_name = "DAY")]
    from: Option<String>,
    /// The last day [default: today]
    #[arg(long, value_name = "DAY")]
    to: Option<String>,
    /// With --requests, how many of the latest to list [default: 100]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[arg(skip)]
    pub format: Option<String>,
}

impl UsageQuery {
    pub async fn totals(&self, store: &Store) -> Result<Table, Error> {
        if self.limit.is_some() {
            return Err(Error::invalid("limit", "is only for a list of requests"));
        }
        let by = self.by.as_deref().unwrap_or("tenant").split(',').filter(|word| !word.trim().is_empty());
        let by: Vec<Dimension> = by.map(|word| read("by", word.trim())).collect::<Result<_, _>>()?;
        store.usage(&self.selection()?, &by).await
    }

    pub async fn requests(&self, store: &Store) -> Result<Table, Error> {
        if self.by.is_some() {
            return Err(Error::invalid("by", "is not for a list of requests"));
        }
        store.requests(&self.selection()?, self.limit.unwrap_or(DEFAULT_RECORDS)).await
    }

    fn selection(&self) -> Result<UsageFilter, Error> {
        let day =
            |name, text: &Option<String>| text.as_deref().map(|text| read::<Day>(name, text)).transpose();
        let (from, to) = match (&self.month, day("from", &self.from)?, day("to", &self.to)?) {
            (Some(month), None, None) => {
                let first = format!("{}-01", month.trim()).parse::<Day>();
                let first = first.map_err(|_| Error::invalid("month", "must be a month such as 2026-01"))?;
                (first, first.last_of_month())
            }
            (Some(_), ..) => return Err(Error::invalid("month", "cannot go with `from` or `to`")),
            // The rest of the month is empty, and a whole month is quicker to read.
            (None, from, to) => {
                let to = to.unwrap_or(Day::today().last_of_month());
                (from.unwrap_or(to.first_of_month()), to)
            }
        };
        Ok(UsageFilter { from, to, tenant: self.tenant.clone() })
    }
}

fn read<T: FromStr<Err = String>>(name: &str, text: &str) -> Result<T, Error> {
    text.parse().map_err(|problem| Error::invalid(name, format!("is wrong: {problem}")))
}

impl ReportFormat {
    pub fn render(self, table: &Table) -> String {
        match self {
            Self::Json => {
                let rows = Vec::from_iter(table.rows.iter().map(|row| object(table, row)));
                format!("{{\"object\":\"list\",\"data\":[{}]}}\n", rows.join(","))
            }
            Self::Csv => csv(table),
            Self::Table => aligned(table),
        }
    }
}

fn cell_text(cell: &Cell, kind: ColumnType) -> Cow<'_, str> {
    match (cell, kind) {
        (Cell::Null, _) => "".into(),
        (Cell::Text(text), _) => text.into(),
        (Cell::Integer(amount), ColumnType::Money) => Money(*amount).to_string().into(),
        (Cell::Integer(day), ColumnType::Day) => Day(*day).to_string().into(),
        (Cell::Integer(time), ColumnType::Time) => {
            format!("{:.3}", Timestamp::from_millisecond(*time).unwrap_or(Timestamp::MAX)).into()
        }
        (Cell::Integer(count), _) => count.to_string().into(),
    }
}

fn is_number(kind: ColumnType) -> bool {
    matches!(kind, ColumnType::Count | ColumnType::Money)
}

/// One row as JSON. It is written by hand so that a cost is never rounded to a float.
pub fn object(table: &Table, row: &[Cell]) -> String {
    let mut object = String::new();
    for (cell, (name, kind)) in row.iter().zip(&table.columns) {
        let value = match cell {
            Cell::Null => "null".into(),
            Cell::Integer(_) if is_number(*kind) => cell_text(cell, *kind),
            _ => serde_json::Value::from(cell_text(cell, *kind)).to_string().into(),
        };
        object.extend([if object.is_empty() { "{\"" } else { ",\"" }, name, "\":", &value]);
    }
    object + "}"
}

fn csv(table: &Table) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    // Writing to memory cannot fail.
    let _ = writer.write_record(table.columns.iter().map(|(name, _)| name));
    for row in &table.rows {
        let _ = writer.write_record(row.iter().zip(&table.columns).map(|(cell, (_, kind))| match cell {
            // A spreadsheet would run it as a formula.
            Cell::Text(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => format!("'{text}"),
            _ => cell_text(cell, *kind).into_owned(),
        }));
    }
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into_owned()
}

fn aligned(table: &Table) -> String {
    let mut lines = vec![Vec::from_iter(table.columns.iter().map(|(name, _)| Cow::from(*name)))];
    lines.extend(table.rows.iter().map(|row| {
        Vec::from_iter(row.iter().zip(&table.columns).map(|(cell, (_, kind))| match cell_text(cell, *kind) {
            text if text.is_empty() => "-".into(),
            // A caller's text must not steer the terminal, or forge a line.
            text if text.contains(char::is_control) => text.escape_debug().to_string().into(),
            text => text,
        }))
    }));
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0).min(64);
    let widths = Vec::from_iter((0..table.columns.len()).map(width));
    let mut text = String::new();
    for line in &lines {
        for ((cell, width), (_, kind)) in line.iter().zip(&widths).zip(&table.columns) {
            let _ = if is_number(*kind) {
                write!(text, "{cell:>width$}  ")
            } else {
                write!(text, "{cell:width$}  ")
            };
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}
