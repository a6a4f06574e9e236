//! The second tier of the prefix cache: a folder with copies of blocks and states, which outlasts eviction and restarts.
//!
//! The scheduler says what to look up, load and save. Between steps, the engine's thread copies entries between the
//! device and buffers, and two other threads do the rest. When the disk is slower than the model, saves are left out.

mod folder;
mod identity;
mod threads;

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use self::folder::{Folder, priority_now};
use self::identity::Digests;
use self::threads::{EntrySizes, Reply, Request, Threads};
use crate::layers::Model;
use crate::scheduler::{BlockHash, CacheKind, Entry, Scheduler};

/// Once so many bytes are on their way in one direction, no further entry is sent after them.
const BYTES_UNDER_WAY: usize = 64 << 20;
/// The most entries that wait to be saved.
const MAX_UNSAVED: usize = 1 << 18;
/// After so long without a reply from the disk, sequences compute what they were waiting for. It is also how long an
/// engine that stops goes on saving.
const DISK_TIMEOUT: Duration = Duration::from_secs(5);
/// While sequences run, copies for saving get one part in so many of the time, and at most `LONGEST_SAVING` at once.
const SAVING_SHARE: u32 = 20;
const LONGEST_SAVING: Duration = Duration::from_millis(50);

/// Where the cache on disk is, and the files that a model's results depend on.
pub(crate) struct DiskConfig {
    pub(crate) path: PathBuf,
    pub(crate) limit: u64,
    pub(crate) model: Vec<Arc<File>>,
    pub(crate) adapters: Vec<Vec<Arc<File>>>,
}

impl DiskConfig {
    /// Makes the folder, and checks that it can be written to.
    pub(crate) fn check(&self) -> Result<()> {
        self.folder().map(drop)
    }

    fn folder(&self) -> Result<Folder> {
        Folder::open(&self.path, self.limit)
            .with_context(|| format!("cannot use {} as the `kv_cache_dir`", self.path.display()))
    }

    /// `settings` has all else that the entries' bits depend on.
    pub(crate) fn start(&self, model: &impl Model, settings: &str) -> Result<DiskCache> {
        let sizes =
            [CacheKind::Block, CacheKind::Window, CacheKind::State].map(|kind| model.entry_bytes(kind));
        let settings = blake3::hash(format!("{sizes:?} {settings}").as_bytes());
        let files = [&[identity::running_program()?], &self.model[..]].concat();
        let mut folder = self.folder()?;
        let mut digests = Digests::new(&mut folder);
        let mut digest =
            |key, files| digests.of(key, files).context("cannot read the model for `kv_cache_dir`");
        let identity = digest(&settings, &files)?;
        let adapters = self.adapters.iter().map(|files| digest(&identity, files)).collect::<Result<_>>()?;
        let new_digests = digests.new;
        let sizes = EntrySizes(sizes);
        Ok(DiskCache {
            identity,
            adapters,
            threads: Threads::spawn(folder, sizes, new_digests)?,
            sizes,
            unanswered: 0,
            last_answer: Instant::now(),
            reading_bytes: 0,
            writing_bytes: 0,
            unsaved: VecDeque::new(),
            saving: HashSet::new(),
            saving_allowed_from: Instant::now(),
        })
    }
}

/// The engine's end of the folder.
pub(crate) struct DiskCache {
    identity: blake3::Hash,
    /// The same with each adapter.
    adapters: Vec<blake3::Hash>,
    threads: Threads,
    sizes: EntrySizes,
    /// The reader's requests, and when it last replied or was last found without any.
    unanswered: usize,
    last_answer: Instant,
    reading_bytes: usize,
    writing_bytes: usize,
    /// Entries that are yet to be copied from the device.
    unsaved: VecDeque<Entry>,
    /// Those, and the ones that are being written.
    saving: HashSet<(CacheKind, BlockHash)>,
    /// Each copy for saving moves this on by [`SAVING_SHARE`] times its duration.
    saving_allowed_from: Instant,
}

impl DiskCache {
    /// What keys the hashes of a sequence's blocks, so that they are the same in every process that computes the same.
    pub(crate) fn identity(&self, adapter: Option<u16>) -> [u8; 32] {
        adapter.map_or(self.identity, |adapter| self.adapters[usize::from(adapter)]).into()
    }

    /// Has the sequence that was added last look for its start here.
    pub(crate) fn look_up_newest<T>(&self, scheduler: &mut Scheduler<T>) {
        scheduler.look_up_newest(priority_now());
    }

    /// Takes what the disk has delivered, and hands it more to save. It is called before a step is scheduled.
    pub(crate) fn exchange<T>(&mut self, model: &mut impl Model, scheduler: &mut Scheduler<T>) -> Result<()> {
        while let Ok(reply) = self.threads.replies.try_recv() {
            self.accept(reply, model, scheduler)?;
        }
        self.save(model, scheduler)
    }

    /// Asks for what sequences are waiting for. It is called once a step has been scheduled.
    pub(crate) fn request<T>(&mut self, scheduler: &mut Scheduler<T>) {
        if self.unanswered > 0 && self.last_answer.elapsed() >= DISK_TIMEOUT {
            if scheduler.stop_waiting_for_tier() {
                tracing::warn!("`kv_cache_dir` does not answer, so a prompt is computed without it");
                // The engine must not go to sleep on sequences that can now run.
                std::thread::current().unpark();
            }
            return;
        }
        while let Some(lookup) = scheduler.next_lookup() {
            self.ask_reader(Request::LookUp(lookup));
        }
        while self.reading_bytes < BYTES_UNDER_WAY
            && let Some((sequence, entry)) = scheduler.next_load()
        {
            self.reading_bytes += self.sizes.of(entry.kind);
            self.ask_reader(Request::Read(sequence, entry));
        }
    }

    /// How long an engine with nothing to compute may sleep, unless it is woken. `None` is for ever.
    pub(crate) fn longest_sleep(&self) -> Option<Duration> {
        (self.unanswered > 0).then_some(DISK_TIMEOUT / 10)
    }

    /// Saves what is left, once the scheduler has no more sequences.
    pub(crate) fn flush<T>(&mut self, model: &mut impl Model, scheduler: &mut Scheduler<T>) -> Result<()> {
        let deadline = Instant::now() + DISK_TIMEOUT;
        self.save(model, scheduler)?;
        while !self.saving.is_empty()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
            && let Ok(reply) = self.threads.replies.recv_timeout(left)
        {
            self.accept(reply, model, scheduler)?;
            self.save(model, scheduler)?;
        }
        Ok(())
    }

    fn ask_reader(&mut self, request: Request) {
        if self.unanswered == 0 {
            self.last_answer = Instant::now();
        }
        self.unanswered += 1;
        self.threads.send(request);
    }

    fn accept<T>(
        &mut self,
        reply: Reply,
        model: &mut impl Model,
        scheduler: &mut Scheduler<T>,
    ) -> Result<()> {
        if !matches!(reply, Reply::Written(_)) {
            self.unanswered -= 1;
            self.last_answer = Instant::now();
        }
        match reply {
            Reply::LookedUp(sequence, hit) => scheduler.finish_lookup(sequence, hit),
            Reply::Read(sequence, entry, Some(bytes)) => {
                self.reading_bytes -= bytes.len();
                if let Some(place) = scheduler.finish_load(sequence, entry) {
                    model.write_entry(&bytes, entry.kind, place)?;
                }
            }
            Reply::Read(sequence, entry, None) => {
                self.reading_bytes -= self.sizes.of(entry.kind);
                let unread = scheduler.fail_load(sequence, entry);
                if !unread.is_empty() {
                    tracing::warn!("an entry in `kv_cache_dir` is damaged or gone, and is computed again");
                    self.ask_reader(Request::Remove(unread));
                }
            }
            Reply::Removed => {}
            Reply::Written(entry) => {
                self.writing_bytes -= self.sizes.of(entry.kind);
                self.saving.remove(&(entry.kind, entry.hash));
            }
        }
        Ok(())
    }

    fn save<T>(&mut self, model: &mut impl Model, scheduler: &mut Scheduler<T>) -> Result<()> {
        for entry in scheduler.take_offers() {
            if self.unsaved.len() < MAX_UNSAVED && self.saving.insert((entry.kind, entry.hash)) {
                self.unsaved.push_back(entry);
            }
        }
        let is_busy = scheduler.backlog() > 0;
        let mut is_first_copy = true;
        while self.writing_bytes < BYTES_UNDER_WAY
            && (!is_busy || self.saving_allowed_from <= Instant::now() + LONGEST_SAVING * SAVING_SHARE)
            && let Some(entry) = self.unsaved.pop_front()
        {
            let Some(place) = scheduler.locate(entry) else {
                self.saving.remove(&(entry.kind, entry.hash));
                continue;
            };
            let started = Instant::now();
            let mut bytes = Vec::with_capacity(self.sizes.of(entry.kind));
            model.read_entry(entry.kind, place, &mut bytes)?;
            // On a GPU the first copy waits for the step that is running, which is no loss.
            if is_busy && !is_first_copy {
                self.saving_allowed_from =
                    self.saving_allowed_from.max(started) + started.elapsed() * SAVING_SHARE;
            }
            is_first_copy = false;
            self.writing_bytes += bytes.len();
            self.threads.send(Request::Write(entry, bytes));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use roundhouse_kernels::{Batch, SampleRequest, SampledToken};

    use super::*;
    use crate::scheduler::{Prompt, SchedulerConfig};

    struct Cacheless;

    impl Model for Cacheless {
        fn forward(&mut self, _: &Batch) {}
        fn sample(&mut self, _: &[SampleRequest], _: &mut [Option<SampledToken>]) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn while_the_disk_is_silent_prompts_are_computed_and_once_it_answers_they_wait_for_it_again() {
        let folder = tempfile::tempdir().unwrap();
        let config =
            DiskConfig { path: folder.path().into(), limit: 1 << 20, model: vec![], adapters: vec![] };
        let mut disk = config.start(&Cacheless, "").unwrap();
        let mut scheduler =
            Scheduler::new(SchedulerConfig { has_second_tier: true, ..SchedulerConfig::default() });
        let add = |disk: &mut DiskCache, scheduler: &mut Scheduler<()>| {
            scheduler.add(Prompt { tokens: vec![1; 40], images: vec![] }, 39, [0; 32], [0; 32], ());
            disk.look_up_newest(scheduler);
            disk.request(scheduler);
            scheduler.backlog()
        };
        assert_eq!(add(&mut disk, &mut scheduler), 0);
        disk.last_answer -= DISK_TIMEOUT;
        assert_eq!(add(&mut disk, &mut scheduler), 80);
        let late = disk.threads.replies.recv().unwrap();
        disk.accept(late, &mut Cacheless, &mut scheduler).unwrap();
        assert_eq!(add(&mut disk, &mut scheduler), 80);
    }
}
