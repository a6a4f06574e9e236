//! The sizes of models that are made up, with random weights, to check and to time a device.

use anyhow::{Context, Result};

use super::llama;
use crate::config::Fields;
use crate::layers::Config;

/// The sizes of a plain model with attention and a gated feed-forward in each layer.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) intermediate: usize,
    pub(crate) vocabulary: usize,
}

/// The sizes, in the order of those fields.
const SHAPES: [(&str, [usize; 7]); 3] = [
    ("llama-3.1-8b", [32, 4096, 32, 8, 128, 14_336, 128_256]),
    ("llama-3.2-1b", [16, 2048, 32, 8, 64, 8192, 128_256]),
    (TINY, [2, 144, 8, 2, 64, 208, 1003]),
];
pub(crate) const TINY: &str = "tiny";

impl Shape {
    pub(crate) fn named(name: &str) -> Result<Self> {
        let unknown =
            || format!("there is no shape `{name}`; use one of {}", SHAPES.map(|(name, _)| name).join(", "));
        let (_, sizes) =
            SHAPES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).with_context(unknown)?;
        let [layers, hidden, heads, kv_heads, head_dim, intermediate, vocabulary] = *sizes;
        Ok(Self { layers, hidden, heads, kv_heads, head_dim, intermediate, vocabulary })
    }

    pub(crate) fn config(self) -> Result<Config> {
        let mut fields = Fields::default();
        for (name, size) in [
            ("num_hidden_layers", self.layers),
            ("hidden_size", self.hidden),
            ("num_attention_heads", self.heads),
            ("num_key_value_heads", self.kv_heads),
            ("head_dim", self.head_dim),
            ("intermediate_size", self.intermediate),
            ("vocab_size", self.vocabulary),
            ("max_position_embeddings", 2048),
        ] {
            fields.set(name, size);
        }
        fields.set("tie_word_embeddings", false);
        llama::build(&fields)
    }
}
