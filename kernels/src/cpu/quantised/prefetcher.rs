//! Asks for weights ahead of their use, a little at a time: a burst of prefetches would stall the arithmetic.

use std::sync::LazyLock;

use crate::cpu::isa::{Isa, is_amd};
use crate::cpu::simd::{prefetch, prefetch_once};

const LINE: usize = 64;
const PIECE: usize = 4 * LINE;
const PAGE: usize = 4096;
/// Intel's processors follow one stream in each page, and read memory faster when they have several.
const PAGES: usize = 4;
const WINDOW: usize = PAGES * PAGE;
/// Weights are fetched in order, so far ahead, on AMD's, which are a tenth faster that way; and for a matrix so
/// small that a window past a thread's share would be a waste.
const NEAR: usize = 3072;
/// Zen 5's cores read twice as fast as Zen 3's, so more has to be on its way.
const FAR: usize = 8192;
const SMALL_BYTES: usize = 2 << 20;

/// Up to so many rows, a product is bound by memory.
const FEW_ROWS: usize = 8;

/// The range of weights that is still to be prefetched.
pub(super) struct Prefetcher {
    /// Addresses of the weights in use. What is fetched for each lies ahead of it.
    next: usize,
    end: usize,
    /// How far ahead, if they are fetched in order.
    distance: Option<usize>,
    /// On Zen 5 that is some percent faster for a few rows. More rows might push them out before their use.
    bypasses_caches: bool,
}

impl Prefetcher {
    pub(super) fn new(weights: &[u32], matrix_bytes: usize, rows: usize) -> Self {
        static ON_AMD: LazyLock<Option<usize>> =
            LazyLock::new(|| is_amd().then(|| if Isa::Avx512.is_available() { FAR } else { NEAR }));
        let start = weights.as_ptr().addr();
        Self {
            next: start.next_multiple_of(PIECE),
            end: start,
            distance: ON_AMD.or((matrix_bytes < SMALL_BYTES).then_some(NEAR)),
            bypasses_caches: *ON_AMD == Some(FAR) && rows <= FEW_ROWS,
        }
    }

    /// So many more bytes are about to be used.
    #[inline(always)]
    pub(super) fn allow(&mut self, bytes: usize) {
        self.end += bytes;
    }

    /// Reads a word of each line of `weights` in turn, with the prefetches that are due in between. For a few rows of a
    /// format with small blocks, Zen 5 is up to a quarter faster so than with a block's loads and then its prefetches.
    #[inline(always)]
    pub(super) fn pace(&mut self, weights: &[u32]) {
        if !self.bypasses_caches {
            return;
        }
        for (index, line) in weights.chunks(LINE / size_of::<u32>()).enumerate() {
            if index % (PIECE / LINE) == 0 {
                self.step();
            }
            // SAFETY: a chunk is never empty.
            unsafe { line.as_ptr().read_volatile() };
        }
    }

    /// Returns whether a piece was due.
    #[inline(always)]
    pub(super) fn step(&mut self) -> bool {
        let at = self.next;
        let piece = self.next % WINDOW / PIECE;
        if at >= self.end {
            return false;
        }
        let interleaved = (at / WINDOW + 1) * WINDOW + piece % PAGES * PAGE + piece / PAGES * PIECE;
        let ahead = self.distance.map_or(interleaved, |distance| at + distance);
        for line in 0..PIECE / LINE {
            let line = std::ptr::without_provenance::<u8>(ahead + line * LINE);
            if self.bypasses_caches { prefetch_once(line) } else { prefetch(line) }
        }
        self.next += PIECE;
        true
    }
}
