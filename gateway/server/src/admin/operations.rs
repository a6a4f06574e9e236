//! What an operator looks at and does while the server runs.

use roundhouse_api::{Caller, Error, ErrorKind};
use roundhouse_policies::{Budget, Money, OrderKind, Tenant};
use roundhouse_protocols::{Body, CHAT, Response};
use roundhouse_router::{Endpoint, Pool};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Call;
use super::accounts::parse;
use crate::App;
use crate::inflight::InflightRequest;
use crate::stages::{self, Incoming};
use crate::telemetry::capture::Traffic;
use crate::telemetry::metrics;

/// An admin route that inspects or steers the running server, with the name, id or query string from its URL.
pub(crate) enum Operation {
    Metrics,
    Models,
    Backends,
    Drain(String, bool),
    Try(String),
    Tenants,
    Suspend(String, bool),
    Running(String),
    Cancel(String),
    CancelAll(String),
}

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

impl Operation {
    pub(super) async fn respond(self, app: &App, call: Call<'_>) -> Result<Response, Error> {
        let gateway = call.snapshot.gateway()?;
        let inflight = &app.shared.inflight;
        let orders = &app.policy_state.orders;
        let absent =
            |kind, name: &str| Error::new(ErrorKind::NotFound, format!("there is no {kind} `{name:.200}`"));
        let pool = |name: &str| gateway.router.pools.get(name).ok_or_else(|| absent("backend", name));
        let list = |data: Value| json!({"object": "list", "data": data});
        let tenant =
            |tenant: &Tenant| describe_tenant(tenant, orders.is_on(OrderKind::Suspend, &tenant.name));
        let cancel = |requests: Vec<std::sync::Arc<InflightRequest>>| {
            for request in &requests {
                request.cancel();
            }
            list(requests.iter().map(|request| request.describe()).collect())
        };
        Ok(Response::json(&match self {
            Self::Metrics => {
                let text = metrics::render(&gateway.router, &app.shared.telemetry, false).await?;
                return Ok(Response::new(metrics::CONTENT_TYPE, Body::Whole(text.into())));
            }
            Self::Try(backend) => {
                let caller = Caller { cache_salt: "\0operator".into(), ..Caller::default() };
                let pinned_backend = Some(pool(&backend)?.name.to_string());
                let incoming = Incoming {
                    route: CHAT,
                    id: call.id,
                    caller,
                    trace: None,
                    traffic: Traffic::Test,
                    pinned_backend,
                    body: call.body,
                    bodies: &call.snapshot.bodies,
                    body_permit: call.body_permit,
                };
                return Ok(stages::serve(gateway, &call.snapshot.http.protocols, incoming).await);
            }
            Self::Models => {
                list(gateway.router.routes.iter().map(|(name, route)| route.describe(name)).collect())
            }
            Self::Backends => list(gateway.router.pools.values().map(|pool| describe_pool(pool)).collect()),
            Self::Drain(name, is_on) => {
                let pool = pool(&name)?;
                give_order(app, OrderKind::Drain, &name, is_on).await?;
                describe_pool(pool)
            }
            Self::Tenants => {
                let with_refusal = |it: &Tenant| {
                    let mut described = tenant(it);
                    described["refusal"] = app.shared.telemetry.refusals.describe(it);
                    described
                };
                list(app.policy_state.rules.tenants().iter().map(|it| with_refusal(it)).collect())
            }
            Self::Suspend(name, is_on) => {
                let found = app.policy_state.rules.tenants().into_iter().find(|tenant| *tenant.name == name);
                let found = found.ok_or_else(|| absent("tenant", &name))?;
                give_order(app, OrderKind::Suspend, &name, is_on).await?;
                tenant(&found)
            }
            Self::Running(query) => {
                let filter: RequestFilter = parse(&query)?;
                list(
                    inflight
                        .running(|request| filter.has(request))
                        .iter()
                        .map(|request| request.describe())
                        .collect(),
                )
            }
            Self::CancelAll(query) => match parse(&query)? {
                RequestFilter { tenant: None, model: None, backend: None } => {
                    return Err(Error::invalid(
                        "tenant",
                        "or `model` or `backend` must say which requests to cancel",
                    ));
                }
                filter => cancel(inflight.running(|request| filter.has(request))),
            },
            Self::Cancel(id) => {
                // A reply's own id has a prefix.
                let requests = inflight.running(|request| id.ends_with(&request.id));
                if requests.is_empty() {
                    return Err(absent("running request", &id));
                }
                cancel(requests)
            }
        }))
    }
}

async fn give_order(app: &App, kind: OrderKind, name: &str, is_on: bool) -> Result<(), Error> {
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

fn describe_tenant(tenant: &Tenant, is_suspended: bool) -> Value {
    let Budget { tokens_per_day, tokens_per_month, cost_per_day, cost_per_month, .. } = tenant.budget;
    let number = |money: Option<Money>| money.and_then(|money| money.to_string().parse::<f64>().ok());
    json!({
        "name": tenant.name, "suspended": is_suspended, "models": tenant.models,
        "requests_per_minute": tenant.rates.requests_per_minute, "tokens_per_minute": tenant.rates.tokens_per_minute,
        "max_concurrent": tenant.rates.max_concurrent, "tokens_per_day": tokens_per_day, "tokens_per_month": tokens_per_month,
        "cost_per_day": number(cost_per_day), "cost_per_month": number(cost_per_month),
    })
}
