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
use roundhouse_kernels::{Dtype, Tensor, widen_fp8};
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::config::read_json;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A prime: rows of random weights start at this many different places in one run of numbers.
const RANDOM_STARTS: usize = 65_537;

/// The tensors of a model that have not been taken yet.
#[derive(Clone, Default)]
pub(crate) struct Weights {
    tensors: BTreeMap<String, Entry>,
    /// Makes up whatever is asked for instead.
    random: Option<(Dtype, fastrand::Rng)>,
}

#[derive(Clone)]
struct Entry {
    file: Arc<File>,
    data_start: u64,
    info: TensorInfo,
}

#[derive(Clone)]
pub(crate) struct Stored {
    source: Source,
    dtype: Dtype,
    shape: (usize, usize),
    /// For each row, if it is float8. It is then read as bfloat16.
    scales: Option<Vec<f32>>,
}

#[derive(Clone)]
enum Source {
    File(Arc<File>, u64),
    Random(Vec<u8>),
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
        let mut weights = Self::default();
        for path in files {
            weights.add(&path).with_context(|| format!("cannot load {}", path.display()))?;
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

    /// Seeded weights of any shape, which keep activations near one.
    pub(crate) fn random(dtype: Dtype) -> Self {
        Self { random: Some((dtype, fastrand::Rng::with_seed(1))), ..Self::default() }
    }

    /// The type that most of the weights are read as.
    pub(crate) fn dtype(&self) -> Dtype {
        let bytes = |dtype| {
            self.tensors.values().filter(|entry| entry.dtype() == Some(dtype)).map(Entry::bytes).sum::<u64>()
        };
        let commonest = [Dtype::F32, Dtype::F16, Dtype::Bf16].into_iter().max_by_key(|dtype| bytes(*dtype));
        self.random.as_ref().map(|(dtype, _)| *dtype).or(commonest).unwrap_or(Dtype::Bf16)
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

    /// Their size as they are read.
    pub(crate) fn bytes(&self) -> u64 {
        self.tensors.values().map(Entry::bytes).sum()
    }

    /// Takes a matrix, or a vector as a matrix of one row.
    pub(crate) fn take(&mut self, name: &str, given: &[usize]) -> Result<Stored> {
        let shape = if let [rows, columns] = *given { (rows, columns) } else { (1, given[0]) };
        if let Some((dtype, rng)) = &mut self.random {
            let (centre, size) =
                if given.len() == 1 { (1.0, 0.2) } else { (0.0, (3.0 / shape.1 as f32).sqrt()) };
            let mut bytes = vec![0; (RANDOM_STARTS + shape.1) * dtype.bytes()];
            for out in bytes.chunks_exact_mut(dtype.bytes()) {
                dtype.narrow(centre + size * (2.0 * rng.f32() - 1.0), out);
            }
            return Ok(Stored { source: Source::Random(bytes), dtype: *dtype, shape, scales: None });
        }
        let entry = self.tensors.remove(name).with_context(|| format!("the weights lack `{name}`"))?;
        let (info, dtype) = (&entry.info, entry.dtype());
        ensure!(
            info.shape == given,
            "`{name}` has the shape {:?}, but config.json implies {given:?}",
            info.shape
        );
        let dtype = dtype.with_context(|| {
            format!("`{name}` is {:?}; only BF16, F16, F32 and F8_E4M3 are supported", info.dtype)
        })?;
        let scales =
            entry.is_fp8().then(|| self.take_scales(&format!("{name}_scale"), shape.0)).transpose()?;
        let source = Source::File(entry.file, entry.data_start + info.data_offsets.0 as u64);
        Ok(Stored { source, dtype, shape, scales })
    }

    fn take_scales(&mut self, name: &str, rows: usize) -> Result<Vec<f32>> {
        let entry = self.tensors.get_mut(name).with_context(|| format!("the weights lack `{name}`"))?;
        let (shape, count) = (&entry.info.shape, entry.info.shape.iter().product::<usize>());
        ensure!(
            count == 1 || (count == rows && shape[0] == rows),
            "`{name}` has the shape {shape:?}; only one scale for the tensor, or one for each row, is supported"
        );
        entry.info.shape = vec![count];
        Ok(self.take(name, &[count])?.values()?.repeat(rows / count))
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

impl Entry {
    fn is_fp8(&self) -> bool {
        self.info.dtype == safetensors::Dtype::F8_E4M3
    }

    fn dtype(&self) -> Option<Dtype> {
        match self.info.dtype {
            safetensors::Dtype::BF16 | safetensors::Dtype::F8_E4M3 => Some(Dtype::Bf16),
            safetensors::Dtype::F16 => Some(Dtype::F16),
            safetensors::Dtype::F32 => Some(Dtype::F32),
            _ => None,
        }
    }

    fn bytes(&self) -> u64 {
        (self.info.data_offsets.1 - self.info.data_offsets.0) as u64 * if self.is_fp8() { 2 } else { 1 }
    }
}

impl Stored {
    fn read_stored(&self, first_row: usize, value_bytes: usize, out: &mut [u8]) -> std::io::Result<()> {
        let row_bytes = self.shape.1 * value_bytes;
        match &self.source {
            Source::File(file, offset) => {
                return file.read_exact_at(out, offset + (first_row * row_bytes) as u64);
            }
            Source::Random(bytes) => {
                for (row, out) in (first_row..).zip(out.chunks_exact_mut(row_bytes)) {
                    out.copy_from_slice(&bytes[row * 7919 % RANDOM_STARTS * value_bytes..][..row_bytes]);
                }
            }
        }
        Ok(())
    }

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
        // Made-up weights are there to be timed, so they are packed before the first step.
        matches!(self.source, Source::File(..)).then(|| Box::new(self.clone()) as _)
    }

    fn read(&self, first_row: usize, out: &mut [u8]) -> std::io::Result<()> {
        let Some(scales) = &self.scales else { return self.read_stored(first_row, self.dtype.bytes(), out) };
        let mut codes = vec![0; out.len() / 2];
        self.read_fp8(first_row, &mut codes)?;
        for ((out, codes), scale) in
            out.chunks_mut(2 * self.shape.1).zip(codes.chunks(self.shape.1)).zip(&scales[first_row..])
        {
            for (out, code) in out.chunks_exact_mut(2).zip(codes) {
                Dtype::Bf16.narrow(widen_fp8(*code) * scale, out);
            }
        }
        Ok(())
    }

    fn fp8_scales(&self) -> Option<&[f32]> {
        self.scales.as_deref()
    }

    fn read_fp8(&self, first_row: usize, out: &mut [u8]) -> std::io::Result<()> {
        self.read_stored(first_row, 1, out)
    }
}
