//! The middle of the gateway: the policies, stacked on the router.

use std::sync::Arc;

use anyhow::Result;
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, Reply, Request, Task};
use roundhouse_policies::{Access, Budgets, Meter, PolicyLayer, Rate};
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, ServiceExt};

use crate::capture::Captures;
use crate::config::Config;
use crate::control::Control;
use crate::metrics::{Served, TgiMetrics};
use crate::routing::{Route, Router};
use crate::teams::Teams;
use crate::traces::Traces;

/// For one config. A reload makes another.
pub struct Gateway {
    pub access: Arc<Access>,
    pub router: Arc<Router>,
    pub shared: Arc<Shared>,
    stack: BoxCloneSyncService<Request, Reply, Error>,
}

/// What outlives a reload.
pub struct Shared {
    pub captures: Captures,
    pub control: Arc<Control>,
    pub served: Arc<Served>,
    pub tgi: Arc<TgiMetrics>,
    pub traces: Arc<Traces>,
    /// The series by tenant, and the stores'.
    pub registry: Registry,
    meter: Arc<Meter>,
    budgets: Arc<Budgets>,
    /// In seconds since 1970.
    pub started: u64,
}

impl Shared {
    pub fn new(config: &Config, teams: &Teams) -> Result<Self> {
        let (mut registry, Teams { rules, store, limits, on_outage, .. }) =
            (Registry::with_prefix("roundhouse"), teams);
        teams.register(&mut registry);
        Ok(Self {
            captures: Captures::new(),
            control: Arc::default(),
            served: Served::new(&mut registry).into(),
            tgi: TgiMetrics::new().into(),
            traces: Traces::start(config.traces.as_ref())?.into(),
            meter: Meter::new(&mut registry).into(),
            budgets: Budgets::new(rules.clone(), limits.clone(), store.clone(), *on_outage).into(),
            started: unix_time(),
            registry,
        })
    }
}

impl Gateway {
    /// Also puts the config's tenants, keys, limits and prices in force. If it fails, nothing has changed.
    pub fn open(router: Router, config: &Config, teams: &Teams, shared: Arc<Shared>) -> Result<Self> {
        shared.captures.configure(config)?;
        shared.tgi.limit(config.tgi.max_concurrent_requests);
        let (router, rules) = (Arc::new(router), config.rules());
        router.take_over(&rules.tenants, config.max_queued_bytes.get());
        teams.rules.replace(rules);

        let models = router.routes.keys().cloned().collect();
        let access = Arc::new(Access::new(teams.rules.clone(), models, config.borrowed_fallbacks()));
        let (control, routed) = (shared.control.clone(), router.clone());
        let stack = ServiceBuilder::new()
            // May this tenant use this model?
            .layer(PolicyLayer(access.clone()))
            // Make a span of it, if it is traced.
            .layer(PolicyLayer(shared.traces.clone()))
            // Count the request, however it ends: by tenant, by backend, and under the names that TGI had.
            .layer(PolicyLayer(shared.meter.clone()))
            .layer(PolicyLayer(shared.served.clone()))
            .layer(PolicyLayer(shared.tgi.clone()))
            // Record what it used, and what that cost.
            .layer(PolicyLayer(teams.ledger.clone()))
            // Hold a seat, and spend from the minute's requests and tokens.
            .layer(PolicyLayer(Arc::new(Rate { rules: teams.rules.clone(), limits: teams.limits.clone() })))
            // Pass on only the tokens that the budgets cover. The layers above count no others.
            .layer(PolicyLayer(shared.budgets.clone()))
            // List it as running; pick a backend, prepare the prompt for it, and turn its tokens into events.
            .service_fn(move |request| control.clone().fly(routed.clone(), request));
        Ok(Self { access, router, shared, stack: BoxCloneSyncService::new(stack) })
    }

    /// Settles which model a request means, and that its caller may use it.
    pub fn route(&self, request: &mut Request) -> Result<Arc<Route>, Error> {
        let routes = &self.router.routes;
        if let Some(backend) = &request.pinned_backend {
            let route = routes.get(&request.model).filter(|route| route.uses(backend)).cloned();
            return route
                .ok_or_else(|| Error::invalid("model", format!("must be one that uses `{backend}`")));
        }
        if !routes.contains_key(&request.model) {
            // Ollama's clients add the tag. TGI serves one model, and its clients call that what they like.
            match request.model.strip_suffix(":latest").filter(|name| routes.contains_key(*name)) {
                Some(name) => request.model = name.into(),
                None if ["", "tgi", "dummy"].contains(&&*request.model) => {
                    request.model = self.default_model(request)?
                }
                None => {}
            }
        }
        self.access.check(&request.caller, &request.model)?;
        Ok(routes[&request.model].clone())
    }

    /// The tenant's; or else one that is called `tgi`; or else the only one that could be meant.
    fn default_model(&self, request: &Request) -> Result<String, Error> {
        self.access.default_model(&request.caller).or_else(|unnamed| {
            let mut models = self.access.models(&request.caller);
            let task = request.kind.task().or((models.len() > 1).then_some(Task::Generate));
            let fits = |route: &Arc<Route>| {
                let model_features = route.model_features();
                !model_features.is_adapter
                    && model_features.task.zip(task).is_none_or(|(offered, asked)| offered == asked)
            };
            models.retain(|name| self.router.routes.get(name).is_some_and(fits));
            let place = models.iter().position(|name| name == "tgi" || models.len() == 1);
            let advice =
                ", unless the tenant has a `default_model`, or there is one model, or one called `tgi`";
            place
                .map(|place| models.swap_remove(place))
                .ok_or(Error { message: unnamed.message + advice, ..unnamed })
        })
    }

    pub async fn serve(&self, request: Request) -> Result<Reply, Error> {
        match request.pinned_backend {
            // The operator is no tenant.
            Some(_) => Box::pin(self.shared.control.clone().fly(self.router.clone(), request)).await,
            None => self.stack.clone().oneshot(request).await,
        }
    }
}

pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
