//! Matrices that stay in a block format on the device. `source/blocks.cu` describes their rows.

use anyhow::Result;

use super::driver::{Handle, Info, Kernel, Library};
use super::matmul::{self, MATVEC_ROWS, MATVEC_THREADS, matvec_grid};
use super::matrix::{CHUNK_BYTES, Matrix, read_in_parallel};
use super::program::{self, Program};
use super::queue::Owned;
use super::{Gpu, ROW_THREADS, Rows, Variant, sample};
use crate::blocks::Block;
use crate::{Dtype, Tensor};

/// The formats that have kernels. The others are widened as they load.
pub(super) const FORMATS: [(&str, Dtype); 4] = [
    ("FORMAT_Q8_0", Dtype::Q8_0),
    ("FORMAT_Q4_0", Dtype::Q4_0),
    ("FORMAT_Q4_K", Dtype::Q4_K),
    ("FORMAT_Q6_K", Dtype::Q6_K),
];
const TENSOR_ROWS: usize = 32;
/// Many rows go to the library, with the matrix widened for that one product. One with more outputs than
/// this is a vocabulary, which is not worth the memory.
const MAX_WIDENED_OUTPUTS: usize = 1 << 16;

/// Neighbouring outputs in one format.
pub(super) struct Part {
    dtype: Dtype,
    first_output: usize,
    outputs: usize,
    /// In bytes, from the start of the matrix.
    start: u64,
}

/// Made for the first such matrix.
pub(super) struct BlockKernels {
    _program: Program,
    widen: Kernel,
    matvec: Kernel,
    tensor: Option<Kernel>,
    /// Room for the largest matrix that is widened, and its size. It is taken at load, before the KV pool.
    widened: Option<(Owned, usize)>,
}

pub(super) fn source(info: &Info, narrow: Dtype) -> String {
    let own = [
        ("TENSOR_CORES", info.tensor_cores.into()),
        ("TENSOR_ROWS", TENSOR_ROWS),
        ("ROW_THREADS", ROW_THREADS),
        ("RESULT_WORDS", sample::RESULT_WORDS),
    ];
    let constants = [own, FORMATS.map(|(name, dtype)| (name, dtype as usize)), matmul::CONSTANTS].concat();
    program::source(info, narrow, &constants, &[("blocks.cu", include_str!("source/blocks.cu"))])
}

fn row_bytes(dtype: Dtype, inputs: usize) -> usize {
    let encoding = dtype.encoding().expect("the type is quantised");
    let blocks = if encoding.scale_bits > 0 { inputs / encoding.values } else { 0 };
    (inputs * encoding.code_bits / 8 + inputs / 32 * 2 + blocks * 4).next_multiple_of(16)
}

/// Sorts the bits of a stored row, so that a thread finds a run's codes in one aligned load.
fn repack(dtype: Dtype, stored: &[u8], out: &mut [u8]) {
    let (encoding, mut block) = (dtype.encoding().expect("the type is quantised"), Block::EMPTY);
    let (each, runs) = (encoding.values / 32, stored.len() / encoding.bytes * encoding.values / 32);
    let (low, out) = out.split_at_mut(runs * if dtype == Dtype::Q8_0 { 32 } else { 16 });
    let (high, out) = out.split_at_mut(if dtype == Dtype::Q6_K { runs * 8 } else { 0 });
    let (scales, factors) = out.split_at_mut(runs * 2);
    for (index, bytes) in stored.chunks_exact(encoding.bytes).enumerate() {
        block.read(dtype, bytes);
        if each > 1 {
            factors[index * 4..][..4]
                .copy_from_slice([block.factor, block.offset].map(|x| x.to_le_bytes()).as_flattened());
        }
        for (within, codes) in block.codes[..each].iter().enumerate() {
            let run = index * each + within;
            if dtype == Dtype::Q8_0 {
                low[run * 32..][..32].copy_from_slice(codes);
            } else {
                low[run * 16..]
                    .iter_mut()
                    .zip(codes.as_chunks().0)
                    .for_each(|(out, [a, b])| *out = a & 15 | b << 4);
            }
            for (out, [a, b, c, d]) in high.iter_mut().skip(run * 8).zip(codes.as_chunks().0) {
                *out = a >> 4 | b >> 4 << 2 | c >> 4 << 4 | d >> 4 << 6;
            }
            scales[run * 2..][..2].copy_from_slice(&match dtype {
                Dtype::Q4_K => [block.scales[within], block.mins[within]],
                Dtype::Q6_K => [block.scales[2 * within], block.scales[2 * within + 1]],
                _ => block.factor.to_le_bytes(),
            });
        }
    }
}

impl Gpu {
    /// Every one of `tensors` is in one of the [`FORMATS`].
    pub(super) fn load_blocks(
        &mut self,
        tensors: &[&dyn Tensor],
        outputs: usize,
        inputs: usize,
    ) -> Result<Matrix> {
        self.prepare_blocks(if outputs <= MAX_WIDENED_OUTPUTS { 2 * outputs * inputs } else { 0 })?;
        let data = self.arena.allocate(
            &mut self.queue,
            tensors.iter().map(|part| part.shape().0 * row_bytes(part.dtype(), inputs)).sum(),
        )?;
        let (mut parts, mut first_output, mut start) = (Vec::<Part>::new(), 0, 0);
        for tensor in tensors {
            let (dtype, rows) = (tensor.dtype(), tensor.shape().0);
            match parts.last_mut() {
                Some(last) if last.dtype == dtype => last.outputs += rows,
                _ => parts.push(Part { dtype, first_output, outputs: rows, start }),
            }
            let (bytes, stored_bytes) =
                (row_bytes(dtype, inputs), inputs / dtype.block_values() * dtype.bytes());
            let read = |first, out: &mut [u8]| {
                let mut stored = vec![0; out.len() / bytes * stored_bytes];
                tensor.read(first, &mut stored)?;
                stored
                    .chunks(stored_bytes)
                    .zip(out.chunks_mut(bytes))
                    .for_each(|(row, out)| repack(dtype, row, out));
                Ok(())
            };
            for first in (0..rows).step_by(CHUNK_BYTES / bytes) {
                let len = bytes * (CHUNK_BYTES / bytes).min(rows - first);
                self.staging.send(&self.queue, data.handle + start, len, |out| {
                    read_in_parallel(first, bytes, out, read)
                })?;
                start += len as u64;
            }
            first_output += rows;
        }
        self.queue.synchronize()?;
        Ok(Matrix { outputs, inputs, data, scales: None, blocks: parts })
    }

    fn prepare_blocks(&mut self, widened_bytes: usize) -> Result<()> {
        let (queue, slot) = (&mut self.queue, &mut self.blocks);
        let Info { tensor_cores, library, .. } = *queue.driver().info();
        let kernels = match slot {
            Some(kernels) => kernels,
            None => {
                let program = Program::build(queue, &source(queue.driver().info(), self.narrow))?;
                let kernel = |name, threads| program.kernel(queue, name, threads, 0);
                slot.insert(BlockKernels {
                    widen: kernel("widen_blocks", ROW_THREADS)?,
                    matvec: kernel("matvec_blocks", MATVEC_THREADS)?,
                    tensor: tensor_cores.then(|| kernel("stream_blocks", MATVEC_THREADS)).transpose()?,
                    widened: None,
                    _program: program,
                })
            }
        };
        if library != Library::Missing
            && kernels.widened.as_ref().map_or(0, |(_, bytes)| *bytes) < widened_bytes
        {
            kernels.widened = Some((queue.allocate(widened_bytes)?, widened_bytes));
        }
        Ok(())
    }

    pub(super) fn embed_blocks(&mut self, table: &Matrix, out: &Rows) {
        let (Some(kernels), [part]) = (&self.blocks, &table.blocks[..]) else {
            panic!("a table has one format")
        };
        let (tokens, results) = (self.step.tokens, self.sampling.results.handle);
        let arguments = [table.data.handle, part.dtype as u64, tokens, results, out.width as u64, out.view()];
        self.queue.launch(kernels.widen, [out.padded(), 1], &arguments);
    }

    /// Either does the product, or widens the matrix for the library, and says where that is.
    pub(super) fn multiply_blocks(&mut self, x: &Rows, weights: &Matrix, out: &Rows) -> Option<Handle> {
        let kernels = self.blocks.as_ref().expect("the matrix was loaded on this device");
        let (Matrix { inputs, outputs, .. }, rows, variant) = (weights, x.padded(), self.queue.variant);
        let tensor = kernels.tensor.filter(|_| !x.wide && variant != Variant::Portable);
        let few = match (variant, tensor) {
            (Variant::LibraryProducts, _) => 0,
            (_, Some(_)) => 2 * TENSOR_ROWS,
            (_, None) => 2 * MATVEC_ROWS,
        };
        let widens = rows > few && !x.wide && *outputs <= MAX_WIDENED_OUTPUTS;
        let widened = kernels.widened.as_ref().filter(|_| widens).map(|(memory, _)| memory.handle);
        for part in &weights.blocks {
            let (data, format) = (weights.data.handle + part.start, part.dtype as u64);
            if let Some(widened) = widened {
                let to = widened + (2 * part.first_output * inputs) as u64;
                self.queue.launch(
                    kernels.widen,
                    [part.outputs, 1],
                    &[data, format, 0, 0, *inputs as u64, to],
                );
                continue;
            }
            let (kernel, grid) = match tensor {
                Some(kernel) => (kernel, [part.outputs.div_ceil(16), rows.div_ceil(TENSOR_ROWS)]),
                None => (kernels.matvec, matvec_grid(self.queue.driver().info(), part.outputs, rows)),
            };
            let to = out.view() + part.first_output as u64 * if out.wide { 4 } else { 2 };
            let [rows, inputs, own, stride] = [rows, *inputs, part.outputs, *outputs].map(|size| size as u64);
            self.queue.launch(kernel, grid, &[data, format, x.view(), rows, inputs, own, to, stride]);
        }
        widened
    }
}
