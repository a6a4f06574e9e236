//! Safetensors files, single or sharded.
//!
//! Tensors are read with `pread` and not mapped: the device copies them anyway, and a file that
//! shrinks meanwhile is then an error, not a signal.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use roundhouse_kernels::{Dtype, Tensor};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::config::read_json;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors of a model that have not been taken yet.
pub(crate) struct Weights {
    tensors: BTreeMap<String, Entry>,
}

struct Entry {
    file: Arc<File>,
    data_start: u64,
    info: TensorInfo,
}

#[derive(Clone)]
pub(crate) struct Stored {
    file: Arc<File>,
    offset: u64,
    dtype: Dtype,
    shape: (usize, usize),
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
        let files = if single.exists() {
            BTreeSet::from([single])
        } else if index.exists() {
            read_json::<Index>(&index)?.weight_map.into_values().map(|name| folder.join(name)).collect()
        } else {
            bail!("{} has neither model.safetensors nor model.safetensors.index.json", folder.display());
        };
        let mut weights = Self { tensors: BTreeMap::new() };
        for path in files {
            weights.add(&path).with_context(|| format!("cannot load {}", path.display()))?;
        }
        // Older checkpoints store the rope frequencies, which the config determines.
        weights.tensors.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        Ok(weights)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let file = Arc::new(File::open(path)?);
        let (size, mut prefix) = (file.metadata()?.len(), [0; 8]);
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
            let entry = Entry { file: file.clone(), data_start, info: info.clone() };
            ensure!(self.tensors.insert(name.clone(), entry).is_none(), "another shard holds `{name}` too");
        }
        Ok(())
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.tensors
            .values()
            .map(|entry| (entry.info.data_offsets.1 - entry.info.data_offsets.0) as u64)
            .sum()
    }

    /// Takes a matrix, or a vector as a matrix of one row.
    pub(crate) fn take(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        let Entry { file, data_start, info } =
            self.tensors.remove(name).with_context(|| format!("the weights lack `{name}`"))?;
        ensure!(
            info.shape == shape,
            "`{name}` has the shape {:?}, but config.json implies {shape:?}",
            info.shape
        );
        let dtype = match info.dtype {
            safetensors::Dtype::BF16 => Dtype::Bf16,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::F32 => Dtype::F32,
            other => bail!("`{name}` is {other:?}; only BF16, F16 and F32 are supported"),
        };
        let shape = if let [rows, columns] = *shape { (rows, columns) } else { (1, shape[0]) };
        Ok(Stored { file, offset: data_start + info.data_offsets.0 as u64, dtype, shape })
    }

    pub(crate) fn discard(&mut self, name: &str) {
        self.tensors.remove(name);
    }

    /// A tensor that is left over means that the config describes another model.
    pub(crate) fn finish(self) -> Result<()> {
        match self.tensors.keys().next() {
            Some(name) => bail!("the weights hold `{name}`, for which config.json has no place"),
            None => Ok(()),
        }
    }
}

impl Stored {
    pub(crate) fn values(&self) -> Result<Vec<f32>> {
        let mut bytes = vec![0; self.shape.0 * self.shape.1 * self.dtype.bytes()];
        self.read(0, &mut bytes)?;
        Ok(bytes.chunks_exact(self.dtype.bytes()).map(|bytes| self.dtype.widen(bytes)).collect())
    }
}

impl Tensor for Stored {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn share(&self) -> Option<Box<dyn Tensor + Send>> {
        Some(Box::new(self.clone()))
    }

    fn read(&self, first_row: usize, out: &mut [u8]) -> std::io::Result<()> {
        self.file.read_exact_at(out, self.offset + (first_row * self.shape.1 * self.dtype.bytes()) as u64)
    }
}
