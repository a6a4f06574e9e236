//! Futures that run side by side, of which there is mostly one.
//!
//! `FuturesUnordered` wakes its own task whenever it has polled all that it holds. With one future that is
//! every wait, and so a second poll of all the layers above for each token.

use std::future::poll_fn;
use std::task::Poll;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

/// Futures that are polled together, with a fast path for a single one.
pub(crate) struct FutureSet<F> {
    /// A future that was added when there was no other, so polling it first cannot starve the rest.
    first: Option<F>,
    others: Option<FuturesUnordered<F>>,
}

impl<F: Future + Unpin> FutureSet<F> {
    pub(crate) fn new() -> Self {
        Self { first: None, others: None }
    }

    pub(crate) fn push(&mut self, future: F) {
        if self.first.is_none() && self.others.iter().all(FuturesUnordered::is_empty) {
            self.first = Some(future);
        } else {
            self.others.get_or_insert_default().push(future);
        }
    }

    /// The output of one that has ended, or `None` if none is left.
    pub(crate) fn next(&mut self) -> impl Future<Output = Option<F::Output>> {
        poll_fn(|context| {
            if let Some(Poll::Ready(output)) = self.first.as_mut().map(|first| first.poll_unpin(context)) {
                self.first = None;
                return Poll::Ready(Some(output));
            }
            match self.others.as_mut().map_or(Poll::Ready(None), |others| others.poll_next_unpin(context)) {
                Poll::Ready(None) if self.first.is_some() => Poll::Pending,
                polled => polled,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};
    use std::sync::Arc;
    use std::task::{Context, Wake, Waker};

    use super::*;

    #[test]
    fn a_lone_wait_does_not_wake_its_task() {
        struct Unwanted;
        impl Wake for Unwanted {
            fn wake(self: Arc<Self>) {
                panic!("nothing has happened");
            }
        }
        let mut running = FutureSet::new();
        let waker = Waker::from(Arc::new(Unwanted));
        running.push(pending::<()>());
        assert!(running.next().boxed().poll_unpin(&mut Context::from_waker(&waker)).is_pending());
    }

    #[test]
    fn futures_take_turns_and_one_that_waits_holds_up_none() {
        let mut running = FutureSet::new();
        assert_eq!(running.next().now_or_never(), Some(None));
        (0..3).for_each(|index| running.push(ready(index).boxed()));
        for turn in 0..9 {
            assert_eq!(running.next().now_or_never(), Some(Some(turn % 3)));
            running.push(ready(turn % 3).boxed());
        }

        let mut running = FutureSet::new();
        running.push(pending().boxed());
        running.push(ready(1).boxed());
        assert_eq!(running.next().now_or_never(), Some(Some(1)));
        assert_eq!(running.next().now_or_never(), None);
    }
}
