//! Counts requests and tokens, however a reply ends. It comes after [`crate::Access`], so that its
//! labels are names from the config.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, ErrorKind, Event, Request, RequestContext, Usage};

use crate::{Permit, Policy};

type Labels<const N: usize> = [(&'static str, Cow<'static, str>); N];

/// The policy that keeps the Prometheus series by tenant and model.
pub struct TenantMetrics(Arc<Families>);

/// The Prometheus metric families that count requests and tokens by tenant.
struct Families {
    requests: Family<Labels<3>, Counter>,
    tokens: Family<Labels<3>, Counter>,
    in_flight: Family<Labels<2>, Gauge>,
    first_token: Family<Labels<2>, Histogram>,
}

impl TenantMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let families = Families {
            requests: Family::default(),
            tokens: Family::default(),
            in_flight: Family::default(),
            first_token: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.01, 2.0, 14))),
        };
        registry.register("requests", "Requests for a model, by how they ended", families.requests.clone());
        registry.register(
            "tokens",
            "Tokens of ended requests; cached ones are among the prompt's",
            families.tokens.clone(),
        );
        registry.register("requests_in_flight", "Requests that have not ended", families.in_flight.clone());
        registry.register(
            "time_to_first_token_seconds",
            "From admission to the first token",
            families.first_token.clone(),
        );
        Self(families.into())
    }
}

#[async_trait]
impl Policy for TenantMetrics {
    async fn admit(
        &self,
        request: &mut Request,
        _: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error> {
        let labels =
            [("tenant", request.caller.tenant.to_string().into()), ("model", request.model.clone().into())];
        self.0.in_flight.get_or_create(&labels).inc();
        Ok(Some(Box::new(MetricsPermit {
            families: self.0.clone(),
            labels,
            admitted: Some(Instant::now()),
            usage: Usage::default(),
            outcome: CANCELLED,
        })))
    }
}

/// One open request, which is added to the counters when this is dropped.
struct MetricsPermit {
    families: Arc<Families>,
    labels: Labels<2>,
    /// When the request was admitted. It is `None` once the first token has been timed.
    admitted: Option<Instant>,
    usage: Usage,
    outcome: &'static str,
}

#[async_trait]
impl Permit for MetricsPermit {
    fn observe(&mut self, _: &Event, usage: Usage) {
        self.usage = usage;
        if usage.output_tokens > 0
            && let Some(admitted) = self.admitted.take()
        {
            self.families.first_token.get_or_create(&self.labels).observe(admitted.elapsed().as_secs_f64());
        }
    }

    async fn end(&mut self, error: Option<&Error>) {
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

impl Drop for MetricsPermit {
    fn drop(&mut self) {
        let Self { families, labels, usage, .. } = &*self;
        let mut all_labels = [labels[0].clone(), labels[1].clone(), Default::default()];
        for (kind, count) in [
            ("prompt", usage.prompt_tokens),
            ("cached", usage.cached_tokens),
            ("output", usage.output_tokens),
        ] {
            all_labels[2] = ("kind", kind.into());
            families.tokens.get_or_create(&all_labels).inc_by(count as u64);
        }
        all_labels[2] = ("outcome", self.outcome.into());
        families.requests.get_or_create(&all_labels).inc();
        families.in_flight.get_or_create(labels).dec();
    }
}
