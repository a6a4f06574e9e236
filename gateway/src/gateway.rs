//! The middle of the gateway: the policies, stacked on the router.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, Reply, Request, Task};
use roundhouse_policies::{Access, Budgets, Meter, PolicyLayer, Rate, Rulebook};
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, ServiceExt};

use crate::capture::Captures;
use crate::config::Config;
use crate::metrics::TgiMetrics;
use crate::routing::{Route, Router};
use crate::teams::Teams;

pub struct Gateway {
    pub access: Arc<Access>,
    pub router: Arc<Router>,
    pub captures: Captures,
    pub registry: Registry,
    pub ignored_fields: Counter,
    pub tgi: Arc<TgiMetrics>,
    /// In seconds since 1970.
    pub started: u64,
    rules: Rulebook,
    stack: BoxCloneSyncService<Request, Reply, Error>,
}

impl Gateway {
    pub fn new(router: Router, config: &Config, teams: &Teams) -> Result<Self> {
        let (router, mut registry) = (Arc::new(router), Registry::with_prefix("roundhouse"));
        let Teams { rules, store, limits, ledger, on_outage, .. } = teams;
        let models = router.routes.keys().cloned().collect();
        let access = Arc::new(Access::new(rules.clone(), models, config.borrowed_fallbacks()));
        let (routed, tgi) = (router.clone(), Arc::new(TgiMetrics::new(config.tgi.max_concurrent_requests)));
        let stack = ServiceBuilder::new()
            // May this tenant use this model?
            .layer(PolicyLayer(access.clone()))
            // Count the request, however it ends.
            .layer(PolicyLayer(Arc::new(Meter::new(&mut registry))))
            // The same under the names that TGI gave them, and its limit on open requests.
            .layer(PolicyLayer(tgi.clone()))
            // Record what it used, and what that cost.
            .layer(PolicyLayer(ledger.clone()))
            // Hold a seat, and spend from the minute's requests and tokens.
            .layer(PolicyLayer(Arc::new(Rate { rules: rules.clone(), limits: limits.clone() })))
            // Pass on only the tokens that the budgets cover. The layers above count no others.
            .layer(PolicyLayer(Arc::new(Budgets::new(
                rules.clone(),
                limits.clone(),
                store.clone(),
                *on_outage,
            ))))
            // Pick a backend, prepare the prompt for it, and turn its tokens into events.
            .service_fn(move |request| routed.clone().serve(request));
        let ignored_fields = Counter::default();
        registry.register(
            "requests_with_ignored_fields",
            "Requests with unknown fields",
            ignored_fields.clone(),
        );
        teams.register(&mut registry);
        let gateway = Self {
            access,
            router,
            captures: Captures::new(),
            registry,
            ignored_fields,
            tgi,
            started: unix_time(),
            rules: rules.clone(),
            stack: BoxCloneSyncService::new(stack),
        };
        gateway.apply(config).map(|()| gateway)
    }

    /// Puts a config's tenants, keys, limits and prices in force, at the start and at each reload:
    /// all of them, or none.
    pub fn apply(&self, config: &Config) -> Result<()> {
        let (rules, served) = (config.rules(), &self.router.routes);
        for tenant in &rules.tenants {
            let mut named = tenant.models.iter().flatten().chain(&tenant.default_model);
            if let Some(model) = named.find(|model| !served.contains_key(*model)) {
                bail!(
                    "the tenant `{}` names the model `{model}`, which takes a restart to be served",
                    tenant.name
                );
            }
            let unpriced = tenant.unpriced(served.keys(), |model| rules.prices.contains_key(model));
            ensure!(
                unpriced.is_none(),
                "the tenant `{}` has a budget of money, and a model that is served until a restart has no `price`",
                tenant.name
            );
        }
        self.captures.configure(config)?;
        self.router.set_tenants(&rules.tenants);
        self.rules.replace(rules);
        Ok(())
    }

    /// Settles which model a request means, and that its caller may use it.
    pub fn route(&self, request: &mut Request) -> Result<Arc<Route>, Error> {
        let routes = &self.router.routes;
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
            let task = request.ask.task().or((models.len() > 1).then_some(Task::Generate));
            let fits = |route: &Arc<Route>| {
                let facts = route.facts();
                !facts.is_adapter && facts.task.zip(task).is_none_or(|(offered, asked)| offered == asked)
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
        self.stack.clone().oneshot(request).await
    }
}

pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
