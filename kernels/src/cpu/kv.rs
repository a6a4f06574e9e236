//! The KV pool, and the way into it.
//!
//! Each head of each layer has the keys of all blocks in a row, and then their values, so that
//! attention reads neighbouring blocks as one stream. A block's keys lie by dimension, with one token
//! in each lane, and its values by token: either way attention finds its outputs across the lanes.

use std::ops::Range;

use anyhow::{Context, Result};
use memmap2::MmapMut;

use super::isa::Supported;
use super::pool::{Disjoint, Pool};
use super::simd::{LANES, vectorised};
use super::{Rows, memory};
use crate::{BLOCK_TOKENS, Batch, KvShape};

const _: () = assert!(BLOCK_TOKENS == LANES);

pub struct KvPool {
    pub(super) layout: Layout,
    data: MmapMut,
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub(super) shape: KvShape,
    blocks: usize,
}

impl Layout {
    /// A token's values are padded to whole vectors.
    pub(super) fn value_stride(self) -> usize {
        self.shape.head_dim.next_multiple_of(LANES)
    }

    /// Where the keys and the values of one head are.
    #[inline(always)]
    fn locate(self, block: u32, layer: usize, head: usize) -> [Range<usize>; 2] {
        let (keys, values) = (self.shape.head_dim * BLOCK_TOKENS, self.value_stride() * BLOCK_TOKENS);
        let (block, start) =
            (block as usize, (layer * self.shape.kv_heads + head) * self.blocks * (keys + values));
        assert!(block < self.blocks);
        [(start, keys), (start + self.blocks * keys, values)]
            .map(|(start, len)| start + block * len..start + (block + 1) * len)
    }
}

impl KvPool {
    pub(super) fn new(shape: KvShape, blocks: usize) -> Result<Self> {
        let layout = Layout { shape, blocks };
        let block_bytes =
            shape.layers * shape.kv_heads * (shape.head_dim + layout.value_stride()) * BLOCK_TOKENS * 2;
        let data = memory::map(blocks.checked_mul(block_bytes).context("the KV pool is too large")?)?;
        // The first token would otherwise make two huge pages resident for every head of every layer.
        #[cfg(target_os = "linux")]
        let _ = data.advise(memmap2::Advice::NoHugePage);
        Ok(Self { layout, data })
    }

    /// The keys and the values of one head.
    #[inline(always)]
    pub(super) fn head(&self, block: u32, layer: usize, head: usize) -> (&[u16], &[u16]) {
        let ([keys, values], halves) =
            (self.layout.locate(block, layer, head), bytemuck::cast_slice(&self.data));
        (&halves[keys], &halves[values])
    }
}

pub(super) fn rope_and_store(
    isa: Supported,
    pool: &mut Pool,
    qkv: &mut Rows,
    rotations: &Rows,
    batch: &Batch,
    kv: &mut KvPool,
    layer: usize,
) {
    let (layout, width) = (kv.layout, qkv.width);
    let KvShape { kv_heads, head_dim, layers } = layout.shape;
    assert!(layer < layers && rotations.width == head_dim);
    let (rows, halves) =
        (Disjoint::new(qkv.values_mut()), Disjoint::new(bytemuck::cast_slice_mut(&mut kv.data)));
    // One item is the rows of one block, so that no two threads write the same block.
    let starts_block = |row: usize| {
        let (position, _) = batch.locate(row);
        position % BLOCK_TOKENS == 0 || batch.spans.binary_search_by_key(&row, |span| span.rows.start).is_ok()
    };
    pool.run(batch.tokens.len(), |range, _| {
        for first in range.filter(|row| starts_block(*row)) {
            let rest = (first + 1..batch.tokens.len()).take_while(|row| !starts_block(*row));
            for row in std::iter::once(first).chain(rest) {
                let (position, table) = batch.locate(row);
                // SAFETY: one thread takes all the rows of a block, and a block that is being
                // written belongs to one sequence.
                let (row, rotation) = (unsafe { rows.slice(row * width, width) }, rotations.row(row));
                let (rotated, values) = row.split_at_mut(width - kv_heads * head_dim);
                rotate(isa, rotated, rotation);
                let keys = &rotated[rotated.len() - values.len()..];
                for (head, (key, value)) in keys.chunks(head_dim).zip(values.chunks(head_dim)).enumerate() {
                    let places = layout.locate(table[position / BLOCK_TOKENS], layer, head);
                    // SAFETY: as above.
                    let [keys, values] =
                        places.map(|place| unsafe { halves.slice(place.start, place.len()) });
                    store(isa, key, value, position % BLOCK_TOKENS, keys, values);
                }
            }
        }
    });
}

vectorised! {
    fn rotate<S>(heads: &mut [f32], rotation: &[f32]) {
        let (cos, sin) = rotation.split_at(rotation.len() / 2);
        for head in heads.chunks_exact_mut(rotation.len()) {
            let (first, second) = head.split_at_mut(cos.len());
            for at in (0..cos.len()).step_by(LANES) {
                let (a, b) = (S::read(&first[at..], 0.0), S::read(&second[at..], 0.0));
                let (cos, sin) = (S::read(&cos[at..], 0.0), S::read(&sin[at..], 0.0));
                a.mul(cos).sub(b.mul(sin)).write(&mut first[at..]);
                b.mul(cos).add(a.mul(sin)).write(&mut second[at..]);
            }
        }
    }
}

vectorised! {
    /// Puts one head of one token into its `slot` of a block.
    fn store<S>(key: &[f32], value: &[f32], slot: usize, keys: &mut [u16], values: &mut [u16]) {
        let stride = values.len() / BLOCK_TOKENS;
        for dim in (0..key.len()).step_by(LANES) {
            for (lanes, half) in keys[dim * LANES..].chunks_exact_mut(LANES).zip(S::read(&key[dim..], 0.0).narrow()) {
                lanes[slot] = half;
            }
            values[slot * stride + dim..][..LANES].copy_from_slice(&S::read(&value[dim..], 0.0).narrow());
        }
    }
}
