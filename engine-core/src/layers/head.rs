//! A draft head: a few layers that guess the next token but one, from the model's last hidden state and the token that
//! the model drew from it. Its own last state then stands in for the model's, for the guess after that.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use roundhouse_kernels::{Batch, Device};

use super::block::{Block, Pending};
use super::linear::{Linear, LinearConfig};
use super::loader::Loader;
use super::runtime::{Runtime, Workspace};
use super::{Config, Layout};
use crate::weights::Weights;

/// The two ways in which heads are built.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HeadKind {
    /// One more layer of the model. It norms its inputs, keeps keys of its own, and uses the model's output matrix.
    NextLayer,
    /// A narrow model that attends to the model's keys, and has its own output matrix.
    SharedKeys,
}

/// A head whose headers have been read.
pub(crate) struct HeadConfig {
    pub(crate) kind: HeadKind,
    config: Config,
    pub(crate) weights: Weights,
}

impl HeadConfig {
    /// The tokens that a head with its own keys sees.
    pub(crate) const WINDOW: usize = 2048;

    /// Fits the layers in `config` to the `model` that they guess for.
    pub(crate) fn new(kind: HeadKind, mut config: Config, weights: Weights, model: &Config) -> Result<Self> {
        ensure!(
            config.vocabulary == model.vocabulary,
            "it has another vocabulary than the model: {} tokens, and not {}",
            config.vocabulary,
            model.vocabulary
        );
        ensure!(
            kind == HeadKind::SharedKeys || config.hidden == model.hidden,
            "it is for a model whose width is {}, and not {}",
            config.hidden,
            model.hidden
        );
        ensure!(config.per_layer_inputs.is_none(), "its layers have embeddings of their own");
        config.context = model.context;
        config.eight_bit_kv = model.eight_bit_kv;
        for attention in config.attention_mut() {
            if kind == HeadKind::NextLayer {
                attention.params.window = NonZeroUsize::new(Self::WINDOW);
                continue;
            }
            let (layer, source) = model
                .last_with_keys(attention.params.window.is_some())
                .context("the model has no keys for it")?;
            ensure!(
                attention.head_dim == source.head_dim && attention.heads.is_multiple_of(source.kv_heads),
                "its attention heads do not fit the model's"
            );
            attention.kv_layer = Some(layer);
            attention.kv_heads = source.kv_heads;
            // The token that it starts from is in the window, but has no keys yet.
            attention.params.window =
                source.params.window.map(|window| NonZeroUsize::new(window.get() - 1).unwrap_or(window));
        }
        Ok(Self { kind, config, weights })
    }
}

/// What a head uses of its model, beside the [`Runtime`].
pub(super) struct Borrowed<'a, D: Device> {
    pub(super) embedding: &'a D::Matrix,
    pub(super) embedding_scale: f32,
    pub(super) output: &'a D::Matrix,
    pub(super) logits: &'a mut D::Rows,
}

/// A head on its model's device.
pub(super) struct Head<D: Device> {
    /// It takes the place of the model's while the head runs, as do `kv_pools` if there are any.
    workspace: Workspace<D>,
    kv_pools: Vec<D::KvPool>,
    /// That of the model's hidden states.
    width: usize,
    embedded: D::Rows,
    /// The embedding and the state side by side, in float32 and as a matrix takes them.
    joined: [D::Rows; 2],
    /// The same on the host, with a gap for the embedding.
    staged: Vec<f32>,
    input_norms: Option<D::Rows>,
    input: Linear<D>,
    blocks: Vec<Block<D>>,
    final_norm: D::Rows,
    /// For a head that is not of the model's width: its output matrix, and the matrix back to that width.
    outputs: Option<(D::Matrix, Linear<D>)>,
}

impl<D: Device> Head<D> {
    /// Loads a head beside the model that `model` has loaded. `blocks` is the room for its own keys. The loader is
    /// given back in any case, since it has the device.
    pub(super) fn load<'a>(
        model: Loader<'a, D>,
        head: &HeadConfig,
        step_tokens: usize,
        blocks: usize,
    ) -> (Loader<'a, D>, Result<Self>) {
        let rounding = model.layout.blocks.filter(|_| head.weights.quantised().is_none());
        let layout = Layout { step_tokens, fp8: false, blocks: rounding, ..model.layout };
        let mut load = Loader::new(model.device, &head.config, head.weights.clone(), layout);
        if head.kind == HeadKind::SharedKeys {
            load.kv_shapes.clone_from(&model.kv_shapes);
            load.kv_places.clone_from(&model.kv_places);
        }
        let loaded = Self::load_parts(&mut load, head.kind, model.config.hidden, blocks);
        (Loader { device: load.device, ..model }, loaded)
    }

    fn load_parts(load: &mut Loader<D>, kind: HeadKind, width: usize, kv_blocks: usize) -> Result<Self> {
        let hidden = load.config.hidden;
        let input = Linear::whole(load, "head.input".into(), hidden, LinearConfig::new(2 * width, false))?;
        let blocks = Block::load_all(load)?;
        let final_norm = load.norm("model.norm", 1.0)?;
        let mut input_norms = None;
        let mut outputs = None;
        let mut kv_pools = Vec::new();
        match kind {
            HeadKind::NextLayer => {
                let mut weights = load.norm_values("head.embedding_norm", width, 1.0)?;
                weights.extend(load.norm_values("head.state_norm", width, 1.0)?);
                input_norms = Some(load.device.upload(&weights, width)?);
                for shape in &load.kv_shapes {
                    kv_pools.push(load.device.kv_pool(*shape, kv_blocks)?);
                }
            }
            HeadKind::SharedKeys => {
                let table = if load.has("lm_head") { "lm_head" } else { "model.embed_tokens" };
                let state =
                    Linear::whole(load, "head.output".into(), width, LinearConfig::new(hidden, false))?;
                outputs = Some((load.table(table, hidden)?, state));
            }
        }
        let workspace = load.workspace()?;
        let Loader { device, layout, .. } = load;
        let embedded = device.rows(layout.step_tokens, width)?;
        let joined =
            [device.rows(layout.step_tokens, 2 * width)?, device.narrow_rows(layout.step_tokens, 2 * width)?];
        let staged = Vec::new();
        Ok(Self {
            workspace,
            kv_pools,
            width,
            embedded,
            joined,
            staged,
            input_norms,
            input,
            blocks,
            final_norm,
            outputs,
        })
    }

    fn trade_places(&mut self, runtime: &mut Runtime<D>) {
        runtime.trade(&mut self.workspace);
        if !self.kv_pools.is_empty() {
            std::mem::swap(&mut self.kv_pools, &mut runtime.kv_pools);
        }
    }

    /// Each row's input is its token and one of `states`. Computes the logits that the batch wants, and returns those
    /// rows' own states.
    pub(super) fn forward(
        &mut self,
        runtime: &mut Runtime<D>,
        model: Borrowed<D>,
        batch: &Batch,
        states: &[f32],
    ) -> Result<Vec<f32>> {
        self.trade_places(runtime);
        runtime.begin(batch);
        self.join_inputs(runtime, &model, batch, states);
        let mut pending = Pending::Nothing;
        let (last, earlier) = self.blocks.split_last().context("the head has no layers")?;
        for block in earlier {
            pending = block.forward(runtime, batch, pending, |_| ());
        }
        let mut own_states = Ok(Vec::new());
        // The last block is a feed-forward, which leaves nothing for later tokens.
        if !batch.logits_indices.is_empty() {
            pending = last.forward(runtime, batch, pending, |_| ());
            let Runtime { device, rows: x, lora, epsilon, .. } = runtime;
            pending.add_norm(device, x, &self.final_norm, *epsilon);
            device.keep_logits_rows(&mut x.normed, batch);
            own_states = match &self.outputs {
                Some((output, state)) => {
                    device.logits(&x.normed, output, model.logits);
                    state.apply(device, lora, &x.normed, &mut self.embedded);
                    device.download(&self.embedded)
                }
                None => {
                    device.logits(&x.normed, model.output, model.logits);
                    device.download(&x.normed)
                }
            };
        }
        self.trade_places(runtime);
        own_states
    }

    /// From the batch's tokens and `states` to `residual`.
    fn join_inputs(&mut self, runtime: &mut Runtime<D>, model: &Borrowed<D>, batch: &Batch, states: &[f32]) {
        let Runtime { device, rows: x, lora, epsilon, .. } = runtime;
        let [wide, narrow] = &mut self.joined;
        self.staged.resize(2 * states.len(), 0.0);
        for (row, state) in self.staged.chunks_exact_mut(2 * self.width).zip(states.chunks_exact(self.width))
        {
            row[self.width..].copy_from_slice(state);
        }
        D::set_width(wide, 2 * self.width);
        device.write_rows(&self.staged, 0, wide);
        device.embed(model.embedding, batch, &mut self.embedded);
        if model.embedding_scale != 1.0 {
            device.scale(&mut self.embedded, model.embedding_scale);
        }
        device.copy(&self.embedded, wide);
        if let Some(weights) = &self.input_norms {
            device.norm_heads(wide, weights, *epsilon);
        }
        device.copy(wide, narrow);
        self.input.apply(device, lora, narrow, &mut x.residual);
    }
}
