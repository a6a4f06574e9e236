//! Makes, lists, changes and revokes stored keys: any for an operator, the team's for its admin, and a member's own.

use roundhouse_api::{Error, ErrorKind};
use roundhouse_policies::{KeyFilter, KeySettings, NewKey, Role, Table, Viewer};
use roundhouse_protocols::Response;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::audit::AuditEntry;
use super::{AdminRoute, wire};
use crate::PolicyState;
use crate::report::{ReportFormat, time_text};
use crate::settings_json::{change_key_settings, optional_text};

/// The live keys that a member may have in one tenant.
const MAX_KEYS_OF_A_MEMBER: usize = 50;
/// Each body is kept in the audit trail.
const MAX_BODY_BYTES: usize = 4096;

fn key_fields(body: &[u8]) -> Result<Map<String, Value>, Error> {
    let fields = wire::fields(body)?;
    if body.len() > MAX_BODY_BYTES {
        return Err(Error::new(
            ErrorKind::TooLarge,
            format!("a key's settings may have {MAX_BODY_BYTES} bytes"),
        ));
    }
    Ok(fields)
}

fn filter(Viewer { tenant, member, .. }: Viewer) -> KeyFilter {
    KeyFilter { tenant, member, ..KeyFilter::default() }
}

/// The key of the route's id, if the caller may see it as at least `least`.
async fn find(route: &AdminRoute, state: &PolicyState, least: Role) -> Result<Table, Error> {
    let key = |viewer| async move {
        state.store.key(&KeyFilter { id: Some(route.name.clone()), ..filter(viewer) }).await
    };
    route.principal.find(least, key).await
}

fn concern(audit: &mut AuditEntry, key: &Table) {
    audit.concerns(Some(key.first("tenant").text()), key.first("id").text());
}

pub(super) async fn create(
    route: &AdminRoute,
    state: &PolicyState,
    body: &[u8],
    audit: &mut AuditEntry<'_>,
) -> Result<Response, Error> {
    let principal = &route.principal;
    let given = key_fields(body)?;
    let mut fields = given.clone();
    let [tenant, owner] = ["tenant", "owner"].map(|name| fields.shift_remove(name).unwrap_or_default());
    let viewer = principal.viewer(optional_text("tenant", &tenant)?, Role::Member)?;
    let name = viewer.tenant.clone().ok_or_else(|| Error::invalid("tenant", "is required"))?;
    if state.rules.tenant(&name).is_none() {
        // Another replica may have made it a moment ago.
        drop(state.tenants.refresh().await);
    }
    let tenant = state.rules.tenant(&name).ok_or_else(|| Error::invalid("tenant", "must name a tenant"))?;
    audit.concerns(Some(&name), "");
    let mut settings = KeySettings::default();
    change_key_settings(&mut settings, &fields)?;
    tenant.check_quota(&settings.quota, &state.rules.models())?;

    let is_member = viewer.member.is_some();
    let (owner, owner_name) = match (optional_text("owner", &owner)?.map(str::trim), &principal.subject) {
        (Some(""), _) => return Err(Error::invalid("owner", "must not be empty")),
        (Some("me"), None) => {
            return Err(Error::invalid("owner", "can be `me` only for somebody who has signed in"));
        }
        (None, _) if !is_member => (None, None),
        (None | Some("me"), subject) => (subject.as_deref(), Some(&*principal.name)),
        _ if is_member => {
            return Err(Error::new(ErrorKind::Forbidden, "a member makes only their own keys").about("owner"));
        }
        (other, _) => (other, other),
    };
    if is_member {
        tenant.check_members_quota(&settings.quota)?;
        let live = state.store.keys(&KeyFilter { only_live: true, ..filter(viewer) }, None).await?;
        if live.rows.len() >= MAX_KEYS_OF_A_MEMBER {
            let message =
                format!("a member may have {MAX_KEYS_OF_A_MEMBER} live keys in a tenant; revoke one first");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
    }
    let new = NewKey {
        tenant: name,
        owner: owner.map(Into::into),
        owner_name: owner_name.map(Into::into),
        settings,
    };
    let made = state.store.create_key(new).await?;
    concern(audit, &made);
    audit.changed(given);
    Ok(wire::created(wire::row(&made)))
}

pub(super) async fn change(
    route: &AdminRoute,
    state: &PolicyState,
    body: &[u8],
    audit: &mut AuditEntry<'_>,
) -> Result<Response, Error> {
    let fields = key_fields(body)?;
    let key = find(route, state, Role::Admin).await?;
    concern(audit, &key);
    let mut settings = KeySettings::of(&key.rows[0]);
    change_key_settings(&mut settings, &fields)?;
    if let Some(tenant) = state.rules.tenant(key.first("tenant").text()) {
        tenant.check_quota(&settings.quota, &state.rules.models())?;
    }
    let changed = state.store.change_key(&route.name, &settings).await?;
    state.identity.refresh().await;
    audit.changed(fields);
    Ok(wire::row(&changed))
}

pub(super) async fn revoke(
    route: &AdminRoute,
    state: &PolicyState,
    audit: &mut AuditEntry<'_>,
) -> Result<Response, Error> {
    // An operator's revocation takes effect even while the store cannot be read.
    if !route.principal.is_operator() {
        find(route, state, Role::Member).await?;
    }
    let key = state.identity.revoke(&route.name).await?;
    concern(audit, &key);
    Ok(wire::row(&key))
}

/// For somebody who has left. An operator who names no tenant also ends their sessions.
pub(super) async fn revoke_all(
    route: &AdminRoute,
    state: &PolicyState,
    audit: &mut AuditEntry<'_>,
) -> Result<Response, Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Query {
        owner: String,
        tenant: Option<String>,
    }
    let Query { owner, tenant } = wire::query(&route.query)?;
    let owner = owner.trim();
    let viewer = route.principal.viewer(tenant.as_deref(), Role::Admin)?;
    audit.concerns(viewer.tenant.as_deref(), owner);
    let revoked = state.store.revoke_keys_of(owner, viewer.tenant).await?;
    state.identity.refresh().await;
    let ids = Vec::from_iter(revoked.rows.iter().map(|row| row[0].text()));
    audit.changed([("revoked".to_owned(), json!(ids))].into_iter().collect());
    Ok(wire::rows(ReportFormat::Json, &revoked))
}

pub(super) async fn list(route: &AdminRoute, state: &PolicyState) -> Result<Response, Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Query {
        tenant: Option<String>,
        owner: Option<String>,
        search: Option<String>,
        limit: Option<usize>,
        format: Option<String>,
    }
    let Query { tenant, owner, search, limit, format } = wire::query(&route.query)?;
    let format = wire::format(&format)?;
    let viewer = route.principal.viewer(tenant.as_deref(), Role::Member)?;
    Ok(wire::rows(format, &state.store.keys(&KeyFilter { owner, search, ..filter(viewer) }, limit).await?))
}

pub(super) fn expiry(route: &AdminRoute) -> Result<Response, Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Query {
        expires: String,
    }
    let Query { expires } = wire::query(&route.query)?;
    Ok(Response::json(&json!({"expires": time_text(KeySettings::expiry(&expires)?)})))
}
