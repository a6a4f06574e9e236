//! Slots on engines, and the fair queue for them. A request's endpoint is chosen when a slot is free.
//!
//! No request waits while an engine that can serve it has a free slot. So a newcomer that finds one may
//! take it, and a slot that is given up need only be offered to the requests that can use it.

mod permit;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use roundhouse_api::{Error, ErrorKind};
use tokio::sync::{Notify, oneshot};

pub(crate) use self::permit::SlotPermit;
use crate::balance::{Balancer, WeightedEndpoint};
use crate::fair_queue::{FairQueue, Fit, VirtualTokenCounter};
use crate::{Endpoint, lock};

/// A tenant's share of full backends, and how many of its requests may wait for them, for how long.
#[derive(Clone, Copy)]
pub struct QueueConfig {
    pub weight: NonZeroU32,
    pub max_queued: usize,
    pub queue_timeout: Duration,
}

impl QueueConfig {
    pub const DEFAULT: Self =
        Self { weight: NonZeroU32::MIN, max_queued: 256, queue_timeout: Duration::from_secs(60) };
    /// With no tenants there is nobody to make room for.
    const WITHOUT_TENANTS: Self =
        Self { max_queued: 4096, queue_timeout: Duration::from_secs(600), ..Self::DEFAULT };
}

/// Grants slots on endpoints, and keeps the requests that wait for one. It outlives a reload.
#[derive(Default)]
pub(crate) struct AdmissionQueue {
    state: Mutex<State>,
    has_several_tenants: AtomicBool,
    /// Requests have come with more than one key.
    has_several_keys: AtomicBool,
    /// Other replicas of the gateway use the same engines.
    shares_slots: AtomicBool,
}

/// The waiting requests and the tenants' queue settings, under the admission queue's one lock.
#[derive(Default)]
struct State {
    /// One for each group of backends that models connect.
    queues: Vec<FairQueue<Waiter>>,
    /// For each queue, fires when a request has to wait in it.
    crowded: Vec<Arc<Notify>>,
    tenants: HashMap<Arc<str>, QueueConfig>,
    /// The memory that all waiting requests hold.
    bytes: usize,
    max_bytes: usize,
    first_key: Option<Arc<str>>,
}

/// A request for slots on any one of some endpoints.
pub(crate) struct SlotRequest {
    pub(crate) tenant: Arc<str>,
    /// Whose turn it takes within the tenant: the key's owner, or else the key.
    pub(crate) key: Arc<str>,
    /// Orders a key's requests. A request keeps it over all its attempts.
    pub(crate) arrival: u64,
    /// There is at least one, and all use the same queue.
    pub(crate) candidates: Vec<WeightedEndpoint>,
    pub(crate) balancer: Arc<Mutex<Balancer>>,
    pub(crate) sequences: usize,
    pub(crate) prompt_tokens: usize,
    /// The memory that the request holds while it waits.
    pub(crate) bytes: usize,
    /// It has been let in before, so its tenant's `max_queued` does not apply again.
    pub(crate) was_admitted: bool,
    /// These are further choices of a reply that has begun, so they are never refused.
    pub(crate) is_running: bool,
    /// It has next to no output, as an embedding has.
    pub(crate) is_brief: bool,
}

impl SlotRequest {
    /// What it adds to an endpoint's queued sequences. A running request is not to crowd others out of the queue.
    fn queued_sequences(&self) -> usize {
        if self.is_running { 1 } else { self.sequences }
    }
}

/// A request in the queue.
struct Waiter {
    request: SlotRequest,
    counter: VirtualTokenCounter,
    /// The id of the endpoint that has its conversation cached.
    preferred: Option<u64>,
    /// The endpoint whose `queued` count includes it.
    counted_on: Arc<Endpoint>,
    answer: oneshot::Sender<Result<SlotPermit, Error>>,
}

/// The answer to a request for a slot: the slot itself, or a place in the queue.
pub(crate) enum Admission {
    Now(SlotPermit),
    Later(QueueTicket),
}

/// A place in the queue, which is given up when this is dropped.
pub(crate) struct QueueTicket {
    queue: Arc<AdmissionQueue>,
    queue_index: usize,
    tenant: Arc<str>,
    arrival: u64,
    answer: oneshot::Receiver<Result<SlotPermit, Error>>,
}

impl AdmissionQueue {
    pub(crate) fn crowded(&self, queue_index: usize) -> Arc<Notify> {
        lock(&self.state).crowded[queue_index].clone()
    }

    /// Queues are never taken away, since a backend that a reload has removed may still have requests.
    pub(crate) fn configure(&self, queues: usize, max_bytes: usize) {
        let mut state = lock(&self.state);
        let queues = queues.max(state.queues.len());
        state.queues.resize_with(queues, FairQueue::default);
        state.crowded.resize_with(queues, Arc::default);
        state.max_bytes = max_bytes;
    }

    pub(crate) fn set_tenants(&self, tenants: HashMap<Arc<str>, QueueConfig>) {
        self.has_several_tenants.store(tenants.len() > 1, Relaxed);
        lock(&self.state).tenants = tenants;
    }

    /// Whether anybody is to take turns with anybody else.
    pub(crate) fn has_several_callers(&self) -> bool {
        self.has_several_tenants() || self.has_several_keys.load(Relaxed)
    }

    /// With fewer, nobody has to be protected from another.
    pub(crate) fn has_several_tenants(&self) -> bool {
        self.has_several_tenants.load(Relaxed)
    }

    pub(crate) fn share_slots(&self) {
        self.shares_slots.store(true, Relaxed);
    }

    pub(crate) fn shares_slots(&self) -> bool {
        self.shares_slots.load(Relaxed)
    }

    pub(crate) fn config(&self, tenant: &str) -> QueueConfig {
        lock(&self.state).config(tenant)
    }

    /// Takes a slot that nobody else wants, at no charge.
    pub(crate) fn acquire_spare(self: &Arc<Self>, request: &SlotRequest) -> Option<SlotPermit> {
        let _state = lock(&self.state);
        let chosen = lock(&request.balancer).pick(&request.candidates)?;
        Some(self.grant(request, chosen, None))
    }

    /// Takes a free slot on the endpoint that the balancer picks, or else a place in the queue.
    pub(crate) fn acquire(self: &Arc<Self>, request: SlotRequest) -> Result<Admission, Error> {
        let mut state = lock(&self.state);
        if !self.has_several_callers()
            && *state.first_key.get_or_insert_with(|| request.key.clone()) != request.key
        {
            self.has_several_keys.store(true, Relaxed);
        }
        let queue_index = request.candidates[0].endpoint.queue_index();
        let QueueConfig { weight, max_queued, .. } = state.config(&request.tenant);
        let counter = state.queues[queue_index].arrive(&request.tenant, weight);
        let chosen = lock(&request.balancer).pick(&request.candidates);
        if let Some(chosen) = chosen {
            state.queues[queue_index].had_turn(&request.tenant);
            return Ok(Admission::Now(self.grant(&request, chosen, Some(counter))));
        }
        state.crowded[queue_index].notify_waiters();
        let waiting: usize = state.queues.iter().map(|queue| queue.waiting(&request.tenant)).sum();
        // An engine whose capacity is still being found may well have room for them all.
        let is_known_to_be_full = request.candidates.iter().all(|one| one.endpoint.capacity().is_some());
        if !request.was_admitted && is_known_to_be_full && waiting >= max_queued {
            let message = format!(
                "the backends are full, and {max_queued} of your requests are waiting (`max_queued`)"
            );
            let refusal = Error::new(ErrorKind::RateLimited, message).retry_after(Duration::from_secs(1));
            // One key cannot keep the others out by filling its tenant's queue.
            let may_go = |waiter: &Waiter| !waiter.request.is_running;
            let displaced = state.queues.iter().enumerate().find_map(|(index, queue)| {
                Some((index, queue.displaced_by(&request.tenant, &request.key, may_go)?))
            });
            match displaced.and_then(|(index, arrival)| state.remove(index, &request.tenant, arrival)) {
                Some(waiter) => drop(waiter.answer.send(Err(refusal))),
                None => return Err(refusal),
            }
        }

        let candidates = &request.candidates;
        let best_match = candidates.iter().max_by_key(|one| one.prefix_match.length);
        let preferred = best_match.filter(|one| one.prefix_match.is_private).map(|one| one.endpoint.id);
        let least_queued = candidates.iter().min_by_key(|one| one.endpoint.queued());
        let counted_on = least_queued.unwrap_or(&candidates[0]).endpoint.clone();
        let tenant = request.tenant.clone();
        let key = request.key.clone();
        let arrival = request.arrival;
        let (answer, answered) = oneshot::channel();
        counted_on.queued.fetch_add(request.queued_sequences(), Relaxed);
        state.bytes += request.bytes;
        let waiter = Waiter { request, counter, preferred, counted_on: counted_on.clone(), answer };
        state.queues[queue_index].push(&tenant, &key, arrival, waiter);
        state.shed_excess(&counted_on);
        Ok(Admission::Later(QueueTicket {
            queue: self.clone(),
            queue_index,
            tenant,
            arrival,
            answer: answered,
        }))
    }

    /// The caller holds the lock.
    fn grant(
        self: &Arc<Self>,
        request: &SlotRequest,
        chosen: usize,
        counter: Option<VirtualTokenCounter>,
    ) -> SlotPermit {
        let chosen = &request.candidates[chosen];
        lock(&request.balancer).record(&request.candidates, chosen);
        let count = request.sequences.min(chosen.endpoint.free_slots()).max(1);
        let tickets: VecDeque<u64> = chosen.endpoint.take_slots(count, request.is_brief);
        let endpoint = chosen.endpoint.clone();
        let permit =
            SlotPermit { queue: self.clone(), endpoint, count, counter, tickets, streaming: 0, begun: 0 };
        permit.charge(request.prompt_tokens);
        permit
    }

    /// Frees `count` slots on an endpoint, and grants all that are free to the requests whose turn it is.
    pub(crate) fn release(self: &Arc<Self>, endpoint: &Endpoint, count: usize) {
        let mut unwanted = Vec::new();
        let mut state = lock(&self.state);
        endpoint.give_back_slots(count);
        let position =
            |waiter: &Waiter| waiter.request.candidates.iter().position(|one| one.endpoint.id == endpoint.id);
        let fit = |waiter: &Waiter| match position(waiter) {
            None => Fit::No,
            Some(_) if waiter.preferred.is_some_and(|id| id != endpoint.id) => Fit::Poor,
            Some(_) => Fit::Good,
        };
        while endpoint.free_slots() > 0
            && let Some(waiter) =
                state.queues.get_mut(endpoint.queue_index()).and_then(|queue| queue.take(fit))
        {
            state.forget(&waiter);
            let permit = self.grant(&waiter.request, position(&waiter).unwrap_or(0), Some(waiter.counter));
            unwanted.extend(waiter.answer.send(Ok(permit)).err());
        }
        // Dropping a permit takes the lock.
        drop(state);
        drop(unwanted);
    }
}

impl State {
    fn config(&self, tenant: &str) -> QueueConfig {
        let default =
            if self.tenants.is_empty() { QueueConfig::WITHOUT_TENANTS } else { QueueConfig::DEFAULT };
        self.tenants.get(tenant).copied().unwrap_or(default)
    }

    fn forget(&mut self, waiter: &Waiter) {
        waiter.counted_on.queued.fetch_sub(waiter.request.queued_sequences(), Relaxed);
        self.bytes -= waiter.request.bytes;
    }

    fn remove(&mut self, queue_index: usize, tenant: &str, arrival: u64) -> Option<Waiter> {
        let waiter = self.queues[queue_index].remove(tenant, arrival)?;
        self.forget(&waiter);
        Some(waiter)
    }

    /// Refuses waiting requests until the queue's memory and the endpoint's sequences are within their limits.
    fn shed_excess(&mut self, endpoint: &Endpoint) {
        let refusal = |kind, message: &str| Error::new(kind, message).retry_after(Duration::from_secs(1));
        while self.bytes > self.max_bytes
            && let Some(waiter) = self.remove_heaviest(|waiter| waiter.request.bytes)
        {
            let message = "the gateway's queue is full (`max_queued_bytes`)";
            let _ = waiter.answer.send(Err(refusal(ErrorKind::RateLimited, message)));
        }
        let most = endpoint
            .capabilities()
            .ok()
            .and_then(|capabilities| capabilities.max_sequences)
            .unwrap_or(usize::MAX);
        let sequences = |waiter: &Waiter| {
            let may_go = waiter.counted_on.id == endpoint.id && !waiter.request.is_running;
            if may_go { waiter.request.sequences } else { 0 }
        };
        while endpoint.in_flight() + endpoint.queued() > most
            && let Some(waiter) = self.remove_heaviest(sequences)
        {
            let message = format!("the engine is full, with {most} sequences");
            let _ = waiter.answer.send(Err(refusal(ErrorKind::Overloaded, &message)));
        }
    }

    /// Removes the newest request of the tenant whose requests are largest in total, by `size`.
    fn remove_heaviest(&mut self, size: impl Fn(&Waiter) -> usize) -> Option<Waiter> {
        let queues = self.queues.iter().enumerate();
        let heaviest = queues.filter_map(|(index, queue)| Some((queue.heaviest(&size)?, index))).max();
        let ((_, tenant, arrival), queue_index) = heaviest?;
        self.remove(queue_index, &tenant, arrival)
    }
}

impl QueueTicket {
    pub(crate) async fn slot(&mut self) -> Result<SlotPermit, Error> {
        (&mut self.answer).await.map_err(|_| Error::new(ErrorKind::Internal, "the queue lost the request"))?
    }

    /// Gives up the place, but returns a slot that has just been granted.
    pub(crate) fn leave(mut self) -> Option<Result<SlotPermit, Error>> {
        lock(&self.queue.state).remove(self.queue_index, &self.tenant, self.arrival);
        self.answer.try_recv().ok()
    }
}

impl Drop for QueueTicket {
    fn drop(&mut self) {
        lock(&self.queue.state).remove(self.queue_index, &self.tenant, self.arrival);
    }
}
