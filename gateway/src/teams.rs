//! What the policies keep: the rules in force, the stores, and the ledger.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use roundhouse_policies::{Budget, Identity, Ledger, Limits, OnOutage, Rulebook, Store, StoreUrl, Tenant};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::config::Config;

const DEFAULT_STORE: &str = "roundhouse.db";
/// How long a stop waits for the limits store, and then for the ledger's.
const LAST_RELEASES: Duration = Duration::from_secs(2);
const LAST_WRITE: Duration = Duration::from_secs(20);

pub struct Teams {
    pub rules: Rulebook,
    pub identity: Identity,
    pub store: Arc<Store>,
    pub limits: Arc<Limits>,
    pub ledger: Arc<Ledger>,
    pub on_outage: OnOutage,
    /// Why the store is in memory, although the config did not ask for that.
    unwritable: Option<String>,
    reloads: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Teams {
    pub async fn open(config: &Config) -> Result<Self> {
        let (rules, on_outage) = (config.rules(), config.on_store_outage.unwrap_or_default());
        let unwritable = unwritable_default(config);
        require_a_store_for_budgets(unwritable.as_deref(), &rules.tenants)?;
        unwritable.iter().for_each(|why| {
            tracing::warn!("{why}; until `store` is set, usage and stored keys are only in memory")
        });
        let store =
            Store::open(&if unwritable.is_some() { StoreUrl::Memory } else { store_url(config) }).await?;
        let (rules, limits) =
            (Rulebook::new(rules), config.limits.clone().unwrap_or_default().within(&config.folder));
        Ok(Self {
            identity: Identity::open(rules.clone(), store.clone(), on_outage)
                .await
                .context("cannot read the keys")?,
            limits: Limits::open(&limits, &store, on_outage).await?,
            ledger: Ledger::open(rules.clone(), store.clone(), on_outage, config.usage_retention_days.get()),
            rules,
            store,
            on_outage,
            unwritable,
            reloads: Family::default(),
        })
    }

    pub fn register(&self, registry: &mut Registry) {
        self.store.register(registry);
        self.limits.register(registry);
        self.ledger.register(registry);
        registry.register("reloads", "Reloads of the config, by how they ended", self.reloads.clone());
    }

    pub fn check_reload(&self, config: &Config) -> Result<()> {
        require_a_store_for_budgets(self.unwritable.as_deref(), &config.tenants())
    }

    pub fn count_reload(&self, is_done: bool) {
        self.reloads.get_or_create(&[("outcome", if is_done { "done" } else { "failed" })]).inc();
    }

    /// Writes what is left, once no request is open.
    pub async fn close(&self) -> Result<()> {
        // A lease that is not given back expires.
        drop(timeout(LAST_RELEASES, self.limits.settled()).await);
        let written = timeout_at(Instant::now() + LAST_WRITE, async {
            while self.ledger.flush().await.is_err() {
                sleep(Duration::from_millis(250)).await;
            }
        });
        ensure!(written.await.is_ok(), "the store is not available, so the usage that waited for it is lost");
        self.store.close().await;
        Ok(())
    }
}

pub fn store_url(config: &Config) -> StoreUrl {
    let default =
        if config.file.is_some() { StoreUrl::Sqlite(DEFAULT_STORE.into()) } else { StoreUrl::Memory };
    config.store.clone().unwrap_or(default).within(&config.folder)
}

/// A config that names no store is served from a read-only or full folder too.
fn unwritable_default(config: &Config) -> Option<String> {
    let (StoreUrl::Sqlite(path), None) = (store_url(config), &config.store) else { return None };
    let write = || {
        // SQLite keeps its log beside the file.
        tempfile::tempfile_in(std::path::absolute(&path)?.with_file_name(""))?.write_all(&[0; 256 << 10])?;
        File::options().append(true).create(true).open(&path)
    };
    write().err().map(|error| format!("cannot write {}: {error}", path.display()))
}

fn require_a_store_for_budgets(unwritable: Option<&str>, tenants: &[Tenant]) -> Result<()> {
    let has_budget = |tenant: &Tenant| {
        let Budget { tokens_per_day, tokens_per_month, cost_per_day, cost_per_month, .. } = tenant.budget;
        tokens_per_day.or(tokens_per_month).is_some() || cost_per_day.or(cost_per_month).is_some()
    };
    match unwritable.filter(|_| tenants.iter().any(has_budget)) {
        Some(why) => {
            bail!("{why}; budgets need a `store`, such as \"sqlite:///var/lib/roundhouse/roundhouse.db\"")
        }
        None => Ok(()),
    }
}
