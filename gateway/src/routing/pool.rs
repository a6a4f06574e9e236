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

use super::{Member, lock};
use crate::drivers::DeviceUse;

const MAX_MEMBERS: usize = 1024;

/// Makes the backend for one address of a pool, or for its only engine.
pub type Opener = Box<dyn Fn(Option<SocketAddr>) -> Arc<dyn Backend> + Send + Sync>;

pub struct PoolSettings {
    /// The host name and port, if each of the name's addresses is an engine.
    pub name: Option<(String, u16)>,
    pub max_concurrent: Option<usize>,
    pub probe_every: Duration,
    /// It runs in this process, brings its own tokenizer, and is part of `/health`.
    pub is_local: bool,
    /// The device that its successor has to keep to.
    pub device: Option<DeviceUse>,
}

pub struct Pool {
    pub name: Arc<str>,
    /// Which queue its requests wait in.
    pub(super) line: Arc<AtomicUsize>,
    is_drained: Arc<AtomicBool>,
    pub settings: PoolSettings,
    open: Opener,
    /// An error only until the name first resolves.
    members: Mutex<Result<Arc<[Arc<Member>]>, Error>>,
    changed: Arc<Notify>,
    /// The address, the id and the seats of each of its predecessor's members.
    inherited: Vec<(Option<SocketAddr>, u64, Arc<AtomicUsize>)>,
}

impl Pool {
    /// `predecessor` is the one of this name that a reload replaces. What is drained stays so, and its open
    /// requests keep their seats.
    pub fn new(
        name: &str,
        settings: PoolSettings,
        open: Opener,
        changed: Arc<Notify>,
        predecessor: Option<&Self>,
    ) -> Arc<Self> {
        let (line, is_drained) =
            predecessor.map(|old| (old.line.clone(), old.is_drained.clone())).unwrap_or_default();
        let members =
            Mutex::new(Err(Error::new(ErrorKind::Unreachable, "the engine's host name has no address")));
        let earlier = predecessor.and_then(|old| old.members().ok()).unwrap_or_default();
        let inherited = earlier.iter().map(|old| (old.address, old.id, old.seated.clone())).collect();
        Arc::new(Self { name: name.into(), line, is_drained, settings, open, members, changed, inherited })
    }

    /// While it is drained, it finishes its requests and gets no more.
    pub fn drain(&self, is_on: bool) {
        self.is_drained.store(is_on, SeqCst);
        self.changed.notify_waiters();
    }

    pub fn is_drained(&self) -> bool {
        self.is_drained.load(SeqCst)
    }

    pub fn members(&self) -> Result<Arc<[Arc<Member>]>, Error> {
        lock(&self.members).clone()
    }

    /// Finds the engines and probes each once, then goes on doing both for as long as the pool lives.
    pub async fn start(self: &Arc<Self>) {
        self.resolve().await;
        let (pool, every) = (Arc::downgrade(self), self.settings.probe_every);
        if self.settings.name.is_some() {
            tokio::spawn(async move {
                while let ((), Some(pool)) = (sleep(every).await, pool.upgrade()) {
                    pool.resolve().await;
                }
            });
        }
    }

    /// A member that has gone finishes its requests, and gets no more.
    async fn resolve(&self) {
        let addresses = match &self.settings.name {
            Some(name) => Vec::from_iter(look_up(name.clone()).await.into_iter().map(Some)),
            None => vec![None],
        };
        let old = self.members().unwrap_or_default();
        // A name server's failure is no reason to drop engines that work. Probes find those that do not.
        if addresses.is_empty() || addresses.iter().eq(old.iter().map(|member| &member.address)) {
            return;
        }
        let mut new = Vec::new();
        let member = |address| {
            old.iter().find(|member| member.address == address).cloned().unwrap_or_else(|| {
                let (backend, seats) = ((self.open)(address), self.settings.max_concurrent);
                let mut member = Member::new(
                    self.name.clone(),
                    address,
                    backend,
                    self.line.clone(),
                    seats,
                    self.changed.clone(),
                );
                if let Some((_, id, seated)) = self.inherited.iter().find(|old| old.0 == address) {
                    (member.id, member.seated) = (*id, seated.clone());
                }
                let member = Arc::new(member);
                new.push(member.clone());
                member
            })
        };
        let members = Arc::<[_]>::from_iter(addresses.into_iter().map(member));
        if self.settings.name.is_some() {
            tracing::info!(backend = &*self.name, addresses = members.len(), "its host name has resolved");
        }
        // The old ones serve until the new have been asked, in case all are replaced at once.
        join_all(new.iter().map(|member| member.probe())).await;
        *lock(&self.members) = Ok(members);
        self.changed.notify_waiters();
        new.iter().for_each(|member| self.watch(member));
    }

    /// Each has its own task, so that one which hangs delays no other's probes.
    fn watch(&self, member: &Arc<Member>) {
        let every = self.settings.probe_every;
        let wait = move |member: &Member| {
            if member.capabilities().is_ok() { every } else { every.min(Duration::from_secs(1)) }
        };
        let (mut next, member) = (wait(member), Arc::downgrade(member));
        tokio::spawn(async move {
            while let ((), Some(member)) = (sleep(next).await, member.upgrade()) {
                let _ = member.probe().await;
                next = wait(&member);
            }
        });
    }

    pub(super) async fn local_health(&self) -> Result<(), Error> {
        for member in
            self.members().iter().filter(|_| self.settings.is_local).flat_map(|members| members.iter())
        {
            member.backend.probe().await?;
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
    found.into_iter().filter(|address| address.is_ipv4() == has_v4).take(MAX_MEMBERS).collect()
}

#[cfg(test)]
pub(super) mod tests {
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

    pub fn member(seats: usize) -> Arc<Member> {
        Arc::new(Member::new("a".into(), None, Arc::new(Dead), Arc::default(), Some(seats), Arc::default()))
    }

    /// C22
    #[tokio::test]
    async fn a_dead_engine_fails_health_only_if_it_is_local() {
        for is_local in [true, false] {
            let settings = PoolSettings {
                name: None,
                max_concurrent: None,
                probe_every: Duration::from_secs(1),
                is_local,
                device: None,
            };
            let pool = Pool::new("a", settings, Box::new(|_| Arc::new(Dead)), Arc::default(), None);
            pool.start().await;
            assert_eq!(pool.local_health().await.is_err(), is_local);
        }
    }
}
