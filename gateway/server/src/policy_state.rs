//! What the policies keep: the rules in force, the stores, and the ledger.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use prometheus_client::registry::Registry;
use roundhouse_api::Error;
use roundhouse_policies::{
    Alerts, AuditTrail, Budgets, Identity, Ledger, LedgerSettings, Limits, LimitsUrl, OnOutage, Orders,
    RateLimiter, Rules, SharedRules, Store, StoreUrl, StoredTenants, TenantReader,
};
use roundhouse_protocols::{ApiFamily, error_code};
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// How long a stop waits for the limits store, and then for the ledger's.
const LAST_RELEASES: Duration = Duration::from_secs(2);
const LAST_WRITE: Duration = Duration::from_secs(20);
/// How long a report waits for this replica's latest usage to be written.
const CATCH_UP_WAIT: Duration = Duration::from_secs(1);

/// Where keys, usage and limits are kept. A change to these takes a restart.
pub struct StoreSettings {
    pub store: StoreUrl,
    pub limits: LimitsUrl,
    pub on_outage: OnOutage,
    pub usage_retention_days: u32,
    pub read_tenant: TenantReader,
}

/// The policies about tenants, and their stores. They outlive a reload, which only replaces the rules.
pub struct PolicyState {
    pub(crate) rules: SharedRules,
    pub(crate) identity: Identity,
    pub(crate) orders: Arc<Orders>,
    pub(crate) tenants: Arc<StoredTenants>,
    pub(crate) alerts: Arc<Alerts>,
    pub(crate) audit: Arc<AuditTrail>,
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
        let tenants = StoredTenants::open(rules.clone(), store.clone(), settings.read_tenant).await;
        let tenants = tenants.context("cannot read the tenants")?;
        let identity = Identity::open(rules.clone(), store.clone(), on_outage).await;
        let identity = identity.context("cannot read the keys")?;
        let limits = Limits::open(&settings.limits, &store, on_outage).await?;
        let alerts = Alerts::open(rules.clone(), store.clone(), limits.clone());
        let retention_days = settings.usage_retention_days;
        let ledger = LedgerSettings { on_outage, retention_days, replica: replica_name(), describe_error };
        Ok(Self {
            ledger: Ledger::open(rules.clone(), store.clone(), ledger),
            rate_limiter: Arc::new(RateLimiter { rules: rules.clone(), limits: limits.clone() }),
            budgets: Arc::new(Budgets::new(
                rules.clone(),
                limits.clone(),
                store.clone(),
                alerts.clone(),
                on_outage,
            )),
            orders: Orders::open(store.clone()).await.context("cannot read the suspensions and drains")?,
            audit: AuditTrail::open(store.clone()),
            tenants,
            alerts,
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

    /// Whether everybody is served, without a key.
    pub fn is_open(&self) -> bool {
        self.rules.is_open()
    }

    /// Lets a report include this replica's latest usage, unless the store is slow.
    pub(crate) async fn catch_up_ledger(&self) {
        drop(timeout(CATCH_UP_WAIT, self.ledger.flush()).await);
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
        if !matches!(
            timeout(LAST_RELEASES, async { tokio::try_join!(self.audit.flush(), self.alerts.save()) }).await,
            Ok(Ok(_))
        ) {
            tracing::error!("the last audit lines or alerts could not be stored");
        }
        self.store.close().await;
        Ok(())
    }
}

/// The machine's name, which in Kubernetes is the pod's, and the process's id.
fn replica_name() -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    format!("{}/{}", host.trim(), std::process::id())
}

fn describe_error(route: &str, error: &Error) -> (u16, &'static str) {
    (ApiFamily::of(route).refusal(error).status.as_u16(), error_code(error.kind))
}
