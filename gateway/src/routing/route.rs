//! A model's name, and the backends behind it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use futures::{StreamExt, stream};
use roundhouse_adapt::{Model, ModelFeatures};
use roundhouse_api::{Delays, Error, Event, Prompt, Reply, Request, Task};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::Pool;
use super::balance::{Balance, Balancer};
use super::canary::Canary;
use crate::config::{Config, ModelEntry};
use crate::drivers::load_model;
use crate::hub::Source;
use crate::memory::leanly;

pub struct Route {
    /// Those that share the load.
    pub(super) backends: Vec<Target>,
    pub(super) fallbacks: Vec<Target>,
    pub(super) canary: Option<(Target, Arc<Canary>)>,
    /// With the share of requests that it sees.
    pub(super) shadow: Option<(Target, f64)>,
    pub(super) balancer: Arc<Mutex<Balancer>>,
    pub(super) follows_prefixes: bool,
    pub(super) retries: u32,
    /// Those of them that may follow an engine's failure, which the request itself may have caused.
    pub(super) failures: u32,
    pub(super) continuations: u32,
    pub forward_fields: Vec<String>,
}

/// A backend, with the tokenizer and template that go with it.
#[derive(Clone)]
pub(super) struct Target {
    pub(super) pool: Arc<Pool>,
    pub(super) model: Arc<Model>,
    pub(super) weight: f64,
    /// It is known to run the weights that the model's name stands for. A fallback may run any.
    pub(super) is_the_model: bool,
    /// Whatever a canary refuses, the backends that it is to replace may serve.
    pub(super) is_canary: bool,
}

/// Each backend's tokenizer. `own` has the model of each local backend, and `given` the entry's `tokenizer`.
pub fn model_folders<'a, T>(
    entry: &'a ModelEntry,
    given: Option<&'a T>,
    own: &'a BTreeMap<String, T>,
) -> impl Iterator<Item = (&'a String, Option<&'a T>)> {
    let shared = given.or_else(|| entry.backends.iter().find_map(|name| own.get(name.get_ref())));
    entry.all_backends().map(move |name| {
        // A local fallback may be another model, so it keeps its own tokenizer.
        let follows = shared.is_some() && entry.same_model.contains(name)
            || given.is_some() && entry.backends.contains(name);
        (name.get_ref(), own.get(name.get_ref()).filter(|_| !follows).or(shared))
    })
}

pub(super) async fn load_models(
    config: &Config,
    entry: &ModelEntry,
    own: &BTreeMap<String, PathBuf>,
) -> Result<BTreeMap<String, Arc<Model>>> {
    let given = match &entry.tokenizer {
        Some(name) => Some(Source::find(&name.0, &config.folder)?.tokenizer().await?),
        None => None,
    };
    let (mut models, mut loaded) = (BTreeMap::new(), BTreeMap::<Option<PathBuf>, Arc<Model>>::new());
    for (name, folder) in model_folders(entry, given.as_ref(), own) {
        let identity = folder.map(|folder| folder.canonicalize()).transpose()?;
        if !loaded.contains_key(&identity) {
            let (folder, settings) = (folder.cloned(), entry.settings(&config.folder));
            let model = spawn_blocking(move || leanly(|| load_model(folder.as_deref(), settings))).await??;
            loaded.insert(identity.clone(), Arc::new(model));
        }
        models.insert(name.clone(), loaded[&identity].clone());
    }
    Ok(models)
}

impl Route {
    pub(super) fn new(
        entry: &ModelEntry,
        pools: &BTreeMap<String, Arc<Pool>>,
        models: BTreeMap<String, Arc<Model>>,
    ) -> Self {
        let target = |name: &toml::Spanned<String>| {
            let pool = pools[name.get_ref()].clone();
            let repeats = entry.backends.iter().filter(|other| *other == name).count();
            Target {
                model: models[name.get_ref()].clone(),
                weight: entry.weights.get(name).map_or(1.0, |weight| weight.get().into())
                    * repeats.max(1) as f64,
                // A local one shares a `Model` with the others only if its weights are in the tokenizer's folder.
                is_the_model: repeats > 0 || entry.same_model.contains(name) || pool.settings.is_local,
                is_canary: false,
                pool,
            }
        };
        let sharing = entry
            .backends
            .iter()
            .enumerate()
            .filter(|(index, name)| !entry.backends[..*index].contains(name));
        let balance = entry.balance.unwrap_or_default();
        Self {
            backends: sharing.map(|(_, name)| target(name)).collect(),
            fallbacks: entry.fallbacks.iter().map(target).collect(),
            canary: entry.canary.as_ref().map(|canary| {
                (Target { is_canary: true, ..target(&canary.backend) }, Canary::new(canary).into())
            }),
            shadow: entry.shadow.as_ref().map(|shadow| (target(&shadow.backend), shadow.share.0)),
            balancer: Arc::new(Balancer::new(balance).into()),
            follows_prefixes: balance == Balance::Affinity,
            // Enough to reach the last fallback.
            retries: entry.retries.unwrap_or(2.max(entry.backends.len() + entry.fallbacks.len() - 1) as u32),
            failures: entry.retries.unwrap_or(2),
            continuations: entry.continuations.unwrap_or(1),
            forward_fields: entry.forward_fields.clone(),
        }
    }

    /// After a reload that left the model's entry as it was. A canary that has been withdrawn stays so.
    pub(super) fn keep_trial(&mut self, old: &Self) {
        if let (Some((_, canary)), Some((_, earlier))) = (&mut self.canary, &old.canary) {
            *canary = earlier.clone();
        }
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = &Target> {
        let on_trial =
            self.canary.iter().map(|(target, _)| target).chain(self.shadow.iter().map(|(target, _)| target));
        self.backends.iter().chain(&self.fallbacks).chain(on_trial)
    }

    pub fn uses(&self, backend: &str) -> bool {
        self.targets().any(|target| *target.pool.name == *backend)
    }

    /// For the admin API.
    pub fn describe(&self, name: &str) -> Value {
        let names = |targets: &[Target]| Value::from_iter(targets.iter().map(|target| &*target.pool.name));
        let canary = |(target, canary): &(Target, Arc<Canary>)| json!({"backend": target.pool.name, "weight": canary.weight, "withdrawn": canary.is_withdrawn()});
        json!({
            "name": name, "backends": names(&self.backends), "fallbacks": names(&self.fallbacks),
            "can_chat": self.can_chat() && self.model_features().task.is_none_or(|task| task == Task::Generate),
            "shadow": self.shadow.as_ref().map(|(target, share)| json!({"backend": target.pool.name, "share": share})),
            "canary": self.canary.as_ref().map(canary),
        })
    }

    pub fn can_chat(&self) -> bool {
        self.backends.iter().chain(&self.fallbacks).any(|target| target.model.can_chat())
    }

    /// As the first of its backends that has ever answered has them.
    pub fn model_features(&self) -> ModelFeatures {
        self.model_features_for(&Prompt::Chat(Default::default()))
    }

    /// A prompt with images may go at another level than one without.
    pub fn model_features_for(&self, prompt: &Prompt) -> ModelFeatures {
        let mut offers = self.backends.iter().filter_map(|target| {
            Some((target, target.pool.members().ok()?.iter().find_map(|member| member.capabilities().ok())?))
        });
        let (target, capabilities) = offers.next().unwrap_or_else(|| (&self.backends[0], Arc::default()));
        target.model.model_features(&capabilities, prompt)
    }

    pub fn template(&self) -> Option<&str> {
        self.backends[0].model.template()
    }

    /// With the first backend's tokenizer, and without its engine.
    pub(super) async fn tokenize(&self, request: Request) -> Result<Reply, Error> {
        let Target { model, pool, .. } = &self.backends[0];
        let events = [Event::Tokenized(model.clone().inspect(request.into()).await?.into()), Event::Done];
        Ok(Reply {
            backend: pool.name.clone(),
            events: stream::iter(events.map(Ok)).boxed(),
            delays: Delays::default(),
        })
    }

    /// Whether `target` is known to have the weights of the backends. Another model's vectors would not fit theirs.
    pub(super) fn is_alike(&self, target: &Target) -> bool {
        target.is_the_model && Arc::ptr_eq(&target.model, &self.backends[0].model)
    }

    /// `None` if there is no canary.
    pub fn has_withdrawn_its_canary(&self) -> Option<bool> {
        self.canary.as_ref().map(|(_, canary)| canary.is_withdrawn())
    }
}
