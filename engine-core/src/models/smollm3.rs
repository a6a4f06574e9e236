//! SmolLM3: some layers do not rotate their heads.

use anyhow::Result;

use super::{Family, GgufFamily};
use crate::config::Fields;
use crate::layers::{AttentionConfig, BlockConfig, Config, MlpConfig, OpConfig};

const DEFAULTS: &str = r#"{"max_position_embeddings": 32768, "rope_theta": 2e6, "no_rope_layer_interval": 4,
    "tie_word_embeddings": true}"#;

pub(super) const FAMILIES: &[Family] = &[Family {
    gguf: Some(GgufFamily { interleaves_heads: true, read_keys, ..GgufFamily::new(&["smollm3"]) }),
    ..Family::new("smollm3", DEFAULTS, build)
}];

fn read_keys(fields: &mut Fields) -> Result<()> {
    fields.alias(&[("no_rope_layers", "attention.rope_pattern")]);
    Ok(())
}

fn build(fields: &Fields) -> Result<Config> {
    let rotated = AttentionConfig::read(fields)?;
    let unrotated = AttentionConfig::without_rope(fields)?;
    let mlp = MlpConfig::read(fields, "intermediate_size")?;
    let interval = fields.count("no_rope_layer_interval")?;
    Config::read(fields, |layer| {
        // Despite its name, the list has a one for each layer with rope.
        let rotates =
            fields.of_layer("no_rope_layers", layer)?.map_or((layer + 1) % interval != 0, |entry| entry != 0);
        let is_asked = !rotates && fields.flag("use_sliding_window")?;
        let slides = fields.layer_is(layer, &["sliding_attention"])?.unwrap_or(is_asked);
        let attention = if rotates { &rotated } else { &unrotated }.sliding_if(slides, fields)?;
        Ok(BlockConfig::layer(OpConfig::Attention(attention), OpConfig::Mlp(mlp)))
    })
}
