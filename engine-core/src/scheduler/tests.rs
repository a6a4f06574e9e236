use std::hash::{DefaultHasher, Hash, Hasher};

use super::*;

/// A request in a simulation whose "KV" for a position is a hash of the tenant and all tokens so far.
#[derive(Default)]
struct Simulated {
    tenant: u8,
    length: usize,
    /// The next position that must yield logits.
    next_logits: usize,
    done: bool,
}

struct Simulation {
    scheduler: Scheduler<Simulated>,
    pool: Vec<[u64; BLOCK_TOKENS]>,
    plan: Plan,
}

fn kv(tenant: u8, tokens: &[u32]) -> impl Iterator<Item = u64> {
    let mut hasher = DefaultHasher::new();
    tokens.iter().map(move |token| {
        (tenant, token).hash(&mut hasher);
        hasher.finish()
    })
}

impl Simulation {
    fn new(blocks: usize, step_tokens: usize, sequences: usize) -> Self {
        let scheduler = Scheduler::new(Capacity { blocks, step_tokens, sequences, draft: 0 });
        Self { scheduler, pool: vec![[0; BLOCK_TOKENS]; blocks], plan: Plan::default() }
    }

    fn add(&mut self, tenant: u8, prompt: Vec<u32>, new: usize, scored: bool) {
        let next_logits = if scored { 0 } else { prompt.len() - 1 };
        let state = Simulated { tenant, length: prompt.len() + new, next_logits, done: false };
        self.scheduler.add(prompt, next_logits, [tenant; 32], state);
    }

    /// Runs a step, checks that every sequence would read its own KV, and returns the tokens computed.
    fn step(&mut self) -> usize {
        self.scheduler.plan(&mut self.plan);
        let (Plan { batch, shares }, capacity) = (&self.plan, self.scheduler.capacity);
        assert!(batch.tokens.len() <= capacity.step_tokens && batch.wanted.len() <= capacity.sequences);
        for check in [false, true] {
            for (share, span) in shares.iter().zip(&batch.spans) {
                let slot = &self.scheduler.slots[share.slot];
                assert!(!slot.paused && !span.rows.is_empty());
                assert_eq!(batch.tokens[span.rows.clone()], slot.tokens[span.position..share.wanted.end]);
                for (position, value) in kv(slot.state.tenant, &slot.tokens[..share.wanted.end]).enumerate() {
                    let block = batch.blocks[span.table + position / BLOCK_TOKENS];
                    let cell = &mut self.pool[block as usize][position % BLOCK_TOKENS];
                    if check {
                        assert_eq!(*cell, value, "position {position} holds another sequence's KV");
                    } else if position >= span.position {
                        *cell = value;
                    }
                }
            }
        }
        self.scheduler.commit(&self.plan);
        for share in shares {
            let slot = &mut self.scheduler.slots[share.slot];
            for position in share.wanted.clone() {
                assert_eq!(position, slot.state.next_logits, "logits were lost or repeated");
                slot.state.next_logits += 1;
            }
            if share.wanted.end == slot.tokens.len() {
                slot.push(slot.tokens[share.wanted.end - 1] % 2);
                slot.state.done = slot.tokens.len() == slot.state.length;
            }
        }
        self.scheduler.remove(|state| state.done).for_each(drop);
        batch.tokens.len()
    }

    fn finish(&mut self) -> usize {
        let mut computed = 0;
        while !self.scheduler.slots.is_empty() {
            let step = self.step();
            assert!(step > 0, "the scheduler is stuck");
            computed += step;
        }
        assert_eq!(self.scheduler.blocks_in_use(), 0);
        computed
    }
}

#[test]
fn random_traffic_always_reads_its_own_kv_and_drains() {
    let mut preemptions = 0;
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let blocks = rng.usize(2..12);
        let mut simulation = Simulation::new(blocks, rng.usize(1..50), rng.usize(1..6));
        for _ in 0..100 {
            let slots = &mut simulation.scheduler.slots;
            let anyone = rng.usize(0..slots.len().max(1));
            match (rng.u8(0..12), slots.get_mut(anyone)) {
                (0, Some(slot)) => slot.state.done = true,
                (1 | 2, Some(slot)) => slot.paused = !slot.paused,
                (3 | 4, _) => {
                    // Mostly zeros, so that prefixes are often shared.
                    let length = rng.usize(2..=blocks * BLOCK_TOKENS);
                    let prompt: Vec<u32> =
                        (0..rng.usize(1..length)).map(|_| u32::from(rng.u8(..) < 6)).collect();
                    let new = length - prompt.len();
                    simulation.add(rng.u8(0..2), prompt, new, rng.u8(..) < 40);
                }
                _ => {}
            }
            simulation.scheduler.remove(|state| state.done).for_each(drop);
            let someone_is_ready = simulation.scheduler.slots.iter().any(|slot| !slot.paused);
            assert_eq!(simulation.step() > 0, someone_is_ready, "seed {seed}");
        }
        simulation.scheduler.slots.iter_mut().for_each(|slot| slot.paused = false);
        simulation.finish();
        preemptions += simulation.scheduler.preemptions;
    }
    assert!(preemptions > 100, "the traffic hardly tested preemption");
}

#[test]
fn simultaneous_copies_of_a_prompt_compute_it_once() {
    let mut simulation = Simulation::new(100, 512, 8);
    (0..3).for_each(|_| simulation.add(0, vec![7; 4 * BLOCK_TOKENS + 1], 1, false));
    assert_eq!(simulation.finish(), 4 * BLOCK_TOKENS + 3);
}

#[test]
fn the_least_recently_used_prefix_is_evicted() {
    let mut simulation = Simulation::new(3, 512, 8);
    let computed = [1, 2, 1, 3, 1, 2].map(|token| {
        simulation.add(0, vec![token; BLOCK_TOKENS + 1], 1, false);
        simulation.finish()
    });
    assert_eq!(computed, [17, 17, 1, 17, 1, 17]);
}

#[test]
fn a_long_prompt_does_not_stop_others_decoding() {
    let mut simulation = Simulation::new(100, 32, 8);
    simulation.add(0, vec![1], 50, false);
    simulation.add(0, vec![2; 200], 1, false);
    for _ in 0..6 {
        simulation.step();
        assert_eq!(
            simulation.plan.batch.spans.iter().map(|span| span.rows.len()).collect::<Vec<_>>(),
            [1, 31]
        );
    }
}
