//! From a text's tokens to one vector, as sentence-transformers' `modules.json` describes.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::config::optional;
use crate::config::read_json;

/// How the vectors of a text's tokens are combined into one.
#[derive(Clone, Copy, Debug)]
enum Mode {
    First,
    Max,
    Mean,
    SumByRoot,
    /// Each token counts by its position.
    Weighted,
    Last,
}

/// With its name, and its flag in older files. Those join several in this order.
const MODES: [(Mode, &str, &str); 6] = [
    (Mode::First, "cls", "cls_token"),
    (Mode::Max, "max", "max_tokens"),
    (Mode::Mean, "mean", "mean_tokens"),
    (Mode::SumByRoot, "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    (Mode::Weighted, "weightedmean", "weightedmean_tokens"),
    (Mode::Last, "lasttoken", "lasttoken"),
];

/// How a model combines its tokens' states into one embedding.
#[derive(Clone, Debug)]
pub(super) struct Pooling {
    modes: Vec<Mode>,
    /// Whether the tokens of the model's own prompt are pooled too.
    includes_prompt: bool,
    normalised: bool,
    /// Only so many of the first values are kept.
    dimensions: Option<usize>,
}

/// What sentence-transformers gives a model that says nothing.
impl Default for Pooling {
    fn default() -> Self {
        Self { modes: vec![Mode::Mean], includes_prompt: true, normalised: false, dimensions: None }
    }
}

impl Pooling {
    /// `None` if no module pools.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let mut pooling: Option<Self> = None;
        for module in optional(folder, "modules.json")?.as_array().into_iter().flatten() {
            let [kind, path] = ["type", "path"].map(|name| module[name].as_str().unwrap_or_default());
            match (kind.rsplit('.').next(), &mut pooling) {
                (Some("Transformer"), None) => {}
                (Some("Pooling"), None) => {
                    ensure!(
                        !path.contains(['/', '.']),
                        "modules.json has the path `{path}`, which is no plain name"
                    );
                    let config: Value = read_json(&folder.join(path).join("config.json"))?;
                    let settings = optional(folder, "config_sentence_transformers.json")?;
                    pooling = Some(Self {
                        modes: modes(&config)?,
                        includes_prompt: config["include_prompt"] != false,
                        normalised: false,
                        dimensions: settings["truncate_dim"].as_u64().map(|count| count as usize),
                    });
                }
                (Some("Normalize"), Some(pooling)) => pooling.normalised = true,
                _ => bail!(
                    "modules.json has `{kind}`; only Transformer, Pooling and Normalize are supported, in that order"
                ),
            }
        }
        Ok(pooling)
    }

    /// `states` has a row of `width` for each token, and there is at least one.
    pub(super) fn apply(&self, states: &[f32], width: usize, prompt_len: usize) -> Vec<f32> {
        let last = states.len() / width;
        let skipped = if self.includes_prompt { 0 } else { prompt_len.min(last - 1) };
        let rows = states[skipped * width..].chunks_exact(width);
        // Positions count from 1, at the start of the prompt.
        let first = (skipped + 1) as f32;
        let last = last as f32;
        let mut out = Vec::with_capacity(self.modes.len() * width);
        let count = rows.len() as f32;
        for mode in &self.modes {
            let mut pooled = vec![if matches!(mode, Mode::Max) { f32::NEG_INFINITY } else { 0.0 }; width];
            for (place, row) in (skipped + 1..).map(|place| place as f32).zip(rows.clone()) {
                let weight = match mode {
                    Mode::Max => {
                        pooled.iter_mut().zip(row).for_each(|(most, x)| *most = most.max(*x));
                        continue;
                    }
                    Mode::First => f32::from(place == first),
                    Mode::Last => f32::from(place == last),
                    Mode::Mean => count.recip(),
                    Mode::SumByRoot => count.sqrt().recip(),
                    Mode::Weighted => 2.0 * place / (count * (first + last)),
                };
                pooled.iter_mut().zip(row).for_each(|(sum, x)| *sum += weight * x);
            }
            out.extend(pooled);
        }
        if self.normalised {
            let length = out.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
            out.iter_mut().for_each(|x| *x /= length);
        }
        out.truncate(self.dimensions.unwrap_or(usize::MAX));
        out
    }
}

fn modes(config: &Value) -> Result<Vec<Mode>> {
    let named = |name: &Value| {
        let found = MODES.iter().find(|(_, known, _)| name == known);
        found.map(|(mode, ..)| *mode).with_context(|| format!("the pooling mode {name} is not supported"))
    };
    let flagged = MODES.iter().filter(|(.., flag)| config[format!("pooling_mode_{flag}")] == true);
    let modes: Vec<Mode> = match &config["pooling_mode"] {
        Value::Null => flagged.map(|(mode, ..)| *mode).collect(),
        Value::Array(names) => names.iter().map(named).collect::<Result<_>>()?,
        name => vec![named(name)?],
    };
    Ok(if modes.is_empty() { Pooling::default().modes } else { modes })
}
