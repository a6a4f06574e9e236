//! Builds a router from a config: downloads and loads what it names, and keeps what a reload has not changed.

mod routes;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use futures::future::join_all;
use roundhouse_router::{Pool, Router};
use tokio::task::spawn_blocking;

pub use self::routes::model_folders;
use crate::config::Config;
use crate::drivers::{DeviceUse, DevicesInUse, OpenedBackend};
use crate::memory::with_memory_returned;

/// A loaded config: its router, and what the next reload needs to tell which parts it can keep.
pub struct Deployment {
    pub router: Arc<Router>,
    /// The model's folder or file, for each backend that runs in this process.
    folders: BTreeMap<String, PathBuf>,
    /// The config as it was written.
    written: toml::Table,
    /// The config's backends come first, and then those that reloads have replaced or removed. Each of those
    /// holds its device until its last request ends.
    devices: Vec<(Weak<Pool>, DeviceUse)>,
}

impl Deployment {
    /// Loads all that the config names, and probes each engine once. What `old` has under the same settings is
    /// kept, with its requests, its health and its caches. `old` notices nothing until the router is activated.
    pub async fn load(config: &Config, old: Option<&Self>, in_use: DevicesInUse) -> Result<Self> {
        let discovered = match &config.engine {
            Some(engine) => Some(engine.discover().await?),
            None => None,
        };
        let config = discovered.as_ref().unwrap_or(config);
        let unchanged = |table: &str, name: &str| old.filter(|old| old.has_same_entry(config, table, name));
        let mut router = Router::empty(old.map(|old| &*old.router));

        let mut folders = BTreeMap::new();
        for (name, driver) in &config.backends {
            let folder = match unchanged("backends", name) {
                Some(old) => {
                    router.pools.insert(name.clone(), old.router.pools[name].clone());
                    old.folders.get(name).cloned()
                }
                None => {
                    driver.fetch(&config.folder, routes::settings_for_own_tokenizer(config, name)).await?
                }
            };
            if let Some(folder) = folder {
                folders.insert(name.clone(), folder);
            }
        }

        let mut models = BTreeMap::new();
        for (name, entry) in &config.models {
            let entry = entry.get_ref();
            let keeps_backends = entry.all_backends().all(|name| router.pools.contains_key(name.get_ref()));
            if keeps_backends && let Some(old) = unchanged("models", name) {
                router.routes.insert(name.clone(), old.router.routes[name].clone());
            } else {
                let loaded = routes::load_models(config, entry, &folders).await;
                models.insert(name, loaded.with_context(|| format!("model `{name}`"))?);
            }
        }

        let mut devices = old.map(|old| old.devices.clone()).unwrap_or_default();
        let mut new_pools = Vec::new();
        for (name, opened) in open_missing_backends(config, &router, &folders, in_use).await? {
            let replaced = old.and_then(|old| old.router.pools.get(&name)).map(Arc::as_ref);
            let pool = router.add_pool(&name, opened.settings, opened.factory, replaced);
            if let Some(device) = opened.device {
                devices.push((Arc::downgrade(&pool), device));
            }
            new_pools.push(pool);
        }
        join_all(new_pools.iter().map(Pool::start)).await;
        devices.retain(|(pool, _)| pool.strong_count() > 0);
        devices.sort_by_key(|(pool, _)| {
            let place = router.pools.values().position(|current| Arc::as_ptr(current) == pool.as_ptr());
            place.unwrap_or(usize::MAX)
        });

        for (name, models) in models {
            routes::log_formats(name, &router.pools, &models);
            let mut route = routes::route(config.models[name].get_ref(), &router.pools, &models);
            if let Some(old) = unchanged("models", name) {
                route.keep_trials(&old.router.routes[name]);
            }
            router.routes.insert(name.clone(), Arc::new(route));
        }
        Ok(Self { router: Arc::new(router), folders, written: config.written.clone(), devices })
    }

    /// The devices of the config's backends, and of those that still finish requests from before a reload.
    pub fn devices(&self) -> Vec<DeviceUse> {
        let living = self.devices.iter().filter(|(pool, _)| pool.strong_count() > 0);
        living.map(|(_, device)| device.clone()).collect()
    }

    fn has_same_entry(&self, config: &Config, table: &str, name: &str) -> bool {
        let [ours, theirs] = [&self.written, &config.written].map(|written| written.get(table)?.get(name));
        ours == theirs
    }
}

/// Opens the backends that `router` lacks. This comes after the tokenizers, and takes one backend at a time,
/// so that each sees the memory that the others have left.
async fn open_missing_backends(
    config: &Config,
    router: &Router,
    folders: &BTreeMap<String, PathBuf>,
    #[cfg_attr(not(feature = "native"), expect(unused_variables))] in_use: DevicesInUse,
) -> Result<Vec<(String, OpenedBackend)>> {
    let mut missing = config.backends.clone();
    #[cfg(feature = "native")]
    crate::drivers::keep_devices(&mut missing, folders, &in_use);
    missing.retain(|name, _| !router.pools.contains_key(name));
    let base = config.folder.clone();
    let folders = folders.clone();
    spawn_blocking(move || {
        let mut backends = Vec::new();
        for (name, driver) in missing {
            let folder = folders.get(&name).map(PathBuf::as_path);
            let opened = with_memory_returned(|| driver.open(&name, &base, folder));
            let opened = opened.with_context(|| format!("backend `{name}`"))?;
            backends.push((name, opened));
        }
        Ok(backends)
    })
    .await?
}
