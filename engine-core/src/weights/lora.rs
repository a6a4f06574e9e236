//! A LoRA adapter, as PEFT saves it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::safetensors::{renamed, text_name};
use super::{Renames, Weights};
use crate::config::read_json;

pub const ADAPTER_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];
pub(crate) const MAX_ADAPTERS: usize = 256;
const MAX_RANK: usize = 1024;
const MAX_PATTERNS: usize = 4096;

/// Settings that make an adapter more than a scaled product of two matrices.
const UNSUPPORTED: [&str; 9] = [
    "use_dora",
    "modules_to_save",
    "lora_bias",
    "trainable_token_indices",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "arrow_config",
];

/// The tensors of one adapter that have not been loaded yet.
#[derive(Clone)]
pub(crate) struct Lora {
    pub(crate) name: String,
    pub(crate) weights: Weights,
    /// The modules that have not been taken yet, by their names in the text model.
    modules: BTreeMap<String, Module>,
}

/// How an adapter changes one matrix of the model.
#[derive(Clone)]
struct Module {
    /// What its tensors' names start with.
    stem: String,
    rank: usize,
    scale: f32,
}

/// A module's update is `b` times `a`. The scale is in `b`.
pub(crate) struct Factors {
    pub(crate) rank: usize,
    pub(crate) a: Vec<f32>,
    pub(crate) b: Vec<f32>,
}

/// What is read of an adapter's `adapter_config.json`.
#[derive(Deserialize)]
struct Settings {
    r: usize,
    lora_alpha: f32,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
}

impl Settings {
    fn parse(json: Value) -> Result<Self> {
        ensure!(
            json["peft_type"] == "LORA",
            "the `peft_type` {} is not supported; only LORA is",
            json["peft_type"]
        );
        for name in UNSUPPORTED {
            let value = &json[name];
            let is_off = value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty);
            ensure!(is_off, "`{name}` is not supported; merge the adapter into its model instead");
        }
        ensure!(json["bias"].is_null() || json["bias"] == "none", "a trained `bias` is not supported");
        let start = json["init_lora_weights"].as_str().unwrap_or_default().to_ascii_lowercase();
        ensure!(
            !["pissa", "olora", "corda", "loftq", "lora_ga"].iter().any(|kind| start.starts_with(kind)),
            "`init_lora_weights` is {start}, which changes the base model too; save the adapter as plain LoRA"
        );
        Ok(Self::deserialize(json)?)
    }
}

/// PEFT takes the first pattern that matches the end of a module's name.
fn overrides<T: for<'a> Deserialize<'a> + Copy>(
    field: &str,
    patterns: Option<Map<String, Value>>,
) -> Result<impl Fn(&str) -> Option<T> + use<T>> {
    let patterns = patterns.unwrap_or_default();
    ensure!(patterns.len() <= MAX_PATTERNS, "`{field}` has over {MAX_PATTERNS} entries");
    let compile = |(pattern, value): (String, Value)| {
        let compiled = Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$")).ok().zip(T::deserialize(value).ok());
        compiled.with_context(|| format!("the entry {pattern:?} of `{field}` is not valid"))
    };
    let patterns = patterns.into_iter().map(compile).collect::<Result<Vec<_>>>()?;
    Ok(move |module: &str| {
        patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map(|(_, value)| *value)
    })
}

impl Lora {
    pub(crate) fn open(name: &str, folder: &Path) -> Result<Self> {
        Self::read(name, folder).with_context(|| format!("the adapter `{name}`"))
    }

    fn read(name: &str, folder: &Path) -> Result<Self> {
        let [config, file] = ADAPTER_FILES.map(|name| folder.join(name));
        let settings = Settings::parse(read_json(&config)?).with_context(|| config.display().to_string())?;
        let rank = overrides::<usize>("rank_pattern", settings.rank_pattern)?;
        let alpha = overrides::<f32>("alpha_pattern", settings.alpha_pattern)?;
        let mut weights = Weights::default();
        let added = weights.add(&file, |name| text_name(name).map(|_| name.to_owned()));
        added.with_context(|| format!("cannot load {}", file.display()))?;

        let mut modules = BTreeMap::new();
        for stem in weights.names().filter_map(|name| name.strip_suffix(".lora_A.weight")) {
            let module = stem.strip_prefix("base_model.model.").unwrap_or(stem);
            let rank = rank(module).unwrap_or(settings.r);
            ensure!((1..=MAX_RANK).contains(&rank), "the rank {rank} is not between 1 and {MAX_RANK}");
            let divisor = if settings.use_rslora == Some(true) { (rank as f32).sqrt() } else { rank as f32 };
            let scale = alpha(module).unwrap_or(settings.lora_alpha) / divisor;
            modules
                .extend(text_name(module).map(|name| (name, Module { stem: stem.to_owned(), rank, scale })));
        }
        ensure!(!modules.is_empty(), "{} adapts no matrix of a text model", file.display());
        Ok(Self { name: name.to_owned(), weights, modules })
    }

    /// Gives the modules the names that a family's layers ask for.
    pub(crate) fn rename(&mut self, renames: Renames) {
        // Some renames end in the dot that follows a module's name in a tensor's.
        let rename = |name: &str| renamed(&format!("{name}."), renames).trim_end_matches('.').to_owned();
        self.modules = std::mem::take(&mut self.modules)
            .into_iter()
            .map(|(name, module)| (rename(&name), module))
            .collect();
    }

    /// About what it takes in memory, as float32 and with the zeros between stacked matrices' updates.
    pub(crate) fn bytes(&self) -> u64 {
        self.weights.bytes(None) * 8 / self.weights.dtype().bytes() as u64
    }

    /// `None` if it leaves that module as it is.
    pub(crate) fn take(&mut self, module: &str, outputs: usize, inputs: usize) -> Result<Option<Factors>> {
        let Some(&Module { ref stem, rank, scale }) = self.modules.get(module) else { return Ok(None) };
        let mut factor = |part, shape: [usize; 2]| {
            let stored = self.weights.take(&format!("{stem}.lora_{part}.weight"), &shape);
            stored.context("it does not fit this model")?.values()
        };
        let a = factor("A", [rank, inputs])?;
        let b = factor("B", [outputs, rank])?;
        Ok(Some(Factors { rank, a, b: b.into_iter().map(|value| value * scale).collect() }))
    }

    pub(crate) fn finish(&self) -> Result<()> {
        let Some(tensor) = self.weights.names().next() else { return Ok(()) };
        bail!(
            "the adapter `{}` holds `{tensor}`; only the attention, recurrent and dense feed-forward matrices of this model's \
             layers can be adapted",
            self.name
        )
    }
}

/// Checks the settings and the header of the adapter in `folder`.
pub fn check_adapter(name: &str, folder: &Path) -> Result<()> {
    Lora::open(name, folder).map(drop)
}
