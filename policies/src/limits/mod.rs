//! Where rates, concurrency and budgets are counted: in this process, or in Redis or Valkey for replicas.

pub(crate) mod claim;
mod lease;
pub(crate) mod memory;
pub(crate) mod redis;
mod slots;

use std::path::Path;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use foldhash::HashMap;
use futures::{StreamExt, stream};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use roundhouse_api::Error;
use tokio::time::sleep;

use self::claim::{Answer, Claim, Counter};
pub(crate) use self::lease::Lease;
use self::memory::{Division, Memory};
use self::redis::Redis;
pub use self::slots::{SlotGrant, SlotReport};
use crate::store::ServerUrl;
use crate::{OnOutage, Store, locked};

const TICK: Duration = Duration::from_secs(1);
const RENEWAL_TICKS: u64 = 5;
const SWEEP_TICKS: u64 = 60;
/// How long a dead replica's leases last.
const LEASE_LIFE: Duration = Duration::from_secs(15);
const RENEWALS_AT_ONCE: usize = 64;

/// The address of the Redis or Valkey server that replicas share, if there is one.
#[derive(Clone, Default)]
pub struct LimitsUrl(Option<ServerUrl>);

impl FromStr for LimitsUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.eq_ignore_ascii_case("memory") {
            return Ok(Self(None));
        }
        let url = ServerUrl::parse(text, &["redis", "rediss", "valkey", "valkeys"]);
        url.map(|url| Self(Some(url))).ok_or("`limits` must be \"memory\", or a redis:// or rediss:// URL")
    }
}

impl LimitsUrl {
    /// With its relative path starting from `folder`.
    pub fn within(self, folder: &Path) -> Self {
        Self(self.0.map(|url| url.within(folder)))
    }
}

/// The store that counts rates, concurrency and budgets, and grants or refuses each claim on them.
pub struct Limits {
    process: Arc<str>,
    on_outage: OnOutage,
    shared: Option<Redis>,
    /// With a shared store, this counts only while that is down.
    local: Mutex<Memory>,
    /// The spending that the shared store has missed, by counter.
    unsent: Mutex<HashMap<Arc<str>, Counter>>,
    leases: Mutex<HashMap<u64, Arc<Lease>>>,
    last_lease: AtomicU64,
    /// How many processes used the shared store when it last answered.
    replicas: AtomicUsize,
    open_leases: Gauge,
    up: Gauge,
}

impl Limits {
    pub async fn open(url: &LimitsUrl, store: &Store, on_outage: OnOutage) -> Result<Arc<Self>> {
        let shared = match &url.0 {
            Some(url) => {
                Some(Redis::open(url, LEASE_LIFE).await.with_context(|| format!("cannot use {url}"))?)
            }
            None => None,
        };
        let limits = Arc::new(Self {
            process: store.process.clone(),
            on_outage,
            shared,
            local: Mutex::default(),
            unsent: Mutex::default(),
            leases: Mutex::default(),
            last_lease: AtomicU64::new(0),
            replicas: AtomicUsize::new(1),
            open_leases: Gauge::default(),
            up: Gauge::default(),
        });
        limits.up.set(1);
        limits.count_replicas().await;
        tokio::spawn(maintain(Arc::downgrade(&limits)));
        Ok(limits)
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register("limits_up", "Whether the limits store answers", self.up.clone());
        registry.register("leases", "Open claims on rates and budgets", self.open_leases.clone());
    }

    /// Says whether another process spends from the same budgets, as in an upgrade. Without a shared store, each
    /// then keeps to half of what was left.
    pub fn set_overlap(&self, is_on: bool) {
        if self.shared.is_none() {
            locked(&self.local).divide(Division { processes: if is_on { 2 } else { 1 }, has_rates: false });
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.up.get() == 1
    }

    /// Marks `name` for `life` from now, and returns whether no replica had marked it. Without a shared store that
    /// answers, it is always true.
    pub(crate) async fn is_first_to_mark(&self, name: &str, life: Duration) -> bool {
        let Some(redis) = &self.shared else { return true };
        redis.mark(name, life).await.unwrap_or(true)
    }

    /// Returns when every lease has been given back.
    pub async fn settled(&self) {
        while self.open_leases.get() > 0 {
            sleep(Duration::from_millis(5)).await;
        }
    }

    async fn claim(&self, lease: u64, claim: &Claim) -> Result<Answer, Error> {
        let is_empty = claim.counters.is_empty() && claim.buckets.is_empty();
        if !is_empty && let Some(redis) = &self.shared {
            if let Ok(answer) = redis.claim(&self.process, lease, claim).await {
                return Ok(answer);
            }
            self.send_later(claim);
            if !claim.forced {
                self.on_outage.tolerate("limits")?;
            }
            locked(&self.local)
                .divide(Division { processes: self.replicas.load(Relaxed) as i64, has_rates: true });
        }
        Ok(locked(&self.local).claim(lease, claim))
    }

    fn send_later(&self, claim: &Claim) {
        let mut unsent = locked(&self.unsent);
        let version = |counter: &Counter| counter.own.map(|own| own.version);
        for counter in &claim.counters {
            if version(counter) > unsent.get(&counter.name).and_then(version) {
                unsent.insert(counter.name.clone(), Counter { fixed: 0, each: 0, ..counter.clone() });
            }
        }
    }

    async fn keep_up(&self, redis: &Redis, renewals_are_due: bool) {
        let was_up = redis.is_up();
        let is_up = redis.connect().await.is_ok();
        self.up.set(is_up.into());
        if is_up {
            locked(&self.local).forget_counters();
            self.count_replicas().await;
            let unsent = std::mem::take(&mut *locked(&self.unsent));
            let send = |counter| async move {
                drop(
                    self.claim(0, &Claim { counters: vec![counter], forced: true, ..Claim::default() }).await,
                );
            };
            stream::iter(unsent.into_values()).for_each_concurrent(RENEWALS_AT_ONCE, send).await;
        }
        if is_up && !was_up {
            tracing::info!("the limits store is back");
        }
        if renewals_are_due || !(was_up && is_up) {
            let leases = Vec::from_iter(locked(&self.leases).values().cloned());
            stream::iter(leases).for_each_concurrent(RENEWALS_AT_ONCE, Lease::renew).await;
        }
    }
}

async fn maintain(limits: Weak<Limits>) {
    for tick in 1_u64.. {
        sleep(TICK).await;
        let Some(limits) = limits.upgrade() else { return };
        if let Some(redis) = &limits.shared {
            limits.keep_up(redis, tick % RENEWAL_TICKS == 0).await;
        }
        if tick % SWEEP_TICKS == 0 {
            locked(&limits.local).sweep();
        }
    }
}
