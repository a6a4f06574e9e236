//! Device memory for weights.
//!
//! The driver rounds a large allocation up to whole pages of 2 MiB, which costs a model with thousands of
//! experts gigabytes. A model repeats a few sizes of matrix, so those of one size share a slab that they
//! fill well. Slabs grow with the number of matrices so far, which keeps the last one from being mostly empty.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::Result;

use super::driver::Handle;
use super::queue::{Owned, Queue};

const PAGE_BYTES: usize = 2 << 20;
/// What the driver's own addresses have, and the matrix library's fastest kernels need.
const ALIGNMENT: usize = 256;
/// The most pages that a slab has beyond those of its first matrix.
const MAX_SPARE_PAGES: usize = 64;

/// A part of a slab. The slab is freed when its last part is dropped.
pub(super) struct Allocation {
    _slab: Arc<Owned>,
    pub(super) handle: Handle,
}

/// `M` is the memory of a slab.
pub(super) struct Arena<M = Owned> {
    classes: HashMap<usize, SizeClass<M>>,
}

/// The allocations of one size.
struct SizeClass<M> {
    count: usize,
    /// The latest slab, its size, and how much of it has been given out.
    slab: Weak<M>,
    slab_bytes: usize,
    used_bytes: usize,
}

impl Arena {
    pub(super) fn allocate(&mut self, queue: &mut Queue, bytes: usize) -> Result<Allocation> {
        // Uploads overtake commands that have not been flushed, and may share working space with them.
        queue.flush()?;
        let (slab, offset) = self.place(bytes, |bytes| queue.allocate(bytes))?;
        Ok(Allocation { handle: slab.handle + offset as u64, _slab: slab })
    }
}

impl<M> Arena<M> {
    pub(super) fn new() -> Self {
        Self { classes: HashMap::new() }
    }

    /// A slab with room for `bytes`, and the offset of that room.
    fn place(
        &mut self,
        bytes: usize,
        mut allocate: impl FnMut(usize) -> Result<M>,
    ) -> Result<(Arc<M>, usize)> {
        let stride = bytes.max(1).next_multiple_of(ALIGNMENT);
        let unused = || SizeClass { count: 0, slab: Weak::new(), slab_bytes: 0, used_bytes: 0 };
        let class = self.classes.entry(stride).or_insert_with(unused);
        class.count += 1;
        if class.used_bytes + stride <= class.slab_bytes
            && let Some(slab) = class.slab.upgrade()
        {
            let offset = class.used_bytes;
            class.used_bytes += stride;
            return Ok((slab, offset));
        }
        if let Some(slab_bytes) = slab_bytes(stride, class.count)
            && let Ok(slab) = allocate(slab_bytes)
        {
            let slab = Arc::new(slab);
            class.slab = Arc::downgrade(&slab);
            class.slab_bytes = slab_bytes;
            class.used_bytes = stride;
            return Ok((slab, 0));
        }
        // A device without room for a slab may still have it for one matrix.
        Ok((Arc::new(allocate(bytes)?), 0))
    }
}

/// The slab to start for the `count`th matrix of `bytes`. `None` if it is best allocated alone.
fn slab_bytes(bytes: usize, count: usize) -> Option<usize> {
    // The driver packs small allocations into shared pages itself, which is good enough for a few.
    if count.saturating_mul(bytes) <= PAGE_BYTES {
        return None;
    }
    // The spare places are lost if no such matrix follows, and the tails of slabs if as many follow as have come.
    let possible_waste = |slab: &usize| {
        let places = slab / bytes;
        (places - 1) * bytes + count * (slab % bytes) / places
    };
    let least = bytes.div_ceil(PAGE_BYTES);
    let best =
        (least..=least + MAX_SPARE_PAGES).map(|pages| pages * PAGE_BYTES).min_by_key(possible_waste)?;
    (best / bytes > 1).then_some(best)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const MIB: usize = 1 << 20;

    /// Memory that is counted as a driver would count it.
    struct Memory<'a> {
        taken: &'a Cell<usize>,
        bytes: usize,
    }

    impl Drop for Memory<'_> {
        fn drop(&mut self) {
            self.taken.set(self.taken.get() - rounded(self.bytes));
        }
    }

    fn rounded(bytes: usize) -> usize {
        bytes.next_multiple_of(if bytes > MIB { PAGE_BYTES } else { 512 })
    }

    /// Places `sizes` on a device of `capacity` bytes, up to the first that does not fit.
    fn load<'a>(taken: &'a Cell<usize>, capacity: usize, sizes: &[usize]) -> Vec<(Arc<Memory<'a>>, usize)> {
        let allocate = |bytes| {
            anyhow::ensure!(taken.get() + rounded(bytes) <= capacity, "out of memory");
            taken.set(taken.get() + rounded(bytes));
            Ok(Memory { taken, bytes })
        };
        let mut arena = Arena::new();
        sizes.iter().map_while(|bytes| arena.place(*bytes, allocate).ok()).collect()
    }

    #[test]
    fn little_is_wasted_on_a_model_of_any_size() {
        let experts = [vec![5120 * 2048, 2048 * 4096, 128 * 2048], [1536 * 2048, 2048 * 768].repeat(128)];
        let qwen3_30b_a3b = experts.concat().repeat(48);
        let llama_8b = [6144 * 4096, 4096 * 4096, 28_672 * 4096, 4096 * 14_336].repeat(32);
        let tiny = [768 * 144, 144 * 512, 416 * 144, 144 * 208].repeat(2);
        // In bytes for 32 weights: BF16, Q8_0 and Q4_K.
        for run_bytes in [64, 34, 18] {
            for (weights, most_percent) in [(&qwen3_30b_a3b, 1.0), (&llama_8b, 3.0), (&tiny, 1.0)] {
                let sizes = Vec::from_iter(weights.iter().map(|weights| weights / 32 * run_bytes));
                let taken = Cell::new(0);
                let _held = load(&taken, usize::MAX, &sizes);
                let percent = 100.0 * (taken.get() as f64 / sizes.iter().sum::<usize>() as f64 - 1.0);
                assert!(percent < most_percent, "{percent}% of {} matrices at {run_bytes}", sizes.len());
            }
        }
    }

    #[test]
    fn parts_are_aligned_and_apart_and_a_slab_lasts_until_its_last_is_dropped() {
        let (taken, sizes) = (Cell::new(0), [MIB + 8, 100_001, 3 * MIB].repeat(100));
        let mut parts = load(&taken, usize::MAX, &sizes);
        let mut ends = HashMap::new();
        for ((slab, offset), bytes) in parts.iter().zip(sizes) {
            let previous_end = ends.insert(Arc::as_ptr(slab), offset + bytes).unwrap_or(0);
            assert!(offset % 256 == 0 && previous_end <= *offset && offset + bytes <= slab.bytes);
        }
        let last = parts.pop().unwrap();
        drop(parts);
        assert_eq!(taken.get(), 6 * MIB);
        drop(last);
        assert_eq!(taken.get(), 0);
    }

    #[test]
    fn a_nearly_full_device_takes_matrices_until_not_even_one_fits() {
        for capacity in (100..140).map(|mib| mib * MIB) {
            let taken = Cell::new(0);
            let _held = load(&taken, capacity, &[MIB + MIB / 8; 200]);
            assert!(capacity - taken.get() < PAGE_BYTES, "{} of {capacity}", taken.get());
        }
    }
}
