//! What the scheduler knows of one sequence.

use std::ops::Range;

use roundhouse_kernels::BLOCK_TOKENS;

use super::blocks::BlockHash;
use super::second_tier::TierState;
use super::shares::Tenant;
use super::states::HeldStates;
use super::windows::WindowTable;

/// The tokens that a sequence starts with, and the images among them.
pub(crate) struct Prompt {
    pub(crate) tokens: Vec<u32>,
    /// In their order.
    pub(crate) images: Vec<ImageSpan>,
}

/// The tokens of one image in a prompt.
pub(crate) struct ImageSpan {
    pub(crate) positions: Range<usize>,
    /// Goes into the hash of the block in which it starts, and so into all later ones.
    hash: BlockHash,
    /// Until the caller sets this, the sequence stops before the image.
    pub(crate) is_encoded: bool,
}

impl ImageSpan {
    pub(crate) fn new(positions: Range<usize>, hash: BlockHash) -> Self {
        Self { positions, hash, is_encoded: false }
    }
}

/// A sequence, and the caller's `state` for it. It must fit in the pool on its own.
pub(crate) struct Slot<T> {
    pub(crate) state: T,
    /// Counts up in the order of arrival.
    pub(crate) id: u64,
    pub(super) tenant: Tenant,
    /// A paused sequence is not computed, and is the first to lose its blocks.
    pub(crate) paused: bool,
    /// A guess at what follows its tokens. The next step computes as much of it as there is room for.
    pub(crate) draft: Vec<u32>,
    pub(super) tokens: Vec<u32>,
    pub(crate) images: Vec<ImageSpan>,
    /// Set while the last token is a placeholder for a sample of the running step. This is that sample's
    /// index.
    pub(super) pending_sample: Option<usize>,
    pub(super) num_computed_tokens: usize,
    /// The first position whose logits are still wanted. Nothing from there on is taken from the cache.
    pub(super) logits_from: usize,
    /// Empty while the sequence waits.
    pub(super) block_table: Vec<u32>,
    pub(super) window: WindowTable,
    pub(super) states: HeldStates,
    /// The numbers of blocks after which a later request is likely to resume: where this one left a prefix that
    /// another had, and near the end of its prompt.
    pub(super) checkpoints: [usize; 2],
    /// The key of the first block's hash. Sequences with different roots share no blocks.
    root: BlockHash,
    pub(super) block_hashes: Vec<BlockHash>,
    pub(super) num_cached_tokens: usize,
    /// Whether it has been in a step.
    pub(super) has_run: bool,
    pub(super) tier: TierState,
    /// How often it has been given blocks: once, and again after each preemption.
    pub(crate) admissions: u32,
}

impl<T> Slot<T> {
    pub(super) fn new(
        id: u64,
        Prompt { tokens, images }: Prompt,
        logits_from: usize,
        tenant: Tenant,
        root: BlockHash,
        state: T,
    ) -> Self {
        let mut slot = Self {
            state,
            id,
            tenant,
            paused: false,
            draft: Vec::new(),
            tokens,
            images,
            pending_sample: None,
            num_computed_tokens: 0,
            logits_from,
            block_table: Vec::new(),
            window: WindowTable::default(),
            states: HeldStates::default(),
            checkpoints: [0; 2],
            root,
            block_hashes: Vec::new(),
            num_cached_tokens: 0,
            has_run: false,
            tier: TierState::default(),
            admissions: 0,
        };
        slot.hash_full_blocks();
        slot
    }

    /// The caller's state, and the sequence's tokens without a placeholder.
    pub(crate) fn parts(&mut self) -> (&mut T, &[u32]) {
        (&mut self.state, &self.tokens[..self.tokens.len() - usize::from(self.pending_sample.is_some())])
    }

    pub(crate) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub(crate) fn block_table(&self) -> &[u32] {
        &self.block_table
    }

    /// That of the layers with a sliding window. Entries before the window are stale.
    pub(crate) fn window_table(&self) -> &[u32] {
        &self.window.blocks
    }

    pub(crate) fn root(&self) -> BlockHash {
        self.root
    }

    pub(crate) fn block_hashes(&self) -> &[BlockHash] {
        &self.block_hashes
    }

    /// Tokens that it has yet to compute, unless the cache has them. None count while it waits for the second tier.
    pub(crate) fn backlog(&self) -> usize {
        if self.tier.is_waiting() {
            return 0;
        }
        self.tokens.len() - if self.is_running() { self.num_computed_tokens } else { 0 }
    }

    /// Tokens that the cache held when the sequence first ran.
    pub(crate) fn num_cached_tokens(&self) -> usize {
        self.num_cached_tokens
    }

    /// Appends a placeholder, so that the next step can be scheduled before this sample is known.
    pub(crate) fn expect(&mut self, sample_index: usize) {
        self.tokens.push(0);
        self.pending_sample = Some(sample_index);
    }

    /// Adds a token, or fills in the one that is expected.
    pub(crate) fn push(&mut self, token: u32) {
        if self.pending_sample.take().is_some() {
            self.tokens.pop();
        }
        self.tokens.push(token);
        self.hash_full_blocks();
    }

    pub(crate) fn is_expecting(&self) -> bool {
        self.pending_sample.is_some()
    }

    /// Whether all its logits have been computed, and no token has been added since.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.logits_from == self.tokens.len()
    }

    fn hash_full_blocks(&mut self) {
        for block in &self.tokens.as_chunks::<BLOCK_TOKENS>().0[self.block_hashes.len()..] {
            let parent = self.block_hashes.last().unwrap_or(&self.root);
            let mut hasher = blake3::Hasher::new_keyed(parent);
            hasher.update(block.map(u32::to_le_bytes).as_flattened());
            for image in &self.images {
                if image.positions.start / BLOCK_TOKENS == self.block_hashes.len() {
                    hasher.update(&image.hash);
                }
            }
            self.block_hashes.push(hasher.finalize().into());
        }
    }

    /// The first image that a running sequence has yet to pass, and has no embeddings of.
    pub(crate) fn awaited_image(&self) -> Option<usize> {
        let is_awaited =
            |image: &ImageSpan| !image.is_encoded && image.positions.end > self.num_computed_tokens;
        if self.is_running() { self.images.iter().position(is_awaited) } else { None }
    }

    /// The hashes of the blocks that it may take from the prefix cache.
    pub(super) fn reusable(&self) -> &[BlockHash] {
        &self.block_hashes[..self.logits_from / BLOCK_TOKENS]
    }

    pub(super) fn is_running(&self) -> bool {
        !self.block_table.is_empty()
    }

    /// Whether one more computed token yields its next.
    pub(super) fn is_decoding(&self) -> bool {
        self.is_running() && self.backlog() == 1
    }

    pub(super) fn blocks_needed(&self) -> usize {
        self.tokens.len().div_ceil(BLOCK_TOKENS)
    }
}
