//! Activations times weights in a block format, by integer dot products.
//!
//! Each row is rounded to bytes on its own. Each output adds up its groups of inputs in order, in its own
//! lane, and within a group the sum is exact. So a row's result has the same bits in any batch.

/// Calls `$function::<N>` with the place `N` of `$dtype` in [`Dtype::QUANTISED`].
macro_rules! with_format {
    ($dtype:expr, $function:ident $args:tt) => {
        with_format!(@ $dtype, $function, $args, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14)
    };
    (@ $dtype:expr, $function:ident, $args:tt, $($n:literal)+) => {
        match $dtype {
            $(dtype if dtype == Dtype::QUANTISED[$n] => $function::<$n>$args,)+
            dtype => unreachable!("{dtype:?} has no blocks"),
        }
    };
}

mod activations;
#[cfg(target_arch = "x86_64")]
mod amx;
pub(super) mod float8;
mod kernel;
mod prefetcher;
pub(super) mod strips;

use self::activations::{RUN, Run};
use self::kernel::multiply_strip;
use self::prefetcher::Prefetcher;
use self::strips::{STRIP, STRIP_PANELS};
use super::isa::Supported;
use super::matmul::{Target, Tiles};
use super::matrix::{Part, Shape};
use super::pool::{Disjoint, Pool};
use super::simd::prefetch;
use super::{Cpu, Rows, lock, scratch};
use crate::Dtype;
use crate::blocks::BlockLayout;

/// The sums of this many rows stay in the first-level cache, while the weights are unpacked once for all.
pub(super) const TILE_ROWS: usize = 64;

const RUN_WORDS: usize = size_of::<Run>() / 4;

const fn layout_of(format: usize) -> BlockLayout {
    Dtype::QUANTISED[format].encoding().unwrap()
}

pub(super) fn multiply(cpu: &mut Cpu, x: &Rows, part: &Part, out: &Target) {
    let shape = part.shape;
    let Cpu { isa, pool, packed, packer, buffers, .. } = cpu;
    let isa = *isa;
    let runs = x.width / RUN;
    let tiles = Tiles { rows: x.len, count: x.len.div_ceil(TILE_ROWS) };
    let encoding = shape.dtype.encoding().expect("the part is quantised");

    // Tile after tile; within one, for each run of inputs, every row's run.
    let rounded: &mut [Run] = bytemuck::cast_slice_mut(scratch(packed, x.len * runs * RUN_WORDS));
    let target = Disjoint::new(rounded);
    let pieces = runs.div_ceil((256 / x.len).max(4));
    pool.run(tiles.count * pieces, |range, _| {
        for item in range {
            let (rows, piece) =
                (tiles.range(item / pieces), Tiles { rows: runs, count: pieces }.range(item % pieces));
            // SAFETY: each item has its own runs of its own tile.
            let out = unsafe {
                target.slice(rows.start * runs + piece.start * rows.len(), piece.len() * rows.len())
            };
            activations::round(isa, encoding, x, rows, piece, out);
        }
    });

    let rounded = &*rounded;
    pool.stream(shape.outputs.div_ceil(STRIP), |strips, thread| {
        let mut buffer = lock(&buffers[thread]);
        let buffer = scratch(&mut buffer, TILE_ROWS * STRIP + shape.spare_words(STRIP_PANELS));
        let (sums, spare) = buffer.split_at_mut(TILE_ROWS * STRIP);
        let sums = sums.as_chunks_mut::<STRIP>().0;
        let spare = bytemuck::cast_slice_mut(spare);
        for strip in strips {
            let weights = part.panels(isa, packer, strip * STRIP_PANELS..(strip + 1) * STRIP_PANELS, spare);
            for rows in (0..tiles.count).map(|tile| tiles.range(tile)) {
                // SAFETY: each strip, and so each column, belongs to one thread.
                let outputs = |row| unsafe { out.outputs(shape, row, strip * STRIP, STRIP) };
                for at in rows.clone().map(|row| outputs(row).as_ptr()) {
                    prefetch(at);
                    prefetch(at.wrapping_add(STRIP - 1));
                }
                let x = &rounded[rows.start * runs..rows.end * runs];
                let sums = &mut sums[..rows.len()];
                let prefetcher = Prefetcher::new(weights, part.packed_bytes(), tiles.rows);
                with_format!(shape.dtype, multiply_strip(isa, weights, x, sums, prefetcher));
                for (out, sums) in rows.map(outputs).zip(sums) {
                    match out.first_chunk_mut() {
                        Some(whole) => *whole = *sums,
                        None => out.copy_from_slice(&sums[..out.len()]),
                    }
                }
            }
        }
    });
}

/// Rows that are rounded once, for all the tiles that they are in.
pub(super) struct RoundedRows<'a> {
    runs: &'a [Run],
    runs_in_row: usize,
}

pub(super) fn round_rows<'a>(
    isa: Supported,
    pool: &mut Pool,
    encoding: BlockLayout,
    x: &Rows,
    buffer: &'a mut Vec<f32>,
) -> RoundedRows<'a> {
    let runs_in_row = x.width / RUN;
    let runs = bytemuck::cast_slice_mut(scratch(buffer, x.len * runs_in_row * RUN_WORDS));
    pool.each_chunk(runs, runs_in_row, |row, out, _| {
        activations::round(isa, encoding, x, row..row + 1, 0..runs_in_row, out)
    });
    RoundedRows { runs, runs_in_row }
}

impl RoundedRows<'_> {
    /// Lays `rows` out in `tile` for a product with a part of `shape`.
    pub(super) fn gather(&self, rows: impl ExactSizeIterator<Item = usize>, shape: Shape, tile: &mut [f32]) {
        let height = rows.len();
        let tile: &mut [Run] = bytemuck::cast_slice_mut(&mut tile[..height * shape.inputs / RUN * RUN_WORDS]);
        for (index, row) in rows.enumerate() {
            for (all, run) in tile.chunks_exact_mut(height).zip(&self.runs[row * self.runs_in_row..]) {
                all[index] = *run;
            }
        }
    }
}

/// Multiplies such a tile by one strip of `part`. `sums` has a strip's outputs for each of its rows.
pub(super) fn multiply_gathered(
    isa: Supported,
    tile: &[f32],
    part: &Part,
    weights: &[u32],
    sums: &mut [f32],
) {
    let sums = sums.as_chunks_mut::<STRIP>().0;
    let x = bytemuck::cast_slice(&tile[..sums.len() * part.shape.inputs / RUN * RUN_WORDS]);
    let prefetcher = Prefetcher::new(weights, part.packed_bytes(), sums.len());
    with_format!(part.shape.dtype, multiply_strip(isa, weights, x, sums, prefetcher));
}
