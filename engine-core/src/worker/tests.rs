use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use roundhouse_kernels::{Batch, Cpu, Dtype, Sampler};

use super::*;
use crate::models::{Layout, Llama};
use crate::scheduler::Capacity;
use crate::weights::Weights;
use crate::{Engine, Job, Limits, Options, Output, shapes};

/// The CPU, posing as a device that works on its own: it holds its draws back until they are asked for.
struct Ahead {
    model: Llama<Cpu>,
    started: VecDeque<Vec<Option<Drawn>>>,
    carried: Arc<AtomicUsize>,
}

impl Model for Ahead {
    fn forward(&mut self, batch: &Batch) {
        let mut tokens = batch.tokens.clone();
        for (row, draw) in &batch.carried {
            tokens[*row] = self.started.back().unwrap()[*draw].as_ref().unwrap().token;
        }
        self.carried.fetch_add(batch.carried.len(), Ordering::Relaxed);
        let (spans, blocks, wanted) = (batch.spans.clone(), batch.blocks.clone(), batch.wanted.clone());
        self.model.forward(&Batch { tokens, spans, blocks, wanted, carried: Vec::new() });
    }

    fn sample(&mut self, _: &[Draw], _: &mut [Option<Drawn>]) -> Result<()> {
        unreachable!()
    }

    fn start_sample(&mut self, draws: &[Draw]) -> bool {
        let mut drawn = vec![None; draws.len()];
        self.model.sample(draws, &mut drawn).unwrap();
        self.started.push_back(drawn);
        assert!(self.started.len() <= 2);
        true
    }

    fn finish_sample(&mut self, out: &mut [Option<Drawn>]) -> Result<()> {
        out.clone_from_slice(&self.started.pop_front().unwrap());
        Ok(())
    }
}

fn start<M: Model>(wrap: impl FnOnce(Llama<Cpu>) -> M) -> Engine {
    let (config, capacity) =
        (shapes::config(shapes::TINY).unwrap(), Capacity { blocks: 12, step_tokens: 24, sequences: 6 });
    let cpu = Options { threads: 1.try_into().ok(), ..Options::default() }.cpu().unwrap();
    let layout = Layout { step_tokens: capacity.step_tokens, sequences: capacity.sequences, fp8: false };
    let model =
        Llama::load(cpu, &config, Weights::random(Dtype::Bf16), layout, |_| Ok(capacity.blocks)).unwrap();
    let limits =
        Limits { vocabulary: config.vocabulary, context: 192, kv_tokens: 192, running: 6, sequences: 100 };
    Engine::start(wrap(model), capacity, limits).unwrap()
}

/// Jobs that share prefixes, outrun their readers, fill the context, and end in every way.
fn outputs(engine: &Engine) -> Vec<Vec<Output>> {
    let job = |i: usize| Job {
        prompt: (0..1 + i * 7 % 50).map(|position| (position / 20 * i) as u32).collect(),
        max_tokens: [0, 1, 2, 40, 999][i % 5],
        min_tokens: i % 4 * 3,
        stop_tokens: if i.is_multiple_of(2) { (0..200).collect() } else { Vec::new() },
        banned_tokens: Vec::new(),
        sampler: Sampler { temperature: 1.0, presence_penalty: f32::from(i % 10 == 3), ..Sampler::GREEDY },
        seed: i as u64,
        logprobs: Some(1),
        score_prompt: i % 7 == 6,
        cache_salt: String::new(),
    };
    let running: Vec<_> = (0..30).map(|i| engine.submit(job(i)).unwrap()).collect();
    let read = |mut outputs: crate::Outputs| {
        let mut all = Vec::new();
        while !matches!(all.last(), Some(Output::Ended(_))) {
            all.push(match outputs.wait() {
                Output::Prefilled { scores, .. } => Output::Prefilled { cached_tokens: 0, scores },
                other => other,
            });
        }
        all
    };
    running.into_iter().map(read).collect()
}

#[test]
fn planning_a_step_while_the_last_one_runs_changes_no_output() {
    let carried = Arc::<AtomicUsize>::default();
    let ahead = start(|model| Ahead { model, started: VecDeque::new(), carried: carried.clone() });
    assert_eq!(outputs(&ahead), outputs(&start(|model| model)));
    let load = ahead.current_load().unwrap();
    assert!(carried.load(Ordering::Relaxed) > 100 && load.preemptions > 0 && load.kv_tokens == 0, "{load:?}");
}
