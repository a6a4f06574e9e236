//! The commands for tenants, keys, usage, the audit trail and backups. They go to the store, so no server need be
//! running.

mod backup;
mod keys;
mod quota;
mod reports;
mod tenants;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use roundhouse_policies::{
    AuditRecord, AuditTrail, Rules, SharedRules, Store, StoreUrl, StoredTenants, Table,
};
use roundhouse_server::report::{ReportFormat, object};
use roundhouse_server::write_audit_line;

pub use self::backup::Backup;
pub use self::keys::Keys;
pub use self::reports::{Audit, Story, Usage};
pub use self::tenants::Tenants;
use crate::config::{Config, read_stored_tenant};
use crate::stores::store_url;

/// Which store to open.
#[derive(Args)]
struct Source {
    /// The config whose store to use
    #[arg(long, global = true, value_name = "FILE", default_value = "roundhouse.toml")]
    config: PathBuf,
    /// Use this store, and read no config: sqlite://PATH or postgres://...
    #[arg(long, global = true, value_name = "URL", conflicts_with = "config")]
    store: Option<String>,
}

/// How to print.
#[derive(Args)]
struct Output {
    #[arg(long, global = true, value_enum, ignore_case = true, default_value = "table")]
    format: ReportFormat,
    /// The same as --format json
    #[arg(long, global = true, conflicts_with_all = ["format", "csv"])]
    json: bool,
    /// The same as --format csv
    #[arg(long, global = true, conflicts_with = "format")]
    csv: bool,
}

/// An open store, and the config that named it.
struct Opened {
    store: Arc<Store>,
    /// `None` with `--store`.
    config: Option<Config>,
}

impl Source {
    async fn open(&self) -> Result<Opened> {
        let (url, config) = self.find()?;
        Ok(Opened { store: Store::open(&url).await?, config })
    }

    fn find(&self) -> Result<(StoreUrl, Option<Config>)> {
        let (url, config) = match &self.store {
            // Not by clap, whose error would repeat a password.
            Some(url) => (url.trim().parse().map_err(|problem: &str| anyhow!(problem))?, None),
            None => {
                let config =
                    Config::read(&self.config).context("name a config with --config, or a --store")?;
                (store_url(&config), Some(config))
            }
        };
        match &url {
            StoreUrl::Memory => bail!("a store in memory is known only to its server; use the admin API"),
            StoreUrl::Sqlite(path) => ensure!(self.store.is_none() || path.exists(), "{url} does not exist"),
            StoreUrl::Postgres(_) => {}
        }
        Ok((url, config))
    }
}

impl Opened {
    /// The config's tenants and models, and the store's tenants.
    async fn rules(&self) -> Result<(SharedRules, Arc<StoredTenants>)> {
        let rules =
            Rules { requires_keys: true, ..self.config.as_ref().map(Config::rules).unwrap_or_default() };
        let rules = SharedRules::new(rules);
        Ok((rules.clone(), StoredTenants::open(rules, self.store.clone(), read_stored_tenant).await?))
    }

    /// Audits a change that has been made, and closes the store.
    async fn audit(&self, record: AuditRecord) -> Result<()> {
        let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(|name| std::env::var(name).ok());
        let actor = user.map_or("command line".into(), |user| format!("command line ({user})"));
        let trail = AuditTrail::open(self.store.clone());
        let file = self.config.as_ref().and_then(Config::audit_file);
        write_audit_line(AuditRecord { actor, result: "done", ..record }, file.as_deref(), &trail);
        trail.flush().await.context("the change is made, but its audit line is not in the store")?;
        self.store.close().await;
        Ok(())
    }
}

impl Output {
    fn format(&self) -> ReportFormat {
        match (self.json, self.csv) {
            (true, _) => ReportFormat::Json,
            (_, true) => ReportFormat::Csv,
            _ => self.format,
        }
    }

    fn print_list(&self, table: &Table) -> Result<()> {
        print(&self.format().render(table))
    }

    /// As JSON, it is an object and not a list of one.
    fn print_row(&self, table: &Table) -> Result<()> {
        match (self.format(), table.rows.first()) {
            (ReportFormat::Json, Some(row)) => print(&(object(table, row) + "\n")),
            _ => self.print_list(table),
        }
    }
}

/// A reader such as `head` may leave early.
pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
