//! Counts requests and tokens, however a reply ends. It sits behind [`crate::Access`], so that its
//! labels are names from the config.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, ErrorKind, Event, Request, Usage};

use crate::{Flow, Permit, Policy};

type Labels<const N: usize> = [(&'static str, Cow<'static, str>); N];

pub struct Meter(Arc<Families>);

struct Families {
    requests: Family<Labels<3>, Counter>,
    tokens: Family<Labels<3>, Counter>,
    in_flight: Family<Labels<2>, Gauge>,
    first_token: Family<Labels<2>, Histogram>,
}

impl Meter {
    pub fn new(registry: &mut Registry) -> Self {
        let meter = Families {
            requests: Family::default(),
            tokens: Family::default(),
            in_flight: Family::default(),
            first_token: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 2.0, 14))),
        };
        registry.register("requests", "Requests for a model, by how they ended", meter.requests.clone());
        registry.register(
            "tokens",
            "Tokens of ended requests; cached ones are among the prompt's",
            meter.tokens.clone(),
        );
        registry.register("requests_in_flight", "Requests that have not ended", meter.in_flight.clone());
        registry.register(
            "time_to_first_token_seconds",
            "From admission to the first token",
            meter.first_token.clone(),
        );
        Self(meter.into())
    }
}

impl Policy for Meter {
    type Permit = Reading;

    async fn admit(&self, request: &mut Request) -> Result<Option<Reading>, Error> {
        let labels =
            [("tenant", request.caller.tenant.to_string().into()), ("model", request.model.clone().into())];
        self.0.in_flight.get_or_create(&labels).inc();
        Ok(Some(Reading {
            meter: self.0.clone(),
            labels,
            admitted: Some(Instant::now()),
            usage: Usage::default(),
            outcome: CANCELLED,
        }))
    }
}

pub struct Reading {
    meter: Arc<Families>,
    labels: Labels<2>,
    /// Until the first token.
    admitted: Option<Instant>,
    usage: Usage,
    outcome: &'static str,
}

impl Permit for Reading {
    async fn observe(&mut self, event: &Event) -> Result<Flow, Error> {
        self.usage.count(event);
        if let Some(admitted) = self.admitted.take_if(|_| self.usage.output_tokens > 0) {
            self.meter.first_token.get_or_create(&self.labels).observe(admitted.elapsed().as_secs_f64());
        }
        Ok(Flow::Pass)
    }

    async fn end(mut self, error: Option<&Error>) {
        self.outcome = outcome(error);
    }
}

/// The outcome of a request whose caller left before its end.
pub(crate) const CANCELLED: &str = "cancelled";

pub(crate) fn outcome(error: Option<&Error>) -> &'static str {
    match error.map(|error| error.kind) {
        None => "done",
        Some(ErrorKind::Cancelled) => CANCELLED,
        Some(ErrorKind::RateLimited | ErrorKind::BudgetSpent | ErrorKind::Overloaded) => "limited",
        Some(kind) if kind.is_callers_fault() => "refused",
        Some(_) => "failed",
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        let Self { meter, labels, usage, .. } = &*self;
        let mut three = [labels[0].clone(), labels[1].clone(), Default::default()];
        for (kind, count) in [
            ("prompt", usage.prompt_tokens),
            ("cached", usage.cached_tokens),
            ("output", usage.output_tokens),
        ] {
            three[2] = ("kind", kind.into());
            meter.tokens.get_or_create(&three).inc_by(count as u64);
        }
        three[2] = ("outcome", self.outcome.into());
        meter.requests.get_or_create(&three).inc();
        meter.in_flight.get_or_create(labels).dec();
    }
}
