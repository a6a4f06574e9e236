//! Chooses who multiplies: few rows are bound by memory and go to our kernels, many to the library.

use anyhow::Result;

use super::driver::{Format, Handle, Info, Kernel, Library, Product, ProductShape};
use super::matrix::Matrix;
use super::program::Program;
use super::queue::{Owned, Queue};
use super::transfer::{Scratch, Staging};
use super::{Gpu, Rows, Variant, column_blocks};

pub(super) const MATVEC_THREADS: usize = 256;
const MATVEC_OUTPUTS: usize = 2;
pub(super) const MATVEC_ROWS: usize = 4;
const STREAM_STAGES: usize = 4;
pub(super) const CONSTANTS: [(&str, usize); 4] = [
    ("MATVEC_THREADS", MATVEC_THREADS),
    ("MATVEC_OUTPUTS", MATVEC_OUTPUTS),
    ("MATVEC_ROWS", MATVEC_ROWS),
    ("STREAM_STAGES", STREAM_STAGES),
];

/// The streaming kernels: the name, the most rows, and whether the weights are float8.
const STREAMS: [(&str, usize, bool); 4] = [
    ("stream_8", 8, false),
    ("stream_32", 32, false),
    ("stream_fp8_8", 8, true),
    ("stream_fp8_32", 32, true),
];
/// A block of those takes this many outputs, and this many bytes of each in a step.
const STREAM_TILE: usize = 128;
const MAX_SPLITS: usize = 8;

pub(super) struct Products {
    matvec: Kernel,
    /// Empty without tensor cores.
    streams: Vec<Kernel>,
    partials: Owned,
    arrivals: Owned,
    /// Rows on their way to or from float8.
    pub(super) scratch: Scratch,
}

/// As many blocks as run at once.
fn resident_blocks(info: &Info) -> usize {
    2 * info.multiprocessors
}

pub(super) fn matvec_grid(info: &Info, outputs: usize, rows: usize) -> [usize; 2] {
    [outputs.div_ceil(MATVEC_THREADS / info.warp * MATVEC_OUTPUTS), rows.div_ceil(MATVEC_ROWS)]
}

impl Products {
    pub(super) fn new(queue: &mut Queue, staging: &mut Staging, program: &Program) -> Result<Self> {
        let (blocks, tensor_cores) =
            (resident_blocks(queue.driver().info()), queue.driver().info().tensor_cores);
        let arrivals = queue.allocate(blocks * size_of::<u32>())?;
        staging.send_slice(queue, arrivals.handle, &vec![0u32; blocks])?;
        let streams = STREAMS.iter().filter(|_| tensor_cores).map(|&(name, rows, fp8)| {
            let stage = STREAM_TILE * (STREAM_TILE + if fp8 { 2 * rows } else { rows });
            program.kernel(queue, name, STREAM_TILE, STREAM_STAGES * stage)
        });
        Ok(Self {
            matvec: program.kernel(queue, "matvec", MATVEC_THREADS, 0)?,
            streams: streams.collect::<Result<_>>()?,
            partials: queue.allocate(blocks * STREAM_TILE * 32 * size_of::<f32>())?,
            arrivals,
            scratch: Scratch::default(),
        })
    }
}

impl Gpu {
    pub(super) fn multiply(&mut self, x: &Rows, weights: &Matrix, out: &Rows) -> Result<()> {
        if !weights.blocks.is_empty() {
            if let Some(widened) = self.multiply_blocks(x, weights, out) {
                self.queue.multiply(self.product(x, widened, out));
            }
            return Ok(());
        }
        let (info, variant, rows) = (self.queue.driver().info(), self.queue.variant, x.padded());
        let Matrix { inputs, outputs, .. } = *weights;
        let scales = weights.scales.as_ref().map_or(0, |scales| scales.handle);
        let (data, fp8) = (weights.data.handle, scales != 0);
        let common = [data, scales, x.view(), rows as u64, inputs as u64, outputs as u64, out.view()];

        let fitting = STREAMS
            .iter()
            .zip(&self.products.streams)
            .find(|((_, most, kind), _)| rows <= *most && *kind == fp8);
        let streamed =
            fitting.filter(|_| !x.wide && !matches!(variant, Variant::Portable | Variant::LibraryProducts));
        let few = if variant == Variant::LibraryProducts { 0 } else { 2 * MATVEC_ROWS };
        if let Some((_, kernel)) = streamed {
            let tiles = outputs.div_ceil(STREAM_TILE);
            let steps = (if fp8 { inputs } else { 2 * inputs }).div_ceil(STREAM_TILE);
            let splits = (resident_blocks(info) / tiles).min(steps / STREAM_STAGES).clamp(1, MAX_SPLITS);
            let mut arguments = [0; 9];
            arguments[..7].copy_from_slice(&common);
            arguments[7..].copy_from_slice(&[self.products.partials.handle, self.products.arrivals.handle]);
            self.queue.launch(*kernel, [tiles, splits], &arguments);
        } else if x.wide || rows <= few || info.library == Library::Missing {
            self.queue.launch(self.products.matvec, matvec_grid(info, outputs, rows), &common);
        } else {
            let product = self.product(x, data, out);
            if fp8 {
                return self.multiply_fp8(product, scales, out);
            }
            self.queue.multiply(product);
        }
        Ok(())
    }

    fn product(&self, x: &Rows, weights: Handle, out: &Rows) -> Product {
        let (operands, result) =
            (self.narrow.into(), if out.wide { Format::F32 } else { self.narrow.into() });
        let shape = ProductShape { rows: x.padded(), inputs: x.width, outputs: out.width, operands, result };
        Product { shape, weights, x: x.memory.handle, out: out.memory.handle }
    }

    /// The library wants both operands as float8. It is given no scales: not every version takes one
    /// for each row, and bfloat16 has the range for the unscaled sums.
    fn multiply_fp8(&mut self, product: Product, scales: u64, out: &Rows) -> Result<()> {
        let ProductShape { rows, inputs, outputs, .. } = product.shape;
        let x = self.products.scratch.reserve(&mut self.queue, rows * (inputs + size_of::<f32>()))?;
        let row_scales = x + (rows * inputs) as u64;
        self.queue.launch(self.kernels.quantize, [rows, 1], &[product.x, inputs as u64, x, row_scales]);
        self.queue.multiply(Product {
            shape: ProductShape { operands: Format::Fp8, ..product.shape },
            x,
            ..product
        });
        let arguments = [out.view(), row_scales, scales | Rows::WIDE, outputs as u64];
        self.queue.launch(self.kernels.rescale, [rows, column_blocks(outputs)], &arguments);
        Ok(())
    }
}
