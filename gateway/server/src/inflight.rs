//! Keeps track of running requests, so that an operator can see and cancel them.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures::task::AtomicWaker;
use futures::{FutureExt, StreamExt, stream};
use roundhouse_api::{Caller, Error, ErrorKind, Events, MeteredEvents, Request};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::lock;

/// The requests that run on this replica.
#[derive(Default)]
pub struct InflightRegistry {
    /// In the order of their arrival.
    running: Mutex<BTreeMap<u64, Arc<InflightRequest>>>,
    arrivals: AtomicU64,
}

/// A running request, as the admin API shows and cancels it.
pub struct InflightRequest {
    pub id: String,
    pub caller: Caller,
    pub model: String,
    began: Instant,
    /// The backend of its latest attempt.
    backend: Mutex<Option<Arc<str>>>,
    output_tokens: AtomicUsize,
    is_cancelled: AtomicBool,
    waker: AtomicWaker,
    reply: Mutex<Weak<Mutex<ReplyState>>>,
}

/// Who reads a reply's events. A client that has stopped reading would never come to their end.
enum ReplyState {
    ReadByClient(MeteredEvents),
    /// It was cancelled, and this task reads it to its end, which frees its slot and settles its permits.
    Cancelling(JoinHandle<()>),
    Cancelled,
}

/// Keeps a request in the registry until this is dropped.
pub struct Listing {
    registry: Arc<InflightRegistry>,
    arrival: u64,
    request: Arc<InflightRequest>,
}

impl InflightRegistry {
    /// The oldest comes first.
    pub fn running(&self, is_wanted: impl Fn(&InflightRequest) -> bool) -> Vec<Arc<InflightRequest>> {
        let is_listed =
            |request: &&Arc<InflightRequest>| !request.is_cancelled.load(SeqCst) && is_wanted(request);
        lock(&self.running).values().filter(is_listed).cloned().collect()
    }

    pub fn track(self: &Arc<Self>, request: &Request) -> Listing {
        let request = Arc::new(InflightRequest {
            id: request.id.clone(),
            caller: request.caller.clone(),
            model: request.model.clone(),
            began: Instant::now(),
            backend: Mutex::default(),
            output_tokens: AtomicUsize::new(0),
            is_cancelled: AtomicBool::new(false),
            waker: AtomicWaker::new(),
            reply: Mutex::default(),
        });
        let arrival = self.arrivals.fetch_add(1, SeqCst);
        lock(&self.running).insert(arrival, request.clone());
        Listing { registry: self.clone(), arrival, request }
    }
}

impl Listing {
    pub fn request(&self) -> &Arc<InflightRequest> {
        &self.request
    }

    /// Keeps the request listed for as long as its events are read. If it is cancelled, they end with an error.
    pub fn until_cancelled(self, mut events: Events) -> Events {
        Box::pin(stream::poll_fn(move |context| {
            self.request().fail_if_cancelled(context)?;
            events.poll_next_unpin(context)
        }))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        lock(&self.registry.running).remove(&self.arrival);
    }
}

impl InflightRequest {
    pub fn cancel(&self) {
        let reply = lock(&self.reply).upgrade();
        let mut state = reply.as_deref().map(lock);
        self.is_cancelled.store(true, SeqCst);
        self.waker.wake();
        if let Some(state) = state.as_deref_mut() {
            *state = match std::mem::replace(state, ReplyState::Cancelled) {
                ReplyState::ReadByClient(events) => {
                    ReplyState::Cancelling(tokio::spawn(events.for_each(|_| async {})))
                }
                other => other,
            };
        }
    }

    /// Returns the events for the client. A cancellation ends the request even while they are not being read.
    pub fn hand_over(self: Arc<Self>, events: MeteredEvents) -> MeteredEvents {
        let state = Arc::new(Mutex::new(ReplyState::ReadByClient(events)));
        *lock(&self.reply) = Arc::downgrade(&state);
        Box::pin(stream::poll_fn(move |context| {
            let mut state = lock(&state);
            match &mut *state {
                ReplyState::ReadByClient(events) => {
                    // The events may be waiting for a policy, which a cancellation does not wake.
                    self.waker.register(context.waker());
                    let next = ready!(events.poll_next_unpin(context));
                    if let Some(Ok(metered)) = &next {
                        self.output_tokens.store(metered.usage.output_tokens, SeqCst);
                    }
                    Poll::Ready(next)
                }
                ReplyState::Cancelling(task) => {
                    let _ = ready!(task.poll_unpin(context));
                    *state = ReplyState::Cancelled;
                    Poll::Ready(Some(Err(cancelled())))
                }
                ReplyState::Cancelled => Poll::Ready(None),
            }
        }))
    }

    /// Runs `work`, or drops it wherever it waits if the request is cancelled.
    pub async fn unless_cancelled<T>(
        &self,
        mut work: impl Future<Output = Result<T, Error>> + Unpin,
    ) -> Result<T, Error> {
        poll_fn(move |context| {
            self.fail_if_cancelled(context)?;
            work.poll_unpin(context)
        })
        .await
    }

    /// Also arranges for the task to be woken by a later cancellation.
    fn fail_if_cancelled(&self, context: &Context) -> Result<(), Error> {
        self.waker.register(context.waker());
        if self.is_cancelled.load(SeqCst) {
            return Err(cancelled());
        }
        Ok(())
    }

    pub fn backend(&self) -> Option<Arc<str>> {
        lock(&self.backend).clone()
    }

    pub fn set_backend(&self, backend: Arc<str>) {
        *lock(&self.backend) = Some(backend);
    }

    pub fn describe(&self) -> Value {
        json!({
            "id": self.id, "tenant": self.caller.tenant, "key": self.caller.key, "model": self.model, "backend": self.backend(),
            "age_ms": self.began.elapsed().as_millis() as u64, "output_tokens": self.output_tokens.load(SeqCst),
        })
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the operator has cancelled this request")
}
