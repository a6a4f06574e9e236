//! A GGUF file's keys, as the `config.json` that they were made from.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::Gguf;
use super::header::TensorInfo;
use crate::config::{Fields, MAX_COUNT};
use crate::models::{Family, GgufFamily};
use crate::weights::Weights;

/// The fields of transformers' configs, and their keys after the architecture's name.
const KEYS: [(&str, &str); 19] = [
    ("num_hidden_layers", "block_count"),
    ("hidden_size", "embedding_length"),
    ("num_attention_heads", "attention.head_count"),
    ("max_position_embeddings", "context_length"),
    ("rms_norm_eps", "attention.layer_norm_epsilon"),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("intermediate_size", "feed_forward_length"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("rope_theta", "rope.freq_base"),
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("num_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length"),
    ("n_group", "expert_group_count"),
    ("norm_topk_prob", "expert_weights_norm"),
    ("routed_scaling_factor", "expert_weights_scale"),
    ("final_logit_softcapping", "final_logit_softcapping"),
];
const REQUIRED: [&str; 4] = ["block_count", "embedding_length", "attention.head_count", "context_length"];

/// The same for the rope's settings.
const ROPE_KEYS: [(&str, &str); 7] = [
    ("original_max_position_embeddings", "rope.scaling.original_context_length"),
    ("attention_factor", "rope.scaling.attn_factor"),
    ("attention_factor", "rope.scaling.yarn_attn_factor"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
    ("truncate", "rope.scaling.yarn_truncate"),
    ("mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
];
/// Those of its settings that are tensors.
const ROPE_TENSORS: [(&str, &str); 3] = [
    ("divisors", "rope_freqs.weight"),
    ("long_factor", "rope_factors_long.weight"),
    ("short_factor", "rope_factors_short.weight"),
];

impl Gguf {
    pub(crate) fn architecture(&self) -> Result<&str> {
        self.parts[0].header.get("general.architecture").as_str().context("`general.architecture` is missing")
    }

    fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.parts.iter().flat_map(|part| &part.header.tensors)
    }

    /// The keys of the file's architecture, and under transformers' names those that mean the same in every one.
    pub(crate) fn keys(&self) -> Result<Fields> {
        let header = &self.parts[0].header;
        ensure!(header.get("general.type") != "adapter", "it is an adapter, not a model");
        let name = self.architecture()?;
        let keys = header.section(&format!("{name}."), MAX_COUNT);
        let mut fields = Fields::of_gguf(keys, self.tensors().map(|tensor| tensor.name.clone()).collect());
        fields.set("general.architecture", name);
        // Where the format has no key for this, the model does it.
        fields.set("norm_topk_prob", true);
        fields.alias(&KEYS);
        let embedding = self.tensors().find(|tensor| tensor.name == "token_embd.weight");
        fields.set("vocab_size", embedding.and_then(|tensor| tensor.shape.first().copied()));
        Ok(fields)
    }

    pub(crate) fn family(&self) -> Result<(&'static Family, &'static GgufFamily)> {
        let fields = self.keys()?;
        let name = self.architecture()?;
        let has_experts = fields.optional_size("expert_count")?.is_some();
        let families = || Family::all().filter_map(|family| Some((family, family.gguf.as_ref()?)));
        let found = families()
            .find(|(_, gguf)| gguf.architectures.contains(&name) && (has_experts || !gguf.needs_experts));
        found.with_context(|| {
            let known =
                families().filter(|(_, gguf)| !gguf.needs_experts).flat_map(|(_, gguf)| gguf.architectures);
            let known = Vec::from_iter(known.copied()).join(", ");
            format!("the architecture `{name}` is not supported; the native engine runs {known}, modern-bert")
        })
    }

    /// The fields of its config, but for the rope's scaling.
    pub(super) fn fields(&self) -> Result<Fields> {
        let mut fields = self.keys()?;
        let name = self.architecture()?;
        for key in REQUIRED {
            ensure!(fields.has(key), "`{name}.{key}` is missing");
        }
        ensure!(fields.has("rms_norm_eps"), "`{name}.attention.layer_norm_rms_epsilon` is missing");
        let predicting = fields.optional_size("nextn_predict_layers")?.unwrap_or(0);
        let layers = fields.count("block_count")?;
        // In a file of its own, a draft head may count all its layers so.
        fields.set(
            "num_hidden_layers",
            if predicting == layers { layers } else { layers.saturating_sub(predicting) },
        );

        ensure!(fields.has("vocab_size"), "the weights lack `token_embd.weight`");
        fields.set("tie_word_embeddings", !self.has_tensor("output.weight"));
        fields.set("attention_bias", self.tensors().any(|tensor| tensor.name.ends_with(".attn_output.bias")));
        fields.set("mlp_bias", self.tensors().any(|tensor| tensor.name.ends_with(".ffn_down.bias")));
        Ok(fields)
    }

    pub(super) fn rope_scaling(&self, fields: &Fields, weights: &mut Weights) -> Result<Value> {
        let mut rope = Map::new();
        let kind = fields.value("rope.scaling.type");
        let factor = fields.value(if fields.has("rope.scaling.factor") {
            "rope.scaling.factor"
        } else {
            "rope.scale_linear"
        });
        if kind != "none" && factor.as_f64().is_some_and(|factor| factor != 0.0 && factor != 1.0) {
            rope.insert("rope_type".into(), kind.as_str().unwrap_or("linear").into());
            rope.insert("factor".into(), factor.clone());
        }
        rope.insert("mscale".into(), json!(1));
        for (name, key) in ROPE_KEYS.into_iter().filter(|(_, key)| fields.has(key)) {
            rope.insert(name.into(), fields.value(key).clone());
        }
        for (name, tensor) in ROPE_TENSORS {
            let Some(found) = self.tensors().find(|found| found.name == tensor) else { continue };
            let len = found.shape.iter().product();
            ensure!(len <= MAX_COUNT, "`{tensor}` has {len} values, which is more than any head has");
            rope.insert(name.into(), weights.take(tensor, &[len])?.values()?.into());
        }
        if rope.contains_key("long_factor") {
            rope.insert("rope_type".into(), "longrope".into());
        }
        Ok(rope.into())
    }
}
