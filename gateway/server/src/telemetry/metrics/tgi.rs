//! The series that TGI had, for the autoscalers and dashboards that read them. They count every generation.

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use roundhouse_api::{Delays, Error, ErrorKind, Event, Reply, Request, RequestContext, RequestKind, Usage};
use roundhouse_policies::{Permit, Policy};

const FAILURES: [&str; 3] = ["validation", "overloaded", "generation"];
/// TGI makes room for so many tokens of a reply at a time.
const ROUND: usize = 1024;

/// The policy that keeps TGI's series, and enforces its `max_concurrent_requests`.
pub struct TgiMetrics {
    registry: Registry,
    series: Arc<Series>,
    max_open: AtomicUsize,
}

/// The metrics that are exported under TGI's names.
struct Series {
    open: AtomicUsize,
    requests: Counter,
    successes: Counter,
    failures: [Counter; FAILURES.len()],
    queue_size: Gauge,
    batch_size: Gauge,
    batch_tokens: Gauge,
    durations: [Histogram; 5],
    sizes: [Histogram; 3],
}

impl TgiMetrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("tgi");
        let [queue_size, batch_size, batch_tokens] = [
            ("queue_size", "Sequences that wait for an engine"),
            ("batch_current_size", "Sequences that run"),
            ("batch_current_max_tokens", "Their prompts, and the output that they may come to"),
        ]
        .map(|(name, help)| {
            let gauge = Gauge::default();
            registry.register(name, help, gauge.clone());
            gauge
        });
        let mut histogram = |name: &str, help: &str, buckets| {
            let histogram = Histogram::new(buckets);
            registry.register(format!("request_{name}"), help, histogram.clone());
            histogram
        };
        let durations = ["", "validation_", "queue_", "inference_", "mean_time_per_token_"].map(|part| {
            histogram(&format!("{part}duration"), "In seconds", exponential_buckets(0.00015, 1.5, 35))
        });
        let sizes = ["input_length", "generated_tokens", "max_new_tokens"]
            .map(|name| histogram(name, "In tokens", exponential_buckets(1.0, 2.0, 21)));
        let (open, requests, successes, failures) = Default::default();
        let series = Series {
            open,
            requests,
            successes,
            failures,
            queue_size,
            batch_size,
            batch_tokens,
            durations,
            sizes,
        };
        Self { registry, series: series.into(), max_open: usize::MAX.into() }
    }

    pub fn limit(&self, max_open: Option<NonZeroUsize>) {
        self.max_open.store(max_open.map_or(usize::MAX, NonZeroUsize::get), Relaxed);
    }

    /// A request that could not be decoded.
    pub fn count_invalid(&self) {
        self.series.requests.inc();
        self.series.failures[0].inc();
    }

    pub(super) fn write(&self, text: &mut String, waiting: usize, running: usize) -> std::fmt::Result {
        let series = &self.series;
        series.queue_size.set(waiting as i64);
        series.batch_size.set(running as i64);
        encode(text, &self.registry)?;
        // The library would end these names with `_total`.
        for (name, counter) in [("count", &series.requests), ("success", &series.successes)] {
            writeln!(text, "# TYPE tgi_request_{name} counter\ntgi_request_{name} {}", counter.get())?;
        }
        writeln!(text, "# TYPE tgi_request_failure counter")?;
        let mut failures = FAILURES.iter().zip(&series.failures);
        failures.try_for_each(|(cause, counter)| {
            writeln!(text, "tgi_request_failure{{err=\"{cause}\"}} {}", counter.get())
        })
    }
}

#[async_trait]
impl Policy for TgiMetrics {
    async fn admit(
        &self,
        request: &mut Request,
        _: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error> {
        if request.kind != RequestKind::Generate {
            return Ok(None);
        }
        self.series.requests.inc();
        let most = self.max_open.load(Relaxed);
        self.series.open.fetch_update(Relaxed, Relaxed, |open| (open < most).then_some(open + 1)).map_err(
            |_| {
                self.series.failures[1].inc();
                Error::new(ErrorKind::Overloaded, "the server is full (`max_concurrent_requests`)")
            },
        )?;
        Ok(Some(Box::new(TgiMetricsPermit {
            series: self.series.clone(),
            began: Instant::now(),
            max_tokens: request.max_tokens,
            usage: Usage::default(),
            delays: Delays::default(),
            held: 0,
        })))
    }
}

/// One open generation, which counts against `max_concurrent_requests` until this is dropped.
struct TgiMetricsPermit {
    series: Arc<Series>,
    began: Instant,
    max_tokens: Option<usize>,
    usage: Usage,
    delays: Delays,
    /// Its part of the batch's tokens.
    held: i64,
}

#[async_trait]
impl Permit for TgiMetricsPermit {
    fn accepted(&mut self, reply: &Reply) {
        self.delays = reply.delays;
    }

    fn observe(&mut self, event: &Event, usage: Usage) {
        self.usage = usage;
        if let Event::Prefilled { prompt_tokens, .. } = event {
            let tokens = (prompt_tokens + self.max_tokens.unwrap_or(ROUND).min(ROUND)) as i64;
            self.series.batch_tokens.inc_by(tokens);
            self.held += tokens;
        }
    }

    async fn end(&mut self, error: Option<&Error>) {
        use ErrorKind::*;
        let Self { series, usage, delays: Delays { preparing, queueing }, .. } = &*self;
        match error.map(|error| error.kind) {
            Some(kind) if kind.is_callers_fault() => series.failures[0].inc(),
            Some(Overloaded | RateLimited | BudgetSpent) => series.failures[1].inc(),
            Some(_) => series.failures[2].inc(),
            None => {
                let total = self.began.elapsed();
                let inference = total.saturating_sub(*preparing + *queueing);
                let times: [Duration; 5] = [
                    total,
                    *preparing,
                    *queueing,
                    inference,
                    inference.div_f64(usage.output_tokens.max(1) as f64),
                ];
                series
                    .durations
                    .iter()
                    .zip(times)
                    .for_each(|(histogram, time)| histogram.observe(time.as_secs_f64()));
                let sizes = [Some(usage.prompt_tokens), Some(usage.output_tokens), self.max_tokens];
                series.sizes.iter().zip(sizes).for_each(|(histogram, size)| {
                    size.into_iter().for_each(|size| histogram.observe(size as f64))
                });
                series.successes.inc()
            }
        };
    }
}

impl Drop for TgiMetricsPermit {
    fn drop(&mut self) {
        self.series.open.fetch_sub(1, Relaxed);
        self.series.batch_tokens.dec_by(self.held);
    }
}
