//! What the entries on disk are keyed by, beside their tenant and their tokens: all that decides their bits.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::folder::{Folder, Key};

const READ_BYTES: usize = 1 << 20;

/// Hashes the files that a model is made of. The folder remembers each hash for as long as the file is unchanged, so a
/// large model is read for this only once.
pub(super) struct Digests<'a> {
    folder: &'a mut Folder,
    /// Those that are yet to be written to the folder.
    pub(super) new: Vec<(Key, blake3::Hash)>,
}

/// Differs once a file has been written to or replaced.
fn version(file: &Metadata) -> String {
    let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
    format!("{:?} {times:?}", [file.dev(), file.ino(), file.len()])
}

/// Another build of the engine may round differently, or lay its blocks out differently.
pub(super) fn running_program() -> Result<Arc<File>> {
    // Unlike the program's path, the first still leads to it once an upgrade has put another in its place.
    let program = File::open("/proc/self/exe").or_else(|_| File::open(std::env::current_exe()?));
    Ok(program.context("cannot read the running program")?.into())
}

impl<'a> Digests<'a> {
    pub(super) fn new(folder: &'a mut Folder) -> Self {
        Self { folder, new: Vec::new() }
    }

    /// A hash of the files' contents, under `key`.
    pub(super) fn of(&mut self, key: &blake3::Hash, files: &[Arc<File>]) -> io::Result<blake3::Hash> {
        let mut hasher = blake3::Hasher::new_keyed(key.as_bytes());
        for file in files {
            hasher.update(self.of_file(file)?.as_bytes());
        }
        Ok(hasher.finalize())
    }

    fn of_file(&mut self, file: &File) -> io::Result<blake3::Hash> {
        let metadata = file.metadata()?;
        let key = blake3::hash(version(&metadata).as_bytes());
        self.folder.pinned.push(key);
        let known = self.folder.read(key, blake3::OUT_LEN);
        if let Some(digest) = known.and_then(|bytes| blake3::Hash::from_slice(&bytes).ok()) {
            return Ok(digest);
        }
        let mut hasher = blake3::Hasher::new();
        let mut buffer = vec![0; READ_BYTES];
        for offset in (0..metadata.len()).step_by(READ_BYTES) {
            let part = &mut buffer[..(metadata.len() - offset).min(READ_BYTES as u64) as usize];
            file.read_exact_at(part, offset)?;
            hasher.update(part);
        }
        self.new.push((key, hasher.finalize()));
        Ok(hasher.finalize())
    }
}
