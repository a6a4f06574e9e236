//! Checks every device here against the CPU's scalar kernels: each operation, then a whole model.

use std::io::Write;
use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use roundhouse_kernels::check::{self, Finding, Scope};
use roundhouse_kernels::{Api, Cpu, Device, Drawn, Dtype, Gpu, Isa, NoGpu, Sampler, Variant};

use crate::config::Config;
use crate::weights::Weights;
use crate::{Ending, Engine, Job, Options, Output, Outputs, Quantize, shapes};

/// The commonest two, one that is no power of two, and the largest.
const HEAD_DIMS: [usize; 4] = [128, 64, 80, 256];
const PROMPTS: [usize; 5] = [70, 1, 17, 45, 30];
const GENERATED: usize = 6;

/// Writes what it finds to `out`. True if every device that is present agrees with the oracle.
///
/// This blocks, and must not be called from async code.
pub fn doctor(out: &mut dyn Write) -> Result<bool> {
    let (config, mut report) = (&shapes::config(shapes::TINY)?, Report { out, healthy: true });
    // Small enough that prompts are cut into chunks, and share their steps.
    let options = Options {
        step_tokens: NonZeroUsize::new(48),
        kv_cache_tokens: NonZeroUsize::new(2048),
        ..Options::default()
    };

    // The oracle itself is checked only where it is all there is: threaded and batched against alone.
    let worth_checking = |isa: &Isa| isa.is_available() && (*isa != Isa::Scalar || *isa == Isa::best());
    for isa in Isa::ALL.into_iter().filter(worth_checking) {
        writeln!(report.out, "cpu: {isa}")?;
        let options = Options { isa: Some(isa), threads: NonZeroUsize::new(2), ..options };
        for dtype in [Dtype::Bf16, Dtype::F16, Dtype::F32] {
            report.section(&format!("{dtype:?}"), || {
                let mut cpu = Cpu::new(isa, NonZeroUsize::MIN.saturating_add(1))?;
                let mut findings =
                    check::operations(&mut cpu, &Scope { weights: dtype, head_dims: &HEAD_DIMS[2..3] })?;
                findings.push(whole_model(config, dtype, options, |weights| {
                    Engine::on_cpu(config, weights, options)
                })?);
                Ok(findings)
            })?;
        }
    }
    for api in Api::ALL {
        match api.devices() {
            Ok(count) => (0..count).try_for_each(|index| gpu(&mut report, config, options, api, index))?,
            Err(absent) if absent.is::<NoGpu>() => writeln!(report.out, "{api}: none: {absent:#}")?,
            Err(broken) => report.section(&api.to_string(), || Err(broken))?,
        }
    }
    Ok(report.healthy)
}

fn gpu(report: &mut Report, config: &Config, options: Options, api: Api, index: usize) -> Result<()> {
    let (variants, has_fp8) = match Gpu::open(api, index, Dtype::Bf16) {
        Ok(gpu) => {
            writeln!(report.out, "{api} {index}: {gpu}, {} MiB free", gpu.free_memory()? >> 20)?;
            (gpu.variants(), gpu.has_fp8())
        }
        Err(error) => return report.section(&format!("{api} {index}"), || Err(error)),
    };
    // If only some variants fail, they say which technique is at fault.
    for (dtype, variant) in
        variants.into_iter().map(|variant| (Dtype::Bf16, variant)).chain([(Dtype::F16, Variant::Default)])
    {
        let open = || {
            let mut gpu = Gpu::open(api, index, dtype)?;
            gpu.set_variant(variant);
            anyhow::Ok(gpu)
        };
        let head_dims = match (dtype, variant) {
            (Dtype::Bf16, Variant::Default) => &HEAD_DIMS[..],
            _ => &HEAD_DIMS[1..2],
        };
        report.section(&format!("{dtype:?}, {variant:?}"), || {
            let mut findings = match variant {
                Variant::NoEarlyStart | Variant::NoGraphs => Vec::new(),
                _ => {
                    let mut gpu = open()?;
                    let findings = check::operations(&mut gpu, &Scope { weights: dtype, head_dims })?;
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
                    Engine::on_gpu(open()?, config, weights, options)
                })?);
            }
            Ok(findings)
        })?;
    }
    Ok(())
}

struct Report<'a> {
    out: &'a mut dyn Write,
    healthy: bool,
}

impl Report<'_> {
    fn section(&mut self, title: &str, check: impl FnOnce() -> Result<Vec<Finding>>) -> Result<()> {
        writeln!(self.out, "  {title}")?;
        let lines = match check() {
            Ok(findings) => findings.iter().map(|finding| (finding.passed(), finding.to_string())).collect(),
            Err(error) => vec![(false, format!("{error:#}"))],
        };
        for (passed, line) in lines {
            self.healthy &= passed;
            writeln!(self.out, "    {} {line}", if passed { "ok    " } else { "FAILED" })?;
        }
        Ok(())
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
    let oracle = Engine::on_cpu(config, Weights::random(dtype), scalar)?;
    let submit = |engine: &Engine, job| {
        engine.submit(job).map_err(|refusal| anyhow::anyhow!("the engine refused a job: {refusal:?}"))
    };
    let running = jobs.iter().map(|job| submit(&engine, job.clone())).collect::<Result<Vec<_>>>()?;

    let (mut got, mut expected) = (Vec::new(), Vec::new());
    for (job, outputs) in jobs.into_iter().zip(running) {
        let drawn = read(outputs)?;
        ensure!(
            drawn.len() == GENERATED + if job.score_prompt { job.prompt.len() - 1 } else { 0 },
            "positions are missing"
        );
        let generated = drawn[drawn.len() - GENERATED..].iter().map(|drawn| drawn.token);
        let prompt = job.prompt.iter().copied().chain(generated).collect();
        let scores = read(submit(&oracle, Job { prompt, max_tokens: 0, score_prompt: true, ..job })?)?;
        let logprobs = |drawn: &Drawn| {
            [drawn.logprob, drawn.top.first().map(|(_, best)| *best)].map(|x| x.unwrap_or(f32::NAN))
        };
        got.extend(drawn.iter().flat_map(logprobs));
        expected.extend(scores[scores.len() - drawn.len()..].iter().flat_map(logprobs));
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
fn read(mut outputs: Outputs) -> Result<Vec<Drawn>> {
    let mut all = Vec::new();
    loop {
        match outputs.wait() {
            Output::Prefilled { scores, .. } => all.extend(scores),
            Output::Token(drawn) => all.push(drawn),
            Output::Ended(Ending::Failed(cause)) => bail!("{cause}"),
            Output::Ended(_) => return Ok(all),
        }
    }
}
