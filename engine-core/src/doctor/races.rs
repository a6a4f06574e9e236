//! Runs the same steps several times on a GPU. Graphs and early start change when kernels run and not what
//! they compute, so any bit that differs is a race.

use anyhow::{Context, Result, bail};
use roundhouse_kernels::check::{Finding, large};
use roundhouse_kernels::{
    BLOCK_TOKENS, Batch, Dtype, Gpu, MAX_TOP_LOGPROBS, SampleRequest, SampledToken, Sampler, Variant,
};

use crate::Options;
use crate::layers::{CacheSizes, Config, Decoder, Model};
use crate::models::shapes::{Shape, TINY};
use crate::weights::Weights;

/// A model, and the steps that it takes. The scheduler has no part in them, since its batches depend on timing.
pub(super) struct Workload {
    config: Config,
    /// An upper bound on the device memory that it takes.
    bytes: usize,
    /// The length of each sequence's prompt.
    prompts: Vec<usize>,
    step_tokens: usize,
    /// The first so many sequences decode together, for `decode_steps` each.
    batches: &'static [usize],
    decode_steps: usize,
}

impl Workload {
    /// Layers as wide as an 8B model's, whose products are split, and contexts long enough that attention is.
    pub(super) fn real() -> Result<Self> {
        let config = Shape { layers: 2, vocabulary: 32_000, ..Shape::named("llama-3.1-8b")? }.config()?;
        Ok(Self {
            config,
            bytes: 2 << 30,
            prompts: [2500, 1100, 700].into_iter().chain((3..256).map(|index| 1 + index * 37 % 90)).collect(),
            step_tokens: 1024,
            batches: &[1, 2, 8, 9, 32, 64, 256],
            decode_steps: 24,
        })
    }

    pub(super) fn tiny() -> Result<Self> {
        let config = Shape::named(TINY)?.config()?;
        Ok(Self { config, bytes: 0, prompts: vec![66, 3], step_tokens: 48, batches: &[2], decode_steps: 4 })
    }

    /// One finding for each variant that should give the bits of the default, and for the default again.
    pub(super) fn compare(mut self, gpu: Gpu, name: &str, options: Options) -> Result<Vec<Finding>> {
        large::ensure_room(&gpu, self.bytes)?;
        let mut variants = gpu.variants();
        variants.retain(|variant| matches!(variant, Variant::NoEarlyStart | Variant::NoGraphs));
        variants.push(Variant::Default);

        self.config = options.applied_to(self.config);
        let layout = options.layout(&gpu, self.step_tokens, self.prompts.len())?;
        let blocks = self.prompts.iter().map(|prompt| self.blocks_for(*prompt)).sum();
        let mut model = Decoder::load(gpu, &self.config, Weights::random(Dtype::Bf16), layout, |_| {
            Ok(CacheSizes::of_blocks(blocks))
        })?;
        let expected = self.run(&mut model, 0)?;
        let mut findings = Vec::new();
        for (turn, variant) in (1..).zip(variants) {
            model.device().set_variant(variant);
            let got = self.run(&mut model, turn).with_context(|| format!("as {variant:?}"))?;
            let differs = |(got, expected): &(&SampledToken, &SampledToken)| !bits(got).eq(bits(expected));
            let differing = got.iter().zip(&expected).filter(differs).count();
            let case =
                format!("{name}, {variant:?} against Default: {differing} of {} draws differ", got.len());
            findings.push(Finding { operation: "same bits", case, error: differing as f32, bound: 0.0 });
        }
        if let Some(failure) = model.device().capture_failure() {
            bail!("{failure}");
        }
        Ok(findings)
    }

    fn blocks_for(&self, prompt: usize) -> usize {
        (prompt + self.batches.len() * self.decode_steps).div_ceil(BLOCK_TOKENS)
    }

    /// Each `turn` uses the pool's blocks in another order, so that a key which is read too early is a wrong one,
    /// and not the same one from the turn before.
    fn run(&self, model: &mut Decoder<Gpu>, turn: usize) -> Result<Vec<SampledToken>> {
        let pool = model.caches.blocks;
        let mut blocks = (turn..).map(|block| (block % pool) as u32);
        let tables: Vec<Vec<u32>> = self
            .prompts
            .iter()
            .map(|prompt| blocks.by_ref().take(self.blocks_for(*prompt)).collect())
            .collect();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut token = || rng.u32(..self.config.vocabulary as u32);
        let mut steps = Steps { model, under_way: None, sampled: Vec::new() };

        let mut batch = Batch::default();
        let mut lengths = vec![0; self.prompts.len()];
        for ((prompt, length), table) in self.prompts.iter().zip(&mut lengths).zip(&tables) {
            while *length < *prompt {
                let chunk = (prompt - *length).min(self.step_tokens - batch.tokens.len());
                batch.push(&Vec::from_iter((0..chunk).map(|_| token())), *length, table, 1);
                *length += chunk;
                if batch.tokens.len() == self.step_tokens {
                    steps.submit(&std::mem::take(&mut batch))?;
                }
            }
        }
        if !batch.tokens.is_empty() {
            steps.submit(&batch)?;
        }
        for &sequences in self.batches {
            for step in 0..self.decode_steps {
                batch.clear();
                for (row, (length, table)) in lengths.iter_mut().zip(&tables).take(sequences).enumerate() {
                    batch.push(&[token()], *length, table, 1);
                    *length += 1;
                    if step > 0 {
                        batch.carried.push((row, row));
                    }
                }
                steps.submit(&batch)?;
            }
        }
        steps.finish_oldest()?;
        Ok(steps.sampled)
    }
}

/// Runs a model's steps as the engine does: each is submitted before the previous one is waited for.
struct Steps<'a> {
    model: &'a mut Decoder<Gpu>,
    /// The number of draws that have been started and not finished.
    under_way: Option<usize>,
    sampled: Vec<SampledToken>,
}

impl Steps<'_> {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let greedy = Sampler::GREEDY;
        // Each logprob depends on all of its row's logits.
        let draw =
            SampleRequest { logprobs: Some(MAX_TOP_LOGPROBS as u8), ..SampleRequest::plain(&greedy, 0.0) };
        self.model.forward(batch);
        self.model.start_sample(&vec![draw; batch.logits_indices.len()]);
        self.finish_oldest()?;
        self.under_way = Some(batch.logits_indices.len());
        Ok(())
    }

    fn finish_oldest(&mut self) -> Result<()> {
        let Some(count) = self.under_way.take() else { return Ok(()) };
        let mut sampled = vec![None; count];
        self.model.finish_sample(&mut sampled)?;
        for sampled in sampled {
            self.sampled.push(sampled.context("the model's output was not a number")?);
        }
        Ok(())
    }
}

fn bits(sampled: &SampledToken) -> impl Iterator<Item = u32> {
    let top = sampled.top.iter().flat_map(|(token, logprob)| [*token, logprob.to_bits()]);
    [sampled.token].into_iter().chain(sampled.logprob.map(f32::to_bits)).chain(top)
}
