//! A whole model as plain data, and what follows from that for its caches.

use anyhow::{Result, ensure};
use roundhouse_kernels::{KvShape, StateShape};

use super::{AttentionConfig, BlockConfig, LatentConfig, OpConfig};
use crate::config::Fields;

/// The architecture and the sizes of a decoder model.
pub(crate) struct Config {
    pub(crate) vocabulary: usize,
    /// The longest sequence that the model was made for.
    pub(crate) context: usize,
    pub(crate) hidden: usize,
    /// Each layer is a few blocks, each of which adds to the residual in turn.
    pub(crate) layers: Vec<Vec<BlockConfig>>,
    pub(crate) norm_epsilon: f32,
    /// What is added to the stored weights of norms.
    pub(crate) norm_offset: f32,
    pub(crate) embedding_scale: f32,
    /// Whether the embedding is the output head too. With `None` it is if the weights have no other.
    pub(crate) tied_embeddings: Option<bool>,
    pub(crate) logit_scale: f32,
    pub(crate) logit_cap: Option<f32>,
    /// The width of the embedding that each layer has of a token, if the layers have their own.
    pub(crate) per_layer_inputs: Option<usize>,
    /// Whether activations are beyond the range of float16.
    pub(crate) exceeds_f16: bool,
    pub(crate) eight_bit_kv: bool,
}

impl Config {
    /// Reads the fields that all families have, and asks `layer` for the blocks of each layer.
    pub(crate) fn read(
        fields: &Fields,
        layer: impl FnMut(usize) -> Result<Vec<BlockConfig>>,
    ) -> Result<Self> {
        let norm_epsilon = fields.get("rms_norm_eps")?.unwrap_or(1e-6);
        ensure!(norm_epsilon >= 0.0, "`rms_norm_eps` is negative");
        let mut config = Self {
            vocabulary: fields.size("vocab_size")?,
            context: fields.size("max_position_embeddings")?,
            hidden: fields.size("hidden_size")?,
            layers: (0..fields.count("num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
            norm_epsilon,
            norm_offset: 0.0,
            embedding_scale: 1.0,
            tied_embeddings: fields.get("tie_word_embeddings")?,
            logit_scale: 1.0,
            logit_cap: None,
            per_layer_inputs: None,
            exceeds_f16: false,
            eight_bit_kv: false,
        };
        let ropes =
            config.attention().map(|layer| &layer.rope).chain(config.latent().map(|layer| &layer.rope));
        config.context = ropes.map(|rope| rope.context).fold(config.context, usize::max);
        Ok(config)
    }

    fn ops(&self) -> impl Iterator<Item = &OpConfig> {
        self.layers.iter().flatten().flat_map(|block| &block.branches).map(|branch| &branch.op)
    }

    fn attention(&self) -> impl Iterator<Item = &AttentionConfig> {
        self.ops()
            .filter_map(|op| if let OpConfig::Attention(attention) = op { Some(attention) } else { None })
    }

    pub(super) fn attention_mut(&mut self) -> impl Iterator<Item = &mut AttentionConfig> {
        let branches = self.layers.iter_mut().flatten().flat_map(|block| &mut block.branches);
        branches.filter_map(|branch| {
            if let OpConfig::Attention(attention) = &mut branch.op { Some(attention) } else { None }
        })
    }

    /// The last layer that has keys of its own, of those with a sliding window or of those without.
    pub(super) fn last_with_keys(&self, slides: bool) -> Option<(usize, &AttentionConfig)> {
        self.layers.iter().enumerate().rev().find_map(|(layer, blocks)| {
            let OpConfig::Attention(attention) = &blocks.first()?.branches.first()?.op else { return None };
            (attention.kv_layer.is_none() && attention.params.window.is_some() == slides)
                .then_some((layer, attention))
        })
    }

    fn latent(&self) -> impl Iterator<Item = &LatentConfig> {
        self.ops().filter_map(|op| if let OpConfig::Latent(latent) = op { Some(latent) } else { None })
    }

    pub(crate) fn has_multimodal_rope(&self) -> bool {
        self.attention().any(|attention| attention.rope.sections.is_some())
    }

    /// Whether any layer lets an image's tokens see each other.
    pub(crate) fn looks_ahead(&self) -> bool {
        self.attention().any(|attention| attention.params.lookahead > 0)
    }

    /// The window of a layer that can give back old blocks. One that spans the whole context cannot.
    fn window_of(&self, attention: &AttentionConfig) -> Option<usize> {
        attention.params.window.map(usize::from).filter(|window| *window < self.context)
    }

    /// The largest window among the layers that can give back old blocks.
    pub(crate) fn sliding_window(&self) -> Option<usize> {
        self.attention().filter_map(|attention| self.window_of(attention)).max()
    }

    /// The shape of a pool for this layer alone.
    pub(super) fn kv_shape(&self, attention: &AttentionConfig) -> KvShape {
        let AttentionConfig { kv_heads, head_dim, .. } = *attention;
        let windowed = self.window_of(attention).is_some();
        KvShape { layers: 1, kv_heads, head_dim, eight_bit: self.eight_bit_kv, windowed, latent_dim: None }
    }

    pub(super) fn latent_shape(&self, attention: &LatentConfig) -> KvShape {
        let latent_dim = Some(attention.latent_dim);
        let head_dim = attention.rotary_dim;
        KvShape {
            layers: 1,
            kv_heads: 1,
            head_dim,
            eight_bit: self.eight_bit_kv,
            windowed: false,
            latent_dim,
        }
    }

    fn kv_shapes(&self) -> impl Iterator<Item = KvShape> {
        self.attention()
            .filter(|attention| attention.kv_layer.is_none())
            .map(|attention| self.kv_shape(attention))
            .chain(self.latent().map(|attention| self.latent_shape(attention)))
    }

    /// What a token takes in the layers with a sliding window, or in those without.
    pub(crate) fn kv_bytes_per_token(&self, windowed: bool) -> usize {
        self.kv_shapes().filter(|shape| shape.windowed == windowed).map(KvShape::bytes_per_token).sum()
    }

    pub(crate) fn head_dims(&self) -> Vec<usize> {
        let mut head_dims = Vec::from_iter(self.attention().map(|layer| layer.head_dim));
        head_dims.sort_unstable();
        head_dims.dedup();
        head_dims
    }

    /// The sizes of each kind of latent, and of its rotary key.
    pub(crate) fn latent_dims(&self) -> Vec<(usize, usize)> {
        let mut dims = Vec::from_iter(self.latent().map(|layer| (layer.latent_dim, layer.rotary_dim)));
        dims.dedup();
        dims
    }

    /// A model's recurrent layers all have one shape.
    pub(crate) fn state_shape(&self) -> Option<StateShape> {
        let mut shapes = self.ops().filter_map(|op| {
            if let OpConfig::Recurrent(recurrent) = op { Some(recurrent.shape) } else { None }
        });
        let first = shapes.next()?;
        Some(StateShape { layers: 1 + shapes.count(), ..first })
    }
}
