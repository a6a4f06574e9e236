//! The KV pool, and the way into it.
//!
//! Keys and values are integers of 16 or 8 bits, with a scale for each head of each token. That is as
//! precise as float16, and processors multiply it twice as fast.
//!
//! A block's keys lie by pairs of dimensions, with one token in each lane. Its values lie in vectors of
//! sixteen dimensions, each for all its pairs of tokens in turn. Either way attention finds its outputs
//! across the lanes. Both end with their scales.
//!
//! Neighbouring blocks form a shelf, in which each head of each layer has its keys in a row, and then its
//! values. So attention reads long streams, and yet the part of the pool in use is one piece of memory.

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;

use super::isa::Supported;
use super::pool::{Disjoint, Pool};
use super::simd::{LANES, Simd, vectorised, with_integers};
use super::{Rows, memory};
use crate::{BLOCK_TOKENS, Batch, KvShape};

const _: () = assert!(BLOCK_TOKENS == LANES);

const SHELF_BLOCKS: usize = 16;
const SCALES_BYTES: usize = BLOCK_TOKENS * size_of::<f32>();
/// Values take 14 bits, which leaves 18 for the weights that they are summed by.
pub(super) const LARGEST_VALUE: f32 = 8191.0;

/// The keys and values of all layers, in blocks. Its memory is touched only as blocks are used.
pub struct KvPool {
    pub(super) layout: Layout,
    data: MmapMut,
}

/// Computes where in the pool a head's keys and values are.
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
        let each = if self.shape.eight_bit { 1 } else { 2 };
        [
            self.shape.head_dim * each * BLOCK_TOKENS + SCALES_BYTES,
            self.value_stride() * each * BLOCK_TOKENS + SCALES_BYTES,
        ]
    }

    fn head_bytes(self) -> usize {
        SHELF_BLOCKS * self.sizes().iter().sum::<usize>()
    }

    fn shelf_bytes(self) -> usize {
        self.shape.layers * self.shape.kv_heads * self.head_bytes()
    }

    fn locate(self, layer: usize, head: usize) -> Place {
        let start = (layer * self.shape.kv_heads + head) * self.head_bytes();
        let sizes = self.sizes();
        Place { starts: [start, start + SHELF_BLOCKS * sizes[0]], sizes, shelf_bytes: self.shelf_bytes() }
    }
}

/// Where the keys and the values of one head of one layer are.
struct Place {
    starts: [usize; 2],
    sizes: [usize; 2],
    shelf_bytes: usize,
}

impl Place {
    #[inline(always)]
    fn start(&self, part: usize, block: u32) -> usize {
        let shelf = block as usize / SHELF_BLOCKS;
        let index = block as usize % SHELF_BLOCKS;
        shelf * self.shelf_bytes + self.starts[part] + index * self.sizes[part]
    }
}

/// One head of one layer.
pub(super) struct Head<'a> {
    pub(super) layout: Layout,
    place: Place,
    data: &'a [u8],
}

impl Head<'_> {
    #[inline(always)]
    pub(super) fn keys(&self, block: u32) -> &[u8] {
        &self.data[self.place.start(0, block)..][..self.place.sizes[0]]
    }

    #[inline(always)]
    pub(super) fn values(&self, block: u32) -> &[u8] {
        &self.data[self.place.start(1, block)..][..self.place.sizes[1]]
    }

    /// Of a block's keys or values.
    #[inline(always)]
    pub(super) fn scales<S: Simd>(block: &[u8]) -> S {
        // SAFETY: the slice holds sixteen floats.
        unsafe { S::load(block[block.len() - SCALES_BYTES..].as_ptr().cast()) }
    }
}

impl KvPool {
    pub(super) fn new(shape: KvShape, blocks: usize) -> Result<Self> {
        ensure!(shape.head_dim.is_multiple_of(2), "the size of a head must be even, not {}", shape.head_dim);
        let layout = Layout { shape, blocks };
        let bytes = blocks.div_ceil(SHELF_BLOCKS).checked_mul(layout.shelf_bytes());
        let data = memory::map(bytes.context("the KV pool is too large")?)?;
        // Advice only: a system without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = data.advise(memmap2::Advice::HugePage);
        Ok(Self { layout, data })
    }

    pub(super) fn head(&self, layer: usize, head: usize) -> Head<'_> {
        Head { layout: self.layout, place: self.layout.locate(layer, head), data: &self.data }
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
    let layout = kv.layout;
    let width = qkv.width;
    let KvShape { kv_heads, head_dim, layers, eight_bit, windowed } = layout.shape;
    assert!(layer < layers && rotations.width == head_dim);
    let rows = Disjoint::new(qkv.values_mut());
    let bytes = Disjoint::new(&mut kv.data);
    // One item is the rows of one block, so that no two threads write the same block.
    let starts_block = |row: usize| {
        let (position, _) = batch.locate(row);
        position % BLOCK_TOKENS == 0 || batch.spans.binary_search_by_key(&row, |span| span.rows.start).is_ok()
    };
    pool.run(batch.tokens.len(), |range, _| {
        for first in range.filter(|row| starts_block(*row)) {
            let rest = (first + 1..batch.tokens.len()).take_while(|row| !starts_block(*row));
            for row in std::iter::once(first).chain(rest) {
                let (position, span) = batch.locate(row);
                let block_table = batch.block_table(span, windowed);
                // SAFETY: one thread takes all the rows of a block, and a block that is being
                // written belongs to one sequence.
                let (row, rotation) = (unsafe { rows.slice(row * width, width) }, rotations.row(row));
                let (rotated, values) = row.split_at_mut(width - kv_heads * head_dim);
                rotate(isa, rotated, rotation);
                let keys = &rotated[rotated.len() - values.len()..];
                for (head, (key, value)) in keys.chunks(head_dim).zip(values.chunks(head_dim)).enumerate() {
                    let block = block_table[position / BLOCK_TOKENS];
                    let place = layout.locate(layer, head);
                    assert!((block as usize) < layout.blocks);
                    // SAFETY: as above.
                    let [keys, values] = [0, 1]
                        .map(|part| unsafe { bytes.slice(place.start(part, block), place.sizes[part]) });
                    store(isa, key, false, eight_bit, position % BLOCK_TOKENS, keys);
                    store(isa, value, true, eight_bit, position % BLOCK_TOKENS, values);
                }
            }
        }
    });
}

vectorised! {
    pub(super) fn rotate<S>(heads: &mut [f32], rotation: &[f32]) {
        let (cos, sin) = rotation.split_at(rotation.len() / 2);
        for head in heads.chunks_exact_mut(rotation.len()) {
            let (first, second) = head.split_at_mut(cos.len());
            for at in (0..cos.len()).step_by(LANES) {
                let a = S::read(&first[at..], 0.0);
                let b = S::read(&second[at..], 0.0);
                let cos = S::read(&cos[at..], 0.0);
                let sin = S::read(&sin[at..], 0.0);
                a.mul(cos).sub(b.mul(sin)).write(&mut first[at..]);
                b.mul(cos).add(a.mul(sin)).write(&mut second[at..]);
            }
        }
    }
}

with_integers! {
    /// Puts one token's key or value into its `slot` of a block.
    fn store<S>(head: &[f32], is_value: bool, eight_bit: bool, slot: usize, block: &mut [u8]) {
        let largest = if eight_bit { i8::MAX.into() } else if is_value { LARGEST_VALUE } else { i16::MAX.into() };
        let scale = scale_for::<S>(head, is_value, largest);
        let (codes, scales) = block.split_at_mut(block.len() - SCALES_BYTES);
        bytemuck::cast_slice_mut(scales)[slot] = scale;
        for (index, part) in head.chunks(LANES).enumerate() {
            let shorts = read::<S>(part, is_value).mul(S::splat(scale.recip())).round_to_shorts();
            let at = index * LANES * LANES;
            if eight_bit {
                place(shorts.map(|short| short as i8), is_value, slot, &mut bytemuck::cast_slice_mut(codes)[at..]);
            } else {
                place(shorts, is_value, slot, &mut bytemuck::cast_slice_mut(codes)[at..]);
            }
        }
    }
}

/// What to divide a head by, so that no integer is above `largest`, and the dot product of two such heads
/// fits 32 bits. It is not a number if any of the head is not.
#[inline(always)]
pub(super) fn scale_for<S: Simd>(head: &[f32], is_value: bool, largest: f32) -> f32 {
    /// A little under the root of 2^31, which leaves room for rounding.
    const LONGEST: f32 = 46_000.0;
    let mut highest = S::splat(1e-24);
    let mut squares = S::splat(0.0);
    for part in head.chunks(LANES) {
        let x = read::<S>(part, is_value);
        highest = x.mul(x).max(highest);
        squares = squares.fma(x, x);
    }
    let by_size = highest.largest().sqrt() / largest;
    let by_length = squares.total().sqrt() / LONGEST;
    if by_size > by_length { by_size } else { by_length }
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
    let lines = out.as_chunks_mut::<2>().0.as_chunks_mut::<LANES>().0;
    if is_value {
        lines[slot / 2].iter_mut().zip(part).for_each(|(pair, x)| pair[slot % 2] = x);
    } else {
        lines.iter_mut().zip(part.as_chunks().0).for_each(|(line, pair)| line[slot] = *pair);
    }
}
