//! The KV pool, and the division of a batch's attention into tiles.
//!
//! A sequence with many new tokens is bound by arithmetic and gets wide tiles. One with few is bound by
//! memory and gets narrow ones, with its keys split so that every multiprocessor has some to read.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::driver::{Handle, Info, Kernel};
use super::flash::{Shape, line_bytes};
use super::program::{self, Program};
use super::queue::{Owned, Queue};
use super::transfer::{Feed, Pieces, Scratch};
use super::{Gpu, ROW_THREADS, Rows, Variant, padded};
use crate::{AttentionParams, BLOCK_TOKENS, Batch, Dtype, KvShape};

const _: () = assert!(BLOCK_TOKENS == 16);

const MAX_HEAD_DIM: usize = 768;
/// The sums of a larger head do not fit the registers of the kernels on tensor cores.
const MAX_FLASH_HEAD_DIM: usize = 256;
/// One word for each lane of a team.
const MAX_ROTARY_DIM: usize = 256;
const NARROW_QUERIES: usize = 16;
/// A sequence with this many queries gets wide tiles.
const MIN_WIDE_QUERIES: usize = 128;
const WARP_QUERIES: usize = 4;
const MERGE_THREADS: usize = 256;
/// Lanes that share the parts of the same four values.
const MERGE_TEAM: usize = 8;
/// Keys are split until each multiprocessor has this many narrow tiles, if there are no tensor cores.
const PORTABLE_RESIDENT_TILES: usize = 7;
const MIN_SPLIT_KEYS: usize = 32;

fn flash_shapes(info: &Info, head_dim: usize, eight_bit: bool) -> [Shape; 3] {
    [
        Shape::narrow(head_dim, eight_bit),
        Shape::deep(head_dim, eight_bit),
        Shape::wide(info, head_dim, eight_bit),
    ]
}

/// What the kernels for a pool depend on.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Lines {
    /// The size of a value.
    pub(super) head_dim: usize,
    /// In a latent pool, the size of a rotary key. Otherwise zero.
    pub(super) rotary_dim: usize,
    pub(super) eight_bit: bool,
}

impl Lines {
    fn of(shape: KvShape) -> Result<Self> {
        let head_dim = shape.value_dim();
        let rotary_dim = shape.query_dim() - head_dim;
        ensure!(
            head_dim.is_multiple_of(16) && head_dim <= MAX_HEAD_DIM,
            "a GPU needs a `head_dim` that is a multiple of 16, up to {MAX_HEAD_DIM}; this one is {head_dim}"
        );
        ensure!(
            rotary_dim.is_multiple_of(16) && rotary_dim <= head_dim.min(MAX_ROTARY_DIM),
            "a GPU needs a rotary key whose size is a multiple of 16, up to the latent's or {MAX_ROTARY_DIM}; this \
             one is {rotary_dim}"
        );
        Ok(Self { head_dim, rotary_dim, eight_bit: shape.eight_bit })
    }

    fn has_flash(self, info: &Info) -> bool {
        info.tensor_cores && self.head_dim <= MAX_FLASH_HEAD_DIM && self.rotary_dim == 0
    }
}

pub(super) fn source(info: &Info, narrow: Dtype, lines: Lines) -> String {
    let Lines { head_dim, rotary_dim, eight_bit } = lines;
    let constants = [
        ("HEAD_DIM", head_dim),
        ("ROTARY_DIM", rotary_dim),
        ("EIGHT_BIT", eight_bit.into()),
        ("ROW_THREADS", ROW_THREADS),
        ("NARROW_QUERIES", NARROW_QUERIES),
        ("WARP_QUERIES", WARP_QUERIES),
        ("MERGE_THREADS", MERGE_THREADS),
        ("MERGE_TEAM", MERGE_TEAM),
    ];
    let kernels = flash_shapes(info, head_dim, eight_bit).map(Shape::instance).concat();
    let mut files = vec![("attention.cu", include_str!("source/attention.cu"))];
    if rotary_dim > 0 {
        files.push(("latent.cu", include_str!("source/latent.cu")));
    }
    if lines.has_flash(info) {
        files.extend([("flash.cu", include_str!("source/flash.cu")), ("shapes", &kernels)]);
    }
    program::source(info, narrow, &constants, &files)
}

/// The kernels for heads of one size.
#[derive(Clone, Copy)]
struct Kernels {
    /// The way into the pool.
    store: Kernel,
    portable: Kernel,
    merge: Kernel,
    tensor: Option<FlashKernels>,
    wide_queries: usize,
    /// Keys are split until each multiprocessor has this many narrow tiles.
    resident_tiles: usize,
}

/// The kernels on tensor cores, one for each [`Shape`].
#[derive(Clone, Copy)]
struct FlashKernels {
    narrow: Kernel,
    deep: Kernel,
    wide: Kernel,
}

impl FlashKernels {
    /// The kernel for this many blocks of narrow tiles.
    fn for_narrow_tiles(&self, info: &Info, blocks: usize) -> Kernel {
        let resident = blocks.div_ceil(info.multiprocessors).max(1);
        let all_fit = resident <= program::fitting_blocks(info, self.deep.shared_bytes as usize);
        program::spread(info, if all_fit { self.deep } else { self.narrow }, resident)
    }
}

impl Kernels {
    fn find(queue: &Queue, program: &Program, lines: Lines) -> Result<Self> {
        let Lines { head_dim, rotary_dim, eight_bit } = lines;
        let info = queue.driver().info();
        let [narrow, deep, wide] = flash_shapes(info, head_dim, eight_bit);
        let find = |shape: Shape| {
            let shared_bytes = shape.shared_bytes(head_dim, eight_bit);
            program.spreadable_kernel(queue, shape.name, shape.threads(), shared_bytes)
        };
        let mut tensor = None;
        let mut resident_tiles = PORTABLE_RESIDENT_TILES;
        if lines.has_flash(info) {
            tensor = Some(FlashKernels { narrow: find(narrow)?, deep: find(deep)?, wide: find(wide)? });
            // A short line is more work for each byte, so it takes more warps to keep memory busy.
            resident_tiles = if line_bytes(head_dim, eight_bit) <= 128 { 4 } else { 2 };
        }
        let store = if rotary_dim > 0 { "store_latent" } else { "rope_and_store" };
        Ok(Self {
            store: program.kernel(queue, store, ROW_THREADS, 0)?,
            portable: program.cached_kernel(queue, "attend", info.warp)?,
            merge: program.kernel(queue, "merge_attention", MERGE_THREADS, 0)?,
            tensor,
            wide_queries: wide.queries(),
            resident_tiles,
        })
    }
}

/// The keys and values of all layers on the device, with the kernels for their shape.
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

    /// Each layer's part of a block.
    pub(super) fn block(&self, block: u32) -> Pieces {
        let count = self.shape.layers;
        let len = BLOCK_TOKENS * self.shape.bytes_per_token() / count;
        let offset = block as usize * len;
        assert!(offset < self.layer_bytes);
        Pieces { start: self.data.handle + offset as u64, len, stride: self.layer_bytes, count }
    }

    /// Query heads to a KV head.
    fn group(&self, qkv: &Rows) -> usize {
        (qkv.width - self.shape.row_width(0)) / (self.shape.kv_heads * self.shape.query_dim())
    }
}

/// Some queries of one sequence, against some of its keys. `attention.cu` has the same fields.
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
    horizon: u32,
    slot: u32,
    parts: u32,
}

/// A batch's tiles, sorted by the kernel that computes them.
#[derive(Default)]
struct Tiles {
    /// With the next, padded with empty tiles to one of two lengths, so that a few graphs serve every step with as
    /// many sequences.
    narrow: Vec<Tile>,
    /// The first part of each tile that was split.
    split: Vec<Tile>,
    wide: Vec<Tile>,
    whole: Vec<Tile>,
    /// The narrow tiles that are not padding.
    narrow_in_use: usize,
}

impl Tiles {
    /// Splits narrow tiles into at most `target` parts in all, since one more would run alone.
    fn plan(&mut self, batch: &Batch, group: usize, wide_queries: usize, target: usize, lookahead: usize) {
        [&mut self.narrow, &mut self.split, &mut self.wide, &mut self.whole].into_iter().for_each(Vec::clear);
        for span in &batch.spans {
            let queries = span.rows.len() * group;
            let (list, height) = if queries < MIN_WIDE_QUERIES {
                (&mut self.whole, NARROW_QUERIES)
            } else {
                (&mut self.wide, wide_queries)
            };
            let mut first = 0;
            while first < queries {
                // A tile is causal or bidirectional as a whole.
                let row = span.rows.start + first / group;
                let (end_row, ahead) = match batch.next_bidirectional(row) {
                    Some(run) if run.rows.contains(&row) => (run.rows.end, lookahead.min(run.end)),
                    Some(run) => (run.rows.start, 0),
                    None => (span.rows.end, 0),
                };
                let end = queries.min(first + height).min((end_row - span.rows.start) * group);
                list.push(Tile {
                    row: span.rows.start as u32,
                    position: span.position as u32,
                    table: span.block_table_start as u32,
                    first_query: first as u32,
                    queries: (end - first) as u32,
                    end_key: batch.seen_end(span, span.rows.start + (end - 1) / group, lookahead) as u32,
                    horizon: (span.position + ahead) as u32,
                    parts: 1,
                    ..Tile::default()
                });
                first = end;
            }
        }

        let keys: usize = self.whole.iter().map(|tile| tile.end_key as usize).sum();
        let most = keys.div_ceil(target).max(MIN_SPLIT_KEYS);
        let mut slots = 0;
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
        self.narrow_in_use = self.narrow.len();
        if !self.split.is_empty() {
            self.narrow.resize(padded(self.whole.len()) + target, Tile::default());
            self.split.resize(padded(self.whole.len()).min(target), Tile::default());
        } else if !self.whole.is_empty() {
            self.narrow.resize(padded(self.whole.len()), Tile::default());
        }
    }
}

/// The compiled attention kernels, and the tiles of the current step.
#[derive(Default)]
pub(super) struct Attention {
    programs: Vec<(Lines, Program, Kernels)>,
    /// By the group, the KV heads, the queries of a wide tile, the number of narrow ones to aim for, and the lookahead.
    plans: BTreeMap<[usize; 5], Plan>,
    partials: Scratch,
}

/// The tiles for layers of one shape.
#[derive(Default)]
struct Plan {
    tiles: Tiles,
    feed: Feed,
    /// Where the lists of tiles are, once they have been sent in this step.
    lists: Option<[Handle; 3]>,
}

impl Attention {
    pub(super) fn forget_plans(&mut self) {
        self.plans.values_mut().for_each(|plan| plan.lists = None);
    }
}

impl Gpu {
    pub(super) fn new_kv_pool(&mut self, shape: KvShape, blocks: usize) -> Result<KvPool> {
        let lines = Lines::of(shape)?;
        let kernels = match self.attention.programs.iter().find(|(known, ..)| *known == lines) {
            Some((.., kernels)) => *kernels,
            None => {
                let program =
                    Program::build(&self.queue, &source(self.queue.driver().info(), self.narrow, lines))?;
                let kernels = Kernels::find(&self.queue, &program, lines)?;
                self.attention.programs.push((lines, program, kernels));
                kernels
            }
        };
        let tokens = blocks.checked_mul(BLOCK_TOKENS).filter(|tokens| i32::try_from(*tokens).is_ok());
        let bytes = tokens.and_then(|tokens| tokens.checked_mul(shape.bytes_per_token()));
        let bytes = bytes.context("the KV pool is too large")?;
        let data = self.queue.allocate(bytes).context("there is no room for the KV pool")?;
        Ok(KvPool { shape, kernels, data, layer_bytes: bytes / shape.layers })
    }

    /// Without a layer to store in, only the queries are rotated.
    pub(super) fn rotate(&mut self, qkv: &Rows, rotations: &Rows, kv: &KvPool, layer: Option<usize>) {
        assert_eq!((rotations.width, kv.shape.latent_dim), (kv.shape.head_dim, None));
        let group = kv.group(qkv) as u64;
        let kv_heads = kv.shape.kv_heads as u64;
        let slots = self.step.slots[usize::from(kv.shape.windowed)];
        let pages = layer.map_or(0, |layer| kv.layer(layer));
        let arguments = [qkv.view(), rotations.view(), slots, group, kv_heads, pages];
        self.queue.launch(
            kv.kernels.store,
            [qkv.padded(), (qkv.width / 16).div_ceil(ROW_THREADS)],
            &arguments,
        );
    }

    pub(super) fn launch_store_latent(
        &mut self,
        queries: &Rows,
        latents: &Rows,
        rotations: &Rows,
        kv: &KvPool,
        layer: usize,
    ) {
        let shape = kv.shape;
        assert!(shape.latent_dim.is_some() && shape.kv_heads == 1);
        assert_eq!([latents.width, rotations.width], [shape.query_dim(), shape.head_dim]);
        let slots = self.step.slots[usize::from(shape.windowed)];
        let heads = kv.group(queries) as u64;
        let arguments = [queries.view(), latents.view(), rotations.view(), slots, heads, kv.layer(layer)];
        self.queue.launch(kv.kernels.store, [queries.padded(), 1], &arguments);
    }

    #[expect(clippy::too_many_arguments)]
    pub(super) fn attend(
        &mut self,
        qkv: &Rows,
        batch: &Batch,
        kv: &KvPool,
        layer: usize,
        attention_params: AttentionParams,
        sinks: Option<&Rows>,
        out: &Rows,
    ) -> Result<()> {
        let kv_heads = kv.shape.kv_heads;
        let head_dim = kv.shape.value_dim();
        let group = kv.group(qkv);
        assert_eq!(out.width, group * kv_heads * head_dim);
        let queue = &mut self.queue;
        let Attention { plans, partials, .. } = &mut self.attention;
        let Kernels { wide_queries, resident_tiles, .. } = kv.kernels;
        let target = (resident_tiles * queue.driver().info().multiprocessors / kv_heads).max(1);
        let partials = partials
            .reserve(queue, target * kv_heads * NARROW_QUERIES * (head_dim + 8) * size_of::<f32>())?;
        let lookahead = attention_params.lookahead;
        let Plan { tiles, feed, lists } =
            plans.entry([group, kv_heads, wide_queries, target, lookahead]).or_default();
        let [narrow, wide, split] = match *lists {
            Some(lists) => lists,
            None => {
                tiles.plan(batch, group, wide_queries, target, lookahead);
                feed.words.clear();
                let offsets = [&tiles.narrow, &tiles.wide, &tiles.split].map(|list| {
                    let offset = feed.words.len();
                    feed.words.extend_from_slice(bytemuck::cast_slice(list));
                    offset
                });
                *lists.insert(feed.send(queue, offsets)?)
            }
        };

        let tensor = kv.kernels.tensor.filter(|_| queue.variant != Variant::Portable);
        let heads = [group as u64, kv_heads as u64];
        let sinks = sinks.map_or(0, |sinks| sinks.memory.handle);
        // Every layer has the same tiles: the kernels skip the keys that a window hides.
        let (window, scale) = attention_params.resolve(kv.shape.query_dim());
        let attention_params = u64::from(scale.to_bits()) << 32 | window.min(i32::MAX as usize) as u64;
        let info = queue.driver().info();
        let for_narrow = tensor.map(|kernels| kernels.for_narrow_tiles(info, tiles.narrow_in_use * kv_heads));
        for (flash, list, count, height) in [
            (tensor.map(|kernels| kernels.wide), wide, tiles.wide.len(), wide_queries),
            (for_narrow, narrow, tiles.narrow.len(), NARROW_QUERIES),
        ] {
            let (kernel, warps) =
                flash.map_or((kv.kernels.portable, height / WARP_QUERIES), |kernel| (kernel, 1));
            let arguments = [
                qkv.view(),
                list,
                self.step.blocks[usize::from(kv.shape.windowed)],
                kv.layer(layer),
                heads[0],
                heads[1],
                partials,
                out.view(),
                attention_params,
                sinks,
            ];
            queue.launch(kernel, [count * kv_heads, warps], &arguments);
        }
        queue.launch(
            kv.kernels.merge,
            [
                tiles.split.len() * kv_heads,
                (group.min(NARROW_QUERIES) * head_dim / 4).div_ceil(MERGE_THREADS / MERGE_TEAM),
            ],
            &[split, heads[0], heads[1], partials, out.view(), sinks],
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
                let position = rng.usize(..longest);
                batch.push(&vec![0; rows], position, &[0; 300], 0);
                let first = rng.usize(..rows);
                let end = rng.usize(first..=rows);
                if end > first {
                    let start = batch.tokens.len() - rows;
                    let rows = start + first..start + end;
                    batch.bidirectional.push(crate::Bidirectional { rows, end: position + end });
                }
            }
            let lookahead = [0, 5, usize::MAX][rng.usize(..3)];
            tiles.plan(&batch, group, 64 << rng.u32(..2), target, lookahead);
            let mut keys = vec![0; batch.tokens.len() * group];
            for tile in tiles.narrow.iter().chain(&tiles.wide) {
                assert!(tile.first_key % 16 == 0 && (tile.parts < 2 || (tile.slot as usize) < target));
                for query in tile.first_query..tile.first_query + tile.queries {
                    let end = tile.end_key.min(tile.horizon + query / group as u32 + 1);
                    keys[tile.row as usize * group + query as usize] +=
                        end.saturating_sub(tile.first_key) as usize;
                }
            }
            let seen = |row| batch.seen_end(batch.locate(row).1, row, lookahead);
            assert!(keys.iter().enumerate().all(|(query, keys)| *keys == seen(query / group)));
            let parts = tiles.narrow.iter().filter(|tile| tile.parts > 1).count();
            assert_eq!(tiles.split.iter().map(|tile| tile.parts as usize).sum::<usize>(), parts);
        }
    }
}
