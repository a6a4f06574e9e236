//! Turns a model's entry in the config into a route, with a tokenizer and a template for each backend.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use roundhouse_adapt::{Model, Settings};
use roundhouse_router::{Canary, Pool, RetryLimits, Route, RouteSettings, Target};
use tokio::task::spawn_blocking;
use toml::Spanned;

use crate::config::{Config, ModelEntry};
use crate::drivers::load_model;
use crate::hub::Source;
use crate::memory::with_memory_returned;

const DEFAULT_RETRIES: u32 = 2;
const DEFAULT_MAX_ERROR_RATE: f64 = 0.05;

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
        let tokenizer = if follows { shared } else { own.get(name.get_ref()).or(shared) };
        (name.get_ref(), tokenizer)
    })
}

/// The settings of some model that takes its tokenizer from this backend's files, if one does.
pub(super) fn settings_for_own_tokenizer(config: &Config, backend: &str) -> Option<Settings> {
    let mut entries = config.models.values().map(Spanned::get_ref);
    let entry = entries.find(|entry| {
        entry.tokenizer.is_none() && entry.backends.iter().any(|name| name.get_ref() == backend)
    })?;
    Some(entry.settings(&config.folder))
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
    let mut models = BTreeMap::new();
    let mut loaded = BTreeMap::<Option<PathBuf>, Arc<Model>>::new();
    for (name, folder) in model_folders(entry, given.as_ref(), own) {
        let identity = folder.map(|folder| folder.canonicalize()).transpose()?;
        if !loaded.contains_key(&identity) {
            let folder = folder.cloned();
            let settings = entry.settings(&config.folder);
            let model =
                spawn_blocking(move || with_memory_returned(|| load_model(folder.as_deref(), settings)))
                    .await??;
            loaded.insert(identity.clone(), Arc::new(model));
        }
        models.insert(name.clone(), loaded[&identity].clone());
    }
    Ok(models)
}

/// Logs how the model `name` writes calls and reasoning, and who parses them on each of its backends.
pub(super) fn log_formats(
    name: &str,
    pools: &BTreeMap<String, Arc<Pool>>,
    models: &BTreeMap<String, Arc<Model>>,
) {
    for (backend, model) in models {
        let endpoints = pools[backend].endpoints().unwrap_or_default();
        let capabilities = endpoints.iter().find_map(|endpoint| endpoint.capabilities().ok());
        if let Some(format) = model.describe_format(capabilities.as_deref()) {
            tracing::info!("model `{name}` on `{backend}`: {format}");
        }
    }
}

/// `models` is what [`load_models`] returned.
pub(super) fn route(
    entry: &ModelEntry,
    pools: &BTreeMap<String, Arc<Pool>>,
    models: &BTreeMap<String, Arc<Model>>,
) -> Route {
    let target = |name: &Spanned<String>| {
        let pool = pools[name.get_ref()].clone();
        // A backend that is listed twice has twice the weight.
        let repeats = entry.backends.iter().filter(|other| *other == name).count();
        let weight =
            entry.weights.get(name).map_or(1.0, |weight| weight.get().into()) * repeats.max(1) as f64;
        // A local one shares a `Model` with the others only if its weights are in the tokenizer's folder.
        let has_same_weights = repeats > 0 || entry.same_model.contains(name) || pool.settings.is_local;
        Target::new(pool, models[name.get_ref()].clone(), weight, has_same_weights)
    };
    let mut backends = Vec::new();
    for (index, name) in entry.backends.iter().enumerate() {
        if !entry.backends[..index].contains(name) {
            backends.push(target(name));
        }
    }
    let canary = entry.canary.as_ref().map(|canary| {
        let max_error_rate = canary.max_error_rate.map_or(DEFAULT_MAX_ERROR_RATE, |rate| rate.0);
        (target(&canary.backend), Canary::new(canary.weight.0, max_error_rate))
    });
    let to_the_last_fallback = (entry.backends.len() + entry.fallbacks.len() - 1) as u32;
    Route::new(RouteSettings {
        backends,
        fallbacks: entry.fallbacks.iter().map(target).collect(),
        canary,
        shadow: entry.shadow.as_ref().map(|shadow| (target(&shadow.backend), shadow.share.0)),
        balance: entry.balance.unwrap_or_default(),
        retries: RetryLimits {
            total: entry.retries.unwrap_or(DEFAULT_RETRIES.max(to_the_last_fallback)),
            after_failure: entry.retries.unwrap_or(DEFAULT_RETRIES),
            continuations: entry.continuations.unwrap_or(1),
            are_kept_for_fallbacks: entry.retries.is_none(),
        },
        forward_fields: entry.forward_fields.clone(),
    })
}
