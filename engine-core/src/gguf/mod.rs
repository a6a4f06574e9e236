//! GGUF files, read as what a model's folder has: a config, named tensors, and a tokenizer's files.

mod config;
mod header;
mod pre_tokenizers;
mod projector;
mod tensors;
mod tokenizer;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use self::header::{Header, Truncated};

pub(crate) use self::projector::open_projector;
pub use self::tokenizer::gguf_files;
use crate::config::Fields;
use crate::layers::Config;
use crate::models::{Family, GgufFamily};
use crate::weights::{GgufNaming, MAX_TENSORS, Weights};

const MAX_PARTS: u64 = 512;

/// A model in one file, or split over several. The first has its keys.
pub(crate) struct Gguf {
    parts: Vec<Part>,
}

/// One file of a model that may be split over several.
struct Part {
    path: PathBuf,
    file: Arc<File>,
    header: Header,
}

impl Part {
    fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let header = Header::read(&file).with_context(|| format!("cannot load {}", path.display()))?;
        Ok(Self { path: path.to_owned(), file: Arc::new(file), header })
    }

    /// The first part of the model that `path` is any part of.
    fn first(path: &Path) -> Result<Self> {
        let part = Self::open(path)?;
        if part.number() == 0 { Ok(part) } else { part.sibling(0) }
    }

    fn number(&self) -> u64 {
        self.header.get("split.no").as_u64().unwrap_or(0)
    }

    fn count(&self) -> u64 {
        self.header.get("split.count").as_u64().unwrap_or(1)
    }

    fn sibling(&self, number: u64) -> Result<Self> {
        let count = self.count();
        let path = self.path.to_string_lossy();
        ensure!(count <= MAX_PARTS, "{path} claims {count} parts, and the limit is {MAX_PARTS}");
        let mark = |number: u64| format!("-{:05}-of-{count:05}", number.saturating_add(1));
        let (stem, extension) = path.rsplit_once(&mark(self.number())).with_context(|| {
            format!("{path} is one of {count} parts, so its name must end in {}.gguf", mark(self.number()))
        })?;
        let part = Self::open(Path::new(&format!("{stem}{}{extension}", mark(number))))?;
        ensure!(
            (part.number(), part.count()) == (number, count),
            "{} is not the part that its name says",
            part.path.display()
        );
        Ok(part)
    }
}

/// Whether the file at `path`, which may be only the start of a download, lacks some of its header.
pub fn lacks_gguf_header(path: &Path) -> bool {
    Part::open(path).is_err_and(|error| error.is::<Truncated>())
}

/// Reads the headers of the model that `path` is, or is a part of.
pub(crate) fn open(path: &Path) -> Result<(&'static Family, Config, Weights)> {
    let file = Gguf::open(path)?;
    let model = file.decoder().and_then(|(family, fields, weights)| {
        ensure!(fields.value("attention.causal") != false, "`attention.causal` is false, as in an encoder");
        Ok((family, family.config(fields)?, weights))
    });
    model.with_context(|| path.display().to_string())
}

impl Gguf {
    /// The family of the decoder that it holds, the fields of its config, and its tensors.
    pub(crate) fn decoder(&self) -> Result<(&'static Family, Fields, Weights)> {
        let (family, gguf) = self.family()?;
        let (fields, mut weights) = self.read(gguf)?;
        // The layers after the model's own predict further tokens.
        for layer in fields.count("num_hidden_layers")?..fields.count("block_count")? {
            weights.discard(&format!("blk.{layer}."));
        }
        Ok((family, fields, weights))
    }

    /// The fields of its config, and all its tensors, as a family has them.
    pub(crate) fn read(&self, gguf: &GgufFamily) -> Result<(Fields, Weights)> {
        let mut fields = self.fields()?;
        let head_dim = fields
            .count_or("head_dim", fields.size("hidden_size")? / fields.count("num_attention_heads")?)?;
        fields.set("head_dim", head_dim);
        let mut weights = self.weights(GgufNaming {
            names: gguf.names,
            interleaved: gguf.interleaves_heads.then_some(head_dim),
        })?;
        fields.set("rope_scaling", self.rope_scaling(&fields, &mut weights)?);
        (gguf.read_keys)(&mut fields)?;
        fields.expect("attention.value_length", head_dim)?;
        if gguf.interleaves_heads {
            fields.expect("rope.dimension_count", head_dim)?;
        }
        Ok((fields, weights))
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        let mut parts = vec![Part::first(path)?];
        for number in 1..parts[0].count() {
            let mut part = parts[0].sibling(number)?;
            part.header.forget_keys();
            parts.push(part);
            let tensors: usize = parts.iter().map(|part| part.header.tensors.len()).sum();
            ensure!(tensors <= MAX_TENSORS, "{} has over {MAX_TENSORS} tensors", path.display());
        }
        Ok(Self { parts })
    }

    pub(crate) fn has_tensor(&self, name: &str) -> bool {
        self.parts.iter().any(|part| part.header.has_tensor(name))
    }
}
