//! Which KV blocks are in use, and which hold a prefix that can be found again.

use std::collections::{BTreeMap, HashMap};

/// Names a full block by its tokens and all that came before them.
pub(super) type Digest = [u8; 32];

#[derive(Default)]
struct Block {
    holders: u32,
    digest: Option<Digest>,
    /// Its key in `idle`, while it is there.
    released_at: u64,
}

#[derive(Default)]
pub(super) struct Blocks {
    capacity: usize,
    /// Grows as blocks are first used, so that memory is touched only when it is needed.
    blocks: Vec<Block>,
    /// Used before, and holding nothing of value.
    empty: Vec<u32>,
    /// Cached and held by nobody, least recently used first.
    idle: BTreeMap<u64, u32>,
    cached: HashMap<Digest, u32>,
    clock: u64,
}

impl Blocks {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub(super) fn in_use(&self) -> usize {
        self.blocks.len() - self.empty.len() - self.idle.len()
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
            None => self.idle.pop_first()?.1,
        };
        let block = &mut self.blocks[id as usize];
        if let Some(evicted) = block.digest.take() {
            self.cached.remove(&evicted);
        }
        block.holders = 1;
        Some(id)
    }

    /// The cached blocks for as many of `digests` as there are, from the first on.
    pub(super) fn find<'a>(&'a self, digests: &'a [Digest]) -> impl Iterator<Item = u32> + 'a {
        digests.iter().map_while(|digest| self.cached.get(digest).copied())
    }

    pub(super) fn is_held(&self, id: u32) -> bool {
        self.blocks[id as usize].holders > 0
    }

    pub(super) fn share(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        if block.holders == 0 {
            self.idle.remove(&block.released_at);
        }
        block.holders += 1;
    }

    /// Makes a block that has just been filled findable, unless another holds the same already.
    pub(super) fn publish(&mut self, id: u32, digest: Digest) {
        if *self.cached.entry(digest).or_insert(id) == id {
            self.blocks[id as usize].digest = Some(digest);
        }
    }

    /// Lets go of a sequence's blocks. Its tail is evicted first: without its head it cannot be found.
    pub(super) fn release(&mut self, table: &mut Vec<u32>) {
        for id in table.drain(..).rev() {
            let block = &mut self.blocks[id as usize];
            block.holders -= 1;
            if block.holders == 0 && block.digest.is_some() {
                self.clock += 1;
                block.released_at = self.clock;
                self.idle.insert(self.clock, id);
            } else if block.holders == 0 {
                self.empty.push(id);
            }
        }
    }
}
