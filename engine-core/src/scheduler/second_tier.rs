//! The scheduler's side of a second cache tier: what to look up there, what to load, and what to save.
//!
//! A new sequence waits for a lookup. If the tier has more of it than memory has, it is admitted as if that were cached,
//! and sits out the steps until the missing entries have been loaded into its blocks. If one cannot be, it starts over
//! with a lookup of less. Entries are offered for saving as soon as they are computed, not when they are evicted.

use roundhouse_kernels::BLOCK_TOKENS;

use super::Scheduler;
use super::blocks::BlockHash;
use super::caches::Caches;
use super::hits::{CacheKind, Hit, Needs};
use super::slot::Slot;

/// Names one block or state in the second tier.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) kind: CacheKind,
    pub(crate) hash: BlockHash,
    /// The tier drops the lowest first. It falls along a sequence, whose tail is of no use without its head.
    pub(crate) priority: u64,
}

/// The question of how much of a sequence the second tier has. It can be answered on any thread.
pub(crate) struct Lookup {
    pub(crate) sequence: u64,
    hashes: Vec<BlockHash>,
    priority: u64,
    needs: Needs,
}

impl Lookup {
    pub(crate) fn answer(&self, mut has: impl FnMut(Entry) -> bool) -> Hit {
        self.needs.hit(self.hashes.len(), |kind, block| has(entry(kind, &self.hashes, block, self.priority)))
    }
}

fn entry(kind: CacheKind, hashes: &[BlockHash], block: usize, priority: u64) -> Entry {
    Entry { kind, hash: hashes[block], priority: priority.saturating_sub(block as u64) }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum LookupState {
    /// Of at most so many blocks.
    Wanted(usize),
    Asked,
    #[default]
    Done,
}

/// An entry that an admitted sequence lacks, by the number of its block, and the place in its pool that it goes to.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) kind: CacheKind,
    pub(super) block: usize,
    pub(super) place: u32,
}

/// Where one sequence stands with the second tier.
#[derive(Default)]
pub(super) struct TierState {
    lookup: LookupState,
    /// That of its first block.
    priority: u64,
    /// What the tier had at the lookup.
    pub(super) stored: Hit,
    /// What is still to be loaded, the next last, and how many of those have been asked for.
    loads: Vec<Load>,
    asked: usize,
    /// The blocks that it had computed at its last offer.
    offered: usize,
}

impl TierState {
    pub(super) fn is_loading(&self) -> bool {
        !self.loads.is_empty()
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.lookup != LookupState::Done || self.is_loading()
    }

    pub(super) fn set_loads(&mut self, mut loads: Vec<Load>) {
        loads.reverse();
        self.loads = loads;
        self.asked = 0;
    }
}

impl<T> Slot<T> {
    fn entry(&self, kind: CacheKind, block: usize) -> Entry {
        entry(kind, &self.block_hashes, block, self.tier.priority)
    }
}

impl Caches {
    /// Offers what a sequence has computed since the last time. If it `ends`, a later one may resume where it is now.
    pub(super) fn offer<T>(&mut self, slot: &mut Slot<T>, ends: bool) {
        let needs = self.needs;
        let Some(offers) = &mut self.offers else { return };
        let TierState { stored, offered, .. } = slot.tier;
        let computed = (slot.num_computed_tokens / BLOCK_TOKENS).min(slot.block_hashes.len());
        offers.extend((offered.max(stored.known)..computed).map(|block| slot.entry(CacheKind::Block, block)));
        let passed = slot.checkpoints.into_iter().filter(|point| (offered + 1..=computed).contains(point));
        for point in passed.chain(ends.then_some(computed)).filter(|point| *point != stored.resumable) {
            offers.extend(needs.after(point).map(|(kind, block)| slot.entry(kind, block)));
        }
        slot.tier.offered = offered.max(computed);
    }
}

impl<T> Scheduler<T> {
    /// Has the sequence that was added last wait for a lookup. Its entries get priorities from this one down.
    pub(crate) fn look_up_newest(&mut self, priority: u64) {
        let Some(slot) = self.slots.last_mut() else { return };
        slot.tier.priority = priority;
        if !slot.reusable().is_empty() {
            slot.tier.lookup = LookupState::Wanted(slot.reusable().len());
        }
    }

    pub(crate) fn next_lookup(&mut self) -> Option<Lookup> {
        let needs = self.caches.needs;
        self.slots.iter_mut().find_map(|slot| {
            let LookupState::Wanted(blocks) = slot.tier.lookup else { return None };
            slot.tier.lookup = LookupState::Asked;
            let hashes = slot.block_hashes[..blocks].to_vec();
            Some(Lookup { sequence: slot.id, hashes, priority: slot.tier.priority, needs })
        })
    }

    pub(crate) fn finish_lookup(&mut self, sequence: u64, stored: Hit) {
        if let Some(index) = self.find(sequence)
            && self.slots[index].tier.lookup == LookupState::Asked
        {
            self.slots[index].tier.lookup = LookupState::Done;
            self.slots[index].tier.stored = stored;
        }
    }

    /// The next entry to read, and its sequence. Sequences take turns.
    pub(crate) fn next_load(&mut self) -> Option<(u64, Entry)> {
        let wanting = self.slots.iter_mut().filter(|slot| slot.tier.asked < slot.tier.loads.len());
        let slot = wanting.min_by_key(|slot| slot.tier.asked)?;
        slot.tier.asked += 1;
        let load = slot.tier.loads[slot.tier.loads.len() - slot.tier.asked];
        Some((slot.id, slot.entry(load.kind, load.block)))
    }

    /// The index of a sequence and its next load, if that is of this entry.
    fn awaiting(&self, sequence: u64, entry: Entry) -> Option<(usize, Load)> {
        let index = self.find(sequence)?;
        let load = *self.slots[index].tier.loads.last()?;
        (self.slots[index].entry(load.kind, load.block) == entry).then_some((index, load))
    }

    /// An entry has been read. Returns the place that the caller must write it to now, unless nobody waits for it.
    pub(crate) fn finish_load(&mut self, sequence: u64, entry: Entry) -> Option<u32> {
        let (index, load) = self.awaiting(sequence, entry)?;
        let tier = &mut self.slots[index].tier;
        tier.loads.pop();
        tier.asked = tier.asked.saturating_sub(1);
        let pool = self.caches.pool_mut(entry.kind)?;
        pool.publish(load.place, entry.hash);
        pool.keep(&entry.hash);
        Some(load.place)
    }

    /// An entry could not be read. Returns those that the sequence will now compute instead, for the tier to drop.
    pub(crate) fn fail_load(&mut self, sequence: u64, entry: Entry) -> Vec<Entry> {
        let Some((index, load)) = self.awaiting(sequence, entry) else { return Vec::new() };
        let slot = &mut self.slots[index];
        let unread = slot.tier.loads.iter().map(|load| slot.entry(load.kind, load.block)).collect();
        // Each attempt is of less than the one before, so they come to an end.
        let blocks = if load.kind == CacheKind::Block { load.block } else { slot.tier.stored.resumable - 1 };
        self.caches.release(slot);
        slot.tier.stored = Hit::default();
        slot.tier.lookup = LookupState::Wanted(blocks);
        unread
    }

    /// Has every sequence that waits for the second tier compute instead. Returns whether any was waiting.
    pub(crate) fn stop_waiting_for_tier(&mut self) -> bool {
        let was_waiting = self.slots.iter().any(|slot| slot.tier.is_waiting());
        for slot in self.slots.iter_mut().filter(|slot| slot.tier.is_waiting()) {
            if slot.tier.is_loading() {
                self.caches.release(slot);
            }
            slot.tier.stored = Hit::default();
            slot.tier.lookup = LookupState::Done;
        }
        was_waiting
    }

    /// The entries that have become worth saving, in the order in which they are of use.
    pub(crate) fn take_offers(&mut self) -> Vec<Entry> {
        self.caches.offers.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Where an entry is in its pool, unless it has been evicted.
    pub(crate) fn locate(&self, entry: Entry) -> Option<u32> {
        self.caches.pool(entry.kind)?.find(&[entry.hash]).next()
    }

    /// Whether another sequence is loading the next block that a waiting one lacks. That is then soon cached.
    pub(super) fn awaits_shared_load(&self, index: usize, cached: usize) -> bool {
        let Some(next) = self.slots[index].reusable().get(cached) else { return false };
        let mut loading = self.slots.iter().filter(|other| other.tier.is_loading());
        loading.any(|other| other.block_hashes[..other.tier.stored.resumable].get(cached) == Some(next))
    }
}
