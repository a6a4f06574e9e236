//! Threads that share the items of one kernel call.
//!
//! A step makes hundreds of calls of some microseconds each, so idle workers spin before they sleep.
//! A call waits for its items, not for the workers: one that the system has descheduled holds up
//! nothing that it has not claimed.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long an idle worker stays awake. It spans the gap between two steps.
const SPIN: Duration = Duration::from_millis(1);

/// One kernel call: a number of items, and the function that computes a range of them.
struct Job<'a> {
    items: usize,
    work: &'a (dyn Fn(Range<usize>, usize) + Sync),
}

/// The state through which the caller and the workers share out a job.
#[derive(Default)]
struct Shared {
    threads: usize,
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

/// The threads that run kernels. They spin briefly between calls, and then sleep.
pub(super) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    lanes: Vec<Lane>,
}

/// The items of one thread that are still to do, as two halves of a word.
#[derive(Default)]
#[repr(align(128))]
struct Lane(AtomicU64);

impl Lane {
    fn take(&self, from_front: bool) -> Option<usize> {
        let ends = |both: u64| (both as u32 as usize, (both >> 32) as usize);
        let shorten = |both| {
            (ends(both).0 < ends(both).1).then(|| if from_front { both + 1 } else { both - (1 << 32) })
        };
        let (front, back) = ends(self.0.fetch_update(Relaxed, Relaxed, shorten).ok()?);
        Some(if from_front { front } else { back - 1 })
    }
}

impl Pool {
    /// The calling thread counts as one of `threads`.
    pub(super) fn new(threads: usize) -> std::io::Result<Self> {
        let shared = Shared { threads, ..Shared::default() };
        let lanes = (0..threads).map(|_| Lane::default());
        let mut pool = Self { shared: Arc::new(shared), workers: vec![], lanes: lanes.collect() };
        for index in 1..threads {
            let shared = pool.shared.clone();
            pool.workers
                .push(thread::Builder::new().name("kernel".into()).spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    pub(super) fn threads(&self) -> usize {
        self.shared.threads
    }

    /// Calls `work` with disjoint ranges that cover `0..items`, and the index of the thread.
    pub(super) fn run(&mut self, items: usize, work: impl Fn(Range<usize>, usize) + Sync) {
        self.share(items, work);
    }

    /// For items that lie in order in memory: each thread goes through one long stretch of them, so that
    /// what it fetches ahead is its own. One that is done takes from the far ends of the others'.
    pub(super) fn stream(
        &mut self,
        items: usize,
        work: impl Fn(&mut dyn Iterator<Item = usize>, usize) + Sync,
    ) {
        let total = u64::from(u32::try_from(items).expect("items are few"));
        let lanes = &self.lanes[..items.min(self.threads())];
        let start = |lane: usize| total * lane as u64 / lanes.len() as u64;
        for (index, lane) in lanes.iter().enumerate() {
            lane.0.store(start(index + 1) << 32 | start(index), Relaxed);
        }
        self.share(lanes.len(), |range, thread| {
            for own in range {
                let mut items = (own..lanes.len())
                    .chain(0..own)
                    .flat_map(|lane| std::iter::from_fn(move || lanes[lane].take(lane == own)));
                work(&mut items, thread);
            }
        });
    }

    /// Its callers hold the pool alone, so there is one job at a time.
    fn share(&self, items: usize, work: impl Fn(Range<usize>, usize) + Sync) {
        if items <= 1 || self.workers.is_empty() {
            return work(0..items, 0);
        }
        let shared = &*self.shared;
        let job = Job { items, work: &work };
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(items, Relaxed);
        shared.unclaimed.store(items, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        while shared.help(0) {}
        let mut spins = 0;
        while shared.unfinished.load(Acquire) > 0 {
            relax(&mut spins);
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    /// Calls `work` with the index and contents of each `size` values of `data`, and the index of
    /// the thread.
    pub(super) fn each_chunk<T: Send>(
        &mut self,
        data: &mut [T],
        size: usize,
        work: impl Fn(usize, &mut [T], usize) + Sync,
    ) {
        let chunks = data.len() / size;
        let data = Disjoint::new(data);
        self.run(chunks, |range, thread| {
            // SAFETY: each index is handed out once.
            range.for_each(|i| work(i, unsafe { data.slice(i * size, size) }, thread));
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

impl Shared {
    /// Claims and does some items, if any are left. Claims shrink towards the end of a job, so
    /// that the threads finish together.
    fn help(&self, thread: usize) -> bool {
        let share = |left: usize| left.div_ceil(2 * self.threads);
        let claim = |left: usize| (left > 0).then(|| left - share(left));
        let Ok(left) = self.unclaimed.fetch_update(Acquire, Relaxed, claim) else { return false };
        // SAFETY: `run` keeps its job alive and in place until the claimed items are finished.
        let job = unsafe { &*self.job.load(Relaxed) };
        let first = job.items - left;
        if catch_unwind(AssertUnwindSafe(|| (job.work)(first..first + share(left), thread))).is_err() {
            self.panicked.store(true, Relaxed);
        }
        self.unfinished.fetch_sub(share(left), Release);
        true
    }

    fn serve(&self, thread: usize) {
        while !self.closed.load(SeqCst) {
            while self.help(thread) {}
            let idle_since = Instant::now();
            let mut spins = 0;
            while self.unclaimed.load(Relaxed) == 0 && !self.closed.load(Relaxed) {
                if relax(&mut spins) && idle_since.elapsed() > SPIN {
                    self.sleepers.fetch_add(1, SeqCst);
                    if self.unclaimed.load(SeqCst) == 0 {
                        thread::park();
                    }
                    self.sleepers.fetch_sub(1, SeqCst);
                    break;
                }
            }
        }
    }
}

/// Spins once. Now and then it offers the core to another thread instead, and says so.
fn relax(spins: &mut u32) -> bool {
    *spins = spins.wrapping_add(1);
    let yields = spins.is_multiple_of(256);
    if yields {
        thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    yields
}

/// A slice whose parts several threads write at once.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: `slice` and `read` are the only access, and their callers keep what is written apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(super) fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), borrow: std::marker::PhantomData }
    }

    /// # Safety
    /// No other live slice from this value overlaps the one asked for.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub(super) unsafe fn slice(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: in bounds, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }

    /// # Safety
    /// No live slice from [`Disjoint::slice`] overlaps the one asked for.
    pub(super) unsafe fn read(&self, start: usize, len: usize) -> &[T]
    where
        T: Sync,
    {
        assert!(start + len <= self.len);
        // SAFETY: in bounds, and not written by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_done_once() {
        let mut pool = Pool::new(4).unwrap();
        for items in (0..200).cycle().take(2000) {
            let mut counts = vec![0; items];
            pool.each_chunk(&mut counts, 1, |_, count, _| count[0] += 1);
            assert_eq!(counts, vec![1; items]);
            let counts = Vec::from_iter((0..items).map(|_| AtomicUsize::new(0)));
            pool.stream(items, |taken, _| taken.for_each(|item| _ = counts[item].fetch_add(1, Relaxed)));
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = Pool::new(3).unwrap();
        let fails = AssertUnwindSafe(|| pool.run(50, |range, _| assert!(!range.contains(&49))));
        assert!(catch_unwind(fails).is_err());
        let mut squares = [0; 4];
        pool.each_chunk(&mut squares, 1, |i, out, _| out[0] = i * i);
        assert_eq!(squares, [0, 1, 4, 9]);
    }
}
