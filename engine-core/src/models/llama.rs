//! Llama: RMS norm, rotary positions, grouped-query attention and a gated SiLU feed-forward.

use anyhow::{Context, Result};
use roundhouse_kernels::{Batch, Device, Draw, Drawn, Tensor};

use super::Model;
use crate::config::Config;
use crate::scheduler::Capacity;
use crate::weights::Weights;

pub(crate) struct Llama<D: Device> {
    device: D,
    epsilon: f32,
    frequencies: D::Rows,
    embedding: D::Matrix,
    layers: Vec<Layer<D>>,
    final_norm: D::Rows,
    /// `None` where the embedding is the output head too.
    head: Option<D::Matrix>,
    kv: D::KvPool,
    rows: Activations<D>,
}

struct Layer<D: Device> {
    attention_norm: D::Rows,
    qkv: D::Matrix,
    output: D::Matrix,
    mlp_norm: D::Rows,
    gate_up: D::Matrix,
    down: D::Matrix,
}

struct Activations<D: Device> {
    residual: D::Rows,
    normed: D::Rows,
    delta: D::Rows,
    rotations: D::Rows,
    qkv: D::Rows,
    attended: D::Rows,
    gate_up: D::Rows,
    gated: D::Rows,
    logits: D::Rows,
}

impl<D: Device> Model for Llama<D> {
    fn forward(&mut self, batch: &Batch) {
        let (device, x, epsilon) = (&mut self.device, &mut self.rows, self.epsilon);
        device.embed(&self.embedding, batch, &mut x.residual);
        device.rotations(&self.frequencies, batch, &mut x.rotations);
        for (index, layer) in self.layers.iter().enumerate() {
            let delta = (index > 0).then_some(&x.delta);
            device.add_norm(&mut x.residual, delta, &layer.attention_norm, epsilon, &mut x.normed);
            device.matmul(&x.normed, &layer.qkv, &mut x.qkv);
            device.rope_and_store(&mut x.qkv, &x.rotations, batch, &mut self.kv, index);
            device.attention(&x.qkv, batch, &self.kv, index, &mut x.attended);
            if index + 1 == self.layers.len() {
                // The last keys and values are stored; from here on a row only leads to its logits.
                device.keep_wanted(&mut x.attended, batch);
                device.keep_wanted(&mut x.residual, batch);
            }
            device.matmul(&x.attended, &layer.output, &mut x.delta);

            device.add_norm(&mut x.residual, Some(&x.delta), &layer.mlp_norm, epsilon, &mut x.normed);
            device.matmul(&x.normed, &layer.gate_up, &mut x.gate_up);
            device.gated_silu(&x.gate_up, &mut x.gated);
            device.matmul(&x.gated, &layer.down, &mut x.delta);
        }
        device.add_norm(&mut x.residual, Some(&x.delta), &self.final_norm, epsilon, &mut x.normed);
        device.logits(&x.normed, self.head.as_ref().unwrap_or(&self.embedding), &mut x.logits);
    }

    fn sample(&mut self, draws: &[Draw], out: &mut [Option<Drawn>]) -> Result<()> {
        self.device.sample(&mut self.rows.logits, draws, out)
    }
}

impl<D: Device> Llama<D> {
    pub(crate) fn load(device: D, config: &Config, weights: Weights, capacity: Capacity) -> Result<Self> {
        let Config { vocabulary, hidden, intermediate, heads, kv, .. } = *config;
        let (queries, keys) = (heads * kv.head_dim, kv.kv_heads * kv.head_dim);
        let mut load = Loader { device, weights };
        let embedding = load.matrix("model", &[("embed_tokens", vocabulary)], hidden)?;
        let layers = (0..kv.layers).map(|index| {
            let layer = format!("model.layers.{index}");
            let (attention, mlp) = (format!("{layer}.self_attn"), format!("{layer}.mlp"));
            Ok(Layer {
                attention_norm: load.vector(&format!("{layer}.input_layernorm"), hidden)?,
                qkv: load.matrix(
                    &attention,
                    &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)],
                    hidden,
                )?,
                output: load.matrix(&attention, &[("o_proj", hidden)], queries)?,
                mlp_norm: load.vector(&format!("{layer}.post_attention_layernorm"), hidden)?,
                gate_up: load.matrix(
                    &mlp,
                    &[("gate_proj", intermediate), ("up_proj", intermediate)],
                    hidden,
                )?,
                down: load.matrix(&mlp, &[("down_proj", hidden)], intermediate)?,
            })
        });
        let layers = layers.collect::<Result<_>>()?;
        let final_norm = load.vector("model.norm", hidden)?;
        let Loader { mut device, mut weights } = load;
        let head = if config.tied_embeddings {
            weights.discard("lm_head.weight");
            None
        } else {
            Some(device.matrix(&[&weights.take("lm_head.weight", &[vocabulary, hidden])?])?)
        };
        weights.finish()?;

        let tokens = capacity.step_tokens;
        Ok(Self {
            epsilon: config.norm_epsilon,
            frequencies: device.upload(&config.frequencies, kv.head_dim / 2)?,
            embedding,
            layers,
            final_norm,
            head,
            kv: device.kv_pool(kv, capacity.blocks)?,
            rows: Activations {
                residual: device.rows(tokens, hidden)?,
                normed: device.rows(tokens, hidden)?,
                delta: device.rows(tokens, hidden)?,
                rotations: device.rows(tokens, kv.head_dim)?,
                qkv: device.rows(tokens, queries + 2 * keys)?,
                attended: device.rows(tokens, queries)?,
                gate_up: device.rows(tokens, 2 * intermediate)?,
                gated: device.rows(tokens, intermediate)?,
                logits: device.rows(capacity.sequences, vocabulary)?,
            },
            device,
        })
    }
}

struct Loader<D> {
    device: D,
    weights: Weights,
}

impl<D: Device> Loader<D> {
    fn vector(&mut self, name: &str, len: usize) -> Result<D::Rows> {
        self.device.upload(&self.weights.take(&format!("{name}.weight"), &[len])?.values()?, len)
    }

    /// Stacks the `parts` of a module, each a name and its number of outputs.
    fn matrix(&mut self, module: &str, parts: &[(&str, usize)], inputs: usize) -> Result<D::Matrix> {
        let take = |(name, outputs): &(&str, usize)| {
            self.weights.take(&format!("{module}.{name}.weight"), &[*outputs, inputs])
        };
        let stored = parts.iter().map(take).collect::<Result<Vec<_>>>()?;
        let tensors: Vec<&dyn Tensor> = stored.iter().map(|part| part as _).collect();
        self.device.matrix(&tensors).with_context(|| format!("cannot load `{module}`"))
    }
}
