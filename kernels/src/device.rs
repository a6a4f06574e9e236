//! The operations that a model is written in. Each device implements them, so a model is written only once.

use anyhow::{Result, bail};

use crate::{
    AttentionParams, Batch, KvShape, Projection, Recurrence, Router, SampleRequest, SampledToken, StateShape,
    Tensor,
};

/// What [`Device::gated`] does to a gate, before it multiplies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Identity,
    Relu,
    Sigmoid,
    Silu,
    /// In its approximation by tanh.
    Gelu,
    ExactGelu,
    /// The gate times the sigmoid of `alpha` times the gate, which is first cut to `limit`. What it multiplies is
    /// cut to that limit on both sides, and raised by one.
    ClampedSilu {
        alpha: f32,
        limit: f32,
    },
}

/// Rows, from the column with this index on.
pub struct Columns<'a, R>(pub &'a R, pub usize);

/// What a product does with the values that are in its result already.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    Replace,
    Add,
}

/// What a model needs from a processor.
///
/// Operations submit work and cannot fail; a fault surfaces in [`Device::sample`], which waits for
/// the results. Shapes that do not fit each other are a bug in the model, and panic.
pub trait Device: Sized + Send + 'static {
    /// Weights, in the layout that suits the device.
    type Matrix: Send;
    /// A matrix for each head of a row.
    type HeadMatrices: Send;
    /// Activations: one row per token of a step.
    type Rows: Send;
    type KvPool: Send;
    /// Slots, each of which holds one recurrent state for all layers.
    type StatePool: Send;
    /// A matrix for each group. A group is an expert or an adapter.
    type GroupedMatrix: Send;
    type Router: Send;
    /// The groups that the rows of a step go through. Every row has as many routes, which follow each other.
    type Routes: Send + Default;

    /// The width of rows of activations, and each column at which an operation starts, is a multiple of this.
    const ALIGNMENT: usize;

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
    /// The heads all have one shape.
    fn head_matrices(&mut self, heads: &[&dyn Tensor]) -> Result<Self::HeadMatrices>;
    /// Rows that hold `values`, `width` to a row.
    fn upload(&mut self, values: &[f32], width: usize) -> Result<Self::Rows>;
    /// Room for `capacity` rows of `width` float32 values.
    fn rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows>;
    /// Rows on their way into or out of a matrix, which the device may round to 16 bits.
    fn narrow_rows(&mut self, capacity: usize, width: usize) -> Result<Self::Rows> {
        self.rows(capacity, width)
    }
    /// Such rows, with room for `chosen` routes of each of `capacity` tokens.
    fn route_rows(&mut self, capacity: usize, chosen: usize, width: usize) -> Result<Self::Rows> {
        self.narrow_rows(capacity * chosen, width)
    }
    /// The members may differ in format and in size. A group may have none.
    fn grouped_matrix(&mut self, members: Vec<Option<Projection<Self>>>) -> Result<Self::GroupedMatrix>;
    fn router(&mut self, rule: Router) -> Result<Self::Router>;
    fn kv_pool(&mut self, shape: KvShape, blocks: usize) -> Result<Self::KvPool>;
    fn state_pool(&mut self, shape: StateShape, slots: usize) -> Result<Self::StatePool>;
    /// Empties `rows`, and gives them a width that is at most the one that they were made with.
    fn set_width(rows: &mut Self::Rows, width: usize);

    /// Swaps the host's threads with those of another device, so that two models which take turns need only one set.
    fn trade_threads(&mut self, _other: &mut Self) {}
    /// Opens a step. Until the next, every operation is given this same batch.
    fn begin(&mut self, _batch: &Batch) {}
    /// Looks up the row of `table` for each token.
    fn embed(&mut self, table: &Self::Matrix, batch: &Batch, out: &mut Self::Rows);
    /// Overwrites float32 rows from `first_row` on, and adds those that `out` does not have yet.
    fn write_rows(&mut self, values: &[f32], first_row: usize, out: &mut Self::Rows);
    /// Adds `delta` to `residual`, then writes the RMS norm of the sum, scaled by `weight`.
    fn add_norm(
        &mut self,
        residual: &mut Self::Rows,
        delta: Option<&Self::Rows>,
        weight: &Self::Rows,
        epsilon: f32,
        out: &mut Self::Rows,
    );
    /// Adds `delta` and a bias to `residual`, then writes the layer norm of the sum. The three rows of `terms` are that
    /// bias, the norm's weight, and its shift.
    fn layer_norm(
        &mut self,
        residual: &mut Self::Rows,
        delta: &Self::Rows,
        terms: &Self::Rows,
        epsilon: f32,
        out: &mut Self::Rows,
    );
    /// `x` times the transpose of `weights`.
    fn matmul(&mut self, x: &Self::Rows, weights: &Self::Matrix, out: &mut Self::Rows);
    /// Each head of `x` times the transpose of its own matrix. If a head has more values than the matrix has inputs,
    /// the rest follow its outputs as they are.
    fn matmul_heads(&mut self, x: &Self::Rows, weights: &Self::HeadMatrices, out: &mut Self::Rows);
    /// The product that yields logits. A device that otherwise rounds `x` for speed may keep it
    /// exact here, where the error would go straight into the logprobs.
    fn logits(&mut self, x: &Self::Rows, weights: &Self::Matrix, out: &mut Self::Rows) {
        self.matmul(x, weights, out);
    }
    /// For each token, the cosines and then the sines of its position times `frequencies`, each times its
    /// entry in `magnitudes`. If `frequencies` has a row for each of several axes, their angles are added up.
    fn rotations(
        &mut self,
        frequencies: &Self::Rows,
        magnitudes: Option<&Self::Rows>,
        batch: &Batch,
        out: &mut Self::Rows,
    );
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
    /// Rotates only the queries of such rows, for a layer that attends to another's keys and values.
    fn rope_queries(&mut self, qkv: &mut Self::Rows, rotations: &Self::Rows, kv: &Self::KvPool);
    /// The way into a latent pool. A row of `latents`, like each head of `queries`, is a latent and then a rotary part.
    /// This rotates those parts, and stores the rows of `latents`, which it may overwrite. Attention then takes the
    /// queries alone, and gives a latent for each.
    fn store_latent(
        &mut self,
        queries: &mut Self::Rows,
        latents: &mut Self::Rows,
        rotations: &Self::Rows,
        batch: &Batch,
        kv: &mut Self::KvPool,
        layer: usize,
    );
    /// Multiplies the first `width` values of each row by `1 + beta * ln(1 + position / period)`, where the
    /// division rounds down.
    fn scale_by_position(
        &mut self,
        x: &mut Self::Rows,
        width: usize,
        batch: &Batch,
        beta: f32,
        period: usize,
    );
    /// Attention of each token's queries over its sequence's stored keys and values.
    fn attention(
        &mut self,
        qkv: &Self::Rows,
        batch: &Batch,
        kv: &Self::KvPool,
        layer: usize,
        out: &mut Self::Rows,
    ) {
        self.attention_with(qkv, batch, kv, layer, AttentionParams::default(), None, out);
    }
    /// Like [`Device::attention`], with a window or a scale of the layer's own. `sinks` is one row with a score
    /// for each head, which takes part in the softmax and has no value.
    #[expect(clippy::too_many_arguments)]
    fn attention_with(
        &mut self,
        qkv: &Self::Rows,
        batch: &Batch,
        kv: &Self::KvPool,
        layer: usize,
        attention_params: AttentionParams,
        sinks: Option<&Self::Rows>,
        out: &mut Self::Rows,
    );
    /// A causal convolution of each of the first channels of `x`, and optionally its SiLU. `weights` has a row for
    /// each tap, the oldest first, and then one of biases.
    #[expect(clippy::too_many_arguments)]
    fn convolve(
        &mut self,
        x: &Self::Rows,
        weights: &Self::Rows,
        silu: bool,
        batch: &Batch,
        states: &mut Self::StatePool,
        layer: usize,
        out: &mut Self::Rows,
    );
    /// Runs each sequence's tokens through a [`Recurrence`]. A row of `qkv` is all queries, keys and values in turn.
    /// A row of `gates` is float32: each head's gate, and for the delta rule then each head's second. `parameters`
    /// has three rows with a value for each head: rates, biases and skips.
    #[expect(clippy::too_many_arguments)]
    fn recur(
        &mut self,
        recurrence: Recurrence,
        qkv: &Self::Rows,
        gates: &Self::Rows,
        parameters: &Self::Rows,
        batch: &Batch,
        states: &mut Self::StatePool,
        layer: usize,
        out: &mut Self::Rows,
    );
    /// The activation of `gate` times `up`, for as many columns as `out` has.
    fn gated(
        &mut self,
        activation: Activation,
        gate: Columns<Self::Rows>,
        up: Columns<Self::Rows>,
        out: &mut Self::Rows,
    );
    /// Adds the one row of `bias` to each row, and applies an activation.
    fn activate(&mut self, activation: Activation, x: &mut Self::Rows, bias: &Self::Rows);
    /// Keeps each value between those of its column in the two rows of `bounds`.
    fn clamp(&mut self, x: &mut Self::Rows, bounds: &Self::Rows);
    /// Copies each row of `x` to the start of a row of `out`, which is at least as wide.
    fn copy(&mut self, x: &Self::Rows, out: &mut Self::Rows);
    /// Makes `out` as many rows of zeros as `like` has.
    fn zeros(&mut self, like: &Self::Rows, out: &mut Self::Rows);
    fn scale(&mut self, x: &mut Self::Rows, factor: f32);
    /// Replaces each float32 value by `cap * tanh(value / cap)`.
    fn soft_cap(&mut self, x: &mut Self::Rows, cap: f32);
    /// Adds `other` times `factor` to `x`, row by row.
    fn add_scaled(&mut self, x: &mut Self::Rows, other: &Self::Rows, factor: f32);
    /// Adds each row of `other` to that of `x`, times the sigmoid of one float32 gate.
    fn add_gated(&mut self, x: &mut Self::Rows, other: &Self::Rows, gates: Columns<Self::Rows>);
    /// Adds the one row of `bias` to each row.
    fn add_bias(&mut self, x: &mut Self::Rows, bias: &Self::Rows);
    /// Replaces the first heads of each row by their RMS norms. `weights` has a row for each of them.
    fn norm_heads(&mut self, x: &mut Self::Rows, weights: &Self::Rows, epsilon: f32);
    /// Chooses the experts of each row of `logits`, which is float32 and starts with a value for each expert.
    fn route(&mut self, router: &Self::Router, logits: &Self::Rows, routes: &mut Self::Routes);
    /// Gives each row one route: to its entry in `groups`, which is below `count`, or nowhere. Within a step, it is
    /// called at most once for the same `routes`.
    fn assign(&mut self, groups: &[Option<u16>], count: usize, routes: &mut Self::Routes);
    /// Multiplies each route's row of `x` by its group's matrix, and adds that one's bias. `x` has a row for each token or
    /// for each route, and `out` for each route. A small matrix takes the first columns of both, and all that no matrix
    /// reaches stays as it is.
    fn grouped_matmul(
        &mut self,
        x: &Self::Rows,
        weights: &Self::GroupedMatrix,
        routes: &Self::Routes,
        store: Store,
        out: &mut Self::Rows,
    );
    /// For each token, the sum of its routes' `results` times their weights.
    fn combine(&mut self, results: &Self::Rows, routes: &Self::Routes, out: &mut Self::Rows);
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
    /// The bytes that [`Device::read_block`] gives.
    fn block_bytes(kv: &Self::KvPool) -> usize;
    /// Appends a block of all layers to `out`, in the device's own layout. It is for use between steps.
    fn read_block(&mut self, kv: &Self::KvPool, block: u32, out: &mut Vec<u8>) -> Result<()>;
    /// Puts such bytes into a block.
    fn write_block(&mut self, bytes: &[u8], kv: &mut Self::KvPool, block: u32) -> Result<()>;
    /// These three do the same for a recurrent state.
    fn state_bytes(states: &Self::StatePool) -> usize;
    fn read_state(&mut self, states: &Self::StatePool, slot: u32, out: &mut Vec<u8>) -> Result<()>;
    fn write_state(&mut self, bytes: &[u8], states: &mut Self::StatePool, slot: u32) -> Result<()>;
    /// Copies rows to the host.
    fn download(&mut self, x: &Self::Rows) -> Result<Vec<f32>>;
}
