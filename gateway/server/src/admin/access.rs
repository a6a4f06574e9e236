//! What the dashboard asks about its user: who they are, their models, and what is left of their budgets.

use std::sync::Arc;

use roundhouse_api::{Caller, Error, KeyProfile};
use roundhouse_policies::{BUDGETS, Budget, OrderKind, Role, Viewer};
use roundhouse_protocols::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AdminRoute, wire};
use crate::gateway::Gateway;
use crate::settings_json::describe_quota;
use crate::{PolicyState, budgets, sign_in};

pub(super) fn me(route: &AdminRoute) -> Response {
    let principal = &route.principal;
    let tenants =
        principal.roles.tenants.iter().map(|(name, role)| json!({"name": name, "role": <&str>::from(role)}));
    Response::json(&json!({
        "name": principal.name, "subject": principal.subject, "operator": principal.is_operator(),
        "tenants": Value::from_iter(tenants),
    }))
}

pub(super) async fn sign_out(route: &AdminRoute, state: &PolicyState) -> Result<Response, Error> {
    if let Some(session) = &route.principal.session {
        state.store.end_session(session).await?;
    }
    Ok(sign_in::forget_session(Response::json(&json!({}))))
}

pub(super) async fn access(
    route: &AdminRoute,
    state: &PolicyState,
    gateway: &Gateway,
) -> Result<Response, Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Query {
        tenant: Option<String>,
    }
    let principal = &route.principal;
    let Query { tenant } = wire::query(&route.query)?;
    let name = principal.viewer(tenant.as_deref(), Role::Member)?.tenant;
    let name = name.ok_or_else(|| Error::invalid("tenant", "is required"))?;
    let tenant = state.rules.tenant(&name).ok_or_else(|| wire::absent("tenant", &name))?;

    state.catch_up_ledger().await;
    let mut holders = vec![("tenant", tenant.budget, None)];
    if let Some(subject) = &principal.subject {
        holders.push(("member", Budget::of(&tenant.per_member), Some(subject.clone())));
    }
    let mut all_budgets = Vec::new();
    for (holder, budget, member) in holders {
        let spent =
            budgets::spent(&state.store, Viewer { tenant: Some(name.clone()), member, hides_members: false })
                .await?;
        for (kind, limit, left) in
            budgets::left(&budget, spent.get(&name).copied().unwrap_or([0; BUDGETS.len()]))
        {
            all_budgets.push(json!({"of": holder, "budget": kind.setting, "limit": limit, "left": left}));
        }
    }

    let profile = KeyProfile { owner: principal.subject.clone(), ..KeyProfile::default() };
    let caller =
        Caller { tenant: tenant.name.clone(), profile: Some(Arc::new(profile)), ..Caller::default() };
    let model = |name: String| {
        let mut aliases = Vec::from_iter(
            gateway.aliases.iter().filter(|(_, model)| **model == name).map(|(alias, _)| alias),
        );
        aliases.sort();
        let can_chat = gateway.router.routes[&name].describe(&name)["can_chat"].take();
        json!({"name": name, "aliases": aliases, "can_chat": can_chat})
    };
    Ok(Response::json(&json!({
        "tenant": name,
        "suspended": state.orders.is_on(OrderKind::Suspend, &name),
        "models": Value::from_iter(gateway.access.models(&caller, None).into_iter().map(model)),
        "default_model": tenant.default_model,
        "budgets": all_budgets,
        "per_key": describe_quota(&tenant.per_key),
    })))
}
