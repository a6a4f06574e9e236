//! A decoder model as an embedder, such as Qwen3-Embedding: its last states are pooled, and it has no output head.

use std::path::Path;

use anyhow::{Result, ensure};
use roundhouse_kernels::{BLOCK_TOKENS, Batch, Cpu};
use serde_json::Value;

use super::EncoderInput;
use super::config::{optional, stated_context};
use super::pooling::Pooling;
use crate::Options;
use crate::layers::{CacheSizes, Config, Decoder};
use crate::models::{Family, Folder};
use crate::weights::Weights;

/// Whether a folder with this config has a decoder that embeds: one without a head, or with a module that pools.
pub(super) fn embeds(folder: &Path, json: &Value) -> bool {
    let is_headless = json["architectures"][0].as_str().is_some_and(|class| class.ends_with("Model"));
    let is_pooling = |module: &Value| module["type"].as_str().is_some_and(|kind| kind.ends_with(".Pooling"));
    let modules = optional(folder, "modules.json").unwrap_or_default();
    Family::all().any(|family| json["model_type"] == family.name)
        && (is_headless || modules.as_array().is_some_and(|modules| modules.iter().any(is_pooling)))
}

/// What the files of such a model say.
pub(super) struct EmbedderConfig {
    pub(super) folder: Folder,
    pub(super) context: usize,
    pooling: Pooling,
}

impl EmbedderConfig {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let mut json = optional(path, "config.json")?;
        // Such code usually lets each token see the later ones too.
        ensure!(
            json["auto_map"]["AutoModel"].is_null(),
            "an embedder with code of its own (`auto_map`) is not supported"
        );
        ensure!(json["is_causal"] != false, "an embedder whose `is_causal` is false is not supported");
        json["architectures"] = Value::Null;
        let mut folder = Folder::parse(&json)?;
        ensure!(folder.config.state_shape().is_none(), "an embedder with recurrent layers is not supported");
        folder.config = Config { tied_embeddings: Some(true), logit_scale: 1.0, ..folder.config };
        let context = stated_context(path, folder.config.context as u64)?;
        Ok(Self { folder, context, pooling: Pooling::read(path)?.unwrap_or_default() })
    }

    /// Shortens the longest text to what half of `free` bytes can hold the keys, values and states of.
    pub(super) fn fit_in(&mut self, free: u64) {
        let model = &self.folder.config;
        let per_token = model.kv_bytes_per_token(false)
            + model.kv_bytes_per_token(true)
            + 2 * model.hidden * size_of::<f32>();
        let fitting = (free / 2 / per_token as u64).max(1) as usize;
        if fitting < self.context {
            tracing::warn!(
                "the free memory takes texts of {fitting} tokens, and not the model's {}",
                self.context
            );
            self.context = fitting;
        }
    }
}

pub(super) struct Embedder {
    model: Decoder<Cpu>,
    pooling: Pooling,
    hidden: usize,
    step_tokens: usize,
}

impl Embedder {
    pub(super) fn load(
        cpu: Cpu,
        config: EmbedderConfig,
        weights: Weights,
        options: Options,
        step_tokens: usize,
    ) -> Result<Self> {
        let model = options.applied_to(config.folder.config);
        let layout = options.layout(&cpu, step_tokens, 1)?;
        // Room for one longest text, or for a step of texts of one token each.
        let blocks = config.context.div_ceil(BLOCK_TOKENS).max(step_tokens);
        let caches = CacheSizes { blocks, window_blocks: blocks, states: 0 };
        Ok(Self {
            model: Decoder::load(cpu, &model, weights, layout, |_| Ok(caches))?,
            pooling: config.pooling,
            hidden: model.hidden,
            step_tokens,
        })
    }

    /// The texts fit in one step, or are one long text, which then takes several.
    pub(super) fn encode(&mut self, texts: &[&EncoderInput]) -> Result<Vec<Vec<f32>>> {
        let mut states = Vec::new();
        let mut batch = Batch::default();
        let mut blocks = 0..;
        for text in texts {
            let block_table = Vec::from_iter(blocks.by_ref().take(text.ids.len().div_ceil(BLOCK_TOKENS)));
            for (position, tokens) in (0..).step_by(self.step_tokens).zip(text.ids.chunks(self.step_tokens)) {
                if batch.tokens.len() + tokens.len() > self.step_tokens {
                    states.extend(self.model.last_states(&batch)?);
                    batch.clear();
                }
                batch.push(tokens, position, &block_table, tokens.len());
                batch.push_window_table(&block_table);
            }
        }
        states.extend(self.model.last_states(&batch)?);

        let mut rest = &states[..];
        let pooled = texts.iter().map(|text| {
            let own;
            (own, rest) = rest.split_at(text.ids.len() * self.hidden);
            self.pooling.apply(own, self.hidden, text.prompt_len)
        });
        Ok(pooled.collect())
    }
}
