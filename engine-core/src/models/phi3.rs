//! Phi-3 and Phi-4: matrices that are stored stacked, and for long contexts a stretch for each rotary frequency.

use anyhow::Result;

use super::{Family, GgufFamily};
use crate::config::Fields;
use crate::layers::{AttentionConfig, BlockConfig, Config, MlpConfig, OpConfig};

const DEFAULTS: &str = r#"{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    "tie_word_embeddings": false}"#;

pub(super) const FAMILIES: &[Family] = &[Family {
    gguf: Some(GgufFamily {
        names: &[("self_attn.qkv_proj", "attn_qkv"), ("mlp.gate_up_proj", "ffn_up")],
        // Older converters wrote wrong windows, so like llama.cpp this reads none.
        ..GgufFamily::new(&["phi3"])
    }),
    ..Family::new("phi3", DEFAULTS, build)
}];

fn build(fields: &Fields) -> Result<Config> {
    let attention = AttentionConfig::read(fields)?.sliding_if(true, fields)?;
    let mlp = MlpConfig::read(fields, "intermediate_size")?;
    Config::read(fields, |_| {
        Ok(BlockConfig::layer(OpConfig::Attention(attention.clone()), OpConfig::Mlp(mlp)))
    })
}
