//! Gemma 4. Beside what Gemma 3 has, its full layers have larger heads, and may make their values from their keys.
//! The small models share keys between layers and have embeddings for each; the largest has experts too.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::heads::{Apart, HeadFamily};
use super::{Family, GgufFamily, gemma3};
use crate::config::Fields;
use crate::layers::{
    AttentionConfig, BlockConfig, BranchConfig, Config, ExpertsConfig, HeadKind, HeadNorms, MlpConfig,
    OpConfig,
};

const DEFAULTS: &str = r#"{"head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131072,
    "sliding_window": 512, "hidden_size_per_layer_input": 256, "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": true, "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#;

const GGUF_NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("mlp.gate.per_expert_scale", "ffn_down_exps.scale"),
    ("layer_scalar", "layer_output_scale.weight"),
];

/// Some assistants also have centroids, by which to compute only a part of the logits. Those go unused.
const ASSISTANT: HeadFamily = HeadFamily {
    kind: HeadKind::SharedKeys,
    apart: Some(Apart {
        model_type: "gemma4_assistant",
        gguf_architecture: "gemma4-assistant",
        suffix: "-assistant",
        width_fields: ["backbone_hidden_size", "embedding_length_out"],
    }),
    renames: &[("nextn.", ""), ("pre_projection", "head.input"), ("post_projection", "head.output")],
    // The layers that it shares its keys with are the model's.
    adjust: |fields| fields.set("num_kv_shared_layers", 0),
};

pub(super) const FAMILIES: &[Family] = &[Family {
    wrapper: Some("gemma4"),
    renames: &[(".experts.", ".mlp.experts."), (".router.proj.", ".mlp.gate."), (".router.", ".mlp.gate.")],
    gguf: Some(GgufFamily { names: GGUF_NAMES, read_keys, ..GgufFamily::new(&["gemma4"]) }),
    head: Some(&ASSISTANT),
    ..Family::new("gemma4_text", DEFAULTS, build)
}];

fn read_keys(fields: &mut Fields) -> Result<()> {
    gemma3::read_window_keys(fields)?;
    fields.alias(&[
        ("global_head_dim", "attention.key_length"),
        ("head_dim", "attention.key_length_swa"),
        ("num_kv_shared_layers", "attention.shared_kv_layers"),
        ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    ]);
    fields.set("rope_parameters", json!({}));
    fields.set("enable_moe_block", fields.optional_size("num_experts")?.is_some());
    // GGUF does not record this. Of the published models, all but the small ones have it.
    if fields.optional_size("hidden_size_per_layer_input")?.is_none() {
        fields.set("use_bidirectional_attention", "vision");
    }
    Ok(())
}

/// The config as it is for one layer.
fn of_layer(fields: &Fields, layer: usize, slides: bool) -> Result<Fields> {
    let mut own = fields.clone();
    own.alias(&[("hidden_act", "hidden_activation"), ("num_experts_per_tok", "top_k_experts")]);
    let overrides: Option<BTreeMap<String, Map<String, Value>>> = fields.get("per_layer_config")?;
    if let Some(overrides) = overrides {
        let applying = overrides.into_iter().filter(|(index, _)| index.parse() == Ok(layer));
        applying.flat_map(|(_, settings)| settings).for_each(|(name, value)| own.set(&name, value));
    } else if !slides {
        own.alias(&[("head_dim", "global_head_dim")]);
        if fields.flag("attention_k_eq_v")? {
            own.alias(&[("num_key_value_heads", "num_global_key_value_heads")]);
        }
    }
    if fields.is_gguf() {
        for name in ["num_key_value_heads", "intermediate_size"] {
            own.set(name, fields.of_layer(name, layer)?.unwrap_or(fields.value(name)).clone());
        }
        own.set("attention_k_eq_v", !fields.has_gguf_tensor(&format!("blk.{layer}.attn_v.weight")));
    }
    Ok(own)
}

fn build(fields: &Fields) -> Result<Config> {
    fields.expect("use_bidirectional_attention", "vision")?;
    let layers = fields.count("num_hidden_layers")?;
    let first_shared = layers.saturating_sub(fields.optional_size("num_kv_shared_layers")?.unwrap_or(0));
    let per_layer_inputs = fields.optional_size("hidden_size_per_layer_input")?;
    // Of the full layers and of the sliding ones, the last with keys of its own.
    let mut last_with_keys = [None; 2];
    let config = Config::read(fields, |layer| {
        let slides = gemma3::slides(fields, layer)? && layer + 1 < layers;
        let fields = &of_layer(fields, layer, slides)?;
        let mut attention =
            AttentionConfig { head_norms: HeadNorms::All, ..gemma3::attention(fields, slides)? };
        attention.params.scale = Some(1.0);
        if slides && fields.has("use_bidirectional_attention") {
            attention.params.lookahead = usize::MAX;
        }
        attention.keys_as_values = fields.flag("attention_k_eq_v")? && !slides;
        let mut mlp = MlpConfig::read(fields, "intermediate_size")?;
        if layer < first_shared {
            last_with_keys[usize::from(slides)] = Some(layer);
        } else {
            let source = last_with_keys[usize::from(slides)]
                .context("`num_kv_shared_layers` leaves no keys to share")?;
            attention.kv_layer = Some(source);
            mlp.intermediate *= if fields.flag("use_double_wide_mlp")? { 2 } else { 1 };
        }

        let branch = |norm, op, post_norm| BranchConfig { norm: Some(norm), op, post_norm };
        let mut branches = vec![branch("pre_feedforward_layernorm", OpConfig::Mlp(mlp), None)];
        if fields.flag("enable_moe_block")? {
            let experts = ExpertsConfig {
                router_scales: true,
                ..ExpertsConfig::read(fields, "moe_intermediate_size")?
            };
            branches[0].post_norm = Some("post_feedforward_layernorm_1");
            branches.push(branch(
                "pre_feedforward_layernorm_2",
                OpConfig::Experts(experts),
                Some("post_feedforward_layernorm_2"),
            ));
        }
        let mut blocks = BlockConfig::sandwich(OpConfig::Attention(attention), branches);
        if per_layer_inputs.is_some() {
            let post_norm = Some("post_per_layer_input_norm");
            blocks.push(BlockConfig { post_norm, ..BlockConfig::new(None, OpConfig::PerLayerInput) });
        }
        let last = blocks.len() - 1;
        blocks[last].residual_scale = Some("layer_scalar");
        Ok(blocks)
    })?;
    gemma3::finish(fields, Config { per_layer_inputs, ..config })
}
