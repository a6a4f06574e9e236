//! Reads and checks a model's `config.json`, so that the rest of the engine can trust its sizes.

mod families;
mod rope;
pub(crate) mod shapes;

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use roundhouse_kernels::{AttentionParams, KvShape};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub(crate) use self::families::FAMILIES;
use self::families::{Family, Sliding};
use self::rope::frequencies;

/// Larger than any real model's, and small enough that sizes made from them cannot overflow.
const MAX_DIMENSION: usize = 1 << 24;
/// The most layers, heads or experts, and the largest head.
const MAX_COUNT: usize = 4096;

/// The architecture and the sizes of a decoder model.
pub(crate) struct Config {
    pub(crate) family: &'static Family,
    pub(crate) vocabulary: usize,
    pub(crate) window: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv: KvShape,
    pub(crate) norm_epsilon: f32,
    pub(crate) tied_embeddings: bool,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
    /// How each layer attends.
    pub(crate) attention_params: Vec<AttentionParams>,
    pub(crate) frequencies: Vec<f32>,
    /// The rotary frequencies of the layers with a sliding window, if they have their own.
    pub(crate) local_frequencies: Option<Vec<f32>>,
    pub(crate) experts: Option<MoeConfig>,
}

/// The sizes of a mixture of experts.
pub(crate) struct MoeConfig {
    pub(crate) count: usize,
    /// The number of experts that each token is routed to.
    pub(crate) chosen: usize,
    pub(crate) intermediate: usize,
    /// The weights of the chosen add up to one.
    pub(crate) normalised: bool,
    /// For each layer, whether it has experts.
    pub(crate) layers: Vec<bool>,
}

/// The fields of transformers' configs for these families. The weights' type is not among them: the
/// tensors say what they are.
#[derive(Deserialize)]
struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    hidden_activation: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    query_pre_attn_scalar: Option<f32>,
    partial_rotary_factor: Option<f32>,
    rope_theta: Option<f32>,
    rope_local_base_freq: Option<f32>,
    rope_scaling: Option<Map<String, Value>>,
    rope_parameters: Option<Map<String, Value>>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    sliding_window_pattern: Option<NonZeroUsize>,
    layer_types: Option<Vec<String>>,
    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    moe_intermediate_size: Option<usize>,
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: Option<NonZeroUsize>,
    mlp_only_layers: Option<Vec<usize>>,
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} is not valid", path.display()))
}

fn size(name: &str, value: usize, most: usize) -> Result<usize> {
    ensure!((1..=most).contains(&value), "`{name}` is {value}, not between 1 and {most}");
    Ok(value)
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::parse(read_json(&path)?).with_context(|| path.display().to_string())
    }

    pub(crate) fn parse(json: Value) -> Result<Self> {
        let (family, fields) = Fields::read(json)?;
        let heads = size("num_attention_heads", fields.num_attention_heads, MAX_COUNT)?;
        let kv = KvShape {
            layers: size("num_hidden_layers", fields.num_hidden_layers, MAX_COUNT)?,
            kv_heads: size("num_key_value_heads", fields.num_key_value_heads.unwrap_or(heads), MAX_COUNT)?,
            head_dim: size("head_dim", fields.head_dim.unwrap_or(fields.hidden_size / heads), MAX_COUNT)?,
            eight_bit: false,
        };
        ensure!(heads % kv.kv_heads == 0, "`num_attention_heads` is not a multiple of `num_key_value_heads`");
        ensure!(kv.head_dim.is_multiple_of(2), "`head_dim` is {}, but must be even", kv.head_dim);
        ensure!(fields.rms_norm_eps.is_none_or(|epsilon| epsilon >= 0.0), "`rms_norm_eps` is negative");
        let (frequencies, local_frequencies) = fields.frequencies(family, kv.head_dim)?;
        let experts = family.experts.then(|| fields.experts()).transpose()?;
        Ok(Self {
            family,
            vocabulary: size("vocab_size", fields.vocab_size, MAX_DIMENSION)?,
            window: size("max_position_embeddings", fields.max_position_embeddings, MAX_DIMENSION)?,
            hidden: size("hidden_size", fields.hidden_size, MAX_DIMENSION)?,
            intermediate: size("intermediate_size", fields.intermediate_size, MAX_DIMENSION)?,
            heads,
            kv,
            norm_epsilon: fields.rms_norm_eps.unwrap_or(1e-6),
            tied_embeddings: fields.tie_word_embeddings.unwrap_or(false),
            attention_bias: fields.attention_bias == Some(true) && !family.qkv_bias,
            mlp_bias: fields.mlp_bias == Some(true),
            attention_params: (0..kv.layers)
                .map(|layer| fields.attention_params(family, layer))
                .collect::<Result<_>>()?,
            frequencies,
            local_frequencies,
            experts: experts.filter(|moe| moe.layers.contains(&true)),
        })
    }
}

impl Fields {
    fn read(json: Value) -> Result<(&'static Family, Self)> {
        let kind = json["model_type"].as_str().context("`model_type` is missing")?;
        let (name, text, ending) = match kind {
            "gemma3" => ("gemma3_text", &json["text_config"], "ForConditionalGeneration"),
            _ => (kind, &json, "ForCausalLM"),
        };
        let class = json["architectures"][0].as_str();
        let family = FAMILIES.iter().find(|family| family.name == name);
        let has_known_head = class.is_none_or(|class| class.ends_with(ending));
        let family = if has_known_head { family } else { None };
        let family = family.with_context(|| {
            format!(
                "the architecture `{kind}` ({}) is not supported; the native engine generates with {}, gemma3, \
                 and encodes with bert, roberta, xlm-roberta, distilbert",
                class.unwrap_or("no class named"),
                Vec::from_iter(FAMILIES.iter().map(|family| family.name)).join(", ")
            )
        })?;
        ensure!(
            json["quantization_config"].is_null() || is_plain_fp8(&json["quantization_config"]),
            "of quantised checkpoints (`quantization_config`), only FP8 with a scale for each tensor or row is supported"
        );
        for name in ["attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"] {
            ensure!(text[name].is_null() || text[name] == false, "`{name}` is not supported");
        }
        let mut all: Map<String, Value> = serde_json::from_str(family.defaults)?;
        // A window of null is no window; any other null stands for the default.
        let given = text.as_object().context("`text_config` is missing")?.clone().into_iter();
        all.extend(given.filter(|(name, value)| !value.is_null() || name == "sliding_window"));
        let fields = Self::deserialize(Value::Object(all))?;

        ensure!(
            fields.partial_rotary_factor.is_none_or(|share| share == 1.0),
            "`partial_rotary_factor` is not supported"
        );
        let (activation, known) = match family.gemma {
            true => (&fields.hidden_activation, ["gelu_pytorch_tanh", "gelu_new"]),
            false => (&fields.hidden_act, ["silu", "swish"]),
        };
        if let Some(activation) = activation.as_deref().filter(|name| !known.contains(name)) {
            bail!("the activation `{activation}` is not supported; only `{}` is", known[0]);
        }
        Ok((family, fields))
    }

    fn attention_params(&self, family: &Family, layer: usize) -> Result<AttentionParams> {
        let listed = self.layer_types.as_ref().map(|types| match types.get(layer).map(String::as_str) {
            Some("sliding_attention") => Ok(true),
            Some("full_attention") => Ok(false),
            other => bail!(
                "`layer_types` has {} for layer {layer}, which is not supported",
                other.unwrap_or("nothing")
            ),
        });
        let listed = listed.transpose()?;
        let asked = self.use_sliding_window == Some(true);
        let period = self.sliding_window_pattern.map_or(6, NonZeroUsize::get);
        let slides = match family.sliding {
            Sliding::None => false,
            Sliding::All => listed.unwrap_or(true),
            Sliding::AllIfAsked => asked,
            Sliding::LaterIfAsked => asked && listed.unwrap_or(Some(layer) >= self.max_window_layers),
            Sliding::Pattern => listed.unwrap_or(!(layer + 1).is_multiple_of(period)),
        };
        let window = match self.sliding_window {
            Some(len) if slides => NonZeroUsize::new(size("sliding_window", len, MAX_DIMENSION)?),
            _ => None,
        };
        let scalar = if family.gemma { self.query_pre_attn_scalar } else { None };
        ensure!(scalar.is_none_or(|scalar| scalar > 0.0), "`query_pre_attn_scalar` must be positive");
        Ok(AttentionParams { window, scale: scalar.map(|scalar| scalar.sqrt().recip()) })
    }

    /// Transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 puts both in `rope_parameters`.
    fn frequencies(&self, family: &Family, head_dim: usize) -> Result<(Vec<f32>, Option<Vec<f32>>)> {
        let mut rope = self.rope_parameters.clone().unwrap_or_default();
        let mut local = None;
        if family.gemma {
            let mut of_kind =
                |kind| rope.remove(kind).and_then(|rope| rope.as_object().cloned()).unwrap_or_default();
            let sliding = of_kind("sliding_attention");
            let full = of_kind("full_attention");
            local = Some(frequencies(sliding, self.rope_local_base_freq.unwrap_or(1e4), head_dim)?);
            rope.extend(full);
        }
        rope.extend(self.rope_scaling.clone().unwrap_or_default());
        // Llama 1 and 2 name no base anywhere; theirs is 10,000.
        let base = self.rope_theta.unwrap_or(if family.gemma { 1e6 } else { 1e4 });
        Ok((frequencies(rope, base, head_dim)?, local))
    }

    fn experts(&self) -> Result<MoeConfig> {
        let count =
            size("num_experts", self.num_local_experts.or(self.num_experts).unwrap_or(128), MAX_COUNT)?;
        let dense = self.mlp_only_layers.as_deref().unwrap_or_default();
        let step = self.decoder_sparse_step;
        let is_sparse = |layer: usize| {
            !dense.contains(&layer) && (layer + 1).is_multiple_of(step.map_or(1, NonZeroUsize::get))
        };
        Ok(MoeConfig {
            count,
            chosen: size("num_experts_per_tok", self.num_experts_per_tok.unwrap_or(0), count)?,
            intermediate: size(
                "moe_intermediate_size",
                self.moe_intermediate_size.unwrap_or(0),
                MAX_DIMENSION,
            )?,
            normalised: self.norm_topk_prob == Some(true),
            layers: (0..self.num_hidden_layers).map(is_sparse).collect(),
        })
    }
}

/// The tensors say the rest: which of them are float8, and what their scales cover.
fn is_plain_fp8(quantization: &Value) -> bool {
    match quantization["quant_method"].as_str() {
        Some("fp8" | "fbgemm_fp8") => quantization["weight_block_size"].is_null(),
        Some("compressed-tensors") => {
            let plain = |group: &Value| {
                let weights = &group["weights"];
                weights["type"] == "float" && weights["num_bits"] == 8 && weights["block_structure"].is_null()
            };
            quantization["config_groups"].as_object().is_some_and(|groups| groups.values().all(plain))
        }
        _ => false,
    }
}
