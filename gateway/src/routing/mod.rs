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
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use futures::future::join_all;
use roundhouse_api::{Ask, Error, ErrorKind, Reply, Request};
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

pub struct Router {
    pub pools: BTreeMap<String, Arc<Pool>>,
    pub routes: BTreeMap<String, Arc<Route>>,
    pub counters: Counters,
    seats: Arc<Seats>,
    /// Fires when an engine comes, goes or changes, so that waiting requests look again.
    changed: Arc<Notify>,
}

impl Router {
    /// Downloads and loads all that the config names, and probes each engine once.
    pub async fn load(config: &Config) -> Result<Self> {
        let found = match &config.engine {
            Some(engine) => Some(engine.discover().await?),
            None => None,
        };
        let max_queued_bytes = config.max_queued_bytes.get();
        let config = found.as_ref().unwrap_or(config);
        let mut folders = BTreeMap::new();
        for (name, driver) in &config.backends {
            folders.extend(driver.fetch(&config.folder).await?.map(|folder| (name.clone(), folder)));
        }
        let (drivers, own_folders, base) = (config.backends.clone(), folders.clone(), config.folder.clone());
        // One after the other, so that each sees the memory that the others have left.
        let opened = spawn_blocking(move || {
            let open = drivers.into_iter().map(|(name, driver)| {
                let opened = driver.open(&base, own_folders.get(&name).map(PathBuf::as_path));
                Ok((opened.with_context(|| format!("backend `{name}`"))?, name))
            });
            open.collect::<Result<Vec<_>>>()
        });
        let mut models = BTreeMap::new();
        for (name, entry) in &config.models {
            let loaded = route::load_models(config, entry.get_ref(), &folders).await;
            models.insert(name, loaded.with_context(|| format!("model `{name}`"))?);
        }

        let (changed, lines) = (Arc::<Notify>::default(), lines(config));
        let pool = |((settings, opener), name): (_, String)| {
            (name.clone(), Pool::new(&name, lines[&*name], settings, opener, changed.clone()))
        };
        let pools = BTreeMap::from_iter(opened.await??.into_iter().map(pool));
        join_all(pools.values().map(Pool::start)).await;
        let route = |(name, models): (&String, _)| {
            (name.clone(), Arc::new(Route::new(config.models[name].get_ref(), &pools, models)))
        };
        let routes = models.into_iter().map(route).collect();
        let seats = Arc::new(Seats::new(lines.values().max().map_or(0, |last| last + 1), max_queued_bytes));
        Ok(Self { pools, routes, counters: Counters::new(), seats, changed })
    }

    /// Their weights and their places in the queue.
    pub fn set_tenants(&self, tenants: &[Tenant]) {
        self.seats.set_tenants(tenants);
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
    pub async fn serve(self: Arc<Self>, request: Request) -> Result<Reply, Error> {
        let unrouted = || Error::new(ErrorKind::Internal, "the model has no backend");
        let route = self.routes.get(&request.model).ok_or_else(unrouted)?.clone();
        if let Ask::Tokenize { .. } = request.ask {
            return route.tokenize(request).await;
        }
        let mut journey = Journey::new(self.clone(), route.clone(), Arc::new(request), false);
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
fn lines(config: &Config) -> BTreeMap<&str, usize> {
    let mut lines = BTreeMap::from_iter(config.backends.keys().map(String::as_str).zip(0..));
    for entry in config.models.values() {
        let joined =
            Vec::from_iter(entry.get_ref().all_backends().map(|name| lines[name.get_ref().as_str()]));
        lines.values_mut().filter(|line| joined.contains(line)).for_each(|line| *line = joined[0]);
    }
    lines
}

/// No lock here is held over anything that could leave its data half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
