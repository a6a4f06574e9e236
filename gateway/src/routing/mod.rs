//! Which engine serves a request.
//!
//! A model's [`Route`] names backends. Each is a [`Pool`] of one engine or more, its [`Member`]s. A request's
//! journey finds the members that can serve it, waits for a seat on one, and moves on if that one fails.

mod affinity;
mod balance;
mod canary;
mod counters;
mod health;
mod journey;
mod member;
mod pool;
mod route;
mod seats;
mod shadow;
mod shortlist;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::{Context, Result};
use futures::future::join_all;
use roundhouse_api::{Error, ErrorKind, Reply, Request, RequestKind};
use roundhouse_policies::Tenant;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

pub use self::balance::Balance;
use self::counters::Counters;
use self::journey::Journey;
pub use self::member::Member;
pub use self::pool::{Opener, Pool, PoolSettings};
pub use self::route::{Route, model_folders};
use self::seats::Seats;
use crate::config::Config;
use crate::drivers::{DeviceUse, DevicesInUse};
use crate::memory::leanly;

/// The backend of a request's latest attempt.
pub type Whereabouts = Arc<Mutex<Option<Arc<str>>>>;

pub struct Router {
    pub pools: BTreeMap<String, Arc<Pool>>,
    pub routes: BTreeMap<String, Arc<Route>>,
    pub counters: Arc<Counters>,
    seats: Arc<Seats>,
    /// Fires when an engine comes, goes or changes, so that waiting requests look again.
    changed: Arc<Notify>,
    /// For each backend, the queue that its requests are to wait in, and a local one's model.
    lines: BTreeMap<String, usize>,
    folders: BTreeMap<String, PathBuf>,
    written: toml::Table,
    /// Backends that reloads have replaced or removed. Each holds its device until its last request ends.
    retired: Vec<Weak<Pool>>,
}

impl Router {
    /// Downloads and loads all that the config names, and probes each engine once. What `old` has under the same
    /// settings is kept, with its requests, its health and its caches. Until [`Self::take_over`], `old` notices nothing.
    pub async fn load(config: &Config, old: Option<&Self>, in_use: DevicesInUse) -> Result<Self> {
        let found = match &config.engine {
            Some(engine) => Some(engine.discover().await?),
            None => None,
        };
        let config = found.as_ref().unwrap_or(config);
        let unchanged = |kind: &str, name: &str| {
            let [theirs, ours] = [&old?.written, &config.written].map(|written| written.get(kind)?.get(name));
            old.filter(|_| theirs == ours)
        };
        let (mut pools, mut folders, mut drivers) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        for (name, driver) in &config.backends {
            let folder = match unchanged("backends", name) {
                Some(old) => {
                    pools.insert(name.clone(), old.pools[name].clone());
                    old.folders.get(name).cloned()
                }
                None => {
                    let folder = driver.fetch(&config.folder).await?;
                    drivers.push((name.clone(), driver.clone(), folder.clone()));
                    folder
                }
            };
            folders.extend(folder.map(|folder| (name.clone(), folder)));
        }
        let (mut routes, mut models) = (BTreeMap::new(), BTreeMap::new());
        for (name, entry) in config.models.iter().map(|(name, entry)| (name, entry.get_ref())) {
            let is_intact = entry.all_backends().all(|backend| pools.contains_key(backend.get_ref()));
            if let Some(old) = unchanged("models", name).filter(|_| is_intact) {
                routes.insert(name.clone(), old.routes[name].clone());
                continue;
            }
            let loaded = route::load_models(config, entry, &folders).await;
            models.insert(name, loaded.with_context(|| format!("model `{name}`"))?);
        }
        let claims = folders.iter().filter_map(|(name, folder)| config.backends[name].claim(name, folder));
        let previous_devices = in_use.hand_down(claims);
        let base = config.folder.clone();
        // After the tokenizers and one after the other, so that each sees the memory that the others have left.
        let opened = spawn_blocking(move || {
            let open = drivers.into_iter().map(|(name, driver, folder)| {
                let previous_device = previous_devices.get(&name).copied();
                let opened = leanly(|| driver.open(&name, &base, folder.as_deref(), previous_device));
                Ok((opened.with_context(|| format!("backend `{name}`"))?, name))
            });
            open.collect::<Result<Vec<_>>>()
        });

        let lasting = old.map(|old| (old.counters.clone(), old.seats.clone(), old.changed.clone()));
        let (counters, seats, changed) =
            lasting.unwrap_or_else(|| (Counters::new().into(), Arc::default(), Arc::default()));
        let pool = |((settings, opener), name): (_, String)| {
            let predecessor = old.and_then(|old| old.pools.get(&name));
            Pool::new(&name, settings, opener, changed.clone(), predecessor.map(|pool| &**pool))
        };
        let new = Vec::from_iter(opened.await??.into_iter().map(pool));
        join_all(new.iter().map(Pool::start)).await;
        pools.extend(new.into_iter().map(|pool| (pool.name.to_string(), pool)));
        for (name, models) in models {
            let mut route = Route::new(config.models[name].get_ref(), &pools, models);
            if let Some(old) = unchanged("models", name) {
                route.keep_trial(&old.routes[name]);
            }
            routes.insert(name.clone(), route.into());
        }
        let is_kept = |pool: &Arc<Pool>| pools.values().any(|kept| Arc::ptr_eq(kept, pool));
        let retired = old.into_iter().flat_map(Self::living_pools).filter(|pool| !is_kept(pool));
        let retired = retired.map(|pool| Arc::downgrade(&pool)).collect();
        Ok(Self {
            pools,
            routes,
            counters,
            seats,
            changed,
            lines: lines(config),
            folders,
            written: config.written.clone(),
            retired,
        })
    }

    /// The config's backends, then those that still finish requests from before a reload.
    fn living_pools(&self) -> impl Iterator<Item = Arc<Pool>> {
        self.pools.values().cloned().chain(self.retired.iter().filter_map(Weak::upgrade))
    }

    pub fn devices(&self) -> Vec<DeviceUse> {
        self.living_pools().filter_map(|pool| pool.settings.device.clone()).collect()
    }

    /// Gives the queue these tenants' weights and this config's lines. Waiting requests then find their new ones.
    pub fn take_over(&self, tenants: &[Tenant], max_queued_bytes: usize) {
        self.seats.configure(self.lines.len(), max_queued_bytes, tenants);
        self.pools.iter().for_each(|(name, pool)| pool.line.store(self.lines[name], SeqCst));
        self.changed.notify_waiters();
    }

    /// Fails if an engine in this process has died, which only a restart mends. A remote one that is
    /// down is no reason to restart the gateway.
    pub async fn health(&self) -> Result<(), Error> {
        for pool in self.pools.values() {
            pool.local_health().await?;
        }
        Ok(())
    }

    /// Returns once an engine has accepted the request.
    pub async fn serve(self: Arc<Self>, request: Request, whereabouts: Whereabouts) -> Result<Reply, Error> {
        let unrouted = || Error::new(ErrorKind::Internal, "the model has no backend");
        let route = self.routes.get(&request.model).ok_or_else(unrouted)?.clone();
        if let RequestKind::Tokenize { .. } = request.kind {
            return route.tokenize(request).await;
        }
        let mut journey = Journey::new(self.clone(), route.clone(), Arc::new(request), false);
        journey.whereabouts = Some(whereabouts);
        let placed = journey.place(None).await?;
        let mirror = shadow::Mirror::start(&self, &route, &journey);
        let reply = journey.reply(placed);
        Ok(match mirror {
            Some(mirror) => mirror.watch(reply),
            None => reply,
        })
    }
}

/// Numbers each group of backends that models connect. Tenants compete only within one.
fn lines(config: &Config) -> BTreeMap<String, usize> {
    let mut lines = BTreeMap::from_iter(config.backends.keys().cloned().zip(0..));
    for entry in config.models.values() {
        let joined =
            Vec::from_iter(entry.get_ref().all_backends().map(|name| lines[name.get_ref().as_str()]));
        lines.values_mut().filter(|line| joined.contains(line)).for_each(|line| *line = joined[0]);
    }
    lines
}

/// No lock here is held over anything that could leave its data half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
