//! Attention of a few queries over one segment of a sequence's keys and values.
//!
//! Scores are in units of log 2. Every sum runs in the order of the sequence, in a lane of its own, and
//! a token that a query does not see adds an exact zero: the other queries do not affect its result.

#![expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::ops::Range;

use super::kv::{Head, Layout};
use super::simd::{LANES, Simd, prefetch, vectorised, with_rows};

pub(super) const SEGMENT_TOKENS: usize = 256;
const SEGMENT_BLOCKS: usize = SEGMENT_TOKENS / LANES;

/// A query's partial result is a vector with its highest score and its total weight in these lanes,
/// and then the weighted sum of the values. The total is zero if it sees nothing.
pub(super) const HIGHEST: usize = 0;
pub(super) const TOTAL: usize = 1;

pub(super) fn partial_len(layout: Layout) -> usize {
    LANES + layout.value_stride()
}

pub(super) struct Segment<'a> {
    pub(super) head: Head<'a>,
    /// The sequence's blocks.
    pub(super) table: &'a [u32],
    pub(super) index: usize,
}

vectorised! {
    /// `queries` has, for each dimension, every query's value, and `seen` the positions that each sees.
    pub(super) fn attend<S>(segment: &Segment, queries: &[f32], seen: &[Range<usize>], scores: &mut [f32], out: &mut [f32]) {
        if S::REGISTERS >= 32 {
            attend_by::<S, 2>(segment, queries, seen, scores, out)
        } else {
            attend_by::<S, 1>(segment, queries, seen, scores, out)
        }
    }
}

/// Takes `P` vectors of keys or values at a time. Scores lie block by block, and within a block query
/// by query.
#[inline(always)]
fn attend_by<S: Simd, const P: usize>(
    segment: &Segment,
    queries: &[f32],
    seen: &[Range<usize>],
    scores: &mut [f32],
    out: &mut [f32],
) {
    let (Segment { head, table, index }, rows) = (segment, seen.len());
    let (len, first) = (partial_len(head.layout), (seen[0].start / LANES).max(index * SEGMENT_BLOCKS));
    let end = seen[rows - 1].end.div_ceil(LANES).min((index + 1) * SEGMENT_BLOCKS);
    if first >= end {
        return out.fill(0.0);
    }
    let (blocks, ahead) = (&table[first..end], &table[end.min(table.len() - 1)..]);
    let scores = &mut scores[..blocks.len() * rows * LANES];
    let product = Product::<P> { head, blocks, ahead };

    if head.layout.shape.eight_bit {
        with_rows!(rows, score::<S, i8, P>(&product, queries, scores))
    } else {
        with_rows!(rows, score::<S, u16, P>(&product, queries, scores))
    }
    for (row, (seen, out)) in seen.iter().zip(out.chunks_exact_mut(len)).enumerate() {
        let seen = seen.start.saturating_sub(first * LANES)..seen.end.saturating_sub(first * LANES);
        out[..LANES].fill(0.0);
        [out[HIGHEST], out[TOTAL]] = exponentiate::<S>(&mut scores[row * LANES..], rows * LANES, seen);
    }
    if head.layout.shape.eight_bit {
        for (block, weights) in blocks.iter().zip(scores.chunks_exact_mut(rows * LANES)) {
            let scales = S::read(Head::scales(head.values(*block)), 0.0);
            for weights in weights.chunks_exact_mut(LANES) {
                S::read(weights, 0.0).mul(scales).write(weights);
            }
        }
        with_rows!(rows, mix::<S, i8, P>(&product, scores, out))
    } else {
        with_rows!(rows, mix::<S, u16, P>(&product, scores, out))
    }
}

struct Product<'a, const P: usize> {
    head: &'a Head<'a>,
    blocks: &'a [u32],
    /// The blocks that come next, of which there is at least one.
    ahead: &'a [u32],
}

/// Memory is kept busy: this fetches the values that [`mix`] needs, and that the next keys.
#[inline(always)]
fn score<S: Simd, T: Stored, const P: usize, const R: usize>(
    product: &Product<P>,
    queries: &[f32],
    scores: &mut [f32],
) {
    let (head, dim) = (product.head, product.head.layout.shape.head_dim);
    assert_eq!(queries.len(), dim * R);
    for (blocks, scores) in product.blocks.chunks(P).zip(scores.chunks_mut(P * R * LANES)) {
        let (mut keys, mut next) = ([std::ptr::null::<T>(); P], [std::ptr::null::<T>(); P]);
        for p in 0..P {
            let block = blocks[p.min(blocks.len() - 1)];
            (keys[p], next[p]) = (head.keys(block).as_ptr().cast(), head.values(block).as_ptr().cast());
        }
        let mut sums = [[S::splat(0.0); P]; R];
        for d in 0..dim {
            let mut loaded = [S::splat(0.0); P];
            for p in 0..P {
                prefetch(next[p].wrapping_add(d * LANES));
                // SAFETY: a block has a vector of keys for each dimension.
                loaded[p] = unsafe { T::load(keys[p].add(d * LANES)) };
            }
            for r in 0..R {
                // SAFETY: the length is asserted above.
                let query = S::splat(unsafe { *queries.get_unchecked(d * R + r) });
                for p in 0..P {
                    sums[r][p] = sums[r][p].fma(query, loaded[p]);
                }
            }
        }
        for p in 0..P {
            let Some(scores) = scores.get_mut(p * R * LANES..(p + 1) * R * LANES) else { break };
            for r in 0..R {
                let sum = if T::SCALED {
                    sums[r][p].mul(S::read(Head::scales(head.keys(blocks[p])), 0.0))
                } else {
                    sums[r][p]
                };
                sum.write(&mut scores[r * LANES..][..LANES]);
            }
        }
    }
}

/// Turns one query's scores, a vector every `step` values, into weights. Returns the highest score and
/// the total weight.
#[inline(always)]
fn exponentiate<S: Simd>(scores: &mut [f32], step: usize, seen: Range<usize>) -> [f32; 2] {
    let blocks = scores.len().div_ceil(step);
    if seen.start > 0 || seen.end < blocks * LANES {
        for token in (0..seen.start.min(blocks * LANES)).chain(seen.end..blocks * LANES) {
            scores[token / LANES * step + token % LANES] = f32::NEG_INFINITY;
        }
    }
    // Unlike minus infinity, this can be subtracted from itself.
    let mut highest = S::splat(f32::MIN);
    for scores in scores.chunks(step) {
        highest = S::read(&scores[..LANES], 0.0).max(highest);
    }
    let (highest, mut total) = (highest.largest(), S::splat(0.0));
    for scores in scores.chunks_mut(step) {
        let weights = S::read(&scores[..LANES], 0.0).sub(S::splat(highest)).exp2();
        weights.write(&mut scores[..LANES]);
        total = total.add(weights);
    }
    [highest, total.total()]
}

/// Sums the values by each query's weights.
#[inline(always)]
fn mix<S: Simd, T: Stored, const P: usize, const R: usize>(
    product: &Product<P>,
    weights: &[f32],
    out: &mut [f32],
) {
    let Product { head, blocks, ahead } = *product;
    let (vectors, len) = (head.layout.value_stride() / LANES, partial_len(head.layout));
    for first in (0..vectors).step_by(P) {
        let mut sums = [[S::splat(0.0); P]; R];
        for (index, (block, weights)) in blocks.iter().zip(weights.chunks_exact(R * LANES)).enumerate() {
            let next = head.keys(ahead[index.min(ahead.len() - 1)]).as_ptr().cast::<T>();
            let values = head.values(*block).as_ptr().cast::<T>();
            for token in 0..LANES {
                let mut loaded = [S::splat(0.0); P];
                for p in 0..P {
                    let at = ((first + p).min(vectors - 1) * LANES + token) * LANES;
                    prefetch(next.wrapping_add(at));
                    // SAFETY: a block has this many vectors of values for each token.
                    loaded[p] = unsafe { T::load(values.add(at)) };
                }
                for r in 0..R {
                    let weight = S::splat(weights[r * LANES + token]);
                    for p in 0..P {
                        sums[r][p] = sums[r][p].fma(weight, loaded[p]);
                    }
                }
            }
        }
        for p in 0..P {
            for r in 0..R {
                if first + p < vectors {
                    sums[r][p].write(&mut out[r * len + (1 + first + p) * LANES..][..LANES]);
                }
            }
        }
    }
}

/// The type that the pool holds: the bits of a float16, or a byte that has a scale.
trait Stored {
    const SCALED: bool;
    /// # Safety
    /// Sixteen values are readable at `p`.
    unsafe fn load<S: Simd>(p: *const Self) -> S;
}

impl Stored for u16 {
    const SCALED: bool = false;
    #[inline(always)]
    unsafe fn load<S: Simd>(p: *const Self) -> S {
        // SAFETY: the caller's promise.
        unsafe { S::load_f16(p) }
    }
}

impl Stored for i8 {
    const SCALED: bool = true;
    #[inline(always)]
    unsafe fn load<S: Simd>(p: *const Self) -> S {
        // SAFETY: the caller's promise.
        unsafe { S::load_i8(p) }
    }
}
