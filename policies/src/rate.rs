//! Requests a minute. A rested tenant may send a whole minute's worth at once.

use std::collections::HashMap;
use std::sync::Arc;

use governor::clock::{Clock, MonotonicClock};
use governor::middleware::NoOpMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};
use roundhouse_api::{Error, ErrorKind, Request};

use crate::tenant::by_name;
use crate::{Policy, Tenant};

type Limiter<C> = RateLimiter<NotKeyed, InMemoryState, C, NoOpMiddleware<<C as Clock>::Instant>>;

pub struct Rate<C: Clock = MonotonicClock>(HashMap<Arc<str>, Limiter<C>>);

impl Rate {
    pub fn new(tenants: &[Tenant]) -> Self {
        Self::with_clock(tenants, MonotonicClock)
    }
}

impl<C: Clock + Clone> Rate<C> {
    fn with_clock(tenants: &[Tenant], clock: C) -> Self {
        let limiter = |limit| RateLimiter::direct_with_clock(Quota::per_minute(limit), clock.clone());
        Self(by_name(tenants, |tenant| tenant.requests_per_minute.map(limiter)))
    }
}

impl<C: Clock + Send + Sync + 'static> Policy for Rate<C> {
    type Permit = ();

    fn admit(&self, request: &Request) -> Result<(), Error> {
        let Some(limiter) = self.0.get(&request.caller.tenant) else { return Ok(()) };
        limiter.check().map_err(|refusal| {
            let message = format!(
                "over the limit of {} requests a minute (`requests_per_minute`)",
                refusal.quota().burst_size()
            );
            Error::new(ErrorKind::RateLimited, message)
                .retry_after(refusal.wait_time_from(limiter.clock().now()))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use governor::clock::FakeRelativeClock;
    use roundhouse_api::Caller;

    use super::*;

    #[test]
    fn random_traffic_never_passes_the_rate_and_retry_after_is_enough() {
        for seed in 0..50 {
            let (mut rng, clock) = (fastrand::Rng::with_seed(seed), FakeRelativeClock::default());
            let limit = rng.u32(1..40);
            let tenant =
                Tenant { name: "a".into(), requests_per_minute: limit.try_into().ok(), ..Tenant::default() };
            let rate = Rate::with_clock(&[tenant], clock.clone());
            let from = |tenant: &str| Request {
                caller: Caller { tenant: tenant.into(), ..Caller::default() },
                ..Request::default()
            };
            let (mut passed, mut elapsed) = (0, Duration::ZERO);
            for _ in 0..300 {
                let mut wait = Duration::from_millis(rng.u64(0..500));
                if let Err(refusal) = rate.admit(&from("a")) {
                    assert!(passed >= limit && rate.admit(&from("b")).is_ok());
                    let retry_after = refusal.retry_after.unwrap();
                    clock.advance(retry_after);
                    assert!(rate.admit(&from("a")).is_ok());
                    (elapsed, wait) = (elapsed + retry_after, Duration::ZERO);
                }
                passed += 1;
                assert!(f64::from(passed) <= f64::from(limit) * (1.0 + elapsed.as_secs_f64() / 60.0) + 1e-3);
                clock.advance(wait);
                elapsed += wait;
            }
        }
    }
}
