//! What routing counts, for `/metrics`. Every label is a name from the config.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

/// A counter with `N` labels.
type Labelled<const N: usize> = Family<[(&'static str, String); N], Counter>;

/// The counters of attempts, retries, continuations and mirrored requests. They outlive a reload.
pub struct RouterMetrics {
    pub registry: Registry,
    attempts: Labelled<3>,
    retries: Labelled<2>,
    continuations: Labelled<1>,
    shadows: Labelled<3>,
}

impl RouterMetrics {
    pub(crate) fn new() -> Self {
        let attempts = Labelled::default();
        let continuations = Labelled::default();
        let shadows = Labelled::default();
        let mut registry = Registry::with_prefix("roundhouse");
        registry.register(
            "attempts",
            "Requests sent to a backend, by how they ended there",
            attempts.clone(),
        );
        registry.register("continuations", "Replies that another backend took over", continuations.clone());
        registry.register("shadow_requests", "Mirrored requests, by how they compared", shadows.clone());
        let retries = Labelled::default();
        registry.register(
            "retries",
            "Attempts on a backend after which another was allowed",
            retries.clone(),
        );
        Self { registry, attempts, retries, continuations, shadows }
    }

    pub(crate) fn attempt(&self, model: &str, backend: &str, outcome: &str) {
        self.attempts
            .get_or_create(&[
                ("model", model.into()),
                ("backend", backend.into()),
                ("outcome", outcome.into()),
            ])
            .inc();
    }

    pub(crate) fn retry(&self, model: &str, backend: &str) {
        self.retries.get_or_create(&[("model", model.into()), ("backend", backend.into())]).inc();
    }

    pub(crate) fn continuation(&self, model: &str) {
        self.continuations.get_or_create(&[("model", model.into())]).inc();
    }

    pub(crate) fn shadow(&self, model: &str, backend: &str, outcome: &str) {
        let labels = [("model", model.into()), ("backend", backend.into()), ("outcome", outcome.into())];
        self.shadows.get_or_create(&labels).inc();
    }
}
