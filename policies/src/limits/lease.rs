//! What one request holds of some counters.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use futures::lock::Mutex;
use roundhouse_api::Error;
use tokio::runtime::Handle;

use super::Limits;
use super::claim::{Answer, Claim, Counter, Verdict};
use crate::locked;

/// One request's hold on some counters. Dropping it releases them.
pub(crate) struct Lease {
    limits: Arc<Limits>,
    id: u64,
    /// Each with the amount that is held as its `fixed`; `None` once released. It stays locked during
    /// a claim, so that the store sees a lease's claims in their order.
    held: Mutex<Option<Vec<Counter>>>,
}

impl Lease {
    /// It lasts until [`Self::release`].
    pub(crate) fn new(limits: &Arc<Limits>) -> Arc<Self> {
        let id = limits.last_lease.fetch_add(1, Relaxed) + 1;
        let lease = Arc::new(Self { limits: limits.clone(), id, held: Mutex::new(Some(Vec::new())) });
        locked(&limits.leases).insert(id, lease.clone());
        limits.open_leases.inc();
        lease
    }

    pub(crate) async fn claim(&self, claim: &Claim) -> Result<Answer, Error> {
        let mut held = self.held.lock().await;
        let answer = self.limits.claim(self.id, claim).await?;
        match (&mut *held, answer.verdict) {
            (Some(held), Verdict::Granted(units)) if !claim.counters.is_empty() => {
                *held = Vec::from_iter(claim.counters.iter().map(|counter| Counter {
                    name: counter.name.clone(),
                    fixed: counter.amount(units),
                    life: counter.life,
                    ..Counter::default()
                }));
            }
            (Some(held), Verdict::Refused) => {
                held.iter_mut()
                    .zip(&claim.counters)
                    .for_each(|(held, asked)| held.fixed = held.fixed.min(asked.fixed));
            }
            _ => {}
        }
        Ok(answer)
    }

    /// States a fact, without waiting for the store.
    pub(crate) fn tell(self: &Arc<Self>, claim: Claim) {
        let lease = self.clone();
        drop(detach(async move { drop(lease.claim(&Claim { forced: true, ..claim }).await) }));
    }

    /// Gives back what is held of `last`'s counters. That happens whether or not the result is awaited.
    /// `then` gets the store's answer.
    pub(crate) fn release<F: FnOnce(Answer) + Send + 'static>(
        self: &Arc<Self>,
        mut last: Claim,
        then: F,
    ) -> impl Future<Output = ()> + use<F> {
        let lease = self.clone();
        last.counters.iter_mut().for_each(|counter| (counter.fixed, counter.each) = (0, 0));
        detach(async move {
            *lease.held.lock().await = None;
            if let Ok(answer) = lease.limits.claim(lease.id, &Claim { forced: true, ..last }).await {
                then(answer);
            }
            locked(&lease.limits.leases).remove(&lease.id);
            lease.limits.open_leases.dec();
        })
    }

    /// Keeps it from expiring, and restores it in a store that has lost it.
    pub(super) async fn renew(self: Arc<Self>) {
        let held = self.held.lock().await;
        if let Some(counters) = held.clone().filter(|counters| !counters.is_empty()) {
            drop(self.limits.claim(self.id, &Claim { counters, forced: true, ..Claim::default() }).await);
        }
    }
}

/// Does `work` at once if it needs no waiting, as in memory, and otherwise in a task.
fn detach(work: impl Future<Output = ()> + Send + 'static) -> impl Future<Output = ()> {
    let mut work = work.boxed();
    let mut task = None;
    if let Ok(runtime) = Handle::try_current()
        && (&mut work).now_or_never().is_none()
    {
        task = Some(runtime.spawn(work));
    }
    async {
        if let Some(task) = task {
            drop(task.await);
        }
    }
}
