//! Fair turns at full backends: the virtual token counter of Sheng et al., "Fairness in Serving Large
//! Language Models", 2024.
//!
//! Each tenant's counter is the tokens that it has received, over its weight, and the lowest goes next. A
//! tenant that starts to wait is lifted to the others' level, so time spent idle earns it nothing. There is
//! no clock or I/O here: the router says when a slot is free.

mod lanes;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::lanes::Lanes;

/// What a token adds to the counter at a weight of 1. It is also the highest weight that makes a difference.
const TOKEN: u64 = 1 << 16;

/// How a waiting request suits the slot that is free.
#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    No,
    /// It would rather have another.
    Poor,
    Good,
}

/// Waiting requests by tenant. The tenant that has received least, for its weight, goes next.
pub struct FairQueue<T> {
    accounts: HashMap<Arc<str>, Account<T>>,
    /// The tenants that have requests waiting.
    backlogged: HashSet<Arc<str>>,
    highest: Arc<AtomicU64>,
    turns: u64,
}

/// One tenant's virtual token counter, and its waiting requests.
struct Account<T> {
    counter: Arc<AtomicU64>,
    waiting: Lanes<T>,
    last_turn: u64,
}

/// Counts what a tenant receives, without the queue's lock.
#[derive(Clone)]
pub struct VirtualTokenCounter {
    counter: Arc<AtomicU64>,
    highest: Arc<AtomicU64>,
    price: u64,
}

impl VirtualTokenCounter {
    pub fn charge(&self, tokens: usize) {
        let cost = self.price * tokens.min(u32::MAX as usize) as u64;
        self.highest.fetch_max(self.counter.fetch_add(cost, Relaxed).saturating_add(cost), Relaxed);
    }
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { accounts: HashMap::new(), backlogged: HashSet::new(), highest: Arc::default(), turns: 0 }
    }
}

impl<T> FairQueue<T> {
    /// Announces a request, whether or not it will have to wait.
    pub fn arrive(&mut self, tenant: &Arc<str>, weight: NonZeroU32) -> VirtualTokenCounter {
        // With nobody waiting, what anyone has had was idle capacity, and is not held against them.
        let level = (!self.backlogged.contains(tenant)).then(|| {
            let waiting = self.backlogged.iter().map(|tenant| self.accounts[tenant].counter.load(Relaxed));
            waiting.min().unwrap_or(self.highest.load(Relaxed))
        });
        let counter = self.account(tenant).counter.clone();
        counter.fetch_max(level.unwrap_or(0), Relaxed);
        VirtualTokenCounter {
            counter,
            highest: self.highest.clone(),
            price: (TOKEN / u64::from(weight.get())).max(1),
        }
    }

    /// For a request that did not have to wait. Of tenants that are level, the last to have had a turn goes last.
    pub fn had_turn(&mut self, tenant: &Arc<str>) {
        self.turns += 1;
        self.account(tenant).last_turn = self.turns;
    }

    /// `arrival` orders a key's requests, and names this one.
    pub fn push(&mut self, tenant: &Arc<str>, key: &Arc<str>, arrival: u64, request: T) {
        self.account(tenant).waiting.push(key, arrival, request);
        self.backlogged.insert(tenant.clone());
    }

    pub fn remove(&mut self, tenant: &str, arrival: u64) -> Option<T> {
        let waiting = &mut self.accounts.get_mut(tenant)?.waiting;
        let request = waiting.remove(arrival)?;
        if waiting.is_empty() {
            self.backlogged.remove(tenant);
        }
        Some(request)
    }

    pub fn waiting(&self, tenant: &str) -> usize {
        self.accounts.get(tenant).map_or(0, |account| account.waiting.len())
    }

    /// A request that gives its place to one of `key`: the newest of the tenant's key that has most waiting, if that
    /// would still have no fewer.
    pub fn displaced_by(&self, tenant: &str, key: &str, may_go: impl Fn(&T) -> bool) -> Option<u64> {
        let lanes = &self.accounts.get(tenant)?.waiting;
        let (most, newest) = lanes.heaviest(|request| may_go(request).into())?;
        (most > lanes.len_of(key) + 1).then_some(newest)
    }

    /// The request whose turn it is, among those that fit.
    pub fn take(&mut self, fit: impl Fn(&T) -> Fit) -> Option<T> {
        let accounts = self.backlogged.iter().map(|tenant| (tenant, &self.accounts[tenant]));
        let able =
            accounts.filter(|(_, account)| account.waiting.requests().any(|request| fit(request) != Fit::No));
        let tenant =
            able.min_by_key(|(_, account)| (account.counter.load(Relaxed), account.last_turn))?.0.clone();

        self.had_turn(&tenant);
        let arrival = self.accounts.get_mut(&tenant)?.waiting.next(fit)?;
        self.remove(&tenant, arrival)
    }

    /// What to shed: the total size of the tenant that has most, its name, and the newest request of any size
    /// of its heaviest key.
    pub fn heaviest(&self, size: impl Fn(&T) -> usize) -> Option<(usize, Arc<str>, u64)> {
        let weigh = |tenant: &Arc<str>| {
            let lanes = &self.accounts[tenant].waiting;
            let (_, newest) = lanes.heaviest(&size)?;
            Some((lanes.requests().map(&size).sum(), tenant.clone(), newest))
        };
        self.backlogged.iter().filter_map(weigh).max_by_key(|(total, _, newest)| (*total, *newest))
    }

    fn account(&mut self, tenant: &Arc<str>) -> &mut Account<T> {
        let new = || Account { counter: Arc::default(), waiting: Lanes::default(), last_turn: 0 };
        self.accounts.entry(tenant.clone()).or_insert_with(new)
    }
}
