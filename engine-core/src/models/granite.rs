//! Granite: fixed factors on the embedding, the attention, each block and the logits. In Granite 4 most layers may be
//! Mamba-2, and there may be experts beside the feed-forward.

use anyhow::Result;

use super::{Family, GgufFamily};
use crate::config::Fields;
use crate::layers::{
    AttentionConfig, BlockConfig, Config, ExpertsConfig, MlpConfig, OpConfig, RecurrentConfig, RecurrentKind,
};

const DEFAULTS: &str = r#"{"max_position_embeddings": 2048, "embedding_multiplier": 1, "logits_scaling": 1,
    "residual_multiplier": 1, "attention_multiplier": 1, "mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_expand": 2,
    "mamba_conv_bias": true, "tie_word_embeddings": false}"#;

const fn gguf(architectures: &'static [&'static str]) -> Option<GgufFamily> {
    Some(GgufFamily { interleaves_heads: true, read_keys, ..GgufFamily::new(architectures) })
}

pub(super) const FAMILIES: &[Family] = &[
    Family { gguf: gguf(&["granite"]), ..Family::new("granite", DEFAULTS, dense) },
    Family {
        renames: &[
            ("block_sparse_moe.router.layer", "mlp.gate"),
            ("block_sparse_moe.router", "mlp.gate"),
            ("block_sparse_moe.experts", "mlp.experts"),
            ("block_sparse_moe", "mlp.experts"),
            ("shared_mlp", "mlp.shared_expert"),
            ("input_linear", "gate_up_proj"),
            ("output_linear", "down_proj"),
        ],
        gguf: gguf(&["granitehybrid"]),
        ..Family::new("granitemoehybrid", DEFAULTS, hybrid)
    },
];

fn read_keys(fields: &mut Fields) -> Result<()> {
    fields.alias(&[
        ("embedding_multiplier", "embedding_scale"),
        ("logits_scaling", "logit_scale"),
        ("residual_multiplier", "residual_scale"),
        ("attention_multiplier", "attention.scale"),
        ("shared_intermediate_size", "feed_forward_length"),
        ("mamba_n_heads", "ssm.time_step_rank"),
        ("mamba_n_groups", "ssm.group_count"),
        ("mamba_d_state", "ssm.state_size"),
        ("mamba_d_conv", "ssm.conv_kernel"),
    ]);
    if fields.optional_size("num_experts")?.is_some() {
        fields.alias(&[("shared_intermediate_size", "expert_shared_feed_forward_length")]);
    }
    if let Some(width) = fields.optional_size("ssm.inner_size")? {
        fields.set("mamba_d_head", width / fields.count("mamba_n_heads")?);
    }
    fields.set(
        "position_embedding_type",
        if fields.value("rope.scaling.finetuned") == false { "nope" } else { "rope" },
    );
    fields.keep_largest("num_key_value_heads");
    fields.set_layer_types(&[("ssm_a", "mamba")])
}

fn dense(fields: &Fields) -> Result<Config> {
    build(
        fields,
        AttentionConfig::read(fields)?,
        OpConfig::Mlp(MlpConfig::read(fields, "intermediate_size")?),
    )
}

fn hybrid(fields: &Fields) -> Result<Config> {
    let rotates = fields.value("position_embedding_type") == "rope";
    let attention =
        if rotates { AttentionConfig::read(fields)? } else { AttentionConfig::without_rope(fields)? };
    let shared = MlpConfig::read(fields, "shared_intermediate_size")?;
    let feed_forward = if fields.optional_size("num_experts_per_tok")?.is_some() {
        OpConfig::Experts(ExpertsConfig {
            shared: Some(shared),
            ..ExpertsConfig::read(fields, "intermediate_size")?
        })
    } else {
        OpConfig::Mlp(MlpConfig {
            module: if fields.is_gguf() { "mlp" } else { "mlp.shared_expert" },
            ..shared
        })
    };
    build(fields, attention, feed_forward)
}

fn mamba(fields: &Fields) -> Result<RecurrentConfig> {
    let mut fields = fields.clone();
    if !fields.value("mamba_d_head").is_u64() {
        let width = fields.count("mamba_expand")? * fields.size("hidden_size")?;
        fields.set("mamba_d_head", width / fields.count("mamba_n_heads")?);
    }
    let sizes = ["mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head"];
    let plain = RecurrentConfig::with_heads(RecurrentKind::Mamba2, &fields, sizes, "mamba_d_conv")?;
    Ok(RecurrentConfig {
        convolution_bias: fields.flag("mamba_conv_bias")?,
        biased: fields.flag("mamba_proj_bias")?,
        ..plain
    })
}

fn build(fields: &Fields, mut attention: AttentionConfig, feed_forward: OpConfig) -> Result<Config> {
    attention.params.scale = Some(fields.number("attention_multiplier")?);
    let scale = fields.number("residual_multiplier")?;
    let config = Config::read(fields, |layer| {
        let mixer = match fields.layer_is(layer, &["mamba", "linear_attention"])? {
            Some(true) => OpConfig::Recurrent(mamba(fields)?),
            _ => OpConfig::Attention(attention.clone()),
        };
        let blocks = BlockConfig::layer(mixer, feed_forward.clone());
        Ok(blocks.into_iter().map(|block| BlockConfig { scale, ..block }).collect())
    })?;
    let embedding_scale = fields.number("embedding_multiplier")?;
    Ok(Config { embedding_scale, logit_scale: fields.number("logits_scaling")?.recip(), ..config })
}
