//! The counters of cost. They follow the ledger's batches, so that they take no time of a request's.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use foldhash::HashMap;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use crate::store::Batch;
use crate::{Money, locked};

type SeriesLabels = [(&'static str, String); 3];

#[derive(Default)]
pub(super) struct CostMetrics {
    cost: Costs,
    backend_cost: Costs,
}

#[derive(Default)]
struct Costs {
    family: Family<SeriesLabels, Counter<f64, AtomicU64>>,
    /// An engine's own count may lower an estimate, and a counter must not fall. That is set off against later costs.
    refunds: Mutex<HashMap<SeriesLabels, i64>>,
}

impl CostMetrics {
    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register(
            "cost",
            "What tenants are charged, at the models' prices",
            self.cost.family.clone(),
        );
        registry.register(
            "backend_cost",
            "What it costs, at the backends' prices",
            self.backend_cost.family.clone(),
        );
    }

    pub(super) fn count(&self, batch: &Batch) {
        for (place, totals) in &batch.totals {
            let labels = || {
                let backend = place.backend.as_deref().unwrap_or_default();
                [
                    ("tenant", place.tenant.to_string()),
                    ("model", place.model.to_string()),
                    ("backend", backend.into()),
                ]
            };
            for (costs, amount) in [(&self.cost, totals.cost()), (&self.backend_cost, totals.backend_cost())]
            {
                if amount != 0 {
                    costs.add(labels(), amount);
                }
            }
        }
    }
}

impl Costs {
    fn add(&self, labels: SeriesLabels, amount: i64) {
        let mut refunds = locked(&self.refunds);
        let amount = amount.saturating_add(refunds.remove(&labels).unwrap_or(0));
        if amount < 0 {
            refunds.insert(labels, amount);
        } else {
            self.family.get_or_create(&labels).inc_by(Money(amount).into());
        }
    }
}
