//! What this process has spent for each tenant, and what the ledger says that others have.

use std::sync::{Arc, Mutex};

use foldhash::{HashMap, HashSet};
use roundhouse_api::{Caller, Error, ErrorKind};
use serde_json::{Value, json};

use super::Holder;
use super::notices::Notices;
use crate::limits::claim::{Claim, Counter, OwnSpending};
use crate::store::Spending;
use crate::{Alerts, BUDGETS, Budget, BudgetKind, Day, Money, OnOutage, Store, locked};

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

/// One budget of a tenant or of somebody inside it, in one period.
pub(super) struct BudgetLimit {
    pub(super) kind: BudgetKind,
    pub(super) holder: Holder,
    /// The holder's name in the stores.
    account: Arc<str>,
    pub(super) period: Period,
    pub(super) name: Arc<str>,
    pub(super) limit: i64,
}

impl BudgetLimit {
    pub(super) fn all(
        tenant: &Arc<str>,
        holder: Holder,
        budget: &Budget,
        day: Day,
    ) -> impl Iterator<Item = Self> {
        BUDGETS.into_iter().zip(budget.amounts()).filter_map(move |(kind, limit)| {
            let limit = limit?;
            let first_day = if kind.is_monthly { day.first_of_month() } else { day };
            let period = if kind.is_monthly { Period::Month(first_day) } else { Period::Day(day) };
            let account = holder.account(tenant);
            let name = format!("{}:{first_day}:{account}", kind.setting).into();
            Some(Self { kind, holder: holder.clone(), account, period, name, limit })
        })
    }

    /// The part of `spending` that this budget counts.
    pub(super) fn of(&self, spending: Spending) -> i64 {
        if self.kind.is_money { spending.cost } else { spending.tokens }
    }

    pub(super) fn format_amount(&self, amount: i64) -> String {
        if self.kind.is_money { Money(amount).to_string() } else { format!("{amount} tokens") }
    }

    pub(super) fn number(&self, amount: i64) -> Value {
        if self.kind.is_money { json!(Money(amount)) } else { json!(amount) }
    }
}

/// Tracks the spending of the current day and month: each tenant's, and that of whoever has a budget inside one.
pub(super) struct Accounts {
    store: Arc<Store>,
    on_outage: OnOutage,
    books: Mutex<Books>,
    pub(super) notices: Notices,
}

/// The part of [`Accounts`] that changes, under its lock.
#[derive(Default)]
struct Books {
    spent: HashMap<(Arc<str>, Period), Spending>,
    version: i64,
    /// The latest day that a request began on.
    today: Option<Day>,
    /// The end users that have had a budget, by month.
    end_users: HashMap<(Namer, Day), HashSet<Arc<str>>>,
}

/// Who has named end users: a tenant, and the member if a member's key was used. Members are counted apart, so that
/// none can use up the names of the team's applications.
type Namer = (Arc<str>, Option<Arc<str>>);

/// A period's figures are kept for this many days after it, for the replies that outlast it.
const GRACE_DAYS: i64 = 2;
/// Callers name their end users, and each takes memory here and in the limits store until its month has ended.
const MAX_END_USERS: usize = if cfg!(test) { 50 } else { 100_000 };
const MAX_END_USERS_OF_A_MEMBER: usize = MAX_END_USERS / 10;

impl Books {
    /// Returns the account's totals for the day and for the month.
    fn add(&mut self, account: &Arc<str>, periods: [Period; 2], more: Spending) -> [Spending; 2] {
        periods.map(|period| {
            let spent = self.spent.entry((account.clone(), period)).or_default();
            *spent += more;
            *spent
        })
    }
}

impl Accounts {
    pub(super) fn new(store: Arc<Store>, alerts: Arc<Alerts>, on_outage: OnOutage) -> Self {
        Self { store, on_outage, books: Mutex::default(), notices: Notices::new(alerts) }
    }

    /// Refuses a new end user of a tenant or a member that has too many.
    pub(super) fn admit_end_user(&self, caller: &Caller, name: &Arc<str>, day: Day) -> Result<(), Error> {
        let mut books = locked(&self.books);
        let namer = (caller.tenant.clone(), caller.owner().cloned());
        let (who, most) = match caller.owner() {
            Some(_) => ("this key's owner", MAX_END_USERS_OF_A_MEMBER),
            None => ("the tenant", MAX_END_USERS),
        };
        let known = books.end_users.entry((namer, day.first_of_month())).or_default();
        if known.len() >= most && !known.contains(name) {
            let message =
                format!("{who} has had {most} end users with budgets this month, which is the limit");
            return Err(Error::new(ErrorKind::BudgetSpent, message).about("user"));
        }
        known.insert(name.clone());
        Ok(())
    }

    /// Adds `more`, and returns a counter for each budget that tells the store the new total. The budgets of one
    /// holder stand together, and the tenant's come first.
    pub(super) fn book(
        &self,
        tenant: &Arc<str>,
        day: Day,
        more: Spending,
        budgets: &[BudgetLimit],
    ) -> Vec<Counter> {
        let periods = [Period::Day(day), Period::Month(day.first_of_month())];
        let mut counters = Vec::with_capacity(budgets.len());
        let mut books = locked(&self.books);
        if books.today < Some(day) {
            books.today = Some(day);
            books.spent.retain(|(_, period), _| period.days().1.0 + GRACE_DAYS >= day.0);
            books.end_users.retain(|(_, month), _| *month == day.first_of_month());
        }
        books.version += 1;
        let version = books.version;
        let mut holder = &Holder::Tenant;
        let mut totals = books.add(tenant, periods, more);
        for budget in budgets {
            if budget.holder != *holder {
                holder = &budget.holder;
                totals = books.add(&budget.account, periods, more);
            }
            let (spent, days) = if budget.kind.is_monthly { (totals[1], 31) } else { (totals[0], 1) };
            counters.push(Counter {
                name: budget.name.clone(),
                limit: budget.limit,
                life: (days + GRACE_DAYS as u32) * 86_400,
                own: Some(OwnSpending { spent: budget.of(spent), version }),
                ..Counter::default()
            });
        }
        counters
    }

    /// Adds the ledger's figures to a claim on `budgets`.
    pub(super) async fn seed(
        &self,
        tenant: &Arc<str>,
        day: Day,
        budgets: &[BudgetLimit],
        claim: &mut Claim,
    ) -> Result<(), Error> {
        claim.unseeded = true;
        let mut counters = claim.counters.iter_mut();
        for of_holder in budgets.chunk_by(|a, b| a.holder == b.holder) {
            let Some(others) = self.store.spent_by_others(tenant, &of_holder[0].holder, day).await else {
                return self.on_outage.tolerate("usage");
            };
            for (budget, counter) in of_holder.iter().zip(&mut counters) {
                let seed = others.iter().map(|other| {
                    (
                        other.process.clone(),
                        budget.of(if budget.kind.is_monthly { other.monthly } else { other.daily }),
                    )
                });
                counter.seed = Some(seed.filter(|(_, spent)| *spent > 0).collect());
            }
        }
        Ok(())
    }
}
