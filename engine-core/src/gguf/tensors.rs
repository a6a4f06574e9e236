//! A GGUF file's tensors: their types, their places in the file, and their names.

use anyhow::{Context, Result, bail, ensure};
use roundhouse_kernels::Dtype;

use super::header::TensorInfo;
use super::{Gguf, Part};
use crate::weights::{Entry, FilePlace, GGUF_NVFP4_BYTES, GgufNaming, Weights};

impl Gguf {
    pub(crate) fn weights(&self, naming: GgufNaming) -> Result<Weights> {
        let mut weights = Weights::of_gguf(naming, self.parts[0].file.clone());
        for part in &self.parts {
            part.add_to(&mut weights).with_context(|| format!("cannot load {}", part.path.display()))?;
        }
        Ok(weights)
    }
}

impl Part {
    fn add_to(&self, weights: &mut Weights) -> Result<()> {
        let mut tensors = Vec::from_iter(&self.header.tensors);
        tensors.sort_by_key(|tensor| tensor.offset);
        let size = self.file.metadata()?.len();
        let mut end = 0;
        for TensorInfo { name, shape, kind, offset } in tensors {
            let dtype = dtype(*kind).with_context(|| format!("cannot read {name:?}"))?;
            let (columns, outer) = shape.split_last().context("a tensor has no dimensions")?;
            let bytes = dtype
                .row_bytes(*columns)
                .map(|row| if dtype == Dtype::NVFP4 { row / dtype.bytes() * GGUF_NVFP4_BYTES } else { row })
                .and_then(|row| outer.iter().try_fold(row, |a, b| a.checked_mul(*b)));
            let bytes = bytes.filter(|bytes| *bytes > 0);
            let bytes =
                bytes.with_context(|| format!("{name:?} cannot be {dtype:?} in the shape {shape:?}"))?;
            let start = self.header.data_start.saturating_add(*offset);
            ensure!(start >= end, "{name:?} overlaps another tensor");
            end = start.saturating_add(bytes as u64);
            ensure!(end <= size, "the file is truncated: it has {size} bytes, and {name:?} ends at {end}");

            // Activations and KV are kept more precisely than these scales are for.
            if [".input_scale", ".k_scale", ".v_scale"].iter().any(|suffix| name.ends_with(suffix)) {
                continue;
            }
            let place = FilePlace { file: self.file.clone(), offset: start };
            let entry = Entry {
                place,
                stored_bytes: bytes as u64,
                shape: shape.clone(),
                dtype: Ok(dtype),
                fp8: false,
            };
            // All experts of a layer are in one tensor.
            match name.split_once("_exps.").filter(|_| shape.len() > 1) {
                Some((stem, part)) => {
                    weights.insert_experts(entry, |expert| format!("{stem}_exps.{expert}.{part}"))?
                }
                None => weights.insert(name.clone(), entry)?,
            }
        }
        Ok(())
    }
}

/// The type that ggml gives this number.
fn dtype(kind: u32) -> Result<Dtype> {
    use Dtype::*;
    #[rustfmt::skip]
    const READ: [(u32, Dtype); 17] = [
        (0, F32), (1, F16), (30, Bf16), (8, Q8_0), (2, Q4_0), (3, Q4_1), (6, Q5_0), (7, Q5_1),
        (10, Q2_K), (11, Q3_K), (12, Q4_K), (13, Q5_K), (14, Q6_K), (20, IQ4_NL), (23, IQ4_XS), (39, MXFP4),
        (40, NVFP4),
    ];
    #[rustfmt::skip]
    const OTHERS: [(u32, &str); 22] = [
        (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (21, "IQ3_S"),
        (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (29, "IQ1_M"),
        (31, "Q4_0_4_4"), (32, "Q4_0_4_8"), (33, "Q4_0_8_8"), (34, "TQ1_0"), (35, "TQ2_0"),
        (41, "Q1_0"), (42, "Q2_0"), (43, "F8_E4M3"),
    ];
    if let Some((_, dtype)) = READ.iter().find(|(number, _)| *number == kind) {
        return Ok(*dtype);
    }
    let name = OTHERS.iter().find(|(number, _)| *number == kind);
    let name = name.map_or(format!("number {kind}"), |(_, name)| (*name).to_owned());
    let known = READ.map(|(_, dtype)| format!("{dtype:?}").to_uppercase()).join(", ");
    bail!("the type {name} is not supported; these are: {known}")
}
