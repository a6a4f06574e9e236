//! Llama: RMS norm, rotary positions, grouped-query attention and a gated SiLU feed-forward.

use anyhow::{Context, Result};
use roundhouse_kernels::{Batch, Device, Draw, Drawn, Tensor};

use super::{Layout, Model};
use crate::config::Config;
use crate::weights::Weights;

pub(crate) struct Llama<D: Device> {
    pub(crate) device: D,
    epsilon: f32,
    frequencies: D::Rows,
    embedding: D::Matrix,
    layers: Vec<Layer<D>>,
    final_norm: D::Rows,
    /// `None` where the embedding is the output head too.
    head: Option<D::Matrix>,
    kv: D::KvPool,
    pub(crate) blocks: usize,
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
        device.begin(batch);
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

    fn start_sample(&mut self, draws: &[Draw]) -> bool {
        self.device.start_sample(&mut self.rows.logits, draws)
    }

    fn finish_sample(&mut self, out: &mut [Option<Drawn>]) -> Result<()> {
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
        let Config { vocabulary, hidden, intermediate, heads, kv, .. } = *config;
        let (queries, keys) = (heads * kv.head_dim, kv.kv_heads * kv.head_dim);
        let mut load = Loader { device, weights, fp8: layout.fp8 };
        let embedding = load.table("model.embed_tokens", vocabulary, hidden)?;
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
        let head =
            (!config.tied_embeddings).then(|| load.table("lm_head", vocabulary, hidden)).transpose()?;
        let Loader { mut device, mut weights, .. } = load;
        weights.discard("lm_head.weight");
        weights.finish()?;

        let tokens = layout.step_tokens;
        let rows = Activations {
            residual: device.rows(tokens, hidden)?,
            normed: device.narrow_rows(tokens, hidden)?,
            delta: device.narrow_rows(tokens, hidden)?,
            rotations: device.rows(tokens, kv.head_dim)?,
            qkv: device.narrow_rows(tokens, queries + 2 * keys)?,
            attended: device.narrow_rows(tokens, queries)?,
            gate_up: device.narrow_rows(tokens, 2 * intermediate)?,
            gated: device.narrow_rows(tokens, intermediate)?,
            logits: device.rows(layout.sequences, vocabulary)?,
        };
        let (frequencies, blocks) = (device.upload(&config.frequencies, kv.head_dim / 2)?, blocks(&device)?);
        let (kv, epsilon) = (device.kv_pool(kv, blocks)?, config.norm_epsilon);
        Ok(Self { device, epsilon, frequencies, embedding, layers, final_norm, head, kv, blocks, rows })
    }

    /// Stores the last step's last keys and values in every layer, for a batch with as many tokens. A
    /// benchmark fills the pool so, at little cost.
    pub(crate) fn store_again(&mut self, batch: &Batch) {
        self.device.begin(batch);
        for layer in 0..self.layers.len() {
            self.device.rope_and_store(&mut self.rows.qkv, &self.rows.rotations, batch, &mut self.kv, layer);
        }
    }
}

struct Loader<D> {
    device: D,
    weights: Weights,
    fp8: bool,
}

impl<D: Device> Loader<D> {
    fn vector(&mut self, name: &str, len: usize) -> Result<D::Rows> {
        self.device.upload(&self.weights.take(&format!("{name}.weight"), &[len])?.values()?, len)
    }

    /// A row for each token. It is never float8.
    fn table(&mut self, name: &str, tokens: usize, width: usize) -> Result<D::Matrix> {
        let stored = self.weights.take(&format!("{name}.weight"), &[tokens, width])?;
        self.device.matrix(&[&stored]).with_context(|| format!("cannot load `{name}`"))
    }

    /// Stacks the `parts` of a module, each a name and its number of outputs.
    fn matrix(&mut self, module: &str, parts: &[(&str, usize)], inputs: usize) -> Result<D::Matrix> {
        let take = |(name, outputs): &(&str, usize)| {
            self.weights.take(&format!("{module}.{name}.weight"), &[*outputs, inputs])
        };
        let stored = parts.iter().map(take).collect::<Result<Vec<_>>>()?;
        let tensors: Vec<&dyn Tensor> = stored.iter().map(|part| part as _).collect();
        let stays_fp8 = self.device.has_fp8() && tensors.iter().all(|part| part.fp8_scales().is_some());
        let matrix = if self.fp8 || stays_fp8 {
            self.device.fp8_matrix(&tensors)
        } else {
            self.device.matrix(&tensors)
        };
        matrix.with_context(|| format!("cannot load `{module}`"))
    }
}
