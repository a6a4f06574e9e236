//! Times the steps of a made-up model, beside the least that the device could take for them.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;
use roundhouse_kernels::{BLOCK_TOKENS, Batch, Cpu, Device, Dtype, Gpu, SampleRequest, Sampler, Variant};

use crate::layers::{CacheSizes, Config, Decoder, Model};
use crate::models::shapes::{Shape, TINY};
use crate::options::memory::{free_beside, free_on_gpu};
use crate::weights::Weights;
use crate::{Options, Quantize};

/// Each measurement stops at this many runs, or once it has three and has taken this long.
const RUNS: usize = 30;
const TIME_LIMIT: Duration = Duration::from_secs(2);

/// The shape of a step to time.
#[derive(Clone, Copy)]
struct Step {
    sequences: usize,
    new: usize,
    /// The length of each sequence, the new tokens included.
    context: usize,
}

/// What a GPU can tell beyond a step's time.
trait Timed: Device {
    fn variants(&self) -> Vec<Variant> {
        vec![Variant::Default]
    }
    fn set_variant(&mut self, _: Variant) {}
    fn profile(&mut self) -> Result<Vec<(String, usize, Duration)>> {
        Ok(Vec::new())
    }
}

impl Timed for Cpu {}

impl Timed for Gpu {
    fn variants(&self) -> Vec<Variant> {
        self.variants()
    }
    fn set_variant(&mut self, variant: Variant) {
        self.set_variant(variant);
    }
    fn profile(&mut self) -> Result<Vec<(String, usize, Duration)>> {
        self.profile()
    }
}

/// Writes to `out` the time of a prompt, and of a decode step at three sizes of batch, for random
/// bfloat16 weights of the named shape. With `detail`, a GPU also times its kernels and its variants.
pub fn bench(shape: &str, options: Options, detail: bool, out: &mut dyn Write) -> Result<()> {
    let sizes = Shape::named(shape)?;
    let config = &options.applied_to(sizes.config()?);
    let (batches, context) =
        if shape.eq_ignore_ascii_case(TINY) { ([1, 2, 9], 32) } else { ([1, 32, 256], 1024) };
    let prompt = Step { sequences: 1, new: 2 * context, context: 2 * context };
    let decodes = batches.map(|sequences| Step { sequences, new: 1, context });
    let bench = Bench { config, sizes, options, detail, prompt, decodes };
    // Only the choice of device may fall back: a failure after that is a result.
    match options.place(config, Dtype::Bf16, Ok)? {
        Some(gpu) => {
            writeln!(out, "{shape} on {gpu}")?;
            bench.run(gpu, free_on_gpu, out)
        }
        None => {
            writeln!(out, "{shape} on the CPU")?;
            let cpu = options.cpu()?;
            let free = free_beside(&cpu, (2.0 * (bench.body() + 2.0 * bench.head())) as u64)?;
            bench.run(cpu, |_| Ok(free / 2), out)
        }
    }
}

/// One run of the benchmark: a model's shape, and the steps to time on it.
struct Bench<'a> {
    config: &'a Config,
    sizes: Shape,
    options: Options,
    detail: bool,
    prompt: Step,
    /// The largest last.
    decodes: [Step; 3],
}

impl Bench<'_> {
    fn run<D: Timed>(
        &self,
        mut device: D,
        free: impl FnOnce(&D) -> Result<u64>,
        out: &mut dyn Write,
    ) -> Result<()> {
        let config = self.config;
        let prompt = self.prompt;
        let largest = self.decodes[2];
        let layout = self.options.layout(&device, prompt.new, largest.sequences)?;
        let ceilings = self.ceilings(&mut device)?;
        writeln!(out, "reads {:.1} GB/s, multiplies {:.1} GFLOP/s", ceilings[0] / 1e9, ceilings[1] / 1e9)?;

        let start = Instant::now();
        let prompt_blocks = prompt.context / BLOCK_TOKENS;
        let mut model = Decoder::load(device, config, Weights::random(Dtype::Bf16), layout, |device| {
            let fitting = free(device)? as usize / (prompt.context * config.kv_bytes_per_token(false));
            let prompts = (largest.sequences * largest.context).div_ceil(prompt.context).min(fitting).max(1);
            Ok(CacheSizes::of_blocks(prompts * prompt_blocks))
        })?;
        writeln!(out, "made and loaded the weights in {:.1} s", start.elapsed().as_secs_f64())?;

        self.report(&mut model, prompt, ceilings, out)?;
        // Real keys and values in the whole pool: a device may be faster on zeros.
        time_step(&mut model, &self.batch(prompt, 0), &Sampler::GREEDY, 1)?;
        let Shape { layers, heads, kv_heads, head_dim, .. } = self.sizes;
        let width = (heads + 2 * kv_heads) * head_dim;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut qkv = model
            .device()
            .upload(&Vec::from_iter((0..prompt.new * width).map(|_| rng.f32() - 0.5)), width)?;
        for first in (prompt_blocks..model.caches.blocks).step_by(prompt_blocks) {
            model.store(&mut qkv, &self.batch(prompt, first), layers);
        }
        self.decodes.iter().try_for_each(|step| self.report(&mut model, *step, ceilings, out))
    }

    fn report<D: Timed>(
        &self,
        model: &mut Decoder<D>,
        step: Step,
        ceilings: [f64; 2],
        out: &mut dyn Write,
    ) -> Result<()> {
        let Step { sequences, new, context } = step;
        write!(out, "sequences {sequences:<3} new {new:<4} context {context}: ")?;
        if sequences * context > model.caches.blocks * BLOCK_TOKENS {
            return Ok(writeln!(out, "not run: its KV does not fit in memory")?);
        }
        let batch = self.batch(step, 0);
        let seconds = time_step(model, &batch, &Sampler::GREEDY, RUNS)?;
        let floor = self.floor(step, ceilings);
        let rate = (sequences * new) as f64 / seconds;
        let share = 100.0 * floor / seconds;
        writeln!(
            out,
            "{:9.2} ms, {rate:7.0} tokens/s; floor {:.2} ms ({share:.0}%)",
            seconds * 1e3,
            floor * 1e3
        )?;
        // The profile is of the last step, so it is taken before any other runs.
        let profile = if self.detail { model.device().profile()? } else { Vec::new() };
        if new == 1 {
            for (name, top_k) in [("top_k 40 and top_p 0.9", 40), ("top_p 0.9 alone", 0)] {
                let sampler = Sampler { temperature: 0.8, top_k, top_p: 0.9, ..Sampler::GREEDY };
                writeln!(
                    out,
                    "    with {name:<23}{:9.2} ms",
                    time_step(model, &batch, &sampler, RUNS)? * 1e3
                )?;
            }
        }
        if self.detail {
            for (kernel, launches, time) in profile {
                let all = time.as_secs_f64() * 1e3;
                let each = time.as_secs_f64() * 1e6 / launches as f64;
                writeln!(out, "    {kernel:<28}{launches:4} x {each:9.1} us = {all:7.2} ms")?;
            }
            for variant in model.device().variants().into_iter().skip(1) {
                model.device().set_variant(variant);
                writeln!(
                    out,
                    "    as {:<16} {:9.2} ms",
                    format!("{variant:?}"),
                    time_step(model, &batch, &Sampler::GREEDY, RUNS)? * 1e3
                )?;
            }
            model.device().set_variant(Variant::Default);
        }
        Ok(())
    }

    fn batch(&self, step: Step, first_block: usize) -> Batch {
        let mut batch = Batch::default();
        let mut rng = fastrand::Rng::with_seed(1);
        let blocks = step.context / BLOCK_TOKENS;
        for sequence in 0..step.sequences {
            let tokens: Vec<u32> = (0..step.new).map(|_| rng.u32(..self.config.vocabulary as u32)).collect();
            let table: Vec<u32> = ((first_block + sequence * blocks) as u32..).take(blocks).collect();
            batch.push(&tokens, step.context - step.new, &table, 1);
        }
        batch
    }

    /// Weights in the layers' matrices.
    fn body(&self) -> f64 {
        let Shape { layers, hidden, intermediate, heads, kv_heads, head_dim, .. } = self.sizes;
        (layers * hidden * (2 * (heads + kv_heads) * head_dim + 3 * intermediate)) as f64
    }

    fn head(&self) -> f64 {
        (self.config.vocabulary * self.config.hidden) as f64
    }

    /// The longer of the time to read weights and KV once, and the time for the arithmetic.
    fn floor(&self, step: Step, [bandwidth, rate]: [f64; 2]) -> f64 {
        let [sequences, new, context] = [step.sequences, step.new, step.context].map(|count| count as f64);
        let Shape { layers, heads, head_dim, .. } = self.sizes;
        // Float8 halves the bytes, and tensor cores multiply it twice as fast.
        let body = self.body() * if self.options.quantize == Some(Quantize::Fp8) { 0.5 } else { 1.0 };
        let size = |dtype: Dtype| dtype.bytes() as f64 / dtype.block_values() as f64;
        let [in_body, in_head] =
            self.options.blocks().map_or([2.0; 2], |blocks| [size(blocks), size(Dtype::Q8_0)]);
        let bytes = in_body * body
            + in_head * self.head()
            + sequences * context * self.config.kv_bytes_per_token(false) as f64;
        let attention = 2.0 * new * (context - (new - 1.0) / 2.0) * (layers * heads * head_dim) as f64;
        (bytes / bandwidth).max(2.0 * sequences * (new * body + self.head() + attention) / rate)
    }

    /// Bytes a second in one row times the output head, and operations a second in the prompt times the
    /// largest matrix of a layer: each by our kernel or the vendor's, whichever is faster.
    fn ceilings<D: Timed>(&self, device: &mut D) -> Result<[f64; 2]> {
        let Shape { vocabulary, hidden, intermediate, .. } = self.sizes;
        let mut weights = Weights::random(Dtype::Bf16);
        let table = device.matrix(&[&weights.take("", &[vocabulary, hidden])?])?;
        let marker = device.upload(&[0.0], 1)?;
        let largest = device.matrix(&[&weights.take("", &[2 * intermediate, hidden])?])?;
        let mut time = |matrix, outputs, rows: usize, repeats: usize| {
            let mut x = device.narrow_rows(rows, hidden)?;
            let mut out = device.narrow_rows(rows, outputs)?;
            let batch = self.batch(Step { new: rows, ..self.prompt }, 0);
            device.begin(&batch);
            device.embed(&table, &batch, &mut x);
            let mut fastest = f64::INFINITY;
            for variant in [Variant::LibraryProducts, Variant::Default] {
                device.set_variant(variant);
                fastest = fastest.min(median_seconds(5, || {
                    (0..repeats).for_each(|_| device.matmul(&x, matrix, &mut out));
                    device.download(&marker).map(drop)
                })?);
            }
            anyhow::Ok(fastest / repeats as f64)
        };
        let operations = (4 * intermediate * hidden) as f64 * self.prompt.new as f64;
        Ok([
            2.0 * self.head() / time(&table, vocabulary, 1, 16)?,
            operations / time(&largest, 2 * intermediate, self.prompt.new, 4)?,
        ])
    }
}

/// As in the engine, a GPU is given the next step before this one is waited for.
fn time_step(model: &mut impl Model, batch: &Batch, sampler: &Sampler, runs: usize) -> Result<f64> {
    let draw = SampleRequest::plain(sampler, 0.5);
    let sample_requests = vec![draw; batch.logits_indices.len()];
    let mut sampled = vec![None; batch.logits_indices.len()];
    let mut under_way = false;
    let seconds = median_seconds(runs, || {
        model.forward(batch);
        if !model.start_sample(&sample_requests) {
            return model.sample(&sample_requests, &mut sampled);
        }
        if std::mem::replace(&mut under_way, true) { model.finish_sample(&mut sampled) } else { Ok(()) }
    })?;
    if under_way {
        model.finish_sample(&mut sampled)?;
    }
    anyhow::ensure!(sampled.iter().all(Option::is_some), "the model's output was not a number");
    Ok(seconds)
}

/// The median time of `work`, after one run that is not counted.
fn median_seconds(runs: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    work()?;
    let mut times: Vec<Duration> = Vec::new();
    while times.len() < runs && (times.len() < 3 || times.iter().sum::<Duration>() < TIME_LIMIT) {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64())
}
