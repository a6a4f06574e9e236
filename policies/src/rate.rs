//! Requests and tokens a minute, and requests at once: for a tenant, a key, and a tenant's use of a model.
//!
//! A rested caller may use a whole minute's worth at once. Output is charged as it comes, into debt if
//! need be, so a rate refuses later requests and never cuts a reply.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use roundhouse_api::{Error, ErrorKind, Event, QuotaReserver, RateLimitStatus, Rates, Request, Usage};

use crate::limits::Lease;
use crate::limits::claim::{Answer, Bucket, Claim, Counter, Verdict};
use crate::{Flow, Limits, Permit, Policy, Rulebook, locked};

/// A stream is charged whenever it has gained this many tokens.
const CHARGE_STEP: i64 = 64;
/// Seats that nobody holds need not be kept for longer than a lease.
const SEATS_LIFE_SECONDS: u32 = 60;

pub struct Rate {
    pub rules: Rulebook,
    pub limits: Arc<Limits>,
}

/// One limit: its name in the store, its size, and whose it is, as a message says it.
struct Limit(Arc<str>, i64, &'static str);

struct Admission {
    lease: Arc<Lease>,
    seats: Vec<Limit>,
    requests: Vec<Limit>,
    tokens: Vec<Limit>,
    /// The tokens in the buckets so far.
    charged: AtomicI64,
    rate_limit_status: Arc<Mutex<RateLimitStatus>>,
    outer: Option<Arc<dyn QuotaReserver>>,
}

impl Policy for Rate {
    type Permit = Seat;

    async fn admit(&self, request: &mut Request) -> Result<Option<Seat>, Error> {
        let (caller, tenant) = (&request.caller, self.rules.current().tenant(&request.caller)?);
        let of_model = tenant.per_model.get(&request.model).copied().unwrap_or_default();
        let scopes = [
            (tenant.rates, "tenant", "", ""),
            (caller.rates, "key", &*caller.key, " for this key"),
            (of_model, "model", &*request.model, " for this model"),
        ];
        let limits = |what: &str, size: fn(Rates) -> Option<NonZeroU32>| {
            Vec::from_iter(scopes.iter().filter_map(|(rates, scope, name, whose)| {
                let size = size(*rates)?.get().into();
                // The length keeps two tenants' names apart, whatever they contain.
                Some(Limit(
                    format!("{what}:{scope}:{}:{}:{name}", tenant.name.len(), tenant.name).into(),
                    size,
                    whose,
                ))
            }))
        };
        let seats = limits("seats", |rates| rates.max_concurrent);
        let requests = limits("requests", |rates| rates.requests_per_minute);
        let tokens = limits("tokens", |rates| rates.tokens_per_minute);
        if seats.is_empty() && requests.is_empty() && tokens.is_empty() {
            return Ok(None);
        }
        let admission = Arc::new(Admission {
            lease: Lease::new(&self.limits),
            seats,
            requests,
            tokens,
            charged: AtomicI64::new(0),
            rate_limit_status: request.rate_limit_status.clone(),
            outer: request.quota_reserver.take(),
        });
        request.quota_reserver = Some(admission.clone());
        let mut seat = Seat { admission: admission.clone(), usage: Usage::default(), is_held: true };
        let buckets = buckets(&admission.requests, 1, 1).chain(buckets(&admission.tokens, 1, 0)).collect();
        let claim = Claim { counters: admission.seats(), buckets, ..Claim::default() };
        let answer = admission.lease.claim(&claim).await?;
        if let Err(refusal) = admission.judge(&claim, &answer) {
            // Nothing was granted, so the store need not hear of it again.
            seat.is_held = false;
            drop(admission.lease.release(Claim::default()));
            return Err(refusal);
        }
        Ok(Some(seat))
    }
}

/// What is larger than a whole bucket needs an empty one, so that it is not shut out for ever.
fn buckets(limits: &[Limit], need: i64, take: i64) -> impl Iterator<Item = Bucket> {
    limits.iter().map(move |Limit(name, limit, _)| Bucket {
        name: name.clone(),
        limit: *limit,
        need: need.clamp(0, *limit),
        take,
    })
}

impl Admission {
    fn seats(&self) -> Vec<Counter> {
        let seat = |Limit(name, limit, _): &Limit| Counter {
            name: name.clone(),
            limit: *limit,
            fixed: 1,
            life: SEATS_LIFE_SECONDS,
            ..Counter::default()
        };
        self.seats.iter().map(seat).collect()
    }

    /// Notes the tightest rates for the headers, and names the limit that takes longest to pass.
    fn judge(&self, claim: &Claim, answer: &Answer) -> Result<(), Error> {
        let levels = Vec::from_iter(claim.buckets.iter().zip(answer.buckets.iter().copied()));
        let (requests, tokens) = levels.split_at(levels.len() - self.tokens.len());
        let tightest = |levels: &[(&Bucket, i64)]| {
            levels.iter().map(|(bucket, level)| bucket.headroom(*level)).min_by_key(|room| room.remaining)
        };
        let mut rate_limit_status = locked(&self.rate_limit_status);
        (rate_limit_status.requests, rate_limit_status.tokens) =
            (tightest(requests).or(rate_limit_status.requests), tightest(tokens));
        if answer.verdict != Verdict::Refused {
            return Ok(());
        }

        let full = self.seats.iter().zip(&answer.counters).filter(|(seats, level)| level.held >= seats.1);
        let mut waits = Vec::from_iter(
            full.map(|(seats, _)| (Duration::from_secs(1), seats, "requests at once", "max_concurrent")),
        );
        for (limits, levels, unit, setting) in [
            (&self.requests, requests, "requests a minute", "requests_per_minute"),
            (&self.tokens, tokens, "tokens a minute", "tokens_per_minute"),
        ] {
            let each = limits.iter().zip(levels);
            waits.extend(each.map(|(limit, (bucket, level))| (bucket.wait(*level), limit, unit, setting)));
        }
        waits.into_iter().max_by_key(|(wait, ..)| *wait).map_or(
            Ok(()),
            |(wait, Limit(_, size, whose), unit, setting)| {
                let seconds = wait.as_secs_f64().ceil();
                let message =
                    format!("over the limit of {size} {unit}{whose} (`{setting}`); try again in {seconds} s");
                Err(Error::new(ErrorKind::RateLimited, message).retry_after(wait))
            },
        )
    }

    /// Brings the buckets to `total` tokens for this request.
    fn charge(&self, total: i64) -> Claim {
        let more = total - self.charged.swap(total, Relaxed);
        Claim { buckets: buckets(&self.tokens, 0, more).collect(), ..Claim::default() }
    }
}

impl std::fmt::Debug for Admission {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("rates")
    }
}

#[async_trait]
impl QuotaReserver for Admission {
    async fn reserve(&self, prompt_tokens: usize, output_tokens: usize) -> Result<(), Error> {
        if let Some(outer) = &self.outer {
            outer.reserve(prompt_tokens, output_tokens).await?;
        }
        let charged = self.charged.load(Relaxed);
        let more = prompt_tokens as i64 - charged;
        if self.tokens.is_empty() || more <= 0 {
            return Ok(());
        }
        // A request that has passed once is not refused for moving to another backend.
        let buckets = buckets(&self.tokens, more, more).collect();
        let claim = Claim { buckets, forced: charged > 0, ..Claim::default() };
        self.judge(&claim, &self.lease.claim(&claim).await?)?;
        self.charged.fetch_add(more, Relaxed);
        Ok(())
    }
}

pub struct Seat {
    admission: Arc<Admission>,
    usage: Usage,
    is_held: bool,
}

impl Seat {
    fn total(&self) -> i64 {
        self.usage.prompt_tokens.saturating_add(self.usage.output_tokens).min(u32::MAX as usize) as i64
    }

    fn leave(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        std::mem::take(&mut self.is_held).then(|| {
            let last = Claim { counters: self.admission.seats(), ..self.admission.charge(self.total()) };
            self.admission.lease.release(last)
        })
    }
}

impl Permit for Seat {
    async fn observe(&mut self, event: &Event) -> Result<Flow, Error> {
        self.usage.count(event);
        let admission = &self.admission;
        if self.total() - admission.charged.load(Relaxed) >= CHARGE_STEP {
            admission.lease.tell(admission.charge(self.total()));
        }
        Ok(Flow::Pass)
    }

    async fn end(mut self, _: Option<&Error>) {
        if let Some(released) = self.leave() {
            released.await;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.leave();
    }
}
