//! What this process has spent for each tenant, and what the ledger says that others have.

use std::sync::{Arc, Mutex};

use foldhash::{HashMap, HashSet};
use roundhouse_api::Error;

use crate::limits::claim::{Claim, Counter, OwnSpending};
use crate::store::Spending;
use crate::{Budget, Day, Money, OnOutage, Store, locked};

/// The day or the month over which a budget is counted.
#[derive(Clone, Copy, Hash, PartialEq, Eq)]
pub(super) enum Period {
    Day(Day),
    /// By its first day.
    Month(Day),
}

impl Period {
    /// Its first and its last day.
    pub(super) fn days(self) -> (Day, Day) {
        match self {
            Self::Day(day) => (day, day),
            Self::Month(first) => (first, first.last_of_month()),
        }
    }
}

/// One of a tenant's budgets, in one period.
pub(super) struct BudgetLimit {
    pub(super) setting: &'static str,
    pub(super) period: Period,
    pub(super) name: Arc<str>,
    pub(super) limit: i64,
    is_money: bool,
}

impl BudgetLimit {
    pub(super) fn all(tenant: &str, budget: &Budget, day: Day) -> Vec<Self> {
        let (day, month) = (Period::Day(day), Period::Month(day.first_of_month()));
        let tokens = |limit: Option<u64>| limit.map(|limit| limit.min(i64::MAX as u64) as i64);
        let budgets = [
            ("tokens_per_month", month, tokens(budget.tokens_per_month), false),
            ("cost_per_month", month, budget.cost_per_month.map(|limit| limit.0), true),
            ("tokens_per_day", day, tokens(budget.tokens_per_day), false),
            ("cost_per_day", day, budget.cost_per_day.map(|limit| limit.0), true),
        ];
        Vec::from_iter(budgets.into_iter().filter_map(|(setting, period, limit, is_money)| {
            let name = |_| format!("{setting}:{}:{tenant}", period.days().0).into();
            Some(Self { setting, period, name: limit.map(name)?, limit: limit?, is_money })
        }))
    }

    /// The part of `spending` that this budget counts.
    pub(super) fn of(&self, spending: Spending) -> i64 {
        if self.is_money { spending.cost } else { spending.tokens }
    }

    pub(super) fn format_amount(&self, amount: i64) -> String {
        if self.is_money { Money(amount).to_string() } else { format!("{amount} tokens") }
    }
}

/// Tracks each tenant's spending in the current day and month.
pub(super) struct Accounts {
    store: Arc<Store>,
    on_outage: OnOutage,
    books: Mutex<Books>,
}

/// The part of [`Accounts`] that changes, under its lock.
#[derive(Default)]
struct Books {
    spent: HashMap<(Arc<str>, Period), Spending>,
    version: i64,
    /// The latest day that a request began on.
    today: Option<Day>,
    /// Budgets that have been logged as spent today.
    reported: HashSet<Arc<str>>,
}

/// A period's figures are kept for this many days after it, for the replies that outlast it.
const GRACE_DAYS: i64 = 2;

impl Accounts {
    pub(super) fn new(store: Arc<Store>, on_outage: OnOutage) -> Self {
        Self { store, on_outage, books: Mutex::default() }
    }

    /// Adds `more`, and returns a counter for each budget_limit that tells the store the new total.
    pub(super) fn book(
        &self,
        tenant: &Arc<str>,
        day: Day,
        more: Spending,
        budgets: &[BudgetLimit],
    ) -> Vec<Counter> {
        let periods = [Period::Day(day), Period::Month(day.first_of_month())];
        let mut books = locked(&self.books);
        if books.today < Some(day) {
            books.today = Some(day);
            books.spent.retain(|(_, period), _| period.days().1.0 + GRACE_DAYS >= day.0);
            books.reported.clear();
        }
        books.version += 1;
        let version = books.version;
        let [daily, monthly] = periods.map(|period| {
            let spent = books.spent.entry((tenant.clone(), period)).or_default();
            *spent += more;
            *spent
        });
        drop(books);
        let counter = |budget_limit: &BudgetLimit| {
            let (spent, days) = if budget_limit.period == periods[0] { (daily, 1) } else { (monthly, 31) };
            Counter {
                name: budget_limit.name.clone(),
                limit: budget_limit.limit,
                life: (days + GRACE_DAYS as u32) * 86_400,
                own: Some(OwnSpending { spent: budget_limit.of(spent), version }),
                ..Counter::default()
            }
        };
        budgets.iter().map(counter).collect()
    }

    /// Adds the ledger's figures to a claim on `budgets`.
    pub(super) async fn seed(
        &self,
        tenant: &str,
        day: Day,
        budgets: &[BudgetLimit],
        claim: &mut Claim,
    ) -> Result<(), Error> {
        claim.unseeded = true;
        let Some(others) = self.store.spent_by_others(tenant, day).await else {
            return self.on_outage.tolerate("usage");
        };
        for (budget_limit, counter) in budgets.iter().zip(&mut claim.counters) {
            let seed = others.iter().map(|(process, daily, monthly)| {
                (
                    process.clone(),
                    budget_limit.of(if let Period::Day(_) = budget_limit.period { *daily } else { *monthly }),
                )
            });
            counter.seed = Some(seed.filter(|(_, spent)| *spent > 0).collect());
        }
        Ok(())
    }

    pub(super) fn report_spent(&self, tenant: &str, budget_limit: &BudgetLimit) {
        if locked(&self.books).reported.insert(budget_limit.name.clone()) {
            tracing::warn!(tenant, "the budget `{}` has run out", budget_limit.setting);
        }
    }
}
