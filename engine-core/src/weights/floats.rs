//! Matrices of small floats with scales: float8, MXFP4 and NVFP4.

use std::io;
use std::sync::Arc;

use anyhow::{Result, ensure};
use roundhouse_kernels::Dtype;
use safetensors::Dtype as Stored;

use super::stored::{Converter, Source, widen_scaled};
use super::{FilePlace, StoredTensor, Weights};

/// The usual side of a square of float8 numbers that share a scale.
const FP8_BLOCK: usize = 128;
const MXFP4_GROUP: usize = 32;
const NVFP4_GROUP: usize = 16;

/// Float8 with a scale for each rectangle of numbers. It is read as bfloat16.
struct Fp8Blocks {
    codes: FilePlace,
    columns: usize,
    scales: Vec<f32>,
    /// The rows and the columns of a rectangle.
    block: [usize; 2],
}

impl Converter for Fp8Blocks {
    fn read(&self, first_row: usize, out: &mut [u8]) -> io::Result<()> {
        let [height, width] = self.block;
        let codes = self.codes.read(first_row * self.columns, out.len() / 2)?;
        for (row, (codes, out)) in
            (first_row..).zip(codes.chunks(self.columns).zip(out.chunks_mut(2 * self.columns)))
        {
            let scales = &self.scales[row / height * self.columns.div_ceil(width)..];
            for ((codes, out), scale) in codes.chunks(width).zip(out.chunks_mut(2 * width)).zip(scales) {
                widen_scaled(codes, *scale, out);
            }
        }
        Ok(())
    }
}

/// Float4 numbers with two neighbours in each byte, and apart from them a byte of scale for each group.
struct Float4 {
    dtype: Dtype,
    codes: FilePlace,
    scales: FilePlace,
    blocks_in_row: usize,
    /// What each block starts with, before its scales.
    start: Vec<u8>,
}

impl Converter for Float4 {
    fn read(&self, first_row: usize, out: &mut [u8]) -> io::Result<()> {
        let first = first_row * self.blocks_in_row;
        let blocks = out.chunks_exact_mut(self.dtype.bytes());
        let code_bytes = self.dtype.block_values() / 2;
        let scale_bytes = self.dtype.bytes() - code_bytes - self.start.len();
        let codes = self.codes.read(first * code_bytes, blocks.len() * code_bytes)?;
        let scales = self.scales.read(first * scale_bytes, blocks.len() * scale_bytes)?;
        for ((block, codes), scales) in blocks.zip(codes.chunks(code_bytes)).zip(scales.chunks(scale_bytes)) {
            let (start, rest) = block.split_at_mut(self.start.len());
            start.copy_from_slice(&self.start);
            rest[..scale_bytes].copy_from_slice(scales);
            // A block format has the first half of each 32 codes in the low bits of its bytes, and the second in the high.
            for (out, codes) in
                rest[scale_bytes..].as_chunks_mut::<16>().0.iter_mut().zip(codes.as_chunks::<16>().0)
            {
                for index in 0..8 {
                    let [low, high] = [codes[index], codes[8 + index]];
                    out[2 * index] = low & 15 | high << 4;
                    out[2 * index + 1] = low >> 4 | high & 0xf0;
                }
            }
        }
        Ok(())
    }
}

impl Weights {
    pub(super) fn take_fp8(
        &mut self,
        name: &str,
        codes: FilePlace,
        (rows, columns): (usize, usize),
    ) -> Result<StoredTensor> {
        // Despite its name, the second is multiplied by too.
        let inverse = format!("{name}_scale_inv");
        let name = if self.has(&inverse) { inverse } else { format!("{name}_scale") };
        let entry = self.any_entry(&name)?;
        let shape = entry.shape;
        ensure!(!entry.fp8, "`{name}` is float8, and must be a wider float");
        let count = shape.iter().product::<usize>();
        let scales = self.take(&name, &[count])?.values()?;
        if count == 1 || (count == rows && shape[0] == rows) {
            let mut tensor = StoredTensor::new(Source::File(codes), Dtype::Bf16, (rows, columns));
            tensor.scales = Some(scales.repeat(rows / count));
            return Ok(tensor);
        }
        let side = |len: usize, blocks: usize| match len.div_ceil(FP8_BLOCK) == blocks {
            true => Some(FP8_BLOCK),
            false => (blocks > 0 && len.is_multiple_of(blocks)).then(|| len / blocks),
        };
        let block =
            if let [down, across] = shape[..] { side(rows, down).zip(side(columns, across)) } else { None };
        let Some(block) = block else {
            anyhow::bail!("`{name}` has the shape {shape:?}, which fits no blocks of its matrix")
        };
        let converter = Fp8Blocks { codes, columns, scales, block: block.into() };
        Ok(StoredTensor::new(Source::Converted(Arc::new(converter)), Dtype::Bf16, (rows, columns)))
    }

    pub(super) fn take_mxfp4(
        &mut self,
        codes: &str,
        exponents: &str,
        shape: (usize, usize),
    ) -> Result<StoredTensor> {
        let exponents = self.integers(exponents, Stored::U8, &[shape.0, shape.1 / MXFP4_GROUP])?.place;
        self.take_float4(Dtype::MXFP4, codes, exponents, Vec::new(), shape)
    }

    /// `global` is the scale of the whole matrix.
    pub(super) fn take_nvfp4(
        &mut self,
        codes: &str,
        scales: &str,
        global: f32,
        shape: (usize, usize),
    ) -> Result<StoredTensor> {
        let entry = self.entry(scales, &[shape.0, shape.1 / NVFP4_GROUP])?;
        ensure!(entry.fp8, "`{scales}` must be F8_E4M3");
        let mut factor = vec![0; 2];
        Dtype::F16.narrow(128.0 * global, &mut factor);
        self.take_float4(Dtype::NVFP4, codes, entry.place, factor, shape)
    }

    fn take_float4(
        &mut self,
        dtype: Dtype,
        codes: &str,
        scales: FilePlace,
        start: Vec<u8>,
        (rows, columns): (usize, usize),
    ) -> Result<StoredTensor> {
        let block = dtype.block_values();
        ensure!(columns.is_multiple_of(block), "{dtype:?} needs a width that is a multiple of {block}");
        let codes = self.integers(codes, Stored::U8, &[rows * columns / 2])?.place;
        let converter = Float4 { dtype, codes, scales, blocks_in_row: columns / block, start };
        Ok(StoredTensor::new(Source::Converted(Arc::new(converter)), dtype, (rows, columns)))
    }
}
