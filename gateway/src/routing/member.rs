//! One engine: what it offers, whether it is well, how busy it is, and which prompts it has seen.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use roundhouse_api::{Backend, Capabilities, Error, ErrorKind, Load};
use tokio::sync::Notify;

use super::affinity::Index;
use super::health::{Health, Sign};
use super::lock;

pub struct Member {
    pub(super) id: u64,
    /// Its backend's.
    pub(super) name: Arc<str>,
    pub(super) address: Option<SocketAddr>,
    pub backend: Arc<dyn Backend>,
    /// Its pool's.
    line: Arc<AtomicUsize>,
    max_concurrent: Option<usize>,
    /// Sequences on it, and in the queue for it. They change only under the queue's lock.
    pub(super) seated: Arc<AtomicUsize>,
    pub(super) queued: AtomicUsize,
    pub(super) prefixes: Mutex<Index>,
    state: Mutex<State>,
    changed: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// The last that it made, which stands while it does not answer.
    capabilities: Option<Arc<Capabilities>>,
    load: Option<Load>,
    /// Its sequences that did not come from this gateway.
    foreign: usize,
    failure: Option<Error>,
    health: Health,
}

impl Member {
    pub(super) fn new(
        name: Arc<str>,
        address: Option<SocketAddr>,
        backend: Arc<dyn Backend>,
        line: Arc<AtomicUsize>,
        max_concurrent: Option<usize>,
        changed: Arc<Notify>,
    ) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let (id, seated, queued) = (IDS.fetch_add(1, Relaxed), Arc::default(), 0.into());
        let (prefixes, state) = Default::default();
        Self { id, name, address, backend, line, max_concurrent, seated, queued, prefixes, state, changed }
    }

    pub async fn probe(&self) -> Result<(), Error> {
        let seated = self.seated();
        let answer = self.backend.probe().await;
        let mut state = lock(&self.state);
        let earlier = std::mem::replace(&mut state.failure, answer.as_ref().err().cloned());
        let (backend, address) = (&*self.name, self.address.map(tracing::field::display));
        let is_new = match &answer {
            Ok(status) => {
                let theirs = status.load.map_or(0, |load| load.running + load.waiting);
                (state.load, state.foreign) = (status.load, theirs.saturating_sub(seated.max(self.seated())));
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
            self.note(if answer.is_ok() { Sign::Answered } else { Sign::MissedProbe });
        }
        if is_new {
            self.changed.notify_waiters();
        }
        answer.map(drop)
    }

    /// An overload and a caller's mistake say nothing of its health.
    pub(super) fn failed(&self, error: &Error) {
        use ErrorKind::*;
        if matches!(error.kind, Unavailable | Unreachable | BadBackend | Timeout) {
            self.note(Sign::FailedRequest);
        }
    }

    pub(super) fn note(&self, sign: Sign) {
        let mut state = lock(&self.state);
        if !state.health.note(sign) {
            return;
        }
        let (is_in, backend, address) =
            (state.health.is_in(), &*self.name, self.address.map(tracing::field::display));
        drop(state);
        if is_in {
            tracing::info!(backend, address, "the engine is back in rotation");
        } else {
            tracing::warn!(backend, address, "the engine is out of rotation");
            *lock(&self.prefixes) = Index::default();
        }
        self.changed.notify_waiters();
    }

    /// Or why it has never made one.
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

    /// As its last probe had it.
    pub fn reported_load(&self) -> Option<Load> {
        lock(&self.state).load
    }

    pub fn seated(&self) -> usize {
        self.seated.load(Relaxed)
    }

    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    pub(super) fn load(&self) -> usize {
        self.seated() + lock(&self.state).foreign
    }

    /// Why its last probe failed.
    pub fn failure(&self) -> Option<Error> {
        lock(&self.state).failure.clone()
    }

    pub(super) fn line(&self) -> usize {
        self.line.load(SeqCst)
    }

    pub fn capacity(&self) -> Option<usize> {
        self.max_concurrent.or_else(|| lock(&self.state).capabilities.as_ref()?.slots)
    }

    pub(super) fn free_seats(&self) -> usize {
        self.capacity().unwrap_or(usize::MAX).saturating_sub(self.seated())
    }
}
