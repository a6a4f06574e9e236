//! A whole model on a device: the embedding, the blocks in turn, and the output head.

use anyhow::{Context, Result, bail};
use roundhouse_kernels::{Batch, Device, ROPE_AXES, SampleRequest, SampledToken};

use super::block::{Block, Pending};
use super::loader::Loader;
use super::per_layer::PerLayerEmbedding;
use super::runtime::{Activations, Rotations, Runtime};
use super::{Config, Encoding, Layout, Tower};
use crate::config::Rope;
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
        self.run_layers(batch);
        let Runtime { device, rows: x, .. } = &mut self.runtime;
        device.logits(&x.normed, self.head.as_ref().unwrap_or(&self.embedding), &mut self.logits);
        if let Some(cap) = self.logit_cap {
            device.soft_cap(&mut self.logits, cap);
        }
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

fn rotations<D: Device>(device: &mut D, rope: &Rope, head_dim: usize, tokens: usize) -> Result<Rotations<D>> {
    let half = head_dim / 2;
    let axes = if rope.sections.is_some() { ROPE_AXES } else { 1 };
    let mut frequencies = vec![0.0; axes * half];
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        frequencies[rope.axis(pair) * half + pair] = *frequency;
    }
    let magnitudes = rope.magnitude.map(|magnitude| {
        let mut magnitudes = vec![1.0; half];
        magnitudes[..rope.frequencies.len()].fill(magnitude);
        device.upload(&magnitudes, half)
    });
    Ok(Rotations {
        magnitudes: magnitudes.transpose()?,
        frequencies: device.upload(&frequencies, half)?,
        rows: device.rows(tokens, head_dim)?,
    })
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
        let mut load = Loader::new(device, config, weights, layout);
        let embedding = load.table("model.embed_tokens", config.hidden)?;
        let per_layer =
            config.per_layer_inputs.map(|width| PerLayerEmbedding::load(&mut load, width)).transpose()?;
        let mut blocks = Vec::new();
        for (layer, configs) in config.layers.iter().enumerate() {
            for block in configs {
                blocks.push(Block::load(&mut load, layer, block)?);
            }
        }
        let last_storing = blocks.iter().rposition(Block::stores);
        let last_storing =
            last_storing.context("no layer of the model has attention or a recurrent mixer")?;
        let tail = blocks[last_storing + 1..].iter().any(Block::mixes_tokens).then(Batch::default);
        let final_norm = load.norm("model.norm", config.logit_scale)?;
        let is_tied = config.tied_embeddings.unwrap_or(!load.has("lm_head"));
        let head = (!is_tied).then(|| load.table("lm_head", config.hidden)).transpose()?;
        load.weights.discard("lm_head.");
        load.finish()?;

        let Loader { mut device, lora, widths, ropes, kv_shapes, .. } = load;
        let tokens = layout.step_tokens;
        let rows = Activations::new(&mut device, tokens, config.hidden, widths)?;
        let logits = device.rows(layout.sequences, config.vocabulary)?;
        let rotations = ropes.iter().map(|(rope, head_dim)| rotations(&mut device, rope, *head_dim, tokens));
        let rotations = rotations.collect::<Result<_>>()?;
        let caches = size_caches(&device)?;
        let kv_pools = kv_shapes.iter().map(|shape| {
            device.kv_pool(*shape, if shape.windowed { caches.window_blocks } else { caches.blocks })
        });
        let kv_pools = kv_pools.collect::<Result<_>>()?;
        let states = config.state_shape().map(|shape| device.state_pool(shape, caches.states)).transpose()?;
        let epsilon = config.norm_epsilon;
        Ok(Self {
            runtime: Runtime { device, rows, lora, rotations, kv_pools, kv_shapes, states, epsilon },
            caches,
            tower: None,
            draft: None,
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

    /// From the batch's tokens to `normed`, for the rows whose logits it wants.
    fn run_layers(&mut self, batch: &Batch) {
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
            let Runtime { device, rows: x, lora, .. } = runtime;
            device.keep_logits_rows(&mut x.gated, batch);
            device.keep_logits_rows(&mut x.residual, batch);
            if has_per_layer {
                device.keep_logits_rows(&mut x.per_layer, batch);
            }
            lora.keep_logits_rows();
        });

        if !batch.logits_indices.is_empty() {
            let mut batch = batch;
            if let Some(tail) = &mut self.tail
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

    /// What would go into the output head for those rows.
    pub(crate) fn last_states(&mut self, batch: &Batch) -> Result<Vec<f32>> {
        self.run_layers(batch);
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
