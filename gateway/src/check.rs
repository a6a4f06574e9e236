//! `roundhouse check`: what is wrong with a config, without serving it or loading a model.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use roundhouse_adapt::Model;
use roundhouse_api::{Capabilities, Conversation, Prompt};
use roundhouse_router::{Endpoint, Router};

use crate::config::{Config, ModelEntry};
use crate::deployment::model_folders;
use crate::drivers::{Driver, load_model};
use crate::hub::Source;

/// A model as one backend serves it. `None` if its tokenizer is still to be downloaded.
struct ModelOnBackend<'a> {
    name: &'a str,
    backend: String,
    model: Option<Model>,
}

pub async fn check(path: &Path, is_offline: bool) -> Result<()> {
    let config = Config::read(path)?;
    config.check_keys(config.listen)?;
    let mut served = Vec::new();
    if is_offline {
        println!("{} is valid", path.display());
        return Ok(());
    }
    for (name, entry) in &config.models {
        served.extend(load(&config, name, entry.get_ref()).with_context(|| format!("model `{name}`"))?);
    }
    if let Some(files) = config.tls_files() {
        files.read()?;
    }
    config.trace_settings()?;
    let captures =
        config.tenants.values().filter_map(|tenant| Some(&tenant.get_ref().capture.as_ref()?.file));
    for file in config.audit_log.iter().chain(captures) {
        let path = std::path::absolute(config.folder.join(&file.0))?;
        ensure!(path.parent().is_some_and(Path::is_dir), "the folder of {} does not exist", path.display());
    }
    println!("{} is valid", path.display());
    if !config.requires_keys() && !config.is_managed() && !config.listen.0.ip().is_loopback() {
        println!("warning: there are no tenants, so {} is served only with --no-auth", config.listen.0);
    }

    let mut failures = 0;
    for (name, driver) in &config.backends {
        let served = Vec::from_iter(served.iter().filter(|served| served.backend == *name));
        if let Err(error) = describe(&config, name, driver, &served).await {
            println!("backend `{name}`: {error:#}");
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of {} backends cannot serve", config.backends.len());
    Ok(())
}

/// Loads the tokenizers and templates that are in folders, or in the hub's cache.
fn load<'a>(config: &Config, name: &'a str, entry: &ModelEntry) -> Result<Vec<ModelOnBackend<'a>>> {
    let settings = entry.settings(&config.folder);
    if let Some(template) = &settings.chat_template {
        ensure!(template.is_file(), "{} does not exist", template.display());
    }
    let given = entry.tokenizer.as_ref().map(|name| Source::find(&name.0, &config.folder)).transpose()?;
    let mut own = BTreeMap::new();
    for backend in entry.all_backends().map(|name| name.get_ref()) {
        own.extend(config.backends[backend].source(&config.folder)?.map(|source| (backend.clone(), source)));
    }
    let mut served = Vec::new();
    for (backend, source) in model_folders(entry, given.as_ref(), &own) {
        let folder = source.map(Source::cached_tokenizer).transpose()?.flatten();
        let model =
            (folder.is_some() || source.is_none()).then(|| load_model(folder.as_deref(), settings.clone()));
        served.push(ModelOnBackend { name, backend: backend.clone(), model: model.transpose()? });
    }
    Ok(served)
}

async fn describe(
    config: &Config,
    name: &str,
    driver: &Driver,
    served: &[&ModelOnBackend<'_>],
) -> Result<()> {
    if let Some(what) = driver.check(&config.folder)? {
        println!("backend `{name}`: will load {what}");
        served.iter().for_each(|served| print_format(served, None));
        return Ok(());
    }
    let opened = driver.clone().open(name, &config.folder, None)?;
    let pool = Router::empty(None).add_pool(name, opened.settings, opened.factory, None);
    pool.start().await;
    let endpoints = pool.endpoints()?;
    let up = Vec::from_iter(endpoints.iter().filter(|endpoint| endpoint.answers()));
    let endpoint = up.first().copied().or(endpoints.first()).context("it has no engine")?;
    let capabilities = endpoint.capabilities()?;
    let at = if endpoints.len() > 1 {
        format!(" at {} of its {} addresses", up.len(), endpoints.len())
    } else {
        String::new()
    };
    let context = capabilities
        .context
        .map(|context| format!(", with a context of {context} tokens"))
        .unwrap_or_default();
    println!("backend `{name}`: answers{at}{context}");

    if !capabilities.cache_salt && cache_groups(config, served) > 1 {
        println!(
            "warning: `{name}` takes no cache salt, so a tenant may tell from the timing of a reply how \
             another's prompt began"
        );
    }
    for served in served {
        compare(served, endpoint, &capabilities).await;
        print_format(served, Some(&capabilities));
    }
    Ok(())
}

async fn compare(
    ModelOnBackend { name, backend, model }: &ModelOnBackend<'_>,
    endpoint: &Endpoint,
    capabilities: &Capabilities,
) {
    let Some(model) = model else {
        return println!(
            "  model `{name}`: its tokenizer is not downloaded yet, so templates and defaults were not compared"
        );
    };
    match model.level(&Prompt::Chat(Conversation::default()), capabilities) {
        Ok(level) => println!("  model `{name}`: at {} level", level.name()),
        Err(error) => println!("warning: for the model `{name}` on `{backend}`, {error}"),
    }
    if !model.is_loaded(capabilities) {
        println!("warning: `{backend}` does not have the adapter of the model `{name}`");
    }
    for difference in model.differences(&*endpoint.backend, capabilities).await {
        println!("warning: for the model `{name}`, `{backend}` {difference}");
    }
}

fn print_format(ModelOnBackend { name, model, .. }: &ModelOnBackend, capabilities: Option<&Capabilities>) {
    if let Some(format) = model.as_ref().and_then(|model| model.describe_format(capabilities)) {
        println!("  model `{name}`: {format}");
    }
}

/// How many groups of tenants that should share no cache can reach a backend.
fn cache_groups(config: &Config, served: &[&ModelOnBackend]) -> usize {
    let uses = |models: &Option<Vec<String>>, name: &str| {
        models.as_ref().is_none_or(|models| models.iter().any(|it| it == name))
    };
    let tenants = config
        .tenants()
        .into_iter()
        .filter(|tenant| served.iter().any(|served| uses(&tenant.models, served.name)));
    tenants.map(|tenant| tenant.cache_salt()).collect::<HashSet<_>>().len()
}
