//! LFM2: most layers mix their tokens with a short gated convolution. Some models have experts in their later layers.

use anyhow::Result;
use roundhouse_kernels::Scoring;

use super::{Family, GgufFamily};
use crate::config::Fields;
use crate::layers::{
    AttentionConfig, BlockConfig, Config, ExpertsConfig, HeadNorms, MlpConfig, OpConfig, RecurrentConfig,
};

const DEFAULTS: &str = r#"{"max_position_embeddings": 128000, "rope_theta": 1e6, "norm_eps": 1e-5, "conv_L_cache": 3,
    "block_multiple_of": 256, "num_dense_layers": 2, "tie_word_embeddings": true}"#;

const fn family(
    name: &'static str,
    architectures: &'static [&'static str],
    build: fn(&Fields) -> Result<Config>,
) -> Family {
    Family {
        renames: &[
            ("embedding_norm", "norm"),
            ("operator_norm", "input_layernorm"),
            ("ffn_norm", "post_attention_layernorm"),
            ("self_attn.out_proj", "self_attn.o_proj"),
            ("q_layernorm", "q_norm"),
            ("k_layernorm", "k_norm"),
            ("feed_forward.expert_bias", "mlp.gate.e_score_correction_bias"),
            ("feed_forward", "mlp"),
            (".w1", ".gate_proj"),
            (".w3", ".up_proj"),
            (".w2", ".down_proj"),
        ],
        gguf: Some(GgufFamily {
            names: &[("model.norm", "token_embd_norm"), ("conv", "shortconv")],
            read_keys,
            ..GgufFamily::new(architectures)
        }),
        ..Family::new(name, DEFAULTS, build)
    }
}

pub(super) const FAMILIES: &[Family] =
    &[family("lfm2", &["lfm2"], dense), family("lfm2_moe", &["lfm2moe"], sparse)];

fn read_keys(fields: &mut Fields) -> Result<()> {
    fields.alias(&[
        ("norm_eps", "rms_norm_eps"),
        ("conv_L_cache", "shortconv.l_cache"),
        ("num_dense_layers", "leading_dense_block_count"),
    ]);
    fields.set("block_auto_adjust_ff_dim", false);
    fields.keep_largest("num_key_value_heads");
    fields.set_layer_types(&[("shortconv.conv.weight", "conv")])
}

fn dense(fields: &Fields) -> Result<Config> {
    let mut mlp = MlpConfig::read(
        fields,
        if fields.has("block_ff_dim") { "block_ff_dim" } else { "intermediate_size" },
    )?;
    if fields.get("block_auto_adjust_ff_dim")? != Some(false) {
        let multiplier = fields.optional_number("block_ffn_dim_multiplier")?.unwrap_or(1.0);
        let width = (f64::from(multiplier) * (2 * mlp.intermediate / 3) as f64) as u32;
        mlp.intermediate = (width.max(1) as usize).next_multiple_of(fields.size("block_multiple_of")?);
    }
    build(fields, |_| OpConfig::Mlp(mlp))
}

fn sparse(fields: &Fields) -> Result<Config> {
    fields.expect("use_expert_bias", true)?;
    let mlp = MlpConfig::read(fields, "intermediate_size")?;
    let experts =
        ExpertsConfig { scoring: Scoring::Sigmoid, ..ExpertsConfig::read(fields, "moe_intermediate_size")? };
    let dense_layers = fields.optional_size("num_dense_layers")?.unwrap_or(0);
    build(fields, |layer| if layer < dense_layers { OpConfig::Mlp(mlp) } else { OpConfig::Experts(experts) })
}

fn build(fields: &Fields, feed_forward: impl Fn(usize) -> OpConfig) -> Result<Config> {
    let mut fields = fields.clone();
    fields.alias(&[("rms_norm_eps", "norm_eps"), ("tie_word_embeddings", "tie_embedding")]);
    let attention =
        AttentionConfig { head_norms: HeadNorms::QueriesAndKeys, ..AttentionConfig::read(&fields)? };
    let convolution = RecurrentConfig::short_conv(
        fields.size("hidden_size")?,
        fields.count("conv_L_cache")?,
        fields.flag("conv_bias")?,
    );
    let attention_layers: Option<Vec<usize>> = fields.get("full_attn_idxs")?;
    Config::read(&fields, |layer| {
        let is_unlisted = attention_layers.as_ref().is_some_and(|layers| !layers.contains(&layer));
        let mixer = match fields.layer_is(layer, &["conv"])?.unwrap_or(is_unlisted) {
            true => OpConfig::Recurrent(convolution),
            false => OpConfig::Attention(attention.clone()),
        };
        Ok(BlockConfig::layer(mixer, feed_forward(layer)))
    })
}
