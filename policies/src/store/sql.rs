//! What a database must do. The statements are the same for each.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

const ROWS_AT_ONCE: usize = 20;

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

    /// Inserts `cells`, which are rows of `width` one after another. A statement takes many rows at once, since
    /// running one costs about as much as a row does. No two rows may have the same primary key.
    pub(super) fn insert(table: &str, width: usize, cells: Vec<Cell>, on_conflict: &str) -> [Self; 2] {
        let statement = |rows: usize, all: Vec<Row>| {
            let row =
                |row: usize| Vec::from_iter((1..=width).map(|column| format!("${}", row * width + column)));
            let values =
                Vec::from_iter((0..rows).filter(|_| !all.is_empty()).map(|index| row(index).join(", ")));
            Self::each(
                &format!("INSERT INTO {table} AS old VALUES ({}) {on_conflict}", values.join("), (")),
                all,
            )
        };
        let count = cells.len() / width;
        let mut cells = cells.into_iter();
        let mut take = |times: usize, rows: usize| {
            Vec::from_iter((0..times).map(|_| Vec::from_iter(cells.by_ref().take(rows * width))))
        };
        let full = take(count / ROWS_AT_ONCE, ROWS_AT_ONCE);
        [statement(ROWS_AT_ONCE, full), statement(1, take(count % ROWS_AT_ONCE, 1))]
    }

    pub(super) fn guard(sql: &str, values: Row) -> Self {
        Self { is_guard: true, ..Self::once(sql, values) }
    }
}

pub(super) type Row = Vec<Cell>;

/// The conditions of a query, and the values that they refer to.
#[derive(Clone, Default)]
pub(super) struct Conditions {
    all: Vec<String>,
    pub(super) values: Row,
}

impl Conditions {
    /// For a condition that holds no text from outside.
    pub(super) fn add(&mut self, condition: String) {
        self.all.push(condition);
    }

    /// Each `?` in `condition` stands for `value`. Without a value, there is no condition.
    pub(super) fn with(&mut self, condition: &str, value: Option<&str>) {
        if let Some(value) = value {
            self.values.push(value.into());
            self.all.push(condition.replace('?', &format!("${}", self.values.len())));
        }
    }

    pub(super) fn clause(&self) -> String {
        if self.all.is_empty() { String::new() } else { format!("WHERE {}", self.all.join(" AND ")) }
    }
}

/// One value that goes to the database or comes from it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cell {
    Null,
    Integer(i64),
    Text(String),
}

impl Cell {
    pub fn integer(&self) -> Option<i64> {
        if let Self::Integer(integer) = self { Some(*integer) } else { None }
    }

    pub fn optional_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn text(&self) -> &str {
        self.optional_text().unwrap_or_default()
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
        Self::Text(if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text.to_owned() })
    }
}

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// The named columns and the rows of a report.
pub struct Table {
    pub columns: Vec<(String, ColumnType)>,
    pub rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn new(columns: &[(&str, ColumnType)], rows: Vec<Vec<Cell>>) -> Self {
        Self { columns: columns.iter().map(|(name, kind)| ((*name).to_owned(), *kind)).collect(), rows }
    }

    /// A cell of the first row.
    pub fn first(&self, column: &str) -> &Cell {
        let index = self.columns.iter().position(|(name, _)| name == column);
        index.and_then(|index| self.rows.first()?.get(index)).unwrap_or(&Cell::Null)
    }

    pub fn without(mut self, column: &str) -> Self {
        if let Some(index) = self.columns.iter().position(|(name, _)| name == column) {
            self.columns.remove(index);
            self.rows.iter_mut().for_each(|row| drop(row.remove(index)));
        }
        self
    }
}

pub(super) fn column_names(columns: &[(&str, ColumnType)]) -> String {
    Vec::from_iter(columns.iter().map(|(name, _)| *name)).join(", ")
}

/// What a column's cells mean.
#[derive(Clone, Copy, PartialEq)]
pub enum ColumnType {
    Text,
    Count,
    Money,
    Day,
    /// Milliseconds since 1970.
    Time,
    /// Its text is JSON.
    Json,
}
