//! Checks the loop that plans steps, runs them and delivers their tokens.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use roundhouse_kernels::{Batch, Cpu, Dtype, Sampler};

use super::*;
use crate::layers::{CacheSizes, Decoder, Layout};
use crate::models::shapes::{Shape, TINY};
use crate::scheduler::SchedulerConfig;
use crate::weights::Weights;
use crate::{Engine, GrammarState, Guide, Job, Limits, Options, Output};

/// The CPU, posing as a device that works on its own: it holds its draws back until they are asked for.
struct Ahead {
    model: Decoder<Cpu>,
    started: VecDeque<Vec<Option<SampledToken>>>,
    carried: Arc<AtomicUsize>,
}

impl Model for Ahead {
    fn forward(&mut self, batch: &Batch) {
        let mut tokens = batch.tokens.clone();
        for (row, sample_request) in &batch.carried {
            tokens[*row] = self.started.back().unwrap()[*sample_request].as_ref().unwrap().token;
        }
        self.carried.fetch_add(batch.carried.len(), Ordering::Relaxed);
        self.model.forward(&Batch { tokens, carried: Vec::new(), ..batch.clone() });
    }

    fn sample(&mut self, _: &[SampleRequest], _: &mut [Option<SampledToken>]) -> Result<()> {
        unreachable!()
    }

    fn start_sample(&mut self, sample_requests: &[SampleRequest]) -> bool {
        let mut sampled = vec![None; sample_requests.len()];
        self.model.sample(sample_requests, &mut sampled).unwrap();
        self.started.push_back(sampled);
        assert!(self.started.len() <= 2);
        true
    }

    fn finish_sample(&mut self, out: &mut [Option<SampledToken>]) -> Result<()> {
        out.clone_from_slice(&self.started.pop_front().unwrap());
        Ok(())
    }
}

fn start<M: Model>(draft: usize, wrap: impl FnOnce(Decoder<Cpu>) -> M) -> Engine {
    let (config, capacity) = (
        Shape::named(TINY).unwrap().config().unwrap(),
        SchedulerConfig { blocks: 12, step_tokens: 24, sequences: 6, draft, ..SchedulerConfig::default() },
    );
    let cpu = Options { threads: 1.try_into().ok(), ..Options::default() }.cpu().unwrap();
    let layout =
        Layout { step_tokens: capacity.step_tokens, sequences: capacity.logits(), fp8: false, blocks: None };
    let model = Decoder::load(cpu, &config, Weights::random(Dtype::Bf16), layout, |_| {
        Ok(CacheSizes::of_blocks(capacity.blocks))
    })
    .unwrap();
    let limits =
        Limits { vocabulary: config.vocabulary, context: 192, kv_tokens: 192, running: 6, sequences: 100 };
    Engine::start(wrap(model), capacity, limits, None, Speculator::default(), None).unwrap()
}

fn ahead(draft: usize) -> (Engine, Arc<AtomicUsize>) {
    let carried = Arc::<AtomicUsize>::default();
    (start(draft, |model| Ahead { model, started: VecDeque::new(), carried: carried.clone() }), carried)
}

/// A grammar of `length` tokens below 300, in which what is allowed depends on the last token.
#[derive(Clone)]
struct Chain {
    last: u32,
    length: usize,
}

impl Chain {
    fn allows(&self, token: u32) -> bool {
        (200..300).contains(&token) && !(token + self.last).is_multiple_of(3)
    }

    fn state(&self) -> GrammarState {
        match self.length {
            0 => GrammarState::Complete,
            1..4 => GrammarState::MayEnd,
            _ => GrammarState::Open,
        }
    }
}

impl Guide for Chain {
    fn allow(&mut self, mask: &mut [u32]) -> GrammarState {
        mask.fill(0);
        (0..300)
            .filter(|token| self.allows(*token))
            .for_each(|token| mask[token as usize / 32] |= 1 << (token % 32));
        self.state()
    }

    fn advance(&mut self, token: u32) -> GrammarState {
        assert!(self.allows(token));
        (self.last, self.length) = (token, self.length - 1);
        self.state()
    }

    fn fork(&self) -> Box<dyn Guide> {
        Box::new(self.clone())
    }
}

/// Submits `together` jobs at a time. Every third is guided.
fn outputs(engine: &Engine, jobs: &[Job], together: usize) -> Vec<Vec<Output>> {
    let submit = |job: &Job| {
        let guide = job.seed.is_multiple_of(3).then(|| Box::new(Chain { last: 0, length: 35 }) as _);
        engine.submit_guided(job.clone(), guide).unwrap()
    };
    let read = |mut outputs: crate::Outputs| {
        let mut all = Vec::new();
        while !matches!(all.last(), Some(Output::Ended(_))) {
            all.push(match outputs.wait() {
                Output::Prefilled { scores, .. } => Output::Prefilled { cached_tokens: 0, scores },
                other => other,
            });
        }
        assert!(matches!(all.last(), Some(Output::Ended(EndReason::Stop | EndReason::Length))), "{all:?}");
        all
    };
    jobs.chunks(together).flat_map(|jobs| jobs.iter().map(submit).collect::<Vec<_>>()).map(read).collect()
}

/// Jobs that share prefixes, outrun their readers, fill the context, and end in every way.
fn job(i: usize) -> Job {
    Job {
        prompt: (0..1 + i * 7 % 50).map(|position| (position / 20 * i) as u32).collect(),
        max_tokens: [0, 1, 2, 40, 999][i % 5],
        min_tokens: i % 4 * 3,
        stop_tokens: if i.is_multiple_of(2) { (0..200).collect() } else { Vec::new() },
        banned_tokens: Vec::new(),
        sampler: Sampler { temperature: 1.0, presence_penalty: f32::from(i % 10 == 3), ..Sampler::GREEDY },
        seed: i as u64,
        logprobs: Some(1),
        score_prompt: i % 7 == 6,
        images: vec![],
        cache_salt: String::new(),
        adapter: None,
    }
}

#[test]
fn neither_overlapped_steps_nor_preemption_change_any_output() {
    let (jobs, (engine, carried)): (Vec<Job>, _) = ((0..30).map(job).collect(), ahead(0));
    assert_eq!(outputs(&engine, &jobs, 30), outputs(&start(0, |model| model), &jobs, 1));
    let load = engine.current_load().unwrap();
    assert!(carried.load(Ordering::Relaxed) > 100 && load.preemptions > 0 && load.kv_tokens == 0, "{load:?}");
}

#[test]
fn speculation_changes_no_output() {
    let mut rng = fastrand::Rng::with_seed(1);
    // A few favoured tokens make a random model repeat itself, mostly.
    let repetitive = |i: usize| Job {
        max_tokens: rng.usize(1..130),
        min_tokens: rng.usize(0..30),
        stop_tokens: vec![if i % 4 == 1 { 203 } else { 7 }],
        sampler: Sampler {
            logit_bias: vec![(200, 16.0), (201, 14.0), (202, 13.0), (203, 12.5)],
            temperature: [0.0, 0.4, 1.0][rng.usize(..3)],
            frequency_penalty: [0.0, 0.05][rng.usize(..2)],
            repetition_penalty: [1.0, 1.1][rng.usize(..2)],
            ..Sampler::GREEDY
        },
        ..job(i)
    };
    let jobs: Vec<Job> = (0..36).map(repetitive).collect();
    let expected = outputs(&start(0, |model| model), &jobs, 36);
    for (engine, together) in [(start(5, |model| model), 1), (start(2, |model| model), 4), (ahead(5).0, 2)] {
        assert_eq!(outputs(&engine, &jobs, together), expected);
        let load = engine.current_load().unwrap();
        assert!(
            load.confirmed > 100 && load.drafted > load.confirmed + 20 && load.kv_tokens == 0,
            "{load:?}"
        );
    }
}
