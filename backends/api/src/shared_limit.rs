//! A bound on something that all tenants use, such as memory or threads: one for each tenant, and one for all.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Hands out units of one resource. A tenant waits for the common ones with no more than its own allow, so
/// tenants take turns.
pub struct SharedLimit {
    per_tenant: u32,
    all: Arc<Semaphore>,
    by_tenant: Mutex<HashMap<Arc<str>, Arc<Semaphore>>>,
}

/// Units of a [`SharedLimit`], which are held until this is dropped.
#[derive(Default)]
pub struct SharedPermit(Option<[OwnedSemaphorePermit; 2]>);

impl SharedLimit {
    pub fn new(per_tenant: usize, all: usize) -> Self {
        Self {
            per_tenant: per_tenant.min(all).try_into().unwrap_or(u32::MAX),
            all: Arc::new(Semaphore::new(all.min(Semaphore::MAX_PERMITS))),
            by_tenant: Mutex::default(),
        }
    }

    /// Waits for the units. More than a tenant can have count as all of that.
    pub async fn acquire(&self, tenant: &Arc<str>, units: usize) -> SharedPermit {
        let units = self.clamp(units);
        let own = self.of(tenant).acquire_many_owned(units).await;
        let common = self.all.clone().acquire_many_owned(units).await;
        // Acquiring fails only on a semaphore that has been closed, and these never are.
        SharedPermit(own.ok().zip(common.ok()).map(Into::into))
    }

    /// The same, but only if they are free now.
    pub fn try_acquire(&self, tenant: &Arc<str>, units: usize) -> Option<SharedPermit> {
        let units = self.clamp(units);
        let own = self.of(tenant).try_acquire_many_owned(units).ok()?;
        let common = self.all.clone().try_acquire_many_owned(units).ok()?;
        Some(SharedPermit(Some([own, common])))
    }

    fn clamp(&self, units: usize) -> u32 {
        units.try_into().unwrap_or(u32::MAX).min(self.per_tenant)
    }

    fn of(&self, tenant: &Arc<str>) -> Arc<Semaphore> {
        let mut by_tenant = self.by_tenant.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || Arc::new(Semaphore::new(self.per_tenant as usize));
        by_tenant.entry(tenant.clone()).or_insert_with(new).clone()
    }
}

impl SharedPermit {
    /// Gives back all but `units`.
    pub fn shrink_to(&mut self, units: usize) {
        for held in self.0.iter_mut().flatten() {
            drop(held.split(held.num_permits().saturating_sub(units)));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_tenant_with_a_long_queue_lets_another_go_next() {
        let limit = SharedLimit::new(1, 1);
        let [a, b] = ["a", "b"].map(Arc::from);
        let first = limit.try_acquire(&a, 1).unwrap();
        let mut backlog = Vec::from_iter((0..10).map(|_| limit.acquire(&a, 1).boxed()));
        let mut other = limit.acquire(&b, 1).boxed();
        assert!(backlog.iter_mut().chain([&mut other]).all(|waiting| waiting.now_or_never().is_none()));
        drop(first);
        assert!(backlog.iter_mut().all(|waiting| waiting.now_or_never().is_none()));
        assert!(other.now_or_never().is_some());
    }
}
