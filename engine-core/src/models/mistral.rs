//! Mistral: sliding windows. Mixtral has experts, and in Ministral 3 queries grow with their position.

use anyhow::Result;

use super::{Family, GgufFamily};
use crate::config::Fields;
use crate::layers::{AttentionConfig, BlockConfig, Config, ExpertsConfig, MlpConfig, OpConfig};

const DEFAULTS: &str =
    r#"{"max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": false}"#;

pub(super) const FAMILIES: &[Family] = &[
    Family::new("mistral", DEFAULTS, dense),
    // Transformers saves a `mistral` that has `layer_types` under this name.
    Family::new("ministral", DEFAULTS, dense),
    Family {
        wrapper: Some("mistral3"),
        gguf: Some(GgufFamily { interleaves_heads: true, read_keys, ..GgufFamily::new(&["mistral3"]) }),
        ..Family::new(
            "ministral3",
            r#"{"head_dim": 128, "rms_norm_eps": 1e-5, "tie_word_embeddings": false}"#,
            dense,
        )
    },
    Family {
        renames: &[
            ("block_sparse_moe", "mlp"),
            (".w1.", ".gate_proj."),
            (".w3.", ".up_proj."),
            (".w2.", ".down_proj."),
        ],
        gguf: Some(GgufFamily {
            needs_experts: true,
            interleaves_heads: true,
            ..GgufFamily::new(&["llama"])
        }),
        ..Family::new(
            "mixtral",
            r#"{"max_position_embeddings": 131072, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2,
                "tie_word_embeddings": false}"#,
            |fields| build(fields, OpConfig::Experts(ExpertsConfig::read(fields, "intermediate_size")?)),
        )
    },
];

fn read_keys(fields: &mut Fields) -> Result<()> {
    let mut rope = fields.value("rope_scaling").clone();
    rope["llama_4_scaling_beta"] = fields.value("attention.temperature_scale").clone();
    fields.set("rope_parameters", rope);
    Ok(())
}

fn dense(fields: &Fields) -> Result<Config> {
    build(fields, OpConfig::Mlp(MlpConfig::read(fields, "intermediate_size")?))
}

fn build(fields: &Fields, feed_forward: OpConfig) -> Result<Config> {
    let mut attention = AttentionConfig::read(fields)?;
    let rope = Fields::new(fields.get("rope_parameters")?.unwrap_or_default());
    if let Some(beta) = rope.get("llama_4_scaling_beta")?.filter(|beta| *beta != 0.0) {
        attention.position_scaling = Some((beta, rope.size("original_max_position_embeddings")?));
    }
    Config::read(fields, |layer| {
        let slides = fields.layer_is(layer, &["sliding_attention"])?.unwrap_or(true);
        Ok(BlockConfig::layer(
            OpConfig::Attention(attention.sliding_if(slides, fields)?),
            feed_forward.clone(),
        ))
    })
}
