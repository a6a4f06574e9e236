//! Requests and tokens a minute, and sequences at once: for a tenant, a key, a member, an end user, and a
//! tenant's use of a model.
//!
//! A rested caller may use a whole minute's worth at once. Output is charged as it comes, into debt if
//! need be, so a rate refuses later requests and never cuts a reply.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use roundhouse_api::{Error, ErrorKind, Event, Rates, Request, RequestContext, RequestSize, Usage};

use crate::limits::Lease;
use crate::limits::claim::{Answer, Bucket, Claim, Counter, Verdict};
use crate::tenant::stored_end_user;
use crate::{Limits, Permit, Policy, SharedRules};

/// A stream is charged whenever it has gained this many tokens.
const CHARGE_STEP: i64 = 64;
/// A count of open requests that nobody holds need not be kept for longer than a lease.
const CONCURRENCY_LIFE_SECONDS: u32 = 60;

/// The policy that enforces `max_concurrent`, `requests_per_minute` and `tokens_per_minute`.
pub struct RateLimiter {
    pub rules: SharedRules,
    pub limits: Arc<Limits>,
}

/// One limit of a tenant, of a key, or of a tenant's use of a model.
struct Limit {
    /// Its name in the limits store.
    name: Arc<str>,
    size: i64,
    /// How a refusal says whose limit it is, such as " for this key".
    whose: &'static str,
}

/// One request's place under the concurrency limits, and its charge on the rates.
struct RatePermit {
    lease: Arc<Lease>,
    concurrency: Vec<Limit>,
    requests: Vec<Limit>,
    tokens: Vec<Limit>,
    /// What it holds of each concurrency limit: one for each choice that it may run at once.
    sequences: i64,
    /// The tokens that have been taken from the buckets so far.
    charged: i64,
    usage: Usage,
    is_held: bool,
}

#[async_trait]
impl Policy for RateLimiter {
    async fn admit(
        &self,
        request: &mut Request,
        context: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error> {
        let caller = &request.caller;
        let tenant = self.rules.current().tenant(caller)?.clone();
        let end_user = request.end_user.as_deref();
        let of_model = tenant.per_model.get(&request.model).copied().unwrap_or_default();
        let stored_name = end_user.map(stored_end_user).unwrap_or_default();
        let scopes = [
            (tenant.rates, "tenant", "", ""),
            (tenant.quota_of_key(caller).rates(), "key", &*caller.key, " for this key"),
            (
                tenant.quota_of_member(caller).rates(),
                "member",
                caller.owner().map_or("", |owner| owner),
                " for this key's owner",
            ),
            (tenant.quota_of_end_user(end_user).rates(), "end_user", &stored_name, " for this end user"),
            (of_model, "model", &*request.model, " for this model"),
        ];
        let limits = |prefix: &str, size: fn(Rates) -> Option<NonZeroU32>| {
            Vec::from_iter(scopes.iter().filter_map(|(rates, scope, name, whose)| {
                let size = size(*rates)?.get().into();
                // The length keeps two tenants' names apart, whatever they contain.
                let name = format!("{prefix}:{scope}:{}:{}:{name}", tenant.name.len(), tenant.name);
                Some(Limit { name: name.into(), size, whose })
            }))
        };
        // The name is part of the keys in Redis, on which replicas of different versions must agree.
        let concurrency = limits("seats", |rates| rates.max_concurrent);
        let requests = limits("requests", |rates| rates.requests_per_minute);
        let tokens = limits("tokens", |rates| rates.tokens_per_minute);
        if concurrency.is_empty() && requests.is_empty() && tokens.is_empty() {
            return Ok(None);
        }
        let mut permit = RatePermit {
            lease: Lease::new(&self.limits),
            concurrency,
            requests,
            tokens,
            sequences: 1,
            charged: 0,
            usage: Usage::default(),
            is_held: true,
        };
        let buckets = buckets(&permit.requests, 1, 1).chain(buckets(&permit.tokens, 1, 0)).collect();
        let claim = Claim { counters: permit.concurrency_counters(), buckets, ..Claim::default() };
        let answer = permit.lease.claim(&claim).await?;
        if let Err(refusal) = permit.check(&claim, &answer, context) {
            // Nothing was granted, so the store need not hear of it again.
            permit.is_held = false;
            drop(permit.lease.release(Claim::default(), drop));
            return Err(refusal);
        }
        if !permit.concurrency.is_empty() {
            permit.widen(request.sequences(), &answer).await?;
            context.max_sequences = Some(permit.sequences as usize);
        }
        Ok(Some(Box::new(permit)))
    }
}

/// What is larger than a whole limit is admitted only when none of it is in use, and so is not shut out for ever.
fn buckets(limits: &[Limit], need: i64, take: i64) -> impl Iterator<Item = Bucket> {
    limits.iter().map(move |limit| Bucket {
        name: limit.name.clone(),
        limit: limit.size,
        need: need.clamp(0, limit.size),
        take,
    })
}

impl RatePermit {
    fn concurrency_counters(&self) -> Vec<Counter> {
        let counter = |limit: &Limit| Counter {
            name: limit.name.clone(),
            limit: limit.size,
            fixed: self.sequences,
            life: CONCURRENCY_LIFE_SECONDS,
            ..Counter::default()
        };
        self.concurrency.iter().map(counter).collect()
    }

    /// Takes as many of the `wanted` sequences as `answer` shows to be free. The other choices wait their turn.
    async fn widen(&mut self, wanted: usize, answer: &Answer) -> Result<(), Error> {
        let free =
            self.concurrency.iter().zip(&answer.counters).map(|(limit, level)| limit.size - level.held);
        self.sequences = free.fold(wanted as i64, i64::min).max(1);
        if self.sequences == 1 {
            return Ok(());
        }
        let claim = Claim { counters: self.concurrency_counters(), ..Claim::default() };
        if self.lease.claim(&claim).await?.verdict == Verdict::Refused {
            // Another request came in between. A refused claim leaves the lease what it had.
            self.sequences = 1;
        }
        Ok(())
    }

    /// Notes the tightest rates for the headers. A refusal names the limit that takes longest to pass.
    fn check(&self, claim: &Claim, answer: &Answer, context: &mut RequestContext) -> Result<(), Error> {
        let levels = Vec::from_iter(claim.buckets.iter().zip(answer.buckets.iter().copied()));
        let (requests, tokens) = levels.split_at(levels.len() - self.tokens.len());
        let tightest = |levels: &[(&Bucket, i64)]| {
            levels.iter().map(|(bucket, level)| bucket.headroom(*level)).min_by_key(|room| room.remaining)
        };
        let status = &mut context.limit_status;
        status.requests = tightest(requests).or(status.requests);
        status.tokens = tightest(tokens);
        if answer.verdict != Verdict::Refused {
            return Ok(());
        }

        let mut waits = Vec::new();
        for (limit, level) in self.concurrency.iter().zip(&answer.counters) {
            if level.held >= limit.size {
                waits.push((Duration::from_secs(1), limit, "requests at once", "max_concurrent"));
            }
        }
        for (limits, levels, unit, setting) in [
            (&self.requests, requests, "requests a minute", "requests_per_minute"),
            (&self.tokens, tokens, "tokens a minute", "tokens_per_minute"),
        ] {
            for (limit, (bucket, level)) in limits.iter().zip(levels) {
                waits.push((bucket.wait(*level), limit, unit, setting));
            }
        }
        let longest = waits.into_iter().max_by_key(|(wait, ..)| *wait);
        let Some((wait, Limit { size, whose, .. }, unit, setting)) = longest else { return Ok(()) };
        let seconds = wait.as_secs_f64().ceil();
        let note =
            if setting == "max_concurrent" { ", where each choice that runs counts as one" } else { "" };
        let message =
            format!("over the limit of {size} {unit}{whose} (`{setting}`){note}; try again in {seconds} s");
        Err(Error::new(ErrorKind::RateLimited, message).retry_after(wait))
    }

    fn used_tokens(&self) -> i64 {
        self.usage.prompt_tokens.saturating_add(self.usage.output_tokens).min(u32::MAX as usize) as i64
    }

    /// Returns the claim that brings the buckets up to date with the tokens used.
    fn charge(&mut self) -> Claim {
        let more = self.used_tokens() - self.charged;
        self.charged += more;
        Claim { buckets: buckets(&self.tokens, 0, more).collect(), ..Claim::default() }
    }

    /// Starts the release, unless that has been done. The future only waits for the store to confirm it.
    fn release(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        if !self.is_held {
            return None;
        }
        self.is_held = false;
        let last = Claim { counters: self.concurrency_counters(), ..self.charge() };
        Some(self.lease.release(last, drop))
    }
}

#[async_trait]
impl Permit for RatePermit {
    async fn reserve(&mut self, size: RequestSize, context: &mut RequestContext) -> Result<(), Error> {
        let more = size.prompt_tokens as i64 - self.charged;
        if self.tokens.is_empty() || more <= 0 {
            return Ok(());
        }
        // A request that has passed once is not refused for moving to another backend.
        let forced = self.charged > 0;
        let claim =
            Claim { buckets: buckets(&self.tokens, more, more).collect(), forced, ..Claim::default() };
        let answer = self.lease.claim(&claim).await?;
        self.check(&claim, &answer, context)?;
        self.charged += more;
        Ok(())
    }

    fn observe(&mut self, _: &Event, usage: Usage) {
        self.usage = usage;
        if self.used_tokens() - self.charged >= CHARGE_STEP {
            let claim = self.charge();
            self.lease.tell(claim);
        }
    }

    async fn end(&mut self, _: Option<&Error>) {
        if let Some(released) = self.release() {
            released.await;
        }
    }
}

impl Drop for RatePermit {
    fn drop(&mut self) {
        self.release();
    }
}
