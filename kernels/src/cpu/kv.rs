//! The KV pool, and the way into it.
//!
//! A block holds, for each layer and head, a *page*: the keys by dimension, with one token in each
//! lane, then the values by token. Either way attention finds its outputs across the lanes.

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
}

impl Layout {
    pub(super) fn keys_len(self) -> usize {
        self.shape.head_dim * BLOCK_TOKENS
    }

    /// A token's values are padded to whole vectors.
    pub(super) fn value_stride(self) -> usize {
        self.shape.head_dim.next_multiple_of(LANES)
    }

    pub(super) fn page_len(self) -> usize {
        self.keys_len() + self.value_stride() * BLOCK_TOKENS
    }

    pub(super) fn page_start(self, block: u32, layer: usize, head: usize) -> usize {
        ((block as usize * self.shape.layers + layer) * self.shape.kv_heads + head) * self.page_len()
    }
}

impl KvPool {
    pub(super) fn new(shape: KvShape, blocks: usize) -> Result<Self> {
        let layout = Layout { shape };
        let bytes = blocks.checked_mul(layout.page_start(1, 0, 0) * size_of::<u16>());
        Ok(Self { layout, data: memory::map(bytes.context("the KV pool is too large")?)? })
    }

    #[inline(always)]
    pub(super) fn page(&self, block: u32, layer: usize, head: usize) -> &[u16] {
        let halves: &[u16] = bytemuck::cast_slice(&self.data);
        &halves[self.layout.page_start(block, layer, head)..][..self.layout.page_len()]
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
    // One item is the rows of one block, so that no two threads write the same page.
    let starts_block = |row: usize| {
        let (position, _) = batch.locate(row);
        position % BLOCK_TOKENS == 0 || batch.spans.binary_search_by_key(&row, |span| span.rows.start).is_ok()
    };
    pool.run(batch.tokens.len(), |range, _| {
        for first in range.filter(|row| starts_block(*row)) {
            let rest = (first + 1..batch.tokens.len()).take_while(|row| !starts_block(*row));
            for row in std::iter::once(first).chain(rest) {
                let (position, table) = batch.locate(row);
                let start = layout.page_start(table[position / BLOCK_TOKENS], layer, 0);
                // SAFETY: one thread takes all the rows of a block, and a block that is being
                // written belongs to one sequence.
                let (row_values, pages) = unsafe {
                    (rows.slice(row * width, width), halves.slice(start, kv_heads * layout.page_len()))
                };
                store_row(isa, row_values, rotations.row(row), layout, position % BLOCK_TOKENS, pages);
            }
        }
    });
}

vectorised! {
    fn store_row<S>(row: &mut [f32], rotation: &[f32], layout: Layout, slot: usize, pages: &mut [u16]) {
        let KvShape { kv_heads, head_dim, .. } = layout.shape;
        let (rotated, values) = row.split_at_mut(row.len() - kv_heads * head_dim);
        let (cos, sin) = rotation.split_at(head_dim / 2);
        for head in rotated.chunks_exact_mut(head_dim) {
            let (first, second) = head.split_at_mut(head_dim / 2);
            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
        let keys = &rotated[rotated.len() - values.len()..];
        for (head, page) in pages.chunks_exact_mut(layout.page_len()).enumerate() {
            let (key_page, value_page) = page.split_at_mut(layout.keys_len());
            for dim in (0..head_dim).step_by(LANES) {
                let part = head * head_dim + dim..(head + 1) * head_dim;
                let key = S::read(&keys[part.clone()], 0.0).narrow();
                for (lanes, half) in key_page[dim * LANES..].chunks_exact_mut(LANES).zip(key) {
                    lanes[slot] = half;
                }
                let value = S::read(&values[part], 0.0).narrow();
                value_page[slot * layout.value_stride() + dim..][..LANES].copy_from_slice(&value);
            }
        }
    }
}
