//! A backend of the config: one engine, or all that its host name stands for.

use std::collections::BTreeSet;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::future::join_all;
use roundhouse_adapt::TokenEstimator;
use roundhouse_api::{Backend, Error, ErrorKind};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::admission::AdmissionQueue;
use crate::cache_guard::CacheGuard;
use crate::endpoint::SlotSettings;
use crate::{Endpoint, lock};

const MAX_ENDPOINTS: usize = 1024;
/// Where the search for an unknown capacity starts: for an engine, and for a hosted API.
const FIRST_LIMIT: usize = 8;
const FIRST_LIMIT_OF_A_SERVICE: usize = 256;
/// How often that search looks at a full engine although nothing has happened.
const FINDER_TICK: Duration = Duration::from_millis(250);

/// Makes the backend for one address of a pool, or for its only engine.
pub type BackendFactory = Box<dyn Fn(Option<SocketAddr>) -> Arc<dyn Backend> + Send + Sync>;

/// How a backend's endpoints are found, probed and limited.
pub struct PoolSettings {
    /// The host name and port, if each of the name's addresses is an engine.
    pub host: Option<(String, u16)>,
    pub max_concurrent: Option<usize>,
    pub probe_every: Duration,
    /// It runs in this process, brings its own tokenizer, and is part of `/health`.
    pub is_local: bool,
    /// It is a hosted API, which has many engines behind it.
    pub is_service: bool,
    /// What all replicas of the gateway that reach the same engine call its place. `None` if it is in this process.
    pub location: Option<String>,
}

/// The endpoints of one backend, which are found and probed in the background.
pub struct Pool {
    pub name: Arc<str>,
    /// Which queue its requests wait in.
    pub(crate) queue_index: Arc<AtomicUsize>,
    is_drained: Arc<AtomicBool>,
    pub settings: PoolSettings,
    factory: BackendFactory,
    /// An error only until the name first resolves.
    endpoints: Mutex<Result<Arc<[Arc<Endpoint>]>, Error>>,
    pub(crate) estimator: Arc<TokenEstimator>,
    queue: Arc<AdmissionQueue>,
    changed: Arc<Notify>,
    inherited: Vec<InheritedSlots>,
}

/// What an endpoint takes over from the one at its address that a reload replaces.
struct InheritedSlots {
    address: Option<SocketAddr>,
    id: u64,
    in_flight: Arc<AtomicUsize>,
    queued: Arc<AtomicUsize>,
    share: Arc<AtomicUsize>,
}

impl Pool {
    /// `predecessor` is the one of this name that a reload replaces. What is drained stays so, and its open
    /// requests keep their slots.
    pub(crate) fn new(
        name: &str,
        settings: PoolSettings,
        factory: BackendFactory,
        queue: Arc<AdmissionQueue>,
        changed: Arc<Notify>,
        predecessor: Option<&Self>,
    ) -> Arc<Self> {
        let queue_index = predecessor.map(|old| old.queue_index.clone()).unwrap_or_default();
        let is_drained = predecessor.map(|old| old.is_drained.clone()).unwrap_or_default();
        let endpoints =
            Mutex::new(Err(Error::new(ErrorKind::Unreachable, "the engine's host name has no address")));
        let earlier = predecessor.and_then(|old| old.endpoints().ok()).unwrap_or_default();
        let inherited = earlier
            .iter()
            .map(|old| InheritedSlots {
                address: old.address,
                id: old.id,
                in_flight: old.in_flight.clone(),
                queued: old.queued.clone(),
                share: old.share.clone(),
            })
            .collect();
        Arc::new(Self {
            name: name.into(),
            queue_index,
            is_drained,
            settings,
            factory,
            endpoints,
            estimator: Arc::default(),
            queue,
            changed,
            inherited,
        })
    }

    /// While it is drained, it finishes its requests and gets no more.
    pub fn drain(&self, is_on: bool) {
        self.is_drained.store(is_on, SeqCst);
        self.changed.notify_waiters();
    }

    pub fn is_drained(&self) -> bool {
        self.is_drained.load(SeqCst)
    }

    pub fn endpoints(&self) -> Result<Arc<[Arc<Endpoint>]>, Error> {
        lock(&self.endpoints).clone()
    }

    /// Finds the engines and probes each once, then goes on doing both for as long as the pool lives.
    pub async fn start(self: &Arc<Self>) {
        self.resolve().await;
        let pool = Arc::downgrade(self);
        let every = self.settings.probe_every;
        if self.settings.host.is_some() {
            tokio::spawn(async move {
                loop {
                    sleep(every).await;
                    let Some(pool) = pool.upgrade() else { break };
                    pool.resolve().await;
                }
            });
        }
    }

    /// A endpoint that has gone finishes its requests, and gets no more.
    async fn resolve(&self) {
        let addresses = match &self.settings.host {
            Some(name) => Vec::from_iter(look_up(name.clone()).await.into_iter().map(Some)),
            None => vec![None],
        };
        let old = self.endpoints().unwrap_or_default();
        // A name server's failure is no reason to drop engines that work. Probes find those that do not.
        if addresses.is_empty() || addresses.iter().eq(old.iter().map(|endpoint| &endpoint.address)) {
            return;
        }
        let mut new = Vec::new();
        let mut endpoints = Vec::new();
        for address in addresses {
            if let Some(known) = old.iter().find(|endpoint| endpoint.address == address) {
                endpoints.push(known.clone());
            } else {
                let endpoint = self.new_endpoint(address);
                new.push(endpoint.clone());
                endpoints.push(endpoint);
            }
        }
        if self.settings.host.is_some() {
            tracing::info!(backend = &*self.name, addresses = endpoints.len(), "its host name has resolved");
        }
        // The old ones serve until the new have been asked, in case all are replaced at once.
        join_all(new.iter().map(|endpoint| endpoint.probe())).await;
        *lock(&self.endpoints) = Ok(endpoints.into());
        self.changed.notify_waiters();
        new.iter().for_each(|endpoint| self.watch(endpoint));
    }

    fn new_endpoint(&self, address: Option<SocketAddr>) -> Arc<Endpoint> {
        let mut endpoint = Endpoint::new(
            self.name.clone(),
            address,
            Arc::new(CacheGuard::new((self.factory)(address), self.queue.clone())),
            self.queue_index.clone(),
            SlotSettings {
                max_concurrent: self.settings.max_concurrent,
                first_limit: if self.settings.is_service { FIRST_LIMIT_OF_A_SERVICE } else { FIRST_LIMIT },
                is_remote: self.settings.location.is_some(),
            },
            self.queue.clone(),
            self.changed.clone(),
        );
        if let Some(old) = self.inherited.iter().find(|old| old.address == address) {
            endpoint.id = old.id;
            endpoint.in_flight = old.in_flight.clone();
            endpoint.queued = old.queued.clone();
            endpoint.share = old.share.clone();
        }
        Arc::new(endpoint)
    }

    /// Each has its own task, so that one which hangs delays no other's probes.
    fn watch(&self, endpoint: &Arc<Endpoint>) {
        let every = self.settings.probe_every;
        let wait = move |endpoint: &Endpoint| {
            if endpoint.capabilities().is_ok() { every } else { every.min(Duration::from_secs(1)) }
        };
        let mut next = wait(endpoint);
        let endpoint = Arc::downgrade(endpoint);
        tokio::spawn(keep_finding_capacity(endpoint.clone()));
        tokio::spawn(async move {
            loop {
                sleep(next).await;
                let Some(endpoint) = endpoint.upgrade() else { break };
                let _ = endpoint.probe().await;
                next = wait(&endpoint);
            }
        });
    }

    pub(crate) async fn local_health(&self) -> Result<(), Error> {
        if !self.settings.is_local {
            return Ok(());
        }
        for endpoint in self.endpoints().unwrap_or_default().iter() {
            endpoint.backend.probe().await?;
        }
        Ok(())
    }
}

async fn keep_finding_capacity(endpoint: Weak<Endpoint>) {
    loop {
        sleep(FINDER_TICK).await;
        let Some(endpoint) = endpoint.upgrade() else { break };
        if endpoint.in_flight() > 0 && endpoint.is_limited_by_finder() {
            endpoint.offer_free_slots();
        }
    }
}

/// Of one family, since a machine with an address of each is still one engine.
async fn look_up(name: (String, u16)) -> Vec<SocketAddr> {
    let found = tokio::task::spawn_blocking(move || name.to_socket_addrs().map(BTreeSet::from_iter)).await;
    let found = found.ok().and_then(Result::ok).unwrap_or_default();
    let has_v4 = found.iter().any(SocketAddr::is_ipv4);
    found.into_iter().filter(|address| address.is_ipv4() == has_v4).take(MAX_ENDPOINTS).collect()
}

#[cfg(test)]
pub(crate) mod tests {
    use async_trait::async_trait;
    use roundhouse_api::{Generation, Outputs, Status};

    use super::*;

    pub struct Dead;

    #[async_trait]
    impl Backend for Dead {
        async fn probe(&self) -> Result<Status, Error> {
            Err(Error::new(ErrorKind::Unavailable, "dead"))
        }
        fn accepts(&self, _: &Generation) -> Result<(), Error> {
            unreachable!()
        }
        async fn generate(&self, _: Generation) -> Result<Outputs, Error> {
            unreachable!()
        }
    }

    pub fn endpoint(slots: usize) -> Arc<Endpoint> {
        let limits = SlotSettings { max_concurrent: Some(slots), first_limit: 1, is_remote: false };
        Arc::new(Endpoint::new(
            "a".into(),
            None,
            Arc::new(Dead),
            Arc::default(),
            limits,
            Arc::default(),
            Arc::default(),
        ))
    }

    #[tokio::test]
    async fn a_dead_engine_fails_health_only_if_it_is_local() {
        for is_local in [true, false] {
            let settings = PoolSettings {
                host: None,
                max_concurrent: None,
                probe_every: Duration::from_secs(1),
                is_local,
                is_service: false,
                location: None,
            };
            let pool =
                Pool::new("a", settings, Box::new(|_| Arc::new(Dead)), Arc::default(), Arc::default(), None);
            pool.start().await;
            assert_eq!(pool.local_health().await.is_err(), is_local);
        }
    }
}
