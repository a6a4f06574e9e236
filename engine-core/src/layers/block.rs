//! A residual block: a norm, an operation, and the addition of its result to the residual.

use anyhow::{Context, Result};
use roundhouse_kernels::{Batch, Device};

use super::attention::Attention;
use super::experts::Mixture;
use super::latent::Latent;
use super::linear::{Linear, LinearConfig};
use super::loader::Loader;
use super::mlp::Mlp;
use super::per_layer::PerLayerGate;
use super::recurrent::Recurrent;
use super::runtime::{Activations, Runtime, Widths};
use super::{AttentionConfig, ExpertsConfig, LatentConfig, MlpConfig, RecurrentConfig};

/// What a block computes.
#[derive(Clone)]
pub(crate) enum OpConfig {
    Attention(AttentionConfig),
    Latent(LatentConfig),
    Recurrent(RecurrentConfig),
    Mlp(MlpConfig),
    Experts(ExpertsConfig),
    /// The layer's own embedding of the token, gated by the residual.
    PerLayerInput,
}

/// An operation between its norms. Those go by their names within a layer.
#[derive(Clone)]
pub(crate) struct BranchConfig {
    pub(crate) norm: Option<&'static str>,
    pub(crate) op: OpConfig,
    /// Each of several branches has one, and a lone branch has none.
    pub(crate) post_norm: Option<&'static str>,
}

/// One addition to the residual.
#[derive(Clone)]
pub(crate) struct BlockConfig {
    /// Each reads the same residual, and their results are summed. Several need a `post_norm`.
    pub(crate) branches: Vec<BranchConfig>,
    pub(crate) post_norm: Option<&'static str>,
    /// What the result is multiplied by.
    pub(crate) scale: f32,
    /// The name of a stored number that the whole residual is multiplied by afterwards.
    pub(crate) residual_scale: Option<&'static str>,
}

impl BlockConfig {
    pub(crate) fn new(norm: Option<&'static str>, op: OpConfig) -> Self {
        Self {
            branches: vec![BranchConfig { norm, op, post_norm: None }],
            post_norm: None,
            scale: 1.0,
            residual_scale: None,
        }
    }

    /// The usual layer: a mixer of tokens and then a feed-forward, each after a norm.
    pub(crate) fn layer(mixer: OpConfig, feed_forward: OpConfig) -> Vec<Self> {
        vec![
            Self::new(Some("input_layernorm"), mixer),
            Self::new(Some("post_attention_layernorm"), feed_forward),
        ]
    }

    /// The same with a norm after each too, and perhaps several feed-forwards.
    pub(crate) fn sandwich(mixer: OpConfig, feed_forwards: Vec<BranchConfig>) -> Vec<Self> {
        let mixer = Self::new(Some("input_layernorm"), mixer);
        let feed_forward =
            Self { branches: feed_forwards, post_norm: Some("post_feedforward_layernorm"), ..mixer };
        vec![Self { post_norm: Some("post_attention_layernorm"), ..mixer }, feed_forward]
    }
}

/// An operation on a device. Some leave their last matrix to the block.
enum Op<D: Device> {
    Attention(Attention<D>, Linear<D>),
    Latent(Box<Latent<D>>, Linear<D>),
    Recurrent(Recurrent<D>, Linear<D>),
    Mlp(Mlp<D>),
    Experts(Box<Mixture<D>>),
    PerLayerInput(PerLayerGate<D>, Linear<D>),
}

struct Branch<D: Device> {
    /// The weights of the norm, or without a norm ones.
    norm: D::Rows,
    has_norm: bool,
    op: Op<D>,
    post_norm: Option<D::Rows>,
}

/// A residual block on a device.
pub(super) struct Block<D: Device> {
    branches: Vec<Branch<D>>,
    /// With the block's scales in its weights.
    post_norm: Option<D::Rows>,
    scale: f32,
    residual_scale: f32,
    hidden: usize,
}

/// The buffer that holds what is still to be added to the residual. The next norm adds it.
#[derive(Clone, Copy)]
pub(super) enum Pending {
    Nothing,
    Delta,
    PostNormed,
}

impl Pending {
    /// Makes the addition, and writes the norm of the sum to `normed`.
    pub(super) fn add_norm<D: Device>(
        self,
        device: &mut D,
        x: &mut Activations<D>,
        weights: &D::Rows,
        epsilon: f32,
    ) {
        let added = match self {
            Self::Nothing => None,
            Self::Delta => Some(&x.delta),
            Self::PostNormed => Some(&x.post_normed),
        };
        device.add_norm(&mut x.residual, added, weights, epsilon, &mut x.normed);
    }
}

impl<D: Device> Op<D> {
    fn load(load: &mut Loader<D>, layer: usize, config: &OpConfig) -> Result<Self> {
        let hidden = load.config.hidden;
        let layer_name = format!("model.layers.{layer}");
        let name = |module: &str| format!("{layer_name}.{module}");
        Ok(match config {
            OpConfig::Attention(config) => {
                let attention = Attention::load(load, &name("self_attn"), layer, config)?;
                let linear = LinearConfig::new(config.queries_width(), config.output_bias);
                Self::Attention(attention, Linear::whole(load, name("self_attn.o_proj"), hidden, linear)?)
            }
            OpConfig::Latent(config) => {
                let attention = Box::new(Latent::load(load, &name("self_attn"), layer, config)?);
                let linear = LinearConfig::new(config.heads * config.value_dim, config.biased);
                Self::Latent(attention, Linear::whole(load, name("self_attn.o_proj"), hidden, linear)?)
            }
            OpConfig::Recurrent(config) => {
                let (mixer, output) = Recurrent::load(load, &layer_name, config)?;
                Self::Recurrent(mixer, output)
            }
            OpConfig::Mlp(config) => {
                Self::Mlp(Mlp::load(load, &name(config.module), config, LinearConfig::new(hidden, false))?)
            }
            OpConfig::Experts(config) => Self::Experts(Box::new(Mixture::load(load, &name("mlp"), config)?)),
            OpConfig::PerLayerInput => {
                let width =
                    load.config.per_layer_inputs.context("the layers have no embeddings of their own")?;
                let gate = PerLayerGate::load(load, name("per_layer_input_gate"), layer, width)?;
                let linear = LinearConfig::new(width, false);
                Self::PerLayerInput(gate, Linear::whole(load, name("per_layer_projection"), hidden, linear)?)
            }
        })
    }

    /// From `normed` to `delta`. `after_mixing` runs once the tokens have been mixed, if this operation does that.
    fn forward(
        &self,
        runtime: &mut Runtime<D>,
        batch: &Batch,
        hidden: usize,
        after_mixing: impl Fn(&mut Runtime<D>),
    ) {
        let output = match self {
            Self::Attention(attention, output) => {
                attention.forward(runtime, batch);
                after_mixing(runtime);
                output
            }
            Self::Latent(attention, output) => {
                attention.forward(runtime, batch);
                after_mixing(runtime);
                output
            }
            Self::Recurrent(mixer, output) => {
                mixer.forward(runtime, batch);
                after_mixing(runtime);
                output
            }
            Self::PerLayerInput(gate, output) => {
                gate.forward(runtime);
                output
            }
            Self::Mlp(mlp) => {
                let Runtime { device, rows: x, lora, .. } = runtime;
                return mlp.apply(device, lora, &x.normed, [&mut x.projected, &mut x.gated], &mut x.delta);
            }
            Self::Experts(experts) => return experts.forward(runtime, hidden),
        };
        output.apply(&mut runtime.device, &mut runtime.lora, &runtime.rows.gated, &mut runtime.rows.delta);
    }
}

impl<D: Device> Block<D> {
    /// The blocks of all layers, in their order.
    pub(super) fn load_all(load: &mut Loader<D>) -> Result<Vec<Self>> {
        let mut blocks = Vec::new();
        for (layer, configs) in load.config.layers.iter().enumerate() {
            for block in configs {
                blocks.push(Self::load(load, layer, block)?);
            }
        }
        Ok(blocks)
    }

    fn load(load: &mut Loader<D>, layer: usize, config: &BlockConfig) -> Result<Self> {
        let hidden = load.config.hidden;
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        let mut branches = Vec::new();
        for BranchConfig { norm, op, post_norm } in &config.branches {
            branches.push(Branch {
                norm: match norm {
                    Some(norm) => load.norm(&name(norm), 1.0)?,
                    None => load.device.upload(&vec![1.0; hidden], hidden)?,
                },
                has_norm: norm.is_some(),
                op: Op::load(load, layer, op)?,
                post_norm: post_norm.map(|norm| load.norm(&name(norm), 1.0)).transpose()?,
            });
        }
        let residual_scale = config.residual_scale.map(|scale| load.values(&name(scale), 1)).transpose()?;
        let residual_scale = residual_scale.map_or(1.0, |values| values[0]);
        let scale = config.scale * residual_scale;
        let post_norm = config.post_norm.map(|norm| load.norm(&name(norm), scale)).transpose()?;
        load.reserve(Widths {
            post_normed: if post_norm.is_some() { hidden } else { 0 },
            branches: if branches.len() > 1 { hidden } else { 0 },
            ..Widths::default()
        })?;
        Ok(Self { branches, post_norm, scale, residual_scale, hidden })
    }

    /// Whether a token's result depends on other tokens.
    pub(super) fn mixes_tokens(&self) -> bool {
        self.branches
            .iter()
            .any(|branch| matches!(branch.op, Op::Attention(..) | Op::Latent(..) | Op::Recurrent(..)))
    }

    /// Whether it stores anything for later tokens.
    pub(super) fn stores(&self) -> bool {
        self.branches.iter().any(|branch| match &branch.op {
            Op::Attention(attention, _) => attention.has_own_keys(),
            op => matches!(op, Op::Latent(..) | Op::Recurrent(..)),
        })
    }

    /// Takes over what the block before left to be added, and returns what this one leaves.
    pub(super) fn forward(
        &self,
        runtime: &mut Runtime<D>,
        batch: &Batch,
        mut pending: Pending,
        after_mixing: impl Fn(&mut Runtime<D>),
    ) -> Pending {
        let epsilon = runtime.epsilon;
        let is_summed = self.branches.len() > 1;
        for (index, branch) in self.branches.iter().enumerate() {
            let Runtime { device, rows: x, .. } = runtime;
            std::mem::replace(&mut pending, Pending::Nothing).add_norm(device, x, &branch.norm, epsilon);
            if !branch.has_norm {
                device.copy(&x.residual, &mut x.normed);
            }
            branch.op.forward(runtime, batch, self.hidden, &after_mixing);

            let Runtime { device, rows: x, .. } = runtime;
            if let Some(weights) = &branch.post_norm {
                let normed = if index == 0 { &mut x.branches } else { &mut x.normed };
                device.add_norm(&mut x.delta, None, weights, epsilon, normed);
                if index > 0 {
                    device.add_scaled(&mut x.branches, &x.normed, 1.0);
                }
            }
        }

        let Runtime { device, rows: x, .. } = runtime;
        if self.residual_scale != 1.0 {
            device.scale(&mut x.residual, self.residual_scale);
        }
        if let Some(weights) = &self.post_norm {
            let result = if is_summed { &mut x.branches } else { &mut x.delta };
            device.add_norm(result, None, weights, epsilon, &mut x.post_normed);
            return Pending::PostNormed;
        }
        if self.scale != 1.0 {
            device.scale(&mut x.delta, self.scale);
        }
        Pending::Delta
    }
}
