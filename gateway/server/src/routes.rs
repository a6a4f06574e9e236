//! Which paths exist, and who may call each. A route needs a key unless it says otherwise here.

use std::borrow::Cow;
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, Method};
use percent_encoding::percent_decode_str;
use roundhouse_api::{Caller, Error, ErrorKind, Trace};
use roundhouse_policies::Rejection;
use roundhouse_protocols::{
    ApiFamily, Body, GetHandler, PostRoute, Response, canonical_path, get_handler, get_model,
};
use serde_json::json;

use crate::admin::{AdminRoute, Call};
use crate::app::ConfigSnapshot;
use crate::catalog::CallerCatalog;
use crate::credentials::Credentials;
use crate::sign_in::SignIn;
use crate::stages::{self, Incoming};
use crate::telemetry::capture::Traffic;
use crate::telemetry::metrics;
use crate::{App, browser, budgets, ui};

/// Which routes a listener serves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Everything,
    /// `/metrics` without a key, `/health`, and nothing else.
    Metrics,
}

/// What a request asks for, once its head has shown that it may go ahead.
pub(crate) enum HttpRoute {
    Ready(ApiFamily),
    Live,
    Metrics,
    Fixed(Response),
    Get(Caller, GetHandler),
    Model(Caller, String),
    Post(Caller, PostHead),
    Admin(Box<AdminRoute>),
    SignIn(Box<SignIn>),
}

/// What the head of a request for a model says, beside its key.
pub(crate) struct PostHead {
    route: PostRoute,
    trace: Option<Arc<Trace>>,
    traffic: Traffic,
    client_request_id: Option<String>,
}

impl HttpRoute {
    pub(crate) fn caller(&self) -> Option<&Caller> {
        if let Self::Post(caller, _) = self { Some(caller) } else { None }
    }

    /// The tenant whose room the body takes, if the route has a body.
    pub(crate) fn body_owner(&self) -> Option<Arc<str>> {
        match self {
            Self::Post(caller, ..) => Some(caller.tenant.clone()),
            Self::Admin(admin) => admin.body_owner(),
            _ => None,
        }
    }
}

fn unknown(request: &Parts) -> Error {
    Error::new(ErrorKind::UnknownRoute, format!("there is no route {:.200}", request.uri.path()))
}

impl App {
    /// Decides from the head alone, so that a caller without a key cannot make us read a body.
    pub(crate) async fn route(
        &self,
        snapshot: &ConfigSnapshot,
        request: &Parts,
        scope: Scope,
        id: &str,
    ) -> Result<HttpRoute, Error> {
        let path = &*canonical_path(request.uri.path());
        let key = key(&request.headers);
        let key = key.as_deref();
        let identity = &self.policy_state.identity;
        let method = if request.method == Method::HEAD { &Method::GET } else { &request.method };
        let has_admin = || self.is_local_only() || identity.has_admin_key() || identity.has_sign_in();
        if self.is_local_only() && scope == Scope::Everything {
            browser::require_local(request)?;
        }
        let is_allowed_origin = snapshot.http.cors.allowed_origin(&request.headers).is_some();
        let (expected, route) = match (path, scope) {
            ("/health" | "/health/ready" | "/ping", _) => {
                (Method::GET, HttpRoute::Ready(ApiFamily::of(path)))
            }
            ("/health/live", _) => (Method::GET, HttpRoute::Live),
            ("/metrics", Scope::Metrics) => (Method::GET, HttpRoute::Metrics),
            (_, Scope::Metrics) => return Err(unknown(request)),
            ("/metrics", _) => (Method::GET, identity.operator(key).map(|()| HttpRoute::Metrics)?),
            ("/ui/ways-in", _) if has_admin() => {
                let ways = json!({"admin_key": identity.has_admin_key(), "oidc": identity.has_sign_in()});
                (Method::GET, HttpRoute::Fixed(Response::json(&ways).with("cache-control", "no-store")))
            }
            ("/ui/sign-in" | "/ui/callback", _) if identity.has_sign_in() => {
                let step = SignIn::new(self, request, snapshot.http.tls.is_some(), path == "/ui/callback");
                (Method::GET, HttpRoute::SignIn(Box::new(step)))
            }
            _ if let Some(file) = ui::file(path)
                && has_admin() =>
            {
                (Method::GET, HttpRoute::Fixed(file))
            }
            _ if path.starts_with("/admin/") && has_admin() => {
                browser::require_own_origin(request)?;
                let route = Box::pin(AdminRoute::authorize(self, request, method, path, key)).await?;
                return Ok(HttpRoute::Admin(Box::new(route)));
            }
            _ if method == Method::OPTIONS && is_allowed_origin => {
                (Method::OPTIONS, HttpRoute::Fixed(browser::preflight(&request.headers)))
            }
            _ => {
                let credentials = Credentials { key, head: request, is_allowed_origin };
                let caller = stages::identify(self, credentials).await.map_err(|(error, caller)| {
                    self.reject(id, request, caller.as_ref(), &error);
                    error
                })?;
                tenants_route(caller, method, path, request).ok_or_else(|| unknown(request))?
            }
        };
        if *method == expected {
            Ok(route)
        } else {
            Err(Error::new(ErrorKind::WrongMethod, format!("{:.200} takes {expected}", request.uri.path())))
        }
    }

    /// Gives a story to a request for a model that is refused before its body has been read.
    pub(crate) fn reject(&self, id: &str, request: &Parts, caller: Option<&Caller>, error: &Error) {
        let route = canonical_path(request.uri.path());
        if request.method == Method::POST && PostRoute::at(&route).is_some() {
            let client_request_id = client_request_id(&request.headers);
            let client_request_id = client_request_id.as_deref();
            self.policy_state.ledger.reject(Rejection {
                id,
                client_request_id,
                route: &route,
                caller,
                error,
            });
        }
    }

    pub(crate) async fn respond(&self, route: HttpRoute, call: Call<'_>) -> Result<Response, Error> {
        let gateway = call.snapshot.gateway();
        let settings = &call.snapshot.http.protocols;
        let health = |family: ApiFamily, outcome: Result<(), Error>| match outcome {
            Ok(()) if family == ApiFamily::Tgi => Response::empty("text/plain"),
            Ok(()) => Response::json(&json!({"status": "ok"})),
            Err(error) => family.unhealthy(&error),
        };
        match route {
            HttpRoute::Fixed(response) => Ok(response),
            HttpRoute::Ready(family) if self.is_draining() => {
                Ok(family.unhealthy(&Error::new(ErrorKind::Unavailable, "the server is stopping")))
            }
            HttpRoute::Ready(family) => Ok(health(family, async { gateway?.router.health().await }.await)),
            HttpRoute::Live => Ok(health(
                ApiFamily::OpenAi,
                match gateway {
                    Ok(gateway) => gateway.router.health().await,
                    Err(_) => Ok(()),
                },
            )),
            HttpRoute::Metrics => {
                let text = metrics::render(&gateway?.router, &self.shared.telemetry, true).await?
                    + &Box::pin(budgets::metrics(&self.policy_state)).await;
                Ok(Response::new(metrics::CONTENT_TYPE, Body::Whole(text.into())))
            }
            HttpRoute::Get(caller, get) => {
                get(&CallerCatalog { gateway: gateway?, caller: &caller }, settings)
            }
            HttpRoute::Model(caller, model) => {
                get_model(&CallerCatalog { gateway: gateway?, caller: &caller }, &model)
            }
            // Rare, and large: it is not to be part of every request's state.
            HttpRoute::Admin(route) => Box::pin(route.respond(self, call)).await,
            HttpRoute::SignIn(step) => Ok(Box::pin(step.respond(self, &call)).await),
            HttpRoute::Post(caller, PostHead { route, trace, traffic, client_request_id }) => {
                let gateway = gateway.inspect_err(|error| {
                    let client_request_id = client_request_id.as_deref();
                    let rejection = Rejection {
                        id: call.id,
                        client_request_id,
                        route: route.path(),
                        caller: Some(&caller),
                        error,
                    };
                    self.policy_state.ledger.reject(rejection);
                })?;
                let incoming = Incoming {
                    route,
                    id: call.id,
                    client_request_id,
                    trace,
                    traffic,
                    pinned_backend: None,
                    body: call.body,
                    bodies: &call.snapshot.bodies,
                    body_permit: call.body_permit,
                };
                Ok(stages::serve(gateway, settings, &caller, incoming).await)
            }
        }
    }
}

/// Returns the tenant's route at `path`, and the method that it takes.
fn tenants_route(
    caller: Caller,
    method: &Method,
    path: &str,
    request: &Parts,
) -> Option<(Method, HttpRoute)> {
    let header = |name| request.headers.get(name)?.to_str().ok();
    Some(match path {
        "" if method == Method::GET => (Method::GET, HttpRoute::Ready(ApiFamily::Tgi)),
        _ if let Some(post) = PostRoute::at(path) => {
            let trace = header("traceparent").and_then(|parent| Trace::parse(parent, header("tracestate")));
            let head = PostHead {
                route: post,
                trace: trace.map(Arc::new),
                traffic: Traffic::of(header("user-agent")),
                client_request_id: client_request_id(&request.headers).map(Cow::into_owned),
            };
            (Method::POST, HttpRoute::Post(caller, head))
        }
        _ if let Some(get) = get_handler(path) => (Method::GET, HttpRoute::Get(caller, get)),
        "/v1/usage" => {
            (Method::GET, HttpRoute::Admin(Box::new(AdminRoute::own_usage(&caller, request.uri.query()))))
        }
        _ => {
            let id = percent_decode_str(path.strip_prefix("/v1/models/")?).decode_utf8_lossy();
            (Method::GET, HttpRoute::Model(caller, id.into_owned()))
        }
    })
}

fn client_request_id(headers: &HeaderMap) -> Option<Cow<'_, str>> {
    headers.get("x-request-id").filter(|id| !id.is_empty()).map(|id| String::from_utf8_lossy(id.as_bytes()))
}

/// An empty key is none. One that is not text is still a key, and a wrong one.
pub(crate) fn key(headers: &HeaderMap) -> Option<Cow<'_, str>> {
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
