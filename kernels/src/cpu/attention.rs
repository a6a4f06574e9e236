//! Causal attention over the paged KV pool.
//!
//! A tile is several queries that share a KV head, from one token or from neighbours, so that each
//! key and value is read once for all of them. A query's scores are all computed before its softmax,
//! and every sum runs in the order of the sequence: its result does not depend on the tile.

use std::ops::Range;
use std::sync::Mutex;

use super::isa::Supported;
use super::kv::KvPool;
use super::pool::{Disjoint, Pool};
use super::simd::{LANES, Simd, prefetch, tile_rows_of, vectorised, with_rows};
use super::{Rows, lock, scratch};
use crate::{BLOCK_TOKENS, Batch, Span};

/// Blocks between the one that is read and the one that is prefetched.
const AHEAD: usize = 2;

/// Queries are counted through a span token by token, and within a token through the head's group.
pub(super) struct Tile {
    span: usize,
    kv_head: usize,
    queries: Range<usize>,
}

pub(super) struct Attention<'a> {
    pub(super) qkv: &'a Rows,
    pub(super) batch: &'a Batch,
    pub(super) kv: &'a KvPool,
    pub(super) layer: usize,
}

impl Attention<'_> {
    pub(super) fn run(
        &self,
        isa: Supported,
        pool: &mut Pool,
        tiles: &mut Vec<Tile>,
        buffers: &[Mutex<Vec<f32>>],
        out: &mut Rows,
    ) {
        let (shape, rows) = (self.kv.layout.shape, self.batch.tokens.len());
        assert_eq!(self.qkv.width, out.width + 2 * shape.kv_heads * shape.head_dim);
        let heads = out.width / shape.head_dim;
        // Smaller tiles, where whole ones would leave threads with nothing to do.
        let height = tile_rows_of(isa).min((rows * heads).div_ceil(pool.threads())).max(1);
        tiles.clear();
        for (span, Span { rows, .. }) in self.batch.spans.iter().enumerate() {
            let queries = rows.len() * heads / shape.kv_heads;
            for kv_head in 0..shape.kv_heads {
                let starts = (0..queries).step_by(height);
                tiles.extend(starts.map(|first| Tile {
                    span,
                    kv_head,
                    queries: first..queries.min(first + height),
                }));
            }
        }
        let out = Disjoint::new(out.resize(rows));
        pool.run(tiles.len(), |range, thread| {
            let mut buffer = lock(&buffers[thread]);
            tiles[range].iter().for_each(|tile| attend(isa, self, tile, &mut buffer, &out));
        });
    }
}

vectorised! {
    fn attend<S>(attention: &Attention, tile: &Tile, buffer: &mut Vec<f32>, out: &Disjoint<f32>) {
        with_rows!(tile.queries.len(), attend_rows::<S>(attention, tile, buffer, out))
    }
}

#[inline(always)]
fn attend_rows<S: Simd, const R: usize>(
    attention: &Attention,
    tile: &Tile,
    buffer: &mut Vec<f32>,
    out: &Disjoint<f32>,
) {
    let Attention { qkv, batch, kv, layer } = *attention;
    let (layout, span) = (kv.layout, &batch.spans[tile.span]);
    let (dim, stride) = (layout.shape.head_dim, layout.value_stride());
    let width = qkv.width - 2 * layout.shape.kv_heads * dim;
    let group = width / dim / layout.shape.kv_heads;
    let token: [usize; R] = std::array::from_fn(|r| (tile.queries.start + r) / group);
    let column: [usize; R] =
        std::array::from_fn(|r| (tile.kv_head * group + (tile.queries.start + r) % group) * dim);
    let length = token.map(|token| span.position + token + 1);
    let table = &batch.blocks[span.table..][..length[R - 1].div_ceil(BLOCK_TOKENS)];

    let buffer = scratch(buffer, R * (stride + table.len() * LANES + dim));
    let (sums, buffer) = buffer.split_at_mut(R * stride);
    let (scores, queries) = buffer.split_at_mut(R * table.len() * LANES);
    let scale = (dim as f32).sqrt().recip();
    for r in 0..R {
        let query = &qkv.row(span.rows.start + token[r])[column[r]..][..dim];
        for (lanes, value) in queries.chunks_exact_mut(R).zip(query) {
            lanes[r] = value * scale;
        }
    }

    // Scores lie block by block, and within a block query by query.
    for (index, scores) in scores.chunks_exact_mut(R * LANES).enumerate() {
        let (keys, _) = kv.head(table[index], layer, tile.kv_head);
        let next = match table.get(index + AHEAD) {
            Some(block) => kv.head(*block, layer, tile.kv_head).0,
            None => kv.head(table[(index + AHEAD) % table.len()], layer, tile.kv_head).1,
        };
        let mut dots = [S::splat(0.0); R];
        for (d, (keys, queries)) in keys.chunks_exact(LANES).zip(queries.chunks_exact(R)).enumerate() {
            prefetch(next.as_ptr().wrapping_add(d * LANES));
            // SAFETY: the chunk has sixteen values.
            let keys = unsafe { S::load_f16(keys.as_ptr()) };
            for r in 0..R {
                dots[r] = dots[r].fma(S::splat(queries[r]), keys);
            }
        }
        for r in 0..R {
            dots[r].write(&mut scores[r * LANES..][..LANES]);
        }
    }

    let mut totals = [0.0; R];
    for r in 0..R {
        totals[r] = exponentiate::<S, R>(&mut scores[r * LANES..], length[r]);
    }

    sums.fill(0.0);
    for (index, weights) in scores.chunks_exact(R * LANES).enumerate() {
        let (_, values) = kv.head(table[index], layer, tile.kv_head);
        let next = kv.head(table[(index + AHEAD).min(table.len() - 1)], layer, tile.kv_head).1.as_ptr();
        let visible = length.map(|length| length.saturating_sub(index * BLOCK_TOKENS).min(BLOCK_TOKENS));
        mix::<S, R>(sums, weights, values, 0..visible[0], next);
        // A weight of zero would not hide a later token's NaN, so each query stops at its own end.
        for r in 1..R {
            if visible[r] > visible[0] {
                let sums = &mut sums[r * stride..][..stride];
                mix::<S, 1>(sums, &weights[r * LANES..], values, visible[0]..visible[r], next);
            }
        }
    }

    for r in 0..R {
        // SAFETY: each head of each row is in one tile.
        let out = unsafe { out.slice((span.rows.start + token[r]) * width + column[r], dim) };
        for (out, sum) in out.iter_mut().zip(&sums[r * stride..]) {
            *out = sum / totals[r];
        }
    }
}

/// Turns one query's first `length` scores into weights, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd, const R: usize>(scores: &mut [f32], length: usize) -> f32 {
    let blocks = length.div_ceil(BLOCK_TOKENS);
    let last = (blocks - 1) * R * LANES;
    scores[last + (length - 1) % BLOCK_TOKENS + 1..last + LANES].fill(f32::NEG_INFINITY);
    let mut largest = S::splat(f32::NEG_INFINITY);
    for block in 0..blocks {
        largest = S::read(&scores[block * R * LANES..][..LANES], 0.0).max(largest);
    }
    let (largest, mut total) = (S::splat(largest.largest()), S::splat(0.0));
    for block in 0..blocks {
        let scores = &mut scores[block * R * LANES..][..LANES];
        let weights = S::read(scores, 0.0).sub(largest).exp();
        weights.write(scores);
        total = total.add(weights);
    }
    total.total()
}

/// Adds the values of some `tokens` of one block to each query's sums, by that query's weights.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn mix<S: Simd, const R: usize>(
    sums: &mut [f32],
    weights: &[f32],
    values: &[u16],
    tokens: Range<usize>,
    next: *const u16,
) {
    let stride = values.len() / BLOCK_TOKENS;
    assert!(tokens.end <= BLOCK_TOKENS && weights.len() >= R * LANES && sums.len() == R * stride);
    for part in 0..stride / LANES {
        let dim = part * LANES;
        let mut mixed = [S::splat(0.0); R];
        // SAFETY: every offset is within the lengths asserted above.
        unsafe {
            for r in 0..R {
                mixed[r] = S::load(sums.as_ptr().add(r * stride + dim));
            }
            for token in tokens.clone() {
                prefetch(next.wrapping_add((dim + token) * LANES));
                let value = S::load_f16(values.as_ptr().add(token * stride + dim));
                for r in 0..R {
                    mixed[r] = mixed[r].fma(S::splat(*weights.get_unchecked(r * LANES + token)), value);
                }
            }
            for r in 0..R {
                mixed[r].write(sums.get_unchecked_mut(r * stride + dim..r * stride + dim + LANES));
            }
        }
    }
}
