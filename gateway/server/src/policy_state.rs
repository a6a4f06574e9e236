//! What the policies keep: the rules in force, the stores, and the ledger.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use prometheus_client::registry::Registry;
use roundhouse_policies::{
    Budgets, Identity, Ledger, Limits, LimitsUrl, OnOutage, Orders, RateLimiter, Rules, SharedRules, Store,
    StoreUrl,
};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// How long a stop waits for the limits store, and then for the ledger's.
const LAST_RELEASES: Duration = Duration::from_secs(2);
const LAST_WRITE: Duration = Duration::from_secs(20);

/// Where keys, usage and limits are kept. A change to these takes a restart.
pub struct StoreSettings {
    pub store: StoreUrl,
    pub limits: LimitsUrl,
    pub on_outage: OnOutage,
    pub usage_retention_days: u32,
}

/// The policies about tenants, and their stores. They outlive a reload, which only replaces the rules.
pub struct PolicyState {
    pub(crate) rules: SharedRules,
    pub(crate) identity: Identity,
    pub(crate) orders: Arc<Orders>,
    pub(crate) store: Arc<Store>,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) rate_limiter: Arc<RateLimiter>,
    pub(crate) budgets: Arc<Budgets>,
    pub(crate) limits: Arc<Limits>,
}

impl PolicyState {
    pub async fn open(rules: Rules, settings: StoreSettings) -> Result<Self> {
        let on_outage = settings.on_outage;
        let rules = SharedRules::new(rules);
        let store = Store::open(&settings.store).await?;
        let identity = Identity::open(rules.clone(), store.clone(), on_outage).await;
        let identity = identity.context("cannot read the keys")?;
        let limits = Limits::open(&settings.limits, &store, on_outage).await?;
        Ok(Self {
            ledger: Ledger::open(rules.clone(), store.clone(), on_outage, settings.usage_retention_days),
            rate_limiter: Arc::new(RateLimiter { rules: rules.clone(), limits: limits.clone() }),
            budgets: Arc::new(Budgets::new(rules.clone(), limits.clone(), store.clone(), on_outage)),
            orders: Orders::open(store.clone()).await.context("cannot read the suspensions and drains")?,
            rules,
            identity,
            store,
            limits,
        })
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        self.store.register(registry);
        self.limits.register(registry);
        self.ledger.register(registry);
    }

    /// Writes what is left, once no request is open.
    pub(crate) async fn close(&self) -> Result<()> {
        // A lease that is not given back expires.
        drop(timeout(LAST_RELEASES, self.limits.settled()).await);
        let written = timeout_at(Instant::now() + LAST_WRITE, async {
            while self.ledger.flush().await.is_err() {
                sleep(Duration::from_millis(250)).await;
            }
        });
        ensure!(written.await.is_ok(), "the store is not available, so the usage that waited for it is lost");
        self.store.close().await;
        Ok(())
    }
}
