//! Qwen3.5 and its successors, and Qwen3-Next: most layers are Gated DeltaNet, and the others gated attention that
//! rotates a quarter of each head. The experts have a shared one beside them.

use anyhow::Result;

use super::heads::HeadFamily;
use super::{Family, GgufFamily, qwen3};
use crate::config::Fields;
use crate::layers::{
    AttentionConfig, BlockConfig, Config, ExpertsConfig, HeadKind, MlpConfig, OpConfig, RecurrentConfig,
    RecurrentKind,
};

const DEFAULTS: &str = r#"{"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "full_attention_interval": 4, "tie_word_embeddings": false,
    "mrope_section": [11, 11, 10]}"#;

const GGUF_NAMES: &[(&str, &str)] = &[
    ("post_attention_layernorm", "post_attention_norm"),
    ("linear_attn.in_proj_qkvz", "ssm_in"),
    ("linear_attn.in_proj_qkv_z", "attn_qkv_gate"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.in_proj_b_a", "ssm_beta_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
];

/// Multi-token prediction (MTP): one more layer, of attention.
const HEAD: HeadFamily = HeadFamily {
    kind: HeadKind::NextLayer,
    apart: None,
    renames: &[
        ("model.mtp.", "mtp."),
        ("mtp.fc", "head.input"),
        ("mtp.pre_fc_norm_embedding", "head.embedding_norm"),
        ("mtp.pre_fc_norm_hidden", "head.state_norm"),
        ("mtp.", "model."),
        ("blk.0.nextn.eh_proj", "head.input"),
        ("blk.0.nextn.enorm", "head.embedding_norm"),
        ("blk.0.nextn.hnorm", "head.state_norm"),
        ("blk.0.nextn.shared_head_norm", "output_norm"),
    ],
    adjust: |fields| {
        fields.set("num_hidden_layers", 1);
        fields.set("layer_types", ["full_attention"]);
    },
};

const fn gguf(architectures: &'static [&'static str]) -> Option<GgufFamily> {
    Some(GgufFamily { names: GGUF_NAMES, read_keys, ..GgufFamily::new(architectures) })
}

// For the first two, GGUF has the value heads in another order.
pub(super) const FAMILIES: &[Family] = &[
    Family {
        wrapper: Some("qwen3_5"),
        gguf: gguf(&["qwen35"]),
        head: Some(&HEAD),
        ..Family::new("qwen3_5_text", DEFAULTS, |fields| build(fields, fields.is_gguf(), None))
    },
    Family {
        wrapper: Some("qwen3_5_moe"),
        gguf: gguf(&["qwen35moe"]),
        head: Some(&HEAD),
        ..Family::new("qwen3_5_moe_text", DEFAULTS, |fields| {
            build(fields, fields.is_gguf(), Some(experts(fields)?))
        })
    },
    Family {
        gguf: gguf(&["qwen3next"]),
        head: Some(&HEAD),
        ..Family::new("qwen3_next", DEFAULTS, |fields| build(fields, false, Some(experts(fields)?)))
    },
];

fn read_keys(fields: &mut Fields) -> Result<()> {
    fields.alias(&[
        ("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ("linear_key_head_dim", "ssm.state_size"),
        ("linear_num_key_heads", "ssm.group_count"),
        ("linear_num_value_heads", "ssm.time_step_rank"),
    ]);
    fields.set("linear_value_head_dim", fields.size("ssm.inner_size")? / fields.count("ssm.time_step_rank")?);
    // `rope.dimension_count` has the rotated part already.
    fields.set("partial_rotary_factor", 1);
    if let Some([time, height, width, _]) = fields.get::<[usize; 4]>("rope.dimension_sections")? {
        fields.set("mrope_section", [time, height, width]);
    }
    fields.keep_largest("num_key_value_heads");
    fields.set_layer_types(&[("ssm_a", "linear_attention")])
}

fn experts(fields: &Fields) -> Result<ExpertsConfig> {
    let shared = Some(MlpConfig::read(fields, "shared_expert_intermediate_size")?);
    Ok(ExpertsConfig { shared, shared_gate: true, ..ExpertsConfig::read(fields, "moe_intermediate_size")? })
}

fn build(fields: &Fields, keys_in_turns: bool, experts: Option<ExpertsConfig>) -> Result<Config> {
    fields.expect("attn_output_gate", true)?;
    let attention = AttentionConfig { gated: true, ..qwen3::normed_attention(fields)? };
    let delta_net = RecurrentConfig::with_heads(
        RecurrentKind::DeltaNet { keys_in_turns },
        fields,
        ["linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim"],
        "linear_conv_kernel_dim",
    )?;
    let interval = fields.count("full_attention_interval")?;
    let config = Config::read(fields, |layer| {
        let is_recurrent =
            fields.layer_is(layer, &["linear_attention"])?.unwrap_or((layer + 1) % interval != 0);
        let mixer = if is_recurrent {
            OpConfig::Recurrent(delta_net)
        } else {
            OpConfig::Attention(attention.clone())
        };
        let feed_forward = match experts {
            Some(experts) => qwen3::feed_forward(fields, layer, experts)?,
            None => OpConfig::Mlp(MlpConfig::read(fields, "intermediate_size")?),
        };
        Ok(BlockConfig::layer(mixer, feed_forward))
    })?;
    // The norms are stored less one, except in GGUF.
    Ok(Config { norm_offset: f32::from(!fields.is_gguf()), ..config })
}
