//! Weights, repacked so that a kernel reads them front to back with one output in each lane.
//!
//! A *panel* is sixteen outputs. It holds, for each pair of inputs in turn:
//!
//! | type | 32-bit words |
//! |---|---|
//! | bfloat16 | 16: each output's two weights |
//! | float16 | 16: all outputs' first weights, then their second |
//! | float32 | 32: all outputs' first weights, then their second |

use std::io;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use anyhow::Result;

use super::memory::{Arena, Promise, Region};
use super::packer::Packer;
use super::simd::LANES;
use crate::{Dtype, Tensor};

/// Matrices are padded with zeros to a multiple of this many panels, the widest that a kernel takes.
pub(super) const PANEL_GROUP: usize = 4;

/// Until a [`Packer`] has filled `packed`, kernels pack what they need from `source` as they go. The
/// results are the same.
pub struct Matrix {
    pub(super) shape: Shape,
    packed: Arc<OnceLock<Region>>,
    source: Arc<[Box<dyn Tensor + Send>]>,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) dtype: Dtype,
    pub(super) outputs: usize,
    pub(super) inputs: usize,
}

impl Matrix {
    pub(super) fn new(parts: &[&dyn Tensor], arena: &mut Arena, packer: &mut Packer) -> Result<Self> {
        let (dtype, (outputs, inputs)) = (parts[0].dtype(), crate::tensor::stacked_shape(parts)?);
        if dtype.is_quantised() || parts.iter().any(|part| part.dtype() != dtype) {
            let wide: Vec<_> = parts.iter().map(|part| Widened(*part)).collect();
            return Self::new(&Vec::from_iter(wide.iter().map(|part| part as &dyn Tensor)), arena, packer);
        }
        let shape = Shape { dtype, outputs, inputs };
        let panels = shape.outputs.div_ceil(LANES).next_multiple_of(PANEL_GROUP);
        let mut region = arena.allocate(panels * shape.panel_words())?;

        let Some(source) = parts.iter().map(|part| part.share()).collect::<Option<Arc<[_]>>>() else {
            shape.pack(parts, 0, &mut Vec::new(), region.words_mut())?;
            return Ok(Self { shape, packed: Arc::new(region.into()), source: Arc::new([]) });
        };
        let matrix = Self { shape, packed: Arc::default(), source: source.clone() };
        let (packed, promise) = (matrix.packed.clone(), Promise::new(size_of_val(region.words())));
        packer.later(move || {
            shape.pack(&source, 0, &mut Vec::new(), region.words_mut())?;
            packed.get_or_init(|| region);
            drop(promise);
            Ok(())
        })?;
        Ok(matrix)
    }

    /// All panels, once they are there.
    pub(super) fn packed(&self) -> Option<&[u32]> {
        self.packed.get().map(Region::words)
    }

    /// Fills `out` with panels from the source, from `first` on. `rows` is working space.
    pub(super) fn pack(&self, first: usize, rows: &mut Vec<u8>, out: &mut [u32]) -> io::Result<()> {
        self.shape.pack(&self.source, first, rows, out)
    }

    /// Widens the weights of one output.
    pub(super) fn row(&self, output: usize, out: &mut [f32]) -> io::Result<()> {
        let Shape { dtype, outputs, inputs } = self.shape;
        assert!(output < outputs && out.len() == inputs);
        let Some(packed) = self.packed() else {
            let mut row = vec![0; inputs * dtype.bytes()];
            read_stacked(&self.source, output, row.len(), &mut row)?;
            out.iter_mut()
                .zip(row.chunks(dtype.bytes()))
                .for_each(|(value, bytes)| *value = dtype.widen(bytes));
            return Ok(());
        };
        let panel: &[u8] = bytemuck::cast_slice(&packed[output / LANES * self.shape.panel_words()..]);
        let lane = output % LANES;
        for (input, value) in out.iter_mut().enumerate() {
            let index = match dtype {
                Dtype::Bf16 => (input / 2 * LANES + lane) * 2 + input % 2,
                _ => input * LANES + lane,
            };
            *value = dtype.widen(&panel[index * dtype.bytes()..]);
        }
        Ok(())
    }
}

impl Shape {
    pub(super) fn panel_words(self) -> usize {
        self.inputs.div_ceil(2) * LANES * self.dtype.bytes() / 2
    }

    fn pack(
        self,
        parts: &[impl Deref<Target: Tensor>],
        first: usize,
        rows: &mut Vec<u8>,
        out: &mut [u32],
    ) -> io::Result<()> {
        let row_bytes = self.inputs * self.dtype.bytes();
        rows.resize(LANES * row_bytes, 0);
        for (panel, out) in (first..).zip(out.chunks_exact_mut(self.panel_words())) {
            read_stacked(parts, panel * LANES, row_bytes, rows)?;
            // Where the inputs are odd in number, this leaves the last pair's second weights zero.
            let last_pair = out.len() - self.panel_words() / self.inputs.div_ceil(2);
            out[last_pair..].fill(0);
            match self.dtype {
                Dtype::F16 => interleave::<2>(rows, bytemuck::cast_slice_mut(out)),
                _ => interleave::<4>(rows, bytemuck::cast_slice_mut(out)),
            }
        }
        Ok(())
    }
}

/// Fills `out` with the rows from `first` on of the stacked `parts`, and zeros past their end.
fn read_stacked(
    parts: &[impl Deref<Target: Tensor>],
    mut first: usize,
    row_bytes: usize,
    mut out: &mut [u8],
) -> io::Result<()> {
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

struct Widened<'a>(&'a dyn Tensor);

impl Tensor for Widened<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }
    fn shape(&self) -> (usize, usize) {
        self.0.shape()
    }
    fn read(&self, first_row: usize, out: &mut [u8]) -> io::Result<()> {
        let (dtype, mut values) = (self.0.dtype(), vec![0.0; out.len() / 4]);
        let mut stored = vec![0; values.len() / dtype.block_values() * dtype.bytes()];
        self.0.read(first_row, &mut stored)?;
        dtype.widen_row(&stored, &mut values);
        Dtype::F32.narrow_row(&values, out);
        Ok(())
    }
}
