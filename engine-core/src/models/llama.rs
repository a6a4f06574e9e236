//! Llama: RMS norm, rotary positions, grouped-query attention and a gated feed-forward. The other
//! [families](crate::config::FAMILIES) are this, with parts that it leaves out.

use anyhow::Result;
use roundhouse_kernels::{AttentionParams, Batch, Device, SampleRequest, SampledToken};

use super::adapters::LoraBatch;
use super::experts::{Experts, Routing};
use super::loader::{Linear, Loader};
use super::{Layout, Model};
use crate::config::Config;
use crate::weights::Weights;

/// A decoder model on a device: its weights, its KV pool, and the buffers of a step.
pub(crate) struct Llama<D: Device> {
    pub(crate) device: D,
    gelu: bool,
    epsilon: f32,
    /// For the norms of the residual. Gemma multiplies its embeddings by the root of their size. Here the
    /// residual stays smaller by that factor, which those norms undo.
    residual_epsilon: f32,
    /// For all layers, and for those with a window if they have their own.
    ropes: Vec<Rope<D>>,
    embedding: D::Matrix,
    layers: Vec<Layer<D>>,
    final_norm: D::Rows,
    /// `None` where the embedding is the output head too.
    head: Option<D::Matrix>,
    kv: D::KvPool,
    pub(crate) blocks: usize,
    rows: Activations<D>,
    routing: Option<Routing<D>>,
    lora_batch: LoraBatch<D>,
}

/// One set of rotary frequencies, and their rotations for the current step.
struct Rope<D: Device> {
    frequencies: D::Rows,
    rotations: D::Rows,
}

/// The weights of one decoder layer.
struct Layer<D: Device> {
    attention_norm: D::Rows,
    qkv: Linear<D>,
    /// A row for each query and key head.
    head_norms: Option<D::Rows>,
    rope: usize,
    attention_params: AttentionParams,
    output: Linear<D>,
    mlp_norm: D::Rows,
    mlp: Mlp<D>,
    /// The norms of what attention and the feed-forward add to the residual.
    post_norms: Option<[D::Rows; 2]>,
}

/// A layer's feed-forward block: one network, or a mixture of experts.
enum Mlp<D: Device> {
    Dense { gate_up: Linear<D>, down: Linear<D> },
    Sparse(Experts<D>),
}

/// The buffers that a step's activations pass through, allocated once.
struct Activations<D: Device> {
    residual: D::Rows,
    normed: D::Rows,
    delta: D::Rows,
    qkv: D::Rows,
    attended: D::Rows,
    gate_up: D::Rows,
    gated: D::Rows,
    logits: D::Rows,
}

impl<D: Device> Model for Llama<D> {
    fn forward(&mut self, batch: &Batch) {
        let Self { device, rows: x, lora_batch, residual_epsilon: epsilon, .. } = self;
        let post_norm = |device: &mut D, x: &mut Activations<D>, layer: &Layer<D>, which: usize| {
            if let Some(weights) = &layer.post_norms {
                device.add_norm(&mut x.delta, None, &weights[which], self.epsilon, &mut x.normed);
                std::mem::swap(&mut x.delta, &mut x.normed);
            }
        };
        device.begin(batch);
        lora_batch.begin(device, batch);
        device.embed(&self.embedding, batch, &mut x.residual);
        for rope in &mut self.ropes {
            device.rotations(&rope.frequencies, batch, &mut rope.rotations);
        }
        // Whether `delta` is still to be added to the residual.
        let mut pending = false;
        for (index, layer) in self.layers.iter().enumerate() {
            let delta = pending.then_some(&x.delta);
            device.add_norm(&mut x.residual, delta, &layer.attention_norm, *epsilon, &mut x.normed);
            layer.qkv.apply(device, lora_batch, &x.normed, &mut x.qkv);
            if let Some(weights) = &layer.head_norms {
                device.norm_heads(&mut x.qkv, weights, self.epsilon);
            }
            device.rope_and_store(&mut x.qkv, &self.ropes[layer.rope].rotations, batch, &mut self.kv, index);
            device.attention_with(&x.qkv, batch, &self.kv, index, layer.attention_params, &mut x.attended);
            if index + 1 == self.layers.len() {
                // The last keys and values are stored; from here on a row only leads to its logits.
                device.keep_logits_rows(&mut x.attended, batch);
                device.keep_logits_rows(&mut x.residual, batch);
                lora_batch.keep_logits_rows();
            }
            layer.output.apply(device, lora_batch, &x.attended, &mut x.delta);
            post_norm(device, x, layer, 0);

            device.add_norm(&mut x.residual, Some(&x.delta), &layer.mlp_norm, *epsilon, &mut x.normed);
            pending = matches!(layer.mlp, Mlp::Dense { .. });
            match (&layer.mlp, &mut self.routing) {
                (Mlp::Dense { gate_up, down }, _) => {
                    gate_up.apply(device, lora_batch, &x.normed, &mut x.gate_up);
                    let gated = if self.gelu { D::gated_gelu } else { D::gated_silu };
                    gated(device, &x.gate_up, &mut x.gated);
                    down.apply(device, lora_batch, &x.gated, &mut x.delta);
                    post_norm(device, x, layer, 1);
                }
                (Mlp::Sparse(experts), Some(routing)) => {
                    experts.add(device, routing, &x.normed, &mut x.residual)
                }
                (Mlp::Sparse(_), None) => unreachable!("a model with experts has room to route"),
            }
        }
        device.add_norm(
            &mut x.residual,
            pending.then_some(&x.delta),
            &self.final_norm,
            *epsilon,
            &mut x.normed,
        );
        device.logits(&x.normed, self.head.as_ref().unwrap_or(&self.embedding), &mut x.logits);
    }

    fn sample(&mut self, sample_requests: &[SampleRequest], out: &mut [Option<SampledToken>]) -> Result<()> {
        self.device.sample(&mut self.rows.logits, sample_requests, out)
    }

    fn start_sample(&mut self, sample_requests: &[SampleRequest]) -> bool {
        self.device.start_sample(&mut self.rows.logits, sample_requests)
    }

    fn finish_sample(&mut self, out: &mut [Option<SampledToken>]) -> Result<()> {
        self.device.finish_sample(out)
    }
}

impl<D: Device> Llama<D> {
    /// `blocks` sizes the KV pool, once all else is on the device.
    pub(crate) fn load(
        device: D,
        config: &Config,
        weights: Weights,
        layout: Layout,
        blocks: impl FnOnce(&D) -> Result<usize>,
    ) -> Result<Self> {
        let Config { family, vocabulary, hidden, intermediate, heads, kv, .. } = *config;
        let mut load = Loader::new(device, config, weights, layout);
        let embedding = load.table("model.embed_tokens", vocabulary, hidden)?;
        let layers: Vec<_> =
            (0..kv.layers).map(|index| Layer::load(&mut load, config, index)).collect::<Result<_>>()?;
        let final_norm = load.norm("model.norm", hidden, 1.0)?;
        let head =
            (!config.tied_embeddings).then(|| load.table("lm_head", vocabulary, hidden)).transpose()?;
        let (mut device, lora_batch) = load.finish()?;

        let tokens = layout.step_tokens;
        // Where all layers have experts, no tensor has vouched for this size.
        let is_dense = |layer: &Layer<D>| matches!(layer.mlp, Mlp::Dense { .. });
        let intermediate = if layers.iter().any(is_dense) { intermediate } else { hidden };
        let rows = Activations {
            residual: device.rows(tokens, hidden)?,
            normed: device.narrow_rows(tokens, hidden)?,
            delta: device.narrow_rows(tokens, hidden)?,
            qkv: device.narrow_rows(tokens, (heads + 2 * kv.kv_heads) * kv.head_dim)?,
            attended: device.narrow_rows(tokens, heads * kv.head_dim)?,
            gate_up: device.narrow_rows(tokens, 2 * intermediate)?,
            gated: device.narrow_rows(tokens, intermediate)?,
            logits: device.rows(layout.sequences, vocabulary)?,
        };
        let routing = config.experts.as_ref().map(|moe| Routing::new(&mut device, moe, hidden, tokens));
        let routing = routing.transpose()?;
        let ropes = [&config.frequencies].into_iter().chain(&config.local_frequencies).map(|frequencies| {
            let frequencies = device.upload(frequencies, kv.head_dim / 2)?;
            Ok(Rope { frequencies, rotations: device.rows(tokens, kv.head_dim)? })
        });
        let ropes = ropes.collect::<Result<_>>()?;
        let blocks = blocks(&device)?;
        Ok(Self {
            kv: device.kv_pool(kv, blocks)?,
            device,
            gelu: family.gemma,
            epsilon: config.norm_epsilon,
            residual_epsilon: config.norm_epsilon / if family.gemma { hidden as f32 } else { 1.0 },
            ropes,
            embedding,
            layers,
            final_norm,
            head,
            blocks,
            rows,
            routing,
            lora_batch,
        })
    }

    /// Stores the last step's last keys and values in every layer, for a batch with as many tokens. A
    /// benchmark fills the pool so, at little cost.
    pub(crate) fn store_again(&mut self, batch: &Batch) {
        self.device.begin(batch);
        for layer in 0..self.layers.len() {
            self.device.rope_and_store(
                &mut self.rows.qkv,
                &self.ropes[0].rotations,
                batch,
                &mut self.kv,
                layer,
            );
        }
    }
}

impl<D: Device> Layer<D> {
    fn load(load: &mut Loader<D>, config: &Config, index: usize) -> Result<Self> {
        let Config { family, hidden, intermediate, heads, kv, attention_bias, mlp_bias, .. } = *config;
        let queries = heads * kv.head_dim;
        let keys = kv.kv_heads * kv.head_dim;
        let attention_params = config.attention_params[index];
        let name = |module: &str| format!("model.layers.{index}.{module}");
        let attention = name("self_attn");
        let mlp = name("mlp");

        let qkv = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        let gate_up = [("gate_proj", intermediate), ("up_proj", intermediate)];
        let head_norms = [("q_norm", heads), ("k_norm", kv.kv_heads)];
        let mlp_norm = if family.gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        let mut post_norm = |module| load.norm(&name(module), hidden, (hidden as f32).sqrt().recip());
        Ok(Self {
            post_norms: match family.gemma {
                true => {
                    Some([post_norm("post_attention_layernorm")?, post_norm("post_feedforward_layernorm")?])
                }
                false => None,
            },
            attention_norm: load.norm(&name("input_layernorm"), hidden, 1.0)?,
            qkv: load.linear(&attention, &qkv, hidden, attention_bias || family.qkv_bias)?,
            head_norms: family
                .head_norms
                .then(|| load.norms(&attention, head_norms, kv.head_dim))
                .transpose()?,
            rope: usize::from(attention_params.window.is_some() && config.local_frequencies.is_some()),
            attention_params,
            output: load.linear(&attention, &[("o_proj", hidden)], queries, attention_bias)?,
            mlp_norm: load.norm(&name(mlp_norm), hidden, 1.0)?,
            mlp: match config.experts.as_ref().filter(|moe| moe.layers[index]) {
                Some(moe) => Mlp::Sparse(Experts::load(load, &mlp, moe, hidden)?),
                None => Mlp::Dense {
                    gate_up: load.linear(&mlp, &gate_up, hidden, mlp_bias)?,
                    down: load.linear(&mlp, &[("down_proj", hidden)], intermediate, mlp_bias)?,
                },
            },
        })
    }
}
