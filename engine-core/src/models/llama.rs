//! Llama: RMS norm, rotary positions, grouped-query attention and a gated feed-forward.

use anyhow::Result;

use super::{Family, GgufFamily};
use crate::config::Fields;
use crate::layers::{AttentionConfig, BlockConfig, Config, MlpConfig, OpConfig};

pub(super) const FAMILIES: &[Family] = &[Family {
    gguf: Some(GgufFamily { interleaves_heads: true, ..GgufFamily::new(&["llama"]) }),
    ..Family::new("llama", r#"{"max_position_embeddings": 2048, "tie_word_embeddings": false}"#, build)
}];

pub(super) fn build(fields: &Fields) -> Result<Config> {
    let attention = AttentionConfig::read(fields)?;
    let mlp = MlpConfig::read(fields, "intermediate_size")?;
    Config::read(fields, |_| {
        Ok(BlockConfig::layer(OpConfig::Attention(attention.clone()), OpConfig::Mlp(mlp)))
    })
}
