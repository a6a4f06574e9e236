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

use super::{Entry, Weights};
use crate::config::read_json;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The file that says which shard holds each tensor.
#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// What a tensor of a model that also sees is called in its text part alone. `None` if it is for images.
pub(crate) fn text_name(name: &str) -> Option<String> {
    let sees = ["vision_tower.", "multi_modal_projector."].iter().any(|part| name.contains(part));
    (!sees).then(|| name.replacen("language_model.", "", 1))
}

impl Weights {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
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
            weights.add(&path, text_name).with_context(|| format!("cannot load {}", path.display()))?;
        }
        // Older checkpoints store the rope frequencies, which the config determines.
        weights.tensors.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        let count = weights.tensors.len();
        let unused = [".input_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale"];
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
            let Some(name) = rename(&name) else { continue };
            let dtype = match info.dtype {
                safetensors::Dtype::BF16 | safetensors::Dtype::F8_E4M3 => Ok(Dtype::Bf16),
                safetensors::Dtype::F16 => Ok(Dtype::F16),
                safetensors::Dtype::F32 => Ok(Dtype::F32),
                other => Err(other),
            };
            let offset = data_start + info.data_offsets.0 as u64;
            let fp8 = info.dtype == safetensors::Dtype::F8_E4M3;
            self.insert(name, Entry { file: file.clone(), offset, shape: info.shape.clone(), dtype, fp8 })?;
        }
        Ok(())
    }
}
