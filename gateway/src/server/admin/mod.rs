//! The admin API.

mod accounts;
mod audit;
mod incidents;

use std::net::SocketAddr;

use http::Method;
use percent_encoding::percent_decode_str;
use roundhouse_api::{Caller, Error};

use self::accounts::Accounts;
use self::audit::Deed;
pub(super) use self::audit::open_audit_log;
use self::incidents::Incident;
use super::app::Edition;
use super::{App, Response};

/// What a route may need of its request, beside the head.
pub(super) struct Call<'a> {
    pub(super) edition: &'a Edition,
    pub(super) id: &'a str,
    pub(super) peer: Option<SocketAddr>,
    pub(super) body: Vec<u8>,
}

pub(super) enum Admin {
    Accounts(Accounts),
    Incident(Incident),
}

impl Admin {
    /// With the method that it takes.
    pub(super) fn route(method: &Method, path: &str, query: Option<&str>) -> Option<(Method, Self)> {
        let (query, words) =
            (query.unwrap_or_default().to_owned(), Vec::from_iter(path.splitn(6, '/').skip(2)));
        let name = |word: &str| percent_decode_str(word).decode_utf8_lossy().into_owned();
        // POST switches on, and DELETE off.
        let (switch, is_on) =
            if method == Method::DELETE { (Method::DELETE, false) } else { (Method::POST, true) };
        Some(match words[..] {
            ["keys"] if method == Method::POST => (Method::POST, Self::Accounts(Accounts::CreateKey)),
            ["keys"] => (Method::GET, Self::Accounts(Accounts::ListKeys(query))),
            ["keys", id] => (Method::DELETE, Self::Accounts(Accounts::RevokeKey(id.into()))),
            ["usage"] => (Method::GET, Self::Accounts(Accounts::Usage(query))),
            ["requests"] => (Method::GET, Self::Accounts(Accounts::Requests(query))),
            ["metrics"] => (Method::GET, Self::Incident(Incident::Metrics)),
            ["models"] => (Method::GET, Self::Incident(Incident::Models)),
            ["backends"] => (Method::GET, Self::Incident(Incident::Backends)),
            ["backends", backend, "drain"] => (switch, Self::Incident(Incident::Drain(name(backend), is_on))),
            ["backends", backend, "chat"] => (Method::POST, Self::Incident(Incident::Try(name(backend)))),
            ["tenants"] => (Method::GET, Self::Incident(Incident::Tenants)),
            ["tenants", tenant, "suspend"] => {
                (switch, Self::Incident(Incident::Suspend(name(tenant), is_on)))
            }
            ["running"] if !is_on => (Method::DELETE, Self::Incident(Incident::CancelAll(query))),
            ["running"] => (Method::GET, Self::Incident(Incident::Running(query))),
            ["running", id] => (Method::DELETE, Self::Incident(Incident::Cancel(id.into()))),
            _ => return None,
        })
    }

    pub(super) fn own_usage(caller: &Caller, query: Option<&str>) -> Self {
        Self::Accounts(Accounts::OwnUsage(caller.tenant.clone(), query.unwrap_or_default().to_owned()))
    }

    pub(super) fn has_body(&self) -> bool {
        matches!(self, Self::Accounts(Accounts::CreateKey) | Self::Incident(Incident::Try(_)))
    }

    /// What the audit log calls it, and what it is done to. Reports are not audited.
    fn deed(&self) -> Option<(&'static str, String)> {
        let (action, subject) = match self {
            Self::Accounts(Accounts::CreateKey) => ("create_key", ""),
            // A key may have been pasted in the place of its id.
            Self::Accounts(Accounts::RevokeKey(id)) => {
                ("revoke_key", if id.starts_with("key_") { &**id } else { "" })
            }
            Self::Incident(Incident::Drain(name, is_on)) => {
                (if *is_on { "drain" } else { "undrain" }, &**name)
            }
            Self::Incident(Incident::Suspend(name, is_on)) => {
                (if *is_on { "suspend" } else { "unsuspend" }, &**name)
            }
            Self::Incident(Incident::Try(name)) => ("try_backend", &**name),
            Self::Incident(Incident::Running(query)) => ("list_running", &**query),
            Self::Incident(Incident::Cancel(which) | Incident::CancelAll(which)) => ("cancel", &**which),
            _ => return None,
        };
        Some((action, subject.chars().take(200).collect()))
    }

    pub(super) async fn respond(self, app: &App, call: Call<'_>) -> Result<Response, Error> {
        let deed = self.deed().map(|(action, subject)| Deed::begin(&call, action, subject));
        let outcome = match self {
            Self::Accounts(route) => route.respond(&app.teams, &call.body).await,
            Self::Incident(route) => route.respond(app, call).await,
        };
        deed.into_iter().for_each(|deed| deed.end(&outcome));
        Ok(outcome?.with("cache-control", "no-store").with("x-content-type-options", "nosniff"))
    }
}
