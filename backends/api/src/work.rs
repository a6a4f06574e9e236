//! Processor time that is spent on a request before an engine has it: rendering, tokenizing and compiling.
//!
//! Such work runs off the threads that serve streams. A tenant can have only a few threads at once, and keeps each
//! until its work has ended, so hanging up gets it no more.

use std::cell::RefCell;
use std::sync::{Arc, LazyLock, Weak};

use crate::{Error, ErrorKind, SharedLimit};

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
static LIGHT: LazyLock<SharedLimit> = LazyLock::new(|| SharedLimit::new(*CORES, 2 * *CORES + 1));
static HEAVY: LazyLock<SharedLimit> = LazyLock::new(|| SharedLimit::new(CORES.div_ceil(2), *CORES + 1));

thread_local! {
    /// Has no owner left once the caller of this thread's work has gone.
    static CALLER: RefCell<Option<Weak<()>>> = const { RefCell::new(None) };
}

/// How long work may take. Light work never waits for heavy work.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    Light,
    Heavy,
}

/// Runs `work` in the tenant's turn. If the future is dropped, work that has not begun never does, and work that
/// has stops at its next [`check_cancelled`].
pub async fn run<T: Send + 'static>(
    tenant: &Arc<str>,
    effort: Effort,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let threads = if effort == Effort::Heavy { &HEAVY } else { &LIGHT };
    let permit = threads.acquire(tenant, 1).await;
    let caller = Arc::new(());
    let watched = Arc::downgrade(&caller);
    let running = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        CALLER.set(Some(watched));
        let outcome = work();
        CALLER.set(None);
        outcome
    });
    running.await.map_err(|_| Error::new(ErrorKind::Internal, "preparing the request failed"))?
}

/// Fails if this thread does the work of [`run`] for a caller that has gone.
pub fn check_cancelled() -> Result<(), Error> {
    if CALLER.with_borrow(|caller| caller.as_ref().is_some_and(|caller| caller.strong_count() == 0)) {
        return Err(Error::new(ErrorKind::Cancelled, "the caller has left"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn abandoned_work_sees_that_and_holds_only_its_own_tenants_turn() {
        let [a, b] = ["a", "b"].map(Arc::from);
        let mut gates = Vec::new();
        let (report, reports) = mpsc::channel();
        for _ in 0..CORES.div_ceil(2) {
            let (gate, opened) = mpsc::channel::<()>();
            let report = report.clone();
            let work = move || {
                let _ = opened.recv();
                report.send(check_cancelled().is_err()).map_err(|_| Error::closed_early())
            };
            assert!(run(&a, Effort::Heavy, work).now_or_never().is_none());
            gates.push(gate);
        }
        assert!(HEAVY.try_acquire(&a, 1).is_none());
        assert_eq!(run(&a, Effort::Light, check_cancelled).await, Ok(()));
        assert_eq!(run(&b, Effort::Heavy, check_cancelled).await, Ok(()));
        drop(gates);
        assert_eq!(reports.recv(), Ok(true));
    }
}
