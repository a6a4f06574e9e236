//! Who calls the admin API, and whose keys and usage they may see.

use std::sync::Arc;

use http::request::Parts;
use roundhouse_api::{Caller, Error, ErrorKind};
use roundhouse_policies::{Person, Role, Roles, Viewer};

use crate::{App, sign_in};

/// A caller of the admin API.
#[derive(Default)]
pub(crate) struct Principal {
    pub(super) name: String,
    /// The OIDC subject of a person.
    pub(super) subject: Option<Arc<str>>,
    pub(super) roles: Roles,
    /// The secret of the session by which they came.
    pub(super) session: Option<String>,
}

impl Principal {
    pub(super) async fn of(app: &App, request: &Parts, key: Option<&str>) -> Result<Self, Error> {
        let identity = &app.policy_state.identity;
        let operator = |name: &str| Self {
            name: name.into(),
            roles: Roles { is_operator: true, ..Roles::default() },
            ..Self::default()
        };
        let person = |person: Person, session| Self {
            roles: identity.roles(&person),
            name: person.name,
            subject: Some(person.subject),
            session,
        };
        let Err(refusal) = identity.admin(key) else { return Ok(operator("admin_key")) };
        if !identity.has_admin_key() && app.is_local_only() {
            return Ok(operator("local"));
        }
        if let Some(key) = key {
            return identity.person(key).await?.map(|found| person(found, None)).ok_or(refusal);
        }
        match sign_in::session(request).filter(|_| identity.has_sign_in()) {
            Some(secret) => {
                let found = app.policy_state.store.session(secret).await?;
                let ended = || Error::new(ErrorKind::Unauthorized, "the session has ended; sign in again");
                Ok(person(found.ok_or_else(ended)?, Some(secret.into())))
            }
            None => Err(refusal),
        }
    }

    /// For `/v1/usage`. A person's key shows that person's usage, and any other key its tenant's.
    pub(super) fn of_key(caller: &Caller) -> Self {
        let subject = caller.owner().cloned();
        let role = if subject.is_some() { Role::Member } else { Role::Admin };
        let roles = Roles { is_operator: false, tenants: [(caller.tenant.clone(), role)].into() };
        Self { subject, roles, ..Self::default() }
    }

    /// People can often choose their own name, but never their subject.
    pub(super) fn actor(&self) -> String {
        self.subject
            .as_ref()
            .map_or_else(|| self.name.clone(), |subject| format!("{} ({subject})", self.name))
    }

    pub(super) fn is_operator(&self) -> bool {
        self.roles.is_operator
    }

    pub(super) fn role_in(&self, tenant: &str) -> Option<Role> {
        if self.is_operator() { Some(Role::Operator) } else { self.roles.tenants.get(tenant).copied() }
    }

    /// Refuses somebody who has `least` in no tenant.
    pub(super) fn require(&self, least: Role) -> Result<(), Error> {
        if self.is_operator() || self.roles.tenants.values().any(|role| *role >= least) {
            return Ok(());
        }
        let who = match least {
            Role::Member => "a tenant's members, and you are in no tenant",
            Role::Admin => "a tenant's admins, and operators",
            Role::Operator => "operators",
        };
        Err(Error::new(ErrorKind::Forbidden, format!("this is only for {who}")))
    }

    /// What they may see of `tenant`, where they must have at least the role `least`. Without a tenant, an operator
    /// sees all, and anybody else their only one.
    pub(super) fn viewer(&self, tenant: Option<&str>, least: Role) -> Result<Viewer, Error> {
        if self.is_operator() {
            return Ok(Viewer { tenant: tenant.map(Into::into), ..Viewer::default() });
        }
        let mut viewers = self.viewers(least);
        viewers.retain(|viewer| tenant.is_none() || viewer.tenant.as_deref() == tenant);
        if viewers.len() > 1 {
            let names =
                Vec::from_iter(viewers.iter().filter_map(|viewer| viewer.tenant.as_deref())).join(", ");
            return Err(Error::invalid(
                "tenant",
                format!("must say which of your tenants you mean: {names}"),
            ));
        }
        let problem = match tenant.and_then(|tenant| self.role_in(tenant)) {
            Some(_) => "this is only for that tenant's admins",
            None => "a tenant sees only its own keys and usage",
        };
        viewers.pop().ok_or_else(|| Error::new(ErrorKind::Forbidden, problem).about("tenant"))
    }

    /// All that they may see as at least `least`, for finding something by its id.
    pub(super) fn viewers(&self, least: Role) -> Vec<Viewer> {
        if self.is_operator() {
            return vec![Viewer::default()];
        }
        let viewer = |(tenant, role): (&Arc<str>, &Role)| Viewer {
            tenant: Some(tenant.to_string()),
            member: (*role == Role::Member).then(|| self.subject.clone().unwrap_or_default()),
            hides_members: false,
        };
        self.roles.tenants.iter().filter(|(_, role)| **role >= least).map(viewer).collect()
    }

    /// Returns what `find` finds for the first of their views that has it.
    pub(super) async fn find<T, F>(&self, least: Role, find: impl Fn(Viewer) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut outcome = Err(Error::new(ErrorKind::Forbidden, "you are in no tenant"));
        for viewer in self.viewers(least) {
            outcome = find(viewer).await;
            if !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::NotFound) {
                break;
            }
        }
        outcome
    }
}
