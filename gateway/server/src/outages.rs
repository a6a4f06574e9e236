//! Looks for backends that are down and canaries that are withdrawn, and tells the alerts.

use std::sync::Weak;
use std::time::Duration;

use roundhouse_policies::Alert;
use roundhouse_router::Router;
use serde_json::json;

use crate::App;

/// Runs for as long as the server does.
pub(crate) async fn keep_watching(app: Weak<App>) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let Some(app) = app.upgrade() else { return };
        let Ok(conditions) = app.snapshot().gateway().map(|gateway| conditions(&gateway.router)) else {
            continue;
        };
        // The store logs its own outages.
        drop(app.policy_state.alerts.report(conditions).await);
    }
}

fn conditions(router: &Router) -> Vec<Alert> {
    let mut alerts = Vec::new();
    // A backend that is drained is expected to go down.
    for (name, pool) in router.pools.iter().filter(|(_, pool)| !pool.is_drained()) {
        let endpoints = pool.endpoints().unwrap_or_default();
        if !endpoints.iter().any(|endpoint| endpoint.is_in_rotation()) {
            let failure = endpoints.iter().find_map(|endpoint| endpoint.failure());
            let cause = failure.map(|error| format!(": {}", error.unquoted())).unwrap_or_default();
            let text = format!("The backend {name} is down{cause}.");
            alerts.push(Alert::new("backend_down", name, &text, json!({"backend": name})));
        }
    }
    for (model, route) in &router.routes {
        if let Some(backend) = route.withdrawn_canary() {
            let text = format!(
                "The canary {backend} of the model {model} is withdrawn, since too many of its requests failed."
            );
            let fields = json!({"model": model, "backend": backend});
            alerts.push(Alert::new("canary_withdrawn", &fields.to_string(), &text, fields));
        }
    }
    alerts
}
