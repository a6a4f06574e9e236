//! Tells whether a program is in the middle of writing a file. Half a config may well be valid.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

/// Follows the writes to some files.
pub(super) struct Writers {
    inotify: Inotify,
    /// What an event names: a watch on one of the files, or one on its folder and the file's name.
    watched: HashSet<(WatchDescriptor, Option<OsString>)>,
    /// Those that have been written to, and not closed or replaced since.
    unfinished: HashSet<(WatchDescriptor, Option<OsString>)>,
}

impl Writers {
    pub(super) fn new() -> std::io::Result<Self> {
        Ok(Self { inotify: Inotify::init()?, watched: HashSet::new(), unfinished: HashSet::new() })
    }

    /// Whether any of `files` has been written to since an earlier call, by a writer that still has it open.
    pub(super) fn are_busy(&mut self, files: &[PathBuf]) -> bool {
        self.watch(files);
        let mut buffer = [0; 4096];
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for event in events {
                let place = (event.wd, event.name.map(ToOwned::to_owned));
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.unfinished.clear();
                } else if event.mask.contains(EventMask::MODIFY) {
                    self.unfinished.insert(place);
                } else {
                    self.unfinished.remove(&place);
                }
            }
        }
        self.unfinished.retain(|place| self.watched.contains(place));
        !self.unfinished.is_empty()
    }

    /// A folder's watch sees a file that is made anew. The file's own sees one that is mounted into a container.
    fn watch(&mut self, files: &[PathBuf]) {
        let mask = WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO;
        self.watched.clear();
        for file in files {
            let file = file.canonicalize().or_else(|_| std::path::absolute(file)).unwrap_or_default();
            let name = file.file_name().map(ToOwned::to_owned);
            for (path, name) in [(file.with_file_name(""), name), (file, None)] {
                self.watched.extend(self.inotify.watches().add(path, mask).ok().map(|watch| (watch, name)));
            }
        }
    }
}
