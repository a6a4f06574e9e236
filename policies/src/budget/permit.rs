//! Reserves what one request may spend of its budgets, and ends its reply where they end.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use roundhouse_api::{
    Cause, Error, ErrorKind, Event, FinishReason, KeyProfile, RequestContext, RequestSize, Usage,
};
use tokio::time::{Instant, sleep};

use super::Holder;
use super::accounts::{Accounts, BudgetLimit};
use super::notices::Level;
use crate::limits::Lease;
use crate::limits::claim::{Answer, Claim, Verdict};
use crate::store::Spending;
use crate::{Day, EventFilter, Flow, Limits, OnBudgetEnd, Permit, Price, Tenant, calendar};

/// Output is reserved a quarter of the reply so far at a time, within these bounds.
const MIN_RESERVED_TOKENS: usize = 64;
const MAX_RESERVED_TOKENS: usize = 1024;
/// How long a request waits for the rest of a budget that others hold, and may yet give back.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(2);

/// One request's reservation on its budgets. What it has used is booked when it is dropped.
pub(super) struct BudgetPermit {
    tenant: Arc<str>,
    /// By which an alert names the key or its owner.
    key: Option<Arc<KeyProfile>>,
    /// A request belongs to the day on which it began.
    day: Day,
    price: Price,
    on_end: OnBudgetEnd,
    budgets: Vec<BudgetLimit>,
    accounts: Arc<Accounts>,
    /// `None` if no budget applies.
    lease: Option<Arc<Lease>>,
    size: RequestSize,
    usage: Usage,
    /// The part of `usage` that is in the accounts.
    booked: Spending,
    /// The output tokens that the reservation covers, including those already used.
    covered: usize,
    /// The output tokens that the filter has passed. Another filter may still hold some back from `usage`.
    passed: usize,
    /// The output tokens that what was left of the budgets could pay for, at the last claim.
    affordable: Option<usize>,
    is_settled: bool,
}

impl BudgetPermit {
    pub(super) fn new(
        tenant: &Tenant,
        key: Option<Arc<KeyProfile>>,
        budgets: Vec<BudgetLimit>,
        price: Price,
        day: Day,
        accounts: Arc<Accounts>,
        limits: &Arc<Limits>,
    ) -> Self {
        Self {
            tenant: tenant.name.clone(),
            key,
            day,
            price,
            on_end: tenant.budget.on_end,
            lease: (!budgets.is_empty()).then(|| Lease::new(limits)),
            budgets,
            accounts,
            size: RequestSize { prompt_tokens: 0, max_output_tokens: 0 },
            usage: Usage::default(),
            booked: Spending::default(),
            covered: 0,
            passed: 0,
            affordable: None,
            is_settled: false,
        }
    }

    /// Books what was used and starts to release the rest, unless that has been done.
    fn settle(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        if self.is_settled {
            return None;
        }
        self.is_settled = true;
        let last = self.book();
        let lease = self.lease.as_ref()?;
        let budgets = std::mem::take(&mut self.budgets);
        let tenant = self.tenant.clone();
        let key = self.key.take();
        let accounts = self.accounts.clone();
        Some(lease.release(last, move |answer| {
            for (budget, level) in budgets.iter().zip(answer.counters) {
                accounts.notices.note_spending(Level {
                    tenant: &tenant,
                    key: key.as_deref(),
                    budget,
                    spent: level.spent,
                });
            }
        }))
    }

    fn note_end(&self, budget: &BudgetLimit, spent: i64) {
        self.accounts.notices.note_end(Level {
            tenant: &self.tenant,
            key: self.key.as_deref(),
            budget,
            spent,
        });
    }

    /// Moves what has been used into the accounts, and returns a claim that says so and holds nothing.
    fn book(&mut self) -> Claim {
        let used = Spending::of(self.usage, &self.price);
        let more = used - self.booked;
        self.booked = used;
        Claim {
            counters: self.accounts.book(&self.tenant, self.day, more, &self.budgets),
            ..Claim::default()
        }
    }

    /// Sends a claim. If the limits store does not know the budgets yet, it is first told what the ledger has.
    async fn claim(&self, lease: &Lease, claim: &mut Claim) -> Result<Answer, Error> {
        let answer = lease.claim(claim).await?;
        if answer.verdict != Verdict::Unseeded {
            return Ok(answer);
        }
        let seeded = self.accounts.seed(&self.tenant, self.day, &self.budgets, claim).await;
        // A reply that has begun goes on with the figures that admitted it.
        if self.usage == Usage::default() {
            seeded?;
        }
        lease.claim(claim).await
    }

    /// Holds the prompts that are not yet charged, and `least` to `wanted` more tokens of output.
    async fn cover(&mut self, least: usize, wanted: usize) -> Result<(), Error> {
        let Some(lease) = self.lease.clone() else { return Ok(()) };
        let deadline = Instant::now() + RESERVE_TIMEOUT;
        let mut pause = Duration::from_millis(5);
        let units = |tokens: usize| tokens.min(u32::MAX as usize) as i64;
        let prompt_tokens = self.size.prompt_tokens.saturating_sub(self.usage.prompt_tokens);
        let output = self.usage.output_tokens;
        let fixed = Spending::of(Usage { prompt_tokens, ..Usage::default() }, &self.price);
        let each = Spending::of(Usage { output_tokens: 1, ..Usage::default() }, &self.price);
        loop {
            let mut claim = Claim { least: units(least), most: units(wanted.max(least)), ..self.book() };
            for (budget, counter) in self.budgets.iter().zip(&mut claim.counters) {
                counter.fixed = budget.of(fixed);
                counter.each = budget.of(each);
            }
            let refusal = match self.claim(&lease, &mut claim).await {
                Ok(Answer { verdict: Verdict::Granted(tokens), counters: levels, .. }) => {
                    let each_budget = claim.counters.iter().zip(levels).filter_map(|(counter, level)| {
                        (counter.limit - level.spent - counter.fixed).checked_div(counter.each)
                    });
                    self.affordable = each_budget.min().map(|tokens| tokens.max(0) as usize);
                    self.covered = output + tokens as usize;
                    return Ok(());
                }
                Ok(answer) => self.refusal(&claim, &answer, Instant::now() >= deadline),
                // A reply that has begun is worth waiting out a short outage for.
                Err(outage) if output > 0 => outage,
                Err(outage) => return Err(outage),
            };
            if refusal.kind == ErrorKind::BudgetSpent || Instant::now() >= deadline {
                return Err(refusal);
            }
            sleep(pause).await;
            pause = (pause * 2).min(RESERVE_TIMEOUT / 10);
        }
    }

    /// `is_last` says that the request will wait no longer for what others hold.
    fn refusal(&self, claim: &Claim, answer: &Answer, is_last: bool) -> Error {
        let budgets = || self.budgets.iter().zip(&claim.counters).zip(&answer.counters);
        let Some(((budget, counter), level)) =
            budgets().find(|((_, counter), level)| !counter.fits(claim.least, level.spent))
        else {
            let held =
                budgets().find(|((_, counter), level)| !counter.fits(claim.least, level.spent + level.held));
            if is_last && let Some(((budget, _), level)) = held {
                self.note_end(budget, level.spent);
            }
            let (setting, whose) =
                held.map_or(("", ""), |((budget, _), _)| (budget.kind.setting, budget.holder.whose()));
            let message = format!(
                "open requests have reserved the rest of the budget{whose} (`{setting}`); try again in 1 s"
            );
            return Error::new(ErrorKind::RateLimited, message).retry_after(Duration::from_secs(1));
        };
        let left = (budget.limit - level.spent).max(0);
        let renewal = budget.period.days().1.next();
        self.note_end(budget, level.spent);
        let advice = if self.on_end == OnBudgetEnd::Refuse { ", counting all of `max_tokens`" } else { "" };
        let message = format!(
            "the budget of {}{} (`{}`) has {} left, and this request needs {}{advice}; it is renewed on {renewal} at 00:00 UTC",
            budget.format_amount(budget.limit),
            budget.holder.whose(),
            budget.kind.setting,
            budget.format_amount(left),
            budget.format_amount(counter.amount(claim.least)),
        );
        let wait = Duration::from_millis((renewal.start() - calendar::now()).max(0) as u64);
        let refusal = Error::new(ErrorKind::BudgetSpent, message).retry_after(wait);
        if budget.holder == Holder::Tenant { refusal } else { refusal.caused_by(Cause::InnerBudget) }
    }

    async fn warn_if_spent(&mut self, context: &mut RequestContext) {
        let Some(lease) = self.lease.clone() else { return };
        let mut claim = self.book();
        let Ok(answer) = self.claim(&lease, &mut claim).await else { return };
        let mut levels = self.budgets.iter().zip(answer.counters);
        if let Some((budget, level)) = levels.find(|(budget, level)| level.spent >= budget.limit) {
            context.limit_status.spent_budget = Some(budget.kind.setting);
            self.note_end(budget, level.spent);
        }
    }
}

#[async_trait]
impl Permit for BudgetPermit {
    async fn reserve(&mut self, size: RequestSize, context: &mut RequestContext) -> Result<(), Error> {
        self.size = size;
        let longest = size.max_output_tokens;
        match self.on_end {
            OnBudgetEnd::Truncate => self.cover(longest.min(1), longest.min(MIN_RESERVED_TOKENS)).await?,
            OnBudgetEnd::Refuse => self.cover(longest, longest).await?,
            OnBudgetEnd::Warn => self.warn_if_spent(context).await,
        }
        context.affordable_output_tokens = self.affordable;
        Ok(())
    }

    fn event_filter(&mut self) -> Option<&mut dyn EventFilter> {
        let is_enforced = self.lease.is_some() && self.on_end != OnBudgetEnd::Warn;
        if is_enforced { Some(self) } else { None }
    }

    fn observe(&mut self, _: &Event, usage: Usage) {
        self.usage = usage;
    }

    async fn end(&mut self, _: Option<&Error>) {
        if let Some(released) = self.settle() {
            released.await;
        }
    }
}

#[async_trait]
impl EventFilter for BudgetPermit {
    /// Passes tokens only while the budgets cover them. To the caller, a budget's end is a limit on length.
    async fn filter(&mut self, event: Event) -> Result<Flow, Error> {
        let output = self.usage.output_tokens;
        let Event::Text { tokens, .. } = event else { return Ok(Flow::Pass(event)) };
        self.passed += tokens;
        if self.passed <= self.covered {
            return Ok(Flow::Pass(event));
        }
        let possible = self.size.max_output_tokens.saturating_sub(output);
        let wanted = (output / 4).clamp(MIN_RESERVED_TOKENS, MAX_RESERVED_TOKENS).min(possible);
        match self.cover(self.passed.saturating_sub(output), wanted).await {
            Ok(()) => Ok(Flow::Pass(event)),
            Err(error) if error.kind == ErrorKind::StoreDown => Err(error),
            Err(_) => Ok(Flow::End(FinishReason::Length)),
        }
    }
}

impl Drop for BudgetPermit {
    fn drop(&mut self) {
        self.settle();
    }
}
