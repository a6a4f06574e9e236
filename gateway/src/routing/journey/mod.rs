//! One request's way over engines: its wait for a seat, and its retries.

mod relay;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use roundhouse_adapt::Attempt;
use roundhouse_api::{Delays, Error, ErrorKind, Prompt, Request, RequestKind};
use tokio::sync::futures::Notified;
use tokio::time::{Instant, sleep, sleep_until};

use super::affinity::Prefixes;
use super::balance::Candidate;
use super::route::Target;
use super::seats::{Answer, Seat, Want};
use super::shortlist::{Listed, Round, Shortlist};
use super::{Route, Router, Whereabouts, lock};

/// What a waiting request holds beside its prompts.
const REQUEST_BYTES: usize = 16 << 10;
/// Each job has its own copy of its prompt, so the choices of a huge one take turns.
const RUNNING_BYTES: usize = 64 << 20;
/// Before an engine that has just refused is asked again; up to twice this.
const PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Journey {
    router: Arc<Router>,
    route: Arc<Route>,
    pub(super) request: Arc<Request>,
    shortlist: Shortlist,
    /// Hashed when there is first a choice of engines.
    prefixes: Option<Prefixes>,
    arrival: u64,
    /// The attempts left, after the one under way.
    retries: u32,
    failures: u32,
    continuations: u32,
    is_shadow: bool,
    pub(super) has_waited: bool,
    pub(super) whereabouts: Option<Whereabouts>,
    delays: Delays,
}

/// An engine has accepted the request.
pub(super) struct Placed {
    listed: Listed,
    /// Before the seat, so that the jobs are cancelled before the next ones start.
    work: Attempt,
    seat: Seat,
}

impl Journey {
    pub(super) fn new(
        router: Arc<Router>,
        route: Arc<Route>,
        request: Arc<Request>,
        is_shadow: bool,
    ) -> Self {
        static ARRIVALS: AtomicU64 = AtomicU64::new(0);
        let tiers = if is_shadow {
            route.shadow.iter().map(|(target, _)| vec![target.clone()]).collect()
        } else if let Some(name) = &request.pinned_backend {
            let pinned = route.targets().filter(|target| *target.pool.name == **name).take(1);
            pinned.map(|target| vec![Target { is_canary: false, ..target.clone() }]).collect()
        } else {
            let is_barred = |name: &str| request.barred_backends.iter().any(|barred| barred == name);
            let suits = |target: &Target| request.kind != RequestKind::Embed || route.is_alike(target);
            let fallbacks =
                route.fallbacks.iter().filter(|target| !is_barred(&target.pool.name) && suits(target));
            let canary = route
                .canary
                .iter()
                .filter(|(target, canary)| suits(target) && canary.takes(&request))
                .map(|(target, _)| vec![target.clone()]);
            canary
                .chain([route.backends.clone()])
                .chain(fallbacks.map(|target| vec![target.clone()]))
                .collect()
        };
        Self {
            shortlist: Shortlist::new(request.clone(), tiers),
            prefixes: None,
            arrival: ARRIVALS.fetch_add(1, Relaxed),
            retries: if is_shadow { 0 } else { route.retries },
            failures: route.failures,
            continuations: route.continuations,
            has_waited: false,
            whereabouts: None,
            delays: Delays::default(),
            is_shadow,
            router,
            route,
            request,
        }
    }

    /// Finds an engine that accepts the request, or the rest of what `begun` could not finish.
    pub(super) async fn place(&mut self, begun: Option<&Listed>) -> Result<Placed, Error> {
        let (router, mut deadline) = (self.router.clone(), None);
        loop {
            let (changed, asked) = (router.changed.notified(), Instant::now());
            let (round, listed) = self.shortlist.next(begun).await?;
            self.delays.preparing += asked.elapsed();
            if let Some(quota_reserver) =
                self.request.quota_reserver.as_ref().filter(|_| begun.is_none() && !self.is_shadow)
            {
                let most = |size: fn(&Listed) -> usize| listed.iter().map(size).max().unwrap_or(0);
                quota_reserver
                    .reserve(most(|one| one.plan.prompt_tokens), most(|one| one.plan.output_tokens))
                    .await?;
            }
            if round == Round::Again {
                sleep(PAUSE.mul_f64(1.0 + fastrand::f64())).await;
            }
            let (want, asked) = (self.want(&listed, begun.is_some()), Instant::now());
            let waited = self.wait(want, changed, &mut deadline).await;
            self.delays.queueing += asked.elapsed();
            let seat = match waited {
                Ok(Some(seat)) => seat,
                Ok(None) => continue,
                // An engine's own queue is full, which is what fallbacks are for.
                Err(error) if error.kind == ErrorKind::Overloaded => {
                    listed.iter().for_each(|one| self.shortlist.strike(one, &error, false));
                    continue;
                }
                Err(error) => return Err(error),
            };
            let Some(listed) = listed.into_iter().find(|one| one.member.id == seat.member.id) else {
                continue;
            };
            self.shortlist.has_tried_ejected |= round == Round::Ejected;
            self.prefixes.iter().for_each(|prefixes| lock(&listed.member.prefixes).add(prefixes));
            self.whereabouts.iter().for_each(|backend| *lock(backend) = Some(listed.member.name.clone()));
            let draft = &mut self.shortlist.drafts[listed.draft].1;
            let error = match draft.start(&listed.plan, listed.member.backend.clone(), seat.count).await {
                Ok(work) => return Ok(Placed { listed, work, seat }),
                Err(error) => error,
            };
            self.record(&listed, Some(&error));
            if !error.kind.is_backend_specific() && !listed.target.is_canary {
                return Err(error);
            }
            self.shortlist.strike(
                &listed,
                &error,
                matches!(error.kind, ErrorKind::Overloaded | ErrorKind::Unavailable),
            );
            if !self.spend(&listed, &error) {
                return Err(self.shortlist.failure());
            }
        }
    }

    /// Takes a retry from the budget, and returns whether there was one.
    fn spend(&mut self, listed: &Listed, error: &Error) -> bool {
        // A connection that was never made cost no engine anything, and a trial is not to cost the client.
        let is_free = error.kind == ErrorKind::Unreachable || listed.target.is_canary;
        let has_failed = matches!(error.kind, ErrorKind::BadBackend | ErrorKind::Timeout);
        let left = self.retries.checked_sub(1).zip(self.failures.checked_sub(has_failed.into()));
        let may_retry = is_free || left.map(|left| (self.retries, self.failures) = left).is_some();
        if may_retry {
            self.router.counters.retry(&self.request.model, &listed.member.name);
        }
        may_retry
    }

    fn want(&mut self, listed: &[Listed], is_begun: bool) -> Want {
        if self.route.follows_prefixes && listed.len() > 1 {
            self.prefixes.get_or_insert_with(|| Prefixes::of(&self.request));
        }
        let weights = Vec::from_iter(self.request.prompts.iter().map(Prompt::weight));
        let job_bytes =
            REQUEST_BYTES + weights.iter().max().unwrap_or(&0) + 64 * self.request.logit_bias.len();
        let candidate = |one: &Listed| Candidate {
            member: one.member.clone(),
            weight: one.target.weight,
            seen: self
                .prefixes
                .as_ref()
                .map(|prefixes| lock(&one.member.prefixes).find(prefixes))
                .unwrap_or_default(),
        };
        Want {
            tenant: self.request.caller.tenant.clone(),
            arrival: self.arrival,
            candidates: listed.iter().map(candidate).collect(),
            balancer: self.route.balancer.clone(),
            sequences: self.shortlist.drafts[listed[0].draft]
                .1
                .unfinished()
                .min((RUNNING_BYTES / job_bytes).max(1)),
            prompt_tokens: if is_begun { 0 } else { listed[0].plan.prompt_tokens },
            bytes: REQUEST_BYTES + weights.iter().sum::<usize>() + 4 * listed[0].plan.prompt_tokens,
            is_admitted: self.has_waited || is_begun,
        }
    }

    /// `None` if the engines have changed meanwhile. The request then keeps its place and its deadline.
    async fn wait(
        &mut self,
        want: Want,
        changed: Notified<'_>,
        deadline: &mut Option<Instant>,
    ) -> Result<Option<Seat>, Error> {
        let seats = &self.router.seats;
        if self.is_shadow {
            return seats
                .spare(&want)
                .map(Some)
                .ok_or_else(|| Error::new(ErrorKind::Overloaded, "no seat is spare"));
        }
        let mut ticket = match seats.ask(want)? {
            Answer::Now(seat) => return Ok(Some(seat)),
            Answer::Later(ticket) => ticket,
        };
        self.has_waited = true;
        let patience = seats.terms(&self.request.caller.tenant).patience;
        let is_late = tokio::select! {
            seat = ticket.seat() => return seat.map(Some),
            () = changed => false,
            () = sleep_until(*deadline.get_or_insert(Instant::now() + patience)) => true,
        };
        match ticket.leave() {
            None if is_late => {
                let message = format!(
                    "the backends stayed full for {} s (`queue_timeout_seconds`)",
                    patience.as_secs()
                );
                Err(Error::new(ErrorKind::RateLimited, message).retry_after(Duration::from_secs(1)))
            }
            seat => seat.transpose(),
        }
    }

    /// How an attempt has ended.
    fn record(&self, listed: &Listed, error: Option<&Error>) {
        let (model, backend) = (&*self.request.model, &*listed.member.name);
        let outcome = match error {
            None => "done",
            Some(error) if error.kind == ErrorKind::Overloaded => "overloaded",
            Some(error) if error.kind.is_callers_fault() => "refused",
            Some(error) => {
                tracing::warn!(id = self.request.id, backend, "{}", error.unquoted());
                listed.member.failed(error);
                "failed"
            }
        };
        self.router.counters.attempt(model, backend, outcome);
        if let Some((_, canary)) = self.route.canary.as_ref().filter(|_| listed.target.is_canary)
            && ["done", "failed"].contains(&outcome)
            && canary.record(error.is_some())
        {
            tracing::warn!(
                model,
                backend,
                "the canary is withdrawn, since its error rate has passed `max_error_rate`"
            );
        }
    }
}
