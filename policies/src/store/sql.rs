//! What a database must do. The statements are the same for each.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

/// Runs statements on one kind of database.
#[async_trait]
pub(super) trait Sql: Send + Sync {
    async fn query(&self, lane: Lane, sql: &str, values: Vec<Cell>) -> Result<Vec<Row>>;
    /// All or nothing. `false`, and nothing, if a guard changed no row.
    async fn transact(&self, statements: Vec<Statement>) -> Result<bool>;
    /// Adapts a migration to the database, and has it wait for any other.
    fn migration(&self, script: &str) -> String;
    async fn close(&self) {}
}

/// A class of queries with a connection of its own, so that a long report delays no revocation or write.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Quick,
    Write,
    Report,
}

impl Lane {
    pub(super) fn timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::Quick => 3,
            Self::Write => 30,
            Self::Report => 60,
        })
    }
}

/// One SQL statement, with the rows of values to run it for.
pub(super) struct Statement {
    /// Values are `$1`, `$2` and so on.
    pub(super) sql: String,
    /// It is run once for each.
    pub(super) rows: Vec<Row>,
    pub(super) is_guard: bool,
}

impl Statement {
    pub(super) fn each(sql: &str, rows: impl IntoIterator<Item = Row>) -> Self {
        Self { sql: sql.into(), rows: Vec::from_iter(rows), is_guard: false }
    }

    pub(super) fn once(sql: &str, values: Row) -> Self {
        Self::each(sql, [values])
    }

    pub(super) fn guard(sql: &str, values: Row) -> Self {
        Self { is_guard: true, ..Self::once(sql, values) }
    }
}

pub(super) type Row = Vec<Cell>;

/// One value that goes to the database or comes from it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cell {
    Null,
    Integer(i64),
    Text(String),
}

impl Cell {
    pub(crate) fn integer(&self) -> Option<i64> {
        if let Self::Integer(integer) = self { Some(*integer) } else { None }
    }

    pub(crate) fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }
}

impl From<i64> for Cell {
    fn from(integer: i64) -> Self {
        Self::Integer(integer)
    }
}

impl From<&str> for Cell {
    /// PostgreSQL refuses NUL, and with it the whole batch.
    fn from(text: &str) -> Self {
        Self::Text(text.replace('\0', "\u{fffd}"))
    }
}

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// The named columns and the rows of a report.
pub struct Table {
    pub columns: Vec<(&'static str, ColumnType)>,
    pub rows: Vec<Vec<Cell>>,
}

/// What a column's integers mean.
#[derive(Clone, Copy, PartialEq)]
pub enum ColumnType {
    Text,
    Count,
    Money,
    Day,
    /// Milliseconds since 1970.
    Time,
}
