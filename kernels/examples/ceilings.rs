//! This machine's memory and arithmetic ceilings, and the large CPU kernels against them.
//!
//! `cargo run --release -p roundhouse-kernels --example ceilings [ISA]`

use std::time::Instant;

use anyhow::Result;
use roundhouse_kernels::{Batch, Cpu, Device, Dtype, Isa, KvShape, Tensor};

/// Far more than any cache holds.
const COLD_BYTES: usize = 1 << 28;
const FLOPS: usize = 1 << 32;

struct Constant(usize, usize);

impl Tensor for Constant {
    fn dtype(&self) -> Dtype {
        Dtype::Bf16
    }
    fn shape(&self) -> (usize, usize) {
        (self.0, self.1)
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

fn main() -> Result<()> {
    let isa = std::env::args().nth(1).map_or(Ok(Isa::best()), |name| name.parse())?;
    let mut cpu = Cpu::new(isa, std::thread::available_parallelism()?)?;
    let cold = cpu.matrix(&[&Constant(COLD_BYTES / 2 / 4096, 4096)])?;
    println!(
        "| kernel ({isa}) | GB/s | ceiling | GFLOP/s | ceiling | of the nearer |\n|---|---|---|---|---|---|"
    );
    // A shared machine's speed drifts, so each kernel takes turns with the ceilings; the best turn counts.
    let report = |cpu: &mut Cpu, name: String, bytes: usize, flops: usize, work: &mut dyn FnMut(&mut Cpu)| {
        let mut best = [f64::MAX; 3];
        for _ in 0..7 {
            let turn = [
                seconds(|| cpu.only_multiply(FLOPS)),
                seconds(|| cpu.only_read(&cold)),
                seconds(|| work(cpu)),
            ];
            best = std::array::from_fn(|i| best[i].min(turn[i]));
        }
        let rate = |amount: usize, turn: usize| amount as f64 / best[turn] / 1e9;
        let (read, memory, computed, arithmetic) =
            (rate(bytes, 2), rate(COLD_BYTES, 1), rate(flops, 2), rate(FLOPS, 0));
        let share = 100.0 * (read / memory).max(computed / arithmetic);
        println!("| {name} | {read:.1} | {memory:.1} | {computed:.0} | {arithmetic:.0} | {share:.0}% |");
    };

    for (outputs, inputs) in [(576, 1536), (3072, 576), (2048, 8192), (16384, 2048)] {
        let count = COLD_BYTES / 2 / outputs / inputs;
        let matrices =
            (0..count).map(|_| cpu.matrix(&[&Constant(outputs, inputs)])).collect::<Result<Vec<_>>>()?;
        for rows in [1, 4, 16, 256] {
            let (x, mut out) = (cpu.upload(&vec![0.5; rows * inputs], inputs)?, cpu.rows(rows, outputs)?);
            let used = &matrices[..if rows > 16 { count / 4 } else { count }];
            let weights = used.len() * outputs * inputs;
            report(
                &mut cpu,
                format!("matmul, {rows} x {inputs} by {outputs}"),
                2 * weights,
                2 * rows * weights,
                &mut |cpu| {
                    used.iter().for_each(|matrix| cpu.matmul(&x, matrix, &mut out));
                },
            );
        }
    }

    let (heads, shape, context) =
        (32, KvShape { layers: 16, kv_heads: 8, head_dim: 64, eight_bit: false }, 4096);
    let (mut kv, table) = (cpu.kv_pool(shape, context / 16)?, Vec::from_iter(0..context as u32 / 16));
    for rows in [context, 1, 64] {
        let mut batch = Batch::default();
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
        let flops = 4 * rows * (context - rows / 2) * heads * shape.head_dim * shape.layers;
        report(
            &mut cpu,
            format!("attention, {rows} at a context of {context}"),
            context * shape.bytes_per_token(),
            flops,
            &mut |cpu| {
                (0..shape.layers).for_each(|layer| cpu.attention(&qkv, &batch, &kv, layer, &mut out));
            },
        );
    }
    Ok(())
}
