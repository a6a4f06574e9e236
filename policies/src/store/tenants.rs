//! The rows of the tenants that were made through the admin API or the command line.

use anyhow::Result;

use super::sql::{Lane, Row, Statement};
use super::{NEXT_REVISION, REVISION, Store};
use crate::calendar::now;

const COLUMNS: &str = "name, settings, removed";

/// A tenant as it is stored.
pub(crate) struct TenantRow {
    pub(crate) name: String,
    /// A JSON object with the keys of `[tenants.NAME]`.
    pub(crate) settings: String,
    pub(crate) is_removed: bool,
    pub(crate) revision: i64,
}

fn tenant_row(row: &Row) -> TenantRow {
    TenantRow {
        name: row[0].text().into(),
        settings: row[1].text().into(),
        is_removed: row[2].integer().is_some(),
        revision: row[3].integer().unwrap_or(0),
    }
}

impl Store {
    pub(crate) async fn tenants_after(&self, revision: i64) -> Result<Vec<TenantRow>> {
        Ok(self.changed_rows("roundhouse_tenants", COLUMNS, revision).await?.iter().map(tenant_row).collect())
    }

    /// `None` also for one that has been removed.
    pub(crate) async fn tenant(&self, name: &str) -> Result<Option<TenantRow>> {
        let sql =
            format!("SELECT {COLUMNS}, revision FROM roundhouse_tenants WHERE name = $1 AND removed IS NULL");
        Ok(self.query(Lane::Quick, &sql, vec![name.into()]).await?.first().map(tenant_row))
    }

    /// Returns false if the name is taken.
    pub(crate) async fn insert_tenant(&self, name: &str, settings: &str) -> Result<bool> {
        let sql = format!(
            "INSERT INTO roundhouse_tenants AS old VALUES ($1, $2, NULL, {REVISION}) ON CONFLICT (name)
            DO UPDATE SET settings = $2, removed = NULL, revision = excluded.revision WHERE old.removed IS NOT NULL"
        );
        self.change_tenant(&sql, vec![name.into(), settings.into()]).await
    }

    /// Returns false if the row has changed since it was read.
    pub(crate) async fn update_tenant(&self, row: &TenantRow) -> Result<bool> {
        let sql = format!(
            "UPDATE roundhouse_tenants SET settings = $2, removed = $3, revision = {REVISION}
            WHERE name = $1 AND revision = $4"
        );
        let removed = row.is_removed.then(now);
        self.change_tenant(
            &sql,
            vec![(*row.name).into(), (*row.settings).into(), removed.into(), row.revision.into()],
        )
        .await
    }

    async fn change_tenant(&self, sql: &str, values: Row) -> Result<bool> {
        self.transact(vec![Statement::once(NEXT_REVISION, vec![]), Statement::guard(sql, values)]).await
    }
}
