//! A bounded folder of checksummed files, which several processes may share.
//!
//! The folder is its own index: a file is named by its key, and its modification time is its priority. Readers take no
//! lock. A writer holds the lock of the file `usage`, which counts the bytes of all entries.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(super) type Key = blake3::Hash;

/// A file is taken to fill whole pages of this size.
const PAGE_BYTES: u64 = 4096;
/// A file counts as at least one in so many of the limit. That bounds their number, and so the cost of a trim.
const MAX_FILES: u64 = 1 << 20;
/// What an entry is called until it is whole.
const PARTIAL: &str = "partial";

pub(super) struct Folder {
    path: PathBuf,
    limit: u64,
    /// Entries that this process does not drop.
    pub(super) pinned: Vec<Key>,
}

/// The priority of what is used now.
pub(super) fn priority_now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

fn time_of(priority: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(priority)
}

/// The standard library tells a process's user only as the owner of something that the process has made.
fn own_user() -> io::Result<u32> {
    Ok(File::from(OwnedFd::from(io::pipe()?.0)).metadata()?.uid())
}

/// It depends on the key, so that a file under another's name is damaged too.
fn checksum(key: Key, contents: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(key.as_bytes(), contents)
}

impl Folder {
    /// Entries go into a folder within `parent`, so that `parent` can keep its permissions and its other files.
    pub(super) fn open(parent: &Path, limit: u64) -> io::Result<Self> {
        let folder = Self { path: parent.join("roundhouse-kv"), limit, pinned: Vec::new() };
        folder.usage_file()?;
        Ok(folder)
    }

    /// Makes the folder again if it has been deleted.
    fn usage_file(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        // In a folder that all can write to, another user may have put something of this name.
        if fs::symlink_metadata(&self.path)?.uid() != own_user()? {
            return Err(io::Error::other(format!("{} belongs to another user", self.path.display())));
        }
        fs::set_permissions(&self.path, Permissions::from_mode(0o700))?;
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(self.path.join("usage"))
    }

    fn path_of(&self, key: Key) -> PathBuf {
        self.path.join(key.to_hex().as_str())
    }

    fn counted_bytes(&self, file_bytes: u64) -> u64 {
        file_bytes.next_multiple_of(PAGE_BYTES).max(self.limit / MAX_FILES)
    }

    /// An entry's file, if it is the right size for `len` bytes of contents.
    fn file(&self, key: Key, len: usize) -> Option<(File, fs::Metadata)> {
        let path = self.path_of(key);
        let metadata = fs::metadata(&path).ok()?;
        if metadata.len() != (len + blake3::OUT_LEN) as u64 {
            return None;
        }
        Some((File::open(path).ok()?, metadata))
    }

    /// Whether there is such an entry. Its priority is raised to at least the given one.
    pub(super) fn touch(&self, key: Key, len: usize, priority: u64) -> bool {
        let Some((file, metadata)) = self.file(key, len) else { return false };
        if metadata.modified().is_ok_and(|modified| modified < time_of(priority)) {
            // On a disk that has become read-only, the entry is still of use.
            let _ = file.set_modified(time_of(priority));
        }
        true
    }

    /// `None` if the entry is missing or damaged.
    pub(super) fn read(&self, key: Key, len: usize) -> Option<Vec<u8>> {
        let (file, metadata) = self.file(key, len)?;
        let mut contents = Vec::with_capacity(len + blake3::OUT_LEN);
        file.take(metadata.len()).read_to_end(&mut contents).ok()?;
        let is_intact = checksum(key, contents.get(..len)?) == contents[len..];
        contents.truncate(len);
        is_intact.then_some(contents)
    }

    /// Its bytes still count until the next trim.
    pub(super) fn remove(&self, key: Key) {
        let _ = fs::remove_file(self.path_of(key));
    }

    /// Adds or replaces an entry, and drops others if it needs their room. It is not synced: after a power cut, the
    /// checksum tells.
    pub(super) fn write(&self, key: Key, contents: &[u8], priority: u64) -> io::Result<()> {
        let bytes = self.counted_bytes((contents.len() + blake3::OUT_LEN) as u64);
        if bytes > self.limit {
            return Err(io::Error::other(format!("one entry of {bytes} bytes is over `kv_cache_dir_mib`")));
        }
        let checksum = checksum(key, contents);
        let usage = Usage::lock(self)?;
        let mut used = usage.read().unwrap_or(u64::MAX);
        if used > self.limit - bytes {
            // A tenth at a time, since a trim lists the whole folder.
            used = self.trim(|_| (self.limit / 10 * 9).min(self.limit - bytes))?;
        }
        let partial = self.path.join(PARTIAL);
        // It is counted first, so that a process which is killed leaves the count too high, and never too low.
        let written = usage.write(used + bytes).and_then(|()| {
            let mut file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
            file.write_all(contents)?;
            file.write_all(checksum.as_bytes())?;
            file.set_modified(time_of(priority))?;
            fs::rename(&partial, self.path_of(key))
        });
        if let Err(error) = &written {
            let _ = fs::remove_file(&partial);
            if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
                // Or the oldest entries would stay for ever.
                used = self.trim(|used| used / 10 * 9)?;
            }
            usage.write(used)?;
        }
        written
    }

    /// Counts the entries anew, and drops those beyond the limit, which may have been lowered.
    pub(super) fn recount(&self) -> io::Result<()> {
        let usage = Usage::lock(self)?;
        let _ = fs::remove_file(self.path.join(PARTIAL));
        usage.write(self.trim(|_| self.limit)?)
    }

    /// Drops the entries of the lowest priority. `most` says how many bytes may stay, given how many there are. Returns
    /// how many do.
    fn trim(&self, most: impl FnOnce(u64) -> u64) -> io::Result<u64> {
        let mut entries = Vec::new();
        for file in fs::read_dir(&self.path)? {
            let file = file?;
            if let (Ok(key), Ok(metadata)) =
                (Key::from_hex(file.file_name().as_encoded_bytes()), file.metadata())
            {
                entries.push((metadata.modified()?, key, self.counted_bytes(metadata.len())));
            }
        }
        let mut used = entries.iter().map(|(.., bytes)| bytes).sum();
        let most = most(used);
        entries.sort_unstable_by_key(|(modified, ..)| *modified);
        for (_, key, bytes) in entries {
            if used > most && !self.pinned.contains(&key) {
                self.remove(key);
                used -= bytes;
            }
        }
        Ok(used)
    }
}

/// The count of a folder's bytes, locked until this is dropped or the process ends.
struct Usage(File);

impl Usage {
    fn lock(folder: &Folder) -> io::Result<Self> {
        let file = folder.usage_file()?;
        file.lock()?;
        Ok(Self(file))
    }

    fn read(&self) -> Option<u64> {
        let mut bytes = [0; 8];
        self.0.read_exact_at(&mut bytes, 0).ok()?;
        Some(u64::from_le_bytes(bytes))
    }

    fn write(&self, used: u64) -> io::Result<()> {
        self.0.write_all_at(&used.to_le_bytes(), 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: u64) -> Key {
        blake3::hash(&number.to_le_bytes())
    }

    fn held(folder: &Folder, keys: u64) -> Vec<u64> {
        (0..keys).filter(|number| folder.read(key(*number), 100).is_some()).collect()
    }

    #[test]
    fn the_entries_that_were_used_longest_ago_make_way() {
        let parent = tempfile::tempdir().unwrap();
        let mut folder = Folder::open(parent.path(), 4 * PAGE_BYTES).unwrap();
        folder.pinned.push(key(0));
        (0..4).for_each(|number| folder.write(key(number), &[7; 100], number).unwrap());
        assert!(folder.touch(key(1), 100, 10) && folder.touch(key(1), 100, 0));
        folder.write(key(4), &[7; 100], 4).unwrap();
        assert_eq!(held(&folder, 5), [0, 1, 3, 4]);

        let smaller = Folder::open(parent.path(), PAGE_BYTES).unwrap();
        smaller.recount().unwrap();
        assert_eq!(held(&smaller, 5), [1]);
        assert!(smaller.write(key(5), &[7; 5000], 5).unwrap_err().to_string().contains("kv_cache_dir_mib"));
    }

    #[test]
    fn writers_that_share_a_folder_keep_to_one_limit() {
        let parent = tempfile::tempdir().unwrap();
        let open = || Folder::open(parent.path(), 20 * PAGE_BYTES).unwrap();
        std::thread::scope(|scope| {
            for first in [0, 100, 200] {
                scope.spawn(move || {
                    let folder = open();
                    (first..first + 100).for_each(|number| folder.write(key(number), &[7; 100], 1).unwrap());
                });
            }
        });
        let files = fs::read_dir(&open().path).unwrap().count() - 1;
        assert!((18..=20).contains(&files) && held(&open(), 300).len() == files, "{files}");
    }

    #[test]
    fn a_full_disk_gets_room_from_old_entries_and_a_deleted_folder_comes_back() {
        let parent = tempfile::tempdir().unwrap();
        let folder = Folder::open(parent.path(), 1 << 20).unwrap();
        (0..10).for_each(|number| folder.write(key(number), &[7; 100], number).unwrap());
        std::os::unix::fs::symlink("/dev/full", folder.path.join(PARTIAL)).unwrap();
        assert_eq!(folder.write(key(10), &[7; 100], 10).unwrap_err().kind(), ErrorKind::StorageFull);
        assert_eq!(held(&folder, 11), Vec::from_iter(1..10));

        fs::remove_dir_all(&folder.path).unwrap();
        folder.write(key(10), &[7; 100], 10).unwrap();
        assert_eq!(held(&folder, 11), [10]);
    }
}
