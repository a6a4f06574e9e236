//! The operations that a model is written in. Each device implements them, so a model is written only once.

use std::ops::Range;

use anyhow::{Result, bail};

use crate::{AttentionParams, Batch, KvShape, SampleRequest, SampledToken, Tensor};

/// A row of a step that goes to an expert or an adapter, and how much of the result comes back.
#[derive(Clone, Copy, Debug)]
pub struct RoutedToken {
    pub row: u32,
    pub weight: f32,
}

/// What a model needs from a processor.
///
/// Operations submit work and cannot fail; a fault surfaces in [`Device::sample`], which waits for
/// the results. Shapes that do not fit each other are a bug in the model, and panic.
pub trait Device: Send + 'static {
    /// Weights, in the layout that suits the device.
    type Matrix: Send;
    /// Activations: one row per token of a step.
    type Rows: Send;
    type KvPool: Send;
    /// A list of [`RoutedToken`]s.
    type RoutedTokens: Send + Default;

    /// Bytes that could still be allocated.
    fn free_memory(&self) -> Result<u64>;
    /// Stacks `parts`, which share their width but may differ in type, into one matrix.
    fn matrix(&mut self, parts: &[&dyn Tensor]) -> Result<Self::Matrix>;
    fn has_fp8(&self) -> bool {
        false
    }
    /// Like [`Device::matrix`], but kept as float8 with a scale for each output.
    fn fp8_matrix(&mut self, _parts: &[&dyn Tensor]) -> Result<Self::Matrix> {
        bail!("this device has no FP8")
    }
    /// Rows that hold `values`, `width` to a row.
    fn upload(&mut self, values: &[f32], width: usize) -> Result<Self::Rows>;
    /// Room for `capacity` rows of `width` float32 values.
    fn rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows>;
    /// Rows on their way into or out of a matrix, which the device may round to 16 bits.
    fn narrow_rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows> {
        self.rows(capacity, width)
    }
    fn kv_pool(&mut self, shape: KvShape, blocks: usize) -> Result<Self::KvPool>;

    /// Opens a step. Until the next, every operation is given this same batch.
    fn begin(&mut self, _batch: &Batch) {}
    /// Looks up the row of `table` for each token.
    fn embed(&mut self, table: &Self::Matrix, batch: &Batch, out: &mut Self::Rows);
    /// Adds `delta` to `residual`, then writes the RMS norm of the sum, scaled by `weight`.
    fn add_norm(
        &mut self,
        residual: &mut Self::Rows,
        delta: Option<&Self::Rows>,
        weight: &Self::Rows,
        epsilon: f32,
        out: &mut Self::Rows,
    );
    /// `x` times the transpose of `weights`.
    fn matmul(&mut self, x: &Self::Rows, weights: &Self::Matrix, out: &mut Self::Rows);
    /// The product that yields logits. A device that otherwise rounds `x` for speed may keep it
    /// exact here, where the error would go straight into the logprobs.
    fn logits(&mut self, x: &Self::Rows, weights: &Self::Matrix, out: &mut Self::Rows) {
        self.matmul(x, weights, out);
    }
    /// For each token, the cosines and then the sines of its position times `frequencies`.
    fn rotations(&mut self, frequencies: &Self::Rows, batch: &Batch, out: &mut Self::Rows);
    /// Rotates the two halves of each query and key head against each other, and stores the keys
    /// and values. A row of `qkv` is all query heads, then all key heads, then all value heads.
    fn rope_and_store(
        &mut self,
        qkv: &mut Self::Rows,
        rotations: &Self::Rows,
        batch: &Batch,
        kv: &mut Self::KvPool,
        layer: usize,
    );
    /// Causal attention of each token's queries over its sequence's stored keys and values.
    fn attention(
        &mut self,
        qkv: &Self::Rows,
        batch: &Batch,
        kv: &Self::KvPool,
        layer: usize,
        out: &mut Self::Rows,
    ) {
        self.attention_with(qkv, batch, kv, layer, AttentionParams::default(), out);
    }
    /// Like [`Device::attention`], with a window or a scale of the layer's own.
    fn attention_with(
        &mut self,
        qkv: &Self::Rows,
        batch: &Batch,
        kv: &Self::KvPool,
        layer: usize,
        attention_params: AttentionParams,
        out: &mut Self::Rows,
    );
    /// SiLU of the first half of each row, times the second half.
    fn gated_silu(&mut self, x: &Self::Rows, out: &mut Self::Rows);
    /// The same with GELU, in its approximation by tanh.
    fn gated_gelu(&mut self, x: &Self::Rows, out: &mut Self::Rows);
    /// Adds the one row of `bias` to each row.
    fn add_bias(&mut self, x: &mut Self::Rows, bias: &Self::Rows);
    /// Replaces the first heads of each row by their RMS norms. `weights` has a row for each of them.
    fn norm_heads(&mut self, x: &mut Self::Rows, weights: &Self::Rows, epsilon: f32);
    fn set_routed_tokens(&mut self, routed: impl Iterator<Item = RoutedToken>, out: &mut Self::RoutedTokens);
    /// Copies the rows of `x` that a `part` of `routed` names.
    fn gather(
        &mut self,
        x: &Self::Rows,
        routed: &Self::RoutedTokens,
        part: Range<usize>,
        out: &mut Self::Rows,
    );
    /// The way back: adds each row of `x`, times its pick's weight, to the row that it was gathered from.
    /// The picks of a part are in ascending order of their rows.
    fn scatter_add(
        &mut self,
        x: &Self::Rows,
        routed: &Self::RoutedTokens,
        part: Range<usize>,
        out: &mut Self::Rows,
    );
    /// Waits for float32 rows in the middle of a step, and copies them. After a fault they are zeros.
    fn read(&mut self, x: &Self::Rows, out: &mut Vec<f32>);
    /// Drops every row whose logits the batch does not want.
    fn keep_logits_rows(&mut self, x: &mut Self::Rows, batch: &Batch);
    /// Draws one token from each row of `logits`, which it overwrites. A row whose logits are not
    /// numbers yields `None`.
    fn sample(
        &mut self,
        logits: &mut Self::Rows,
        sample_requests: &[SampleRequest],
        out: &mut [Option<SampledToken>],
    ) -> Result<()>;
    /// Submits the draws and returns at once, so that one more step can be submitted before
    /// [`Device::finish_sample`]. False, with nothing done, on a device that does not work on its own.
    fn start_sample(&mut self, _logits: &mut Self::Rows, _draws: &[SampleRequest]) -> bool {
        false
    }
    /// Waits for the oldest draws that were started.
    fn finish_sample(&mut self, _out: &mut [Option<SampledToken>]) -> Result<()> {
        bail!("no draws were started")
    }
    /// Copies rows to the host.
    fn download(&mut self, x: &Self::Rows) -> Result<Vec<f32>>;
}
