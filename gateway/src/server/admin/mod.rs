//! The admin API, and the audit log of what is done through it.

mod accounts;
mod incidents;

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Context;
use http::Method;
use percent_encoding::percent_decode_str;
use roundhouse_api::{Caller, Error};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use self::accounts::Accounts;
use self::incidents::Incident;
use super::app::Edition;
use super::{App, Body, Response};
use crate::logs::AUDIT;
use crate::wire::error_code;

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
        let (deed, Call { edition, id, peer, .. }) = (self.deed(), &call);
        let (file, id, peer) = (edition.audit_log.clone(), *id, peer.map(|peer| peer.ip().to_string()));
        let outcome = match self {
            Self::Accounts(route) => route.respond(&app.teams, &call.body).await,
            Self::Incident(route) => route.respond(app, call).await,
        };
        if let Some((action, mut subject)) = deed {
            if let (Ok(Response { body: Body::Whole(made), .. }), "create_key") = (&outcome, action) {
                let made = serde_json::from_slice::<Value>(made).unwrap_or_default();
                subject = made["id"].as_str().unwrap_or_default().into();
            }
            let result = match &outcome {
                Ok(response) if response.status.is_success() => "done",
                Ok(_) => "refused",
                Err(error) => error_code(error.kind),
            };
            tracing::info!(target: AUDIT, id, peer, action, subject, result, "audit");
            let time = jiff::Timestamp::now().to_string();
            let line = json!({"time": time, "id": id, "peer": peer, "action": action, "subject": subject, "result": result});
            let append =
                |file: &Path| anyhow::Ok(open_audit_log(file)?.write_all(format!("{line}\n").as_bytes())?);
            // A full disk is no reason to keep an operator from an incident.
            if let Some(Err(error)) = file.map(|file| block_in_place(|| append(&file))) {
                tracing::error!(id, "{error:#}");
            }
        }
        Ok(outcome?.with("cache-control", "no-store").with("x-content-type-options", "nosniff"))
    }
}

/// For each line anew, so that the file can be rotated by moving it.
pub(super) fn open_audit_log(file: &Path) -> anyhow::Result<File> {
    let opened = File::options().append(true).create(true).mode(0o600).open(file);
    opened.with_context(|| format!("cannot write the `audit_log` {}", file.display()))
}
