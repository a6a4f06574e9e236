//! Keys that are made and revoked while the gateway runs. Only their digests are stored.
//!
//! Each change takes the next revision, under a row lock, so a replica that has read up to one has
//! missed nothing before it.

use std::num::NonZeroU32;

use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use roundhouse_api::{Error, ErrorKind, Rates};

use super::sql::{Lane, Row, Statement};
use super::{Cell, ColumnType, Store, Table, random_hex, unavailable};
use crate::calendar::now;
use crate::digest::digest;

const MAX_NAME_BYTES: usize = 256;
const PAGE: usize = 2000;
const NEXT_REVISION: &str = "UPDATE roundhouse_schema SET key_revision = key_revision + 1";
const COLUMNS: [(&str, ColumnType); 9] = [
    ("id", ColumnType::Text),
    ("tenant", ColumnType::Text),
    ("name", ColumnType::Text),
    ("created", ColumnType::Time),
    ("expires", ColumnType::Time),
    ("revoked", ColumnType::Time),
    ("requests_per_minute", ColumnType::Count),
    ("tokens_per_minute", ColumnType::Count),
    ("max_concurrent", ColumnType::Count),
];

/// What the operator says about a key that is to be created.
#[derive(Default)]
pub struct NewKey {
    pub tenant: String,
    pub name: String,
    /// A time, a date, or a span from now such as `90d`.
    pub expires: Option<String>,
    pub rates: Rates,
}

impl NewKey {
    /// When a key that was made now with this `expires` would expire, in milliseconds since 1970.
    pub fn expiry(expires: &str) -> Result<i64, Error> {
        expiry(expires)
    }
}

/// What the store knows of a key, which is enough to identify its caller.
pub(crate) struct StoredKey {
    pub(crate) id: std::sync::Arc<str>,
    pub(crate) tenant: Box<str>,
    pub(crate) expires: Option<i64>,
    pub(crate) is_revoked: bool,
    pub(crate) rates: Rates,
}

impl StoredKey {
    pub(crate) const PREFIX: &str = "rh-";
}

impl Store {
    /// One row, whose last column is the key itself. It cannot be had again.
    pub async fn create_key(&self, NewKey { tenant, name, expires, rates }: NewKey) -> Result<Table, Error> {
        if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
            return Err(Error::invalid(
                "name",
                format!("must be one line of at most {MAX_NAME_BYTES} bytes"),
            ));
        }
        let expires = expires.as_deref().map(expiry).transpose()?;
        let random =
            |bytes| random_hex(bytes).map_err(|error| Error::new(ErrorKind::Internal, error.to_string()));
        let id = format!("key_{}", random(8)?);
        let secret = format!("{}{}", StoredKey::PREFIX, random(24)?);
        let mut row: Row =
            vec![(*id).into(), (*tenant).into(), (*name).into(), now().into(), expires.into(), Cell::Null];
        let rates = [rates.requests_per_minute, rates.tokens_per_minute, rates.max_concurrent];
        row.extend(rates.map(|rate| rate.map(|rate| i64::from(rate.get())).into()));
        let insert = format!(
            "INSERT INTO roundhouse_keys ({}, digest, revision)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, (SELECT key_revision FROM roundhouse_schema))",
            column_names()
        );
        let with = |last: &str| [&row[..], &[last.into()]].concat();
        let insert = Statement::once(&insert, with(&digest(&secret).to_hex()));
        self.transact(vec![Statement::once(NEXT_REVISION, vec![]), insert]).await.map_err(unavailable)?;
        Ok(Table {
            columns: [&COLUMNS[..], &[("key", ColumnType::Text)]].concat(),
            rows: vec![with(&secret)],
        })
    }

    /// The key's row. Revoking it again changes nothing.
    pub async fn revoke_key(&self, id: &str) -> Result<Table, Error> {
        let revoke =
            "UPDATE roundhouse_keys SET revoked = $1, revision = (SELECT key_revision FROM roundhouse_schema)
            WHERE id = $2 AND revoked IS NULL";
        let revoke = Statement::guard(revoke, vec![now().into(), id.into()]);
        self.transact(vec![Statement::once(NEXT_REVISION, vec![]), revoke]).await.map_err(unavailable)?;
        let table = self.select_keys(Some(("id", id))).await?;
        // The id is not repeated, since the key itself may have been given for it.
        let unknown = || Error::new(ErrorKind::NotFound, "no stored key has that id; ids start with `key_`");
        Some(table).filter(|table| !table.rows.is_empty()).ok_or_else(unknown)
    }

    pub async fn keys(&self, tenant: Option<&str>) -> Result<Table, Error> {
        self.select_keys(tenant.map(|tenant| ("tenant", tenant))).await
    }

    async fn select_keys(&self, filter: Option<(&str, &str)>) -> Result<Table, Error> {
        let condition = filter.map(|(column, _)| format!("WHERE {column} = $1")).unwrap_or_default();
        let sql = format!("SELECT {} FROM roundhouse_keys {condition} ORDER BY created, id", column_names());
        let rows =
            self.query(Lane::Report, &sql, Vec::from_iter(filter.map(|(_, value)| value.into()))).await;
        Ok(Table { columns: COLUMNS.into(), rows: rows.map_err(unavailable)? })
    }

    pub(crate) async fn key_revision(&self) -> anyhow::Result<i64> {
        let rows = self.read("SELECT key_revision FROM roundhouse_schema", vec![]).await?;
        Ok(rows.first().and_then(|row| row[0].integer()).unwrap_or(0))
    }

    /// Every key that has changed since `revision`.
    pub(crate) async fn keys_after(
        &self,
        mut revision: i64,
    ) -> anyhow::Result<Vec<(blake3::Hash, StoredKey)>> {
        let sql = format!(
            "SELECT {}, digest, revision FROM roundhouse_keys WHERE revision > $1 ORDER BY revision LIMIT {PAGE}",
            column_names()
        );
        let mut keys = Vec::new();
        loop {
            let page = self.read(&sql, vec![revision.into()]).await?;
            for row in &page {
                let rate = |index: usize| NonZeroU32::new(row[index].integer()?.try_into().ok()?);
                let key = StoredKey {
                    id: row[0].text().into(),
                    tenant: row[1].text().into(),
                    expires: row[4].integer(),
                    is_revoked: row[5].integer().is_some(),
                    rates: Rates {
                        requests_per_minute: rate(6),
                        tokens_per_minute: rate(7),
                        max_concurrent: rate(8),
                    },
                };
                // A digest that is none opens nothing, and must not keep the other keys from being read.
                keys.extend(row[9].text().parse().ok().map(|digest| (digest, key)));
                revision = row[10].integer().unwrap_or(i64::MAX);
            }
            if page.len() < PAGE {
                return Ok(keys);
            }
        }
    }
}

fn column_names() -> String {
    COLUMNS.map(|(name, _)| name).join(", ")
}

/// A date, or a time without an offset, is in UTC.
fn expiry(text: &str) -> Result<i64, Error> {
    let text = text.trim();
    let now = Timestamp::now();
    let time = text
        .parse::<Timestamp>()
        .or_else(|_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?))
        .or_else(|_| {
            now.to_zoned_datetime(TimeZone::UTC)
                .checked_add(text.to_lowercase().parse::<Span>()?)
                .map(Into::into)
        });
    match time {
        Ok(time) if time > now => Ok(time.as_millisecond()),
        Ok(_) => Err(Error::invalid("expires", "is in the past")),
        Err(_) => {
            Err(Error::invalid("expires", "must be a span such as 90d or 12h, a date, or an RFC 3339 time"))
        }
    }
}
