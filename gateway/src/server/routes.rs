//! Which paths exist, and who may call each. A route needs a key unless it says otherwise here.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
use roundhouse_api::{Caller, Error, ErrorKind, Request};
use serde_json::json;
use tokio::sync::watch;

use super::admin::Admin;
use super::browser::{self, Cors};
use super::{Body, Response};
use crate::config::Config;
use crate::gateway::Gateway;
use crate::metrics;
use crate::teams::Teams;
use crate::wire::{self, Family, Post};

/// What all listeners share.
pub struct App {
    /// Set once the models have loaded.
    gateway: OnceLock<Gateway>,
    pub teams: Teams,
    local_only: bool,
    wire: wire::Settings,
    pub(super) cors: Cors,
    pub(super) max_body_bytes: usize,
    pub(super) write_timeout: Duration,
    /// Each open request holds a receiver, and ends when this is true.
    pub(super) open_requests: watch::Sender<bool>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Everything,
    /// `/metrics` without a key, `/health`, and nothing else.
    Metrics,
}

/// A request that may go ahead.
pub(super) enum Route {
    Health(Family),
    Metrics,
    Preflight(Response),
    Get(Caller, wire::Get),
    Model(Caller, String),
    Post(Caller, Post),
    Admin(Admin),
}

impl Route {
    pub(super) fn has_body(&self) -> bool {
        matches!(self, Self::Post(..) | Self::Admin(Admin::CreateKey))
    }
}

impl App {
    pub fn new(config: &Config, teams: Teams, local_only: bool) -> Self {
        Self {
            gateway: OnceLock::new(),
            teams,
            local_only,
            wire: wire::Settings::new(config),
            cors: Cors(config.cors_origins.iter().map(|origin| origin.get_ref().0.clone()).collect()),
            max_body_bytes: config.max_body_bytes.get(),
            write_timeout: Duration::from_secs(config.write_timeout_seconds.get().into()),
            open_requests: watch::Sender::new(false),
        }
    }

    pub fn open(&self, gateway: Gateway) -> &Gateway {
        self.gateway.get_or_init(|| gateway)
    }

    /// Returns when no request is open.
    pub async fn idle(&self) {
        self.open_requests.closed().await;
    }

    /// Ends the open requests as if their callers had left.
    pub async fn cut_requests(&self) {
        self.open_requests.send_replace(true);
        self.idle().await;
    }

    /// Decides from the head alone, so that a caller without a key cannot make us read a body.
    pub(super) async fn route(&self, request: &Parts, scope: Scope) -> Result<Route, Error> {
        let (path, key) = (request.uri.path().trim_end_matches('/'), key(&request.headers));
        let (key, identity) = (key.as_deref(), &self.teams.identity);
        let method = if request.method == Method::HEAD { &Method::GET } else { &request.method };
        let unknown =
            || Error::new(ErrorKind::UnknownRoute, format!("there is no route {:.200}", request.uri.path()));
        if self.local_only && scope == Scope::Everything {
            browser::require_local(&request.headers)?;
        }
        let (expected, route) = match (path, scope) {
            ("/health" | "/ping", _) => (Method::GET, Route::Health(Family::of(path))),
            ("/metrics", Scope::Metrics) => (Method::GET, Route::Metrics),
            (_, Scope::Metrics) => return Err(unknown()),
            ("/metrics", _) => (Method::GET, identity.operator(key).map(|()| Route::Metrics)?),
            _ if path.starts_with("/admin/") && (self.local_only || identity.has_admin_key()) => {
                browser::require_no_foreign_origin(&request.headers, "a call to the admin API")?;
                if identity.has_admin_key() {
                    identity.admin(key)?;
                }
                let (expected, route) =
                    Admin::route(method, path, request.uri.query()).ok_or_else(unknown)?;
                (expected, Route::Admin(route))
            }
            _ if method == Method::OPTIONS && self.cors.allowed_origin(&request.headers).is_some() => {
                (Method::OPTIONS, Route::Preflight(browser::preflight(&request.headers)))
            }
            _ => {
                let caller = identity.caller(key).await?;
                // The anonymous tenant would otherwise be open to every site that a user visits.
                if key.is_none()
                    && self.teams.rules.has_tenant(&caller.tenant)
                    && self.cors.allowed_origin(&request.headers).is_none()
                {
                    browser::require_no_foreign_origin(&request.headers, "a request without a key")?;
                }
                match path {
                    "" if method == Method::GET => (Method::GET, Route::Health(Family::Tgi)),
                    _ if let Some(post) = Post::at(path) => (Method::POST, Route::Post(caller, post)),
                    _ if let Some(get) = wire::get(path) => (Method::GET, Route::Get(caller, get)),
                    "/v1/usage" if key.is_none() && self.teams.rules.has_tenant(&caller.tenant) => {
                        return Err(Error::new(
                            ErrorKind::Unauthorized,
                            "no key was sent, and usage is shown only for one",
                        ));
                    }
                    "/v1/usage" => {
                        (Method::GET, Route::Admin(Admin::own_usage(&caller, request.uri.query())))
                    }
                    _ => {
                        let id = path.strip_prefix("/v1/models/").ok_or_else(unknown)?;
                        (
                            Method::GET,
                            Route::Model(caller, percent_decode_str(id).decode_utf8_lossy().into_owned()),
                        )
                    }
                }
            }
        };
        if *method == expected {
            Ok(route)
        } else {
            Err(Error::new(ErrorKind::WrongMethod, format!("{:.200} takes {expected}", request.uri.path())))
        }
    }

    pub(super) async fn respond(&self, route: Route, id: &str, body: Vec<u8>) -> Result<Response, Error> {
        let loading = || {
            Error::new(ErrorKind::Unavailable, "the models are loading").retry_after(Duration::from_secs(1))
        };
        let gateway = self.gateway.get().ok_or_else(loading);
        match route {
            Route::Preflight(response) => Ok(response),
            Route::Health(family) => Ok(match async { gateway?.router.health().await }.await {
                Ok(()) if family == Family::Tgi => Response::empty("text/plain"),
                Ok(()) => Response::json(&json!({"status": "ok"})),
                Err(error) => family.unhealthy(&error),
            }),
            Route::Metrics => {
                let text = metrics::render(gateway?)
                    .await
                    .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
                Ok(Response::new("text/plain; version=0.0.4; charset=utf-8", Body::Whole(text.into())))
            }
            Route::Get(caller, get) => get(gateway?, &caller, &self.wire),
            Route::Model(caller, model) => wire::model(gateway?, &caller, &model),
            Route::Admin(route) => route.respond(&self.teams, &body).await,
            Route::Post(caller, post) => {
                let origin = Request { id: id.to_owned(), caller, ..Request::default() };
                let standing = origin.standing.clone();
                let response = post.answer(gateway?, &self.wire, origin, body).await;
                Ok(response.with_standing(standing.lock().map(|standing| *standing).unwrap_or_default()))
            }
        }
    }
}

/// An empty key is none. One that is not text is still a key, and a wrong one.
fn key(headers: &HeaderMap) -> Option<Cow<'_, str>> {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(key)
    });
    let keys = bearer.into_iter().chain(headers.get("x-api-key").map(|value| value.as_bytes()));
    // A key without its scheme is a wrong one, and must not be metered as none.
    let unlabelled = headers
        .get(AUTHORIZATION)
        .filter(|value| !value.as_bytes().trim_ascii().eq_ignore_ascii_case(b"bearer"));
    let keys = keys.chain(
        unlabelled.filter(|value| bearer.is_none() && !value.is_empty()).map(|_| &b"not a bearer token"[..]),
    );
    keys.map(<[u8]>::trim_ascii).find(|key| !key.is_empty()).map(String::from_utf8_lossy)
}
