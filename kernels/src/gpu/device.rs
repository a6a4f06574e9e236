//! The operations. One that is more than a launch has a file of its own.

use anyhow::{Result, ensure};

use super::attention::KvPool;
use super::grouped::GroupedMatrix;
use super::heads::HeadMatrices;
use super::matrix::Matrix;
use super::recurrent::StatePool;
use super::routes::{Router, Routes};
use super::rows::activation_arguments;
use super::{Gpu, ROW_THREADS, Rows, column_blocks, padded};
use crate::{
    Activation, AttentionParams, Batch, Columns, Device, Dtype, KvShape, Projection, Recurrence,
    SampleRequest, SampledToken, StateShape, Store, Tensor,
};

impl Device for Gpu {
    type Matrix = Matrix;
    type HeadMatrices = HeadMatrices;
    type Rows = Rows;
    type KvPool = KvPool;
    type StatePool = StatePool;
    type GroupedMatrix = GroupedMatrix;
    type Router = Router;
    type Routes = Routes;

    const ALIGNMENT: usize = 8;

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

    fn head_matrices(&mut self, heads: &[&dyn Tensor]) -> Result<HeadMatrices> {
        self.load_head_matrices(heads)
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

    fn route_rows(&mut self, capacity: usize, chosen: usize, width: usize) -> Result<Rows> {
        self.allocate_rows(padded(capacity) * chosen, width, false)
    }

    fn grouped_matrix(&mut self, members: Vec<Option<Projection<Self>>>) -> Result<GroupedMatrix> {
        self.new_grouped_matrix(members)
    }

    fn router(&mut self, rule: crate::Router) -> Result<Router> {
        self.new_router(rule)
    }

    fn kv_pool(&mut self, shape: KvShape, blocks: usize) -> Result<KvPool> {
        self.new_kv_pool(shape, blocks)
    }

    fn state_pool(&mut self, shape: StateShape, slots: usize) -> Result<StatePool> {
        self.new_state_pool(shape, slots)
    }

    fn set_width(rows: &mut Rows, width: usize) {
        assert!(width <= rows.max_width);
        rows.len = 0;
        rows.width = width;
    }

    fn begin(&mut self, batch: &Batch) {
        let sent = self.send_batch(batch);
        self.step = self.queue.note(sent).unwrap_or_default();
        self.attention.forget_plans();
    }

    fn embed(&mut self, table: &Matrix, batch: &Batch, out: &mut Rows) {
        assert!(table.scales.is_none() && table.inputs == out.width);
        assert!(batch.tokens.iter().all(|token| (*token as usize) < table.outputs));
        out.resize(batch.tokens.len());
        if table.is_in_blocks() {
            return self.embed_blocks(table, out);
        }
        let arguments =
            [table.data.handle, self.step.tokens, self.sampling.results.handle, out.width as u64, out.view()];
        self.queue.launch(self.kernels.embed, [out.padded(), 1], &arguments);
    }

    fn write_rows(&mut self, values: &[f32], first_row: usize, out: &mut Rows) {
        assert!(out.wide);
        out.resize(out.len.max(first_row + values.len() / out.width));
        let to = out.memory.handle + (first_row * out.width * size_of::<f32>()) as u64;
        let outcome = self.queue.flush().and_then(|()| self.staging.send_slice(&self.queue, to, values));
        self.queue.note(outcome);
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
        let delta = delta.map_or(0, Rows::view);
        let epsilon = epsilon.to_bits().into();
        let arguments = [residual.view(), delta, weight.view(), epsilon, width as u64, out.view()];
        self.queue.launch(self.kernels.add_norm, [out.padded(), 1], &arguments);
    }

    fn layer_norm(&mut self, residual: &mut Rows, delta: &Rows, terms: &Rows, epsilon: f32, out: &mut Rows) {
        let width = residual.width;
        assert_eq!([out.width, terms.width, delta.width], [width; 3]);
        assert!(width.is_multiple_of(8));
        out.resize(residual.len);
        let epsilon = epsilon.to_bits().into();
        let arguments = [residual.view(), delta.view(), terms.view(), epsilon, width as u64, out.view()];
        self.queue.launch(self.kernels.layer_norm, [out.padded(), 1], &arguments);
    }

    fn matmul(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) {
        assert_eq!((x.width, out.width), (weights.inputs, weights.outputs));
        out.resize(x.len);
        if x.len > 0 {
            let outcome = self.multiply(x, weights, out);
            self.queue.note(outcome);
        }
    }

    fn matmul_heads(&mut self, x: &Rows, weights: &HeadMatrices, out: &mut Rows) {
        out.resize(x.len);
        self.multiply_heads(x, weights, out);
    }

    fn rotations(&mut self, frequencies: &Rows, magnitudes: Option<&Rows>, batch: &Batch, out: &mut Rows) {
        assert!(frequencies.wide && out.width == 2 * frequencies.width);
        out.resize(batch.tokens.len());
        let magnitudes = magnitudes.map_or(0, |magnitudes| magnitudes.memory.handle);
        let arguments = [
            frequencies.memory.handle,
            magnitudes,
            self.step.rope_positions.0,
            self.step.rope_positions.1,
            frequencies.len as u64,
            frequencies.width as u64,
            out.view(),
        ];
        self.queue.launch(self.kernels.rotations, [out.padded(), 1], &arguments);
    }

    fn rope_and_store(&mut self, qkv: &mut Rows, rotations: &Rows, _: &Batch, kv: &mut KvPool, layer: usize) {
        self.rotate(qkv, rotations, kv, Some(layer));
    }

    fn rope_queries(&mut self, qkv: &mut Rows, rotations: &Rows, kv: &KvPool) {
        self.rotate(qkv, rotations, kv, None);
    }

    fn store_latent(
        &mut self,
        queries: &mut Rows,
        latents: &mut Rows,
        rotations: &Rows,
        _: &Batch,
        kv: &mut KvPool,
        layer: usize,
    ) {
        self.launch_store_latent(queries, latents, rotations, kv, layer);
    }

    fn scale_by_position(&mut self, x: &mut Rows, width: usize, _: &Batch, beta: f32, period: usize) {
        let [width_word, stride, period] = [width, x.width, period].map(|size| size as u64);
        let arguments = [x.view(), width_word, stride, self.step.positions, beta.to_bits().into(), period];
        self.queue.launch(self.kernels.scale_by_position, [x.padded(), column_blocks(width)], &arguments);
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
        out.resize(qkv.len);
        let outcome = self.attend(qkv, batch, kv, layer, attention_params, sinks, out);
        self.queue.note(outcome);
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
        out.resize(x.len);
        self.launch_convolution(x, weights, silu, batch, states.layer(layer), out);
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
        out.resize(qkv.len);
        self.launch_recurrence(recurrence, [qkv, gates, parameters], batch, states.layer(layer), out);
    }

    fn gated(&mut self, activation: Activation, gate: Columns<Rows>, up: Columns<Rows>, out: &mut Rows) {
        out.resize(gate.0.len);
        let [gate, up] = [gate, up].map(|Columns(rows, first)| {
            assert!(first + out.width <= rows.width && (first | rows.width).is_multiple_of(8));
            [rows.view_from(first), rows.width as u64]
        });
        self.launch_gated(activation, gate, up, [out.padded(), out.width], out.view());
    }

    fn activate(&mut self, activation: Activation, x: &mut Rows, bias: &Rows) {
        assert_eq!(x.width, bias.width);
        let [kind, alpha, limit] = activation_arguments(activation);
        let arguments = [x.view(), bias.view(), kind, alpha, limit, x.width as u64];
        self.queue.launch(self.kernels.activate, [x.padded(), column_blocks(x.width)], &arguments);
    }

    fn clamp(&mut self, x: &mut Rows, bounds: &Rows) {
        assert_eq!(x.width, bounds.width);
        let arguments = [x.view(), bounds.view(), x.width as u64];
        self.queue.launch(self.kernels.clamp, [x.padded(), column_blocks(x.width)], &arguments);
    }

    fn copy(&mut self, x: &Rows, out: &mut Rows) {
        assert!(x.width <= out.width);
        out.resize(x.len);
        self.copy_scaled(Some(x), 1.0, out);
    }

    fn zeros(&mut self, like: &Rows, out: &mut Rows) {
        out.resize(like.len);
        self.copy_scaled(None, 0.0, out);
    }

    fn scale(&mut self, x: &mut Rows, factor: f32) {
        self.copy_scaled(Some(x), factor, x);
    }

    fn soft_cap(&mut self, x: &mut Rows, cap: f32) {
        assert!(x.wide);
        let arguments = [x.memory.handle, x.width as u64, cap.to_bits().into()];
        self.queue.launch(self.kernels.soft_cap, [x.padded(), x.width.div_ceil(ROW_THREADS)], &arguments);
    }

    fn add_scaled(&mut self, x: &mut Rows, other: &Rows, factor: f32) {
        assert_eq!(x.len, other.len);
        self.add_rows(x, other, other.width, factor);
    }

    fn add_gated(&mut self, x: &mut Rows, other: &Rows, Columns(gates, column): Columns<Rows>) {
        assert!(gates.wide && (x.len, x.width) == (other.len, other.width));
        let gates_start = gates.memory.handle + (column * size_of::<f32>()) as u64;
        let arguments = [x.view(), other.view(), gates_start, gates.width as u64, x.width as u64];
        self.queue.launch(self.kernels.add_gated, [x.padded(), column_blocks(x.width)], &arguments);
    }

    fn add_bias(&mut self, x: &mut Rows, bias: &Rows) {
        self.add_rows(x, bias, 0, 1.0);
    }

    fn norm_heads(&mut self, x: &mut Rows, weights: &Rows, epsilon: f32) {
        assert!(weights.len * weights.width <= x.width && (weights.width | x.width).is_multiple_of(8));
        let grid = [x.padded(), weights.len.div_ceil(ROW_THREADS / self.queue.driver().info().warp)];
        let [heads, head_dim, width] = [weights.len, weights.width, x.width].map(|size| size as u64);
        let arguments = [x.view(), weights.view(), epsilon.to_bits().into(), heads, head_dim, width];
        self.queue.launch(self.kernels.norm_heads, grid, &arguments);
    }

    fn route(&mut self, router: &Router, logits: &Rows, routes: &mut Routes) {
        let outcome = self.launch_router(router, logits, routes);
        self.queue.note(outcome);
    }

    fn assign(&mut self, groups: &[Option<u16>], count: usize, routes: &mut Routes) {
        let outcome = self.send_routes(groups, count, routes);
        self.queue.note(outcome);
    }

    fn grouped_matmul(
        &mut self,
        x: &Rows,
        weights: &GroupedMatrix,
        routes: &Routes,
        store: Store,
        out: &mut Rows,
    ) {
        assert!(store == Store::Replace || out.len == routes.len());
        out.resize(routes.len());
        if x.len > 0 {
            let outcome = self.multiply_groups(x, weights, routes, store, out);
            self.queue.note(outcome);
        }
    }

    fn combine(&mut self, results: &Rows, routes: &Routes, out: &mut Rows) {
        out.resize(routes.rows);
        self.launch_combine(results, routes, out);
    }

    fn keep_logits_rows(&mut self, x: &mut Rows, batch: &Batch) {
        x.resize(batch.logits_indices.len());
        if let Some(first) =
            batch.logits_indices.iter().enumerate().position(|(to, from)| to != *from as usize)
        {
            let arguments = [x.view(), self.step.wanted, first as u64, x.len as u64, x.width as u64];
            self.queue.launch(self.kernels.keep_logits_rows, [1, column_blocks(x.width)], &arguments);
        }
    }

    fn sample(
        &mut self,
        logits: &mut Rows,
        sample_requests: &[SampleRequest],
        out: &mut [Option<SampledToken>],
    ) -> Result<()> {
        self.start_sample(logits, sample_requests);
        self.finish_sample(out)
    }

    fn start_sample(&mut self, logits: &mut Rows, sample_requests: &[SampleRequest]) -> bool {
        let outcome = self.sampling.start(&mut self.queue, logits, sample_requests);
        self.queue.note(outcome);
        true
    }

    fn finish_sample(&mut self, out: &mut [Option<SampledToken>]) -> Result<()> {
        self.sampling.finish(&mut self.queue, out)
    }

    fn block_bytes(kv: &KvPool) -> usize {
        kv.block(0).bytes()
    }

    fn read_block(&mut self, kv: &KvPool, block: u32, out: &mut Vec<u8>) -> Result<()> {
        self.staging.gather(&mut self.queue, kv.block(block), out)
    }

    fn write_block(&mut self, bytes: &[u8], kv: &mut KvPool, block: u32) -> Result<()> {
        self.staging.scatter(&mut self.queue, bytes, kv.block(block))
    }

    fn state_bytes(states: &StatePool) -> usize {
        states.slot(0).bytes()
    }

    fn read_state(&mut self, states: &StatePool, slot: u32, out: &mut Vec<u8>) -> Result<()> {
        self.staging.gather(&mut self.queue, states.slot(slot), out)
    }

    fn write_state(&mut self, bytes: &[u8], states: &mut StatePool, slot: u32) -> Result<()> {
        self.staging.scatter(&mut self.queue, bytes, states.slot(slot))
    }

    fn download(&mut self, x: &Rows) -> Result<Vec<f32>> {
        let dtype = if x.wide { Dtype::F32 } else { self.narrow };
        let ticket =
            self.staging.request(&mut self.queue, x.memory.handle, x.len * x.width * dtype.bytes())?;
        let bytes = self.staging.receive(&self.queue, ticket)?;
        Ok(bytes.chunks_exact(dtype.bytes()).map(|bytes| dtype.widen(bytes)).collect())
    }
}
