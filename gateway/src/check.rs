//! `roundhouse check`: what is wrong with a config, without serving it or loading a model.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use roundhouse_adapt::Model;

use crate::config::{Config, ModelEntry};
use crate::drivers::Driver;
use crate::hub::Source;

pub async fn check(path: &Path) -> Result<()> {
    let config = Config::read(path)?;
    for (name, model) in &config.models {
        check_model(&config, model.get_ref()).with_context(|| format!("model `{name}`"))?;
    }
    println!("{} is valid", path.display());
    if config.tenants.is_empty() && !config.listen.0.ip().is_loopback() {
        println!("warning: there are no tenants, so {} is served only with --no-auth", config.listen.0);
    }

    let mut failures = 0;
    for (name, driver) in &config.backends {
        match describe(&config, name, driver).await {
            Ok(state) => println!("backend `{name}`: {state}"),
            Err(error) => {
                println!("backend `{name}`: {error:#}");
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} backends cannot serve", config.backends.len());
    Ok(())
}

/// Loads the tokenizers and templates that are in folders.
fn check_model(config: &Config, entry: &ModelEntry) -> Result<()> {
    let template = entry.chat_template.as_ref().map(|file| config.folder.join(&file.0));
    if let Some(template) = &template {
        ensure!(template.is_file(), "{} does not exist", template.display());
    }
    let given = entry.tokenizer.as_ref().map(|name| Source::find(&name.0, &config.folder));
    let own = entry.backends.iter().filter(|_| entry.tokenizer.is_none()).chain(&entry.fallbacks);
    let own = own.filter_map(|name| config.backends[name.get_ref()].source(&config.folder).transpose());
    for source in given.into_iter().chain(own) {
        if let Source::Folder(folder) = source? {
            Model::load(&folder, template.as_deref(), entry.defaults.unwrap_or_default())?;
        }
    }
    Ok(())
}

async fn describe(config: &Config, name: &str, driver: &Driver) -> Result<String> {
    match driver.source(&config.folder)? {
        Some(Source::Hub { id, .. }) => {
            return driver.check(None).map(|()| format!("will load {id} from the hub or its cache"));
        }
        Some(Source::Folder(folder)) => {
            return driver.check(Some(&folder)).map(|()| format!("will load {}", folder.display()));
        }
        None => {}
    }
    let status = driver.clone().open(None)?.probe().await?;
    let mut state = format!("answers, with a context of {} tokens", status.context);
    if !status.features.cache_salt && cache_groups(config, name) > 1 {
        state += &format!(
            "\nwarning: `{name}` takes no cache salt, so tenants share its prefix cache, and one can tell from \
             cached tokens or timing how another's prompt began"
        );
    }
    Ok(state)
}

/// How many groups of tenants that should share no cache can reach a backend.
fn cache_groups(config: &Config, backend: &str) -> usize {
    let uses_it = |model: &String| {
        let entry = config.models[model].get_ref();
        entry.backends.iter().chain(&entry.fallbacks).any(|name| name.get_ref() == backend)
    };
    let all = Vec::from_iter(config.models.keys().cloned());
    let tenants = config
        .tenants()
        .into_iter()
        .filter(|tenant| tenant.models.as_ref().unwrap_or(&all).iter().any(uses_it));
    tenants.map(|tenant| tenant.cache_salt()).collect::<HashSet<_>>().len()
}
