//! Attention on tensor cores: the shapes of block that `source/flash.cu` is compiled for.

use super::driver::Info;

/// The size of one key or value.
pub(super) fn line_bytes(head_dim: usize, eight_bit: bool) -> usize {
    if eight_bit { head_dim } else { 2 * head_dim }
}

/// The parameters of `Flash` in the kernels' source.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) name: &'static str,
    warps: usize,
    /// Sets of 16 queries for each warp.
    sets: usize,
    keys: usize,
    stages: usize,
    warpgroups: bool,
    /// The compiler leaves registers for this many blocks on a multiprocessor.
    min_blocks: usize,
}

impl Shape {
    /// For sequences with few new tokens, which are bound by memory.
    pub(super) fn narrow(head_dim: usize, eight_bit: bool) -> Self {
        let (keys, stages) = match line_bytes(head_dim, eight_bit) {
            ..=128 => (32, 3),
            129..=256 => (32, 2),
            _ => (16, 2),
        };
        Self { name: "attend_narrow", warps: 1, sets: 1, keys, stages, warpgroups: false, min_blocks: 1 }
    }

    /// The same, when there are few tiles. Each then needs more copies under way to keep memory busy.
    pub(super) fn deep(head_dim: usize, eight_bit: bool) -> Self {
        Self { name: "attend_deep", stages: 4, ..Self::narrow(head_dim, eight_bit) }
    }

    /// For prompts, which are bound by arithmetic. A head's sums must fit the registers beside the scores.
    pub(super) fn wide(info: &Info, head_dim: usize, eight_bit: bool) -> Self {
        let warpgroups = info.hopper && !eight_bit && head_dim.is_multiple_of(64);
        let (warps, sets, keys, min_blocks) = match (warpgroups, head_dim) {
            (true, ..=128) => (8, 1, 64, 2),
            (true, _) => (8, 1, 64, 1),
            (false, ..=128) => (4, 2, 32, 1),
            (false, _) => (4, 1, 32, 1),
        };
        Self { name: "attend_wide", warps, sets, keys, stages: 2, warpgroups, min_blocks }
    }

    pub(super) fn threads(self) -> usize {
        32 * self.warps
    }

    pub(super) fn queries(self) -> usize {
        16 * self.sets * self.warps
    }

    /// Queries and lines lie in panels that are 128 bytes wide.
    pub(super) fn shared_bytes(self, head_dim: usize, eight_bit: bool) -> usize {
        let query = (2 * head_dim).next_multiple_of(128);
        let line = if eight_bit { head_dim.next_multiple_of(128) + size_of::<f32>() } else { query };
        self.queries() * query + self.stages * 2 * self.keys * line
    }

    /// The line of source that makes the kernel.
    pub(super) fn instance(self) -> String {
        let Self { name, warps, sets, keys, stages, warpgroups, min_blocks } = self;
        format!("\nFLASH({name}, {warps}, {sets}, {keys}, {stages}, {warpgroups}, {min_blocks})\n")
    }
}
