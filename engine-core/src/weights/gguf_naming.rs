//! Lets a model ask for its tensors by transformers' names, even when they come from a GGUF file.

/// A layer's modules as transformers names them, and as GGUF does.
const MODULES: [(&str, &str); 14] = [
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
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// How a file's tensors differ from those that transformers saves.
#[derive(Clone, Copy)]
pub(crate) struct GgufNaming {
    pub(crate) gemma: bool,
    /// The size of a head, where the two halves of each query and key head are interleaved.
    pub(crate) interleaved: Option<usize>,
}

impl GgufNaming {
    /// The file's name for what transformers calls `name`.
    pub(crate) fn translate(self, name: &str) -> Option<String> {
        let (module, part) = name.rsplit_once('.')?;
        let module = match module {
            "model.embed_tokens" => "token_embd".to_owned(),
            "model.norm" => "output_norm".to_owned(),
            "lm_head" => "output".to_owned(),
            _ => {
                let (layer, module) = module.strip_prefix("model.layers.")?.split_once('.')?;
                let module = match module.strip_prefix("mlp.experts.").and_then(|rest| rest.split_once('.')) {
                    Some((expert, matrix)) => format!("ffn_{}_exps.{expert}", matrix.strip_suffix("_proj")?),
                    None if self.gemma && module == "post_attention_layernorm" => {
                        "post_attention_norm".into()
                    }
                    None => MODULES.iter().find(|(theirs, _)| *theirs == module)?.1.into(),
                };
                format!("blk.{layer}.{module}")
            }
        };
        Some(format!("{module}.{part}"))
    }

    pub(crate) fn interleaving(self, name: &str) -> Option<usize> {
        let is_rotated = name.contains(".attn_q.") || name.contains(".attn_k.");
        if is_rotated { self.interleaved } else { None }
    }
}
