//! The rows of alerts. An alert's id is its primary key, so of all replicas that raise it, one row results.

use anyhow::Result;

use super::Store;
use super::sql::{Cell, Lane, Row, Statement};
use crate::Alert;
use crate::calendar::now;

const DUE_AT_ONCE: usize = 20;

/// An alert that is to be sent now.
pub(crate) struct DueAlert {
    id: String,
    pub(crate) time: i64,
    pub(crate) body: String,
    pub(crate) tries: i64,
}

impl Store {
    /// Adds the alerts that are new. Those of a condition that lasts are marked as seen now.
    pub(crate) async fn add_alerts(&self, alerts: &[Alert], are_lasting: bool) -> Result<()> {
        let sql = "INSERT INTO roundhouse_alerts VALUES ($1, $2, $3, 0, $2, $4) ON CONFLICT (id) DO UPDATE SET seen = $4";
        let time = now();
        let mut rows = Vec::from_iter(alerts.iter().map(|alert| -> Row {
            vec![(*alert.id).into(), time.into(), (*alert.body).into(), are_lasting.then_some(time).into()]
        }));
        // So that replicas lock rows in one order.
        rows.sort();
        self.transact(vec![Statement::each(sql, rows)]).await.map(drop)
    }

    /// Closes the conditions that no replica has seen since `before`, except those in `present`. Each gives up its
    /// id, so that it can be raised again.
    pub(crate) async fn close_alerts(&self, before: i64, present: &[Alert]) -> Result<()> {
        let stale = "SELECT id FROM roundhouse_alerts WHERE seen < $1";
        let mut rows = self.query(Lane::Quick, stale, vec![before.into()]).await?;
        rows.retain(|row| present.iter().all(|alert| Cell::from(&*alert.id) != row[0]));
        if rows.is_empty() {
            return Ok(());
        }
        rows.sort();
        let close = format!(
            "UPDATE roundhouse_alerts SET id = id || ':' || CAST(time AS TEXT), seen = NULL WHERE id = $1 AND seen < {before}"
        );
        self.transact(vec![Statement::each(&close, rows)]).await.map(drop)
    }

    /// Oldest first, but those of budgets, which callers can cause, come last.
    pub(crate) async fn due_alerts(&self) -> Result<Vec<DueAlert>> {
        let sql = format!(
            "SELECT id, time, body, tries FROM roundhouse_alerts WHERE next_try <= $1 ORDER BY id LIKE 'budget:%', time, id LIMIT {DUE_AT_ONCE}"
        );
        let due = |row: &Row| DueAlert {
            id: row[0].text().into(),
            time: row[1].integer().unwrap_or(0),
            body: row[2].text().into(),
            tries: row[3].integer().unwrap_or(0),
        };
        Ok(self.query(Lane::Quick, &sql, vec![now().into()]).await?.iter().map(due).collect())
    }

    /// Returns whether this replica is the one to make the next try. No other does before `until`.
    pub(crate) async fn take_alert(&self, alert: &DueAlert, until: i64) -> Result<bool> {
        let sql =
            "UPDATE roundhouse_alerts SET tries = tries + 1, next_try = $3 WHERE id = $1 AND tries = $2";
        self.transact(vec![Statement::guard(sql, vec![(*alert.id).into(), alert.tries.into(), until.into()])])
            .await
    }

    /// With `None`, it is not tried again.
    pub(crate) async fn schedule_alert(&self, alert: &DueAlert, next_try: Option<i64>) -> Result<()> {
        // It may have been closed meanwhile.
        let sql = "UPDATE roundhouse_alerts SET next_try = $3 WHERE id IN ($1, $2) AND time = $4";
        let closed = Cell::Text(format!("{}:{}", alert.id, alert.time));
        let values = vec![(*alert.id).into(), closed, next_try.into(), alert.time.into()];
        self.transact(vec![Statement::once(sql, values)]).await.map(drop)
    }
}
