//! Writing the ledger: records, the totals that outlive them, and each process's spending.

use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;

use super::sql::Statement;
use super::{Record, Spending, Store, Totals, TotalsKey, records, sums};
use crate::Day;

/// What a store in memory keeps, so that it does not grow.
const RECORDS_IN_MEMORY: usize = 10_000;

const ONCE: &str = "INSERT INTO roundhouse_batches VALUES ($1, $2, $3) ON CONFLICT (process)
    DO UPDATE SET batch = excluded.batch, day = excluded.day WHERE roundhouse_batches.batch < excluded.batch";

/// Usage records and their totals, which are written in one transaction.
#[derive(Default)]
pub(crate) struct Batch {
    /// Higher than that of this process's last. A batch that is sent again keeps it, and counts once.
    pub(crate) number: i64,
    /// Each replaces an earlier one of the same request.
    pub(crate) records: Vec<Record>,
    /// Of the requests that were refused before any policy saw them. They are in no totals.
    pub(crate) rejections: Vec<Record>,
    /// What is to be added.
    pub(crate) totals: HashMap<TotalsKey, Totals>,
    /// What is to be added for the keys, members and end users that have budgets.
    pub(crate) inner_spending: HashMap<(Arc<str>, Day), Spending>,
}

impl Batch {
    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty() && self.rejections.is_empty() && self.totals.is_empty()
    }
}

impl Store {
    /// `replica` is what the records say that they were served by.
    pub(crate) async fn write(&self, batch: &Batch, replica: &str) -> Result<()> {
        let once = vec![(*self.process).into(), batch.number.into(), Day::today().0.into()];
        let of_tenants = batch.totals.iter().map(|(place, more)| (&*place.tenant, place.day, (*more).into()));
        let inner = batch.inner_spending.iter().map(|((account, day), more)| (&**account, *day, *more));
        let mut statements = vec![Statement::guard(ONCE, once)];
        for (table, written) in
            [("roundhouse_records", &batch.records), ("roundhouse_rejections", &batch.rejections)]
        {
            if written.is_empty() {
                continue;
            }
            statements.extend(records::insert(table, written, replica));
            if self.is_memory {
                let oldest =
                    format!("SELECT time FROM {table} ORDER BY time DESC LIMIT 1 OFFSET {RECORDS_IN_MEMORY}");
                statements
                    .push(Statement::once(&format!("DELETE FROM {table} WHERE time < ({oldest})"), vec![]));
            }
        }
        statements.extend(self.add_spending(of_tenants.chain(inner)));
        statements.extend(sums::add(batch.totals.iter()));
        self.note(&self.writes, "written", self.transact(statements).await).map(drop)
    }
}
