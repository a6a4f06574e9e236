//! How much of a sequence a cache holds, be it in memory or on disk.

use std::ops::Range;

use roundhouse_kernels::BLOCK_TOKENS;

/// Which of a model's caches an entry belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CacheKind {
    /// A KV block of the layers that see the whole context.
    Block,
    /// A KV block of the layers with a sliding window.
    Window,
    /// The recurrent state after a block.
    State,
}

/// How much of a sequence is in a cache, in blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Hit {
    /// As far as the keys and values of the whole context go.
    pub(super) known: usize,
    /// The last point within that at which the windows and the recurrent state are there too.
    pub(super) resumable: usize,
}

/// The earlier blocks that the token after so many whole blocks sees through a window.
pub(super) fn seen_after(window: usize, blocks: usize) -> Range<usize> {
    (blocks * BLOCK_TOKENS + 1).saturating_sub(window) / BLOCK_TOKENS..blocks
}

/// What a sequence needs in order to resume, beside the blocks of the whole context.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub(super) window: Option<usize>,
    pub(super) state: bool,
}

impl Needs {
    /// The entries for resuming after so many blocks, each with the number of its block.
    pub(super) fn after(self, blocks: usize) -> impl Iterator<Item = (CacheKind, usize)> {
        let window = self.window.map_or(0..0, |window| seen_after(window, blocks));
        let state = blocks.checked_sub(1).filter(|_| self.state);
        window.map(|block| (CacheKind::Window, block)).chain(state.map(|block| (CacheKind::State, block)))
    }

    /// Asks `has` about the entries of up to so many blocks, once each.
    pub(super) fn hit(self, blocks: usize, mut has: impl FnMut(CacheKind, usize) -> bool) -> Hit {
        let mut hit = Hit::default();
        // The window's blocks that are there in a row, up to the current one.
        let mut run = 0;
        for block in 0..blocks {
            if !has(CacheKind::Block, block) {
                break;
            }
            hit.known = block + 1;
            let has_window = self.window.is_none_or(|window| {
                run = if has(CacheKind::Window, block) { run + 1 } else { 0 };
                run >= seen_after(window, hit.known).len()
            });
            if has_window && (!self.state || has(CacheKind::State, block)) {
                hit.resumable = hit.known;
            }
        }
        hit
    }
}
