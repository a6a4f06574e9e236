//! The operations. One that is more than a launch has a file of its own.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::attention::KvPool;
use super::matrix::Matrix;
use super::routed::RoutedTokens;
use super::{Gpu, ROW_THREADS, Rows, Step, column_blocks, padded};
use crate::{
    AttentionParams, BLOCK_TOKENS, Batch, Device, Dtype, KvShape, RoutedToken, SampleRequest, SampledToken,
    Tensor,
};

impl Device for Gpu {
    type Matrix = Matrix;
    type Rows = Rows;
    type KvPool = KvPool;
    type RoutedTokens = RoutedTokens;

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
        let rows = padded(batch.tokens.len());
        let words = &mut self.batch.words;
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
        words[wanted..][..batch.logits_indices.len()].copy_from_slice(&batch.logits_indices);
        words.extend_from_slice(&batch.blocks);

        let only_decodes = [batch.spans.len(), batch.logits_indices.len()] == [batch.tokens.len(); 2];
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
        if !table.blocks.is_empty() {
            return self.embed_blocks(table, out);
        }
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
        let delta = delta.map_or(0, Rows::view);
        let epsilon = epsilon.to_bits().into();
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

    fn attention_with(
        &mut self,
        qkv: &Rows,
        batch: &Batch,
        kv: &KvPool,
        layer: usize,
        attention_params: AttentionParams,
        out: &mut Rows,
    ) {
        out.resize(qkv.len);
        let outcome = self.attend(qkv, batch, kv, layer, attention_params, out);
        self.queue.note(outcome);
    }

    fn gated_silu(&mut self, x: &Rows, out: &mut Rows) {
        assert_eq!(x.width, 2 * out.width);
        out.resize(x.len);
        let grid = [out.padded(), column_blocks(out.width)];
        self.queue.launch(self.kernels.gated_silu, grid, &[x.view(), out.width as u64, out.view()]);
    }

    fn gated_gelu(&mut self, x: &Rows, out: &mut Rows) {
        assert_eq!(x.width, 2 * out.width);
        out.resize(x.len);
        let grid = [out.padded(), column_blocks(out.width)];
        self.queue.launch(self.kernels.gated_gelu, grid, &[x.view(), out.width as u64, out.view()]);
    }

    fn add_bias(&mut self, x: &mut Rows, bias: &Rows) {
        assert_eq!(x.width, bias.width);
        let grid = [x.padded(), column_blocks(x.width)];
        self.queue.launch(self.kernels.add_bias, grid, &[x.view(), bias.view(), x.width as u64]);
    }

    fn norm_heads(&mut self, x: &mut Rows, weights: &Rows, epsilon: f32) {
        assert!(weights.len * weights.width <= x.width && (weights.width | x.width).is_multiple_of(8));
        let grid = [x.padded(), weights.len.div_ceil(ROW_THREADS / self.queue.driver().info().warp)];
        let [heads, head_dim, width] = [weights.len, weights.width, x.width].map(|size| size as u64);
        let arguments = [x.view(), weights.view(), epsilon.to_bits().into(), heads, head_dim, width];
        self.queue.launch(self.kernels.norm_heads, grid, &arguments);
    }

    fn set_routed_tokens(&mut self, routed: impl Iterator<Item = RoutedToken>, out: &mut RoutedTokens) {
        let outcome = self.send_picks(routed, out);
        self.queue.note(outcome);
    }

    fn gather(&mut self, x: &Rows, routed: &RoutedTokens, part: Range<usize>, out: &mut Rows) {
        out.resize(part.len());
        self.move_rows(self.kernels.gather, x, routed, part, out);
    }

    fn scatter_add(&mut self, x: &Rows, routed: &RoutedTokens, part: Range<usize>, out: &mut Rows) {
        assert_eq!(x.len, part.len());
        self.move_rows(self.kernels.scatter_add, x, routed, part, out);
    }

    fn read(&mut self, x: &Rows, out: &mut Vec<f32>) {
        assert!(x.wide);
        out.clear();
        out.resize(x.len * x.width, 0.0);
        let outcome = self.read_now(x, out);
        self.queue.note(outcome);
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

    fn download(&mut self, x: &Rows) -> Result<Vec<f32>> {
        let dtype = if x.wide { Dtype::F32 } else { self.narrow };
        let ticket =
            self.staging.request(&mut self.queue, x.memory.handle, x.len * x.width * dtype.bytes())?;
        let bytes = self.staging.receive(&self.queue, ticket)?;
        Ok(bytes.chunks_exact(dtype.bytes()).map(|bytes| dtype.widen(bytes)).collect())
    }
}
