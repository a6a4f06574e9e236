//! Writes a table as JSON, as CSV, or aligned for a terminal.

use std::borrow::Cow;
use std::fmt::Write;

use clap::ValueEnum;
use jiff::Timestamp;
use roundhouse_policies::{Cell, ColumnType, Day, Money, Table};

#[derive(Clone, Copy, ValueEnum)]
pub enum ReportFormat {
    Table,
    Json,
    Csv,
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
        (Cell::Integer(time), ColumnType::Time) => time_text(*time).into(),
        (Cell::Integer(count), _) => count.to_string().into(),
    }
}

/// From milliseconds since 1970 to RFC 3339.
pub(crate) fn time_text(time: i64) -> String {
    format!("{:.3}", Timestamp::from_millisecond(time).unwrap_or(Timestamp::MAX))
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
            Cell::Text(json) if *kind == ColumnType::Json => json.into(),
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
    let mut lines = vec![Vec::from_iter(table.columns.iter().map(|(name, _)| Cow::from(name)))];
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
