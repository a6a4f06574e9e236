//! What an operator looks at and does while the server runs.

use roundhouse_api::{Caller, Error, ErrorKind, Request};
use roundhouse_policies::{Budget, Money, Tenant};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Call;
use super::accounts::parse;
use crate::control::Flight;
use crate::routing::{Member, Pool};
use crate::server::{App, Body, Response};
use crate::{metrics, wire};

/// Each `String` is a name, an id or a query string.
pub(in crate::server) enum Incident {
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Selection {
    tenant: Option<String>,
    model: Option<String>,
    backend: Option<String>,
}

impl Selection {
    fn has(&self, flight: &Flight) -> bool {
        let backend = flight.backend();
        let pairs = [
            (&self.tenant, Some(&*flight.caller.tenant)),
            (&self.model, Some(&*flight.model)),
            (&self.backend, backend.as_deref()),
        ];
        pairs.into_iter().all(|(wanted, own)| wanted.is_none() || wanted.as_deref() == own)
    }
}

impl Incident {
    pub(super) async fn respond(self, app: &App, call: Call<'_>) -> Result<Response, Error> {
        let (gateway, control) = (call.edition.gateway()?, &app.shared.control);
        let absent =
            |kind, name: &str| Error::new(ErrorKind::NotFound, format!("there is no {kind} `{name:.200}`"));
        let pool = |name: &str| gateway.router.pools.get(name).ok_or_else(|| absent("backend", name));
        let list = |data: Value| json!({"object": "list", "data": data});
        let tenant = |tenant: &Tenant| describe_tenant(tenant, control.is_suspended(&tenant.name));
        let cancel = |flights: Vec<std::sync::Arc<Flight>>| {
            list(flights.iter().inspect(|it| it.cancel()).map(|it| it.describe()).collect())
        };
        Ok(Response::json(&match self {
            Self::Metrics => {
                let text = metrics::render(gateway, false).await?;
                return Ok(Response::new(metrics::CONTENT_TYPE, Body::Whole(text.into())));
            }
            Self::Try(backend) => {
                let caller = Caller { cache_salt: "\0operator".into(), ..Caller::default() };
                let pinned_backend = Some(pool(&backend)?.name.to_string());
                let origin = Request { id: call.id.into(), caller, pinned_backend, ..Request::default() };
                return Ok(wire::CHAT.answer(gateway, &call.edition.wire, origin, call.body).await);
            }
            Self::Models => {
                list(gateway.router.routes.iter().map(|(name, route)| route.describe(name)).collect())
            }
            Self::Backends => list(gateway.router.pools.values().map(|pool| describe_pool(pool)).collect()),
            Self::Drain(name, is_on) => {
                pool(&name)?.drain(is_on);
                describe_pool(pool(&name)?)
            }
            Self::Tenants => list(app.teams.rules.tenants().iter().map(|it| tenant(it)).collect()),
            Self::Suspend(name, is_on) => {
                let found = app.teams.rules.tenants().into_iter().find(|tenant| *tenant.name == name);
                let found = found.ok_or_else(|| absent("tenant", &name))?;
                control.suspend(name, is_on);
                tenant(&found)
            }
            Self::Running(query) => {
                let selection: Selection = parse(&query)?;
                list(
                    control
                        .running(|flight| selection.has(flight))
                        .iter()
                        .map(|flight| flight.describe())
                        .collect(),
                )
            }
            Self::CancelAll(query) => match parse(&query)? {
                Selection { tenant: None, model: None, backend: None } => {
                    return Err(Error::invalid(
                        "tenant",
                        "or `model` or `backend` must say which requests to cancel",
                    ));
                }
                selection => cancel(control.running(|flight| selection.has(flight))),
            },
            Self::Cancel(id) => {
                // A reply's own id has a prefix.
                let flights = control.running(|flight| id.ends_with(&flight.id));
                if flights.is_empty() {
                    return Err(absent("running request", &id));
                }
                cancel(flights)
            }
        }))
    }
}

fn describe_pool(pool: &Pool) -> Value {
    let members = pool.members().unwrap_or_default();
    let sum = |count: fn(&Member) -> usize| members.iter().map(|member| count(member)).sum::<usize>();
    json!({
        "name": pool.name, "drained": pool.is_drained(), "engines": members.len(),
        "answering": sum(|member| member.answers().into()), "in_rotation": sum(|member| member.is_in_rotation().into()),
        "in_flight": sum(Member::seated), "queued": sum(Member::queued),
        "capacity": members.iter().map(|member| member.capacity()).sum::<Option<usize>>(),
        "error": members.iter().find_map(|member| member.failure()).map(|error| error.message),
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
