//! Which backend serves a request.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use futures::future::join_all;
use roundhouse_adapt::Model;
use roundhouse_api::{Backend, Error, ErrorKind, Reply, Request, Status};
use tokio::task::spawn_blocking;

use crate::config::{Config, ModelEntry};
use crate::hub::Source;

pub struct Engine {
    pub name: Arc<str>,
    pub backend: Arc<dyn Backend>,
    pub is_local: bool,
}

pub struct Router {
    pub engines: BTreeMap<String, Engine>,
    pub routes: BTreeMap<String, Route>,
}

pub struct Route {
    /// Engines by name, each with the tokenizer and template that go with it: first those that share
    /// the load, then the fallbacks.
    targets: Vec<(String, Arc<Model>)>,
    sharing: usize,
    turn: AtomicUsize,
    pub forward_fields: Vec<String>,
}

impl Router {
    /// Downloads and loads all that the config names.
    pub async fn load(config: &Config) -> Result<Self> {
        let mut folders = BTreeMap::new();
        for (name, driver) in &config.backends {
            folders.extend(driver.fetch(&config.folder).await?.map(|folder| (name.clone(), folder)));
        }
        let (drivers, model_folders) = (config.backends.clone(), folders.clone());
        // One after the other, so that each sees the memory that the others have left.
        let engines = spawn_blocking(move || {
            let open = drivers.into_iter().map(|(name, driver)| {
                let is_local = driver.is_local();
                let backend = driver.open(model_folders.get(&name).map(PathBuf::as_path));
                let backend = backend.with_context(|| format!("backend `{name}`"))?;
                Ok((name.clone(), Engine { name: name.into(), backend, is_local }))
            });
            open.collect::<Result<_>>()
        });
        let mut routes = BTreeMap::new();
        for (name, entry) in &config.models {
            let route = Route::load(config, entry.get_ref(), &folders).await;
            routes.insert(name.clone(), route.with_context(|| format!("model `{name}`"))?);
        }
        let router = Self { engines: engines.await??, routes };
        for (engine, status) in router.probe().await {
            status.err().inspect(|error| tracing::warn!(backend = &*engine.name, "{error}"));
        }
        Ok(router)
    }

    pub async fn probe(&self) -> Vec<(&Engine, Result<Status, Error>)> {
        join_all(self.engines.values().map(async |engine| (engine, engine.backend.probe().await))).await
    }

    /// Fails if an engine in this process has died, which only a restart mends. A remote one that is
    /// down is no reason to restart the gateway.
    pub async fn health(&self) -> Result<(), Error> {
        for engine in self.engines.values().filter(|engine| engine.is_local) {
            engine.backend.probe().await?;
        }
        Ok(())
    }

    /// Tries the model's backends, starting with the one whose turn it is, then its fallbacks.
    pub async fn serve(self: Arc<Self>, request: Request) -> Result<Reply, Error> {
        let unrouted = || Error::new(ErrorKind::Internal, "the model has no backend");
        let route = self.routes.get(&request.model).ok_or_else(unrouted)?;
        let first = route.turn.fetch_add(1, Ordering::Relaxed) % route.sharing;
        let (request, mut failure) = (Arc::new(request), None::<Error>);
        for index in (first..route.sharing).chain(0..first).chain(route.sharing..route.targets.len()) {
            let (name, model) = &route.targets[index];
            if request.barred_backends.contains(name) {
                continue;
            }
            let engine = &self.engines[name];
            let error = match model.clone().serve(engine.backend.clone(), request.clone()).await {
                Ok(events) => {
                    let backend = engine.name.clone();
                    let events =
                        events.inspect_err(move |error| tracing::warn!(backend = &*backend, "{error}"));
                    return Ok(Reply { backend: engine.name.clone(), events: Box::pin(events) });
                }
                Err(error) if error.kind.is_backend_specific() => error,
                Err(error) => return Err(error),
            };
            if !error.kind.is_callers_fault() {
                tracing::warn!(backend = name, "{error}");
            }
            // A backend that is only down or busy might have served what another refuses.
            if failure
                .as_ref()
                .is_none_or(|earlier| earlier.kind.is_callers_fault() && !error.kind.is_callers_fault())
            {
                failure = Some(error);
            }
        }
        Err(failure.unwrap_or_else(unrouted))
    }
}

impl Route {
    /// `folders` has the model of each local backend.
    async fn load(config: &Config, entry: &ModelEntry, folders: &BTreeMap<String, PathBuf>) -> Result<Self> {
        let tokenizer = match &entry.tokenizer {
            Some(name) => Some(Source::find(&name.0, &config.folder)?.tokenizer().await?),
            None => None,
        };
        let shared =
            tokenizer.as_ref().or_else(|| entry.backends.iter().find_map(|name| folders.get(name.get_ref())));
        let defaults = entry.defaults.unwrap_or_default();

        let (mut targets, mut loaded) = (Vec::new(), BTreeMap::<&PathBuf, Arc<Model>>::new());
        for (index, name) in
            entry.backends.iter().chain(&entry.fallbacks).map(|name| name.get_ref()).enumerate()
        {
            // A local fallback may be another model, so it keeps its own tokenizer.
            let own = folders.get(name).filter(|_| tokenizer.is_none() || index >= entry.backends.len());
            let folder = own.or(shared).context("it has no tokenizer")?;
            if !loaded.contains_key(folder) {
                let (path, template) =
                    (folder.clone(), entry.chat_template.as_ref().map(|file| config.folder.join(&file.0)));
                let model =
                    spawn_blocking(move || Model::load(&path, template.as_deref(), defaults)).await??;
                loaded.insert(folder, Arc::new(model));
            }
            targets.push((name.clone(), loaded[folder].clone()));
        }
        Ok(Self {
            targets,
            sharing: entry.backends.len(),
            turn: AtomicUsize::new(0),
            forward_fields: entry.forward_fields.clone(),
        })
    }

    pub fn can_chat(&self) -> bool {
        self.targets.iter().any(|(_, model)| model.has_chat_template())
    }
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;
    use roundhouse_api::{Backend, ErrorKind, Generation, Outputs};

    use super::*;

    struct Dead;

    #[async_trait]
    impl Backend for Dead {
        async fn probe(&self) -> Result<Status, Error> {
            Err(Error::new(ErrorKind::Unavailable, "dead"))
        }
        async fn generate(&self, _: Generation) -> Result<Outputs, Error> {
            unreachable!()
        }
    }

    /// C22
    #[tokio::test]
    async fn a_dead_engine_fails_health_only_if_it_is_local() {
        for is_local in [true, false] {
            let engines =
                [("a".into(), Engine { name: "a".into(), backend: Arc::new(Dead), is_local })].into();
            let router = Router { engines, routes: [].into() };
            assert_eq!(router.health().await.is_err(), is_local);
        }
    }
}
