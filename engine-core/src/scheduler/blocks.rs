//! Which KV blocks are in use, and which hold a prefix that can be found again.

use std::collections::{BTreeMap, HashMap};

/// Names a full block by its tokens and all that came before them.
pub(super) type BlockHash = [u8; 32];

/// The bookkeeping for one block of the KV pool.
#[derive(Default)]
struct Block {
    ref_count: u32,
    hash: Option<BlockHash>,
    /// The block's key in `evictable`, while it is there.
    released_at: u64,
}

/// Allocates reference-counted KV blocks, and keeps full ones as a prefix cache until their room is needed.
#[derive(Default)]
pub(super) struct BlockPool {
    capacity: usize,
    /// Grows as blocks are first used, so that memory is touched only when it is needed.
    blocks: Vec<Block>,
    /// Free blocks that have been used before and hold nothing that is cached.
    empty: Vec<u32>,
    /// Cached and held by nobody, least recently used first.
    evictable: BTreeMap<u64, u32>,
    cached: HashMap<BlockHash, u32>,
    clock: u64,
}

impl BlockPool {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub(super) fn in_use(&self) -> usize {
        self.blocks.len() - self.empty.len() - self.evictable.len()
    }

    pub(super) fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    pub(super) fn allocate(&mut self) -> Option<u32> {
        let id = match self.empty.pop() {
            Some(id) => id,
            None if self.blocks.len() < self.capacity => {
                self.blocks.push(Block::default());
                self.blocks.len() as u32 - 1
            }
            None => self.evictable.pop_first()?.1,
        };
        let block = &mut self.blocks[id as usize];
        if let Some(evicted) = block.hash.take() {
            self.cached.remove(&evicted);
        }
        block.ref_count = 1;
        Some(id)
    }

    /// The cached blocks for as many of `block_hashes` as there are, from the first on.
    pub(super) fn find<'a>(&'a self, block_hashes: &'a [BlockHash]) -> impl Iterator<Item = u32> + 'a {
        block_hashes.iter().map_while(|hash| self.cached.get(hash).copied())
    }

    pub(super) fn is_held(&self, id: u32) -> bool {
        self.blocks[id as usize].ref_count > 0
    }

    pub(super) fn acquire(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        if block.ref_count == 0 {
            self.evictable.remove(&block.released_at);
        }
        block.ref_count += 1;
    }

    /// Makes a block that has just been filled findable, unless another holds the same already.
    pub(super) fn publish(&mut self, id: u32, hash: BlockHash) {
        if *self.cached.entry(hash).or_insert(id) == id {
            self.blocks[id as usize].hash = Some(hash);
        }
    }

    /// Lets go of a sequence's blocks. Its tail is evicted first: without its head it cannot be found.
    pub(super) fn release(&mut self, block_table: &mut Vec<u32>) {
        for id in block_table.drain(..).rev() {
            let block = &mut self.blocks[id as usize];
            block.ref_count -= 1;
            if block.ref_count == 0 && block.hash.is_some() {
                self.clock += 1;
                block.released_at = self.clock;
                self.evictable.insert(self.clock, id);
            } else if block.ref_count == 0 {
                self.empty.push(id);
            }
        }
    }
}
