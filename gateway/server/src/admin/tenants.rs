//! Lists tenants, and makes, changes, suspends and removes them.

use roundhouse_api::{Error, ErrorKind};
use roundhouse_policies::{OrderKind, Role, Tenant};
use roundhouse_protocols::Response;
use serde_json::Value;
use tokio::task::block_in_place;

use super::audit::AuditEntry;
use super::operations::give_order;
use super::{AdminRoute, wire};
use crate::App;
use crate::settings_json::{describe_tenant, optional_text};

fn describe(app: &App, tenant: &Tenant) -> Value {
    let mut described = describe_tenant(tenant);
    described["suspended"] = app.policy_state.orders.is_on(OrderKind::Suspend, &tenant.name).into();
    described["refusal"] = app.shared.telemetry.refusals.describe(tenant);
    described
}

pub(super) fn list(route: &AdminRoute, app: &App) -> Response {
    let mut tenants = app.policy_state.rules.tenants();
    tenants.retain(|tenant| route.principal.role_in(&tenant.name) >= Some(Role::Admin));
    block_in_place(|| wire::list(tenants.iter().map(|tenant| describe(app, tenant))))
}

pub(super) fn show(route: &AdminRoute, app: &App) -> Result<Response, Error> {
    route.principal.viewer(Some(&route.name), Role::Admin)?;
    let tenant =
        app.policy_state.rules.tenant(&route.name).ok_or_else(|| wire::absent("tenant", &route.name))?;
    Ok(Response::json(&describe(app, &tenant)))
}

pub(super) async fn create(app: &App, body: &[u8], audit: &mut AuditEntry<'_>) -> Result<Response, Error> {
    let state = &app.policy_state;
    let mut settings = wire::fields(body)?;
    let name = settings.shift_remove("name").unwrap_or_default();
    let name = optional_text("name", &name)?.ok_or_else(|| Error::invalid("name", "is required"))?;
    audit.concerns(Some(name), name);
    if !state.identity.has_admin_key() && !state.identity.has_sign_in() {
        let message = "with a tenant this server would need keys, and nobody could use the admin API; set `admin_key` first";
        return Err(Error::new(ErrorKind::Conflict, message));
    }
    let tenant = state.tenants.create(name, &settings).await?;
    audit.changed(settings);
    app.apply_tenants();
    Ok(wire::created(Response::json(&describe(app, &tenant))))
}

pub(super) async fn change(
    route: &AdminRoute,
    app: &App,
    body: &[u8],
    audit: &mut AuditEntry<'_>,
) -> Result<Response, Error> {
    let mut patch = wire::fields(body)?;
    if patch.shift_remove("name").is_some_and(|name| name != route.name) {
        return Err(Error::invalid("name", "cannot be changed, since keys and usage go by it"));
    }
    let tenant = app.policy_state.tenants.change(&route.name, &patch).await?;
    audit.changed(patch);
    app.apply_tenants();
    Ok(Response::json(&describe(app, &tenant)))
}

pub(super) async fn remove(route: &AdminRoute, app: &App) -> Result<Response, Error> {
    let state = &app.policy_state;
    let tenant = state.tenants.remove(&route.name).await?;
    state.identity.refresh().await;
    drop(state.orders.sync().await);
    Ok(Response::json(&describe(app, &tenant)))
}

pub(super) async fn suspend(route: &AdminRoute, app: &App, is_on: bool) -> Result<Response, Error> {
    let found = app.policy_state.rules.tenants().into_iter().find(|tenant| *tenant.name == route.name);
    let tenant = found.ok_or_else(|| wire::absent("tenant", &route.name))?;
    give_order(app, OrderKind::Suspend, &route.name, is_on).await?;
    Ok(Response::json(&describe(app, &tenant)))
}
