//! Activations times weights.
//!
//! Each output is one running sum over the inputs in order, in its own lane. So a row's result has
//! the same bits whatever the other rows, the tile shape or the number of threads.

#[cfg(target_arch = "x86_64")]
mod amx;

use std::ops::Range;

use super::isa::Supported;
use super::matrix::{Matrix, PANEL_GROUP, Part, Shape};
use super::pool::Disjoint;
use super::quantised::strips::STRIP_PANELS;
use super::simd::{LANES, Simd, prefetch, tile_rows_of, vectorised, with_rows};
use super::{Cpu, Isa, Rows};
use crate::Dtype;

/// Weights that are multiplied by every tile of rows before moving on: they stay in the second-level
/// cache, beside one tile and the weights that come next.
const SLAB_BYTES: usize = 64 << 10;
/// How far ahead of a lone tile its weights are fetched, over all its panels.
const STREAM_AHEAD_BYTES: usize = 1536;
/// AMX's eight registers hold two by two blocks of sums, and their operands.
const AMX_TILE_ROWS: usize = 32;
const AMX_PANELS: usize = 2;
/// The outputs of the widest strip that a kernel takes.
pub(super) const FLOAT_STRIP: usize = PANEL_GROUP * LANES;

/// Rows, split as evenly as can be into tiles.
#[derive(Clone, Copy)]
pub(super) struct Tiles {
    pub(super) rows: usize,
    pub(super) count: usize,
}

impl Tiles {
    /// As few as the kernel for floats allows.
    fn of_floats(isa: Supported, shape: Shape, rows: usize) -> Self {
        let height = if uses_amx(isa, shape) { AMX_TILE_ROWS } else { tile_rows_of(isa) };
        Self { rows, count: rows.div_ceil(height) }
    }

    /// The rows of the last tile. No other has more.
    fn height(self) -> usize {
        self.rows.div_ceil(self.count)
    }

    #[inline(always)]
    pub(super) fn range(self, tile: usize) -> Range<usize> {
        tile * self.rows / self.count..(tile + 1) * self.rows / self.count
    }
}

/// The operands of one thread's part of a matrix product.
#[derive(Clone, Copy)]
struct Product<'a> {
    /// Tile after tile; within one, for each pair of inputs, every row's pair. For AMX, each row has sixteen
    /// pairs side by side.
    x: &'a [f32],
    tiles: Tiles,
    shape: Shape,
    /// The panels from `first_panel` on, aligned to a cache line.
    weights: &'a [u32],
    first_panel: usize,
    /// Panels that one call of the inner loop covers.
    panels: usize,
    out: &'a Target<'a>,
}

/// The rows of a product's result, whose columns several threads write.
pub(super) struct Target<'a> {
    values: Disjoint<'a, f32>,
    width: usize,
}

impl Target<'_> {
    /// Up to `most` of a part's outputs in one row, from `first` on.
    ///
    /// # Safety
    /// No other thread has them.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub(super) unsafe fn outputs(&self, shape: Shape, row: usize, first: usize, most: usize) -> &mut [f32] {
        let first = first.min(shape.outputs);
        // SAFETY: the caller's promise.
        unsafe {
            self.values.slice(row * self.width + shape.first_output + first, most.min(shape.outputs - first))
        }
    }
}

pub(super) fn matmul(cpu: &mut Cpu, isa: Supported, x: &Rows, matrix: &Matrix, out: &mut Rows) {
    assert_eq!((x.width, out.width), (matrix.shape.inputs, matrix.shape.outputs));
    let out = &Target { values: Disjoint::new(out.resize(x.len)), width: matrix.shape.outputs };
    if x.len == 0 {
        return;
    }
    let multiply = |cpu: &mut Cpu, x: &Rows| {
        for part in &matrix.parts {
            if part.shape.multiplied().dtype.is_quantised() {
                super::quantised::multiply(cpu, x, part, out);
            } else {
                multiply_floats(cpu, isa, x, part, out);
            }
        }
    };
    match matrix.input_order.as_deref() {
        None => multiply(cpu, x),
        order => cpu.with_reordered(x.len, x.width, |row| (x.row(row), order), multiply),
    }
}

fn multiply_floats(cpu: &mut Cpu, isa: Supported, x: &Rows, matrix: &Part, out: &Target) {
    let shape = matrix.shape.multiplied();
    let Cpu { pool, packed, packer, buffers, .. } = cpu;
    let tiles = Tiles::of_floats(isa, shape, x.len);
    let row_len = packed_row_len(isa, shape);
    let packed = super::scratch(packed, x.len * row_len);
    let target = Disjoint::new(packed);
    pool.run(tiles.count, |range, _| {
        for rows in range.map(|tile| tiles.range(tile)) {
            // SAFETY: tiles do not share rows.
            let tile = unsafe { target.slice(rows.start * row_len, rows.len() * row_len) };
            pack(isa, shape, rows.map(|row| x.row(row)), tile);
        }
    });

    let panels = panels_of(isa, shape, tiles);
    let product = Product { x: packed, tiles, shape, weights: &[], first_panel: 0, panels, out };
    if let Some(weights) = matrix.packed().filter(|_| !matrix.shape.is_widened()) {
        let strips = shape.outputs.div_ceil(panels * LANES);
        return pool.run(strips, |strips, _| multiply(isa, &Product { weights, ..product }, strips));
    }
    let at_once = panels.max(STRIP_PANELS);
    pool.stream(shape.outputs.div_ceil(at_once * LANES), |items, thread| {
        let mut buffer = super::lock(&buffers[thread]);
        let spare = bytemuck::cast_slice_mut(super::scratch(&mut buffer, matrix.shape.spare_words(at_once)));
        for first_panel in items.map(|item| item * at_once) {
            let end = first_panel + at_once;
            let weights = matrix.panels(isa, packer, first_panel..end, spare);
            multiply(isa, &Product { weights, first_panel, ..product }, first_panel / panels..end / panels);
        }
    });
}

/// Lays `rows` of `x` out in `tiles` for a product with a part of `shape`.
pub(super) fn gather(
    isa: Supported,
    x: &Rows,
    mut rows: impl ExactSizeIterator<Item = usize>,
    shape: Shape,
    tiles: &mut [f32],
) {
    let split = Tiles::of_floats(isa, shape, rows.len());
    let row_len = packed_row_len(isa, shape);
    for own in (0..split.count).map(|tile| split.range(tile)) {
        let rows = rows.by_ref().take(own.len()).map(|row| &x.row(row)[..shape.inputs]);
        pack(isa, shape, rows, &mut tiles[own.start * row_len..own.end * row_len]);
    }
}

/// Multiplies such rows by the panels of one [`FLOAT_STRIP`], of which `shape` has the outputs that are wanted. `sums`
/// has a strip's outputs for each row.
pub(super) fn multiply_gathered(isa: Supported, x: &[f32], shape: Shape, weights: &[u32], sums: &mut [f32]) {
    let tiles = Tiles::of_floats(isa, shape, sums.len() / FLOAT_STRIP);
    let panels = panels_of(isa, shape, tiles);
    let out = &Target { values: Disjoint::new(sums), width: FLOAT_STRIP };
    let shape = Shape { first_output: 0, ..shape };
    let product = Product { x, tiles, shape, weights, first_panel: 0, panels, out };
    multiply(isa, &product, 0..shape.outputs.div_ceil(panels * LANES));
}

fn is_rounded(isa: Supported, shape: Shape) -> bool {
    isa.get().rounds_to_bf16() && shape.dtype == Dtype::Bf16
}

/// The choice ignores the batch's size: AMX sums in another order, and a row must have the same bits in any batch.
fn uses_amx(isa: Supported, shape: Shape) -> bool {
    isa.get() == Isa::Amx && shape.dtype == Dtype::Bf16 && shape.inputs.is_multiple_of(2 * LANES)
}

/// The floats that one row takes in a tile.
fn packed_row_len(isa: Supported, shape: Shape) -> usize {
    shape.inputs.div_ceil(2) * if is_rounded(isa, shape) { 1 } else { 2 }
}

fn pack<'a>(isa: Supported, shape: Shape, rows: impl ExactSizeIterator<Item = &'a [f32]>, tile: &mut [f32]) {
    if is_rounded(isa, shape) {
        let height = rows.len();
        // AMX takes sixteen pairs of a row at once.
        let (row_stride, pair_stride) = if uses_amx(isa, shape) { (LANES, 1) } else { (1, height) };
        for (place, row) in rows.enumerate() {
            round_row(isa, row, &mut tile[place * row_stride..], height, pair_stride);
        }
    } else {
        pack_pairs(rows, tile);
    }
}

fn pack_pairs<'a>(rows: impl ExactSizeIterator<Item = &'a [f32]>, tile: &mut [f32]) {
    let height = rows.len();
    let slots = tile.as_chunks_mut::<2>().0;
    for (i, row) in rows.enumerate() {
        let (pairs, odd) = row.as_chunks::<2>();
        for (column, pair) in slots.chunks_exact_mut(height).zip(pairs) {
            column[i] = *pair;
        }
        if let [last] = odd {
            slots[pairs.len() * height + i] = [*last, 0.0];
        }
    }
}

vectorised! {
    /// Writes each two values as bfloat16, in the bits of every `stride`th float of `out`. Each sixteen such pairs
    /// begin `height` vectors after the last.
    fn round_row<S>(row: &[f32], out: &mut [f32], height: usize, stride: usize) {
        for (values, out) in row.chunks(2 * LANES).zip(out.chunks_mut(LANES * height)) {
            let (first, second) = values.split_at(values.len().min(LANES));
            let pairs = S::read(first, 0.0).round_to_bf16(S::read(second, 0.0)).array();
            out.iter_mut().step_by(stride).zip(pairs).for_each(|(out, pair)| *out = pair);
        }
    }
}

/// Few rows take several panels at once: their sums hide the latency of the FMA, and each panel is
/// a stream of its own from memory.
const fn panels_for<S: Simd>(rows: usize) -> usize {
    match (S::REGISTERS >= 32, rows) {
        (true, ..=4) | (false, ..=1) => PANEL_GROUP,
        (true, _) | (false, 2) => 2,
        (false, _) => 1,
    }
}

fn panels_of(isa: Supported, shape: Shape, tiles: Tiles) -> usize {
    if uses_amx(isa, shape) { AMX_PANELS } else { vector_panels(isa, tiles.height()) }
}

vectorised! {
    fn vector_panels<S>(rows: usize) -> usize {
        panels_for::<S>(rows)
    }
}

/// Computes all rows for some strips, each of `product.panels` panels.
fn multiply(isa: Supported, product: &Product, strips: Range<usize>) {
    #[cfg(target_arch = "x86_64")]
    if uses_amx(isa, product.shape) {
        return amx::multiply(isa, product, strips);
    }
    multiply_vectors(isa, product, strips)
}

vectorised! {
    fn multiply_vectors<S>(product: &Product, strips: Range<usize>) {
        match product.shape.dtype {
            Dtype::Bf16 => multiply_as::<S, Bf16>(product, strips),
            Dtype::F16 => multiply_as::<S, F16>(product, strips),
            _ => multiply_as::<S, F32>(product, strips),
        }
    }
}

#[inline(always)]
fn multiply_as<S: Simd, F: Format>(product: &Product, strips: Range<usize>) {
    let Product { tiles, shape, weights, panels, .. } = *product;
    let strip_bytes = panels * shape.panel_words() * 4;
    let slab = (SLAB_BYTES / strip_bytes).max(1);
    let base = weights.as_ptr().wrapping_sub(product.first_panel * shape.panel_words()).cast::<u8>();
    for first in strips.clone().step_by(slab) {
        let end = strips.end.min(first + slab);
        for tile in 0..tiles.count {
            for strip in first..end {
                let ahead = if tiles.count == 1 {
                    Ahead {
                        at: base.wrapping_add(strip * strip_bytes + STREAM_AHEAD_BYTES / panels),
                        step: F::WORDS * 4,
                    }
                } else {
                    // Each tile fetches its share of the next slab, so memory works all the while.
                    let share = tile * strip_bytes / panels / tiles.count;
                    let next = (strip + end - first) * strip_bytes;
                    Ahead { at: base.wrapping_add(next + share), step: (F::WORDS * 4).div_ceil(tiles.count) }
                };
                let rows = tiles.range(tile);
                with_rows!(rows.len(), tile_by_strip::<S, F>(product, rows.start, strip, ahead));
            }
        }
    }
}

/// Where the inner loop prefetches for its first panel, and how many bytes it moves on each turn.
#[derive(Clone, Copy)]
struct Ahead {
    at: *const u8,
    step: usize,
}

#[inline(always)]
fn tile_by_strip<S: Simd, F: Format, const R: usize>(
    product: &Product,
    row: usize,
    strip: usize,
    ahead: Ahead,
) {
    // Only the shapes that can occur are compiled.
    if const { panels_for::<S>(R) >= 4 } && product.panels == 4 {
        kernel::<S, F, R, 4>(product, row, strip * 4, ahead)
    } else if const { panels_for::<S>(R) >= 2 } && product.panels == 2 {
        kernel::<S, F, R, 2>(product, row, strip * 2, ahead)
    } else if const { S::REGISTERS < 32 } && product.panels == 1 {
        kernel::<S, F, R, 1>(product, row, strip, ahead)
    } else {
        unreachable!("{R} rows by {} panels", product.panels)
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn kernel<S: Simd, F: Format, const R: usize, const P: usize>(
    product: &Product,
    row: usize,
    panel: usize,
    mut ahead: Ahead,
) {
    let pairs = product.shape.inputs.div_ceil(2);
    let dot = S::DOT_BF16 && F::IS_BF16;
    let x_step = if dot { 1 } else { 2 };
    let stride = pairs * F::WORDS;
    let mut x = product.x[row * pairs * x_step..][..R * pairs * x_step].as_ptr();
    let mut w = product.weights[(panel - product.first_panel) * stride..][..P * stride].as_ptr();

    let mut sums = [[S::splat(0.0); P]; R];
    for _ in 0..pairs {
        for p in 0..P {
            prefetch(ahead.at.wrapping_add(p * stride * 4));
        }
        ahead.at = ahead.at.wrapping_add(ahead.step);
        // SAFETY: `x` and `w` walk the two slices cut above, which hold `pairs` steps each.
        unsafe {
            for half in 0..x_step {
                let mut weights = [S::splat(0.0); P];
                for p in 0..P {
                    let at = w.add(p * stride);
                    weights[p] = if dot { S::load(at.cast()) } else { F::load(at, half) };
                }
                for r in 0..R {
                    let input = S::splat(*x.add(r * x_step + half));
                    for p in 0..P {
                        let sum = sums[r][p];
                        sums[r][p] =
                            if dot { sum.dot_bf16(input, weights[p]) } else { sum.fma(input, weights[p]) };
                    }
                }
            }
            x = x.add(R * x_step);
            w = w.add(F::WORDS);
        }
    }

    // The loops below are not unrolled, so they need the sums in memory. Without a copy of their own, the compiler
    // stores every sum in every turn of the loop above, which halves its speed.
    let sums = std::hint::black_box(sums);
    for p in 0..P {
        for r in 0..R {
            // SAFETY: each strip, and so each column, belongs to one thread.
            sums[r][p]
                .write(unsafe { product.out.outputs(product.shape, row + r, (panel + p) * LANES, LANES) });
        }
    }
}

/// How one pair of inputs of a panel is stored.
trait Format {
    const WORDS: usize;
    const IS_BF16: bool = false;
    /// The weights for the pair's first (0) or second (1) input.
    ///
    /// # Safety
    /// `WORDS` words are readable at `p`, which is aligned to a cache line.
    unsafe fn load<S: Simd>(p: *const u32, half: usize) -> S;
}

struct Bf16;
struct F16;
struct F32;

impl Format for Bf16 {
    const WORDS: usize = LANES;
    const IS_BF16: bool = true;
    #[inline(always)]
    unsafe fn load<S: Simd>(p: *const u32, half: usize) -> S {
        // SAFETY: the caller's promise.
        unsafe { if half == 0 { S::load(p.cast()).low_bf16() } else { S::reload(p.cast()).high_bf16() } }
    }
}

impl Format for F16 {
    const WORDS: usize = LANES;
    #[inline(always)]
    unsafe fn load<S: Simd>(p: *const u32, half: usize) -> S {
        // SAFETY: the caller's promise.
        unsafe { S::load_f16(p.cast::<u16>().add(half * LANES)) }
    }
}

impl Format for F32 {
    const WORDS: usize = 2 * LANES;
    #[inline(always)]
    unsafe fn load<S: Simd>(p: *const u32, half: usize) -> S {
        // SAFETY: the caller's promise.
        unsafe { S::load(p.add(half * LANES).cast()) }
    }
}
