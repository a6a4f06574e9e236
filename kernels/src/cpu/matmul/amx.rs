//! Activations times bfloat16 weights, on AMX. Sixteen pairs of inputs of a panel are one tile register as they lie.

use std::ops::Range;

use super::{AMX_PANELS, AMX_TILE_ROWS, Product};
use crate::cpu::isa::Supported;
use crate::cpu::simd::amx::{MAX_ROWS, ROW_BYTES, TileRegisters};
use crate::cpu::simd::{LANES, prefetch};

/// The registers of the sums, for the upper and the lower rows of a tile, and the left and the right panel.
const UPPER_LEFT: u8 = 0;
const UPPER_RIGHT: u8 = 1;
const LOWER_LEFT: u8 = 2;
const LOWER_RIGHT: u8 = 3;
/// Those of the operands.
const UPPER: u8 = 4;
const LOWER: u8 = 5;
const LEFT: u8 = 6;
const RIGHT: u8 = 7;

const OUTPUTS: usize = AMX_PANELS * LANES;
/// The words of a panel that one step takes.
const STEP_WORDS: usize = MAX_ROWS * LANES;
/// How many steps ahead weights are fetched from memory.
const STEPS_AHEAD: usize = 4;

#[repr(align(64))]
struct Sums([[f32; OUTPUTS]; AMX_TILE_ROWS]);

pub(super) fn multiply(isa: Supported, product: &Product, strips: Range<usize>) {
    let Product { tiles, shape, .. } = *product;
    // A shorter tile is multiplied with one row too many, which is cheaper than giving the registers new shapes.
    let height = tiles.height();
    let upper = (height.min(MAX_ROWS), ROW_BYTES);
    let lower = (height.saturating_sub(MAX_ROWS), ROW_BYTES);
    let panel = (MAX_ROWS, ROW_BYTES);
    let registers = TileRegisters::new(isa, [upper, upper, lower, lower, upper, lower, panel, panel]);
    let mut sums = Sums([[0.0; OUTPUTS]; AMX_TILE_ROWS]);
    for strip in strips {
        let first_word = (strip * AMX_PANELS - product.first_panel) * shape.panel_words();
        let weights = &product.weights[first_word..][..AMX_PANELS * shape.panel_words()];
        for rows in (0..tiles.count).map(|tile| tiles.range(tile)) {
            multiply_tile(&registers, product, rows.clone(), weights, &mut sums);
            for (row, sums) in rows.zip(&sums.0) {
                // SAFETY: each strip, and so each column, belongs to one thread.
                let out = unsafe { product.out.outputs(shape, row, strip * OUTPUTS, OUTPUTS) };
                out.copy_from_slice(&sums[..out.len()]);
            }
        }
    }
}

#[inline(always)]
fn multiply_tile(
    registers: &TileRegisters,
    product: &Product,
    rows: Range<usize>,
    weights: &[u32],
    sums: &mut Sums,
) {
    let height = product.tiles.height();
    let has_lower = height > MAX_ROWS;
    let x = &product.x[rows.start * product.shape.inputs / 2..];
    let (left, right) = weights.split_at(weights.len() / AMX_PANELS);
    registers.zero::<UPPER_LEFT>();
    registers.zero::<UPPER_RIGHT>();
    if has_lower {
        registers.zero::<LOWER_LEFT>();
        registers.zero::<LOWER_RIGHT>();
    }
    for (step, (left, right)) in left.chunks_exact(STEP_WORDS).zip(right.chunks_exact(STEP_WORDS)).enumerate()
    {
        // Later tiles find the weights in the cache.
        if rows.start == 0 {
            for line in left.iter().step_by(LANES).chain(right.iter().step_by(LANES)) {
                prefetch(std::ptr::from_ref(line).wrapping_add(STEPS_AHEAD * STEP_WORDS));
            }
        }
        let x = &x[step * rows.len() * LANES..][..height * LANES];
        // SAFETY: each slice has the rows of its registers, side by side.
        unsafe {
            registers.load::<LEFT>(left.as_ptr().cast(), ROW_BYTES);
            registers.load::<UPPER>(x.as_ptr().cast(), ROW_BYTES);
            registers.dot_bf16::<UPPER_LEFT, UPPER, LEFT>();
            registers.load::<RIGHT>(right.as_ptr().cast(), ROW_BYTES);
            registers.dot_bf16::<UPPER_RIGHT, UPPER, RIGHT>();
            if has_lower {
                registers.load::<LOWER>(x[MAX_ROWS * LANES..].as_ptr().cast(), ROW_BYTES);
                registers.dot_bf16::<LOWER_LEFT, LOWER, LEFT>();
                registers.dot_bf16::<LOWER_RIGHT, LOWER, RIGHT>();
            }
        }
    }
    let stride = size_of::<[f32; OUTPUTS]>();
    let upper = sums.0.as_mut_ptr().cast::<u8>();
    // SAFETY: `sums` has room for all four registers.
    unsafe {
        registers.store::<UPPER_LEFT>(upper, stride);
        registers.store::<UPPER_RIGHT>(upper.add(ROW_BYTES), stride);
        if has_lower {
            let lower = upper.add(MAX_ROWS * stride);
            registers.store::<LOWER_LEFT>(lower, stride);
            registers.store::<LOWER_RIGHT>(lower.add(ROW_BYTES), stride);
        }
    }
}
