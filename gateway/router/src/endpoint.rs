//! One engine: what it offers, whether it is well, how busy it is, and which prompts it has seen.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use roundhouse_api::{Backend, Capabilities, Error, ErrorKind, Load};
use tokio::sync::Notify;

use crate::affinity::PrefixIndex;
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
    max_concurrent: Option<usize>,
    /// Sequences on it, and in the queue for it. They change only under the queue's lock.
    pub(crate) in_flight: Arc<AtomicUsize>,
    pub(crate) queued: AtomicUsize,
    pub(crate) prefixes: Mutex<PrefixIndex>,
    state: Mutex<State>,
    changed: Arc<Notify>,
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
        max_concurrent: Option<usize>,
        changed: Arc<Notify>,
    ) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: IDS.fetch_add(1, Relaxed),
            backend_name,
            address,
            backend,
            queue_index,
            max_concurrent,
            in_flight: Arc::default(),
            queued: AtomicUsize::new(0),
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

    pub fn capacity(&self) -> Option<usize> {
        self.max_concurrent.or_else(|| lock(&self.state).capabilities.as_ref()?.slots)
    }

    pub(crate) fn free_slots(&self) -> usize {
        self.capacity().unwrap_or(usize::MAX).saturating_sub(self.in_flight())
    }
}
