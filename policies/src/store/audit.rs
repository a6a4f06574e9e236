//! The rows of the audit trail.

use std::ops::Range;

use anyhow::Result;
use roundhouse_api::Error;

use super::sql::{Conditions, Lane, Statement, column_names};
use super::{Cell, ColumnType, Store, Table, check_limit, unavailable};
use crate::AuditRecord;

const COLUMNS: [(&str, ColumnType); 9] = [
    ("time", ColumnType::Time),
    ("actor", ColumnType::Text),
    ("action", ColumnType::Text),
    ("tenant", ColumnType::Text),
    ("subject", ColumnType::Text),
    ("result", ColumnType::Text),
    ("changes", ColumnType::Json),
    ("peer", ColumnType::Text),
    ("request_id", ColumnType::Text),
];

/// Which lines of the audit trail to list. A `None` matches any.
pub struct AuditFilter {
    /// In milliseconds since 1970.
    pub times: Range<i64>,
    pub tenant: Option<String>,
    pub actor: Option<String>,
    pub action: Option<String>,
}

impl Store {
    /// Each record has its time, and its number among this process's. One that is written again counts once.
    pub(crate) async fn write_audit(&self, records: &[(i64, u64, AuditRecord)]) -> Result<()> {
        let cells = records.iter().flat_map(|(time, number, record)| -> [Cell; 10] {
            [
                (*time).into(),
                Cell::Text(format!("{}.{number:012}", self.process)),
                (*record.actor).into(),
                record.action.into(),
                record.tenant.as_deref().into(),
                (*record.subject).into(),
                record.result.into(),
                record.changes.as_ref().map(ToString::to_string).as_deref().into(),
                record.peer.as_deref().into(),
                record.request_id.as_deref().into(),
            ]
        });
        let insert = Statement::insert("roundhouse_audit", 10, cells.collect(), "ON CONFLICT DO NOTHING");
        self.transact(insert.into()).await.map(drop)
    }

    /// The latest lines, newest first.
    pub async fn audit(&self, filter: &AuditFilter, limit: usize) -> Result<Table, Error> {
        check_limit(limit)?;
        let mut conditions = Conditions::default();
        conditions.add(format!("time >= {} AND time < {}", filter.times.start, filter.times.end));
        conditions.with("tenant = ?", filter.tenant.as_deref());
        // A person is found by their name alone too.
        conditions
            .with("(actor = ? OR substr(actor, 1, length(?) + 2) = ? || ' (')", filter.actor.as_deref());
        conditions.with("action = ?", filter.action.as_deref());
        let sql = format!(
            "SELECT {} FROM roundhouse_audit {} ORDER BY time DESC, line DESC LIMIT {limit}",
            column_names(&COLUMNS),
            conditions.clause()
        );
        Ok(Table::new(
            &COLUMNS,
            self.query(Lane::Report, &sql, conditions.values).await.map_err(unavailable)?,
        ))
    }
}
