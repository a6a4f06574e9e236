//! Where keys and usage are kept: memory, SQLite or PostgreSQL.

mod address;
mod alerts;
mod audit;
mod batch;
mod expiry;
mod keys;
mod orders;
mod postgres;
mod pruning;
mod records;
mod reports;
mod schema;
mod sessions;
mod spending;
mod sql;
mod sqlite;
mod sums;
mod tenants;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, ErrorKind};
use tokio::time::timeout;

pub use self::address::StoreUrl;
pub(crate) use self::address::{ServerUrl, is_loopback};
pub use self::audit::AuditFilter;
pub(crate) use self::batch::Batch;
pub(crate) use self::keys::StoredKey;
pub use self::keys::{KeyFilter, KeySettings, NewKey};
pub use self::orders::{Order, OrderKind};
use self::postgres::Postgres;
pub use self::records::RecordFilter;
pub(crate) use self::records::{Attempt, Failure, Failures, Record};
pub use self::reports::{Dimension, UsageFilter, Viewer};
pub(crate) use self::spending::Spending;
pub use self::sql::{Cell, ColumnType, Table};
use self::sql::{Lane, Row, Sql, Statement};
use self::sqlite::Sqlite;
pub(crate) use self::sums::{Totals, TotalsKey};

/// Each change to a key or a tenant takes the next revision, under a row lock, so a replica that has read up to
/// one has missed nothing before it.
const NEXT_REVISION: &str = "UPDATE roundhouse_schema SET key_revision = key_revision + 1";
const REVISION: &str = "(SELECT key_revision FROM roundhouse_schema)";
const MAX_ROWS: usize = 500_000;

/// What becomes of new requests while a store is down, slow or full.
#[derive(Clone, Copy, Default, PartialEq, strum::EnumString)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = OnOutage::unknown_name)]
pub enum OnOutage {
    #[default]
    Serve,
    Refuse,
}

impl OnOutage {
    fn unknown_name(_: &str) -> String {
        "`on_store_outage` must be \"serve\" or \"refuse\"".into()
    }

    /// Whether to go on without the store of `what`.
    pub(crate) fn tolerate(self, what: &str) -> Result<(), Error> {
        if self == Self::Serve { Ok(()) } else { Err(outage(what)) }
    }
}

pub(crate) fn outage(what: &str) -> Error {
    let message = format!("the gateway's store of {what} is not available; its log says why");
    Error::new(ErrorKind::StoreDown, message).retry_after(Duration::from_secs(1))
}

/// Reads and writes keys and usage, on whichever database the config names.
pub struct Store {
    sql: Box<dyn Sql>,
    /// Names this run of this replica.
    pub(crate) process: Arc<str>,
    is_memory: bool,
    /// Held while a session is looked up, so that a flood of cookies is one query at a time.
    session_turn: tokio::sync::Mutex<()>,
    /// Whether the last of the server's own reads went well, and the ledger's last write.
    reads: AtomicBool,
    writes: AtomicBool,
    up: Gauge,
}

impl Store {
    /// Creates or migrates the tables.
    pub async fn open(url: &StoreUrl) -> Result<Arc<Self>> {
        let open = async {
            let sql: Box<dyn Sql> = match url.clone() {
                StoreUrl::Memory => Box::new(Sqlite::in_memory()?),
                StoreUrl::Sqlite(path) => {
                    Box::new(tokio::task::spawn_blocking(move || Sqlite::open(&path)).await??)
                }
                StoreUrl::Postgres(url) => Box::new(Postgres::open(&url).await?),
            };
            schema::migrate(&*sql, schema::MIGRATIONS).await.map(|()| sql)
        };
        let store = Self {
            sql: open.await.with_context(|| format!("cannot use the store at {url}"))?,
            process: random_hex(8)?.into(),
            is_memory: matches!(url, StoreUrl::Memory),
            session_turn: Default::default(),
            reads: true.into(),
            writes: true.into(),
            up: Gauge::default(),
        };
        store.up.set(1);
        Ok(Arc::new(store))
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register("store_up", "Whether keys can be read and usage written", self.up.clone());
    }

    /// Copies a SQLite store, while it is in use, to a file that is empty. Its schema is left as it is, so that
    /// a copy from before an upgrade can be gone back to.
    pub async fn back_up(url: &StoreUrl, file: &str) -> Result<()> {
        let StoreUrl::Sqlite(path) = url else {
            anyhow::bail!("this is for SQLite; back up PostgreSQL with `pg_dump`")
        };
        anyhow::ensure!(path.exists(), "{url} does not exist");
        let path = path.clone();
        let sqlite = tokio::task::spawn_blocking(move || Sqlite::open(&path)).await??;
        sqlite.query(Lane::Report, "VACUUM INTO $1", vec![file.into()]).await.map(drop)
    }

    pub async fn close(&self) {
        self.sql.close().await;
    }

    pub fn is_readable(&self) -> bool {
        self.reads.load(Relaxed)
    }

    pub(crate) fn is_up(&self) -> bool {
        self.is_readable() && self.writes.load(Relaxed)
    }

    async fn query(&self, lane: Lane, sql: &str, values: Row) -> Result<Vec<Row>> {
        within(lane.timeout(), self.sql.query(lane, sql, values)).await
    }

    async fn transact(&self, statements: Vec<Statement>) -> Result<bool> {
        within(Lane::Write.timeout(), self.sql.transact(statements)).await
    }

    /// A query that requests depend on, so that its failure is an outage.
    async fn read(&self, sql: &str, values: Row) -> Result<Vec<Row>> {
        self.note(&self.reads, "read", self.query(Lane::Quick, sql, values).await)
    }

    fn note<T>(&self, works: &AtomicBool, done: &str, outcome: Result<T>) -> Result<T> {
        match (works.swap(outcome.is_ok(), Relaxed), &outcome) {
            (true, Err(error)) => tracing::warn!("the store cannot be {done}: {error:#}"),
            (false, Ok(_)) => tracing::info!("the store can be {done} again"),
            _ => {}
        }
        self.up.set(self.is_up().into());
        outcome
    }
}

/// Waits in steps, each of which takes a turn of the scheduler. So a replica that is itself overloaded
/// waits longer, and does not take its own delay for an outage.
pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    const STEPS: u32 = 20;
    let mut work = std::pin::pin!(work);
    for _ in 0..STEPS {
        if let Ok(outcome) = timeout(limit / STEPS, &mut work).await {
            return outcome;
        }
    }
    Err(anyhow!("no answer within {} s", limit.as_secs()))
}

fn check_limit(limit: usize) -> Result<(), Error> {
    if (1..=MAX_ROWS).contains(&limit) {
        Ok(())
    } else {
        Err(Error::invalid("limit", format!("must be from 1 to {MAX_ROWS}")))
    }
}

/// For an error that a caller will see, which must not describe the store.
pub(crate) fn unavailable(error: anyhow::Error) -> Error {
    tracing::warn!("the store failed: {error:#}");
    outage("keys and usage")
}

pub(crate) fn random_hex(bytes: usize) -> Result<String> {
    let mut random = vec![0_u8; bytes];
    getrandom::fill(&mut random).map_err(|error| anyhow!("there is no source of randomness: {error}"))?;
    Ok(random.iter().map(|byte| format!("{byte:02x}")).collect())
}
