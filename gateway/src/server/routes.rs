//! Which paths exist, and who may call each. A route needs a key unless it says otherwise here.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
use roundhouse_api::{Caller, Error, ErrorKind, Request, Trace};
use serde_json::json;

use super::admin::{Admin, Call};
use super::app::Edition;
use super::{App, Body, Response, browser, ui};
use crate::metrics;
use crate::wire::{self, Family, Post};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Everything,
    /// `/metrics` without a key, `/health`, and nothing else.
    Metrics,
}

/// A request that may go ahead.
pub(super) enum Route {
    Ready(Family),
    Live,
    Metrics,
    Fixed(Response),
    Get(Caller, wire::Get),
    Model(Caller, String),
    Post(Caller, Post, Option<Arc<Trace>>),
    Admin(Admin),
}

impl Route {
    pub(super) fn has_body(&self) -> bool {
        matches!(self, Self::Post(..)) || matches!(self, Self::Admin(admin) if admin.has_body())
    }
}

fn unknown(request: &Parts) -> Error {
    Error::new(ErrorKind::UnknownRoute, format!("there is no route {:.200}", request.uri.path()))
}

impl App {
    /// Decides from the head alone, so that a caller without a key cannot make us read a body.
    pub(super) async fn route(
        &self,
        edition: &Edition,
        request: &Parts,
        scope: Scope,
    ) -> Result<Route, Error> {
        let (path, key) = (request.uri.path().trim_end_matches('/'), key(&request.headers));
        let (key, identity) = (key.as_deref(), &self.teams.identity);
        let method = if request.method == Method::HEAD { &Method::GET } else { &request.method };
        let has_admin = || self.local_only || identity.has_admin_key();
        if self.local_only && scope == Scope::Everything {
            browser::require_local(request)?;
        }
        let is_shared = edition.cors.allowed_origin(&request.headers).is_some();
        let (expected, route) = match (path, scope) {
            ("/health" | "/health/ready" | "/ping", _) => (Method::GET, Route::Ready(Family::of(path))),
            ("/health/live", _) => (Method::GET, Route::Live),
            ("/metrics", Scope::Metrics) => (Method::GET, Route::Metrics),
            (_, Scope::Metrics) => return Err(unknown(request)),
            ("/metrics", _) => (Method::GET, identity.operator(key).map(|()| Route::Metrics)?),
            _ if let Some(file) = ui::file(path).filter(|_| has_admin()) => (Method::GET, Route::Fixed(file)),
            _ if path.starts_with("/admin/") && has_admin() => {
                browser::require_own_origin(request)?;
                if identity.has_admin_key() {
                    identity.admin(key)?;
                }
                let found = Admin::route(method, path, request.uri.query());
                found
                    .map(|(expected, route)| (expected, Route::Admin(route)))
                    .ok_or_else(|| unknown(request))?
            }
            _ if method == Method::OPTIONS && is_shared => {
                (Method::OPTIONS, Route::Fixed(browser::preflight(&request.headers)))
            }
            _ => {
                let caller = identity.caller(key).await?;
                // The anonymous tenant would otherwise be open to every site that a user visits.
                if key.is_none() && self.teams.rules.has_tenant(&caller.tenant) {
                    if !is_shared {
                        browser::require_no_foreign_origin(&request.headers, "a request without a key")?;
                    }
                    if path == "/v1/usage" {
                        return Err(Error::new(
                            ErrorKind::Unauthorized,
                            "no key was sent, and usage is shown only for one",
                        ));
                    }
                }
                self.shared.control.admit(&caller)?;
                tenants_route(caller, method, path, request).ok_or_else(|| unknown(request))?
            }
        };
        if *method == expected {
            Ok(route)
        } else {
            Err(Error::new(ErrorKind::WrongMethod, format!("{:.200} takes {expected}", request.uri.path())))
        }
    }

    pub(super) async fn respond(&self, route: Route, call: Call<'_>) -> Result<Response, Error> {
        let (gateway, settings) = (call.edition.gateway(), &call.edition.wire);
        let health = |family: Family, outcome: Result<(), Error>| match outcome {
            Ok(()) if family == Family::Tgi => Response::empty("text/plain"),
            Ok(()) => Response::json(&json!({"status": "ok"})),
            Err(error) => family.unhealthy(&error),
        };
        match route {
            Route::Fixed(response) => Ok(response),
            Route::Ready(family) if self.has_resigned() => {
                Ok(family.unhealthy(&Error::new(ErrorKind::Unavailable, "the server is stopping")))
            }
            Route::Ready(family) => Ok(health(family, async { gateway?.router.health().await }.await)),
            Route::Live => Ok(health(
                Family::OpenAi,
                match gateway {
                    Ok(gateway) => gateway.router.health().await,
                    Err(_) => Ok(()),
                },
            )),
            Route::Metrics => {
                let text = metrics::render(gateway?, true).await?;
                Ok(Response::new(metrics::CONTENT_TYPE, Body::Whole(text.into())))
            }
            Route::Get(caller, get) => get(gateway?, &caller, settings),
            Route::Model(caller, model) => wire::model(gateway?, &caller, &model),
            // Rare, and large: it is not to be part of every request's state.
            Route::Admin(route) => Box::pin(route.respond(self, call)).await,
            Route::Post(caller, post, trace) => {
                let origin = Request { id: call.id.to_owned(), caller, trace, ..Request::default() };
                let rate_limit_status = origin.rate_limit_status.clone();
                let response = post.answer(gateway?, settings, origin, call.body).await;
                Ok(response.with_rate_limit_status(
                    rate_limit_status.lock().map(|rate_limit_status| *rate_limit_status).unwrap_or_default(),
                ))
            }
        }
    }
}

/// With the method that it takes.
fn tenants_route(caller: Caller, method: &Method, path: &str, request: &Parts) -> Option<(Method, Route)> {
    let header = |name| request.headers.get(name)?.to_str().ok();
    Some(match path {
        "" if method == Method::GET => (Method::GET, Route::Ready(Family::Tgi)),
        _ if let Some(post) = Post::at(path) => {
            let trace = header("traceparent").and_then(|parent| Trace::parse(parent, header("tracestate")));
            (Method::POST, Route::Post(caller, post, trace.map(Arc::new)))
        }
        _ if let Some(get) = wire::get(path) => (Method::GET, Route::Get(caller, get)),
        "/v1/usage" => (Method::GET, Route::Admin(Admin::own_usage(&caller, request.uri.query()))),
        _ => {
            let id = percent_decode_str(path.strip_prefix("/v1/models/")?).decode_utf8_lossy();
            (Method::GET, Route::Model(caller, id.into_owned()))
        }
    })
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
