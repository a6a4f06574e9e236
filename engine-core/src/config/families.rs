//! How each family differs from Llama.

/// The parts of the Llama architecture that one `model_type` switches on or changes.
pub(crate) struct Family {
    /// The family's `model_type` in `config.json`.
    pub(crate) name: &'static str,
    /// The family's architecture in GGUF, unless it goes by Llama's.
    pub(crate) gguf: Option<&'static str>,
    /// What transformers takes for fields that a config leaves out, as JSON.
    pub(crate) defaults: &'static str,
    /// Queries, keys and values have a bias, whatever the config says.
    pub(crate) qkv_bias: bool,
    /// Each query and key head is normalised before it is rotated.
    pub(crate) head_norms: bool,
    /// The feed-forward is a mixture of experts.
    pub(crate) experts: bool,
    /// A norm after attention and after the feed-forward too, GELU, scaled embeddings, and rope settings
    /// of their own for the sliding layers.
    pub(crate) gemma: bool,
    pub(crate) sliding: Sliding,
}

/// Which layers see only the last `sliding_window` tokens, where `layer_types` does not say.
pub(crate) enum Sliding {
    None,
    All,
    /// With `use_sliding_window`, all.
    AllIfAsked,
    /// With `use_sliding_window`, those from `max_window_layers` on.
    LaterIfAsked,
    /// All but every `sliding_window_pattern`th.
    Pattern,
}

const LLAMA: Family = Family {
    name: "llama",
    gguf: Some("llama"),
    defaults: r#"{"max_position_embeddings": 2048}"#,
    qkv_bias: false,
    head_norms: false,
    experts: false,
    gemma: false,
    sliding: Sliding::None,
};

const MISTRAL: Family = Family {
    name: "mistral",
    gguf: None,
    defaults: r#"{"max_position_embeddings": 131072, "sliding_window": 4096}"#,
    sliding: Sliding::All,
    ..LLAMA
};

pub(crate) static FAMILIES: [Family; 7] = [
    LLAMA,
    MISTRAL,
    // Transformers saves a `mistral` that has `layer_types` under this name.
    Family { name: "ministral", ..MISTRAL },
    Family {
        name: "qwen2",
        gguf: Some("qwen2"),
        defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}"#,
        qkv_bias: true,
        sliding: Sliding::LaterIfAsked,
        ..LLAMA
    },
    Family {
        name: "qwen3",
        gguf: Some("qwen3"),
        defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
            "head_dim": 128}"#,
        head_norms: true,
        sliding: Sliding::LaterIfAsked,
        ..LLAMA
    },
    Family {
        name: "qwen3_moe",
        gguf: Some("qwen3moe"),
        defaults: r#"{"max_position_embeddings": 32768, "sliding_window": 4096, "intermediate_size": 6144,
            "num_experts_per_tok": 8, "moe_intermediate_size": 768}"#,
        head_norms: true,
        experts: true,
        sliding: Sliding::AllIfAsked,
        ..LLAMA
    },
    // The published multimodal configs leave out most of their text part's fields.
    Family {
        name: "gemma3_text",
        gguf: Some("gemma3"),
        defaults: r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
            "tie_word_embeddings": true, "query_pre_attn_scalar": 256, "sliding_window": 4096}"#,
        head_norms: true,
        gemma: true,
        sliding: Sliding::Pattern,
        ..LLAMA
    },
];
