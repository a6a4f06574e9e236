//! The admin API: tenants, keys, usage, and steering traffic without a restart. Operators have all of it; a
//! tenant's admins and members have the part that concerns them.

mod access;
mod audit;
mod keys;
mod operations;
mod principal;
mod reports;
mod routes;
mod tenants;
mod wire;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use http::Method;
use http::request::Parts;
use roundhouse_api::{Caller, Error, ErrorKind, SharedLimit, SharedPermit};
use roundhouse_policies::PerMinute;
use roundhouse_protocols::Response;

use self::audit::AuditEntry;
use self::principal::Principal;
use self::routes::{Action, OWN_USAGE, RouteSpec};
use crate::app::ConfigSnapshot;
use crate::{App, lock};

/// For each person who is no operator. Each change is a line of the audit trail, which is kept for ever.
const CHANGES_PER_MINUTE: u32 = 60;

/// What a route may need of its request, beside the head.
pub(crate) struct Call<'a> {
    pub(crate) snapshot: &'a ConfigSnapshot,
    pub(crate) id: &'a str,
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) body: Vec<u8>,
    pub(crate) body_permit: SharedPermit,
}

/// A call of the admin API whose caller may use its route.
pub(crate) struct AdminRoute {
    spec: &'static RouteSpec,
    principal: Principal,
    /// The name or id in its path.
    name: String,
    query: String,
}

/// Keeps those who are no operators from crowding out the operators.
pub(crate) struct AdminLimits {
    changes: Mutex<PerMinute>,
    /// Their calls run one at a time, so an operator's report waits for at most one of theirs. Tenants take turns.
    turns: SharedLimit,
}

impl Default for AdminLimits {
    fn default() -> Self {
        Self { changes: Mutex::default(), turns: SharedLimit::new(1, 1) }
    }
}

impl AdminRoute {
    /// Finds out who calls, and refuses a route that is not for them.
    pub(crate) async fn authorize(
        app: &App,
        request: &Parts,
        method: &Method,
        path: &str,
        key: Option<&str>,
    ) -> Result<Self, Error> {
        let principal = Principal::of(app, request, key).await?;
        let (spec, name) = RouteSpec::find(method, path)?;
        spec.role.map_or(Ok(()), |least| principal.require(least))?;
        let query = request.uri.query().unwrap_or_default().to_owned();
        if !query.is_empty() && !spec.takes_query() {
            return Err(Error::new(ErrorKind::Invalid, format!("{method} {path:.200} takes no query")));
        }
        Ok(Self { spec, principal, name, query })
    }

    pub(crate) fn own_usage(caller: &Caller, query: Option<&str>) -> Self {
        let query = query.unwrap_or_default().to_owned();
        Self { spec: OWN_USAGE, principal: Principal::of_key(caller), name: String::new(), query }
    }

    /// Whose room the body takes, if the route has one. No tenant has such a name.
    pub(crate) fn body_owner(&self) -> Option<Arc<str>> {
        self.spec
            .has_body()
            .then(|| format!("\0{}", self.principal.subject.as_deref().unwrap_or_default()).into())
    }

    pub(crate) async fn respond(self, app: &App, call: Call<'_>) -> Result<Response, Error> {
        let mut _turn = None;
        if !self.principal.is_operator() {
            let subject = self.principal.subject.clone().unwrap_or_default();
            if self.spec.audited_as.is_some()
                && !lock(&app.admin_limits.changes).allows(&subject, CHANGES_PER_MINUTE)
            {
                let message =
                    format!("over the limit of {CHANGES_PER_MINUTE} changes a minute; try again in the next");
                return Err(Error::new(ErrorKind::RateLimited, message));
            }
            if !matches!(self.spec.action, Action::Me | Action::SignOut | Action::Expiry | Action::RevokeKey)
            {
                let tenant = self.principal.roles.tenants.keys().next().cloned().unwrap_or_default();
                _turn = Some(app.admin_limits.turns.acquire(&tenant, 1).await);
            }
        }
        let mut audit = AuditEntry::begin(app, &call, &self);
        let outcome = self.act(app, call, &mut audit).await;
        let result = outcome.as_ref().map(|response| response.status).map_err(|error| error.kind);
        audit.end(result).await;
        Ok(outcome?.with("cache-control", "no-store").with("x-content-type-options", "nosniff"))
    }

    async fn act(&self, app: &App, call: Call<'_>, audit: &mut AuditEntry<'_>) -> Result<Response, Error> {
        let state = &app.policy_state;
        match self.spec.action {
            Action::Me => Ok(access::me(self)),
            Action::SignOut => access::sign_out(self, state).await,
            Action::Access => access::access(self, state, call.snapshot.gateway()?).await,
            Action::Expiry => keys::expiry(self),
            Action::CreateKey => keys::create(self, state, &call.body, audit).await,
            Action::ListKeys => keys::list(self, state).await,
            Action::ChangeKey => keys::change(self, state, &call.body, audit).await,
            Action::RevokeKey => keys::revoke(self, state, audit).await,
            Action::RevokeKeys => keys::revoke_all(self, state, audit).await,
            Action::Usage => reports::usage(self, state).await,
            Action::Requests => reports::requests(self, state).await,
            Action::Story => reports::story(self, state).await,
            Action::Audit => reports::audit(self, state).await,
            Action::ListTenants => Ok(tenants::list(self, app)),
            Action::ShowTenant => tenants::show(self, app),
            Action::CreateTenant => tenants::create(app, &call.body, audit).await,
            Action::ChangeTenant => tenants::change(self, app, &call.body, audit).await,
            Action::RemoveTenant => tenants::remove(self, app).await,
            Action::Suspend(is_on) => tenants::suspend(self, app, is_on).await,
            Action::Metrics => operations::metrics(app, &call).await,
            Action::Models => operations::models(&call),
            Action::Backends => operations::backends(&call),
            Action::Drain(is_on) => operations::drain(self, app, &call, is_on).await,
            Action::Try => operations::try_backend(self, call).await,
            Action::Running => operations::running(self, app),
            Action::Cancel => operations::cancel(self, app),
            Action::CancelAll => operations::cancel_all(self, app),
        }
    }
}
