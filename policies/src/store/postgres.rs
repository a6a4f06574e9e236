//! PostgreSQL, for replicas.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::future::try_join_all;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_postgres::config::SslMode;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::ServerUrl;
use super::address::{is_loopback, take_parameter};
use super::sql::{Cell, Lane, Row, Sql, Statement};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Postgres {
    config: Config,
    tls: MakeRustlsConnect,
    /// A connection is taken out while it is used. One whose work fails or is dropped never returns.
    lanes: [Mutex<Option<Link>>; 3],
}

/// An open connection, and the task that drives it.
struct Link(Client, JoinHandle<Result<(), tokio_postgres::Error>>);

impl Drop for Link {
    fn drop(&mut self) {
        self.1.abort();
    }
}

impl Postgres {
    pub(super) async fn open(address: &ServerUrl) -> Result<Self> {
        let mut url = address.url.clone();
        let pem = address.certificates()?;
        // Wherever there is TLS, the certificate and the name are checked.
        let mode = match take_parameter(&mut url, "sslmode").map(|mode| mode.to_ascii_lowercase()).as_deref()
        {
            Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
            None if address.names_roots => SslMode::Require,
            None if is_loopback(&url) => SslMode::Disable,
            None | Some("prefer" | "allow") => SslMode::Prefer,
            Some("disable") => SslMode::Disable,
            Some(_) => bail!("`sslmode` must be disable, prefer, require or verify-full"),
        };
        let mut config: Config = url.as_str().parse()?;
        config.ssl_mode(mode);
        if config.get_application_name().is_none() {
            config.application_name("roundhouse");
        }

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match pem {
            Some(pem) => CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>()?,
            None if mode == SslMode::Disable => Vec::new(),
            None => rustls_native_certs::load_native_certs().certs,
        });
        let tls = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let tls =
            tls.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        let postgres = Self { config, tls: MakeRustlsConnect::new(tls), lanes: Default::default() };
        let link = timeout(CONNECT_TIMEOUT, postgres.link(None)).await.context("it does not answer")??;
        *postgres.lanes[Lane::Quick as usize].lock().await = Some(link);
        Ok(postgres)
    }

    async fn link(&self, known: Option<Link>) -> Result<Link> {
        if let Some(link) = known.filter(|link| !link.0.is_closed()) {
            return Ok(link);
        }
        let (client, connection) = self.config.connect(self.tls.clone()).await?;
        Ok(Link(client, tokio::spawn(connection)))
    }
}

fn type_of(cell: &Cell) -> Type {
    match cell {
        Cell::Integer(_) => Type::INT8,
        Cell::Text(_) => Type::TEXT,
        Cell::Null => Type::UNKNOWN,
    }
}

fn parameters<'a>(row: &'a Row, types: &[Type]) -> Vec<&'a (dyn ToSql + Sync)> {
    let parameter = |(cell, kind): (&'a Cell, &Type)| -> &'a (dyn ToSql + Sync) {
        match cell {
            Cell::Integer(integer) => integer,
            Cell::Text(text) => text,
            Cell::Null if *kind == Type::INT8 => &None::<i64>,
            Cell::Null => &None::<&str>,
        }
    };
    row.iter().zip(types).map(parameter).collect()
}

fn cells(row: &tokio_postgres::Row) -> Result<Row> {
    let cell = |(index, column): (usize, &tokio_postgres::Column)| match *column.type_() {
        Type::INT8 => Ok(row.try_get::<_, Option<i64>>(index)?.into()),
        _ => Ok(row.try_get::<_, Option<&str>>(index)?.into()),
    };
    row.columns().iter().enumerate().map(cell).collect()
}

#[async_trait]
impl Sql for Postgres {
    async fn query(&self, lane: Lane, sql: &str, values: Vec<Cell>) -> Result<Vec<Row>> {
        let mut lane = self.lanes[lane as usize].lock().await;
        let link = self.link(lane.take()).await?;
        // One exchange, with no named statement: a pooler may give each exchange to another server.
        let types = Vec::from_iter(values.iter().map(type_of));
        let typed = Vec::from_iter(parameters(&values, &types).into_iter().zip(types.clone()));
        let rows = link.0.query_typed(sql, &typed).await?;
        *lane = Some(link);
        rows.iter().map(cells).collect()
    }

    async fn transact(&self, statements: Vec<Statement>) -> Result<bool> {
        let mut lane = self.lanes[Lane::Write as usize].lock().await;
        let mut link = self.link(lane.take()).await?;
        let transaction = link.0.transaction().await?;
        let mut applies = true;
        // A replica that vanishes in the middle must not keep its rows locked against the others.
        transaction.batch_execute("SET LOCAL idle_in_transaction_session_timeout = '10s'").await?;
        for Statement { sql, rows, is_guard } in
            statements.iter().filter(|statement| !statement.rows.is_empty())
        {
            let statement = transaction.prepare(sql).await?;
            // The rows go out in their order, and none waits for the answer to the one before.
            let each = rows
                .iter()
                .map(|row| transaction.execute_raw(&statement, parameters(row, statement.params())));
            if try_join_all(each).await?.contains(&0) && *is_guard {
                applies = false;
                break;
            }
        }
        if applies { transaction.commit().await } else { transaction.rollback().await }?;
        *lane = Some(link);
        Ok(applies)
    }

    fn migration(&self, script: &str) -> String {
        format!("SELECT pg_advisory_xact_lock(hashtext('roundhouse')); {script}")
    }
}
