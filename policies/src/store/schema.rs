//! The tables' version, and the steps from each version to the next.

use anyhow::{Context, Result, ensure};

use super::sql::{Lane, Sql, Statement};

/// Add to these, and never change one. Each is statements apart by semicolons. In an upgrade the release before
/// still writes for a while, so a step adds no column to a table whose writers do not name their columns.
pub(super) const MIGRATIONS: &[&str] =
    &[include_str!("migrations/1.sql"), include_str!("migrations/2.sql"), include_str!("migrations/3.sql")];
pub(super) const VERSION: &str = "SELECT version FROM roundhouse_schema";

const FOUNDATION: &str =
    "CREATE TABLE IF NOT EXISTS roundhouse_schema (version BIGINT NOT NULL, key_revision BIGINT NOT NULL);
    INSERT INTO roundhouse_schema SELECT 0, 0 WHERE NOT EXISTS (SELECT 1 FROM roundhouse_schema)";
const EVERY_TABLE: &str =
    "SELECT roundhouse_keys.id FROM roundhouse_keys, roundhouse_requests, roundhouse_totals,
    roundhouse_spending, roundhouse_batches, roundhouse_orders, roundhouse_refusals, roundhouse_all_records,
    roundhouse_all_sums, roundhouse_rejections, roundhouse_tenants, roundhouse_audit, roundhouse_sessions,
    roundhouse_alerts LIMIT 0";

pub(super) fn supported(version: i64) -> Result<()> {
    ensure!(version > 0, "it is corrupt: its schema has no version");
    ensure!(
        version <= MIGRATIONS.len() as i64,
        "its schema has version {version}, and this Roundhouse knows up to {}; upgrade Roundhouse",
        MIGRATIONS.len()
    );
    Ok(())
}

/// Each step is one transaction, and is taken by the first of the replicas that start together.
pub(super) async fn migrate(sql: &dyn Sql, migrations: &[&str]) -> Result<()> {
    // A store that fails to answer is taken for a new one. If it is not, the guard below says so.
    let found = version(sql).await.ok();
    found.map_or(Ok(()), supported)?;
    for (from, script) in (0..).zip(migrations).skip(found.unwrap_or(0) as usize) {
        let plain = |script: &str| {
            Vec::from_iter(
                sql.migration(script).split(';').map(|statement| Statement::once(statement, vec![])),
            )
        };
        let mut statements = plain(FOUNDATION);
        let advance = "UPDATE roundhouse_schema SET version = version + 1 WHERE version = $1";
        statements.push(Statement::guard(advance, vec![from.into()]));
        statements.extend(plain(script));
        sql.transact(statements)
            .await
            .with_context(|| format!("cannot bring its schema to version {}", from + 1))?;
    }
    if found.is_none() {
        supported(version(sql).await?)?;
    }
    sql.query(Lane::Quick, EVERY_TABLE, vec![]).await.context("it is corrupt")?;
    Ok(())
}

async fn version(sql: &dyn Sql) -> Result<i64> {
    let rows = sql.query(Lane::Quick, VERSION, vec![]).await?;
    Ok(rows.first().and_then(|row| row[0].integer()).unwrap_or(0))
}
