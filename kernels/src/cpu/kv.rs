//! The KV pool, and the way into it.
//!
//! Keys and values are integers of 16 or 8 bits, with a scale for each head of each token. That is as
//! precise as float16, and processors multiply it twice as fast.
//!
//! A block's keys lie by pairs of dimensions, with one token in each lane. Its values lie in vectors of
//! sixteen dimensions, each for all its pairs of tokens in turn. Either way attention finds its outputs
//! across the lanes. Both end with their scales.
//!
//! A latent pool has the rotary keys in the place of the keys, and the latents in that of the values. Those lie as
//! keys do, and attention turns a segment of them into values as it needs them.
//!
//! Neighbouring blocks form a shelf, in which each head of each layer has its keys in a row, and then its
//! values. So attention reads long streams, and yet the part of the pool in use is one piece of memory.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;

use super::isa::Supported;
use super::pool::{Disjoint, Pool};
use super::simd::{Ints, LANES, Simd, prefetch, vectorised, with_integers};
use super::{Cpu, Rows, memory};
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
        self.shape.value_dim().next_multiple_of(LANES)
    }

    /// The bytes of one head of a block: its keys, and its values.
    #[inline(always)]
    fn sizes(self) -> [usize; 2] {
        let bytes = |values, eight_bit| values * if eight_bit { 1 } else { 2 } * BLOCK_TOKENS + SCALES_BYTES;
        [
            bytes(self.shape.head_dim, self.shape.has_eight_bit_keys()),
            bytes(self.value_stride(), self.shape.eight_bit),
        ]
    }

    fn head_bytes(self) -> usize {
        SHELF_BLOCKS * self.sizes().iter().sum::<usize>()
    }

    fn shelf_bytes(self) -> usize {
        self.shape.layers * self.shape.kv_heads * self.head_bytes()
    }

    /// The bytes of the pool that make up a block.
    fn pieces(self, block: u32) -> impl Iterator<Item = Range<usize>> {
        assert!((block as usize) < self.blocks);
        let kv_heads = self.shape.kv_heads;
        (0..self.shape.layers * kv_heads).flat_map(move |head| {
            let place = self.locate(head / kv_heads, head % kv_heads);
            [0, 1].map(|part| place.start(part, block)..place.start(part, block) + place.sizes[part])
        })
    }

    fn locate(self, layer: usize, head: usize) -> Place {
        let start = (layer * self.shape.kv_heads + head) * self.head_bytes();
        let sizes = self.sizes();
        Place { starts: [start, start + SHELF_BLOCKS * sizes[0]], sizes, shelf_bytes: self.shelf_bytes() }
    }
}

/// Where the keys and the values of one head of one layer are.
#[derive(Clone, Copy)]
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
#[derive(Clone, Copy)]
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

    /// A latent pool's head, with the latents in the place of its keys too.
    #[inline(always)]
    pub(super) fn latents_as_keys(self) -> Self {
        let Place { starts: [_, start], sizes: [_, size], .. } = self.place;
        Self { place: Place { starts: [start; 2], sizes: [size; 2], ..self.place }, ..self }
    }

    /// The layout of a latent pool's latents, once they have been turned into values.
    fn widened(&self) -> Layout {
        Layout { shape: KvShape { eight_bit: false, ..self.layout.shape }, ..self.layout }
    }

    /// The floats of working space that so many blocks of those take.
    pub(super) fn values_len(&self, blocks: usize) -> usize {
        blocks * self.widened().sizes()[1] / size_of::<f32>()
    }

    /// Fills `space` with the latents of the first `blocks`, laid out as values. In the head that it returns, they are
    /// the blocks from zero on.
    pub(super) fn latents_as_values<'a>(
        &self,
        isa: Supported,
        blocks: &[u32],
        space: &'a mut [f32],
    ) -> Head<'a> {
        for (index, (block, out)) in blocks.iter().zip(space.chunks_exact_mut(self.values_len(1))).enumerate()
        {
            let (codes, scales) = self.values(*block).split_at(self.place.sizes[1] - SCALES_BYTES);
            let (out, out_scales) = out.split_at_mut(out.len() - BLOCK_TOKENS);
            let next = self.values(blocks[(index + 1).min(blocks.len() - 1)]).as_ptr();
            keys_to_values(isa, codes, next, self.layout.shape.eight_bit, out);
            out_scales.copy_from_slice(bytemuck::cast_slice(scales));
        }
        let layout = self.widened();
        let size = layout.sizes()[1];
        let place = Place { starts: [0; 2], sizes: [size; 2], shelf_bytes: SHELF_BLOCKS * size };
        Head { layout, place, data: bytemuck::cast_slice(space) }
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
        for size in [shape.head_dim, shape.value_dim()] {
            ensure!(size.is_multiple_of(2), "the size of a head must be even, not {size}");
        }
        let layout = Layout { shape, blocks };
        let bytes = blocks.div_ceil(SHELF_BLOCKS).checked_mul(layout.shelf_bytes());
        let data = memory::map(bytes.context("the KV pool is too large")?)?;
        // Advice only: a system without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = data.advise(memmap2::Advice::HugePage);
        Ok(Self { layout, data })
    }

    pub(super) fn block_bytes(&self) -> usize {
        self.layout.shelf_bytes() / SHELF_BLOCKS
    }

    pub(super) fn read_block(&self, block: u32, out: &mut Vec<u8>) {
        self.layout.pieces(block).for_each(|piece| out.extend_from_slice(&self.data[piece]));
    }

    pub(super) fn write_block(&mut self, mut bytes: &[u8], block: u32) {
        for piece in self.layout.pieces(block) {
            let (part, rest) = bytes.split_at(piece.len());
            self.data[piece].copy_from_slice(part);
            bytes = rest;
        }
    }

    pub(super) fn head(&self, layer: usize, head: usize) -> Head<'_> {
        Head { layout: self.layout, place: self.layout.locate(layer, head), data: &self.data }
    }
}

/// Calls `work` with each row of the batch, its slot in its block, and that block.
fn each_stored_row(
    pool: &mut Pool,
    batch: &Batch,
    kv: &mut KvPool,
    layer: usize,
    work: impl Fn(usize, usize, &mut BlockWriter) + Sync,
) {
    let layout = kv.layout;
    assert!(layer < layout.shape.layers);
    let bytes = &Disjoint::new(&mut kv.data);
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
                let block = batch.block_table(span, layout.shape.windowed)[position / BLOCK_TOKENS];
                assert!((block as usize) < layout.blocks);
                work(row, position % BLOCK_TOKENS, &mut BlockWriter { bytes, layout, layer, block });
            }
        }
    });
}

/// One layer of a block that only this thread writes.
struct BlockWriter<'a> {
    bytes: &'a Disjoint<'a, u8>,
    layout: Layout,
    layer: usize,
    block: u32,
}

impl BlockWriter<'_> {
    /// A head's keys and its values.
    fn head(&mut self, head: usize) -> [&mut [u8]; 2] {
        let place = self.layout.locate(self.layer, head);
        // SAFETY: one thread takes all the rows of a block, and a block that is being written belongs to one sequence.
        [0, 1].map(|part| unsafe { self.bytes.slice(place.start(part, self.block), place.sizes[part]) })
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
    let width = qkv.width;
    let KvShape { kv_heads, head_dim, eight_bit, latent_dim, .. } = kv.layout.shape;
    assert!(latent_dim.is_none() && rotations.width == head_dim);
    let rows = Disjoint::new(qkv.values_mut());
    each_stored_row(pool, batch, kv, layer, |row, slot, block| {
        // SAFETY: each row is handed out once.
        let qkv = unsafe { rows.slice(row * width, width) };
        let (rotated, values) = qkv.split_at_mut(width - kv_heads * head_dim);
        rotate(isa, rotated, rotations.row(row));
        let keys = &rotated[rotated.len() - values.len()..];
        for (head, (key, value)) in keys.chunks(head_dim).zip(values.chunks(head_dim)).enumerate() {
            let [keys, values] = block.head(head);
            store(isa, key, Role::Key, eight_bit, slot, keys);
            store(isa, value, Role::Value, eight_bit, slot, values);
        }
    });
}

pub(super) fn store_latent(
    cpu: &mut Cpu,
    queries: &mut Rows,
    latents: &mut Rows,
    rotations: &Rows,
    batch: &Batch,
    kv: &mut KvPool,
    layer: usize,
) {
    let Cpu { isa, pool, .. } = cpu;
    let isa = *isa;
    let shape = kv.layout.shape;
    let latent_dim = shape.latent_dim.expect("the pool is latent");
    assert_eq!([latents.width, rotations.width, shape.kv_heads], [shape.query_dim(), shape.head_dim, 1]);
    let width = queries.width;
    pool.each_chunk(queries.values_mut(), width, |row, queries, _| {
        for query in queries.chunks_exact_mut(shape.query_dim()) {
            rotate(isa, &mut query[latent_dim..], rotations.row(row));
        }
    });
    let row_len = latents.width;
    let rows = Disjoint::new(latents.values_mut());
    each_stored_row(pool, batch, kv, layer, |row, slot, block| {
        // SAFETY: each row is handed out once.
        let (latent, key) = unsafe { rows.slice(row * row_len, row_len) }.split_at_mut(latent_dim);
        rotate(isa, key, rotations.row(row));
        let [keys, latents] = block.head(0);
        store(isa, key, Role::Key, false, slot, keys);
        store(isa, latent, Role::Latent, shape.eight_bit, slot, latents);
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

/// What a stored vector is used as.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Key,
    Value,
    /// It lies as a key does, and has the range of a value.
    Latent,
}

with_integers! {
    /// Puts one token's vector into its `slot` of a block.
    fn store<S>(head: &[f32], role: Role, eight_bit: bool, slot: usize, block: &mut [u8]) {
        let is_value = role != Role::Key;
        let largest = if eight_bit { i8::MAX.into() } else if is_value { LARGEST_VALUE } else { i16::MAX.into() };
        let scale = scale_for::<S>(head, is_value, largest);
        let (codes, scales) = block.split_at_mut(block.len() - SCALES_BYTES);
        bytemuck::cast_slice_mut(scales)[slot] = scale;
        for (index, part) in head.chunks(LANES).enumerate() {
            let shorts = read::<S>(part, is_value).mul(S::splat(scale.recip())).round_to_shorts();
            let at = index * LANES * LANES;
            if eight_bit {
                place(shorts.map(|short| short as i8), role == Role::Value, slot, &mut bytemuck::cast_slice_mut(codes)[at..]);
            } else {
                place(shorts, role == Role::Value, slot, &mut bytemuck::cast_slice_mut(codes)[at..]);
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

with_integers! {
    /// Lays a block's codes out as values are, in 16 bits, where they lie as keys do. It fetches as many at `next`.
    fn keys_to_values<S>(codes: &[u8], next: *const u8, eight_bit: bool, out: &mut [f32]) {
        if eight_bit {
            transpose::<S, i8>(bytemuck::cast_slice(codes), next.cast(), out);
        } else {
            transpose::<S, i16>(bytemuck::cast_slice(codes), next.cast(), out);
        }
    }
}

/// Sixteen dimensions of a block's sixteen tokens are a square.
#[inline(always)]
fn transpose<S: Ints, T: Stored>(codes: &[T], next: *const T, out: &mut [f32]) {
    const SQUARE: usize = LANES * LANES;
    let squares = codes.as_chunks::<SQUARE>().0.iter().zip(out.as_chunks_mut::<{ SQUARE / 2 }>().0);
    for (index, (square, out)) in squares.enumerate() {
        let mut vectors = [S::word(0); LANES / 2];
        for (line, vector) in vectors.iter_mut().enumerate() {
            prefetch(next.wrapping_add(index * SQUARE + line * 2 * LANES));
            // SAFETY: a square has sixteen pairs for each of these vectors.
            *vector = unsafe { T::load(square.as_ptr().add(line * 2 * LANES)) };
        }
        for (vector, out) in S::transpose_shorts(vectors).into_iter().zip(out.chunks_exact_mut(LANES)) {
            vector.write(out);
        }
    }
}

/// The type that the pool holds.
pub(super) trait Stored {
    /// # Safety
    /// Sixteen pairs are readable at `p`.
    unsafe fn load<S: Ints>(p: *const Self) -> S;
}

impl Stored for i16 {
    #[inline(always)]
    unsafe fn load<S: Ints>(p: *const Self) -> S {
        // SAFETY: the caller's promise.
        unsafe { S::load(p.cast()) }
    }
}

impl Stored for i8 {
    #[inline(always)]
    unsafe fn load<S: Ints>(p: *const Self) -> S {
        // SAFETY: the caller's promise.
        unsafe { S::load_byte_pairs(p) }
    }
}
