//! Writing the ledger: records, the totals that outlive them, and each process's spending.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Sub};
use std::sync::Arc;

use anyhow::Result;
use roundhouse_api::Usage;

use super::Store;
use super::reports::Grain;
use super::sql::{Row, Statement};
use crate::{Day, Price};

/// Records that one transaction deletes.
const PRUNED_AT_ONCE: usize = 5000;
/// What a store in memory keeps, so that it does not grow.
const RECORDS_IN_MEMORY: usize = 10_000;
/// Spending is read for this month only.
const SPENDING_DAYS: i64 = 40;

const ONCE: &str = "INSERT INTO roundhouse_batches VALUES ($1, $2, $3) ON CONFLICT (process)
    DO UPDATE SET batch = excluded.batch, day = excluded.day WHERE roundhouse_batches.batch < excluded.batch";
const RECORD: &str =
    "INSERT INTO roundhouse_requests VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)
    ON CONFLICT (time, request_id) DO UPDATE SET backend = $7, prompt_tokens = $8, cached_tokens = $9,
    output_tokens = $10, cost = $11, first_token_ms = $12, duration_ms = $13, outcome = $14";
const TOTAL: &str = "INSERT INTO roundhouse_totals AS old VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
    ON CONFLICT (grain, day, tenant, key, model) DO UPDATE SET requests = old.requests + $6,
    prompt_tokens = old.prompt_tokens + $7, cached_tokens = old.cached_tokens + $8,
    output_tokens = old.output_tokens + $9, cost = old.cost + $10";
const REFUSALS: &str = "INSERT INTO roundhouse_refusals AS old VALUES ($1, $2, $3, $4, $5)
    ON CONFLICT (day, tenant, key, model) DO UPDATE SET refused = old.refused + $5";
const SPENDING: &str = "INSERT INTO roundhouse_spending AS old VALUES ($1, $2, $3, $4, $5)
    ON CONFLICT (tenant, day, process) DO UPDATE SET tokens = old.tokens + $4, cost = old.cost + $5";

/// One request. It holds none of its text.
#[derive(Clone, Default)]
pub(crate) struct Record {
    /// When it began, in milliseconds since 1970.
    pub(crate) time: i64,
    pub(crate) id: String,
    pub(crate) tenant: Arc<str>,
    pub(crate) key: Arc<str>,
    pub(crate) end_user: Option<String>,
    pub(crate) model: Arc<str>,
    pub(crate) backend: Option<Arc<str>>,
    pub(crate) usage: Usage,
    pub(crate) cost: i64,
    pub(crate) first_token_ms: Option<i64>,
    pub(crate) duration_ms: i64,
    pub(crate) outcome: &'static str,
}

/// Requests, prompt, cached and output tokens, cost, and the requests that were refused.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Totals([i64; 6]);
/// A day, a tenant, a key and a model.
pub(crate) type TotalsKey = (Day, Arc<str>, Arc<str>, Arc<str>);

/// The tokens and the cost that count against a budget.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Spending {
    pub(crate) tokens: i64,
    pub(crate) cost: i64,
}

/// Usage records and their totals, which are written in one transaction.
#[derive(Default)]
pub(crate) struct Batch {
    /// Higher than that of this process's last. A batch that is sent again keeps it, and counts once.
    pub(crate) number: i64,
    /// Each replaces an earlier one of the same request.
    pub(crate) records: Vec<Record>,
    /// What is to be added.
    pub(crate) totals: BTreeMap<TotalsKey, Totals>,
}

/// An engine's own count may be anything, and sums of it must not overflow.
fn count(tokens: usize) -> i64 {
    tokens.min(u32::MAX as usize) as i64
}

impl Record {
    pub(crate) fn totals(&self) -> Totals {
        let Usage { prompt_tokens, cached_tokens, output_tokens, .. } = self.usage;
        let is_refused = self.backend.is_none() && ["limited", "refused", "failed"].contains(&self.outcome);
        Totals([
            1,
            count(prompt_tokens),
            count(cached_tokens),
            count(output_tokens),
            self.cost,
            is_refused.into(),
        ])
    }

    fn row(&self) -> Row {
        let Totals([_, used @ .., _]) = self.totals();
        let mut row: Row =
            vec![self.time.into(), (*self.id).into(), (*self.tenant).into(), (*self.key).into()];
        row.extend([self.end_user.as_deref().into(), (*self.model).into(), self.backend.as_deref().into()]);
        row.extend(used.map(Into::into));
        row.extend([self.first_token_ms.into(), self.duration_ms.into(), self.outcome.into()]);
        row
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.0 = std::array::from_fn(|index| self.0[index].saturating_add(more.0[index]));
    }
}

impl Sub for Totals {
    type Output = Self;

    fn sub(self, less: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] - less.0[index]))
    }
}

impl Spending {
    pub(crate) fn of(usage: Usage, price: &Price) -> Self {
        Self { tokens: count(usage.prompt_tokens) + count(usage.output_tokens), cost: price.of(usage) }
    }
}

impl AddAssign for Spending {
    fn add_assign(&mut self, more: Self) {
        *self = Self { tokens: self.tokens + more.tokens, cost: self.cost.saturating_add(more.cost) };
    }
}

impl Sub for Spending {
    type Output = Self;

    fn sub(self, less: Self) -> Self {
        Self { tokens: self.tokens - less.tokens, cost: self.cost - less.cost }
    }
}

impl Store {
    pub(crate) async fn write(&self, batch: &Batch) -> Result<()> {
        // Sorted, so that replicas lock rows in one order.
        let mut totals = BTreeMap::<_, Totals>::new();
        let mut spending = BTreeMap::<_, Spending>::new();
        for ((day, tenant, key, model), more) in &batch.totals {
            for grain in Grain::ALL {
                let day = if grain.monthly { day.first_of_month() } else { *day };
                let key = if grain.keyed { &**key } else { "" };
                *totals.entry((grain.number(), day, &**tenant, key, &**model)).or_default() += *more;
            }
            let Totals([_, prompt, _, output, cost, _]) = *more;
            *spending.entry((&**tenant, *day)).or_default() += Spending { tokens: prompt + output, cost };
        }
        let totals = totals.into_iter().map(|((grain, day, tenant, key, model), Totals([sums @ .., _]))| {
            let place = [grain.into(), day.0.into(), tenant.into(), key.into(), model.into()];
            place.into_iter().chain(sums.map(Into::into)).collect()
        });
        let refusals =
            batch.totals.iter().filter_map(|((day, tenant, key, model), Totals([.., refused]))| {
                let row = || {
                    vec![day.0.into(), (**tenant).into(), (**key).into(), (**model).into(), (*refused).into()]
                };
                (*refused > 0).then(row)
            });
        let process = &*self.process;
        let spending = spending.into_iter().map(|((tenant, day), Spending { tokens, cost })| {
            vec![tenant.into(), day.0.into(), process.into(), tokens.into(), cost.into()]
        });
        let mut statements = vec![
            Statement::guard(ONCE, vec![process.into(), batch.number.into(), Day::today().0.into()]),
            Statement::each(RECORD, batch.records.iter().map(Record::row)),
            Statement::each(SPENDING, spending),
            Statement::each(TOTAL, totals),
            Statement::each(REFUSALS, refusals),
        ];
        if self.is_memory {
            let oldest = format!(
                "SELECT time FROM roundhouse_requests ORDER BY time DESC LIMIT 1 OFFSET {RECORDS_IN_MEMORY}"
            );
            statements.push(Statement::once(
                &format!("DELETE FROM roundhouse_requests WHERE time < ({oldest})"),
                vec![],
            ));
        }
        self.note(&self.writes, "written", self.transact(statements).await).map(drop)
    }

    /// Deletes some records from before `day`, and says whether there may be more. Totals stay.
    pub(crate) async fn prune(&self, day: Day) -> Result<bool> {
        let records = format!(
            "DELETE FROM roundhouse_requests WHERE time <= (SELECT max(time) FROM
            (SELECT time FROM roundhouse_requests WHERE time < $1 ORDER BY time LIMIT {PRUNED_AT_ONCE}) AS oldest)"
        );
        if self.transact(vec![Statement::guard(&records, vec![day.start().into()])]).await? {
            return Ok(true);
        }
        let old = |table| {
            Statement::once(
                &format!("DELETE FROM {table} WHERE day < $1"),
                vec![(Day::today().0 - SPENDING_DAYS).into()],
            )
        };
        self.transact(vec![old("roundhouse_spending"), old("roundhouse_batches")]).await.map(|_| false)
    }

    /// What each other process has spent on `day`, and in its month. `None` during an outage.
    pub(crate) async fn spent_by_others(
        &self,
        tenant: &str,
        day: Day,
    ) -> Option<Vec<(String, Spending, Spending)>> {
        let sql = "SELECT process,
            CAST(sum(CASE WHEN day = $2 THEN tokens ELSE 0 END) AS BIGINT),
            CAST(sum(CASE WHEN day = $2 THEN cost ELSE 0 END) AS BIGINT),
            CAST(sum(tokens) AS BIGINT), CAST(sum(cost) AS BIGINT)
            FROM roundhouse_spending WHERE tenant = $1 AND day BETWEEN $3 AND $4 AND process <> $5 GROUP BY process";
        let mut values = vec![tenant.into()];
        values.extend([day, day.first_of_month(), day.last_of_month()].map(|day| day.0.into()));
        values.push((*self.process).into());
        self.is_readable().then_some(())?;
        let spent = |row: &Row| {
            let sum = |index: usize| row[index].integer().unwrap_or(0);
            (
                row[0].text().into(),
                Spending { tokens: sum(1), cost: sum(2) },
                Spending { tokens: sum(3), cost: sum(4) },
            )
        };
        Some(self.read(sql, values).await.ok()?.iter().map(spent).collect())
    }
}
