//! SQLite, in a file or in memory. Each connection has a thread, apart from those that tokenize.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE;
use rusqlite::types::{Assign, Null, ValueRef};
use rusqlite::{Connection, ErrorCode, ToSql, TransactionBehavior, params_from_iter};
use tokio::sync::{mpsc, oneshot};

use super::schema;
use super::sql::{Cell, Lane, Row, Sql, Statement};

/// How long another process may hold the file.
const BUSY: Duration = Duration::from_secs(10);
/// A larger file is not read through at each start: only its keys are.
const CHECKED_BYTES: u64 = 64 << 20;

/// A closure for a connection's thread to run.
type Job = Box<dyn FnOnce(&mut Connection) + Send>;

pub(super) struct Sqlite([mpsc::Sender<Job>; 3]);

impl Sqlite {
    pub(super) fn in_memory() -> Result<Self> {
        let worker = worker(Connection::open_in_memory()?)?;
        Ok(Self([worker.clone(), worker.clone(), worker]))
    }

    pub(super) fn open(path: &Path) -> Result<Self> {
        // An absolute path is never taken for a URI, or for `:memory:`.
        let path = std::path::absolute(path)?;
        let connect = || {
            let connection = Connection::open(&path)?;
            connection.busy_timeout(BUSY)?;
            connection.set_prepared_statement_cache_capacity(32);
            anyhow::Ok(connection)
        };
        let writer = connect()?;
        writer.set_db_config(SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        inspect(&writer, path.metadata()?.len()).context("it was left as it is")?;
        // Two processes that both switch a new file over do not wait for each other.
        let deadline = Instant::now() + BUSY;
        while let Err(error) = writer.pragma_update(None, "journal_mode", "wal") {
            ensure!(
                error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) && Instant::now() < deadline,
                error
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        // Batches rewrite the same pages of totals, so a longer log is less to copy back. Records fill the
        // cache, of 8 MiB, whatever its size.
        writer.execute_batch("PRAGMA cache_size = -8192; PRAGMA wal_autocheckpoint = 8000; PRAGMA journal_size_limit = 67108864")?;
        Ok(Self([worker(connect()?)?, worker(writer)?, worker(connect()?)?]))
    }

    async fn run<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        let job = move |connection: &mut Connection| {
            if !answer.is_closed() {
                drop(answer.send(work(connection)));
            }
        };
        self.0[lane as usize].send(Box::new(job)).await.map_err(|_| anyhow!("its thread has ended"))?;
        answered.await?.map_err(|error| anyhow!("{error}"))
    }
}

fn worker(mut connection: Connection) -> Result<mpsc::Sender<Job>> {
    let (jobs, mut queue) = mpsc::channel::<Job>(64);
    std::thread::Builder::new().name("store".into()).spawn(move || {
        while let Some(job) = queue.blocking_recv() {
            job(&mut connection);
        }
    })?;
    Ok(jobs)
}

/// Reads, and writes nothing.
fn inspect(connection: &Connection, bytes: u64) -> Result<()> {
    let corrupt = |error: rusqlite::Error| anyhow!("it is corrupt, or no database: {error}");
    let tables = "SELECT count(*), count(*) FILTER (WHERE name = 'roundhouse_schema') FROM sqlite_schema";
    let (all, ours): (i64, i64) =
        connection.query_row(tables, [], |row| Ok((row.get(0)?, row.get(1)?))).map_err(corrupt)?;
    if all == 0 {
        return Ok(());
    }
    ensure!(ours == 1, "it is another program's database");
    schema::supported(connection.query_row(schema::VERSION, [], |row| row.get(0)).map_err(corrupt)?)?;
    let check =
        if bytes > CHECKED_BYTES { "PRAGMA quick_check(roundhouse_keys)" } else { "PRAGMA quick_check(1)" };
    let verdict: String = connection.query_row(check, [], |row| row.get(0)).map_err(corrupt)?;
    ensure!(verdict == "ok", "it is corrupt: {}", verdict.replace('\n', " "));
    Ok(())
}

impl ToSql for Cell {
    fn to_sql(&self, place: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Null => Null.to_sql(place),
            Self::Integer(integer) => integer.to_sql(place),
            Self::Text(text) => text.to_sql(place),
        }
    }
}

#[async_trait]
impl Sql for Sqlite {
    async fn query(&self, lane: Lane, sql: &str, values: Vec<Cell>) -> Result<Vec<Row>> {
        let sql = sql.replace('$', "?");
        let query = move |connection: &mut Connection| {
            let mut statement = connection.prepare_cached(&sql)?;
            let columns = 0..statement.column_count();
            let cell = |row: &rusqlite::Row, index| match row.get_ref(index)? {
                ValueRef::Null => Ok(Cell::Null),
                ValueRef::Integer(integer) => Ok(Cell::Integer(integer)),
                _ => row.get(index).map(Cell::Text),
            };
            let row = |row: &rusqlite::Row| columns.clone().map(|index| cell(row, index)).collect();
            statement.query_map(params_from_iter(values), row)?.collect()
        };
        self.run(lane, query).await
    }

    async fn transact(&self, statements: Vec<Statement>) -> Result<bool> {
        let transact = |connection: &mut Connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for Statement { sql, rows, is_guard } in statements {
                if rows.is_empty() {
                    continue;
                }
                let mut statement = transaction.prepare_cached(&sql.replace('$', "?"))?;
                for row in rows {
                    if statement.execute(params_from_iter(row))? == 0 && is_guard {
                        return Ok(false);
                    }
                }
            }
            transaction.commit().map(|()| true)
        };
        self.run(Lane::Write, transact).await
    }

    fn migration(&self, script: &str) -> String {
        script.replace("/* clustered */", "WITHOUT ROWID")
    }

    /// Leaves everything in the one file, unless another process is using it.
    async fn close(&self) {
        let checkpoint = "PRAGMA busy_timeout = 100; PRAGMA wal_checkpoint(TRUNCATE)";
        drop(self.run(Lane::Write, |connection| connection.execute_batch(checkpoint)).await);
    }
}
