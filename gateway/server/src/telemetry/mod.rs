//! What the server tells its operator about requests: metrics, traces and captured samples.

pub(crate) mod capture;
pub(crate) mod metrics;
mod refusals;
mod traces;

use std::sync::Arc;

use anyhow::Result;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use roundhouse_policies::{SharedRules, TenantMetrics};

pub use self::capture::CaptureSettings;
use self::capture::Captures;
use self::metrics::{RequestMetrics, TgiMetrics};
use self::refusals::Refusals;
pub use self::traces::TraceSettings;
use self::traces::Traces;

/// The process's counters and exporters. They outlive a reload.
pub(crate) struct Telemetry {
    pub(crate) captures: Captures,
    pub(crate) traces: Arc<Traces>,
    pub(crate) tenants: Arc<TenantMetrics>,
    pub(crate) requests: Arc<RequestMetrics>,
    pub(crate) tgi: Arc<TgiMetrics>,
    pub(crate) refusals: Arc<Refusals>,
    /// The series that the dashboard does not read: those by tenant, the stores', and the reloads.
    pub(crate) registry: Registry,
    reloads: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Telemetry {
    pub(crate) fn start(traces: Option<TraceSettings>, rules: &SharedRules) -> Result<Self> {
        let mut registry = Registry::with_prefix("roundhouse");
        let reloads = Family::default();
        registry.register("reloads", "Reloads of the config, by how they ended", reloads.clone());
        Ok(Self {
            captures: Captures::new(),
            traces: Arc::new(Traces::start(traces)?),
            requests: Arc::new(RequestMetrics::new(&mut registry)),
            tenants: Arc::new(TenantMetrics::new(&mut registry)),
            tgi: Arc::new(TgiMetrics::new()),
            refusals: Arc::new(Refusals::new(rules.clone())),
            registry,
            reloads,
        })
    }

    pub(crate) fn count_reload(&self, is_done: bool) {
        self.reloads.get_or_create(&[("outcome", if is_done { "done" } else { "failed" })]).inc();
    }
}
