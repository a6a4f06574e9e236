//! The two threads that do all the work on the folder, so that the engine's never waits for the disk.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Thread};

use super::folder::{Folder, Key, priority_now};
use crate::scheduler::{CacheKind, Entry, Hit, Lookup};

/// The size of an entry of each [`CacheKind`].
#[derive(Clone, Copy)]
pub(super) struct EntrySizes(pub(super) [usize; 3]);

impl EntrySizes {
    pub(super) fn of(self, kind: CacheKind) -> usize {
        self.0[kind as usize]
    }
}

pub(super) enum Request {
    LookUp(Lookup),
    /// For the sequence with this id.
    Read(u64, Entry),
    Remove(Vec<Entry>),
    Write(Entry, Vec<u8>),
}

/// There is one for each request.
pub(super) enum Reply {
    LookedUp(u64, Hit),
    /// Without bytes if the entry is missing or damaged.
    Read(u64, Entry, Option<Vec<u8>>),
    Removed,
    /// Whether or not it could be.
    Written(Entry),
}

/// The channels to both threads and back. The caller bounds them, by the requests that it leaves unanswered.
pub(super) struct Threads {
    reader: Sender<(Request, Thread)>,
    writer: Sender<(Request, Thread)>,
    pub(super) replies: Receiver<Reply>,
}

impl Threads {
    /// The writer starts by storing `digests`, and by bringing the folder within its limit.
    pub(super) fn spawn(
        folder: Folder,
        sizes: EntrySizes,
        digests: Vec<(Key, blake3::Hash)>,
    ) -> io::Result<Self> {
        let folder = Arc::new(folder);
        let (reply_sender, replies) = mpsc::channel();
        let new =
            || Server { folder: folder.clone(), sizes, replies: reply_sender.clone(), has_warned: false };
        let (reader, requests) = mpsc::channel();
        let server = new();
        thread::Builder::new().name("kv reader".into()).spawn(move || server.serve(requests))?;
        let (writer, requests) = mpsc::channel();
        let mut server = new();
        thread::Builder::new().name("kv writer".into()).spawn(move || {
            let write =
                |(key, digest): &(Key, blake3::Hash)| folder.write(*key, digest.as_bytes(), priority_now());
            server.report(folder.recount().and_then(|()| digests.iter().try_for_each(write)));
            server.serve(requests);
        })?;
        Ok(Self { reader, writer, replies })
    }

    /// The calling thread is unparked when the reply is there.
    pub(super) fn send(&self, request: Request) {
        let thread = if matches!(request, Request::Write(..)) { &self.writer } else { &self.reader };
        // A thread that has died looks like a disk that does not answer.
        let _ = thread.send((request, thread::current()));
    }
}

fn key(entry: Entry) -> Key {
    blake3::keyed_hash(&entry.hash, &[entry.kind as u8])
}

/// What one of the threads works with.
struct Server {
    folder: Arc<Folder>,
    sizes: EntrySizes,
    replies: Sender<Reply>,
    has_warned: bool,
}

impl Server {
    fn serve(mut self, requests: Receiver<(Request, Thread)>) {
        for (request, caller) in requests {
            let reply = self.answer(request);
            if self.replies.send(reply).is_err() {
                return;
            }
            caller.unpark();
        }
    }

    fn touch(&self, entry: Entry) -> bool {
        self.folder.touch(key(entry), self.sizes.of(entry.kind), entry.priority)
    }

    fn answer(&mut self, request: Request) -> Reply {
        match request {
            Request::LookUp(lookup) => {
                Reply::LookedUp(lookup.sequence, lookup.answer(|entry| self.touch(entry)))
            }
            Request::Read(sequence, entry) => {
                Reply::Read(sequence, entry, self.folder.read(key(entry), self.sizes.of(entry.kind)))
            }
            Request::Remove(entries) => {
                entries.into_iter().for_each(|entry| self.folder.remove(key(entry)));
                Reply::Removed
            }
            Request::Write(entry, bytes) => {
                if !self.touch(entry) {
                    self.report(self.folder.write(key(entry), &bytes, entry.priority));
                }
                Reply::Written(entry)
            }
        }
    }

    /// Warns only once, since a full disk fails again and again.
    fn report(&mut self, written: io::Result<()>) {
        if let Err(error) = written
            && !std::mem::replace(&mut self.has_warned, true)
        {
            tracing::warn!("cannot write to `kv_cache_dir`, so some prompts will be computed again: {error}");
        }
    }
}
