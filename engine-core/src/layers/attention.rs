//! Causal attention with rotary positions and grouped queries, and its variants.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use roundhouse_kernels::{Activation, AttentionParams, Batch, Columns, Device, KvShape};

use super::linear::{Linear, LinearConfig, Part};
use super::loader::{KvPlace, Loader};
use super::runtime::{Runtime, Widths};
use crate::config::{Fields, Rope};

/// Which heads get an RMS norm before they are rotated.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HeadNorms {
    None,
    QueriesAndKeys,
    /// The values' has no weights.
    All,
}

/// The sizes and the variant of one layer's attention.
#[derive(Clone)]
pub(crate) struct AttentionConfig {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) rope: Arc<Rope>,
    pub(crate) params: AttentionParams,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) head_norms: HeadNorms,
    /// Whether each query head comes with a gate, whose sigmoid its output is multiplied by.
    pub(crate) gated: bool,
    /// Whether each head has a score of its own that takes part in the softmax.
    pub(crate) sinks: bool,
    /// Whether the keys' matrix makes the values too.
    pub(crate) keys_as_values: bool,
    /// The earlier layer whose keys and values this one attends to, if it has none of its own.
    pub(crate) kv_layer: Option<usize>,
    /// The `beta` and `period` by which queries grow with their position.
    pub(crate) position_scaling: Option<(f32, usize)>,
}

impl AttentionConfig {
    /// Plain attention over the whole context.
    pub(crate) fn read(fields: &Fields) -> Result<Self> {
        let unrotated = Self::without_rope(fields)?;
        Ok(Self { rope: Rope::read(fields, unrotated.head_dim)?.into(), ..unrotated })
    }

    pub(crate) fn without_rope(fields: &Fields) -> Result<Self> {
        let heads = fields.count("num_attention_heads")?;
        let kv_heads = fields.count_or("num_key_value_heads", heads)?;
        let head_dim = fields.count_or("head_dim", fields.size("hidden_size")? / heads)?;
        ensure!(
            heads.is_multiple_of(kv_heads),
            "`num_attention_heads` is not a multiple of `num_key_value_heads`"
        );
        ensure!(head_dim.is_multiple_of(2), "`head_dim` is {head_dim}, but must be even");
        fields.expect("attn_logit_softcapping", false)?;
        let bias = fields.flag("attention_bias")?;
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            rope: Arc::default(),
            params: AttentionParams::default(),
            qkv_bias: bias,
            output_bias: bias,
            head_norms: HeadNorms::None,
            gated: false,
            sinks: false,
            keys_as_values: false,
            kv_layer: None,
            position_scaling: None,
        })
    }

    /// The same with the config's sliding window, or without one.
    pub(crate) fn sliding_if(&self, slides: bool, fields: &Fields) -> Result<Self> {
        let window: Option<NonZeroUsize> = if slides { fields.sliding_window()? } else { None };
        Ok(Self { params: AttentionParams { window, ..self.params }, ..self.clone() })
    }

    pub(super) fn queries_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The order in which a device wants the dimensions of query and key heads.
    fn rope_order(&self) -> impl Fn(usize) -> usize + Copy + use<> {
        let pairs = self.rope.frequencies.len();
        let head_dim = self.head_dim;
        move |output| output / head_dim * head_dim + Rope::dimension_at(pairs, head_dim, output % head_dim)
    }

    /// The queries, keys and values, from one stored matrix or from three.
    fn parts(&self, module: &str, is_fused: bool) -> [Part; 3] {
        let Self { head_dim, gated, .. } = *self;
        let queries = self.queries_width();
        let keys = self.kv_heads * head_dim;
        let order = self.rope_order();
        let part = |name: &str, outputs| Part::new(format!("{module}.{name}"), outputs);
        if is_fused {
            let fused = || part("qkv_proj", queries + 2 * keys);
            return [
                fused().select(queries, order),
                fused().select(keys, move |output| queries + order(output)),
                fused().select(keys, move |output| queries + keys + output),
            ];
        }
        // A head's gate follows its query.
        let gates_before = move |output: usize| if gated { output / head_dim * head_dim } else { 0 };
        [
            part("q_proj", if gated { 2 * queries } else { queries })
                .select(queries, move |output| gates_before(output) + order(output)),
            part("k_proj", keys).select(keys, order),
            part(if self.keys_as_values { "k_proj" } else { "v_proj" }, keys),
        ]
    }
}

/// One layer's attention on a device, but for its output matrix.
pub(super) struct Attention<D: Device> {
    config: AttentionConfig,
    /// Only the queries', for a layer without keys of its own.
    qkv: Linear<D>,
    /// A row for each head that has a norm.
    head_norms: Option<D::Rows>,
    gate: Option<Linear<D>>,
    sinks: Option<D::Rows>,
    rope: usize,
    place: KvPlace,
}

impl<D: Device> Attention<D> {
    pub(super) fn load(
        load: &mut Loader<D>,
        module: &str,
        layer: usize,
        config: &AttentionConfig,
    ) -> Result<Self> {
        let AttentionConfig { heads, kv_heads, head_dim, .. } = *config;
        let queries = config.queries_width();
        let linear = LinearConfig::new(load.config.hidden, config.qkv_bias);
        let parts = config.parts(module, load.has(&format!("{module}.qkv_proj")));
        let has_keys = config.kv_layer.is_none();
        let qkv = Linear::load(load, &parts[..if has_keys { 3 } else { 1 }], linear)?;
        let gate = Part::new(format!("{module}.q_proj"), 2 * queries)
            .select(queries, move |output| output + (output / head_dim + 1) * head_dim);
        let gate = config.gated.then(|| Linear::load(load, &[gate], linear)).transpose()?;

        let mut head_norms = Vec::new();
        if config.head_norms != HeadNorms::None {
            for (name, heads) in
                [("q_norm", heads), ("k_norm", kv_heads)].into_iter().take(1 + usize::from(has_keys))
            {
                let stored = load.norm_values(&format!("{module}.{name}"), head_dim, 1.0)?;
                head_norms
                    .extend((0..heads * head_dim).map(config.rope_order()).map(|at| stored[at % head_dim]));
            }
        }
        if config.head_norms == HeadNorms::All {
            head_norms.resize(qkv.outputs(), 1.0);
        }
        let sinks = config.sinks.then(|| load.values(&format!("{module}.sinks"), heads)).transpose()?;

        let place = match config.kv_layer {
            None => load.kv_place(layer, load.config.kv_shape(config)),
            Some(source) => {
                // Some checkpoints still have these.
                for unused in ["k_proj", "v_proj", "k_norm"] {
                    load.weights.discard(&format!("{module}.{unused}."));
                }
                let place = load.kv_places.get(&source).copied();
                let fits = |place: &KvPlace| {
                    KvShape { layers: 1, ..load.kv_shapes[place.pool] } == load.config.kv_shape(config)
                };
                place
                    .filter(fits)
                    .with_context(|| format!("layer {source} has no keys that layer {layer} could share"))?
            }
        };
        load.reserve(Widths {
            projected: queries + 2 * kv_heads * head_dim,
            mixed: if config.gated || !has_keys { queries } else { 0 },
            gated: queries,
            ..Widths::default()
        })?;
        Ok(Self {
            config: config.clone(),
            qkv,
            head_norms: (!head_norms.is_empty())
                .then(|| load.device.upload(&head_norms, head_dim))
                .transpose()?,
            gate,
            sinks: sinks.map(|sinks| load.device.upload(&sinks, heads)).transpose()?,
            rope: load.rope(&config.rope, head_dim),
            place,
        })
    }

    pub(super) fn has_own_keys(&self) -> bool {
        self.config.kv_layer.is_none()
    }

    /// From `normed` to `gated`.
    pub(super) fn forward(&self, runtime: &mut Runtime<D>, batch: &Batch) {
        let Runtime { device, rows: x, lora, rotations, kv_pools, epsilon, .. } = runtime;
        let Self { config, place, .. } = self;
        let queries = config.queries_width();
        let rotations = &rotations[self.rope].rows;
        let kv = &mut kv_pools[place.pool];

        if config.kv_layer.is_none() {
            self.qkv.apply(device, lora, &x.normed, &mut x.projected);
        } else {
            self.qkv.apply(device, lora, &x.normed, &mut x.mixed);
            D::set_width(&mut x.projected, queries + 2 * config.kv_heads * config.head_dim);
            device.copy(&x.mixed, &mut x.projected);
        }
        if let Some(weights) = &self.head_norms {
            device.norm_heads(&mut x.projected, weights, *epsilon);
        }
        if let Some((beta, period)) = config.position_scaling {
            device.scale_by_position(&mut x.projected, queries, batch, beta, period);
        }
        if config.kv_layer.is_none() {
            device.rope_and_store(&mut x.projected, rotations, batch, kv, place.layer);
        } else {
            device.rope_queries(&mut x.projected, rotations, kv);
        }

        let attended = if self.gate.is_some() { &mut x.mixed } else { &mut x.gated };
        D::set_width(attended, queries);
        device.attention_with(
            &x.projected,
            batch,
            kv,
            place.layer,
            config.params,
            self.sinks.as_ref(),
            attended,
        );
        if let Some(gate) = &self.gate {
            gate.apply(device, lora, &x.normed, &mut x.projected);
            D::set_width(&mut x.gated, queries);
            device.gated(Activation::Sigmoid, Columns(&x.projected, 0), Columns(&x.mixed, 0), &mut x.gated);
        }
    }
}
