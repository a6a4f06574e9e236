//! A model's `config.json`.

use std::f32::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use roundhouse_kernels::KvShape;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Larger than any real model's, and small enough that sizes made from them cannot overflow.
const MAX_DIMENSION: usize = 1 << 24;

pub(crate) struct Config {
    pub(crate) vocabulary: usize,
    pub(crate) window: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv: KvShape,
    pub(crate) norm_epsilon: f32,
    pub(crate) tied_embeddings: bool,
    /// For each pair of a head's dimensions, the angle it turns by from one position to the next.
    pub(crate) frequencies: Vec<f32>,
}

/// The fields of transformers' `LlamaConfig`. The weights' type is not among them: the tensors say
/// what they are.
#[derive(Deserialize)]
struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    partial_rotary_factor: Option<f32>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Map<String, Value>>,
    rope_parameters: Option<Map<String, Value>>,
    quantization_config: Option<Value>,
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} is not valid", path.display()))
}

/// Whether the engine can run the model that `folder`'s config describes. It needs no weights, so
/// it can be asked before they are downloaded.
pub fn check_config(folder: &Path) -> Result<()> {
    Config::read(folder).map(drop)
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::parse(read_json(&path)?).with_context(|| path.display().to_string())
    }

    pub(crate) fn parse(json: Value) -> Result<Self> {
        let kind = json["model_type"].as_str().context("`model_type` is missing")?;
        let class = json["architectures"][0].as_str().unwrap_or("no class named");
        ensure!(
            kind == "llama" && (class.ends_with("ForCausalLM") || json["architectures"][0].is_null()),
            "the architecture `{kind}` ({class}) is not supported; the native engine runs `llama` (LlamaForCausalLM)"
        );
        let fields = Fields::deserialize(json)?;
        ensure!(
            fields.quantization_config.as_ref().is_none_or(is_plain_fp8),
            "of quantised checkpoints (`quantization_config`), only FP8 with a scale for each tensor or row is supported"
        );
        ensure!(fields.attention_bias != Some(true), "`attention_bias` is not supported");
        ensure!(fields.mlp_bias != Some(true), "`mlp_bias` is not supported");
        if let Some(activation) =
            fields.hidden_act.as_deref().filter(|name| !["silu", "swish"].contains(name))
        {
            bail!("the activation `{activation}` is not supported; only `silu` is");
        }

        let size = |name: &str, value: usize| {
            ensure!(
                (1..=MAX_DIMENSION).contains(&value),
                "`{name}` is {value}, not between 1 and {MAX_DIMENSION}"
            );
            Ok(value)
        };
        let heads = size("num_attention_heads", fields.num_attention_heads)?;
        let kv = KvShape {
            layers: size("num_hidden_layers", fields.num_hidden_layers)?,
            kv_heads: size("num_key_value_heads", fields.num_key_value_heads.unwrap_or(heads))?,
            head_dim: size("head_dim", fields.head_dim.unwrap_or(fields.hidden_size / heads))?,
            eight_bit: false,
        };
        ensure!(heads % kv.kv_heads == 0, "`num_attention_heads` is not a multiple of `num_key_value_heads`");
        ensure!(kv.head_dim.is_multiple_of(2), "`head_dim` is {}, but must be even", kv.head_dim);
        Ok(Self {
            vocabulary: size("vocab_size", fields.vocab_size)?,
            window: size("max_position_embeddings", fields.max_position_embeddings.unwrap_or(2048))?,
            hidden: size("hidden_size", fields.hidden_size)?,
            intermediate: size("intermediate_size", fields.intermediate_size)?,
            heads,
            kv,
            norm_epsilon: fields.rms_norm_eps.unwrap_or(1e-6),
            tied_embeddings: fields.tie_word_embeddings.unwrap_or(false),
            frequencies: frequencies(fields, kv.head_dim)?,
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

/// Transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 puts both in `rope_parameters`.
fn frequencies(fields: Fields, head_dim: usize) -> Result<Vec<f32>> {
    let mut rope: Map<_, _> =
        fields.rope_parameters.into_iter().chain(fields.rope_scaling).flatten().collect();
    rope.retain(|_, value| !value.is_null());
    if let Some((name, _)) = rope.iter().find(|(_, value)| value.is_object()) {
        bail!("rope settings for each kind of layer (`{name}`) are not supported");
    }
    let number = |name: &str, default: Option<f32>| {
        let value = rope.get(name).map_or(default, |value| value.as_f64().map(|value| value as f32));
        value
            .filter(|value| *value > 0.0)
            .with_context(|| format!("the rope setting `{name}` must be a positive number"))
    };
    let share = number("partial_rotary_factor", fields.partial_rotary_factor.or(Some(1.0)))?;
    ensure!(share == 1.0, "`partial_rotary_factor` is not supported");
    // Llama 1 and 2 name no base anywhere; theirs is 10,000.
    let base = number("rope_theta", fields.rope_theta.or(Some(10_000.0)))?;
    let plain = (0..head_dim / 2).map(|pair| base.powf(2.0 * pair as f32 / head_dim as f32).recip());

    let kind = rope.get("rope_type").or(rope.get("type"));
    ensure!(
        kind.is_some() || !rope.contains_key("factor"),
        "the rope settings have a `factor` but no `rope_type`"
    );
    Ok(match kind.map_or(Some("default"), Value::as_str) {
        Some("default") => plain.collect(),
        Some("linear") => {
            let factor = number("factor", None)?;
            plain.map(|frequency| frequency / factor).collect()
        }
        Some("llama3") => {
            let (factor, window) =
                (number("factor", None)?, number("original_max_position_embeddings", None)?);
            let (low, high) = (number("low_freq_factor", None)?, number("high_freq_factor", None)?);
            // Pairs that turn often within the original window keep their speed; slow ones are stretched.
            let kept = |frequency: f32| ((window * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            plain.map(|frequency| frequency * (kept(frequency) + (1.0 - kept(frequency)) / factor)).collect()
        }
        _ => bail!(
            "the rope kind {} is not supported; default, linear and llama3 are",
            kind.unwrap_or(&Value::Null)
        ),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_rope(scaling: Value) -> Vec<f32> {
        let config = json!({"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 1, "rope_theta": 10000, "rope_scaling": scaling});
        Config::parse(config).unwrap().frequencies
    }

    #[test]
    fn rope_kinds_scale_the_frequencies_as_published() {
        let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 1024});
        for (scaling, expected) in [
            (Value::Null, [1.0, 0.1, 0.01, 0.001]),
            (json!({"type": "linear", "factor": 2}), [0.5, 0.05, 0.005, 0.0005]),
            // The third pair turns 1.63 times in the window: 21% of the way from stretched to kept.
            (llama3, [1.0, 0.1, 0.003_086_76, 0.000_125]),
        ] {
            for (got, expected) in with_rope(scaling).into_iter().zip(expected) {
                assert!((got / expected - 1.0).abs() < 1e-5, "{got} is not {expected}");
            }
        }
    }
}
