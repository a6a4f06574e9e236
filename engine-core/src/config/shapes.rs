//! The sizes of models that are made up, with random weights, to check and to time a device.

use anyhow::{Context, Result};
use serde_json::json;

use crate::config::Config;

/// Layers, hidden size, heads, KV heads, `head_dim`, intermediate size and vocabulary.
const SHAPES: [(&str, [usize; 7]); 3] = [
    ("llama-3.1-8b", [32, 4096, 32, 8, 128, 14_336, 128_256]),
    ("llama-3.2-1b", [16, 2048, 32, 8, 64, 8192, 128_256]),
    (TINY, [2, 144, 8, 2, 64, 208, 1003]),
];
pub(crate) const TINY: &str = "tiny";

pub(crate) fn config(name: &str) -> Result<Config> {
    let unknown =
        || format!("there is no shape `{name}`; use one of {}", SHAPES.map(|(name, _)| name).join(", "));
    let (_, sizes) =
        SHAPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).with_context(unknown)?;
    let [layers, hidden, heads, kv_heads, head_dim, intermediate, vocabulary] = sizes;
    Config::parse(json!({
        "model_type": "llama", "num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "head_dim": head_dim, "intermediate_size": intermediate,
        "vocab_size": vocabulary, "max_position_embeddings": 2048,
    }))
}
