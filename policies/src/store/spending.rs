//! What each process has spent of the budgets, from which a replica learns what is left of them.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Sub};
use std::sync::Arc;

use roundhouse_api::Usage;

use super::Store;
use super::records::count;
use super::reports::keys_of_member;
use super::sql::{Cell, Conditions, Row, Statement};
use super::sums::{Grain, Totals};
use crate::budget::Holder;
use crate::{Day, Price};

/// The tokens and the cost that count against a budget.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Spending {
    pub(crate) tokens: i64,
    pub(crate) cost: i64,
}

/// What one process has spent on a day, and in its month.
pub(crate) struct ProcessSpending {
    pub(crate) process: String,
    pub(crate) daily: Spending,
    pub(crate) monthly: Spending,
}

/// In the place of a process: what a key, a member or an end user spent while it had no budget.
const UNBUDGETED: &str = "unbudgeted";

impl Spending {
    pub(crate) fn of(usage: Usage, price: &Price) -> Self {
        Self { tokens: count(usage.prompt_tokens) + count(usage.output_tokens), cost: price.of(usage) }
    }
}

impl From<Totals> for Spending {
    fn from(totals: Totals) -> Self {
        Self { tokens: totals.tokens(), cost: totals.cost() }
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
    /// Adds to this process's spending, by account and day.
    pub(super) fn add_spending<'a>(
        &self,
        more: impl Iterator<Item = (&'a str, Day, Spending)>,
    ) -> [Statement; 2] {
        let mut rows = BTreeMap::<_, Spending>::new();
        for (account, day, spending) in more {
            *rows.entry((account, day)).or_default() += spending;
        }
        let cells = rows.into_iter().flat_map(|((account, day), Spending { tokens, cost })| -> [Cell; 5] {
            [account.into(), day.0.into(), (*self.process).into(), tokens.into(), cost.into()]
        });
        let on_conflict = "ON CONFLICT (tenant, day, process)
            DO UPDATE SET tokens = old.tokens + excluded.tokens, cost = old.cost + excluded.cost";
        Statement::insert("roundhouse_spending", 5, cells.collect(), on_conflict)
    }

    /// What was spent of a holder's budgets, other than by this process. `None` during an outage.
    pub(crate) async fn spent_by_others(
        &self,
        tenant: &Arc<str>,
        holder: &Holder,
        day: Day,
    ) -> Option<Vec<ProcessSpending>> {
        self.is_readable().then_some(())?;
        let [today, first, last] = [day, day.first_of_month(), day.last_of_month()].map(|day| day.0);
        let sum =
            |when: &str, what: &str| format!("CAST(sum(CASE WHEN {when} THEN {what} ELSE 0 END) AS BIGINT)");
        let sums = |daily: &str, monthly: &str, tokens: &str| {
            [sum(daily, tokens), sum(daily, "cost"), sum(monthly, tokens), sum(monthly, "cost")].join(", ")
        };
        // A key, a member or an end user has rows by process only while it has a budget. Its sums tell the rest.
        let mut own = Conditions::default();
        let mut sql = String::new();
        if let Some((_, name)) = holder.kind_and_name() {
            own.with("tenant = ?", Some(tenant));
            let (daily, monthly, condition) = match holder {
                Holder::EndUser(_) => (Grain::EndUserByDay, Grain::EndUserByMonth, "end_user = ?".to_owned()),
                Holder::Member(_) => (Grain::KeyByDay, Grain::KeyByMonth, keys_of_member("$1")),
                _ => (Grain::KeyByDay, Grain::KeyByMonth, "end_user = '' AND key = ?".to_owned()),
            };
            own.with(&condition, Some(name));
            let [daily, monthly] = [daily, monthly].map(|grain| grain as i64);
            own.add(format!("grain IN ({daily}, {monthly}) AND day IN ({first}, {today})"));
            let sums = sums(
                &format!("grain = {daily} AND day = {today}"),
                &format!("grain = {monthly}"),
                "prompt_tokens + output_tokens",
            );
            sql =
                format!("SELECT '{UNBUDGETED}', {sums} FROM roundhouse_all_sums {} UNION ALL ", own.clause());
        }
        own.values.push((*holder.account(tenant)).into());
        sql += &format!(
            "SELECT process, {} FROM roundhouse_spending WHERE tenant = ${} AND day BETWEEN {first} AND {last} GROUP BY process",
            sums(&format!("day = {today}"), "1 = 1", "tokens"),
            own.values.len(),
        );
        let rows = self.read(&sql, own.values).await.ok()?;
        let (mut unbudgeted, mut processes): (Vec<_>, Vec<_>) =
            rows.iter().map(process_spending).partition(|spent| spent.process == UNBUDGETED);
        for rest in &mut unbudgeted {
            for spent in &processes {
                rest.daily = rest.daily - spent.daily;
                rest.monthly = rest.monthly - spent.monthly;
            }
        }
        processes.retain(|spent| *spent.process != *self.process);
        processes.append(&mut unbudgeted);
        Some(processes)
    }
}

fn process_spending(row: &Row) -> ProcessSpending {
    let sum = |index: usize| row[index].integer().unwrap_or(0);
    ProcessSpending {
        process: row[0].text().into(),
        daily: Spending { tokens: sum(1), cost: sum(2) },
        monthly: Spending { tokens: sum(3), cost: sum(4) },
    }
}
