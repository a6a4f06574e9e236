//! The KV pool, and the division of a batch's attention into tiles.
//!
//! A sequence with many new tokens is bound by arithmetic and gets wide tiles. One with few is bound by
//! memory and gets narrow ones, with its keys split so that every multiprocessor has some to read.

use anyhow::{Context, Result, ensure};

use super::driver::{Handle, Info, Kernel};
use super::program::{self, Program};
use super::queue::{Owned, Queue};
use super::transfer::{Feed, Scratch};
use super::{Gpu, ROW_THREADS, Rows, Variant, padded};
use crate::{BLOCK_TOKENS, Batch, Dtype, Focus, KvShape};

const _: () = assert!(BLOCK_TOKENS == 16);

const MAX_HEAD_DIM: usize = 256;
const NARROW_QUERIES: usize = 16;
const NARROW_KEYS: usize = 16;
const NARROW_STAGES: usize = 3;
const WIDE_QUERIES: usize = 128;
/// More would spill registers at a `head_dim` of 128.
const WIDE_KEYS: usize = 48;
const WIDE_STAGES: usize = 2;
const WARP_QUERIES: usize = 4;
const MERGE_THREADS: usize = 256;
/// Narrow tiles that a multiprocessor runs at once.
const RESIDENT_TILES: usize = 7;
const MIN_SPLIT_KEYS: usize = 32;

/// A head's sums must fit the registers.
fn on_tensor_cores(info: &Info, head_dim: usize) -> bool {
    info.tensor_cores && head_dim <= 128
}

pub(super) fn source(info: &Info, narrow: Dtype, head_dim: usize, eight_bit: bool) -> String {
    let constants = [
        ("TENSOR_CORES", on_tensor_cores(info, head_dim).into()),
        ("HEAD_DIM", head_dim),
        ("EIGHT_BIT", eight_bit.into()),
        ("ROW_THREADS", ROW_THREADS),
        ("NARROW_QUERIES", NARROW_QUERIES),
        ("NARROW_KEYS", NARROW_KEYS),
        ("NARROW_STAGES", NARROW_STAGES),
        ("WIDE_QUERIES", WIDE_QUERIES),
        ("WIDE_KEYS", WIDE_KEYS),
        ("WIDE_STAGES", WIDE_STAGES),
        ("WARP_QUERIES", WARP_QUERIES),
        ("MERGE_THREADS", MERGE_THREADS),
    ];
    program::source(info, narrow, &constants, &[("attention.cu", include_str!("source/attention.cu"))])
}

/// The kernels for heads of one size.
#[derive(Clone, Copy)]
struct Kernels {
    rope_and_store: Kernel,
    portable: Kernel,
    merge: Kernel,
    /// For narrow tiles, and for wide ones.
    tensor: Option<[Kernel; 2]>,
}

impl Kernels {
    fn find(queue: &Queue, program: &Program, head_dim: usize) -> Result<Self> {
        let info = queue.driver().info();
        let shared = |queries: usize, keys: usize| (queries + 2 * keys) * (2 * head_dim + 16);
        let tensor = || {
            anyhow::Ok([
                program.kernel(
                    queue,
                    "attend_narrow",
                    32,
                    shared(NARROW_QUERIES, NARROW_STAGES * NARROW_KEYS),
                )?,
                program.kernel(queue, "attend_wide", 128, shared(WIDE_QUERIES, WIDE_STAGES * WIDE_KEYS))?,
            ])
        };
        Ok(Self {
            rope_and_store: program.kernel(queue, "rope_and_store", ROW_THREADS, 0)?,
            portable: program.kernel(queue, "attend", info.warp, 0)?,
            merge: program.kernel(queue, "merge_attention", MERGE_THREADS, 0)?,
            tensor: on_tensor_cores(info, head_dim).then(tensor).transpose()?,
        })
    }
}

pub struct KvPool {
    shape: KvShape,
    kernels: Kernels,
    data: Owned,
    layer_bytes: usize,
}

impl KvPool {
    fn layer(&self, layer: usize) -> Handle {
        assert!(layer < self.shape.layers);
        self.data.handle + (layer * self.layer_bytes) as u64
    }

    /// Query heads to a KV head.
    fn group(&self, qkv: &Rows) -> usize {
        qkv.width / (self.shape.kv_heads * self.shape.head_dim) - 2
    }
}

/// As in `attention.cu`.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Tile {
    row: u32,
    position: u32,
    table: u32,
    first_query: u32,
    queries: u32,
    first_key: u32,
    end_key: u32,
    slot: u32,
    parts: u32,
}

#[derive(Default)]
struct Tiles {
    /// With the next, padded with empty tiles to a length that the keys do not affect, so that one
    /// graph serves every step with as many sequences.
    narrow: Vec<Tile>,
    /// The first part of each tile that was split.
    split: Vec<Tile>,
    wide: Vec<Tile>,
    whole: Vec<Tile>,
}

impl Tiles {
    /// Splits narrow tiles into at most `target` parts in all, since one more would run alone.
    fn plan(&mut self, batch: &Batch, group: usize, target: usize) {
        [&mut self.narrow, &mut self.split, &mut self.wide, &mut self.whole].into_iter().for_each(Vec::clear);
        for span in &batch.spans {
            let queries = span.rows.len() * group;
            let (list, height) = if queries < WIDE_QUERIES {
                (&mut self.whole, NARROW_QUERIES)
            } else {
                (&mut self.wide, WIDE_QUERIES)
            };
            list.extend((0..queries).step_by(height).map(|first| {
                let end = queries.min(first + height);
                Tile {
                    row: span.rows.start as u32,
                    position: span.position as u32,
                    table: span.table as u32,
                    first_query: first as u32,
                    queries: (end - first) as u32,
                    end_key: (span.position + end.div_ceil(group)) as u32,
                    parts: 1,
                    ..Tile::default()
                }
            }));
        }

        let keys: usize = self.whole.iter().map(|tile| tile.end_key as usize).sum();
        let (most, mut slots) = (keys.div_ceil(target).max(MIN_SPLIT_KEYS), 0);
        for tile in &self.whole {
            let pages = tile.end_key.div_ceil(BLOCK_TOKENS as u32);
            let parts = (tile.end_key as usize / most).max(1) as u32;
            let bound = |part: u32| {
                (u64::from(pages) * u64::from(part) / u64::from(parts)) as u32 * BLOCK_TOKENS as u32
            };
            self.narrow.extend((0..parts).map(|part| Tile {
                first_key: bound(part),
                end_key: bound(part + 1).min(tile.end_key),
                slot: slots + part,
                parts,
                ..*tile
            }));
            if parts > 1 {
                self.split.push(Tile { slot: slots, parts, ..*tile });
                slots += parts;
            }
        }
        // The longest start first, so that the last to end are short.
        for list in [&mut self.narrow, &mut self.wide] {
            list.sort_unstable_by_key(|tile| std::cmp::Reverse(tile.end_key - tile.first_key));
        }
        if !self.whole.is_empty() {
            self.narrow.resize(padded(self.whole.len()) + target, Tile::default());
            self.split.resize(padded(self.whole.len()).min(target), Tile::default());
        }
    }
}

#[derive(Default)]
pub(super) struct Attention {
    /// By the size of a head, and whether it is stored in eight bits.
    programs: Vec<((usize, bool), Program, Kernels)>,
    tiles: Tiles,
    feed: Feed,
    partials: Scratch,
    /// The group and the KV heads that this step's tiles were planned for, and where their lists are.
    pub(super) planned: Option<([usize; 2], [Handle; 3])>,
}

impl Gpu {
    pub(super) fn new_kv_pool(&mut self, shape: KvShape, blocks: usize) -> Result<KvPool> {
        let KvShape { head_dim, eight_bit, .. } = shape;
        ensure!(
            head_dim.is_multiple_of(16) && head_dim <= MAX_HEAD_DIM,
            "a GPU needs a `head_dim` that is a multiple of 16, up to {MAX_HEAD_DIM}; this one is {head_dim}"
        );
        let kernels = match self.attention.programs.iter().find(|(kind, ..)| *kind == (head_dim, eight_bit)) {
            Some((.., kernels)) => *kernels,
            None => {
                let program = Program::build(
                    &self.queue,
                    &source(self.queue.driver().info(), self.narrow, head_dim, eight_bit),
                )?;
                let kernels = Kernels::find(&self.queue, &program, head_dim)?;
                self.attention.programs.push(((head_dim, eight_bit), program, kernels));
                kernels
            }
        };
        let tokens = blocks.checked_mul(BLOCK_TOKENS).filter(|tokens| i32::try_from(*tokens).is_ok());
        let bytes = tokens.and_then(|tokens| tokens.checked_mul(shape.bytes_per_token()));
        let bytes = bytes.context("the KV pool is too large")?;
        let data = self.queue.allocate(bytes).context("there is no room for the KV pool")?;
        Ok(KvPool { shape, kernels, data, layer_bytes: bytes / shape.layers })
    }

    pub(super) fn store(&mut self, qkv: &Rows, rotations: &Rows, kv: &KvPool, layer: usize) {
        assert_eq!(rotations.width, kv.shape.head_dim);
        let (group, kv_heads) = (kv.group(qkv) as u64, kv.shape.kv_heads as u64);
        let arguments = [qkv.view(), rotations.view(), self.step.slots, group, kv_heads, kv.layer(layer)];
        self.queue.launch(
            kv.kernels.rope_and_store,
            [qkv.padded(), (qkv.width / 16).div_ceil(ROW_THREADS)],
            &arguments,
        );
    }

    pub(super) fn attend(
        &mut self,
        qkv: &Rows,
        batch: &Batch,
        kv: &KvPool,
        layer: usize,
        focus: Focus,
        out: &Rows,
    ) -> Result<()> {
        let (KvShape { kv_heads, head_dim, .. }, group) = (kv.shape, kv.group(qkv));
        assert_eq!(out.width, group * kv_heads * head_dim);
        let (queue, Attention { tiles, feed, partials, planned, .. }) =
            (&mut self.queue, &mut self.attention);
        let target = (RESIDENT_TILES * queue.driver().info().multiprocessors / kv_heads).max(1);
        let partials = partials
            .reserve(queue, target * kv_heads * NARROW_QUERIES * (head_dim + 8) * size_of::<f32>())?;
        let [narrow, wide, split] = match *planned {
            Some((heads, lists)) if heads == [group, kv_heads] => lists,
            _ => {
                if planned.is_some() {
                    queue.flush()?;
                }
                tiles.plan(batch, group, target);
                feed.words.clear();
                let offsets = [&tiles.narrow, &tiles.wide, &tiles.split].map(|list| {
                    let offset = feed.words.len();
                    feed.words.extend_from_slice(bytemuck::cast_slice(list));
                    offset
                });
                planned.insert(([group, kv_heads], feed.send(queue, offsets)?)).1
            }
        };

        let (tensor, heads) = (
            kv.kernels.tensor.filter(|_| queue.variant != Variant::Portable),
            [group as u64, kv_heads as u64],
        );
        // Every layer has the same tiles: the kernels skip the keys that a window hides.
        let (window, scale) = focus.resolve(head_dim);
        let focus = u64::from(scale.to_bits()) << 32 | window.min(i32::MAX as usize) as u64;
        for (kind, list, count, height) in
            [(1, wide, tiles.wide.len(), WIDE_QUERIES), (0, narrow, tiles.narrow.len(), NARROW_QUERIES)]
        {
            let (kernel, warps) =
                tensor.map_or((kv.kernels.portable, height / WARP_QUERIES), |kernels| (kernels[kind], 1));
            let arguments = [
                qkv.view(),
                list,
                self.step.blocks,
                kv.layer(layer),
                heads[0],
                heads[1],
                partials,
                out.view(),
                focus,
            ];
            queue.launch(kernel, [count * kv_heads, warps], &arguments);
        }
        queue.launch(
            kv.kernels.merge,
            [tiles.split.len() * kv_heads, 1],
            &[split, heads[0], heads[1], partials, out.view()],
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_give_each_query_its_keys_once_within_the_room_that_is_reserved() {
        let (mut rng, mut tiles) = (fastrand::Rng::with_seed(1), Tiles::default());
        for _ in 0..300 {
            let (group, target, mut batch) = (rng.usize(1..20), rng.usize(1..200), Batch::default());
            for _ in 0..rng.usize(1..30) {
                let (rows, longest) = (if rng.bool() { 1 } else { rng.usize(1..60) }, 1 << rng.u32(..13));
                batch.push(&vec![0; rows], rng.usize(..longest), &[0; 300], 0);
            }
            tiles.plan(&batch, group, target);
            let mut keys = vec![0; batch.tokens.len() * group];
            for tile in tiles.narrow.iter().chain(&tiles.wide) {
                assert!(tile.first_key % 16 == 0 && (tile.parts < 2 || (tile.slot as usize) < target));
                for query in tile.first_query..tile.first_query + tile.queries {
                    let end = tile.end_key.min(tile.position + query / group as u32 + 1);
                    keys[tile.row as usize * group + query as usize] +=
                        end.saturating_sub(tile.first_key) as usize;
                }
            }
            assert!(keys.iter().enumerate().all(|(query, keys)| *keys == batch.locate(query / group).0 + 1));
            let parts = tiles.narrow.iter().filter(|tile| tile.parts > 1).count();
            assert_eq!(tiles.split.iter().map(|tile| tile.parts as usize).sum::<usize>(), parts);
        }
    }
}
