//! A tiny Llama with random weights, written the way transformers saves one.

use std::collections::BTreeMap;
use std::path::Path;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

pub const VOCABULARY: usize = 270;
pub const HIDDEN: usize = 40;

/// The config and tensors of a tiny model, which a test can change before it writes them.
#[derive(Clone)]
pub struct Tiny {
    pub config: Value,
    /// Shapes and values, by name.
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub dtype: Dtype,
    pub shards: usize,
}

impl Default for Tiny {
    fn default() -> Self {
        Self::new()
    }
}

impl Tiny {
    pub fn new() -> Self {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY,
            "hidden_size": HIDDEN, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 12, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            "rope_theta": 250000.0, "tie_word_embeddings": false,
        });
        let mut shapes = vec![
            ("model.embed_tokens".to_owned(), vec![VOCABULARY, HIDDEN]),
            ("model.norm".to_owned(), vec![HIDDEN]),
            ("lm_head".to_owned(), vec![VOCABULARY, HIDDEN]),
        ];
        for layer in 0..2 {
            let parts = [
                ("input_layernorm", vec![HIDDEN]),
                ("self_attn.q_proj", vec![48, HIDDEN]),
                ("self_attn.k_proj", vec![24, HIDDEN]),
                ("self_attn.v_proj", vec![24, HIDDEN]),
                ("self_attn.o_proj", vec![HIDDEN, 48]),
                ("post_attention_layernorm", vec![HIDDEN]),
                ("mlp.gate_proj", vec![50, HIDDEN]),
                ("mlp.up_proj", vec![50, HIDDEN]),
                ("mlp.down_proj", vec![HIDDEN, 50]),
            ];
            shapes.extend(parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
        }
        let mut rng = fastrand::Rng::with_seed(1);
        let tensors = shapes.into_iter().map(|(name, shape)| {
            // Multiples of 1/128, which all three number formats hold exactly.
            let centre = if shape.len() == 1 { 128 } else { 0 };
            let values =
                (0..shape.iter().product()).map(|_| (centre + rng.i32(-40..=40)) as f32 / 128.0).collect();
            (format!("{name}.weight"), (shape, values))
        });
        Self { config, tensors: tensors.collect(), dtype: Dtype::BF16, shards: 1 }
    }

    pub fn write(&self, folder: &Path) {
        std::fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
        let encode = |x: &f32| match self.dtype {
            Dtype::BF16 => bf16::from_f32(*x).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(*x).to_le_bytes().to_vec(),
            Dtype::F64 => f64::from(*x).to_le_bytes().to_vec(),
            _ => x.to_le_bytes().to_vec(),
        };
        let mut index = BTreeMap::new();
        for shard in 0..self.shards {
            let file = match self.shards {
                1 => "model.safetensors".to_owned(),
                shards => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
            };
            let own = self.tensors.iter().skip(shard).step_by(self.shards);
            let own: Vec<(_, _, Vec<u8>)> = own
                .map(|(name, (shape, values))| (name, shape, values.iter().flat_map(encode).collect()))
                .collect();
            index.extend(own.iter().map(|(name, ..)| (*name, file.clone())));
            let views = own.iter().map(|(name, shape, bytes)| {
                (name, TensorView::new(self.dtype, shape.to_vec(), bytes).unwrap())
            });
            safetensors::serialize_to_file(views, None, &folder.join(file)).unwrap();
        }
        if self.shards > 1 {
            std::fs::write(
                folder.join("model.safetensors.index.json"),
                json!({"weight_map": index}).to_string(),
            )
            .unwrap();
        }
    }
}
