//! The model families. Each is one file that reads its config and composes the parts in `layers`.

mod gemma3;
mod gemma4;
mod gemma4_vision;
mod glm;
mod gpt_oss;
mod granite;
pub(crate) mod heads;
mod lfm2;
mod llama;
mod mistral;
mod nemotron;
mod phi3;
mod qwen3;
mod qwen3_5;
mod qwen3_5_vision;
pub(crate) mod shapes;
mod smollm3;
mod smolvlm;
pub(crate) mod vision;

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use self::heads::HeadFamily;
use self::vision::VisionFamily;
use crate::config::{Fields, MAX_COUNT, read_json};
use crate::layers::Config;
use crate::weights::{Packing, Renames, Weights};

/// The registry, by file.
static FAMILIES: [&[Family]; 13] = [
    // Before the next, whose architecture in GGUF some of these share.
    mistral::FAMILIES,
    llama::FAMILIES,
    qwen3::FAMILIES,
    qwen3_5::FAMILIES,
    gemma3::FAMILIES,
    gemma4::FAMILIES,
    gpt_oss::FAMILIES,
    glm::FAMILIES,
    phi3::FAMILIES,
    smollm3::FAMILIES,
    granite::FAMILIES,
    nemotron::FAMILIES,
    lfm2::FAMILIES,
];

static VISION_FAMILIES: [VisionFamily; 3] = [qwen3_5_vision::FAMILY, gemma4_vision::FAMILY, smolvlm::FAMILY];

/// One `model_type`: how its files are read, and how its model is put together.
pub(crate) struct Family {
    /// Its `model_type` in `config.json`.
    pub(crate) name: &'static str,
    /// The `model_type` of the models that also see, and have this one as their `text_config`.
    wrapper: Option<&'static str>,
    /// What transformers takes for fields that a config leaves out, as JSON.
    defaults: &'static str,
    /// What is replaced in the names of its safetensors, in turn, to give those that the layers ask for.
    pub(crate) renames: Renames,
    pub(crate) gguf: Option<GgufFamily>,
    head: Option<&'static HeadFamily>,
    build: fn(&Fields) -> Result<Config>,
}

/// How a family's GGUF files differ from others.
pub(crate) struct GgufFamily {
    pub(crate) architectures: &'static [&'static str],
    /// Whether the architecture is this family's only where the model has experts.
    pub(crate) needs_experts: bool,
    /// Whether the two halves of each query and key head are interleaved.
    pub(crate) interleaves_heads: bool,
    /// The names that the layers ask for, and the file's, where those are not the usual ones.
    pub(crate) names: Renames,
    /// Sets the fields that the usual keys do not give.
    pub(crate) read_keys: fn(&mut Fields) -> Result<()>,
}

impl GgufFamily {
    const fn new(architectures: &'static [&'static str]) -> Self {
        Self {
            architectures,
            needs_experts: false,
            interleaves_heads: false,
            names: &[],
            read_keys: |_| Ok(()),
        }
    }
}

impl Family {
    const fn new(name: &'static str, defaults: &'static str, build: fn(&Fields) -> Result<Config>) -> Self {
        Self { name, wrapper: None, defaults, renames: &[], gguf: None, head: None, build }
    }

    pub(crate) fn all() -> impl Iterator<Item = &'static Self> {
        FAMILIES.into_iter().flatten()
    }

    pub(crate) fn config(&self, fields: Fields) -> Result<Config> {
        (self.build)(&fields.with_defaults(self.defaults)?)
    }

    /// The family that a `config.json` names, and the fields of its text model.
    fn of(json: &Value) -> Result<(&'static Self, Fields)> {
        let kind = json["model_type"].as_str().context("`model_type` is missing")?;
        let class = json["architectures"][0].as_str();
        let wrapped = Self::all().find(|family| family.wrapper == Some(kind));
        let (text, ending) = if wrapped.is_some() || VisionFamily::of_wrapper(kind).is_some() {
            (&json["text_config"], "ForConditionalGeneration")
        } else {
            (json, "ForCausalLM")
        };
        let name = text["model_type"].as_str().or(wrapped.map(|family| family.name));
        let has_known_head = class.is_none_or(|class| class.ends_with(ending));
        let family =
            Self::all().find(|family| has_known_head && Some(family.name) == name).with_context(|| {
                let known = Vec::from_iter(
                    Self::all().flat_map(|family| [Some(family.name), family.wrapper]).flatten(),
                );
                format!(
                    "the architecture `{}` ({}) is not supported; the native engine generates with {}, \
                 and encodes with bert, roberta, xlm-roberta, distilbert, modernbert",
                    name.unwrap_or(kind),
                    class.unwrap_or("no class named"),
                    known.join(", ")
                )
            })?;
        Ok((family, Fields::new(text.as_object().context("`text_config` is missing")?.clone())))
    }
}

/// How the weights that go with a `config.json` are packed. `fields` are those of its text model.
fn packing_of(json: &Value, fields: &Fields) -> Result<Packing> {
    let quantization = json.get("quantization_config").unwrap_or(fields.value("quantization_config"));
    Packing::read(quantization).context("in `quantization_config`")
}

/// What a folder's `config.json` says.
pub(crate) struct Folder {
    pub(crate) family: &'static Family,
    pub(crate) config: Config,
    packing: Packing,
    /// The number of layers after the model's own, which predict further tokens.
    predicting_layers: usize,
}

impl Folder {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        Self::parse(&read_json(&path)?).with_context(|| path.display().to_string())
    }

    pub(crate) fn parse(json: &Value) -> Result<Self> {
        let (family, fields) = Family::of(json)?;
        let packing = packing_of(json, &fields)?;
        let predicting_layers = fields.optional_size("num_nextn_predict_layers")?.unwrap_or(0).min(MAX_COUNT);
        let mut config = family.config(fields)?;
        if json.get("text_config").is_some() {
            // The two levels of such a config often disagree on this.
            config.tied_embeddings = None;
        }
        Ok(Self { family, config, packing, predicting_layers })
    }

    pub(crate) fn weights(&self, folder: &Path) -> Result<Weights> {
        let mut weights = Weights::open(folder)?.for_decoder(self.family.renames, self.packing)?;
        for layer in (self.config.layers.len()..).take(self.predicting_layers) {
            weights.discard(&format!("model.layers.{layer}."));
        }
        Ok(weights)
    }
}
