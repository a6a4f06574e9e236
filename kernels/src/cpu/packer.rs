//! Repacks weights in the background, so that the first tokens need not wait for it.
//!
//! Most of that time goes to the system's clearing of fresh memory, and in a virtual machine to the
//! host's supplying it: seconds for each gigabyte. A step that reads the files instead is several
//! times slower than usual, but takes less than that.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, OnceLock};

use super::lock;

type Task = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// The background threads that repack weights, and the first error that any of them met.
pub(super) struct Packer {
    max_threads: usize,
    queue: Arc<Mutex<Queue>>,
    /// The first read of the weights that failed, here or in a step.
    failure: Arc<OnceLock<io::Error>>,
}

/// The repacking that is still to be done, and how many threads are at it.
#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    threads: usize,
}

impl Packer {
    pub(super) fn new(max_threads: usize) -> Self {
        Self { max_threads, queue: Arc::default(), failure: Arc::default() }
    }

    pub(super) fn later(&mut self, task: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
        let mut queue = lock(&self.queue);
        queue.tasks.push_back(Box::new(task));
        if queue.threads < self.max_threads {
            let shared = self.queue.clone();
            let failure = self.failure.clone();
            let next = move || {
                let mut queue = lock(&shared);
                let task = queue.tasks.pop_front();
                queue.threads -= usize::from(task.is_none());
                task
            };
            let work = move || {
                std::iter::from_fn(next)
                    .filter_map(|task| task().err())
                    .for_each(|error| drop(failure.set(error)))
            };
            std::thread::Builder::new().name("packer".into()).spawn(work)?;
            queue.threads += 1;
        }
        Ok(())
    }

    pub(super) fn note(&self, read: io::Result<()>) {
        if let Err(error) = read {
            self.failure.get_or_init(|| error);
        }
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(anyhow::anyhow!("cannot read the weights: {error}")))
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        lock(&self.queue).tasks.clear();
    }
}
