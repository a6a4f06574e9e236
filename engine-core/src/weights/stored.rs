//! One tensor, as a device reads it.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::Result;
use roundhouse_kernels::{Dtype, Tensor, widen_fp8};

/// A prime: rows of random weights start at this many different places in one run of numbers.
const RANDOM_STARTS: usize = 65_537;
/// Rounding takes this many values at a time, and a thread has at least as many.
const ROUNDED_AT_ONCE: usize = 1 << 16;

/// A tensor whose values a device reads, row by row, when it loads it.
#[derive(Clone)]
pub(crate) struct StoredTensor {
    pub(super) source: Source,
    pub(super) dtype: Dtype,
    pub(super) shape: (usize, usize),
    /// The scale of each row, if the tensor is float8. It is then read as bfloat16.
    pub(super) scales: Option<Vec<f32>>,
}

/// Where a tensor's bytes come from.
#[derive(Clone)]
pub(super) enum Source {
    File {
        file: Arc<File>,
        offset: u64,
        /// In each run of this many rows, the file has the two halves in turns.
        interleaved: Option<usize>,
    },
    Memory(Vec<u8>),
    Random(Vec<u8>),
}

impl StoredTensor {
    pub(super) fn random(dtype: Dtype, shape: (usize, usize), vector: bool, rng: &mut fastrand::Rng) -> Self {
        let (centre, size) = if vector { (1.0, 0.2) } else { (0.0, (3.0 / shape.1 as f32).sqrt()) };
        let mut bytes = vec![0; (RANDOM_STARTS + shape.1) * dtype.bytes()];
        for out in bytes.chunks_exact_mut(dtype.bytes()) {
            dtype.narrow(centre + size * (2.0 * rng.f32() - 1.0), out);
        }
        Self { source: Source::Random(bytes), dtype, shape, scales: None }
    }

    pub(crate) fn of_values(values: &[f32], columns: usize) -> Self {
        let source = Source::Memory(values.iter().flat_map(|value| value.to_le_bytes()).collect());
        Self { source, dtype: Dtype::F32, shape: (values.len() / columns, columns), scales: None }
    }

    fn bytes_of(&self, values: usize) -> usize {
        values / self.dtype.block_values() * self.dtype.bytes()
    }

    fn read_stored(&self, first_row: usize, row_bytes: usize, out: &mut [u8]) -> io::Result<()> {
        match &self.source {
            Source::File { file, offset, interleaved: None } => {
                file.read_exact_at(out, offset + (first_row * row_bytes) as u64)?;
            }
            Source::File { file, offset, interleaved: Some(run) } => {
                for (row, out) in (first_row..).zip(out.chunks_exact_mut(row_bytes)) {
                    let stored = row / run * run + row % (run / 2) * 2 + row % run / (run / 2);
                    file.read_exact_at(out, offset + (stored * row_bytes) as u64)?;
                }
            }
            Source::Memory(bytes) => out.copy_from_slice(&bytes[first_row * row_bytes..][..out.len()]),
            Source::Random(bytes) => {
                for (row, out) in (first_row..).zip(out.chunks_exact_mut(row_bytes)) {
                    out.copy_from_slice(&bytes[self.bytes_of(row * 7919 % RANDOM_STARTS)..][..row_bytes]);
                }
            }
        }
        Ok(())
    }

    fn widened(&self, first_row: usize, rows: usize) -> io::Result<Vec<f32>> {
        let mut values = vec![0.0; rows * self.shape.1];
        let mut bytes = vec![0; self.bytes_of(values.len())];
        self.read(first_row, &mut bytes)?;
        self.dtype.widen_row(&bytes, &mut values);
        Ok(values)
    }

    pub(crate) fn values(&self) -> Result<Vec<f32>> {
        Ok(self.widened(0, self.shape.0)?)
    }

    /// A copy in a block format. `None` if a row is no whole number of blocks.
    pub(crate) fn rounded(&self, dtype: Dtype) -> Result<Option<Self>> {
        let (rows, columns) = self.shape;
        let Some(row_bytes) = dtype.row_bytes(columns) else { return Ok(None) };
        let mut bytes = vec![0; rows * row_bytes];
        let at_once = ROUNDED_AT_ONCE.div_ceil(columns);
        let share =
            rows.div_ceil(std::thread::available_parallelism().map_or(1, NonZeroUsize::get)).max(at_once);
        let round = |first: usize, out: &mut [u8]| {
            (first..).step_by(at_once).zip(out.chunks_mut(at_once * row_bytes)).try_for_each(
                |(first, out)| {
                    self.widened(first, out.len() / row_bytes).map(|values| dtype.narrow_row(&values, out))
                },
            )
        };
        std::thread::scope(|scope| {
            let shares = (0..).step_by(share).zip(bytes.chunks_mut(share * row_bytes));
            let threads = Vec::from_iter(shares.map(|(first, out)| scope.spawn(move || round(first, out))));
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        Ok(Some(Self { source: Source::Memory(bytes), dtype, shape: self.shape, scales: None }))
    }
}

impl Tensor for StoredTensor {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn share(&self) -> Option<Box<dyn Tensor + Send>> {
        // Made-up weights are there to be timed, so they are packed before the first step; and what is
        // in memory must not stay there twice.
        matches!(self.source, Source::File { .. }).then(|| Box::new(self.clone()) as _)
    }

    fn read(&self, first_row: usize, out: &mut [u8]) -> io::Result<()> {
        let Some(scales) = &self.scales else {
            return self.read_stored(first_row, self.bytes_of(self.shape.1), out);
        };
        let mut codes = vec![0; out.len() / 2];
        self.read_fp8(first_row, &mut codes)?;
        for ((out, codes), scale) in
            out.chunks_mut(2 * self.shape.1).zip(codes.chunks(self.shape.1)).zip(&scales[first_row..])
        {
            for (out, code) in out.chunks_exact_mut(2).zip(codes) {
                Dtype::Bf16.narrow(widen_fp8(*code) * scale, out);
            }
        }
        Ok(())
    }

    fn fp8_scales(&self) -> Option<&[f32]> {
        self.scales.as_deref()
    }

    fn read_fp8(&self, first_row: usize, out: &mut [u8]) -> io::Result<()> {
        self.read_stored(first_row, self.shape.1, out)
    }
}
