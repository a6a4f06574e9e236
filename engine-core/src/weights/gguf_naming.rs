//! Lets a model ask for its tensors by transformers' names, even when they come from a GGUF file.

use super::Renames;

/// The starts of names, within the model or within a layer, as the layers give them and as GGUF does. A star
/// stands for the number of an expert.
const USUAL: Renames = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.experts.*.gate_up_proj", "ffn_gate_up_exps.*"),
    ("mlp.experts.*.gate_proj", "ffn_gate_exps.*"),
    ("mlp.experts.*.up_proj", "ffn_up_exps.*"),
    ("mlp.experts.*.down_proj", "ffn_down_exps.*"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("recurrent.in_proj", "ssm_in"),
    ("recurrent.conv1d", "ssm_conv1d"),
    ("recurrent.A_log", "ssm_a"),
    ("recurrent.D", "ssm_d"),
    ("recurrent.dt_bias", "ssm_dt.bias"),
    ("recurrent.norm", "ssm_norm"),
    ("recurrent.out_proj", "ssm_out"),
];

/// How a file's tensors differ from those that transformers saves.
#[derive(Clone, Copy)]
pub(crate) struct GgufNaming {
    /// The family's own names, which go before the usual ones.
    pub(crate) names: Renames,
    /// The size of a head, where the two halves of each query and key head are interleaved.
    pub(crate) interleaved: Option<usize>,
}

fn replace_start(names: Renames, name: &str) -> Option<String> {
    names.iter().find_map(|(start, replacement)| {
        let rest = name.strip_prefix(start).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
        Some(format!("{replacement}{rest}"))
    })
}

impl GgufNaming {
    /// The file's name for what the layers call `name`.
    pub(crate) fn translate(self, name: &str) -> Option<String> {
        let Some((layer, name)) = name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'))
        else {
            return replace_start(self.names, name).or_else(|| replace_start(USUAL, name));
        };
        let expert = name.strip_prefix("mlp.experts.").and_then(|rest| rest.split('.').next());
        let usual = match expert {
            Some(expert) => name.replacen(expert, "*", 1),
            // GGUF has the same names for both kinds of recurrent layer.
            None => name.replacen("linear_attn.", "recurrent.", 1).replacen("mamba.", "recurrent.", 1),
        };
        let name = replace_start(self.names, name).or_else(|| replace_start(USUAL, &usual))?;
        Some(format!("blk.{layer}.{}", name.replacen('*', expert.unwrap_or_default(), 1)))
    }

    pub(crate) fn interleaving(self, name: &str) -> Option<usize> {
        let is_rotated = name.contains(".attn_q.") || name.contains(".attn_k.");
        if is_rotated { self.interleaved } else { None }
    }
}
