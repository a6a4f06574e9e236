//! Weights, repacked so that a kernel reads them front to back with one output in each lane.
//!
//! A *panel* is sixteen outputs. It holds, for each pair of inputs in turn:
//!
//! | type | 32-bit words |
//! |---|---|
//! | bfloat16 | 16: each output's two weights |
//! | float16 | 16: all outputs' first weights, then their second |
//! | float32 | 32: all outputs' first weights, then their second |

use std::sync::Mutex;

use anyhow::{Result, ensure};

use super::memory::{Arena, Region};
use super::pool::Pool;
use super::simd::LANES;
use crate::{Dtype, Tensor};

/// Matrices are padded with zeros to a multiple of this many panels, the widest that a kernel takes.
pub(super) const PANEL_GROUP: usize = 4;

pub struct Matrix {
    pub(super) dtype: Dtype,
    pub(super) outputs: usize,
    pub(super) inputs: usize,
    pub(super) data: Region,
}

impl Matrix {
    pub(super) fn pack(parts: &[&dyn Tensor], arena: &mut Arena, pool: &mut Pool) -> Result<Self> {
        let (dtype, inputs) = (parts[0].dtype(), parts[0].shape().1);
        let alike = parts.iter().all(|part| (part.dtype(), part.shape().1) == (dtype, inputs));
        ensure!(alike, "matrices that are multiplied together differ in type or width");
        let outputs: usize = parts.iter().map(|part| part.shape().0).sum();
        let (panels, words) = (outputs.div_ceil(LANES), panel_words(dtype, inputs));
        let mut data = arena.allocate(panels.next_multiple_of(PANEL_GROUP) * words)?;

        let row_bytes = inputs * dtype.bytes();
        let buffers: Vec<_> = (0..pool.threads()).map(|_| Mutex::new(Vec::new())).collect();
        let failure = Mutex::new(Ok(()));
        pool.each_chunk(&mut data.words_mut()[..panels * words], words, |panel, out, thread| {
            let mut rows = super::lock(&buffers[thread]);
            rows.resize(LANES * row_bytes, 0);
            match read_stacked(parts, panel * LANES, row_bytes, &mut rows) {
                Ok(()) if dtype == Dtype::F16 => interleave::<2>(&rows, bytemuck::cast_slice_mut(out)),
                Ok(()) => interleave::<4>(&rows, bytemuck::cast_slice_mut(out)),
                failed => *super::lock(&failure) = failed,
            }
        });
        std::mem::replace(&mut *super::lock(&failure), Ok(()))?;
        Ok(Self { dtype, outputs, inputs, data })
    }

    /// Widens the weights of one output.
    pub(super) fn row(&self, output: usize, out: &mut [f32]) {
        assert!(output < self.outputs && out.len() == self.inputs);
        let words = panel_words(self.dtype, self.inputs);
        let panel: &[u8] = bytemuck::cast_slice(&self.data.words()[output / LANES * words..][..words]);
        let lane = output % LANES;
        for (input, value) in out.iter_mut().enumerate() {
            let index = match self.dtype {
                Dtype::Bf16 => (input / 2 * LANES + lane) * 2 + input % 2,
                Dtype::F16 | Dtype::F32 => input * LANES + lane,
            };
            *value = self.dtype.widen(&panel[index * self.dtype.bytes()..]);
        }
    }
}

pub(super) fn panel_words(dtype: Dtype, inputs: usize) -> usize {
    inputs.div_ceil(2) * LANES * dtype.bytes() / 2
}

/// Fills `out` with the rows from `first` on of the stacked `parts`, and zeros past their end.
fn read_stacked(
    parts: &[&dyn Tensor],
    mut first: usize,
    row_bytes: usize,
    mut out: &mut [u8],
) -> std::io::Result<()> {
    for part in parts {
        let rows = part.shape().0;
        let bytes = (rows.saturating_sub(first) * row_bytes).min(out.len());
        let (filled, rest) = out.split_at_mut(bytes);
        if bytes > 0 {
            part.read(first, filled)?;
        }
        (first, out) = (first.saturating_sub(rows), rest);
    }
    out.fill(0);
    Ok(())
}

/// Transposes sixteen rows of `UNIT`-byte pieces. A row may end in half a piece.
fn interleave<const UNIT: usize>(rows: &[u8], out: &mut [u8]) {
    /// Pieces taken from a row at a time: what they scatter over stays in the first-level cache.
    const RUN: usize = 64;
    let row_bytes = rows.len() / LANES;
    let columns = out.as_chunks_mut::<UNIT>().0.as_chunks_mut::<LANES>().0;
    for (run, columns) in columns.chunks_mut(RUN).enumerate() {
        for (lane, row) in rows.chunks_exact(row_bytes).enumerate().take(LANES) {
            let (pieces, half) = row[run * RUN * UNIT..].as_chunks::<UNIT>();
            for (column, piece) in columns.iter_mut().zip(pieces) {
                column[lane] = *piece;
            }
            if let Some(column) = columns.get_mut(pieces.len()) {
                column[lane][..half.len()].copy_from_slice(half);
            }
        }
    }
}
