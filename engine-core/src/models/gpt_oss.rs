//! gpt-oss: attention with sinks, every other layer in a sliding window, and experts with biases and a clamped gate.

use anyhow::Result;
use roundhouse_kernels::Activation;
use serde_json::json;

use super::{Family, GgufFamily};
use crate::config::Fields;
use crate::layers::{AttentionConfig, BlockConfig, Config, ExpertsConfig, MlpConfig, OpConfig};

const DEFAULTS: &str = r#"{"head_dim": 64, "sliding_window": 128, "max_position_embeddings": 131072, "rope_theta": 1.5e5,
    "rms_norm_eps": 1e-5, "attention_bias": true, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
    "tie_word_embeddings": false}"#;

pub(super) const FAMILIES: &[Family] = &[Family {
    renames: &[("mlp.router", "mlp.gate")],
    gguf: Some(GgufFamily {
        names: &[
            ("post_attention_layernorm", "post_attention_norm"),
            ("self_attn.sinks", "attn_sinks.weight"),
        ],
        read_keys,
        ..GgufFamily::new(&["gpt-oss"])
    }),
    ..Family::new("gpt_oss", DEFAULTS, build)
}];

fn read_keys(fields: &mut Fields) -> Result<()> {
    fields.alias(&[
        ("sliding_window", "attention.sliding_window"),
        ("intermediate_size", "expert_feed_forward_length"),
    ]);
    // Older files do not say so.
    fields.set("rope_parameters", json!({"truncate": false}));
    Ok(())
}

fn build(fields: &Fields) -> Result<Config> {
    let attention = AttentionConfig { sinks: true, ..AttentionConfig::read(fields)? };
    let plain = ExpertsConfig::read(fields, "intermediate_size")?;
    let activation = Activation::ClampedSilu {
        alpha: fields.number("swiglu_alpha")?,
        limit: fields.number("swiglu_limit")?,
    };
    let expert = MlpConfig { activation, biased: true, interleaved: !fields.is_gguf(), ..plain.expert };
    let experts = ExpertsConfig { expert, router_bias: true, ..plain };
    Config::read(fields, |layer| {
        let slides = fields.layer_is(layer, &["sliding_attention"])?.unwrap_or(layer % 2 == 0);
        Ok(BlockConfig::layer(
            OpConfig::Attention(attention.sliding_if(slides, fields)?),
            OpConfig::Experts(experts),
        ))
    })
}
