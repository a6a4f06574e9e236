//! Makes a tower layer of a rule that admits or refuses requests.

use std::sync::Arc;
use std::task::{Context, Poll};

use async_stream::stream;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use roundhouse_api::{Error, ErrorKind, Event, Events, FinishReason, Reply, Request};
use tower::{Layer, Service, ServiceExt};

pub trait Policy: Send + Sync + 'static {
    type Permit: Permit;

    /// `None` admits a request whose reply is of no concern to this policy.
    fn admit(
        &self,
        request: &mut Request,
    ) -> impl Future<Output = Result<Option<Self::Permit>, Error>> + Send;
}

/// Lives as long as the reply. What it holds is released by `Drop`, so no way out can leak it.
pub trait Permit: Sized + Send + 'static {
    fn accepted(&mut self, _reply: &Reply) {}

    /// Sees each event but the last, before the caller does.
    fn observe(&mut self, _event: &Event) -> impl Future<Output = Result<Flow, Error>> + Send {
        async { Ok(Flow::Pass) }
    }

    /// Runs before the caller learns of the end. If the caller leaves first, the permit is only dropped.
    fn end(self, _error: Option<&Error>) -> impl Future<Output = ()> + Send {
        async {}
    }
}

impl Permit for () {}

pub enum Flow {
    Pass,
    /// Withholds the event, and finishes the open choices with `length`.
    Cut,
}

pub struct PolicyLayer<P>(pub Arc<P>);

impl<P, S> Layer<S> for PolicyLayer<P> {
    type Service = Enforce<P, S>;

    fn layer(&self, inner: S) -> Self::Service {
        Enforce(Arc::new((self.0.clone(), inner)))
    }
}

/// Each request clones it, which would otherwise clone all the layers below.
pub struct Enforce<P, S>(Arc<(Arc<P>, S)>);

impl<P, S> Clone for Enforce<P, S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Policy, S> Service<Request> for Enforce<P, S>
where
    S: Service<Request, Response = Reply, Error = Error, Future: Send> + Clone + Send + Sync + 'static,
{
    type Response = Reply;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Reply, Error>>;

    /// The inner service is waited for once a request is admitted.
    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let shared = self.0.clone();
        async move {
            let (policy, mut inner) = (&shared.0, shared.1.clone());
            let permit = policy.admit(&mut request).await?;
            let (inner, choices) = (inner.ready().await?, request.prompts.len() * request.n);
            let Some(mut permit) = permit else { return inner.call(request).await };
            match inner.call(request).await {
                Ok(reply) => {
                    permit.accepted(&reply);
                    Ok(Reply { events: watch(reply.events, permit, choices), ..reply })
                }
                Err(error) => {
                    permit.end(Some(&error)).await;
                    Err(error)
                }
            }
        }
        .boxed()
    }
}

fn watch(mut events: Events, mut permit: impl Permit, choices: usize) -> Events {
    Box::pin(stream! {
        let mut finished = Vec::new();
        let ending = loop {
            let event = match events.next().await {
                Some(Ok(Event::Done)) => break Ok(Flow::Pass),
                Some(Ok(event)) => event,
                Some(Err(error)) => break Err(error),
                None => break Err(Error::new(ErrorKind::Internal, "the reply broke off")),
            };
            match permit.observe(&event).await {
                Ok(Flow::Pass) => {}
                ending => break ending,
            }
            if let Event::Finished { choice, .. } = event {
                finished.push(choice);
            }
            yield Ok(event);
        };
        drop(events);
        permit.end(ending.as_ref().err()).await;
        if let Ok(Flow::Cut) = ending {
            for choice in (0..choices).filter(|choice| !finished.contains(choice)) {
                yield Ok(Event::Finished { choice, reason: FinishReason::Length });
            }
        }
        yield ending.map(|_| Event::Done);
    })
}
