//! Qwen2 has biases on its queries, keys and values. Qwen3 has norms on its heads instead, and may have experts.

use anyhow::Result;

use super::{Family, GgufFamily};
use crate::config::Fields;
use crate::layers::{AttentionConfig, BlockConfig, Config, ExpertsConfig, HeadNorms, MlpConfig, OpConfig};

pub(super) const FAMILIES: &[Family] = &[
    Family {
        gguf: Some(GgufFamily::new(&["qwen2"])),
        ..Family::new(
            "qwen2",
            r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
                "tie_word_embeddings": false}"#,
            |fields| {
                dense(
                    fields,
                    AttentionConfig { qkv_bias: true, output_bias: false, ..AttentionConfig::read(fields)? },
                )
            },
        )
    },
    Family {
        gguf: Some(GgufFamily::new(&["qwen3"])),
        ..Family::new(
            "qwen3",
            r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128,
                "tie_word_embeddings": false}"#,
            |fields| dense(fields, normed_attention(fields)?),
        )
    },
    Family {
        gguf: Some(GgufFamily::new(&["qwen3moe"])),
        ..Family::new(
            "qwen3_moe",
            r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "intermediate_size": 6144,
                "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": false,
                "tie_word_embeddings": false}"#,
            sparse,
        )
    },
];

pub(super) fn normed_attention(fields: &Fields) -> Result<AttentionConfig> {
    Ok(AttentionConfig { head_norms: HeadNorms::QueriesAndKeys, ..AttentionConfig::read(fields)? })
}

/// The experts, or in the layers that the config leaves without them a dense network.
pub(super) fn feed_forward(fields: &Fields, layer: usize, experts: ExpertsConfig) -> Result<OpConfig> {
    let dense_layers: Vec<usize> = fields.get("mlp_only_layers")?.unwrap_or_default();
    if dense_layers.contains(&layer)
        || !(layer + 1).is_multiple_of(fields.count_or("decoder_sparse_step", 1)?)
    {
        return Ok(OpConfig::Mlp(MlpConfig::read(fields, "intermediate_size")?));
    }
    Ok(OpConfig::Experts(experts))
}

fn dense(fields: &Fields, attention: AttentionConfig) -> Result<Config> {
    let mlp = MlpConfig::read(fields, "intermediate_size")?;
    let first_sliding: usize = fields.get("max_window_layers")?.unwrap_or(0);
    Config::read(fields, |layer| {
        let is_listed = fields.layer_is(layer, &["sliding_attention"])?.unwrap_or(layer >= first_sliding);
        let attention = attention.sliding_if(is_listed && fields.flag("use_sliding_window")?, fields)?;
        Ok(BlockConfig::layer(OpConfig::Attention(attention), OpConfig::Mlp(mlp)))
    })
}

fn sparse(fields: &Fields) -> Result<Config> {
    let attention = normed_attention(fields)?.sliding_if(fields.flag("use_sliding_window")?, fields)?;
    let experts = ExpertsConfig::read(fields, "moe_intermediate_size")?;
    Config::read(fields, |layer| {
        Ok(BlockConfig::layer(OpConfig::Attention(attention.clone()), feed_forward(fields, layer, experts)?))
    })
}
