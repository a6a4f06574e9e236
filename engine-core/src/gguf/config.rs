//! A GGUF file's keys, as the `config.json` that they were made from.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Gguf;
use crate::config::Config;
use crate::config::FAMILIES;

/// The field of transformers' config, its key after the architecture's name, and whether it must be there.
const KEYS: [(&str, &str, bool); 13] = [
    ("num_hidden_layers", "block_count", true),
    ("hidden_size", "embedding_length", true),
    ("num_attention_heads", "attention.head_count", true),
    ("max_position_embeddings", "context_length", true),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon", true),
    ("intermediate_size", "feed_forward_length", false),
    ("num_key_value_heads", "attention.head_count_kv", false),
    ("head_dim", "attention.key_length", false),
    ("rope_theta", "rope.freq_base", false),
    ("num_experts", "expert_count", false),
    ("num_experts_per_tok", "expert_used_count", false),
    ("moe_intermediate_size", "expert_feed_forward_length", false),
    ("final_logit_softcapping", "final_logit_softcapping", false),
];

impl Gguf {
    pub(super) fn config(&self) -> Result<Config> {
        let header = &self.parts[0].header;
        ensure!(header.get("general.type") != "adapter", "it is an adapter, not a model");
        let name =
            header.get("general.architecture").as_str().context("`general.architecture` is missing")?;
        let family = FAMILIES.iter().find(|family| family.gguf == Some(name)).with_context(|| {
            let known = Vec::from_iter(FAMILIES.iter().filter_map(|family| family.gguf)).join(", ");
            format!("the architecture `{name}` is not supported; the native engine runs {known}")
        })?;
        let get = |key: &str| header.get(&format!("{name}.{key}"));

        let mut tensors = self.parts.iter().flat_map(|part| &part.header.tensors);
        let embedding = tensors.find(|tensor| tensor.name == "token_embd.weight");
        let mut json = json!({
            "model_type": family.name,
            "vocab_size": embedding.context("the weights lack `token_embd.weight`")?.shape[0],
            "tie_word_embeddings": !self.has_tensor("output.weight"),
            "attention_bias": self.has_tensor("blk.0.attn_output.bias"),
            "mlp_bias": self.has_tensor("blk.0.ffn_down.bias"),
            // The format has no key for this, and every such model does it.
            "norm_topk_prob": true,
        });
        for (field, key, required) in KEYS {
            ensure!(
                !header.is_list(&format!("{name}.{key}")),
                "`{name}.{key}` for each layer is not supported"
            );
            ensure!(!required || !get(key).is_null(), "`{name}.{key}` is missing");
            json[field] = get(key).clone();
        }
        ensure!(
            family.experts || json["num_experts"].as_u64().unwrap_or(0) == 0,
            "the architecture `{name}` with experts, as in Mixtral, is not supported"
        );
        let kind = get("rope.scaling.type");
        let factor = get("rope.scaling.factor");
        let factor = if factor.is_null() { get("rope.scale_linear") } else { factor };
        if kind != "none" && factor.as_f64().is_some_and(|factor| factor != 0.0 && factor != 1.0) {
            json["rope_scaling"] = json!({"rope_type": kind.as_str().unwrap_or("linear"), "factor": factor});
        }
        if family.gemma {
            json["sliding_window"] = get("attention.sliding_window").as_u64().filter(|len| *len > 0).into();
            json["rope_local_base_freq"] = get("rope.freq_base_swa").clone();
            let pattern = format!("{name}.attention.sliding_window_pattern");
            json["sliding_window_pattern"] = header.get(&pattern).clone();
            if let Ok(slides) = header.numbers(&pattern) {
                let kind = |slides: &f64| if *slides == 0.0 { "full_attention" } else { "sliding_attention" };
                json["layer_types"] = Value::from_iter(slides.iter().map(kind));
            }
            // No key holds the scale of attention. Only the 27B model's is not its heads' size.
            let is_27b = json["num_hidden_layers"] == 62;
            let heads = if is_27b { json["num_attention_heads"].as_f64() } else { None };
            let share = json["hidden_size"].as_f64().zip(heads).map(|(hidden, heads)| hidden / heads);
            json["query_pre_attn_scalar"] = share.or(json["head_dim"].as_f64()).into();
        }

        let config = Config::parse(json)?;
        for key in ["rope.dimension_count", "attention.value_length"] {
            ensure!(
                get(key).is_null() || *get(key) == config.kv.head_dim,
                "`{name}.{key}` is {}; only the size of a head, {}, is supported",
                get(key),
                config.kv.head_dim
            );
        }
        Ok(config)
    }
}
