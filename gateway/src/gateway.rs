//! The middle of the gateway: the policies, stacked on the router.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, Reply, Request};
use roundhouse_policies::{Access, Budgets, Meter, PolicyLayer, Rate, Rulebook};
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, ServiceExt};

use crate::capture::Captures;
use crate::config::Config;
use crate::routing::Router;
use crate::teams::Teams;

pub struct Gateway {
    pub access: Arc<Access>,
    pub router: Arc<Router>,
    pub captures: Captures,
    pub registry: Registry,
    pub ignored_fields: Counter,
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
        let routed = router.clone();
        let stack = ServiceBuilder::new()
            // May this tenant use this model?
            .layer(PolicyLayer(access.clone()))
            // Count the request, however it ends.
            .layer(PolicyLayer(Arc::new(Meter::new(&mut registry))))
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

    pub async fn generate(&self, request: Request) -> Result<Reply, Error> {
        self.stack.clone().oneshot(request).await
    }
}

pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
