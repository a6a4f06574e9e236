//! One request's draw on its tenant's budgets.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use roundhouse_api::{Error, ErrorKind, Event, QuotaReserver, RateLimitStatus, Request, Usage};
use tokio::time::{Instant, sleep};

use super::accounts::{Accounts, Line};
use crate::limits::Lease;
use crate::limits::claim::{Answer, Claim, Verdict};
use crate::store::Spending;
use crate::{Day, Flow, Limits, OnBudgetEnd, Price, Tenant, calendar, locked};

/// The output tokens of one lease: a quarter of the reply so far, within these.
const LEASE: (usize, usize) = (64, 1024);
/// How long a request waits for the rest of a budget that others hold, and may yet give back.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Draw {
    tenant: Arc<str>,
    /// A request belongs to the day on which it began.
    day: Day,
    price: Price,
    on_end: OnBudgetEnd,
    lines: Vec<Line>,
    accounts: Arc<Accounts>,
    /// `None` without a budget.
    lease: Option<Arc<Lease>>,
    progress: Mutex<Progress>,
    rate_limit_status: Arc<Mutex<RateLimitStatus>>,
    outer: Option<Arc<dyn QuotaReserver>>,
}

#[derive(Default)]
struct Progress {
    usage: Usage,
    /// The part of `usage` that is in the accounts.
    booked: Spending,
    /// The request's prompt tokens, the most output that it can have, and the output that is covered.
    prompt: usize,
    longest: usize,
    covered: usize,
}

impl Draw {
    pub(super) fn new(
        tenant: &Tenant,
        price: Price,
        request: &mut Request,
        accounts: Arc<Accounts>,
        limits: &Arc<Limits>,
    ) -> Self {
        let day = Day::of(*request.began.get_or_insert_with(calendar::now));
        let lines = Line::all(&tenant.name, &tenant.budget, day);
        Self {
            tenant: tenant.name.clone(),
            day,
            price,
            on_end: tenant.budget.on_end,
            lease: (!lines.is_empty()).then(|| Lease::new(limits)),
            lines,
            accounts,
            progress: Mutex::default(),
            rate_limit_status: request.rate_limit_status.clone(),
            outer: request.quota_reserver.take(),
        }
    }

    pub(super) async fn spend(&self, event: &Event) -> Result<Flow, Error> {
        if let (Some(lease), Event::Text { tokens, .. }) = (self.hard_lease(), event) {
            let (output, covered, longest) = {
                let progress = locked(&self.progress);
                (progress.usage.output_tokens, progress.covered, progress.longest)
            };
            if *tokens > covered.saturating_sub(output) {
                let wanted = (output / 4).clamp(LEASE.0, LEASE.1).min(longest.saturating_sub(output));
                match self.cover(lease, *tokens, wanted).await {
                    Err(error) if error.kind == ErrorKind::StoreDown => return Err(error),
                    Err(_) => return Ok(Flow::Cut),
                    Ok(()) => {}
                }
            }
        }
        locked(&self.progress).usage.count(event);
        Ok(Flow::Pass)
    }

    pub(super) fn settle(&self) -> Option<impl Future<Output = ()> + use<>> {
        let last = self.book();
        self.lease.as_ref().map(|lease| lease.release(last))
    }

    fn hard_lease(&self) -> Option<&Lease> {
        self.lease.as_deref().filter(|_| self.on_end != OnBudgetEnd::Warn)
    }

    /// Moves what has been used into the accounts, and returns a claim that says so and holds nothing.
    fn book(&self) -> Claim {
        let mut progress = locked(&self.progress);
        let used = Spending::of(progress.usage, &self.price);
        let more = used - std::mem::replace(&mut progress.booked, used);
        Claim { counters: self.accounts.book(&self.tenant, self.day, more, &self.lines), ..Claim::default() }
    }

    async fn ask(&self, lease: &Lease, claim: &mut Claim) -> Result<Answer, Error> {
        let answer = lease.claim(claim).await?;
        if answer.verdict != Verdict::Unseeded {
            return Ok(answer);
        }
        let seeded = self.accounts.seed(&self.tenant, self.day, &self.lines, claim).await;
        // A reply that has begun goes on with the figures that admitted it.
        if locked(&self.progress).usage == Usage::default() {
            seeded?;
        }
        lease.claim(claim).await
    }

    /// Holds the prompts that are not yet charged, and `least` to `wanted` more tokens of output.
    async fn cover(&self, lease: &Lease, least: usize, wanted: usize) -> Result<(), Error> {
        let (deadline, mut pause) = (Instant::now() + PATIENCE, Duration::from_millis(5));
        let units = |tokens: usize| tokens.min(u32::MAX as usize) as i64;
        let (prompt_tokens, output) = {
            let Progress { usage, prompt, .. } = *locked(&self.progress);
            (prompt.saturating_sub(usage.prompt_tokens), usage.output_tokens)
        };
        let fixed = Spending::of(Usage { prompt_tokens, ..Usage::default() }, &self.price);
        let each = Spending::of(Usage { output_tokens: 1, ..Usage::default() }, &self.price);
        loop {
            let mut claim = Claim { least: units(least), most: units(wanted.max(least)), ..self.book() };
            for (line, counter) in self.lines.iter().zip(&mut claim.counters) {
                (counter.fixed, counter.each) = (line.of(fixed), line.of(each));
            }
            let refusal = match self.ask(lease, &mut claim).await {
                Ok(Answer { verdict: Verdict::Granted(tokens), .. }) => {
                    locked(&self.progress).covered = output + tokens as usize;
                    return Ok(());
                }
                Ok(answer) => self.refusal(&claim, &answer),
                // A reply that has begun is worth waiting out a short outage for.
                Err(outage) if output > 0 => outage,
                Err(outage) => return Err(outage),
            };
            if refusal.kind == ErrorKind::BudgetSpent || Instant::now() >= deadline {
                return Err(refusal);
            }
            sleep(pause).await;
            pause = (pause * 2).min(PATIENCE / 10);
        }
    }

    fn refusal(&self, claim: &Claim, answer: &Answer) -> Error {
        let lines = || self.lines.iter().zip(&claim.counters).zip(&answer.counters);
        let Some(((line, counter), level)) =
            lines().find(|((_, counter), level)| !counter.fits(claim.least, level.spent))
        else {
            let held =
                lines().find(|((_, counter), level)| !counter.fits(claim.least, level.spent + level.held));
            let setting = held.map_or("", |((line, _), _)| line.setting);
            let message =
                format!("open requests have reserved the rest of the budget (`{setting}`); try again in 1 s");
            return Error::new(ErrorKind::RateLimited, message).retry_after(Duration::from_secs(1));
        };
        let (left, renewal) = ((line.limit - level.spent).max(0), line.period.days().1.next());
        if left < counter.each.max(1) {
            self.accounts.report_spent(&self.tenant, line);
        }
        let advice = if self.on_end == OnBudgetEnd::Refuse { ", counting all of `max_tokens`" } else { "" };
        let message = format!(
            "the budget of {} (`{}`) has {} left, and this request needs {}{advice}; it is renewed on {renewal} at 00:00 UTC",
            line.spell(line.limit),
            line.setting,
            line.spell(left),
            line.spell(counter.amount(claim.least)),
        );
        let wait = Duration::from_millis((renewal.start() - calendar::now()).max(0) as u64);
        Error::new(ErrorKind::BudgetSpent, message).retry_after(wait)
    }

    async fn warn_if_spent(&self, lease: &Lease) {
        let Ok(answer) = self.ask(lease, &mut self.book()).await else { return };
        if let Some((line, _)) =
            self.lines.iter().zip(answer.counters).find(|(line, level)| level.spent >= line.limit)
        {
            locked(&self.rate_limit_status).spent_budget = Some(line.setting);
            self.accounts.report_spent(&self.tenant, line);
        }
    }
}

impl std::fmt::Debug for Draw {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("budgets")
    }
}

#[async_trait]
impl QuotaReserver for Draw {
    async fn reserve(&self, prompt_tokens: usize, output_tokens: usize) -> Result<(), Error> {
        if let Some(outer) = &self.outer {
            outer.reserve(prompt_tokens, output_tokens).await?;
        }
        let Some(lease) = &self.lease else { return Ok(()) };
        {
            let mut progress = locked(&self.progress);
            (progress.prompt, progress.longest) = (prompt_tokens, output_tokens);
        }
        match self.on_end {
            OnBudgetEnd::Truncate => {
                self.cover(lease, output_tokens.min(1), output_tokens.min(LEASE.0)).await?
            }
            OnBudgetEnd::Refuse => self.cover(lease, output_tokens, output_tokens).await?,
            OnBudgetEnd::Warn => self.warn_if_spent(lease).await,
        }
        Ok(())
    }
}
