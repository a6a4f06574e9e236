//! Keeps track of running requests, so that an operator can see and cancel them.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Context;
use std::time::Instant;

use futures::task::AtomicWaker;
use futures::{FutureExt, StreamExt, stream};
use roundhouse_api::{Caller, Error, ErrorKind, Events, Request};
use serde_json::{Value, json};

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
        lock(&self.running).values().filter(|request| is_wanted(request)).cloned().collect()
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
        self.is_cancelled.store(true, SeqCst);
        self.waker.wake();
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
            return Err(Error::new(ErrorKind::Cancelled, "the operator has cancelled this request"));
        }
        Ok(())
    }

    pub fn backend(&self) -> Option<Arc<str>> {
        lock(&self.backend).clone()
    }

    pub fn set_backend(&self, backend: Arc<str>) {
        *lock(&self.backend) = Some(backend);
    }

    pub fn set_output_tokens(&self, count: usize) {
        self.output_tokens.store(count, SeqCst);
    }

    pub fn describe(&self) -> Value {
        json!({
            "id": self.id, "tenant": self.caller.tenant, "key": self.caller.key, "model": self.model, "backend": self.backend(),
            "age_ms": self.began.elapsed().as_millis() as u64, "output_tokens": self.output_tokens.load(SeqCst),
        })
    }
}
