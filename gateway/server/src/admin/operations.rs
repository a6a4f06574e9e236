//! What an operator looks at and does while the server runs.

use std::sync::Arc;

use roundhouse_api::{Caller, Error, ErrorKind};
use roundhouse_policies::OrderKind;
use roundhouse_protocols::{Body, CHAT, Response};
use roundhouse_router::{Endpoint, Pool};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AdminRoute, Call, wire};
use crate::App;
use crate::inflight::InflightRequest;
use crate::stages::{self, Incoming};
use crate::telemetry::capture::Traffic;
use crate::telemetry::metrics::{CONTENT_TYPE, render};

/// Which running requests to list or cancel. `None` matches any.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RequestFilter {
    tenant: Option<String>,
    model: Option<String>,
    backend: Option<String>,
}

impl RequestFilter {
    fn has(&self, request: &InflightRequest) -> bool {
        let backend = request.backend();
        let pairs = [
            (&self.tenant, Some(&*request.caller.tenant)),
            (&self.model, Some(&*request.model)),
            (&self.backend, backend.as_deref()),
        ];
        pairs.into_iter().all(|(wanted, own)| wanted.is_none() || wanted.as_deref() == own)
    }
}

pub(super) async fn metrics(app: &App, call: &Call<'_>) -> Result<Response, Error> {
    let text = render(&call.snapshot.gateway()?.router, &app.shared.telemetry, false).await?;
    Ok(Response::new(CONTENT_TYPE, Body::Whole(text.into())))
}

pub(super) fn models(call: &Call) -> Result<Response, Error> {
    Ok(wire::list(call.snapshot.gateway()?.router.routes.iter().map(|(name, route)| route.describe(name))))
}

pub(super) fn backends(call: &Call) -> Result<Response, Error> {
    Ok(wire::list(call.snapshot.gateway()?.router.pools.values().map(|pool| describe_pool(pool))))
}

fn pool<'a>(route: &AdminRoute, call: &Call<'a>) -> Result<&'a Pool, Error> {
    let pool = call.snapshot.gateway()?.router.pools.get(&route.name);
    Ok(pool.ok_or_else(|| wire::absent("backend", &route.name))?)
}

pub(super) async fn drain(
    route: &AdminRoute,
    app: &App,
    call: &Call<'_>,
    is_on: bool,
) -> Result<Response, Error> {
    let pool = pool(route, call)?;
    give_order(app, OrderKind::Drain, &route.name, is_on).await?;
    Ok(Response::json(&describe_pool(pool)))
}

pub(super) async fn try_backend(route: &AdminRoute, call: Call<'_>) -> Result<Response, Error> {
    let incoming = Incoming {
        route: CHAT,
        id: call.id,
        client_request_id: None,
        trace: None,
        traffic: Traffic::Test,
        pinned_backend: Some(pool(route, &call)?.name.to_string()),
        body: call.body,
        bodies: &call.snapshot.bodies,
        body_permit: call.body_permit,
    };
    let caller = Caller { cache_salt: "\0operator".into(), ..Caller::default() };
    Ok(stages::serve(call.snapshot.gateway()?, &call.snapshot.http.protocols, &caller, incoming).await)
}

pub(super) fn running(route: &AdminRoute, app: &App) -> Result<Response, Error> {
    let filter: RequestFilter = wire::query(&route.query)?;
    Ok(wire::list(
        app.shared.inflight.running(|request| filter.has(request)).iter().map(|request| request.describe()),
    ))
}

pub(super) fn cancel(route: &AdminRoute, app: &App) -> Result<Response, Error> {
    // A reply's own id has a prefix.
    let requests = app.shared.inflight.running(|request| route.name.ends_with(&request.id));
    if requests.is_empty() {
        return Err(wire::absent("running request", &route.name));
    }
    Ok(cancel_each(&requests))
}

pub(super) fn cancel_all(route: &AdminRoute, app: &App) -> Result<Response, Error> {
    match wire::query(&route.query)? {
        RequestFilter { tenant: None, model: None, backend: None } => {
            Err(Error::invalid("tenant", "or `model` or `backend` must say which requests to cancel"))
        }
        filter => Ok(cancel_each(&app.shared.inflight.running(|request| filter.has(request)))),
    }
}

fn cancel_each(requests: &[Arc<InflightRequest>]) -> Response {
    for request in requests {
        request.cancel();
    }
    wire::list(requests.iter().map(|request| request.describe()))
}

pub(super) async fn give_order(app: &App, kind: OrderKind, name: &str, is_on: bool) -> Result<(), Error> {
    let orders = &app.policy_state.orders;
    orders.set(kind, name, is_on);
    app.apply_drains();
    orders.sync().await.map_err(|error| {
        tracing::warn!("an order cannot be stored: {error:#}");
        let message = "this replica follows the order from now on, but it is not stored yet, since the store is \
            not available; it is tried again each second until this replica stops";
        Error::new(ErrorKind::StoreDown, message)
    })
}

fn describe_pool(pool: &Pool) -> Value {
    let endpoints = pool.endpoints().unwrap_or_default();
    let sum = |count: fn(&Endpoint) -> usize| endpoints.iter().map(|endpoint| count(endpoint)).sum::<usize>();
    json!({
        "name": pool.name, "drained": pool.is_drained(), "engines": endpoints.len(),
        "answering": sum(|endpoint| endpoint.answers().into()), "in_rotation": sum(|endpoint| endpoint.is_in_rotation().into()),
        "in_flight": sum(Endpoint::in_flight), "queued": sum(Endpoint::queued),
        "capacity": endpoints.iter().map(|endpoint| endpoint.capacity()).sum::<Option<usize>>(),
        "error": endpoints.iter().find_map(|endpoint| endpoint.failure()).map(|error| error.message),
    })
}
