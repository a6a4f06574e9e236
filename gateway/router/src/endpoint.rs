//! One engine: what it offers, whether it is well, how busy it is, and which prompts it has seen.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use roundhouse_api::{Backend, Capabilities, Error, ErrorKind, Load, Status};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::admission::AdmissionQueue;
use crate::affinity::PrefixIndex;
use crate::capacity::CapacityFinder;
use crate::health::{Health, HealthSignal};
use crate::lock;

/// One engine that requests can be sent to. A backend has one for each address of its host name.
pub struct Endpoint {
    pub(crate) id: u64,
    /// The name of the backend that this endpoint belongs to.
    pub(crate) backend_name: Arc<str>,
    pub(crate) address: Option<SocketAddr>,
    pub backend: Arc<dyn Backend>,
    /// Which queue its requests wait in. It is shared with its pool.
    queue_index: Arc<AtomicUsize>,
    queue: Arc<AdmissionQueue>,
    limits: SlotSettings,
    finder: Mutex<CapacityFinder>,
    /// Of a stated capacity, what the other replicas leave to this one.
    pub(crate) share: Arc<AtomicUsize>,
    sent: AtomicU64,
    /// Sequences on it, and in the queue for it. They change only under the queue's lock.
    pub(crate) in_flight: Arc<AtomicUsize>,
    pub(crate) queued: Arc<AtomicUsize>,
    pub(crate) prefixes: Mutex<PrefixIndex>,
    state: Mutex<State>,
    changed: Arc<Notify>,
}

/// What the config says of an endpoint's slots.
#[derive(Clone, Copy)]
pub(crate) struct SlotSettings {
    pub(crate) max_concurrent: Option<usize>,
    /// Where the search for its capacity starts.
    pub(crate) first_limit: usize,
    /// Other replicas of the gateway may use it too.
    pub(crate) is_remote: bool,
}

/// What probes and requests have shown of an endpoint.
#[derive(Default)]
struct State {
    /// What it last said that it can do. This stands while it does not answer.
    capabilities: Option<Arc<Capabilities>>,
    load: Option<Load>,
    /// Its sequences that did not come from this gateway.
    others_sequences: usize,
    failure: Option<Error>,
    health: Health,
}

impl Endpoint {
    pub(crate) fn new(
        backend_name: Arc<str>,
        address: Option<SocketAddr>,
        backend: Arc<dyn Backend>,
        queue_index: Arc<AtomicUsize>,
        limits: SlotSettings,
        queue: Arc<AdmissionQueue>,
        changed: Arc<Notify>,
    ) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: IDS.fetch_add(1, Relaxed),
            backend_name,
            address,
            backend,
            queue_index,
            queue,
            limits,
            finder: Mutex::new(CapacityFinder::new(limits.first_limit, Instant::now())),
            share: Arc::default(),
            sent: AtomicU64::new(0),
            in_flight: Arc::default(),
            queued: Arc::default(),
            prefixes: Mutex::default(),
            state: Mutex::default(),
            changed,
        }
    }

    pub async fn probe(&self) -> Result<(), Error> {
        let in_flight = self.in_flight();
        let answer = self.backend.probe().await;
        let mut state = lock(&self.state);
        let earlier = std::mem::replace(&mut state.failure, answer.as_ref().err().cloned());
        let backend = &*self.backend_name;
        let address = self.address.map(tracing::field::display);
        let is_new = match &answer {
            Ok(status) => {
                let theirs = status.load.map_or(0, |load| load.running + load.waiting);
                state.load = status.load;
                state.others_sequences = theirs.saturating_sub(in_flight.max(self.in_flight()));
                let before = state.capabilities.replace(status.capabilities.clone());
                if before.is_none() && earlier.is_some() {
                    tracing::info!(backend, address, "the engine has come up");
                }
                before.as_ref() != Some(&status.capabilities)
            }
            Err(error) => {
                state.load = None;
                if earlier.as_ref() != Some(error) {
                    tracing::warn!(backend, address, "{error}");
                }
                false
            }
        };
        // One that has never answered is only late, and serves as soon as it does.
        let is_known = state.capabilities.is_some();
        drop(state);
        if let Ok(Status { load: Some(load), .. }) = answer {
            self.with_finder(|finder| finder.reported(load, in_flight.min(self.in_flight())));
        }
        if is_known {
            self.note(if answer.is_ok() { HealthSignal::Answered } else { HealthSignal::MissedProbe });
        }
        if is_new {
            self.changed.notify_waiters();
        }
        answer.map(drop)
    }

    /// An overload and a caller's mistake say nothing of its health.
    pub(crate) fn failed(&self, error: &Error) {
        use ErrorKind::*;
        if matches!(error.kind, Unavailable | Unreachable | BadBackend | Timeout) {
            self.note(HealthSignal::FailedRequest);
        }
    }

    pub(crate) fn note(&self, signal: HealthSignal) {
        let mut state = lock(&self.state);
        if !state.health.note(signal) {
            return;
        }
        let is_in = state.health.is_in();
        let backend = &*self.backend_name;
        let address = self.address.map(tracing::field::display);
        drop(state);
        if is_in {
            tracing::info!(backend, address, "the engine is back in rotation");
        } else {
            tracing::warn!(backend, address, "the engine is out of rotation");
            *lock(&self.prefixes) = PrefixIndex::default();
        }
        self.changed.notify_waiters();
    }

    /// What the engine last said that it can do, or why it has never said.
    pub fn capabilities(&self) -> Result<Arc<Capabilities>, Error> {
        let state = lock(&self.state);
        let unasked = || Error::new(ErrorKind::Unavailable, "the engine has not answered yet");
        state.capabilities.clone().ok_or_else(|| state.failure.clone().unwrap_or_else(unasked))
    }

    pub fn is_in_rotation(&self) -> bool {
        let state = lock(&self.state);
        state.capabilities.is_some() && state.health.is_in()
    }

    pub fn answers(&self) -> bool {
        let state = lock(&self.state);
        state.capabilities.is_some() && state.failure.is_none()
    }

    /// The load that the engine reported to its last probe.
    pub fn reported_load(&self) -> Option<Load> {
        lock(&self.state).load
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Relaxed)
    }

    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    pub(crate) fn load(&self) -> usize {
        self.in_flight() + lock(&self.state).others_sequences
    }

    /// Why its last probe failed.
    pub fn failure(&self) -> Option<Error> {
        lock(&self.state).failure.clone()
    }

    pub(crate) fn queue_index(&self) -> usize {
        self.queue_index.load(SeqCst)
    }

    /// The sequences that it runs at once, if the config or the engine says, or that has been found.
    pub fn capacity(&self) -> Option<usize> {
        let found = || self.with_finder(|finder| finder.has_found_it().then(|| finder.limit()));
        self.stated_capacity().or_else(|| found().filter(|_| self.queue.has_several_callers()))
    }

    pub(crate) fn stated_capacity(&self) -> Option<usize> {
        self.limits.max_concurrent.or_else(|| lock(&self.state).capabilities.as_ref()?.slots)
    }

    /// Whether its limit comes from the [`CapacityFinder`]. With one caller, the engine's own queue is as good.
    pub(crate) fn is_limited_by_finder(&self) -> bool {
        self.queue.has_several_callers() && self.stated_capacity().is_none()
    }

    pub(crate) fn with_finder<T>(&self, apply: impl FnOnce(&mut CapacityFinder) -> T) -> T {
        apply(&mut lock(&self.finder))
    }

    pub(crate) fn free_slots(&self) -> usize {
        let limit = match self.stated_capacity() {
            Some(slots) if self.limits.is_remote && self.queue.shares_slots() => slots.min(self.share()),
            Some(slots) => slots,
            None if self.queue.has_several_callers() => self.with_finder(|finder| finder.limit()),
            None => usize::MAX,
        };
        limit.saturating_sub(self.in_flight())
    }

    /// Returns the finder's ticket for each slot, if it is in use. The caller holds the queue's lock.
    pub(crate) fn take_slots(&self, count: usize, is_brief: bool) -> VecDeque<u64> {
        let before = self.in_flight.fetch_add(count, Relaxed);
        self.sent.fetch_add(count as u64, Relaxed);
        if !self.is_limited_by_finder() {
            return VecDeque::new();
        }
        let now = Instant::now();
        self.with_finder(|finder| {
            let tickets = (1..=count).map(|more| finder.sent(now, before + more, is_brief)).collect();
            finder.update(now, before + count);
            tickets
        })
    }

    /// The caller holds the queue's lock.
    pub(crate) fn give_back_slots(&self, count: usize) {
        let before = self.in_flight.fetch_sub(count, Relaxed);
        if self.is_limited_by_finder() {
            self.with_finder(|finder| finder.update(Instant::now(), before));
        }
    }

    /// Grants the slots that have come free although no sequence has ended.
    pub(crate) fn offer_free_slots(&self) {
        self.queue.release(self, 0);
    }

    pub(crate) fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    pub(crate) fn share(&self) -> usize {
        self.share.load(Relaxed)
    }

    pub(crate) fn set_share(&self, slots: usize) {
        if self.share.swap(slots, Relaxed) < slots {
            self.offer_free_slots();
        }
    }
}
