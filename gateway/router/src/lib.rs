//! Decides which engine serves a request, and when.
//!
//! A model's [`Route`] names backends. Each backend is a [`Pool`] of one [`Endpoint`] or more. A request's
//! [`Dispatcher`] finds the endpoints that can serve it, waits for a slot on one, and moves on if that fails.
//! The router is handed loaded backends and tokenizers: it reads no config and downloads nothing.

mod admission;
mod affinity;
mod balance;
mod cache_guard;
mod canary;
mod canary_results;
mod capacity;
mod dispatcher;
mod endpoint;
mod fair_queue;
mod health;
mod metrics;
mod pool;
mod route;
mod shadow;
mod shadow_results;
mod shared_slots;
mod token_times;
mod trials;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use roundhouse_api::Error;
use tokio::sync::Notify;

use self::admission::AdmissionQueue;
pub use self::admission::QueueConfig;
pub use self::balance::Balance;
pub use self::canary::Canary;
pub use self::dispatcher::{Accepted, Admitted, AttemptError, Dispatcher, Prepared};
pub use self::endpoint::Endpoint;
pub use self::metrics::RouterMetrics;
pub use self::pool::{BackendFactory, Pool, PoolSettings};
pub use self::route::{RetryLimits, Route, RouteSettings, Target};
pub use self::shared_slots::SharedSlots;
pub use self::token_times::TokenTimes;
pub use self::trials::Trials;

/// The backends and the models of one config.
pub struct Router {
    pub pools: BTreeMap<String, Arc<Pool>>,
    pub routes: BTreeMap<String, Arc<Route>>,
    pub metrics: Arc<RouterMetrics>,
    queue: Arc<AdmissionQueue>,
    /// Fires when an endpoint comes, goes or changes, so that waiting requests look again.
    changed: Arc<Notify>,
}

impl Router {
    /// Returns a router without backends or models. It shares the queue and the metrics of `predecessor`,
    /// which notices nothing until [`Self::activate`].
    pub fn empty(predecessor: Option<&Self>) -> Self {
        Self {
            pools: BTreeMap::new(),
            routes: BTreeMap::new(),
            metrics: predecessor.map_or_else(|| Arc::new(RouterMetrics::new()), |old| old.metrics.clone()),
            queue: predecessor.map(|old| old.queue.clone()).unwrap_or_default(),
            changed: predecessor.map(|old| old.changed.clone()).unwrap_or_default(),
        }
    }

    /// Adds a backend, which has no endpoints until [`Pool::start`]. `replaced` is as for [`Pool::new`].
    pub fn add_pool(
        &mut self,
        name: &str,
        settings: PoolSettings,
        factory: BackendFactory,
        replaced: Option<&Pool>,
    ) -> Arc<Pool> {
        let pool = Pool::new(name, settings, factory, self.queue.clone(), self.changed.clone(), replaced);
        self.pools.insert(name.to_owned(), pool.clone());
        pool
    }

    /// Puts this limit and this router's queues in force. Waiting requests then find their new queues.
    pub fn activate(&self, max_queued_bytes: usize) {
        self.queue.configure(self.pools.len(), max_queued_bytes);
        for (name, index) in self.queue_indices() {
            self.pools[name].queue_index.store(index, SeqCst);
        }
        self.changed.notify_waiters();
    }

    /// Replaces the tenants' shares and limits, for this router and for those before and after it.
    pub fn set_tenants(&self, tenants: HashMap<Arc<str>, QueueConfig>) {
        self.queue.set_tenants(tenants);
    }

    /// Gives one number to each group of backends that models connect. Tenants compete only within a group.
    fn queue_indices(&self) -> BTreeMap<&str, usize> {
        let mut indices = BTreeMap::from_iter(self.pools.keys().map(String::as_str).zip(0..));
        for route in self.routes.values() {
            let joined = Vec::from_iter(route.targets().map(|target| indices[&*target.pool.name]));
            for index in indices.values_mut() {
                if joined.contains(index) {
                    *index = joined[0];
                }
            }
        }
        indices
    }

    /// Fails if an engine in this process has died, which only a restart mends. A remote one that is
    /// down is no reason to restart the gateway.
    pub async fn health(&self) -> Result<(), Error> {
        for pool in self.pools.values() {
            pool.local_health().await?;
        }
        Ok(())
    }
}

/// No lock here is held over anything that could leave its data half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
