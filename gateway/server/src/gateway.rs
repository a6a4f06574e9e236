//! What the stages work with: one config's router, access rules and policies.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use roundhouse_policies::{Access, Ledger, OrderKind, Orders, PolicyChain, SharedRules, Tenant};
use roundhouse_router::{QueueConfig, Router};

use crate::inflight::InflightRegistry;
use crate::telemetry::Telemetry;
use crate::{GatewaySettings, PolicyState, TraceSettings, lock, stages};

/// Serves the models of one config. A reload makes another.
pub(crate) struct Gateway {
    pub(crate) access: Access,
    pub(crate) aliases: HashMap<String, String>,
    pub(crate) policies: PolicyChain,
    pub(crate) router: Arc<Router>,
    pub(crate) shared: Arc<Shared>,
}

/// What every [`Gateway`] of this process shares, and so outlives a reload.
pub(crate) struct Shared {
    pub(crate) inflight: Arc<InflightRegistry>,
    pub(crate) telemetry: Telemetry,
    /// When the server started, in seconds since 1970.
    pub(crate) started: u64,
    pub(crate) ledger: Arc<Ledger>,
    /// Held while the queue is told of the tenants, so that an older list cannot replace a newer.
    applying_tenants: Mutex<()>,
}

impl Shared {
    pub(crate) fn new(traces: Option<TraceSettings>, policy_state: &PolicyState) -> Result<Self> {
        let mut telemetry = Telemetry::start(traces, &policy_state.rules)?;
        policy_state.register(&mut telemetry.registry);
        let started = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Ok(Self {
            inflight: Arc::default(),
            telemetry,
            started,
            ledger: policy_state.ledger.clone(),
            applying_tenants: Mutex::default(),
        })
    }
}

impl Gateway {
    /// Also puts the config's tenants, keys, limits and prices in force. If it fails, nothing has changed.
    pub(crate) fn open(
        router: Arc<Router>,
        settings: GatewaySettings,
        policy_state: &PolicyState,
        shared: Arc<Shared>,
    ) -> Result<Self> {
        let GatewaySettings { rules, borrowed_fallbacks, aliases, captures, max_queued_bytes } = settings;
        shared.telemetry.captures.configure(captures)?;
        if policy_state.limits.is_shared() {
            router.share_slots();
        }
        router.activate(max_queued_bytes);
        policy_state.rules.replace(rules);

        let models = router.routes.keys().cloned().collect();
        let access = Access::new(policy_state.rules.clone(), models, borrowed_fallbacks);
        let policies = stages::policies(policy_state, &shared.telemetry);
        let gateway = Self { access, aliases, policies, router, shared };
        gateway.apply_drains(&policy_state.orders);
        gateway.apply_tenants(&policy_state.rules);
        Ok(gateway)
    }

    pub(crate) fn apply_tenants(&self, rules: &SharedRules) {
        let _applying = lock(&self.shared.applying_tenants);
        let tenants = if rules.is_open() { Vec::new() } else { rules.tenants() };
        self.router
            .set_tenants(tenants.iter().map(|tenant| (tenant.name.clone(), queue_config(tenant))).collect());
    }

    /// The name of the model that `name` is an alias of, or else `name`.
    pub(crate) fn model_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.aliases.get(name).map_or(name, String::as_str)
    }

    pub(crate) fn apply_drains(&self, orders: &Orders) {
        for (name, pool) in &self.router.pools {
            let is_on = orders.is_on(OrderKind::Drain, name);
            if pool.is_drained() != is_on {
                pool.drain(is_on);
            }
        }
    }
}

fn queue_config(tenant: &Tenant) -> QueueConfig {
    let default = QueueConfig::DEFAULT;
    let timeout = tenant.queue_timeout_seconds.map(|seconds| Duration::from_secs(seconds.get().into()));
    QueueConfig {
        weight: tenant.weight.unwrap_or(default.weight),
        max_queued: tenant.max_queued.map_or(default.max_queued, |most| most as usize),
        queue_timeout: timeout.unwrap_or(default.queue_timeout),
    }
}
