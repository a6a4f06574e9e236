//! Waits for the next thing that a running job does.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use roundhouse_api::{Error, Output, Outputs};

use crate::postprocess::choice::ActiveJob;

/// What a running job has just done: been accepted by the backend, or produced its next output.
pub(super) enum Step {
    Opened(Result<Outputs, Error>),
    Read(Option<Result<Output, Error>>, Outputs),
}

/// The future of a job's next step. There is one for every token, so that one allocates nothing.
pub(super) enum NextStep {
    Opening(BoxFuture<'static, (Box<ActiveJob>, Step)>),
    /// `None` once it has given its output.
    Reading(Option<(Box<ActiveJob>, Outputs)>),
}

impl Future for NextStep {
    type Output = (Box<ActiveJob>, Step);

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        match self.get_mut() {
            Self::Opening(opening) => opening.poll_unpin(context),
            Self::Reading(job) => {
                let Some((_, outputs)) = job else { return Poll::Pending };
                let output = ready!(outputs.poll_next_unpin(context));
                job.take().map_or(Poll::Pending, |(active, outputs)| {
                    Poll::Ready((active, Step::Read(output, outputs)))
                })
            }
        }
    }
}
