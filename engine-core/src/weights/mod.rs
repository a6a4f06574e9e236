//! A model's tensors, by the names that transformers gives them.
//!
//! Tensors are read with `pread` and not mapped: the device copies them anyway, and a file that
//! shrinks meanwhile is then an error, not a signal.

mod gguf_naming;
pub(crate) mod lora;
mod safetensors;
mod stored;

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use roundhouse_kernels::Dtype;

pub(crate) use self::gguf_naming::GgufNaming;
use self::lora::Lora;
pub(crate) use self::safetensors::text_name;
use self::stored::Source;
pub(crate) use self::stored::StoredTensor;

/// The tensors of a model that have not been taken yet.
#[derive(Clone, Default)]
pub(crate) struct Weights {
    /// The tensors, by their names in the files.
    tensors: BTreeMap<String, Entry>,
    gguf: Option<GgufNaming>,
    /// Makes up whatever is asked for instead.
    random: Option<(Dtype, fastrand::Rng)>,
    /// What is loaded over them.
    pub(crate) adapters: Vec<Lora>,
}

/// Where one tensor is in its file, and its shape and type.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) file: Arc<File>,
    pub(crate) offset: u64,
    pub(crate) shape: Vec<usize>,
    /// What it is read as, or the type that cannot be read.
    pub(crate) dtype: Result<Dtype, ::safetensors::Dtype>,
    pub(crate) fp8: bool,
}

impl Entry {
    fn bytes(&self, dtype: Dtype) -> u64 {
        let values = self.shape.iter().fold(1u64, |values, size| values.saturating_mul(*size as u64));
        (values / dtype.block_values() as u64).saturating_mul(dtype.bytes() as u64)
    }
}

impl Weights {
    pub(crate) fn of_gguf(naming: GgufNaming) -> Self {
        Self { gguf: Some(naming), ..Self::default() }
    }

    /// Seeded weights of any shape, which keep activations near one.
    pub(crate) fn random(dtype: Dtype) -> Self {
        Self { random: Some((dtype, fastrand::Rng::with_seed(1))), ..Self::default() }
    }

    pub(crate) fn insert(&mut self, name: String, entry: Entry) -> Result<()> {
        ensure!(!self.tensors.contains_key(&name), "the weights hold `{name}` twice");
        self.tensors.insert(name, entry);
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.tensors.len()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    fn readable(&self) -> impl Iterator<Item = (&str, &Entry, Dtype)> {
        self.tensors.iter().filter_map(|(name, entry)| Some((name.as_str(), entry, entry.dtype.ok()?)))
    }

    /// The type of one that is stored in blocks.
    pub(crate) fn quantised(&self) -> Option<Dtype> {
        self.readable().map(|(.., dtype)| dtype).find(|dtype| dtype.is_quantised())
    }

    /// The float type that most of the weights are read as; bfloat16 if any is in blocks.
    pub(crate) fn dtype(&self) -> Dtype {
        let bytes = |float| {
            let alike = self.readable().filter(|(.., dtype)| *dtype == float);
            alike.map(|(_, entry, _)| entry.bytes(float)).sum::<u64>()
        };
        let commonest = [Dtype::F32, Dtype::F16, Dtype::Bf16].into_iter().max_by_key(|dtype| bytes(*dtype));
        match (&self.random, commonest) {
            (Some((dtype, _)), _) => *dtype,
            (None, Some(dtype)) if self.quantised().is_none() => dtype,
            _ => Dtype::Bf16,
        }
    }

    /// Their size in memory, if the layers' matrices are rounded to `blocks` and the others to `Q8_0`.
    pub(crate) fn bytes(&self, blocks: Option<Dtype>) -> u64 {
        let bytes = self.readable().map(|(name, entry, dtype)| {
            let in_layer = name.contains("layers.") || name.starts_with("blk.");
            let blocks = blocks.map(|blocks| if in_layer { blocks } else { Dtype::Q8_0 });
            let fits =
                |blocks: &Dtype| matches!(entry.shape[..], [_, width] if blocks.row_bytes(width).is_some());
            entry.bytes(blocks.filter(fits).unwrap_or(dtype))
        });
        bytes.chain(self.adapters.iter().map(Lora::bytes)).sum()
    }

    fn name_in_file(&self, name: &str) -> String {
        self.gguf.and_then(|naming| naming.translate(name)).unwrap_or_else(|| name.to_owned())
    }

    fn described_by(&self) -> &'static str {
        if self.is_gguf() { "the file's header" } else { "config.json" }
    }

    /// Takes a matrix, or a vector as a matrix of one row.
    pub(crate) fn take(&mut self, name: &str, given: &[usize]) -> Result<StoredTensor> {
        let mut shape = if let [rows, columns] = *given { (rows, columns) } else { (1, given[0]) };
        if let Some((dtype, rng)) = &mut self.random {
            return Ok(StoredTensor::random(*dtype, shape, given.len() == 1, rng));
        }
        let name = self.name_in_file(name);
        let entry = self.tensors.remove(&name).with_context(|| format!("the weights lack `{name}`"))?;
        ensure!(
            entry.shape == given,
            "`{name}` has the shape {:?}, but {} implies {given:?}",
            entry.shape,
            self.described_by()
        );
        let dtype = entry.dtype.map_err(|dtype| {
            anyhow!("`{name}` is {dtype:?}; only BF16, F16, F32 and F8_E4M3 are supported")
        })?;
        let scales = entry.fp8.then(|| self.take_scales(&format!("{name}_scale"), shape.0)).transpose()?;
        let interleaved = self.gguf.and_then(|naming| naming.interleaving(&name));
        if interleaved.is_some() && given.len() == 1 {
            // A bias is in the order of its matrix's rows.
            ensure!(!dtype.is_quantised(), "`{name}` is {dtype:?}, and must be a float");
            shape = (given[0], 1);
        }
        Ok(StoredTensor {
            source: Source::File { file: entry.file, offset: entry.offset, interleaved },
            dtype,
            shape,
            scales,
        })
    }

    fn take_scales(&mut self, name: &str, rows: usize) -> Result<Vec<f32>> {
        let entry = self.tensors.get_mut(name).with_context(|| format!("the weights lack `{name}`"))?;
        let shape = &entry.shape;
        let count = entry.shape.iter().product::<usize>();
        ensure!(
            count == 1 || (count == rows && shape[0] == rows),
            "`{name}` has the shape {shape:?}; only one scale for the tensor, or one for each row, is supported"
        );
        entry.shape = vec![count];
        Ok(self.take(name, &[count])?.values()?.repeat(rows / count))
    }

    pub(crate) fn discard(&mut self, name: &str) {
        self.tensors.remove(&self.name_in_file(name));
    }

    /// A tensor that is left over means that the config describes another model.
    pub(crate) fn finish(self) -> Result<()> {
        match self.names().next() {
            Some(name) => bail!("the weights hold `{name}`, for which {} has no place", self.described_by()),
            None => Ok(()),
        }
    }
}
