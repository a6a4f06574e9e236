//! Usage, requests, one request's story, and the audit trail.

use roundhouse_api::Error;
use roundhouse_policies::{Role, Table};
use roundhouse_protocols::Response;

use super::routes::OWN_USAGE;
use super::{AdminRoute, wire};
use crate::PolicyState;
use crate::report::{AuditQuery, UsageQuery};

/// What the backends cost is the operator's business alone.
fn shown_to(route: &AdminRoute, table: Table) -> Table {
    if route.principal.is_operator() { table } else { table.without("backend_cost") }
}

pub(super) async fn usage(route: &AdminRoute, state: &PolicyState) -> Result<Response, Error> {
    let query: UsageQuery = wire::query(&route.query)?;
    let format = wire::format(&query.format)?;
    let mut viewer = route.principal.viewer(query.tenant.as_deref(), Role::Member)?;
    if route.spec.path == OWN_USAGE.path {
        viewer.hides_members = viewer.member.is_none() && state.identity.has_sign_in();
    } else {
        // A program may poll with its key, and is not to decide how often the ledger is written.
        state.catch_up_ledger().await;
    }
    let labels = if query.has_labels() { state.rules.labels() } else { Default::default() };
    let table = query.totals(&state.store, viewer, labels).await?;
    Ok(wire::rows(format, &shown_to(route, table)))
}

pub(super) async fn requests(route: &AdminRoute, state: &PolicyState) -> Result<Response, Error> {
    let query: UsageQuery = wire::query(&route.query)?;
    let format = wire::format(&query.format)?;
    let viewer = route.principal.viewer(query.tenant.as_deref(), Role::Member)?;
    state.catch_up_ledger().await;
    Ok(wire::rows(format, &shown_to(route, query.requests(&state.store, viewer).await?)))
}

pub(super) async fn story(route: &AdminRoute, state: &PolicyState) -> Result<Response, Error> {
    state.catch_up_ledger().await;
    let story = |viewer| async move { state.store.story(&route.name, &viewer).await };
    Ok(wire::row(&shown_to(route, route.principal.find(Role::Member, story).await?)))
}

pub(super) async fn audit(route: &AdminRoute, state: &PolicyState) -> Result<Response, Error> {
    let mut query: AuditQuery = wire::query(&route.query)?;
    let format = wire::format(&query.format)?;
    query.tenant = route.principal.viewer(query.tenant.as_deref(), Role::Admin)?.tenant;
    Ok(wire::rows(format, &query.lines(&state.store).await?))
}
