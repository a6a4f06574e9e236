//! A whole model on a device: the embedding, the blocks in turn, and the output head.

use anyhow::{Context, Result, bail};
use roundhouse_kernels::{Batch, Device, SampleRequest, SampledToken};

use super::block::{Block, Pending};
use super::head::{Borrowed, Head};
use super::loader::Loader;
use super::per_layer::PerLayerEmbedding;
use super::runtime::{Runtime, Workspace};
use super::{Config, Encoding, HeadConfig, Layout, Tower};
use crate::scheduler::CacheKind;
use crate::weights::Weights;

/// A model on its device, with its caches.
pub(crate) trait Model: Send + 'static {
    /// Stores the batch's keys, values and states, and computes the logits that it wants.
    fn forward(&mut self, batch: &Batch);
    /// Draws from those logits. An error means that the device is lost.
    fn sample(&mut self, sample_requests: &[SampleRequest], out: &mut [Option<SampledToken>]) -> Result<()>;
    /// Starts those draws without waiting, if the device can; one more step may then be submitted.
    fn start_sample(&mut self, _draws: &[SampleRequest]) -> bool {
        false
    }
    /// Waits for the oldest draws that were started.
    fn finish_sample(&mut self, _out: &mut [Option<SampledToken>]) -> Result<()> {
        bail!("no draws were started")
    }
    /// Runs a step of the draft model, and draws from its logits.
    fn run_draft(
        &mut self,
        _batch: &Batch,
        _draws: &[SampleRequest],
        _out: &mut [Option<SampledToken>],
    ) -> Result<()> {
        bail!("there is no draft model")
    }
    /// Like [`Model::forward`], and returns the last hidden states of some rows, for the draft head.
    fn forward_keeping(&mut self, _batch: &Batch, _rows: KeptRows) -> Result<Vec<f32>> {
        bail!("there is no draft head")
    }
    /// Runs a step of the draft head, with a hidden state for each row, and draws from its logits. Returns its own
    /// state for each draw. No draws of the model's may be under way.
    fn run_head(
        &mut self,
        _batch: &Batch,
        _states: &[f32],
        _draws: &[SampleRequest],
        _out: &mut [Option<SampledToken>],
    ) -> Result<Vec<f32>> {
        bail!("there is no draft head")
    }
    /// The size of one entry of a cache, as the next two copy it.
    fn entry_bytes(&self, _kind: CacheKind) -> usize {
        0
    }
    /// Appends what a cache has in this place to `out`. An error means that the device is lost.
    fn read_entry(&mut self, _kind: CacheKind, _place: u32, _out: &mut Vec<u8>) -> Result<()> {
        bail!("the model has no caches")
    }
    fn write_entry(&mut self, _bytes: &[u8], _kind: CacheKind, _place: u32) -> Result<()> {
        bail!("the model has no caches")
    }
    /// Does a little of the work on an image, between two steps. True once that is all done.
    fn encode_piece(&mut self, _encoding: &mut Encoding) -> Result<bool> {
        bail!("the model has no vision tower")
    }
}

/// The rows of a batch that go through all layers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KeptRows {
    WithLogits,
    All,
}

/// A draft head to load, and the room that it needs.
#[derive(Clone, Copy)]
pub(crate) struct HeadLayout<'a> {
    pub(crate) config: &'a HeadConfig,
    pub(crate) step_tokens: usize,
    /// For its own keys.
    pub(crate) blocks: usize,
    /// A head that was not asked for must not keep the model from starting.
    pub(crate) is_optional: bool,
}

/// The room in each of a model's caches.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CacheSizes {
    /// KV blocks of the layers that see the whole context.
    pub(crate) blocks: usize,
    /// KV blocks of the layers with a sliding window.
    pub(crate) window_blocks: usize,
    /// Slots for recurrent states.
    pub(crate) states: usize,
}

impl CacheSizes {
    /// For a model whose layers all see the whole context.
    pub(crate) fn of_blocks(blocks: usize) -> Self {
        Self { blocks, ..Self::default() }
    }
}

/// A decoder model on a device: its weights, its caches, and the buffers of a step.
pub(crate) struct Decoder<D: Device> {
    runtime: Runtime<D>,
    pub(crate) caches: CacheSizes,
    pub(crate) tower: Option<Tower<D>>,
    /// A small model that guesses for this one, on a device of its own.
    pub(crate) draft: Option<Box<Self>>,
    draft_head: Option<Head<D>>,
    embedding: D::Matrix,
    embedding_scale: f32,
    per_layer: Option<PerLayerEmbedding<D>>,
    blocks: Vec<Block<D>>,
    /// The last block that stores anything for later tokens. From there on a row only leads to its logits.
    last_storing: usize,
    /// The batch of those rows alone, if later blocks attend to the keys of earlier ones.
    tail: Option<Batch>,
    final_norm: D::Rows,
    /// `None` where the embedding is the output head too.
    head: Option<D::Matrix>,
    logit_cap: Option<f32>,
    logits: D::Rows,
}

impl<D: Device> Model for Decoder<D> {
    fn forward(&mut self, batch: &Batch) {
        self.run_layers(batch, KeptRows::WithLogits);
        self.compute_logits();
    }

    fn forward_keeping(&mut self, batch: &Batch, rows: KeptRows) -> Result<Vec<f32>> {
        self.run_layers(batch, rows);
        let Runtime { device, rows: x, .. } = &mut self.runtime;
        let states = device.download(&x.normed)?;
        if rows == KeptRows::All {
            device.keep_logits_rows(&mut x.normed, batch);
        }
        self.compute_logits();
        Ok(states)
    }

    fn run_head(
        &mut self,
        batch: &Batch,
        states: &[f32],
        draws: &[SampleRequest],
        out: &mut [Option<SampledToken>],
    ) -> Result<Vec<f32>> {
        let model = Borrowed {
            embedding: &self.embedding,
            embedding_scale: self.embedding_scale,
            output: self.head.as_ref().unwrap_or(&self.embedding),
            logits: &mut self.logits,
        };
        let head = self.draft_head.as_mut().context("there is no draft head")?;
        let own_states = head.forward(&mut self.runtime, model, batch, states)?;
        if !draws.is_empty() {
            self.sample(draws, out)?;
        }
        Ok(own_states)
    }

    fn sample(&mut self, sample_requests: &[SampleRequest], out: &mut [Option<SampledToken>]) -> Result<()> {
        self.runtime.device.sample(&mut self.logits, sample_requests, out)
    }

    fn start_sample(&mut self, sample_requests: &[SampleRequest]) -> bool {
        self.runtime.device.start_sample(&mut self.logits, sample_requests)
    }

    fn finish_sample(&mut self, out: &mut [Option<SampledToken>]) -> Result<()> {
        self.runtime.device.finish_sample(out)
    }

    fn run_draft(
        &mut self,
        batch: &Batch,
        draws: &[SampleRequest],
        out: &mut [Option<SampledToken>],
    ) -> Result<()> {
        let draft = self.draft.as_mut().context("there is no draft model")?;
        self.runtime.device.trade_threads(draft.device());
        draft.forward(batch);
        let outcome = draft.sample(draws, out);
        self.runtime.device.trade_threads(draft.device());
        outcome
    }

    fn entry_bytes(&self, kind: CacheKind) -> usize {
        self.runtime.entry_bytes(kind)
    }

    fn read_entry(&mut self, kind: CacheKind, place: u32, out: &mut Vec<u8>) -> Result<()> {
        self.runtime.read_entry(kind, place, out)
    }

    fn write_entry(&mut self, bytes: &[u8], kind: CacheKind, place: u32) -> Result<()> {
        self.runtime.write_entry(bytes, kind, place)
    }

    fn encode_piece(&mut self, encoding: &mut Encoding) -> Result<bool> {
        let tower = self.tower.as_mut().context("the model has no vision tower")?;
        tower.encode_piece(&mut self.runtime.device, encoding)
    }
}

impl<D: Device> Decoder<D> {
    /// `size_caches` is called once all else is on the device.
    pub(crate) fn load(
        device: D,
        config: &Config,
        weights: Weights,
        layout: Layout,
        size_caches: impl FnOnce(&D) -> Result<CacheSizes>,
    ) -> Result<Self> {
        Self::load_with_head(device, config, weights, layout, None, size_caches)
    }

    pub(crate) fn load_with_head(
        device: D,
        config: &Config,
        weights: Weights,
        layout: Layout,
        with_head: Option<HeadLayout>,
        size_caches: impl FnOnce(&D) -> Result<CacheSizes>,
    ) -> Result<Self> {
        let mut load = Loader::new(device, config, weights, layout);
        let embedding = load.table("model.embed_tokens", config.hidden)?;
        let per_layer =
            config.per_layer_inputs.map(|width| PerLayerEmbedding::load(&mut load, width)).transpose()?;
        let blocks = Block::load_all(&mut load)?;
        let last_storing = blocks.iter().rposition(Block::stores);
        let last_storing =
            last_storing.context("no layer of the model has attention or a recurrent mixer")?;
        let tail = blocks[last_storing + 1..].iter().any(Block::mixes_tokens).then(Batch::default);
        let final_norm = load.norm("model.norm", config.logit_scale)?;
        let is_tied = config.tied_embeddings.unwrap_or(!load.has("lm_head"));
        let head = (!is_tied).then(|| load.table("lm_head", config.hidden)).transpose()?;
        load.weights.discard("lm_head.");
        load.finish()?;

        let mut draft_head = None;
        if let Some(HeadLayout { config, step_tokens, blocks, is_optional }) = with_head {
            let loaded;
            (load, loaded) = Head::load(load, config, step_tokens, blocks);
            match loaded {
                Ok(loaded) => draft_head = Some(loaded),
                Err(error) if is_optional => tracing::warn!("the model's draft head is left out: {error:#}"),
                Err(error) => return Err(error.context("cannot load the `draft`")),
            }
        }

        let Workspace { rows, lora, rotations, epsilon } = load.workspace()?;
        let Loader { mut device, kv_shapes, .. } = load;
        let logits = device.rows(layout.sequences, config.vocabulary)?;
        let caches = size_caches(&device)?;
        let kv_pools = kv_shapes.iter().map(|shape| {
            device.kv_pool(*shape, if shape.windowed { caches.window_blocks } else { caches.blocks })
        });
        let kv_pools = kv_pools.collect::<Result<_>>()?;
        let states = config.state_shape().map(|shape| device.state_pool(shape, caches.states)).transpose()?;
        Ok(Self {
            runtime: Runtime { device, rows, lora, rotations, kv_pools, kv_shapes, states, epsilon },
            caches,
            tower: None,
            draft: None,
            draft_head,
            embedding,
            embedding_scale: config.embedding_scale,
            per_layer,
            blocks,
            last_storing,
            tail,
            final_norm,
            head,
            logit_cap: config.logit_cap,
            logits,
        })
    }

    pub(crate) fn has_draft_head(&self) -> bool {
        self.draft_head.is_some()
    }

    /// From `normed` to `logits`.
    fn compute_logits(&mut self) {
        let Runtime { device, rows: x, .. } = &mut self.runtime;
        device.logits(&x.normed, self.head.as_ref().unwrap_or(&self.embedding), &mut self.logits);
        if let Some(cap) = self.logit_cap {
            device.soft_cap(&mut self.logits, cap);
        }
    }

    /// From the batch's tokens to `normed`, for the rows that are `kept`.
    fn run_layers(&mut self, batch: &Batch, kept: KeptRows) {
        let runtime = &mut self.runtime;
        runtime.begin(batch);
        runtime.device.embed(&self.embedding, batch, &mut runtime.rows.residual);
        if self.embedding_scale != 1.0 {
            runtime.device.scale(&mut runtime.rows.residual, self.embedding_scale);
        }
        for image in &batch.embeddings {
            runtime.device.write_rows(
                &image.values[image.part.clone()],
                image.first_row,
                &mut runtime.rows.residual,
            );
        }
        if let Some(per_layer) = &self.per_layer {
            per_layer.forward(runtime, batch);
        }

        let mut pending = Pending::Nothing;
        for block in &self.blocks[..self.last_storing] {
            pending = block.forward(runtime, batch, pending, |_| ());
        }
        let has_per_layer = self.per_layer.is_some();
        pending = self.blocks[self.last_storing].forward(runtime, batch, pending, |runtime| {
            if kept == KeptRows::All {
                return;
            }
            let Runtime { device, rows: x, lora, .. } = runtime;
            device.keep_logits_rows(&mut x.gated, batch);
            device.keep_logits_rows(&mut x.residual, batch);
            if has_per_layer {
                device.keep_logits_rows(&mut x.per_layer, batch);
            }
            lora.keep_logits_rows();
        });

        if kept == KeptRows::All || !batch.logits_indices.is_empty() {
            let mut batch = batch;
            if let Some(tail) = &mut self.tail
                && kept == KeptRows::WithLogits
                && batch.logits_indices.len() < batch.tokens.len()
            {
                tail.keep_logits_rows_of(batch);
                runtime.begin(tail);
                batch = tail;
            }
            for block in &self.blocks[self.last_storing + 1..] {
                pending = block.forward(runtime, batch, pending, |_| ());
            }
        }
        pending.add_norm(&mut runtime.device, &mut runtime.rows, &self.final_norm, runtime.epsilon);
    }

    /// What would go into the output head for the rows whose logits the batch wants.
    pub(crate) fn last_states(&mut self, batch: &Batch) -> Result<Vec<f32>> {
        self.run_layers(batch, KeptRows::WithLogits);
        self.runtime.device.download(&self.runtime.rows.normed)
    }

    pub(crate) fn device(&mut self) -> &mut D {
        &mut self.runtime.device
    }

    /// Stores `qkv` as the batch's keys and values in each of the first pool's `layers`. A benchmark fills the pool
    /// so, at little cost, after a step with as many tokens.
    pub(crate) fn store(&mut self, qkv: &mut D::Rows, batch: &Batch, layers: usize) {
        let Runtime { device, rotations, kv_pools, .. } = &mut self.runtime;
        device.begin(batch);
        for layer in 0..layers {
            device.rope_and_store(qkv, &rotations[0].rows, batch, &mut kv_pools[0], layer);
        }
    }
}
