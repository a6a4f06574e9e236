//! How requests fare, by model and backend. Histograms by tenant too would be too many.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use async_trait::async_trait;
use http::Method;
use http::request::Parts;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, Event, Reply, Request, RequestContext, Usage};
use roundhouse_policies::{Permit, Policy};
use roundhouse_protocols::{PostRoute, canonical_path, error_code};
use roundhouse_router::TokenTimes;

use crate::lock;

/// A histogram takes one value at a time, and an engine may report any count.
const MAX_TIMED_TOKENS: usize = 1 << 20;

type Labels<const N: usize> = [(&'static str, String); N];

/// The policy that keeps the Prometheus series by model and backend.
pub struct RequestMetrics {
    pub(super) registry: Registry,
    pub ignored_fields: Counter,
    responses: Family<[(&'static str, u16); 1], Counter>,
    model_responses: Family<[(&'static str, u16); 1], Counter>,
    families: Arc<Families>,
}

type ModelAndBackend = (String, Arc<str>);

/// The Prometheus metric families that describe requests by model and backend.
struct Families {
    times: [Family<Labels<2>, Histogram>; 4],
    tokens: Family<Labels<3>, Counter>,
    errors: Family<Labels<3>, Counter>,
    /// It saves spelling the labels for each request.
    known: Mutex<HashMap<ModelAndBackend, Arc<Series>>>,
}

/// The histograms and counters of one model on one backend.
struct Series {
    queue: Histogram,
    first_token: Histogram,
    next_token: Histogram,
    whole: Histogram,
    tokens: [Counter; 3],
    /// The [`TokenTimes::correction`] of the last finished reply. It stands in for that of one that breaks off.
    correction: Mutex<f64>,
}

impl RequestMetrics {
    /// `by_tenant` gets the series that name a tenant.
    pub fn new(by_tenant: &mut Registry) -> Self {
        let mut registry = Registry::with_prefix("roundhouse");
        let times = [
            ("backend_queue_time_seconds", "The wait for a slot, in the gateway"),
            ("backend_time_to_first_token_seconds", "From admission to the first token"),
            (
                "backend_time_between_tokens_seconds",
                "For each token but the first, once its request has ended",
            ),
            ("backend_request_duration_seconds", "From admission to the end"),
        ]
        .map(|(name, help)| {
            let family: Family<_, _> =
                Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 20)));
            registry.register(name, help, family.clone());
            family
        });
        let families =
            Families { times, tokens: Family::default(), errors: Family::default(), known: Mutex::default() };
        let responses = Family::default();
        let ignored_fields = Counter::default();
        registry.register(
            "backend_tokens",
            "Tokens so far; cached ones are among the prompt's",
            families.tokens.clone(),
        );
        registry.register("http_responses", "Responses to any request, by status", responses.clone());
        let model_responses = Family::default();
        registry.register(
            "model_responses",
            "Responses on the models' routes, by status",
            model_responses.clone(),
        );
        registry.register(
            "requests_with_ignored_fields",
            "Requests with unknown fields",
            ignored_fields.clone(),
        );
        by_tenant.register(
            "errors",
            "Requests for a model that ended in an error, by its code",
            families.errors.clone(),
        );
        Self { registry, ignored_fields, responses, model_responses, families: families.into() }
    }

    pub fn count_response(&self, request: &Parts, status: u16) {
        self.responses.get_or_create(&[("status", status)]).inc();
        if request.method == Method::POST && PostRoute::at(&canonical_path(request.uri.path())).is_some() {
            self.model_responses.get_or_create(&[("status", status)]).inc();
        }
    }
}

impl Families {
    fn series(&self, model: &str, backend: &Arc<str>) -> Arc<Series> {
        let make = || {
            let [model, backend] = [("model", model.to_owned()), ("backend", backend.to_string())];
            let [queue, first_token, next_token, whole] = self
                .times
                .each_ref()
                .map(|family| family.get_or_create(&[model.clone(), backend.clone()]).clone());
            let tokens = ["prompt", "cached", "output"].map(|kind| {
                self.tokens.get_or_create(&[model.clone(), backend.clone(), ("kind", kind.into())]).clone()
            });
            Arc::new(Series { queue, first_token, next_token, whole, tokens, correction: Mutex::new(1.0) })
        };
        lock(&self.known).entry((model.into(), backend.clone())).or_insert_with(make).clone()
    }
}

#[async_trait]
impl Policy for RequestMetrics {
    async fn admit(
        &self,
        request: &mut Request,
        _: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error> {
        Ok(Some(Box::new(RequestMetricsPermit {
            families: self.families.clone(),
            id: request.id.clone(),
            tenant: request.caller.tenant.clone(),
            model: request.model.clone(),
            series: None,
            usage: Usage::default(),
            counted: 0,
            began: Instant::now(),
            token_times: TokenTimes::default(),
            result: "cancelled",
        })))
    }
}

/// Times one request, and logs its end when it is dropped.
struct RequestMetricsPermit {
    families: Arc<Families>,
    id: String,
    tenant: Arc<str>,
    model: String,
    /// With the name of the backend that began the reply.
    series: Option<(Arc<str>, Arc<Series>)>,
    usage: Usage,
    /// The output that is in the counter already, so that a rate shows it as it comes.
    counted: usize,
    began: Instant,
    token_times: TokenTimes,
    result: &'static str,
}

#[async_trait]
impl Permit for RequestMetricsPermit {
    fn accepted(&mut self, reply: &Reply) {
        let series = self.families.series(&self.model, &reply.backend);
        series.queue.observe(reply.delays.queueing.as_secs_f64());
        self.series = Some((reply.backend.clone(), series));
    }

    fn observe(&mut self, event: &Event, usage: Usage) {
        self.usage = usage;
        let now = Instant::now();
        self.token_times.add(event, now);
        let new = self.usage.output_tokens.saturating_sub(self.counted);
        if new > 0
            && let Some((_, series)) = &self.series
        {
            if self.counted == 0 {
                series.first_token.observe((now - self.began).as_secs_f64());
            }
            series.tokens[2].inc_by(new as u64);
            self.counted += new;
        }
    }

    async fn end(&mut self, error: Option<&Error>) {
        self.result = error.map_or("done", |error| error_code(error.kind));
        if error.is_some() {
            let labels = [
                ("tenant", self.tenant.to_string()),
                ("model", self.model.clone()),
                ("code", self.result.into()),
            ];
            self.families.errors.get_or_create(&labels).inc();
        }
    }
}

impl RequestMetricsPermit {
    fn observe_token_times(&mut self) {
        let Some((_, series)) = &self.series else { return };
        let times = std::mem::take(&mut self.token_times);
        let correction = match times.correction(self.usage) {
            Some(own) if self.result == "done" => {
                *lock(&series.correction) = own;
                own
            }
            _ => *lock(&series.correction),
        };
        let mut left = MAX_TIMED_TOKENS;
        for (seconds, count) in times.finish(correction) {
            for _ in 0..count.min(left) {
                series.next_token.observe(seconds);
            }
            left = left.saturating_sub(count);
        }
    }
}

impl Drop for RequestMetricsPermit {
    fn drop(&mut self) {
        self.observe_token_times();
        let Self { id, tenant, model, result, .. } = &*self;
        let took = self.began.elapsed();
        let Usage { prompt_tokens, cached_tokens, output_tokens, .. } = self.usage;
        if let Some((_, series)) = &self.series {
            series.whole.observe(took.as_secs_f64());
            series.tokens[0].inc_by(prompt_tokens as u64);
            series.tokens[1].inc_by(cached_tokens as u64);
        }
        let tenant = &**tenant;
        let backend = self.series.as_ref().map(|(name, _)| &**name);
        let ms = took.as_millis() as u64;
        tracing::debug!(
            id,
            tenant,
            model,
            backend,
            result,
            prompt_tokens,
            cached_tokens,
            output_tokens,
            ms,
            "ended"
        );
    }
}
