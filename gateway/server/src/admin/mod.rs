//! The admin API, by which an operator manages keys, reads usage and steers traffic without a restart.

mod accounts;
mod audit;
mod operations;

use std::net::SocketAddr;

use http::Method;
use percent_encoding::percent_decode_str;
use roundhouse_api::{Caller, Error, SharedPermit};
use roundhouse_protocols::Response;

use self::accounts::AccountsRoute;
use self::audit::AuditEntry;
use self::operations::Operation;
use crate::App;
use crate::app::ConfigSnapshot;

/// What a route may need of its request, beside the head.
pub(crate) struct Call<'a> {
    pub(crate) snapshot: &'a ConfigSnapshot,
    pub(crate) id: &'a str,
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) body: Vec<u8>,
    pub(crate) body_permit: SharedPermit,
}

/// A route under `/admin`.
pub(crate) enum AdminRoute {
    Accounts(AccountsRoute),
    Operation(Operation),
}

impl AdminRoute {
    /// Returns the route at `path`, and the method that it takes.
    pub(crate) fn route(method: &Method, path: &str, query: Option<&str>) -> Option<(Method, Self)> {
        let query = query.unwrap_or_default().to_owned();
        let words = Vec::from_iter(path.splitn(6, '/').skip(2));
        let name = |word: &str| percent_decode_str(word).decode_utf8_lossy().into_owned();
        // POST switches on, and DELETE off.
        let (switch, is_on) =
            if method == Method::DELETE { (Method::DELETE, false) } else { (Method::POST, true) };
        Some(match words[..] {
            ["keys"] if method == Method::POST => (Method::POST, Self::Accounts(AccountsRoute::CreateKey)),
            ["keys"] => (Method::GET, Self::Accounts(AccountsRoute::ListKeys(query))),
            ["keys", id] => (Method::DELETE, Self::Accounts(AccountsRoute::RevokeKey(id.into()))),
            ["expiry"] => (Method::GET, Self::Accounts(AccountsRoute::Expiry(query))),
            ["usage"] => (Method::GET, Self::Accounts(AccountsRoute::Usage(query))),
            ["requests"] => (Method::GET, Self::Accounts(AccountsRoute::Requests(query))),
            ["metrics"] => (Method::GET, Self::Operation(Operation::Metrics)),
            ["models"] => (Method::GET, Self::Operation(Operation::Models)),
            ["backends"] => (Method::GET, Self::Operation(Operation::Backends)),
            ["backends", backend, "drain"] => {
                (switch, Self::Operation(Operation::Drain(name(backend), is_on)))
            }
            ["backends", backend, "chat"] => (Method::POST, Self::Operation(Operation::Try(name(backend)))),
            ["tenants"] => (Method::GET, Self::Operation(Operation::Tenants)),
            ["tenants", tenant, "suspend"] => {
                (switch, Self::Operation(Operation::Suspend(name(tenant), is_on)))
            }
            ["running"] if !is_on => (Method::DELETE, Self::Operation(Operation::CancelAll(query))),
            ["running"] => (Method::GET, Self::Operation(Operation::Running(query))),
            ["running", id] => (Method::DELETE, Self::Operation(Operation::Cancel(id.into()))),
            _ => return None,
        })
    }

    pub(crate) fn own_usage(caller: &Caller, query: Option<&str>) -> Self {
        Self::Accounts(AccountsRoute::OwnUsage(caller.tenant.clone(), query.unwrap_or_default().to_owned()))
    }

    pub(crate) fn has_body(&self) -> bool {
        matches!(self, Self::Accounts(AccountsRoute::CreateKey) | Self::Operation(Operation::Try(_)))
    }

    /// What the audit log calls it, and what it is done to. Reports are not audited.
    fn audited_action(&self) -> Option<(&'static str, String)> {
        let (action, subject) = match self {
            Self::Accounts(AccountsRoute::CreateKey) => ("create_key", ""),
            // A key may have been pasted in the place of its id.
            Self::Accounts(AccountsRoute::RevokeKey(id)) => {
                ("revoke_key", if id.starts_with("key_") { &**id } else { "" })
            }
            Self::Operation(Operation::Drain(name, is_on)) => {
                (if *is_on { "drain" } else { "undrain" }, &**name)
            }
            Self::Operation(Operation::Suspend(name, is_on)) => {
                (if *is_on { "suspend" } else { "unsuspend" }, &**name)
            }
            Self::Operation(Operation::Try(name)) => ("try_backend", &**name),
            Self::Operation(Operation::Running(query)) => ("list_running", &**query),
            Self::Operation(Operation::Cancel(which) | Operation::CancelAll(which)) => ("cancel", &**which),
            _ => return None,
        };
        Some((action, subject.chars().take(200).collect()))
    }

    pub(crate) async fn respond(self, app: &App, call: Call<'_>) -> Result<Response, Error> {
        let audit_entry =
            self.audited_action().map(|(action, subject)| AuditEntry::begin(&call, action, subject));
        let outcome = match self {
            Self::Accounts(route) => route.respond(&app.policy_state, &call.body).await,
            Self::Operation(route) => route.respond(app, call).await,
        };
        if let Some(audit_entry) = audit_entry {
            audit_entry.end(&outcome);
        }
        Ok(outcome?.with("cache-control", "no-store").with("x-content-type-options", "nosniff"))
    }
}
