//! The CPU device. Its results do not depend on the batch or on the number of threads.

// Vector instructions, unchecked inner loops, and threads that write parts of one buffer.
#![allow(unsafe_code)]

mod attention;
mod ceiling;
mod encoder;
mod grouped;
mod heads;
mod isa;
mod kv;
mod matmul;
mod matrix;
mod memory;
mod packer;
mod pool;
mod quantised;
mod recurrent;
mod reorder;
mod routes;
mod rowwise;
mod sample;
mod segment;
mod simd;

use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use memmap2::MmapMut;

use self::grouped::GroupedMatrix;
use self::heads::HeadMatrices;
pub use self::isa::Isa;
use self::isa::Supported;
use self::kv::KvPool;
use self::matrix::Matrix;
use self::packer::Packer;
use self::pool::{Disjoint, Pool};
use self::recurrent::StatePool;
use self::routes::Routes;
use crate::router::sigmoid;
use crate::{
    Activation, AttentionParams, Batch, Columns, Device, KvShape, Projection, Recurrence, Router,
    SampleRequest, SampledToken, StateShape, Store, Tensor,
};

/// The CPU as a device: its instruction set, its threads, and their working memory.
pub struct Cpu {
    isa: Supported,
    pool: Pool,
    arena: memory::Arena,
    packer: Packer,
    packed: Vec<f32>,
    /// Room for rows in a matrix's order of inputs.
    reordered: Option<MmapMut>,
    workspace: attention::Workspace,
    /// Working space for each thread.
    buffers: Vec<Mutex<Vec<f32>>>,
}

impl Cpu {
    pub fn new(isa: Isa, threads: NonZeroUsize) -> Result<Self> {
        Ok(Self {
            isa: Supported::new(isa)?,
            pool: Pool::new(threads.get()).with_context(|| format!("cannot start {threads} threads"))?,
            arena: memory::Arena::default(),
            packer: Packer::new(threads.get().div_ceil(2)),
            packed: Vec::new(),
            reordered: None,
            workspace: attention::Workspace::default(),
            buffers: (0..threads.get()).map(|_| Mutex::default()).collect(),
        })
    }
}

/// Activations in float32, one row for each token.
pub struct Rows {
    data: MmapMut,
    len: usize,
    width: usize,
}

impl Rows {
    #[inline(always)]
    fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    #[inline(always)]
    fn values(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.data)[..self.len * self.width]
    }

    fn values_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.data)[..self.len * self.width]
    }

    /// Sets the number of rows in use, and returns their values.
    fn resize(&mut self, len: usize) -> &mut [f32] {
        self.len = len;
        self.values_mut()
    }
}

/// `len` values of working space, on a cache line. The buffer only ever grows, so steps soon stop
/// allocating.
fn scratch(buffer: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if buffer.len() < len + simd::LANES {
        buffer.resize(len + simd::LANES, 0.0);
    }
    let start = buffer.as_ptr().align_offset(64);
    &mut buffer[start..][..len]
}

/// Working space holds nothing that a panic could leave half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Device for Cpu {
    type Matrix = Matrix;
    type HeadMatrices = HeadMatrices;
    type Rows = Rows;
    type KvPool = KvPool;
    type StatePool = StatePool;
    type GroupedMatrix = GroupedMatrix;
    type Router = Router;
    type Routes = Routes;

    const ALIGNMENT: usize = 1;

    fn free_memory(&self) -> Result<u64> {
        memory::available()
    }

    fn matrix(&mut self, parts: &[&dyn Tensor]) -> Result<Matrix> {
        Matrix::new(parts, &mut self.arena, &mut self.packer)
    }

    fn head_matrices(&mut self, heads: &[&dyn Tensor]) -> Result<HeadMatrices> {
        heads::load(self, heads)
    }

    fn upload(&mut self, values: &[f32], width: usize) -> Result<Rows> {
        let mut rows = self.rows(values.len() / width, width)?;
        rows.resize(values.len() / width).copy_from_slice(values);
        Ok(rows)
    }

    fn rows(&mut self, capacity: usize, width: usize) -> Result<Rows> {
        Ok(Rows { data: memory::map(capacity * width * size_of::<f32>())?, len: 0, width })
    }

    fn grouped_matrix(&mut self, members: Vec<Option<Projection<Self>>>) -> Result<GroupedMatrix> {
        Ok(GroupedMatrix::new(members))
    }

    fn router(&mut self, rule: Router) -> Result<Router> {
        Ok(rule)
    }

    fn kv_pool(&mut self, shape: KvShape, blocks: usize) -> Result<KvPool> {
        KvPool::new(shape, blocks)
    }

    fn state_pool(&mut self, shape: StateShape, slots: usize) -> Result<StatePool> {
        StatePool::new(shape, slots)
    }

    fn set_width(rows: &mut Rows, width: usize) {
        rows.len = 0;
        rows.width = width;
    }

    fn trade_threads(&mut self, other: &mut Self) {
        std::mem::swap(&mut self.pool, &mut other.pool);
        std::mem::swap(&mut self.buffers, &mut other.buffers);
    }

    fn embed(&mut self, table: &Matrix, batch: &Batch, out: &mut Rows) {
        let out = out.resize(batch.tokens.len());
        self.pool.each_chunk(out, table.shape.inputs, |row, out, _| {
            self.packer.note(table.row(batch.tokens[row] as usize, out))
        });
    }

    fn write_rows(&mut self, values: &[f32], first_row: usize, out: &mut Rows) {
        let width = out.width;
        let len = out.len.max(first_row + values.len() / width);
        out.resize(len)[first_row * width..][..values.len()].copy_from_slice(values);
    }

    fn add_norm(
        &mut self,
        residual: &mut Rows,
        delta: Option<&Rows>,
        weight: &Rows,
        epsilon: f32,
        out: &mut Rows,
    ) {
        let isa = self.isa;
        let width = residual.width;
        assert_eq!([out.width, weight.width, delta.map_or(width, |delta| delta.width)], [width; 3]);
        let out = Disjoint::new(out.resize(residual.len));
        self.pool.each_chunk(residual.values_mut(), width, |row, residual, _| {
            // SAFETY: each row is handed out once.
            let out = unsafe { out.slice(row * width, width) };
            rowwise::add_norm(isa, residual, delta.map(|delta| delta.row(row)), weight.row(0), epsilon, out);
        });
    }

    fn layer_norm(&mut self, residual: &mut Rows, delta: &Rows, terms: &Rows, epsilon: f32, out: &mut Rows) {
        let isa = self.isa;
        let width = residual.width;
        assert_eq!([out.width, terms.width, delta.width], [width; 3]);
        let terms = [0, 1, 2].map(|row| terms.row(row));
        let out = Disjoint::new(out.resize(residual.len));
        self.pool.each_chunk(residual.values_mut(), width, |row, residual, _| {
            // SAFETY: each row is handed out once.
            let out = unsafe { out.slice(row * width, width) };
            rowwise::layer_norm(isa, residual, delta.row(row), terms, epsilon, out);
        });
    }

    fn matmul(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) {
        matmul::matmul(self, self.isa, x, weights, out);
    }

    fn matmul_heads(&mut self, x: &Rows, weights: &HeadMatrices, out: &mut Rows) {
        heads::multiply(self, x, weights, out);
    }

    fn logits(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) {
        matmul::matmul(self, self.isa.without_rounding(), x, weights, out);
    }

    fn rotations(&mut self, frequencies: &Rows, magnitudes: Option<&Rows>, batch: &Batch, out: &mut Rows) {
        assert_eq!(out.width, 2 * frequencies.width);
        self.pool.each_chunk(out.resize(batch.tokens.len()), 2 * frequencies.width, |row, out, _| {
            rowwise::rotation(
                frequencies.values(),
                magnitudes.map(Rows::values),
                batch.rope_position(row),
                out,
            );
        });
    }

    fn rope_and_store(
        &mut self,
        qkv: &mut Rows,
        rotations: &Rows,
        batch: &Batch,
        kv: &mut KvPool,
        layer: usize,
    ) {
        kv::rope_and_store(self.isa, &mut self.pool, qkv, rotations, batch, kv, layer);
    }

    fn rope_queries(&mut self, qkv: &mut Rows, rotations: &Rows, kv: &KvPool) {
        let isa = self.isa;
        let width = qkv.width;
        let queries = width - 2 * kv.layout.shape.kv_heads * kv.layout.shape.head_dim;
        self.pool.each_chunk(qkv.values_mut(), width, |row, qkv, _| {
            kv::rotate(isa, &mut qkv[..queries], rotations.row(row));
        });
    }

    fn store_latent(
        &mut self,
        queries: &mut Rows,
        latents: &mut Rows,
        rotations: &Rows,
        batch: &Batch,
        kv: &mut KvPool,
        layer: usize,
    ) {
        kv::store_latent(self, queries, latents, rotations, batch, kv, layer);
    }

    fn scale_by_position(&mut self, x: &mut Rows, width: usize, batch: &Batch, beta: f32, period: usize) {
        let stride = x.width;
        self.pool.each_chunk(x.values_mut(), stride, |row, x, _| {
            let factor = 1.0 + beta * ((batch.locate(row).0 / period) as f32).ln_1p();
            x[..width].iter_mut().for_each(|x| *x *= factor);
        });
    }

    fn attention_with(
        &mut self,
        qkv: &Rows,
        batch: &Batch,
        kv: &KvPool,
        layer: usize,
        attention_params: AttentionParams,
        sinks: Option<&Rows>,
        out: &mut Rows,
    ) {
        attention::attention(self, qkv, batch, kv, layer, attention_params, sinks, out);
    }

    fn convolve(
        &mut self,
        x: &Rows,
        weights: &Rows,
        silu: bool,
        batch: &Batch,
        states: &mut StatePool,
        layer: usize,
        out: &mut Rows,
    ) {
        recurrent::convolve(self, x, weights, silu, batch, states.layer(layer), out);
    }

    fn recur(
        &mut self,
        recurrence: Recurrence,
        qkv: &Rows,
        gates: &Rows,
        parameters: &Rows,
        batch: &Batch,
        states: &mut StatePool,
        layer: usize,
        out: &mut Rows,
    ) {
        let inputs = recurrent::Inputs { recurrence, qkv, gates, parameters, batch };
        recurrent::recur(self, &inputs, states.layer(layer), out);
    }

    fn gated(&mut self, activation: Activation, gate: Columns<Rows>, up: Columns<Rows>, out: &mut Rows) {
        let isa = self.isa;
        let width = out.width;
        self.pool.each_chunk(out.resize(gate.0.len), width, |row, out, _| {
            rowwise::gated(
                isa,
                activation,
                &gate.0.row(row)[gate.1..][..width],
                &up.0.row(row)[up.1..][..width],
                out,
            )
        });
    }

    fn activate(&mut self, activation: Activation, x: &mut Rows, bias: &Rows) {
        let isa = self.isa;
        assert_eq!(x.width, bias.width);
        self.pool.each_chunk(x.values_mut(), bias.width, |_, x, _| {
            rowwise::activate(isa, activation, x, bias.row(0))
        });
    }

    fn clamp(&mut self, x: &mut Rows, bounds: &Rows) {
        let isa = self.isa;
        assert_eq!(x.width, bounds.width);
        self.pool.each_chunk(x.values_mut(), bounds.width, |_, x, _| {
            rowwise::clamp(isa, x, bounds.row(0), bounds.row(1));
        });
    }

    fn copy(&mut self, x: &Rows, out: &mut Rows) {
        let width = out.width;
        self.pool
            .each_chunk(out.resize(x.len), width, |row, out, _| out[..x.width].copy_from_slice(x.row(row)));
    }

    fn zeros(&mut self, like: &Rows, out: &mut Rows) {
        let width = out.width;
        self.pool.each_chunk(out.resize(like.len), width, |_, out, _| out.fill(0.0));
    }

    fn scale(&mut self, x: &mut Rows, factor: f32) {
        let width = x.width;
        self.pool.each_chunk(x.values_mut(), width, |_, x, _| x.iter_mut().for_each(|x| *x *= factor));
    }

    fn soft_cap(&mut self, x: &mut Rows, cap: f32) {
        let isa = self.isa;
        let width = x.width;
        self.pool.each_chunk(x.values_mut(), width, |_, x, _| rowwise::soft_cap(isa, x, cap));
    }

    fn add_scaled(&mut self, x: &mut Rows, other: &Rows, factor: f32) {
        assert_eq!((x.len, x.width), (other.len, other.width));
        self.pool.each_chunk(x.values_mut(), other.width, |row, x, _| {
            rowwise::add_scaled(x, other.row(row), factor)
        });
    }

    fn add_gated(&mut self, x: &mut Rows, other: &Rows, Columns(gates, column): Columns<Rows>) {
        assert_eq!((x.len, x.width), (other.len, other.width));
        self.pool.each_chunk(x.values_mut(), other.width, |row, x, _| {
            rowwise::add_scaled(x, other.row(row), sigmoid(gates.row(row)[column]));
        });
    }

    fn add_bias(&mut self, x: &mut Rows, bias: &Rows) {
        assert_eq!(x.width, bias.width);
        self.pool.each_chunk(x.values_mut(), bias.width, |_, x, _| rowwise::add_scaled(x, bias.row(0), 1.0));
    }

    fn norm_heads(&mut self, x: &mut Rows, weights: &Rows, epsilon: f32) {
        let isa = self.isa;
        let width = x.width;
        assert!(weights.values().len() <= width);
        self.pool.each_chunk(x.values_mut(), width, |_, x, _| {
            rowwise::norm_heads(isa, x, weights.values(), weights.width, epsilon);
        });
    }

    fn route(&mut self, router: &Router, logits: &Rows, routes: &mut Routes) {
        routes.choose(router, logits);
    }

    fn assign(&mut self, groups: &[Option<u16>], _count: usize, routes: &mut Routes) {
        routes.assign(groups);
    }

    fn grouped_matmul(
        &mut self,
        x: &Rows,
        weights: &GroupedMatrix,
        routes: &Routes,
        store: Store,
        out: &mut Rows,
    ) {
        grouped::matmul(self, x, weights, routes, store, out);
    }

    fn combine(&mut self, results: &Rows, routes: &Routes, out: &mut Rows) {
        routes.combine(&mut self.pool, results, out);
    }

    fn keep_logits_rows(&mut self, x: &mut Rows, batch: &Batch) {
        let width = x.width;
        let values = x.values_mut();
        for (to, from) in batch.logits_indices.iter().map(|row| *row as usize).enumerate() {
            values.copy_within(from * width..(from + 1) * width, to * width);
        }
        x.len = batch.logits_indices.len();
    }

    fn sample(
        &mut self,
        logits: &mut Rows,
        sample_requests: &[SampleRequest],
        out: &mut [Option<SampledToken>],
    ) -> Result<()> {
        assert_eq!([sample_requests.len(), out.len()], [logits.len; 2]);
        let isa = self.isa;
        let width = logits.width;
        let buffers = &self.buffers;
        let logits = Disjoint::new(logits.values_mut());
        self.pool.each_chunk(out, 1, |row, out, thread| {
            // SAFETY: each row is handed out once.
            let logits = unsafe { logits.slice(row * width, width) };
            out[0] = sample::sample(isa, logits, &sample_requests[row], &mut lock(&buffers[thread]));
        });
        self.packer.check()
    }

    fn block_bytes(kv: &KvPool) -> usize {
        kv.block_bytes()
    }

    fn read_block(&mut self, kv: &KvPool, block: u32, out: &mut Vec<u8>) -> Result<()> {
        kv.read_block(block, out);
        Ok(())
    }

    fn write_block(&mut self, bytes: &[u8], kv: &mut KvPool, block: u32) -> Result<()> {
        kv.write_block(bytes, block);
        Ok(())
    }

    fn state_bytes(states: &StatePool) -> usize {
        states.slot(0).len()
    }

    fn read_state(&mut self, states: &StatePool, slot: u32, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(states.slot(slot));
        Ok(())
    }

    fn write_state(&mut self, bytes: &[u8], states: &mut StatePool, slot: u32) -> Result<()> {
        states.slot_mut(slot).copy_from_slice(bytes);
        Ok(())
    }

    fn download(&mut self, x: &Rows) -> Result<Vec<f32>> {
        self.packer.check().map(|()| x.values().to_vec())
    }
}
