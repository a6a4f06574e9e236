//! Memory straight from the system: zeroed, aligned, and resident only once it is touched.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};
use memmap2::{MmapMut, MmapOptions, MmapRaw};
use sysinfo::System;

/// Bytes that this process could still use, within its cgroup's limit.
pub(super) fn available() -> Result<u64> {
    let mut system = System::new().context("cannot tell how much memory is free")?;
    system.refresh_memory();
    // A cgroup's own "free" figure counts the page cache, which it would give up.
    let allowed = system.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    Ok(system.available_memory().min(allowed.unwrap_or(u64::MAX)).saturating_sub(PROMISED.load(Relaxed)))
}

static PROMISED: AtomicU64 = AtomicU64::new(0);

/// Memory that is about to be touched, and that the system still counts as free.
pub(super) struct Reservation(u64);

impl Reservation {
    pub(super) fn new(bytes: usize) -> Self {
        PROMISED.fetch_add(bytes as u64, Relaxed);
        Self(bytes as u64)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        PROMISED.fetch_sub(self.0, Relaxed);
    }
}

pub(super) fn map(bytes: usize) -> Result<MmapMut> {
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
    map.with_context(|| format!("cannot allocate {} MiB", bytes >> 20))
}

/// Lays matrices end to end, so that small ones share huge pages too. Decoding reads every weight
/// for each token, and would otherwise miss the TLB every 4 KiB.
#[derive(Default)]
pub(super) struct Arena {
    chunk: Option<Arc<MmapRaw>>,
    used: usize,
}

/// A part of an arena, which its owner alone touches.
pub(super) struct Region {
    chunk: Arc<MmapRaw>,
    start: usize,
    words: usize,
}

impl Arena {
    const CHUNK: usize = 1 << 30;

    pub(super) fn allocate(&mut self, words: usize) -> Result<Region> {
        let bytes = (words * size_of::<u32>()).next_multiple_of(64);
        let chunk = match self.chunk.take() {
            Some(chunk) if self.used + bytes <= chunk.len() => chunk,
            _ => {
                let chunk = map(bytes.max(Self::CHUNK))?;
                // Advice only: a system without huge pages refuses it.
                #[cfg(target_os = "linux")]
                let _ = chunk.advise(memmap2::Advice::HugePage);
                self.used = 0;
                Arc::new(chunk.into())
            }
        };
        let region = Region { chunk: self.chunk.insert(chunk).clone(), start: self.used, words };
        self.used += bytes;
        Ok(region)
    }
}

impl Region {
    pub(super) fn words(&self) -> &[u32] {
        // SAFETY: the range is aligned, inside the mapping, and belongs to this region alone.
        unsafe { std::slice::from_raw_parts(self.chunk.as_ptr().add(self.start).cast(), self.words) }
    }

    pub(super) fn words_mut(&mut self) -> &mut [u32] {
        // SAFETY: as in `words`.
        unsafe { std::slice::from_raw_parts_mut(self.chunk.as_mut_ptr().add(self.start).cast(), self.words) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn promised_memory_is_not_available() {
        let promise = Reservation::new(1 << 50);
        assert_eq!(available().unwrap(), 0);
        drop(promise);
        assert!(available().unwrap() > 0);
    }
}
