//! The KV pool, and the way into it.
//!
//! Each head of each layer has the keys of all blocks in a row, and then their values, so that
//! attention reads neighbouring blocks as one stream. A block's keys lie by dimension, with one token
//! in each lane, and its values in vectors of sixteen dimensions, each for all its tokens in turn: either
//! way attention finds its outputs across the lanes. In eight bits, both end with a scale for each token.

use std::ops::Range;

use anyhow::{Context, Result};
use memmap2::MmapMut;

use super::isa::Supported;
use super::pool::{Disjoint, Pool};
use super::simd::{LANES, Simd, vectorised};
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

    /// The bytes of one head of a block: its keys, and its values.
    #[inline(always)]
    fn sizes(self) -> [usize; 2] {
        let (each, scale) = if self.shape.eight_bit { (1, size_of::<f32>()) } else { (2, 0) };
        [
            (self.shape.head_dim * each + scale) * BLOCK_TOKENS,
            (self.value_stride() * each + scale) * BLOCK_TOKENS,
        ]
    }

    /// Where the keys and the values of one head are, for all blocks.
    fn locate(self, layer: usize, head: usize) -> [Range<usize>; 2] {
        let [keys, values] = self.sizes().map(|size| size * self.blocks);
        let start = (layer * self.shape.kv_heads + head) * (keys + values);
        [start..start + keys, start + keys..start + keys + values]
    }
}

/// One head of one layer.
pub(super) struct Head<'a> {
    pub(super) layout: Layout,
    sizes: [usize; 2],
    keys: &'a [u8],
    values: &'a [u8],
}

impl Head<'_> {
    #[inline(always)]
    pub(super) fn keys(&self, block: u32) -> &[u8] {
        &self.keys[block as usize * self.sizes[0]..][..self.sizes[0]]
    }

    #[inline(always)]
    pub(super) fn values(&self, block: u32) -> &[u8] {
        &self.values[block as usize * self.sizes[1]..][..self.sizes[1]]
    }

    /// Of a block's keys or values in eight bits.
    #[inline(always)]
    pub(super) fn scales(block: &[u8]) -> &[f32] {
        bytemuck::cast_slice(&block[block.len() - BLOCK_TOKENS * size_of::<f32>()..])
    }
}

impl KvPool {
    pub(super) fn new(shape: KvShape, blocks: usize) -> Result<Self> {
        let layout = Layout { shape, blocks };
        let block_bytes = shape.layers * shape.kv_heads * layout.sizes().iter().sum::<usize>();
        let data = memory::map(blocks.checked_mul(block_bytes).context("the KV pool is too large")?)?;
        // The first token would otherwise make two huge pages resident for every head of every layer.
        #[cfg(target_os = "linux")]
        let _ = data.advise(memmap2::Advice::NoHugePage);
        Ok(Self { layout, data })
    }

    pub(super) fn head(&self, layer: usize, head: usize) -> Head<'_> {
        let [keys, values] = self.layout.locate(layer, head).map(|place| &self.data[place]);
        Head { layout: self.layout, sizes: self.layout.sizes(), keys, values }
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
    let KvShape { kv_heads, head_dim, layers, eight_bit } = layout.shape;
    assert!(layer < layers && rotations.width == head_dim);
    let (rows, bytes) = (Disjoint::new(qkv.values_mut()), Disjoint::new(&mut kv.data));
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
                    let (block, places) =
                        (table[position / BLOCK_TOKENS] as usize, layout.locate(layer, head));
                    assert!(block < layout.blocks);
                    let [keys, values] = [0, 1].map(|part| {
                        let size = layout.sizes()[part];
                        // SAFETY: as above.
                        unsafe { bytes.slice(places[part].start + block * size, size) }
                    });
                    store(isa, key, false, eight_bit, position % BLOCK_TOKENS, keys);
                    store(isa, value, true, eight_bit, position % BLOCK_TOKENS, values);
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
    /// Puts one token's key or value into its `slot` of a block.
    fn store<S>(head: &[f32], is_value: bool, eight_bit: bool, slot: usize, block: &mut [u8]) {
        if !eight_bit {
            for (index, part) in head.chunks(LANES).enumerate() {
                place(read::<S>(part, is_value).narrow(), is_value, slot, &mut bytemuck::cast_slice_mut(block)[index * LANES * LANES..]);
            }
            return;
        }
        let (mut largest, mut poison) = (S::splat(1e-30), S::splat(0.0));
        for part in head.chunks(LANES) {
            let x = read::<S>(part, is_value);
            (largest, poison) = (x.max(S::splat(0.0).sub(x)).max(largest), poison.fma(x, S::splat(0.0)));
        }
        let scale = (largest.largest() + poison.total()) / 127.0;
        let (codes, scales) = block.split_at_mut(block.len() - BLOCK_TOKENS * size_of::<f32>());
        bytemuck::cast_slice_mut(scales)[slot] = scale;
        for (index, part) in head.chunks(LANES).enumerate() {
            let bytes = read::<S>(part, is_value).mul(S::splat(scale.recip())).round_to_bytes();
            place(bytes, is_value, slot, &mut bytemuck::cast_slice_mut(codes)[index * LANES * LANES..]);
        }
    }
}

/// Values stay finite, or a weight of zero would carry a NaN back to earlier tokens. The key still
/// carries it forward.
#[inline(always)]
fn read<S: Simd>(part: &[f32], is_value: bool) -> S {
    let x = S::read(part, 0.0);
    if is_value { x.max(S::splat(-65504.0)).min(S::splat(65504.0)) } else { x }
}

/// Writes sixteen dimensions of one token.
#[inline(always)]
fn place<T: Copy>(part: [T; LANES], is_value: bool, slot: usize, out: &mut [T]) {
    if is_value {
        out[slot * LANES..][..LANES].copy_from_slice(&part);
    } else {
        out.chunks_exact_mut(LANES).zip(part).for_each(|(lanes, x)| lanes[slot] = x);
    }
}
