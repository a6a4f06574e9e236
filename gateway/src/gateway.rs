//! The middle of the gateway: the policies, stacked on the router.

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, Reply, Request};
use roundhouse_policies::{Access, Concurrency, Meter, PolicyLayer, Rate, Tenant};
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, ServiceExt};

use crate::routing::Router;

pub struct Gateway {
    pub access: Arc<Access>,
    pub router: Arc<Router>,
    pub registry: Registry,
    pub ignored_fields: Counter,
    /// In seconds since 1970.
    pub started: u64,
    stack: BoxCloneSyncService<Request, Reply, Error>,
}

impl Gateway {
    pub fn new(router: Router, tenants: &[Tenant]) -> Self {
        let (router, mut registry) = (Arc::new(router), Registry::with_prefix("roundhouse"));
        let access = Arc::new(Access::new(router.routes.keys().cloned().collect(), tenants));
        let routed = router.clone();
        let stack = ServiceBuilder::new()
            // May this tenant use this model?
            .layer(PolicyLayer(access.clone()))
            // Count the request, however it ends.
            .layer(PolicyLayer(Arc::new(Meter::new(&mut registry))))
            // Hold one of the tenant's seats. This comes first, since the rate gives no refund.
            .layer(PolicyLayer(Arc::new(Concurrency::new(tenants))))
            // Spend one of the minute's requests.
            .layer(PolicyLayer(Arc::new(Rate::new(tenants))))
            // Pick a backend, prepare the prompt for it, and turn its tokens into events.
            .service_fn(move |request| routed.clone().serve(request));
        let ignored_fields = Counter::default();
        registry.register(
            "requests_with_ignored_fields",
            "Requests with unknown fields",
            ignored_fields.clone(),
        );
        Self {
            access,
            router,
            registry,
            ignored_fields,
            started: unix_time(),
            stack: BoxCloneSyncService::new(stack),
        }
    }

    pub async fn generate(&self, request: Request) -> Result<Reply, Error> {
        self.stack.clone().oneshot(request).await
    }
}

pub fn unix_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
