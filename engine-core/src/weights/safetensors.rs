//! Safetensors files, single or sharded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use roundhouse_kernels::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;

use super::{Entry, FilePlace, Packing, Renames, Weights};
use crate::config::read_json;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_NAME_BYTES: usize = 512;
const MAX_DIMENSIONS: usize = 8;

/// The file that says which shard holds each tensor.
#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The parts of a model that are for images.
const VISION_PARTS: [&str; 6] =
    ["vision_tower", "vision_model", "visual", "multi_modal_projector", "connector", "embed_vision"];
/// The layers that predict further tokens.
const HEAD_PARTS: [&str; 1] = ["mtp"];
/// Those for sound.
const UNUSED_PARTS: [&str; 2] = ["audio_tower", "embed_audio"];

fn is_in(name: &str, parts: &[&str]) -> bool {
    name.split('.').any(|part| parts.contains(&part))
}

/// What a tensor of a model that also sees is called in its text part alone. `None` if it is not of that part.
pub(super) fn text_name(name: &str) -> Option<String> {
    let is_text = !is_in(name, &VISION_PARTS) && !is_in(name, &HEAD_PARTS) && !is_in(name, &UNUSED_PARTS);
    is_text.then(|| name.replacen("language_model.", "", 1).replacen("text_model.", "", 1))
}

pub(super) fn renamed(name: &str, renames: Renames) -> String {
    renames.iter().fold(name.to_owned(), |name, (from, to)| name.replacen(from, to, 1))
}

/// For a tensor that holds all of a layer's experts: what comes before an expert's number in its own name, and after.
fn expert_name(name: &str) -> Option<(&str, String)> {
    let (layer, rest) = name.split_once(".experts.")?;
    let (matrix, part) = rest.split_once("_proj").filter(|(matrix, _)| !matrix.contains('.'))?;
    let part = match part {
        "_bias" => ".bias".to_owned(),
        _ if part.starts_with('.') => part.to_owned(),
        _ => format!(".weight{part}"),
    };
    Some((layer, format!("{matrix}_proj{part}")))
}

impl Weights {
    /// Gives the tensors the names that the layers ask for, with each expert's apart.
    pub(crate) fn for_decoder(self, renames: Renames, packing: Packing) -> Result<Self> {
        let mut weights = Self { packing, ..Self::default() };
        for (name, entry) in self.tensors {
            // A model without a head has no `model.` before its names.
            let is_bare = ["layers.", "embed_tokens", "norm."].iter().any(|start| name.starts_with(start));
            let name = renamed(&if is_bare { format!("model.{name}") } else { name }, renames);
            match expert_name(&name).filter(|_| !entry.shape.is_empty()) {
                Some((layer, rest)) => {
                    weights.insert_experts(entry, |expert| format!("{layer}.experts.{expert}.{rest}"))?
                }
                None => weights.insert(name, entry)?,
            }
        }
        // Model Optimizer may say so only in a file of its own.
        if packing == Packing::None && weights.names().any(|name| name.ends_with(".weight_scale_2")) {
            weights.packing = Packing::ModelOpt;
        }
        Ok(weights)
    }

    /// The tensors of a model's vision tower.
    pub(crate) fn open_tower(folder: &Path, renames: Renames, packing: Packing) -> Result<Self> {
        let mut weights = Self { packing, ..Self::default() };
        let stored = Self::open_some(folder, |name| is_in(name, &VISION_PARTS).then(|| name.to_owned()))?;
        for (name, entry) in stored.tensors {
            weights.insert(renamed(&name, renames), entry)?;
        }
        Ok(weights)
    }

    /// The tensors of a model's draft head.
    pub(crate) fn open_head(folder: &Path) -> Result<Self> {
        Self::open_some(folder, |name| {
            is_in(name, &HEAD_PARTS).then(|| name.replacen("language_model.", "", 1))
        })
    }

    pub(crate) fn open(folder: &Path) -> Result<Self> {
        Self::open_some(folder, text_name)
    }

    fn open_some(folder: &Path, rename: fn(&str) -> Option<String>) -> Result<Self> {
        let single = folder.join("model.safetensors");
        let index = folder.join("model.safetensors.index.json");
        let files = if single.exists() {
            BTreeSet::from([single])
        } else if index.exists() {
            read_json::<Index>(&index)?.weight_map.into_values().map(|name| folder.join(name)).collect()
        } else {
            bail!("{} has neither model.safetensors nor model.safetensors.index.json", folder.display());
        };
        let mut weights = Self::default();
        for path in files {
            weights.add(&path, rename).with_context(|| format!("cannot load {}", path.display()))?;
        }
        // Older checkpoints store the rope frequencies, which the config determines.
        weights.tensors.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        let count = weights.tensors.len();
        let unused = [
            ".input_scale",
            ".input_scale_ub",
            ".k_scale",
            ".v_scale",
            ".kv_scale",
            "activation_scale",
            ".input_global_scale",
        ];
        weights.tensors.retain(|name, _| !unused.iter().any(|suffix| name.ends_with(suffix)));
        if weights.tensors.len() < count {
            tracing::info!(
                "the stored scales for activations and KV are not used: those are kept more precisely"
            );
        }
        Ok(weights)
    }

    /// Adds the tensors of one file, under the names that `rename` gives.
    pub(crate) fn add(&mut self, path: &Path, rename: fn(&str) -> Option<String>) -> Result<()> {
        let file = Arc::new(File::open(path)?);
        let size = file.metadata()?.len();
        let mut prefix = [0; 8];
        file.read_exact_at(&mut prefix, 0).context("the file is truncated")?;
        let header_bytes = u64::from_le_bytes(prefix);
        ensure!(
            header_bytes <= MAX_HEADER_BYTES,
            "this is not a safetensors file; if it is a Git LFS pointer, run `git lfs pull`"
        );
        let mut header = vec![0; header_bytes as usize];
        file.read_exact_at(&mut header, 8).context("the file is truncated")?;
        let metadata: Metadata = serde_json::from_slice(&header).context("its header is not valid")?;
        let data_start = 8 + header_bytes;
        let expected = data_start.saturating_add(metadata.data_len() as u64);
        let state = if size < expected { "truncated" } else { "too long" };
        ensure!(
            size == expected,
            "the file is {state}: it has {size} bytes, and its header describes {expected}"
        );
        for (name, info) in metadata.tensors() {
            ensure!(
                name.len() <= MAX_NAME_BYTES && info.shape.len() <= MAX_DIMENSIONS,
                "a tensor has a name of over {MAX_NAME_BYTES} bytes, or over {MAX_DIMENSIONS} dimensions"
            );
            let Some(name) = rename(&name) else { continue };
            let dtype = match info.dtype {
                safetensors::Dtype::BF16 | safetensors::Dtype::F8_E4M3 => Ok(Dtype::Bf16),
                safetensors::Dtype::F16 => Ok(Dtype::F16),
                safetensors::Dtype::F32 => Ok(Dtype::F32),
                other => Err(other),
            };
            let (start, end) = info.data_offsets;
            let place = FilePlace { file: file.clone(), offset: data_start + start as u64 };
            let fp8 = info.dtype == safetensors::Dtype::F8_E4M3;
            self.insert(
                name,
                Entry { place, stored_bytes: (end - start) as u64, shape: info.shape.clone(), dtype, fp8 },
            )?;
        }
        Ok(())
    }
}
