//! Makes a tower layer of a rule that admits or refuses requests.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use roundhouse_api::{Error, Event, Reply, Request};
use tower::{Layer, Service};

pub trait Policy: Send + Sync + 'static {
    type Permit: Permit;

    fn admit(&self, request: &Request) -> Result<Self::Permit, Error>;
}

/// Lives as long as the reply. What it holds is released by `Drop`, so no way out can leak it.
pub trait Permit: Send + 'static {
    /// Sees each event, and the error that ends a reply or prevents it.
    fn observe(&mut self, _event: Result<&Event, &Error>) {}
}

impl Permit for () {}

pub struct PolicyLayer<P>(pub Arc<P>);

impl<P, S> Layer<S> for PolicyLayer<P> {
    type Service = Enforce<P, S>;

    fn layer(&self, inner: S) -> Self::Service {
        Enforce { policy: self.0.clone(), inner }
    }
}

pub struct Enforce<P, S> {
    policy: Arc<P>,
    inner: S,
}

impl<P, S: Clone> Clone for Enforce<P, S> {
    fn clone(&self) -> Self {
        Self { policy: self.policy.clone(), inner: self.inner.clone() }
    }
}

impl<P: Policy, S> Service<Request> for Enforce<P, S>
where
    S: Service<Request, Response = Reply, Error = Error, Future: Send + 'static>,
{
    type Response = Reply;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Reply, Error>>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let admitted = self.policy.admit(&request).map(|permit| (permit, self.inner.call(request)));
        async move {
            let (mut permit, reply) = admitted?;
            let reply = reply.await.inspect_err(|error| permit.observe(Err(error)))?;
            Ok(Reply {
                events: reply.events.inspect(move |event| permit.observe(event.as_ref())).boxed(),
                ..reply
            })
        }
        .boxed()
    }
}
