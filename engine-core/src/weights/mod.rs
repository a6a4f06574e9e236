//! A model's tensors, by the names that transformers gives them.
//!
//! Tensors are read with `pread` and not mapped: the device copies them anyway, and a file that
//! shrinks meanwhile is then an error, not a signal.

mod floats;
mod gguf_naming;
mod integers;
pub(crate) mod lora;
mod packing;
mod safetensors;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use roundhouse_kernels::Dtype;

pub(crate) use self::floats::GGUF_NVFP4_BYTES;
pub(crate) use self::gguf_naming::GgufNaming;
use self::lora::Lora;
pub(crate) use self::packing::Packing;
use self::stored::Source;
pub(crate) use self::stored::{FilePlace, StoredTensor};
use crate::config::MAX_COUNT;

/// With each expert's matrices counted apart. A model with 512 experts in each of 60 layers has 92,000, and three or
/// four times as many if it is quantised.
pub(crate) const MAX_TENSORS: usize = 1 << 19;

/// Pairs of a text, and what takes its place.
pub(crate) type Renames = &'static [(&'static str, &'static str)];

/// The tensors of a model.
#[derive(Clone, Default)]
pub(crate) struct Weights {
    /// The tensors, by their names in the files.
    tensors: BTreeMap<String, Entry>,
    /// Those that have been asked for.
    taken: BTreeSet<String>,
    gguf: Option<GgufNaming>,
    /// It has a GGUF model's settings, and may have no tensor.
    first_part: Option<Arc<File>>,
    packing: Packing,
    /// Makes up whatever is asked for instead.
    random: Option<(Dtype, fastrand::Rng)>,
    /// What is loaded over them.
    pub(crate) adapters: Vec<Lora>,
}

/// Where one tensor is in its file, and its shape and type.
#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) place: FilePlace,
    /// Its size in the file.
    pub(crate) stored_bytes: u64,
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
    pub(crate) fn of_gguf(naming: GgufNaming, first_part: Arc<File>) -> Self {
        Self { gguf: Some(naming), first_part: Some(first_part), ..Self::default() }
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

    /// Inserts each expert's part of a tensor that has them all along its first dimension.
    pub(crate) fn insert_experts(&mut self, entry: Entry, name: impl Fn(usize) -> String) -> Result<()> {
        let count = entry.shape[0];
        ensure!(
            count <= MAX_COUNT && self.tensors.len() + count <= MAX_TENSORS,
            "`{}` has too many experts",
            name(0)
        );
        for expert in 0..count {
            let stored_bytes = entry.stored_bytes / count as u64;
            let place = FilePlace {
                offset: entry.place.offset + stored_bytes * expert as u64,
                ..entry.place.clone()
            };
            self.insert(
                name(expert),
                Entry { place, stored_bytes, shape: entry.shape[1..].to_vec(), ..entry },
            )?;
        }
        Ok(())
    }

    /// The names of those that nothing has asked for.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().filter(|name| !self.taken.contains(*name)).map(String::as_str)
    }

    /// The files that hold the tensors and GGUF's settings, in an order that depends only on the tensors' names.
    pub(crate) fn files(&self) -> Vec<Arc<File>> {
        let mut files = Vec::from_iter(self.first_part.clone());
        for Entry { place, .. } in self.tensors.values() {
            if !files.iter().any(|file| Arc::ptr_eq(file, &place.file)) {
                files.push(place.file.clone());
            }
        }
        files
    }

    pub(crate) fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    fn readable(&self) -> impl Iterator<Item = (&str, &Entry, Dtype)> {
        self.tensors.iter().filter_map(|(name, entry)| Some((name.as_str(), entry, entry.dtype.ok()?)))
    }

    /// The format of one that is stored in blocks, or as packed integers.
    pub(crate) fn quantised(&self) -> Option<String> {
        let blocks = self.readable().map(|(.., dtype)| dtype).find(|dtype| dtype.is_quantised());
        blocks.map(|dtype| format!("{dtype:?}")).or(self.packing.name().map(str::to_owned))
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
            let fp8 = entry.fp8.then_some(Dtype::FP8_G64);
            entry.bytes(blocks.into_iter().chain(fp8).find(fits).unwrap_or(dtype))
        });
        // Packed numbers get a few more scales as they are loaded.
        let packed = self
            .tensors
            .values()
            .filter(|entry| entry.dtype.is_err())
            .map(|entry| entry.stored_bytes / 8 * 9);
        bytes.chain(packed).chain(self.adapters.iter().map(Lora::bytes)).sum()
    }

    fn name_in_file(&self, name: &str) -> String {
        self.gguf.and_then(|naming| naming.translate(name)).unwrap_or_else(|| name.to_owned())
    }

    fn described_by(&self) -> &'static str {
        if self.is_gguf() { "the file's header" } else { "config.json" }
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.name_in_file(name))
    }

    /// Whether there is a matrix whose name, as floats, would be `name`.
    pub(crate) fn has_matrix(&self, name: &str) -> bool {
        self.has(name) || self.packed_name(name).is_some()
    }

    /// Takes a tensor of any type. Dimensions of one do not count, and a vector may be stored in rows.
    fn entry(&mut self, name: &str, shape: &[usize]) -> Result<Entry> {
        let entry = self.any_entry(name)?;
        let is_vector = matches!(shape, [len] if entry.shape.iter().product::<usize>() == *len);
        let larger = |size: &&usize| **size != 1;
        ensure!(
            is_vector || entry.shape.iter().filter(larger).eq(shape.iter().filter(larger)),
            "`{}` has the shape {:?}, but {} implies {shape:?}",
            self.name_in_file(name),
            entry.shape,
            self.described_by()
        );
        Ok(entry)
    }

    fn any_entry(&mut self, name: &str) -> Result<Entry> {
        let name = self.name_in_file(name);
        let entry = self.tensors.get(&name).with_context(|| format!("the weights lack `{name}`"))?.clone();
        self.taken.insert(name);
        Ok(entry)
    }

    /// Takes a matrix, a vector as a matrix of one row, or several matrices as one with all their rows.
    pub(crate) fn take(&mut self, name: &str, given: &[usize]) -> Result<StoredTensor> {
        let (columns, outer) = given.split_last().expect("a tensor has a dimension");
        let mut shape = (outer.iter().product(), *columns);
        if let Some((dtype, rng)) = &mut self.random {
            return Ok(StoredTensor::random(*dtype, shape, given.len() == 1, rng));
        }
        if let Some(packed) = self.packed_name(name) {
            return self.take_packed(&packed, shape).with_context(|| format!("cannot load `{packed}`"));
        }
        let entry = self.entry(name, given)?;
        let stored_name = self.name_in_file(name);
        let dtype = entry.dtype.map_err(|dtype| {
            anyhow!("`{stored_name}` is {dtype:?}; only BF16, F16, F32 and F8_E4M3 are supported")
        })?;
        if entry.fp8 {
            return self.take_fp8(name, entry.place, shape);
        }
        ensure!(
            dtype.row_bytes(shape.1).is_some(),
            "`{stored_name}` cannot be {dtype:?} in the shape {given:?}"
        );
        let source = match dtype {
            Dtype::NVFP4 => self.gguf_nvfp4(&stored_name, entry.place, shape.1)?,
            _ => Source::File(entry.place),
        };
        let Some(head) = self.gguf.and_then(|naming| naming.interleaving(&stored_name)) else {
            return Ok(StoredTensor::new(source, dtype, shape));
        };
        if given.len() == 1 {
            // A bias is in the order of its matrix's rows.
            ensure!(!dtype.is_quantised(), "`{stored_name}` is {dtype:?}, and must be a float");
            shape = (given[0], 1);
        }
        let rows = (0..shape.0).map(|row| row / head * head + row % (head / 2) * 2 + row % head / (head / 2));
        Ok(StoredTensor::new(source, dtype, shape).select(rows))
    }

    /// Takes a matrix that is stored with a row for each input, unless it is packed.
    pub(crate) fn take_transposed(
        &mut self,
        name: &str,
        outputs: usize,
        inputs: usize,
    ) -> Result<StoredTensor> {
        if self.packed_name(name).is_some() {
            return self.take(name, &[outputs, inputs]);
        }
        self.take(name, &[inputs, outputs])?.transposed()
    }

    /// Only the tensors whose names in the file have this `start`, with `new_start` in its place, and then renamed.
    pub(crate) fn renamed(mut self, start: &str, new_start: &str, renames: Renames) -> Result<Self> {
        for (name, entry) in std::mem::take(&mut self.tensors) {
            if let Some(rest) = name.strip_prefix(start) {
                self.insert(safetensors::renamed(&format!("{new_start}{rest}"), renames), entry)?;
            }
        }
        Ok(self)
    }

    /// Forgets the tensors whose names start so.
    pub(crate) fn discard(&mut self, start: &str) {
        let start = self.name_in_file(start);
        let names = self
            .tensors
            .range(start.clone()..)
            .map(|(name, _)| name)
            .take_while(|name| name.starts_with(&start));
        for name in Vec::from_iter(names.cloned()) {
            self.tensors.remove(&name);
        }
    }

    /// A tensor that is left over means that the config describes another model.
    pub(crate) fn finish(&self) -> Result<()> {
        match self.names().next() {
            Some(name) => bail!("the weights hold `{name}`, for which {} has no place", self.described_by()),
            None => Ok(()),
        }
    }
}
