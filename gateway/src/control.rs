//! An operator's hold on this replica's traffic: suspended tenants, and running requests that can be cancelled.

use std::collections::{BTreeMap, HashSet};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures::task::AtomicWaker;
use futures::{StreamExt, stream};
use roundhouse_api::{Caller, Error, ErrorKind, Reply, Request, Usage};
use serde_json::{Value, json};

use crate::routing::{Router, Whereabouts, lock};

#[derive(Default)]
pub struct Control {
    suspended: Mutex<HashSet<String>>,
    /// By arrival.
    running: Mutex<BTreeMap<u64, Arc<Flight>>>,
    arrivals: AtomicU64,
}

pub struct Flight {
    pub id: String,
    pub caller: Caller,
    pub model: String,
    began: Instant,
    backend: Whereabouts,
    output_tokens: AtomicUsize,
    is_cancelled: AtomicBool,
    waker: AtomicWaker,
}

/// Keeps a flight on the list.
struct Listing(Arc<Control>, u64, Arc<Flight>);

impl Drop for Listing {
    fn drop(&mut self) {
        lock(&self.0.running).remove(&self.1);
    }
}

impl Control {
    pub fn suspend(&self, tenant: String, is_on: bool) {
        let mut suspended = lock(&self.suspended);
        if is_on {
            suspended.insert(tenant)
        } else {
            suspended.remove(&tenant)
        };
    }

    pub fn is_suspended(&self, tenant: &str) -> bool {
        lock(&self.suspended).contains(tenant)
    }

    pub fn admit(&self, caller: &Caller) -> Result<(), Error> {
        match self.is_suspended(&caller.tenant) {
            true => Err(Error::new(ErrorKind::Forbidden, "the operator has suspended this tenant")),
            false => Ok(()),
        }
    }

    /// The oldest first.
    pub fn running(&self, is_wanted: impl Fn(&Flight) -> bool) -> Vec<Arc<Flight>> {
        lock(&self.running).values().filter(|flight| is_wanted(flight)).cloned().collect()
    }

    /// Has `router` serve a request that can be cancelled wherever it waits.
    pub async fn fly(self: Arc<Self>, router: Arc<Router>, request: Request) -> Result<Reply, Error> {
        let (backend, output_tokens, is_cancelled, waker) = Default::default();
        let (id, caller, model) = (request.id.clone(), request.caller.clone(), request.model.clone());
        let flight = Arc::new(Flight {
            id,
            caller,
            model,
            began: Instant::now(),
            backend,
            output_tokens,
            is_cancelled,
            waker,
        });
        let arrival = self.arrivals.fetch_add(1, SeqCst);
        lock(&self.running).insert(arrival, flight.clone());
        let listing = Listing(self, arrival, flight);

        let mut served = pin!(router.serve(request, listing.flight().backend.clone()));
        let Reply { backend, mut events, delays } = poll_fn(|context| {
            listing.flight().go_on(context)?;
            served.as_mut().poll(context)
        })
        .await?;
        let mut usage = Usage::default();
        let events = stream::poll_fn(move |context| {
            listing.flight().go_on(context)?;
            let event = ready!(events.poll_next_unpin(context));
            event.iter().flatten().for_each(|event| usage.count(event));
            listing.flight().output_tokens.store(usage.output_tokens, SeqCst);
            Poll::Ready(event)
        });
        Ok(Reply { backend, events: events.boxed(), delays })
    }
}

impl Listing {
    fn flight(&self) -> &Flight {
        &self.2
    }
}

impl Flight {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
        self.waker.wake();
    }

    fn go_on(&self, context: &Context) -> Result<(), Error> {
        self.waker.register(context.waker());
        match self.is_cancelled.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Cancelled, "the operator has cancelled this request")),
            false => Ok(()),
        }
    }

    /// That of its latest attempt.
    pub fn backend(&self) -> Option<Arc<str>> {
        lock(&self.backend).clone()
    }

    pub fn describe(&self) -> Value {
        json!({
            "id": self.id, "tenant": self.caller.tenant, "key": self.caller.key, "model": self.model, "backend": self.backend(),
            "age_ms": self.began.elapsed().as_millis() as u64, "output_tokens": self.output_tokens.load(SeqCst),
        })
    }
}
