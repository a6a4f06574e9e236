//! Deletes what is not kept for ever.

use anyhow::Result;

use super::Store;
use super::sql::Statement;
use super::sums::Grain;
use crate::{Day, calendar};

/// Records that one transaction deletes.
const PRUNED_AT_ONCE: usize = 5000;
/// Spending is read, and a budget's alert can come again, only within its month.
const SPENDING_DAYS: i64 = 40;
/// Kept of the tenants' rejected requests, and as many of those without a valid key.
const MAX_REJECTIONS: usize = if cfg!(test) { 100 } else { 100_000 };

impl Store {
    /// Deletes some of what is from before `day`, and says whether there may be more. Totals stay, but for the
    /// daily ones of end users.
    pub(crate) async fn prune(&self, day: Day) -> Result<bool> {
        let records = ["roundhouse_requests", "roundhouse_records", "roundhouse_rejections"].map(|table| {
            format!(
                "DELETE FROM {table} WHERE time <= (SELECT max(time) FROM
                (SELECT time FROM {table} WHERE time < {} ORDER BY time LIMIT {PRUNED_AT_ONCE}) AS oldest)",
                day.start()
            )
        });
        let of_end_users = format!(
            "DELETE FROM roundhouse_sums WHERE grain = {0} AND day < {1}
            AND day = (SELECT min(day) FROM roundhouse_sums WHERE grain = {0})",
            Grain::EndUserByDay as i64,
            day.0
        );
        for sql in records.iter().chain([&of_end_users]) {
            if self.transact(vec![Statement::guard(sql, vec![])]).await? {
                return Ok(true);
            }
        }
        let old = Day(Day::today().0 - SPENDING_DAYS);
        let surplus = |whose: &str| {
            format!(
                "DELETE FROM roundhouse_rejections WHERE {whose} AND time <= (SELECT time FROM roundhouse_rejections
                WHERE {whose} ORDER BY time DESC LIMIT 1 OFFSET {MAX_REJECTIONS})"
            )
        };
        let rest = [
            format!("DELETE FROM roundhouse_spending WHERE day < {}", old.0),
            format!("DELETE FROM roundhouse_batches WHERE day < {}", old.0),
            format!("DELETE FROM roundhouse_alerts WHERE coalesce(seen, time) < {}", old.start()),
            format!("DELETE FROM roundhouse_sessions WHERE expires < {}", calendar::now()),
            surplus("tenant = ''"),
            surplus("tenant <> ''"),
        ];
        self.transact(rest.iter().map(|sql| Statement::once(sql, vec![])).collect()).await.map(|_| false)
    }
}
