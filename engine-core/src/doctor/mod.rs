//! Checks every device here against the CPU's scalar kernels: each operation, then a whole model. A GPU is
//! also checked at a real model's sizes.

mod races;
mod towers;

use std::fmt::Display;
use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use roundhouse_kernels::check::large::{self, FarOffset, LacksMemory, WeightFormat};
use roundhouse_kernels::check::{self, Finding, Scope};
use roundhouse_kernels::{Api, Cpu, Device, Dtype, Gpu, GpuId, Isa, NoGpu, SampledToken, Sampler, Variant};

use self::races::Workload;
use crate::layers::Config;
use crate::models::shapes::{Shape, TINY};
use crate::open::Parts;
use crate::weights::Weights;
use crate::{EndReason, Engine, Job, KvCacheType, Options, Output, Outputs, Placement, Quantize};

/// The commonest two, one that is no power of two, and the largest.
const HEAD_DIMS: [usize; 5] = [128, 64, 80, 256, 512];
/// The sizes of a latent and of its rotary key: the published ones, and small ones that are quick to check.
const LATENT_DIMS: [(usize, usize); 2] = [(512, 64), (48, 16)];
const PROMPTS: [usize; 5] = [70, 1, 17, 45, 30];
const GENERATED: usize = 6;

/// How much of a GPU is checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Depth {
    Full,
    /// Without the checks at real sizes.
    Quick,
    /// Only those, made small enough for a simulated GPU. It tests the checks, and not the device.
    Rehearsal,
}

/// Writes what it finds to `out`. True if no check of `device` has failed; [`Placement::Auto`] stands for every
/// device that is present.
///
/// This blocks, and must not be called from async code.
pub fn doctor(device: Placement, depth: Depth, out: &mut dyn Write) -> Result<bool> {
    device.check()?;
    let config = &Shape::named(TINY)?.config()?;
    let mut report = Report { out, healthy: true };
    // Small enough that prompts are cut into chunks, and share their steps.
    let options = Options {
        step_tokens: NonZeroUsize::new(48),
        kv_cache_tokens: NonZeroUsize::new(2048),
        ..Options::default()
    };

    match device {
        Placement::Cpu => cpu(&mut report, config, options)?,
        Placement::Gpu(id) => gpu(&mut report, config, options, id, depth)?,
        Placement::Auto => {
            cpu(&mut report, config, options)?;
            for api in Api::ALL {
                match api.devices() {
                    Ok(count) => (0..count).try_for_each(|index| {
                        gpu(&mut report, config, options, GpuId { api, index }, depth)
                    })?,
                    Err(absent) if absent.is::<NoGpu>() => writeln!(report.out, "{api}: none: {absent:#}")?,
                    Err(broken) => report.section(&api.to_string(), || Err(broken))?,
                }
            }
        }
    }
    Ok(report.healthy)
}

fn cpu(report: &mut Report, config: &Config, options: Options) -> Result<()> {
    // The oracle itself is checked only where it is all there is: threaded and batched against alone.
    let worth_checking = |isa: &Isa| isa.is_available() && (*isa != Isa::Scalar || *isa == Isa::best());
    for isa in Isa::ALL.into_iter().filter(worth_checking) {
        writeln!(report.out, "cpu: {isa}")?;
        let options = Options { isa: Some(isa), threads: NonZeroUsize::new(2), ..options };
        for dtype in [Dtype::Bf16, Dtype::F16, Dtype::F32] {
            report.section(&format!("{dtype:?}"), || {
                let mut cpu = Cpu::new(isa, NonZeroUsize::MIN.saturating_add(1))?;
                let scope =
                    Scope { weights: dtype, head_dims: &HEAD_DIMS[2..3], latent_dims: &LATENT_DIMS[1..] };
                let mut findings = check::operations(&mut cpu, &scope)?;
                findings.push(towers::towers(&mut cpu, dtype)?);
                findings.push(whole_model(config, dtype, options, |weights| {
                    Engine::on_cpu(config, weights, Parts::default(), options)
                })?);
                Ok(findings)
            })?;
        }
    }
    Ok(())
}

fn gpu(report: &mut Report, config: &Config, options: Options, id: GpuId, depth: Depth) -> Result<()> {
    let GpuId { api, index } = id;
    let (variants, formats) = match Gpu::open(api, index, Dtype::Bf16) {
        Ok(gpu) => {
            writeln!(report.out, "{api} {index}: {gpu}, {} MiB free", gpu.free_memory()? >> 20)?;
            (gpu.variants(), WeightFormat::all_on(&gpu))
        }
        Err(error) => return report.section(&format!("{api} {index}"), || Err(error)),
    };
    if depth != Depth::Rehearsal {
        small_sizes(report, config, options, id, variants, formats.contains(&WeightFormat::Fp8))?;
    }
    real_sizes(report, id, &formats, depth)
}

fn small_sizes(
    report: &mut Report,
    config: &Config,
    options: Options,
    GpuId { api, index }: GpuId,
    variants: Vec<Variant>,
    has_fp8: bool,
) -> Result<()> {
    // If only some variants fail, they say which technique is at fault.
    for (dtype, variant) in
        variants.into_iter().map(|variant| (Dtype::Bf16, variant)).chain([(Dtype::F16, Variant::Default)])
    {
        let open = || {
            let mut gpu = Gpu::open(api, index, dtype)?;
            gpu.set_variant(variant);
            anyhow::Ok(gpu)
        };
        let (head_dims, latent_dims) = match (dtype, variant) {
            (Dtype::Bf16, Variant::Default) => (&HEAD_DIMS[..], &LATENT_DIMS[..]),
            _ => (&HEAD_DIMS[1..2], &LATENT_DIMS[1..]),
        };
        report.section(&format!("{dtype:?}, {variant:?}"), || {
            let mut findings = match variant {
                Variant::NoEarlyStart | Variant::NoGraphs => Vec::new(),
                _ => {
                    let mut gpu = open()?;
                    let mut findings =
                        check::operations(&mut gpu, &Scope { weights: dtype, head_dims, latent_dims })?;
                    findings.push(towers::towers(&mut gpu, dtype)?);
                    // A server would go on without graphs, but this is where it has to show.
                    if let Some(failure) = gpu.capture_failure() {
                        bail!("{failure}");
                    }
                    findings
                }
            };
            let fp8 = has_fp8 && (dtype, variant) == (Dtype::Bf16, Variant::Default);
            for options in [options]
                .into_iter()
                .chain(fp8.then_some(Options { quantize: Some(Quantize::Fp8), ..options }))
            {
                findings.push(whole_model(config, dtype, options, |weights| {
                    Engine::on_gpu(open()?, config, weights, Parts::default(), options)
                })?);
            }
            Ok(findings)
        })?;
    }
    Ok(())
}

fn real_sizes(report: &mut Report, id: GpuId, formats: &[WeightFormat], depth: Depth) -> Result<()> {
    const PRODUCTS: &str = "matmul, every output";
    const ATTENTION: &str = "attention beyond 4 GiB";
    const RACES: &str = "same bits";
    let is_rehearsal = depth == Depth::Rehearsal;
    writeln!(report.out, "  {}", if is_rehearsal { "rehearsal of real sizes" } else { "real sizes" })?;
    if depth == Depth::Quick {
        return [PRODUCTS, ATTENTION, RACES]
            .iter()
            .try_for_each(|name| report.skip(name, "--quick was given"));
    }

    let (widths, rows) = if is_rehearsal {
        ([256, 512], &[1, 9, 70][..])
    } else {
        ([4096, 14_336], &[1, 8, 13, 32, 64, 100, 256, 600][..])
    };
    let open = || Gpu::open(id.api, id.index, Dtype::Bf16);
    // Opening is slow, so the device is kept until a check ends in an error, which may have spoilt its context.
    let mut kept = None;
    let mut run = |check: &dyn Fn(&mut Gpu) -> Result<Finding>| {
        let mut gpu = kept.take().map_or_else(open, Ok)?;
        let finding = check(&mut gpu)?;
        kept = Some(gpu);
        Ok(vec![finding])
    };
    for &format in formats {
        report.check(
            &format!("{PRODUCTS} ({format})"),
            run(&|gpu| large::products(gpu, format, widths, rows)),
        )?;
    }
    for offset in [FarOffset::Block, FarOffset::Layer] {
        for eight_bit in [false, true] {
            let name = format!("{ATTENTION} ({offset}, {} KV)", if eight_bit { "8-bit" } else { "f16" });
            report.check(&name, run(&|gpu| large::far_attention(gpu, offset, eight_bit)))?;
        }
    }
    drop(kept);

    let plain = Options::default();
    let fp8 = Options { quantize: Some(Quantize::Fp8), ..plain };
    let blocks = Options { quantize: Some(Quantize::Q4_0), kv_cache_type: Some(KvCacheType::Q8), ..plain };
    let has_fp8 = formats.contains(&WeightFormat::Fp8);
    let models = [("Bf16", plain), ("Q4_0 with 8-bit KV", blocks)];
    for (name, options) in models.into_iter().chain(has_fp8.then_some(("FP8", fp8))) {
        let workload = if is_rehearsal { Workload::tiny()? } else { Workload::real()? };
        report.check(
            &format!("{RACES} ({name})"),
            open().and_then(|gpu| workload.compare(gpu, name, options)),
        )?;
    }
    Ok(())
}

/// Prints the checks' results, and remembers whether any has failed.
struct Report<'a> {
    out: &'a mut dyn Write,
    healthy: bool,
}

impl Report<'_> {
    fn section(&mut self, title: &str, check: impl FnOnce() -> Result<Vec<Finding>>) -> Result<()> {
        writeln!(self.out, "  {title}")?;
        match check() {
            Ok(findings) => self.findings(&findings),
            Err(error) => self.line(false, format_args!("{error:#}")),
        }
    }

    /// Reports one check of a section, which a device may lack the memory for.
    fn check(&mut self, name: &str, outcome: Result<Vec<Finding>>) -> Result<()> {
        match outcome {
            Ok(findings) => self.findings(&findings),
            Err(error) if error.is::<LacksMemory>() => self.skip(name, error),
            Err(error) => self.line(false, format_args!("{name}: {error:#}")),
        }
    }

    fn findings(&mut self, findings: &[Finding]) -> Result<()> {
        findings.iter().try_for_each(|finding| self.line(finding.passed(), finding))
    }

    fn line(&mut self, passed: bool, text: impl Display) -> Result<()> {
        self.healthy &= passed;
        Ok(writeln!(self.out, "    {} {text}", if passed { "ok    " } else { "FAILED" })?)
    }

    fn skip(&mut self, name: &str, reason: impl Display) -> Result<()> {
        Ok(writeln!(self.out, "    skipped {name}: {reason}")?)
    }
}

/// Runs several jobs at once, then has the oracle score each one's tokens on its own.
fn whole_model(
    config: &Config,
    dtype: Dtype,
    options: Options,
    start: impl FnOnce(Weights) -> Result<Engine>,
) -> Result<Finding> {
    let mut rng = fastrand::Rng::with_seed(1);
    let jobs = PROMPTS.map(|len| Job {
        prompt: (0..len).map(|_| rng.u32(..config.vocabulary as u32)).collect(),
        max_tokens: GENERATED,
        min_tokens: 0,
        stop_tokens: Vec::new(),
        banned_tokens: Vec::new(),
        sampler: Sampler::GREEDY,
        seed: 0,
        logprobs: Some(1),
        // The others leave rows out before the last layer ends.
        score_prompt: len > 20,
        images: Vec::new(),
        cache_salt: String::new(),
        adapter: None,
    });
    let engine = start(Weights::random(dtype))?;
    let scalar = Options {
        isa: Some(Isa::Scalar),
        threads: Some(NonZeroUsize::MIN),
        quantize: None,
        step_tokens: None,
        ..options
    };
    let oracle = Engine::on_cpu(config, Weights::random(dtype), Parts::default(), scalar)?;
    let submit = |engine: &Engine, job| {
        engine.submit(job).map_err(|refusal| anyhow::anyhow!("the engine refused a job: {refusal:?}"))
    };
    let running = jobs.iter().map(|job| submit(&engine, job.clone())).collect::<Result<Vec<_>>>()?;

    let mut got = Vec::new();
    let mut expected = Vec::new();
    for (job, outputs) in jobs.into_iter().zip(running) {
        let sampled = read(outputs)?;
        ensure!(
            sampled.len() == GENERATED + if job.score_prompt { job.prompt.len() - 1 } else { 0 },
            "positions are missing"
        );
        let generated = sampled[sampled.len() - GENERATED..].iter().map(|sampled| sampled.token);
        let prompt = job.prompt.iter().copied().chain(generated).collect();
        let scores = read(submit(&oracle, Job { prompt, max_tokens: 0, score_prompt: true, ..job })?)?;
        let logprobs = |sampled: &SampledToken| {
            [sampled.logprob, sampled.top.first().map(|(_, best)| *best)].map(|x| x.unwrap_or(f32::NAN))
        };
        got.extend(sampled.iter().flat_map(logprobs));
        expected.extend(scores[scores.len() - sampled.len()..].iter().flat_map(logprobs));
    }
    let (operation, bound) = match (options.quantize, dtype) {
        (Some(Quantize::Fp8), _) => ("whole model, made FP8", 0.5),
        (_, Dtype::Bf16) => ("whole model", 0.1),
        _ => ("whole model", 0.015),
    };
    let case = format!("logprobs at {} positions", got.len() / 2);
    Ok(Finding { operation, case, error: check::absolute_error(&got, &expected), bound })
}

/// The prompt's scores, then the generated tokens.
fn read(mut outputs: Outputs) -> Result<Vec<SampledToken>> {
    let mut all = Vec::new();
    loop {
        match outputs.wait() {
            Output::Prefilled { scores, .. } => all.extend(scores),
            Output::Token(sampled) => all.push(sampled),
            Output::Ended(EndReason::Failed(cause)) => bail!("{cause}"),
            Output::Ended(_) => return Ok(all),
        }
    }
}
