//! Finds a family's draft head: among the model's own tensors, or in files of its own.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Family, packing_of};
use crate::config::{Fields, read_json};
use crate::gguf::Gguf;
use crate::layers::{Config, HeadConfig, HeadKind};
use crate::weights::{Renames, Weights};

/// How a family's draft head is stored. Its layers are of the family's own kind.
pub(crate) struct HeadFamily {
    pub(super) kind: HeadKind,
    /// `None` if it is among the model's tensors.
    pub(super) apart: Option<Apart>,
    /// What is replaced in its tensors' names, in safetensors and in GGUF, to give those that the layers ask for.
    pub(super) renames: Renames,
    /// Turns the config that comes with it into that of its layers.
    pub(super) adjust: fn(&mut Fields),
}

/// What marks a head that is published as a model of its own.
pub(super) struct Apart {
    pub(super) model_type: &'static str,
    pub(super) gguf_architecture: &'static str,
    /// What its name adds to the model's.
    pub(super) suffix: &'static str,
    /// The field of its `config.json`, and its key in GGUF, that has the width of the model.
    pub(super) width_fields: [&'static str; 2],
}

/// What the name of the head that is published beside the model at `path` adds to the model's own name.
pub fn head_suffix(path: &Path) -> Option<&'static str> {
    let (family, _) = Family::of(&read_json(&path.join("config.json")).ok()?).ok()?;
    Some(family.head?.apart.as_ref()?.suffix)
}

/// The family whose head, without a model, is in the folder or GGUF file at `path`.
pub(crate) fn family_of_lone_head(path: &Path) -> Option<&'static Family> {
    let apart = |family: &Family| family.head?.apart.as_ref();
    if !path.is_file() {
        let json: Value = read_json(&path.join("config.json")).ok()?;
        return Family::all()
            .find(|family| apart(family).is_some_and(|apart| json["model_type"] == apart.model_type));
    }
    let file = Gguf::open(path).ok()?;
    let architecture = file.architecture().ok()?;
    let has_own_architecture =
        |family: &&Family| apart(family).is_some_and(|apart| apart.gguf_architecture == architecture);
    Family::all().find(has_own_architecture).or_else(|| {
        let (family, _) = file.family().ok()?;
        family.head.and((!file.has_tensor("blk.0.attn_norm.weight")).then_some(family))
    })
}

impl Family {
    /// The head among the tensors of the model at `path`, if there is one.
    pub(crate) fn own_head(&self, path: &Path, model: &Config) -> Result<Option<HeadConfig>> {
        match self.head {
            Some(head) if head.apart.is_none() => self.read_head(head, path, model),
            _ => Ok(None),
        }
    }

    /// The head that is alone at `path`.
    pub(crate) fn lone_head(&self, path: &Path, model: &Config) -> Result<HeadConfig> {
        let family = family_of_lone_head(path).context("it is no draft head")?;
        ensure!(family.name == self.name, "it is a head for {}, and the model is {}", family.name, self.name);
        let head = self.head.context("the model's family has no draft head")?;
        self.read_head(head, path, model)?.context("it has no tensors of a draft head")
    }

    fn read_head(&self, head: &HeadFamily, path: &Path, model: &Config) -> Result<Option<HeadConfig>> {
        let (mut fields, weights, width);
        if path.is_file() {
            let all;
            (fields, all) = Gguf::open(path)?.read(self.gguf.as_ref().context("it is a GGUF file")?)?;
            width = head.apart.as_ref().map(|apart| fields.value(apart.width_fields[1]).clone());
            weights = match head.apart {
                Some(_) => all.renamed("", "", head.renames)?,
                None => all.renamed(
                    &format!("blk.{}.", fields.count("num_hidden_layers")?),
                    "blk.0.",
                    head.renames,
                )?,
            };
        } else {
            let json: Value = read_json(&path.join("config.json"))?;
            let text = json.get("text_config").unwrap_or(&json);
            fields = Fields::new(text.as_object().context("`text_config` is not valid")?.clone());
            width = head.apart.as_ref().map(|apart| json[apart.width_fields[0]].clone());
            let stored = if head.apart.is_some() { Weights::open(path) } else { Weights::open_head(path) }?;
            weights = stored.for_decoder(head.renames, packing_of(&json, &fields)?)?;
        }
        if weights.names().next().is_none() {
            return Ok(None);
        }
        if let Some(width) = width {
            ensure!(
                width == model.hidden,
                "it is for a model whose width is {width}, and not {}",
                model.hidden
            );
        }
        (head.adjust)(&mut fields);
        HeadConfig::new(head.kind, self.config(fields)?, weights, model).map(Some)
    }
}
