//! Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention without positions, a feed-forward with a
//! squared ReLU, or experts of that kind.

use anyhow::{Context, Result, bail};
use roundhouse_kernels::Scoring;
use serde_json::Value;

use super::{Family, GgufFamily};
use crate::config::Fields;
use crate::layers::{
    AttentionConfig, BlockConfig, Config, ExpertsConfig, MlpConfig, OpConfig, RecurrentConfig, RecurrentKind,
};

const DEFAULTS: &str = r#"{"head_dim": 128, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "n_groups": 8,
    "ssm_state_size": 128, "conv_kernel": 4, "use_conv_bias": true, "mlp_hidden_act": "relu2",
    "tie_word_embeddings": false}"#;

pub(super) const FAMILIES: &[Family] = &[Family {
    renames: &[
        ("backbone.", "model."),
        ("model.embeddings", "model.embed_tokens"),
        ("model.norm_f", "model.norm"),
        ("mixer.q_proj", "self_attn.q_proj"),
        ("mixer.k_proj", "self_attn.k_proj"),
        ("mixer.v_proj", "self_attn.v_proj"),
        ("mixer.o_proj", "self_attn.o_proj"),
        ("mixer.up_proj", "mlp.up_proj"),
        ("mixer.down_proj", "mlp.down_proj"),
        ("mixer.shared_experts", "mlp.shared_expert"),
        ("mixer.experts", "mlp.experts"),
        ("mixer.gate", "mlp.gate"),
        ("mixer.fc", "mlp.fc"),
        ("mixer.", "mamba."),
    ],
    gguf: Some(GgufFamily {
        interleaves_heads: true,
        names: &[
            ("norm", "attn_norm"),
            ("mlp.fc1_latent_proj", "ffn_latent_down"),
            ("mlp.fc2_latent_proj", "ffn_latent_up"),
        ],
        read_keys,
        ..GgufFamily::new(&["nemotron_h", "nemotron_h_moe"])
    }),
    ..Family::new("nemotron_h", DEFAULTS, build)
}];

fn read_keys(fields: &mut Fields) -> Result<()> {
    fields.alias(&[
        ("layer_norm_epsilon", "rms_norm_eps"),
        ("mamba_num_heads", "ssm.time_step_rank"),
        ("n_groups", "ssm.group_count"),
        ("ssm_state_size", "ssm.state_size"),
        ("conv_kernel", "ssm.conv_kernel"),
        ("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ]);
    fields.set("mamba_head_dim", fields.size("ssm.inner_size")? / fields.count("mamba_num_heads")?);
    // Nothing is rotated, whatever this says.
    fields.set("rope.dimension_count", Value::Null);
    fields.keep_largest("num_key_value_heads");
    fields.keep_largest("intermediate_size");
    fields.set_layer_types(&[("ssm_a", "mamba"), ("ffn_gate_inp.weight", "moe"), ("ffn_up.weight", "mlp")])
}

fn op(fields: &Fields, kind: &str) -> Result<OpConfig> {
    Ok(match kind {
        "M" | "mamba" | "linear_attention" => {
            let sizes = ["mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim"];
            let plain = RecurrentConfig::with_heads(RecurrentKind::Mamba2, fields, sizes, "conv_kernel")?;
            let convolution_bias = fields.flag("use_conv_bias")?;
            OpConfig::Recurrent(RecurrentConfig {
                convolution_bias,
                biased: fields.flag("use_bias")?,
                ..plain
            })
        }
        "*" | "attention" | "full_attention" => OpConfig::Attention(AttentionConfig::without_rope(fields)?),
        "-" | "mlp" => OpConfig::Mlp(MlpConfig::read(fields, "intermediate_size")?),
        "E" | "moe" => OpConfig::Experts(ExpertsConfig {
            scoring: Scoring::Sigmoid,
            shared: Some(MlpConfig::read(fields, "moe_shared_expert_intermediate_size")?),
            latent: fields.optional_size("moe_latent_size")?,
            ..ExpertsConfig::read(fields, "moe_intermediate_size")?
        }),
        _ => bail!("the kind of layer `{kind}` is not supported"),
    })
}

fn build(fields: &Fields) -> Result<Config> {
    fields.expect("mamba_hidden_act", "silu")?;
    let mut fields = fields.clone();
    fields.alias(&[
        ("rms_norm_eps", "layer_norm_epsilon"),
        ("hidden_act", "mlp_hidden_act"),
        ("layer_types", "layers_block_type"),
    ]);
    let pattern = fields
        .get::<String>("hybrid_override_pattern")?
        .map(|pattern| pattern.chars().map(String::from).collect());
    let kinds: Vec<String> =
        fields.get("layer_types")?.or(pattern).context("`hybrid_override_pattern` is missing")?;
    fields.set("num_hidden_layers", kinds.len());
    Config::read(&fields, |layer| Ok(vec![BlockConfig::new(Some("norm"), op(&fields, &kinds[layer])?)]))
}
