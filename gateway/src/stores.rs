//! Chooses where keys and usage are kept, when the config does not say or its folder cannot be written.

use std::fs::File;
use std::io::Write;

use anyhow::{Result, bail};
use roundhouse_policies::StoreUrl;
use roundhouse_server::StoreSettings;

use crate::config::{Config, read_stored_tenant};

const DEFAULT_STORE: &str = "roundhouse.db";

/// The store that this process began with. A reload cannot change it.
pub struct StoreChoice {
    /// Why the store is in memory, although the config did not ask for that.
    unwritable: Option<String>,
}

impl StoreChoice {
    pub fn new(config: &Config) -> Result<Self> {
        let choice = Self { unwritable: unwritable_default(config) };
        choice.check(config)?;
        if let Some(why) = &choice.unwritable {
            tracing::warn!("{why}; until `store` is set, usage and stored keys are only in memory");
        }
        Ok(choice)
    }

    /// Refuses tenants whose usage a restart would forget, unless the config asked for a store in memory.
    pub fn check(&self, config: &Config) -> Result<()> {
        if let Some(why) = &self.unwritable
            && config.requires_keys()
        {
            bail!("{why}; tenants need a `store`, such as \"sqlite:///var/lib/roundhouse/roundhouse.db\"");
        }
        Ok(())
    }

    pub fn settings(&self, config: &Config) -> StoreSettings {
        StoreSettings {
            store: if self.unwritable.is_some() { StoreUrl::Memory } else { store_url(config) },
            limits: config.limits.clone().unwrap_or_default().within(&config.folder),
            on_outage: config.on_store_outage.unwrap_or_default(),
            usage_retention_days: config.usage_retention_days.get(),
            read_tenant: read_stored_tenant,
        }
    }
}

pub fn store_url(config: &Config) -> StoreUrl {
    let default =
        if config.file.is_some() { StoreUrl::Sqlite(DEFAULT_STORE.into()) } else { StoreUrl::Memory };
    config.store.clone().unwrap_or(default).within(&config.folder)
}

/// A config that has no tenants and names no store is served from a read-only or full folder too.
fn unwritable_default(config: &Config) -> Option<String> {
    let (StoreUrl::Sqlite(path), None) = (store_url(config), &config.store) else { return None };
    let write = || {
        // SQLite keeps its log beside the file.
        tempfile::tempfile_in(std::path::absolute(&path)?.with_file_name(""))?.write_all(&[0; 256 << 10])?;
        File::options().append(true).create(true).open(&path)
    };
    write().err().map(|error| format!("cannot write {}: {error}", path.display()))
}
