//! A backend of the config: one engine, or all that its host name stands for.

use std::collections::BTreeSet;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use roundhouse_api::{Backend, Error, ErrorKind};
use tokio::sync::{Notify, oneshot};
use tokio::time::sleep;

use crate::{Endpoint, lock};

const MAX_ENDPOINTS: usize = 1024;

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
    changed: Arc<Notify>,
    /// The address, the id and the slots of each of its predecessor's endpoints.
    inherited: Vec<(Option<SocketAddr>, u64, Arc<AtomicUsize>)>,
}

impl Pool {
    /// `predecessor` is the one of this name that a reload replaces. What is drained stays so, and its open
    /// requests keep their slots.
    pub fn new(
        name: &str,
        settings: PoolSettings,
        factory: BackendFactory,
        changed: Arc<Notify>,
        predecessor: Option<&Self>,
    ) -> Arc<Self> {
        let queue_index = predecessor.map(|old| old.queue_index.clone()).unwrap_or_default();
        let is_drained = predecessor.map(|old| old.is_drained.clone()).unwrap_or_default();
        let endpoints =
            Mutex::new(Err(Error::new(ErrorKind::Unreachable, "the engine's host name has no address")));
        let earlier = predecessor.and_then(|old| old.endpoints().ok()).unwrap_or_default();
        let inherited = earlier.iter().map(|old| (old.address, old.id, old.in_flight.clone())).collect();
        Arc::new(Self {
            name: name.into(),
            queue_index,
            is_drained,
            settings,
            factory,
            endpoints,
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
            (self.factory)(address),
            self.queue_index.clone(),
            self.settings.max_concurrent,
            self.changed.clone(),
        );
        if let Some((_, id, in_flight)) = self.inherited.iter().find(|old| old.0 == address) {
            endpoint.id = *id;
            endpoint.in_flight = in_flight.clone();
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

/// Of one family, since a machine with an address of each is still one engine.
async fn look_up(name: (String, u16)) -> Vec<SocketAddr> {
    // The few blocking threads are for tokenizing, and a lookup can hang.
    let (answer, answered) = oneshot::channel();
    let _ = std::thread::Builder::new()
        .spawn(move || answer.send(name.to_socket_addrs().map(BTreeSet::from_iter)));
    let found = answered.await.ok().and_then(Result::ok).unwrap_or_default();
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
        Arc::new(Endpoint::new("a".into(), None, Arc::new(Dead), Arc::default(), Some(slots), Arc::default()))
    }

    #[tokio::test]
    async fn a_dead_engine_fails_health_only_if_it_is_local() {
        for is_local in [true, false] {
            let settings = PoolSettings {
                host: None,
                max_concurrent: None,
                probe_every: Duration::from_secs(1),
                is_local,
            };
            let pool = Pool::new("a", settings, Box::new(|_| Arc::new(Dead)), Arc::default(), None);
            pool.start().await;
            assert_eq!(pool.local_health().await.is_err(), is_local);
        }
    }
}
