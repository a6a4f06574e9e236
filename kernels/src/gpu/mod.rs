//! NVIDIA and AMD GPUs. One body of host code and one of kernel source serve both; the vendors'
//! libraries are found when the program runs, so it builds without them.

// Calls into those libraries, and host memory that the device copies from and to.
#![allow(unsafe_code)]

mod attention;
#[cfg(test)]
mod compiles;
mod cuda;
mod driver;
mod hip;
mod matmul;
mod matrix;
mod program;
mod queue;
mod sample;
mod transfer;

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};

use self::attention::{Attention, KvPool};
use self::driver::{Driver, Handle, Info, Kernel};
use self::matmul::Products;
use self::matrix::Matrix;
use self::program::Program;
use self::queue::{Owned, Queue};
use self::sample::Sampling;
use self::transfer::{Feed, Staging};
use crate::{BLOCK_TOKENS, Batch, Device, Draw, Drawn, Dtype, KvShape, Tensor};

const ROW_THREADS: usize = 256;
const NORM_THREADS: usize = 512;
const MAX_ROWS: usize = 16_384;
const MAX_WIDTH: usize = 1 << 20;

/// A vendor's programming interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Cuda,
    Hip,
}

impl Api {
    pub const ALL: [Self; 2] = [Self::Cuda, Self::Hip];

    /// The number of devices. The error is a [`NoGpu`] where there is none, and anything else where
    /// the driver is broken.
    pub fn devices(self) -> Result<usize> {
        match self {
            Self::Cuda => cuda::devices(),
            Self::Hip => hip::devices(),
        }
    }
}

/// Why a machine has no GPU of a kind.
#[derive(Debug)]
pub struct NoGpu(String);

impl fmt::Display for NoGpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoGpu {}

impl fmt::Display for Api {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(if *self == Self::Cuda { "cuda" } else { "hip" })
    }
}

/// A way of running that leaves one technique out, to check or to time what takes its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    Default,
    /// None of our tensor-core kernels: what runs on HIP.
    Portable,
    /// The vendor's library multiplies even one row.
    LibraryProducts,
    /// No kernel starts before the previous one has ended.
    NoEarlyStart,
    NoGraphs,
}

pub struct Rows {
    memory: Owned,
    /// Float32, and not the device's 16-bit type.
    wide: bool,
    capacity: usize,
    len: usize,
    width: usize,
}

impl Rows {
    const WIDE: u64 = 1;

    /// As the kernels' `Rows`.
    fn view(&self) -> u64 {
        self.memory.handle | if self.wide { Self::WIDE } else { 0 }
    }

    fn padded(&self) -> usize {
        padded(self.len)
    }

    fn resize(&mut self, len: usize) {
        assert!(len <= self.capacity);
        self.len = len;
    }
}

/// Kernels run on a few more rows than there are, so that few graphs cover every size of batch. Rows
/// do not affect each other, so what the others hold does not matter.
fn padded(rows: usize) -> usize {
    match rows {
        0..=2 => rows,
        3..=8 => rows.next_power_of_two(),
        9..=32 => rows.next_multiple_of(8),
        _ => rows.next_multiple_of(16),
    }
}

/// Blocks that share a row, at eight columns to a thread.
fn column_blocks(width: usize) -> usize {
    assert!(width.is_multiple_of(8));
    width.div_ceil(8 * ROW_THREADS)
}

struct RowKernels {
    embed: Kernel,
    add_norm: Kernel,
    rotations: Kernel,
    gated_silu: Kernel,
    keep_wanted: Kernel,
    quantize: Kernel,
    rescale: Kernel,
}

/// Where the parts of the current batch are on the device.
#[derive(Default)]
struct Step {
    tokens: Handle,
    positions: Handle,
    /// For each row, the place of its token in the KV pool.
    slots: Handle,
    wanted: Handle,
    blocks: Handle,
}

pub struct Gpu {
    queue: Queue,
    /// The 16-bit type of weights and narrow rows.
    narrow: Dtype,
    _program: Program,
    kernels: RowKernels,
    staging: Staging,
    batch: Feed,
    step: Step,
    products: Products,
    attention: Attention,
    sampling: Sampling,
}

fn source(info: &Info, narrow: Dtype) -> String {
    let constants = [
        ("TENSOR_CORES", info.tensor_cores.into()),
        ("ROW_THREADS", ROW_THREADS),
        ("NORM_THREADS", NORM_THREADS),
        ("SAMPLE_THREADS", sample::THREADS),
        ("RESULT_WORDS", sample::RESULT_WORDS),
    ];
    let files = [
        ("rowwise.cu", include_str!("source/rowwise.cu")),
        ("matmul.cu", include_str!("source/matmul.cu")),
        ("sample.cu", include_str!("source/sample.cu")),
    ];
    program::source(info, narrow, &[&constants[..], &matmul::CONSTANTS].concat(), &files)
}

impl Gpu {
    pub fn shares_host_memory(&self) -> bool {
        self.queue.driver().info().integrated
    }

    /// Opens a device for weights of the type `weights`. Matrices are kept as float16 if that is
    /// float16, and otherwise as bfloat16.
    pub fn open(api: Api, index: usize, weights: Dtype) -> Result<Self> {
        let devices = api.devices()?;
        ensure!(index < devices, "there is no {api} device {index}; there are {devices}");
        let driver: Box<dyn Driver> = match api {
            Api::Cuda => Box::new(cuda::Cuda::open(index)?),
            Api::Hip => Box::new(hip::Hip::open(index)?),
        };
        let narrow = if weights == Dtype::F16 { Dtype::F16 } else { Dtype::Bf16 };
        let (mut queue, mut staging) = (Queue::new(driver), Staging::default());
        let program = Program::build(&queue, &source(queue.driver().info(), narrow))?;
        let by_row = |name| program.kernel(&queue, name, ROW_THREADS, 0);
        let kernels = RowKernels {
            embed: by_row("embed")?,
            add_norm: program.kernel(&queue, "add_norm", NORM_THREADS, 0)?,
            rotations: by_row("rotations")?,
            gated_silu: by_row("gated_silu")?,
            keep_wanted: by_row("keep_wanted")?,
            quantize: by_row("quantize")?,
            rescale: by_row("rescale")?,
        };
        let sample = program.kernel(&queue, "sample", sample::THREADS, 0)?;
        Ok(Self {
            products: Products::new(&mut queue, &mut staging, &program)?,
            sampling: Sampling::new(&mut queue, sample)?,
            queue,
            narrow,
            _program: program,
            kernels,
            staging,
            batch: Feed::default(),
            step: Step::default(),
            attention: Attention::default(),
        })
    }

    /// The variants that differ on this device, the default first.
    pub fn variants(&self) -> Vec<Variant> {
        let info = self.queue.driver().info();
        let all = [
            (Variant::Default, true),
            (Variant::Portable, info.tensor_cores),
            (Variant::LibraryProducts, info.library != driver::Library::Missing),
            (Variant::NoEarlyStart, info.early_start),
            (Variant::NoGraphs, true),
        ];
        all.into_iter().filter_map(|(variant, differs)| differs.then_some(variant)).collect()
    }

    pub fn set_variant(&mut self, variant: Variant) {
        self.queue.set_variant(variant);
    }

    /// Runs each kernel of the last step again on its own, and returns its name, its number of launches
    /// and their time together. Leaves the step's rows meaningless.
    pub fn profile(&mut self) -> Result<Vec<(String, usize, Duration)>> {
        self.queue.profile()
    }

    fn new_rows(&mut self, capacity: usize, width: usize, wide: bool) -> Result<Rows> {
        ensure!(capacity <= MAX_ROWS, "a GPU takes at most {MAX_ROWS} rows in a step, not {capacity}");
        let memory = self.queue.allocate(padded(capacity) * width * if wide { 4 } else { 2 })?;
        Ok(Rows { memory, wide, capacity, len: 0, width })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Info { name, architecture, multiprocessors, versions, .. } = self.queue.driver().info();
        write!(f, "{name} ({architecture}, {multiprocessors} multiprocessors; {versions})")
    }
}

impl Device for Gpu {
    type Matrix = Matrix;
    type Rows = Rows;
    type KvPool = KvPool;

    fn free_memory(&self) -> Result<u64> {
        self.queue.free_memory()
    }

    fn matrix(&mut self, parts: &[&dyn Tensor]) -> Result<Matrix> {
        self.load_matrix(parts, false)
    }

    /// Float8 goes with bfloat16, whose range it needs.
    fn has_fp8(&self) -> bool {
        self.queue.driver().info().fp8 && self.narrow == Dtype::Bf16
    }

    fn fp8_matrix(&mut self, parts: &[&dyn Tensor]) -> Result<Matrix> {
        ensure!(self.has_fp8(), "{self} has no FP8");
        self.load_matrix(parts, true)
    }

    fn upload(&mut self, values: &[f32], width: usize) -> Result<Rows> {
        let mut rows = self.rows(values.len() / width, width)?;
        rows.resize(values.len() / width);
        self.staging.send_slice(&self.queue, rows.memory.handle, values)?;
        Ok(rows)
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<Rows> {
        self.new_rows(capacity, width, true)
    }

    fn narrow_rows(&mut self, capacity: usize, width: usize) -> Result<Rows> {
        self.new_rows(capacity, width, false)
    }

    fn kv_pool(&mut self, shape: KvShape, blocks: usize) -> Result<KvPool> {
        self.new_kv_pool(shape, blocks)
    }

    fn begin(&mut self, batch: &Batch) {
        let (rows, words) = (padded(batch.tokens.len()), &mut self.batch.words);
        let [tokens, positions, slots, wanted, blocks] = [0, 1, 2, 3, 4].map(|part| part * rows);
        words.clear();
        words.resize(blocks, 0);
        words[tokens..][..batch.tokens.len()].copy_from_slice(&batch.tokens);
        for (row, draw) in &batch.carried {
            words[tokens + row] = !(*draw as u32);
        }
        words[slots..wanted].fill(u32::MAX);
        for row in 0..batch.tokens.len() {
            let (position, table) = batch.locate(row);
            words[positions + row] = position as u32;
            words[slots + row] =
                table[position / BLOCK_TOKENS] * BLOCK_TOKENS as u32 + (position % BLOCK_TOKENS) as u32;
        }
        words[wanted..][..batch.wanted.len()].copy_from_slice(&batch.wanted);
        words.extend_from_slice(&batch.blocks);

        let only_decodes = [batch.spans.len(), batch.wanted.len()] == [batch.tokens.len(); 2];
        let begun = self.queue.begin_step(only_decodes);
        let sent =
            begun.and_then(|()| self.batch.send(&mut self.queue, [tokens, positions, slots, wanted, blocks]));
        let [tokens, positions, slots, wanted, blocks] = self.queue.note(sent).unwrap_or_default();
        self.step = Step { tokens, positions, slots, wanted, blocks };
        self.attention.planned = None;
    }

    fn embed(&mut self, table: &Matrix, batch: &Batch, out: &mut Rows) {
        assert!(table.scales.is_none() && table.inputs == out.width);
        assert!(batch.tokens.iter().all(|token| (*token as usize) < table.outputs));
        out.resize(batch.tokens.len());
        let arguments =
            [table.data.handle, self.step.tokens, self.sampling.results.handle, out.width as u64, out.view()];
        self.queue.launch(self.kernels.embed, [out.padded(), 1], &arguments);
    }

    fn add_norm(
        &mut self,
        residual: &mut Rows,
        delta: Option<&Rows>,
        weight: &Rows,
        epsilon: f32,
        out: &mut Rows,
    ) {
        let width = residual.width;
        assert_eq!([out.width, weight.width, delta.map_or(width, |delta| delta.width)], [width; 3]);
        assert!(width.is_multiple_of(8));
        out.resize(residual.len);
        let (delta, epsilon) = (delta.map_or(0, Rows::view), epsilon.to_bits().into());
        let arguments = [residual.view(), delta, weight.view(), epsilon, width as u64, out.view()];
        self.queue.launch(self.kernels.add_norm, [out.padded(), 1], &arguments);
    }

    fn matmul(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) {
        assert_eq!((x.width, out.width), (weights.inputs, weights.outputs));
        out.resize(x.len);
        if x.len > 0 {
            let outcome = self.multiply(x, weights, out);
            self.queue.note(outcome);
        }
    }

    fn rotations(&mut self, frequencies: &Rows, batch: &Batch, out: &mut Rows) {
        assert!(frequencies.wide && out.width == 2 * frequencies.width);
        out.resize(batch.tokens.len());
        let arguments =
            [frequencies.memory.handle, self.step.positions, frequencies.width as u64, out.view()];
        self.queue.launch(self.kernels.rotations, [out.padded(), 1], &arguments);
    }

    fn rope_and_store(&mut self, qkv: &mut Rows, rotations: &Rows, _: &Batch, kv: &mut KvPool, layer: usize) {
        self.store(qkv, rotations, kv, layer);
    }

    fn attention(&mut self, qkv: &Rows, batch: &Batch, kv: &KvPool, layer: usize, out: &mut Rows) {
        out.resize(qkv.len);
        let outcome = self.attend(qkv, batch, kv, layer, out);
        self.queue.note(outcome);
    }

    fn gated_silu(&mut self, x: &Rows, out: &mut Rows) {
        assert_eq!(x.width, 2 * out.width);
        out.resize(x.len);
        let grid = [out.padded(), column_blocks(out.width)];
        self.queue.launch(self.kernels.gated_silu, grid, &[x.view(), out.width as u64, out.view()]);
    }

    fn keep_wanted(&mut self, x: &mut Rows, batch: &Batch) {
        x.resize(batch.wanted.len());
        if let Some(first) = batch.wanted.iter().enumerate().position(|(to, from)| to != *from as usize) {
            let arguments = [x.view(), self.step.wanted, first as u64, x.len as u64, x.width as u64];
            self.queue.launch(self.kernels.keep_wanted, [1, column_blocks(x.width)], &arguments);
        }
    }

    fn sample(&mut self, logits: &mut Rows, draws: &[Draw], out: &mut [Option<Drawn>]) -> Result<()> {
        self.start_sample(logits, draws);
        self.finish_sample(out)
    }

    fn start_sample(&mut self, logits: &mut Rows, draws: &[Draw]) -> bool {
        let outcome = self.sampling.start(&mut self.queue, logits, draws);
        self.queue.note(outcome);
        true
    }

    fn finish_sample(&mut self, out: &mut [Option<Drawn>]) -> Result<()> {
        self.sampling.finish(&mut self.queue, out)
    }

    fn download(&mut self, x: &Rows) -> Result<Vec<f32>> {
        let dtype = if x.wide { Dtype::F32 } else { self.narrow };
        let ticket =
            self.staging.request(&mut self.queue, x.memory.handle, x.len * x.width * dtype.bytes())?;
        let bytes = self.staging.receive(&self.queue, ticket)?;
        Ok(bytes.chunks_exact(dtype.bytes()).map(|bytes| dtype.widen(bytes)).collect())
    }
}
