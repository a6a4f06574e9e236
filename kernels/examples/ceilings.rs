//! This machine's memory and arithmetic ceilings, and the large CPU kernels against them.
//!
//! `cargo run --profile dist -p roundhouse-kernels --example ceilings [ISA [WORD...]]`
//!
//! With words, only the kernels whose names contain one of them run.

use std::time::Instant;

use anyhow::Result;
use roundhouse_kernels::{Batch, Cpu, Device, Dtype, Isa, KvShape, Tensor};

/// Far more than any cache holds.
const COLD_BYTES: usize = 1 << 28;
const OPERATIONS: usize = 1 << 32;

struct Constant(Dtype, usize, usize);

impl Tensor for Constant {
    fn dtype(&self) -> Dtype {
        self.0
    }
    fn shape(&self) -> (usize, usize) {
        (self.1, self.2)
    }
    fn read(&self, _: usize, out: &mut [u8]) -> std::io::Result<()> {
        out.fill(0x3c);
        Ok(())
    }
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

struct Bench {
    cpu: Cpu,
    cold: <Cpu as Device>::Matrix,
    words: Vec<String>,
}

/// What a kernel reads and computes, and the bits of the integers that it multiplies, if it does.
struct Cost {
    bytes: usize,
    operations: usize,
    bits: Option<usize>,
}

impl Bench {
    /// Those of the numbers of `rows` that are asked for, with their names.
    fn cases(&self, name: &str, rows: &[usize]) -> Vec<(usize, String)> {
        let all = rows
            .iter()
            .map(|rows| (*rows, format!("{name}, {rows} row{}", if *rows > 1 { "s" } else { "" })));
        all.filter(|(_, name)| self.words.is_empty() || self.words.iter().any(|word| name.contains(word)))
            .collect()
    }

    /// A shared machine's speed drifts, so each kernel takes turns with the ceilings; the best turn counts.
    fn report(&mut self, name: &str, cost: Cost, mut work: impl FnMut(&mut Cpu)) {
        let (cpu, mut best) = (&mut self.cpu, [f64::MAX; 3]);
        for _ in 0..7 {
            let turn = [
                seconds(|| match cost.bits {
                    Some(bits) => cpu.only_multiply_integers(bits, OPERATIONS),
                    None => cpu.only_multiply(OPERATIONS),
                }),
                seconds(|| cpu.only_read(&self.cold, 1)).min(seconds(|| cpu.only_read(&self.cold, 4))),
                seconds(|| work(cpu)),
            ];
            best = std::array::from_fn(|i| best[i].min(turn[i]));
        }
        let rate = |amount: usize, turn: usize| amount as f64 / best[turn] / 1e9;
        let (read, memory) = (rate(cost.bytes, 2), rate(COLD_BYTES, 1));
        let (computed, arithmetic) = (rate(cost.operations, 2), rate(OPERATIONS, 0));
        let share = 100.0 * (read / memory).max(computed / arithmetic);
        println!("| {name} | {read:.1} | {memory:.1} | {computed:.0} | {arithmetic:.0} | {share:.0}% |");
    }

    fn matmul(&mut self, dtype: Dtype, outputs: usize, inputs: usize) -> Result<()> {
        let cases = self.cases(&format!("{dtype:?}, {inputs} by {outputs}"), &[1, 4, 16, 256]);
        if cases.is_empty() {
            return Ok(());
        }
        let bytes = outputs * inputs / dtype.block_values() * dtype.bytes();
        let matrices = (0..COLD_BYTES / bytes).map(|_| self.cpu.matrix(&[&Constant(dtype, outputs, inputs)]));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        for (rows, name) in cases {
            let (x, mut out) =
                (self.cpu.upload(&vec![0.5; rows * inputs], inputs)?, self.cpu.rows(rows, outputs)?);
            let used = &matrices[..if rows > 16 { matrices.len().div_ceil(6) } else { matrices.len() }];
            let operations = 2 * rows * used.len() * outputs * inputs;
            let cost = Cost {
                bytes: used.len() * bytes,
                operations,
                bits: Dtype::QUANTISED.contains(&dtype).then_some(8),
            };
            self.report(&name, cost, |cpu| {
                used.iter().for_each(|matrix| cpu.matmul(&x, matrix, &mut out));
            });
        }
        Ok(())
    }

    fn attention(&mut self, eight_bit: bool) -> Result<()> {
        let cases = self.cases(&format!("attention, {} bits", if eight_bit { 8 } else { 16 }), &[1, 48]);
        if cases.is_empty() {
            return Ok(());
        }
        let (heads, context, shape) = (
            32,
            8000,
            KvShape { layers: 16, kv_heads: 8, head_dim: 64, eight_bit, windowed: false, latent_dim: None },
        );
        let (mut kv, table) =
            (self.cpu.kv_pool(shape, context / 16)?, Vec::from_iter(0..context as u32 / 16));
        for (rows, name) in [(context, String::new())].into_iter().chain(cases) {
            let (cpu, mut batch) = (&mut self.cpu, Batch::default());
            batch.push(&vec![0; rows], context - rows, &table, 0);
            let width = (heads + 2 * shape.kv_heads) * shape.head_dim;
            let (mut qkv, mut out) =
                (cpu.upload(&vec![0.1; rows * width], width)?, cpu.rows(rows, heads * shape.head_dim)?);
            if rows == context {
                let rotations = cpu.upload(&vec![0.7; rows * shape.head_dim], shape.head_dim)?;
                (0..shape.layers)
                    .for_each(|layer| cpu.rope_and_store(&mut qkv, &rotations, &batch, &mut kv, layer));
                continue;
            }
            let operations = 4 * rows * (context - rows / 2) * heads * shape.head_dim * shape.layers;
            let cost = Cost { bytes: context * shape.bytes_per_token(), operations, bits: Some(16) };
            self.report(&name, cost, |cpu| {
                (0..shape.layers).for_each(|layer| cpu.attention(&qkv, &batch, &kv, layer, &mut out));
            });
        }
        Ok(())
    }

    fn latent_attention(&mut self, eight_bit: bool) -> Result<()> {
        let cases =
            self.cases(&format!("latent attention, {} bits", if eight_bit { 8 } else { 16 }), &[1, 48]);
        if cases.is_empty() {
            return Ok(());
        }
        let (heads, context, latent, rotary) = (20, 8000, 512, 64);
        let shape = KvShape {
            layers: 16,
            kv_heads: 1,
            head_dim: rotary,
            eight_bit,
            windowed: false,
            latent_dim: Some(latent),
        };
        let mut kv = self.cpu.kv_pool(shape, context / 16)?;
        let table = Vec::from_iter(0..context as u32 / 16);
        let mut batch = Batch::default();
        batch.push(&vec![0; context], 0, &table, 0);
        let filled = |cpu: &mut Cpu, rows: usize, width: usize| cpu.upload(&vec![0.1; rows * width], width);
        let mut queries = filled(&mut self.cpu, context, latent + rotary)?;
        let mut latents = filled(&mut self.cpu, context, latent + rotary)?;
        let rotations = filled(&mut self.cpu, context, rotary)?;
        for layer in 0..shape.layers {
            self.cpu.store_latent(&mut queries, &mut latents, &rotations, &batch, &mut kv, layer);
        }
        for (rows, name) in cases {
            batch.clear();
            batch.push(&vec![0; rows], context - rows, &table, 0);
            let queries = filled(&mut self.cpu, rows, heads * (latent + rotary))?;
            let mut out = self.cpu.rows(rows, heads * latent)?;
            let operations = 2 * rows * (context - rows / 2) * heads * (2 * latent + rotary) * shape.layers;
            let cost = Cost { bytes: context * shape.bytes_per_token(), operations, bits: Some(16) };
            self.report(&name, cost, |cpu| {
                (0..shape.layers).for_each(|layer| cpu.attention(&queries, &batch, &kv, layer, &mut out));
            });
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let isa = arguments.next().map_or(Ok(Isa::best()), |name| name.parse())?;
    let mut cpu = Cpu::new(isa, std::thread::available_parallelism()?)?;
    let cold = cpu.matrix(&[&Constant(Dtype::Bf16, COLD_BYTES / 2 / 4096, 4096)])?;
    let mut bench = Bench { cpu, cold, words: arguments.collect() };
    println!(
        "| kernel ({isa}) | GB/s | ceiling | GOP/s | ceiling | of the nearer |\n|---|---|---|---|---|---|"
    );
    for dtype in [Dtype::Bf16, Dtype::FP8_G64].into_iter().chain(Dtype::QUANTISED) {
        bench.matmul(dtype, 2048, 8192)?;
    }
    bench.matmul(Dtype::Bf16, 16384, 2048)?;
    bench.matmul(Dtype::Q8_0, 16384, 2048)?;
    bench.matmul(Dtype::Q8_0, 960, 576)?;
    bench.attention(false)?;
    bench.attention(true)?;
    bench.latent_attention(false)?;
    bench.latent_attention(true)
}
