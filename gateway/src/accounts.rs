//! `roundhouse keys` and `roundhouse usage`. They go to the store, so no server need be running.

use std::io::{ErrorKind, Write};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use roundhouse_api::Rates;
use roundhouse_policies::{Cell, NewKey, Store, StoreUrl};
use roundhouse_server::AuditLine;
use roundhouse_server::report::{ReportFormat, UsageQuery, object};

use crate::config::Config;
use crate::stores::store_url;

/// The arguments of `roundhouse keys`.
#[derive(Args)]
pub struct Keys {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Action {
    /// Make a key, and print it: it cannot be shown again
    Create {
        #[arg(long, value_name = "NAME")]
        tenant: String,
        /// What the key is for
        #[arg(long)]
        name: Option<String>,
        /// A span such as 90d or 12h, a date, or an RFC 3339 time [default: never]
        #[arg(long, value_name = "WHEN")]
        expires: Option<String>,
        /// The key's own rate [default: the tenant's `per_key`]
        #[arg(long, value_name = "N")]
        requests_per_minute: Option<NonZeroU32>,
        /// The key's own rate [default: the tenant's `per_key`]
        #[arg(long, value_name = "N")]
        tokens_per_minute: Option<NonZeroU32>,
        /// The key's own limit [default: the tenant's `per_key`]
        #[arg(long, value_name = "N")]
        max_concurrent: Option<NonZeroU32>,
    },
    /// List the stored keys, without the keys themselves
    List {
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
    },
    /// Revoke a key; every replica refuses it within 5 s
    Revoke {
        /// As `keys list` shows it
        id: String,
    },
}

/// The arguments of `roundhouse usage`.
#[derive(Args)]
pub struct Usage {
    #[command(flatten)]
    query: UsageQuery,
    /// List single requests, newest first
    #[arg(long)]
    requests: bool,
    #[command(flatten)]
    common: Common,
}

/// The flags that `keys` and `usage` share: which store to open, and how to print.
#[derive(Args)]
struct Common {
    /// The config whose store to use
    #[arg(long, global = true, value_name = "FILE", default_value = "roundhouse.toml")]
    config: PathBuf,
    /// Use this store, and read no config: sqlite://PATH or postgres://...
    #[arg(long, global = true, value_name = "URL", conflicts_with = "config")]
    store: Option<String>,
    #[arg(long, global = true, value_enum, ignore_case = true, default_value = "table")]
    format: ReportFormat,
    /// The same as --format json
    #[arg(long, global = true, conflicts_with_all = ["format", "csv"])]
    json: bool,
    /// The same as --format csv
    #[arg(long, global = true, conflicts_with = "format")]
    csv: bool,
}

impl Common {
    fn format(&self) -> ReportFormat {
        match (self.json, self.csv) {
            (true, _) => ReportFormat::Json,
            (_, true) => ReportFormat::Csv,
            _ => self.format,
        }
    }

    /// Returns the store, and the config's audit log. Fails if a config is read, and lacks `tenant`.
    async fn open(&self, tenant: Option<&str>) -> Result<(Arc<Store>, Option<PathBuf>)> {
        let mut audit_file = None;
        let url = match &self.store {
            // Not by clap, whose error would repeat a password.
            Some(url) => url.trim().parse().map_err(|problem: &str| anyhow!(problem))?,
            None => {
                let config =
                    Config::read(&self.config).context("name a config with --config, or a --store")?;
                if let Some(tenant) = tenant.filter(|tenant| !config.tenants.contains_key(*tenant)) {
                    bail!(
                        "there is no tenant `{tenant}`; add [tenants.{tenant}] to {}",
                        self.config.display()
                    );
                }
                audit_file = config.audit_file();
                store_url(&config)
            }
        };
        match &url {
            StoreUrl::Memory => bail!("a store in memory is known only to its server; use the admin API"),
            StoreUrl::Sqlite(path) => ensure!(self.store.is_none() || path.exists(), "{url} does not exist"),
            StoreUrl::Postgres(_) => {}
        }
        Ok((Store::open(&url).await?, audit_file))
    }
}

impl Keys {
    pub async fn run(self) -> Result<()> {
        let tenant =
            if let Action::Create { tenant, .. } = &self.action { Some(tenant.as_str()) } else { None };
        let (store, audit_file) = self.common.open(tenant).await?;
        let format = self.common.format();
        let is_list = matches!(self.action, Action::List { .. });
        let action = if tenant.is_some() { "create_key" } else { "revoke_key" };
        let table = match self.action {
            Action::Create {
                tenant,
                name,
                expires,
                requests_per_minute,
                tokens_per_minute,
                max_concurrent,
            } => {
                let rates = Rates { requests_per_minute, tokens_per_minute, max_concurrent };
                store.create_key(NewKey { tenant, name: name.unwrap_or_default(), expires, rates }).await
            }
            Action::List { tenant } => store.keys(tenant.as_deref()).await,
            Action::Revoke { id } => store.revoke_key(id.trim()).await,
        }?;
        let only_row = if is_list { None } else { table.rows.first() };
        if let Some([Cell::Text(id), ..]) = only_row.map(Vec::as_slice) {
            AuditLine { action, subject: id, result: "done", ..AuditLine::default() }
                .write(audit_file.as_deref());
            store.close().await;
        }
        print(&match (format, only_row.map(Vec::as_slice)) {
            (ReportFormat::Json, Some(row)) => object(&table, row) + "\n",
            // The key alone is on standard output, for a script to take.
            (ReportFormat::Table, Some([Cell::Text(id), .., Cell::Text(key)])) => {
                eprintln!("Made the key with the id {id}. It is shown only this once:");
                format!("{key}\n")
            }
            _ => format.render(&table),
        })
    }
}

impl Usage {
    pub async fn run(self) -> Result<()> {
        let (store, _) = self.common.open(None).await?;
        let table =
            if self.requests { self.query.requests(&store).await } else { self.query.totals(&store).await };
        print(&self.common.format().render(&table?))
    }
}

/// A reader such as `head` may leave early.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
