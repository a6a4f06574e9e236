//! Keys that are made, changed and revoked while the gateway runs. Only their digests are stored.

use std::collections::BTreeSet;

use std::num::NonZeroU32;
use std::sync::Arc;

use roundhouse_api::{Error, ErrorKind, KeyProfile, Money, Quota};
use serde_json::json;

use super::expiry::expiry;
use super::sql::{Conditions, Lane, Row, Statement, column_names};
use super::{Cell, ColumnType, NEXT_REVISION, REVISION, Store, Table, check_limit, random_hex, unavailable};
use crate::calendar::now;
use crate::digest::digest;

const MAX_NAME_BYTES: usize = 256;
const MAX_MODELS: usize = 1000;
const PAGE: usize = 2000;
/// The place of `owner` among the columns.
const OWNER: usize = 14;
const COLUMNS: [(&str, ColumnType); 16] = [
    ("id", ColumnType::Text),
    ("tenant", ColumnType::Text),
    ("name", ColumnType::Text),
    ("created", ColumnType::Time),
    ("expires", ColumnType::Time),
    ("revoked", ColumnType::Time),
    ("requests_per_minute", ColumnType::Count),
    ("tokens_per_minute", ColumnType::Count),
    ("max_concurrent", ColumnType::Count),
    ("tokens_per_day", ColumnType::Count),
    ("tokens_per_month", ColumnType::Count),
    ("cost_per_day", ColumnType::Money),
    ("cost_per_month", ColumnType::Money),
    ("models", ColumnType::Json),
    ("owner", ColumnType::Text),
    ("owner_name", ColumnType::Text),
];
/// Where the quota stands among the columns.
const QUOTA: std::ops::Range<usize> = 6..14;

/// A key that is to be created.
#[derive(Default)]
pub struct NewKey {
    pub tenant: String,
    /// The person whose key it is: their OIDC subject, or any other name for them.
    pub owner: Option<String>,
    pub owner_name: Option<String>,
    pub settings: KeySettings,
}

/// What can be changed of a key.
#[derive(Clone, Default)]
pub struct KeySettings {
    pub name: String,
    /// In milliseconds since 1970.
    pub expires: Option<i64>,
    pub quota: Quota,
}

/// Which keys to list or revoke. A `None` matches any.
#[derive(Clone, Default)]
pub struct KeyFilter {
    pub id: Option<String>,
    pub tenant: Option<String>,
    /// Exactly a key's `owner`.
    pub member: Option<Arc<str>>,
    /// A key's `owner`, or its `owner_name` in any letter case.
    pub owner: Option<String>,
    /// A part of its id, name, tenant or owner's name.
    pub search: Option<String>,
    pub only_live: bool,
}

/// What the store knows of a key, which is enough to identify its caller.
pub(crate) struct StoredKey {
    pub(crate) id: Arc<str>,
    pub(crate) tenant: Box<str>,
    pub(crate) expires: Option<i64>,
    pub(crate) is_revoked: bool,
    pub(crate) profile: Arc<KeyProfile>,
}

impl StoredKey {
    pub(crate) const PREFIX: &str = "rh-";
}

impl KeySettings {
    /// Reads a time, a date, or a span from now such as `90d`.
    pub fn expiry(text: &str) -> Result<i64, Error> {
        expiry(text)
    }

    /// From a row of [`Store::keys`].
    pub fn of(row: &[Cell]) -> Self {
        let cells = &row[QUOTA];
        let rate = |index: usize| NonZeroU32::new(cells[index].integer()?.try_into().ok()?);
        let tokens = |index: usize| cells[index].integer().map(|tokens| tokens.max(0) as u64);
        let quota = Quota {
            requests_per_minute: rate(0),
            tokens_per_minute: rate(1),
            max_concurrent: rate(2),
            tokens_per_day: tokens(3),
            tokens_per_month: tokens(4),
            cost_per_day: cells[5].integer().map(Money),
            cost_per_month: cells[6].integer().map(Money),
            // A list that cannot be read allows no model.
            models: cells[7].optional_text().map(|models| serde_json::from_str(models).unwrap_or_default()),
        };
        Self { name: row[2].text().into(), expires: row[4].integer(), quota }
    }

    fn quota_cells(&self) -> Result<[Cell; 8], Error> {
        check_name("name", &self.name)?;
        let quota = &self.quota;
        if quota.models.as_ref().is_some_and(|models| models.len() > MAX_MODELS) {
            return Err(Error::invalid("models", format!("may have at most {MAX_MODELS} names")));
        }
        let rate = |rate: Option<NonZeroU32>| rate.map(|rate| i64::from(rate.get())).into();
        let tokens = |tokens: Option<u64>| tokens.map(|tokens| tokens.min(i64::MAX as u64) as i64).into();
        Ok([
            rate(quota.requests_per_minute),
            rate(quota.tokens_per_minute),
            rate(quota.max_concurrent),
            tokens(quota.tokens_per_day),
            tokens(quota.tokens_per_month),
            quota.cost_per_day.map(|money| money.0).into(),
            quota.cost_per_month.map(|money| money.0).into(),
            quota.models.as_ref().map(|models| json!(models).to_string()).as_deref().into(),
        ])
    }
}

fn check_name(param: &str, name: &str) -> Result<(), Error> {
    if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        return Err(Error::invalid(param, format!("must be one line of at most {MAX_NAME_BYTES} bytes")));
    }
    Ok(())
}

impl KeyFilter {
    pub fn by_id(id: &str) -> Self {
        Self { id: Some(id.into()), ..Self::default() }
    }

    fn conditions(&self) -> Conditions {
        let mut conditions = Conditions::default();
        conditions.with("id = ?", self.id.as_deref());
        conditions.with("tenant = ?", self.tenant.as_deref());
        conditions.with("owner = ?", self.member.as_deref());
        // A person's name may have changed between one key and the next.
        conditions.with(
            "(owner = ? OR owner IN (SELECT owner FROM roundhouse_keys WHERE lower(owner_name) = lower(?)))",
            self.owner.as_deref(),
        );
        let escaped =
            |text: &String| format!("%{}%", text.replace('!', "!!").replace('%', "!%").replace('_', "!_"));
        conditions.with(
            "lower(id || ' ' || name || ' ' || tenant || ' ' || coalesce(owner_name, '')) LIKE lower(?) ESCAPE '!'",
            self.search.as_ref().map(escaped).as_deref(),
        );
        if self.only_live {
            conditions.add(format!("revoked IS NULL AND (expires IS NULL OR expires > {})", now()));
        }
        conditions
    }
}

impl Store {
    /// One row, whose last column is the key itself. It cannot be had again.
    pub async fn create_key(
        &self,
        NewKey { tenant, owner, owner_name, settings }: NewKey,
    ) -> Result<Table, Error> {
        owner.iter().chain(&owner_name).try_for_each(|name| check_name("owner", name))?;
        let random =
            |bytes| random_hex(bytes).map_err(|error| Error::new(ErrorKind::Internal, error.to_string()));
        let id = format!("key_{}", random(8)?);
        let secret = format!("{}{}", StoredKey::PREFIX, random(24)?);
        let mut row: Row = vec![(*id).into(), (*tenant).into(), (*settings.name).into()];
        row.extend([now().into(), settings.expires.into(), Cell::Null]);
        row.extend(settings.quota_cells()?);
        row.extend([owner.as_deref().into(), owner_name.as_deref().into()]);
        let places = Vec::from_iter((1..=row.len() + 1).map(|place| format!("${place}"))).join(", ");
        let insert = format!(
            "INSERT INTO roundhouse_keys ({}, digest, revision) VALUES ({places}, {REVISION})",
            column_names(&COLUMNS)
        );
        let with = |last: &str| [&row[..], &[last.into()]].concat();
        let insert = Statement::once(&insert, with(&digest(&secret).to_hex()));
        self.transact(vec![Statement::once(NEXT_REVISION, vec![]), insert]).await.map_err(unavailable)?;
        Ok(Table::new(&[&COLUMNS[..], &[("key", ColumnType::Text)]].concat(), vec![with(&secret)]))
    }

    /// Returns the key's row.
    pub async fn change_key(&self, id: &str, settings: &KeySettings) -> Result<Table, Error> {
        let mut values: Row = vec![id.into(), (*settings.name).into(), settings.expires.into()];
        values.extend(settings.quota_cells()?);
        let quota = COLUMNS[QUOTA].iter().zip(4..).map(|((name, _), place)| format!("{name} = ${place}"));
        let change = format!(
            "UPDATE roundhouse_keys SET name = $2, expires = $3, {}, revision = {REVISION} WHERE id = $1",
            Vec::from_iter(quota).join(", ")
        );
        let statements = vec![Statement::once(NEXT_REVISION, vec![]), Statement::guard(&change, values)];
        self.transact(statements).await.map_err(unavailable)?;
        self.key(&KeyFilter::by_id(id)).await
    }

    /// The key's row. Revoking it again changes nothing.
    pub async fn revoke_key(&self, id: &str) -> Result<Table, Error> {
        self.revoke_ids([id].into_iter()).await?;
        self.key(&KeyFilter::by_id(id)).await
    }

    /// Revokes a person's keys in one tenant, and returns their rows. Without a tenant, it revokes those in all, and
    /// ends the person's sessions.
    pub async fn revoke_keys_of(&self, owner: &str, tenant: Option<String>) -> Result<Table, Error> {
        let filter = KeyFilter { owner: Some(owner.into()), tenant, ..KeyFilter::default() };
        let keys = self.keys(&filter, None).await?;
        let mut subjects = BTreeSet::from_iter(keys.rows.iter().map(|row| row[OWNER].text()));
        // An admin may have made a key for the name itself.
        subjects.retain(|subject| !subject.eq_ignore_ascii_case(owner));
        if subjects.len() > 1 {
            let subjects = Vec::from_iter(subjects).join(", ");
            let message = format!("several people have that name; give one of their subjects: {subjects}");
            return Err(Error::new(ErrorKind::Conflict, message).about("owner"));
        }
        if filter.tenant.is_none() {
            self.end_sessions_of(owner).await?;
        }
        self.revoke_keys(&filter).await
    }

    /// Revokes all keys that match, and returns the rows of those that were not revoked before.
    pub(crate) async fn revoke_keys(&self, filter: &KeyFilter) -> Result<Table, Error> {
        let mut keys = self.keys(filter, None).await?;
        keys.rows.retain(|row| row[5] == Cell::Null);
        let time = self.revoke_ids(keys.rows.iter().map(|row| row[0].text())).await?;
        keys.rows.iter_mut().for_each(|row| row[5] = time.into());
        Ok(keys)
    }

    async fn revoke_ids(&self, ids: impl Iterator<Item = &str>) -> Result<i64, Error> {
        let time = now();
        let revoke = format!(
            "UPDATE roundhouse_keys SET revoked = $1, revision = {REVISION} WHERE id = $2 AND revoked IS NULL"
        );
        let statements = ids.flat_map(|id| {
            [Statement::once(NEXT_REVISION, vec![]), Statement::once(&revoke, vec![time.into(), id.into()])]
        });
        self.transact(statements.collect()).await.map_err(unavailable)?;
        Ok(time)
    }

    /// The row of the key with the filter's `id`.
    pub async fn key(&self, filter: &KeyFilter) -> Result<Table, Error> {
        let table = self.keys(filter, None).await?;
        if table.rows.is_empty() {
            // The id is not repeated, since the key itself may have been given for it.
            return Err(Error::new(ErrorKind::NotFound, "no stored key has that id; ids start with `key_`"));
        }
        Ok(table)
    }

    /// Oldest first. With a `limit`, those that are not revoked come first, and among them the newest.
    pub async fn keys(&self, filter: &KeyFilter, limit: Option<usize>) -> Result<Table, Error> {
        limit.map_or(Ok(()), check_limit)?;
        let order = match limit {
            Some(limit) => format!("revoked IS NOT NULL, created DESC, id LIMIT {limit}"),
            None => "created, id".into(),
        };
        let conditions = filter.conditions();
        let sql = format!(
            "SELECT {} FROM roundhouse_keys {} ORDER BY {order}",
            column_names(&COLUMNS),
            conditions.clause()
        );
        Ok(Table::new(
            &COLUMNS,
            self.query(Lane::Report, &sql, conditions.values).await.map_err(unavailable)?,
        ))
    }

    /// That of the latest change to a key or a tenant.
    pub(crate) async fn revision(&self) -> anyhow::Result<i64> {
        let rows = self.read("SELECT key_revision FROM roundhouse_schema", vec![]).await?;
        Ok(rows.first().and_then(|row| row[0].integer()).unwrap_or(0))
    }

    /// Every key that has changed since `revision`.
    pub(crate) async fn keys_after(&self, revision: i64) -> anyhow::Result<Vec<(blake3::Hash, StoredKey)>> {
        let columns = format!("{}, digest", column_names(&COLUMNS));
        let rows = self.changed_rows("roundhouse_keys", &columns, revision).await?;
        // A digest that is none opens nothing, and must not keep the other keys from being read.
        Ok(rows
            .iter()
            .filter_map(|row| Some((row[COLUMNS.len()].text().parse().ok()?, stored_key(row))))
            .collect())
    }

    /// The rows that have changed since `revision`, each with its own revision after the `columns`.
    pub(super) async fn changed_rows(
        &self,
        table: &str,
        columns: &str,
        mut revision: i64,
    ) -> anyhow::Result<Vec<Row>> {
        let sql = format!(
            "SELECT {columns}, revision FROM {table} WHERE revision > $1 ORDER BY revision LIMIT {PAGE}"
        );
        let mut rows = Vec::new();
        loop {
            let page = self.read(&sql, vec![revision.into()]).await?;
            let is_last = page.len() < PAGE;
            revision = page.last().and_then(|row| row.last()?.integer()).unwrap_or(i64::MAX);
            rows.extend(page);
            if is_last {
                return Ok(rows);
            }
        }
    }
}

fn stored_key(row: &Row) -> StoredKey {
    let KeySettings { name, expires, quota } = KeySettings::of(row);
    let profile = KeyProfile {
        name: (!name.is_empty()).then_some(name),
        owner: row[QUOTA.end].optional_text().map(Into::into),
        owner_name: row[QUOTA.end + 1].optional_text().map(Into::into),
        quota,
    };
    StoredKey {
        id: row[0].text().into(),
        tenant: row[1].text().into(),
        expires,
        is_revoked: row[5].integer().is_some(),
        profile: Arc::new(profile),
    }
}
