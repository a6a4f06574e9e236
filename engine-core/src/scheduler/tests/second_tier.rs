//! The same simulation, with a second tier that is slow, loses entries, and at times stops answering.

use std::collections::{HashMap, VecDeque};

use super::*;

#[derive(Default)]
struct Tier {
    entries: HashMap<(CacheKind, BlockHash), Vec<u64>>,
    lookups: VecDeque<Lookup>,
    reads: VecDeque<(u64, Entry)>,
    /// The entries that have been loaded, by kind, and those that could not be.
    loaded: [usize; 3],
    failed: usize,
}

impl Simulation {
    fn place(&mut self, kind: CacheKind, place: u32) -> &mut [u64] {
        match kind {
            CacheKind::Block => &mut self.pool[place as usize],
            CacheKind::Window => &mut self.window_pool[place as usize],
            CacheKind::State => &mut self.states[place as usize..][..1],
        }
    }

    fn add_with_lookup(&mut self, tenant: u8, prompt: Vec<u32>, new: usize) {
        self.add(tenant, prompt, new, false);
        self.scheduler.look_up_newest(1000);
    }
}

impl Tier {
    /// Saves what is offered, and answers up to so many lookups, and as many reads.
    fn exchange(&mut self, simulation: &mut Simulation, most: usize) {
        for entry in simulation.scheduler.take_offers() {
            if let Some(place) = simulation.scheduler.locate(entry) {
                self.entries.insert((entry.kind, entry.hash), simulation.place(entry.kind, place).to_vec());
            }
        }
        self.lookups.extend(std::iter::from_fn(|| simulation.scheduler.next_lookup()));
        self.reads.extend(std::iter::from_fn(|| simulation.scheduler.next_load()));
        for lookup in self.lookups.drain(..most.min(self.lookups.len())) {
            let hit = lookup.answer(|entry| self.entries.contains_key(&(entry.kind, entry.hash)));
            simulation.scheduler.finish_lookup(lookup.sequence, hit);
        }
        for (sequence, entry) in self.reads.drain(..most.min(self.reads.len())) {
            let Some(values) = self.entries.get(&(entry.kind, entry.hash)) else {
                self.failed += usize::from(!simulation.scheduler.fail_load(sequence, entry).is_empty());
                continue;
            };
            if let Some(place) = simulation.scheduler.finish_load(sequence, entry) {
                simulation.place(entry.kind, place).copy_from_slice(values);
                self.loaded[entry.kind as usize] += 1;
            }
        }
    }

    /// Returns the tokens that were computed.
    fn finish(&mut self, simulation: &mut Simulation) -> usize {
        let mut computed = 0;
        for _ in 0..10_000 {
            self.exchange(simulation, 2);
            if simulation.scheduler.slots.is_empty() {
                return computed + simulation.finish();
            }
            computed += simulation.step();
        }
        panic!("the scheduler is stuck");
    }
}

#[test]
fn random_traffic_reads_its_own_kv_whatever_the_second_tier_does() {
    let mut tier = Tier::default();
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let blocks = rng.usize(2..12);
        let step_tokens = rng.usize(1..50);
        let window = (seed % 2 == 1).then(|| rng.usize(1..50));
        let mut simulation = Simulation::of(SchedulerConfig {
            blocks,
            window,
            window_blocks: window.map_or(0, |window| blocks.min(most_window_blocks(window, step_tokens))),
            states: if seed % 4 >= 2 { rng.usize(2..8) } else { 0 },
            step_tokens,
            sequences: rng.usize(1..6),
            draft: 3,
            has_second_tier: true,
            ..SchedulerConfig::default()
        });
        // The entries stay, as they would over a restart.
        tier.lookups.clear();
        tier.reads.clear();
        for _ in 0..100 {
            let slots = &mut simulation.scheduler.slots;
            let anyone = rng.usize(0..slots.len().max(1));
            match (rng.u8(0..30), slots.get_mut(anyone)) {
                (0, Some(slot)) => slot.state.done = true,
                (1 | 2, Some(slot)) => slot.paused = !slot.paused,
                (3, _) => drop(simulation.scheduler.stop_waiting_for_tier()),
                (4..8, _) => {
                    if let Some((_, entry)) = tier.reads.back() {
                        tier.entries.remove(&(entry.kind, entry.hash));
                    }
                }
                (8..13, _) => {
                    let len = rng.usize(1..blocks * BLOCK_TOKENS);
                    let new = rng.usize(1..=20.min(blocks * BLOCK_TOKENS - len));
                    simulation.add_with_lookup(rng.u8(0..3), vec![rng.u32(..2); len], new);
                }
                _ => {}
            }
            simulation.scheduler.remove(|state| state.done).for_each(drop);
            tier.exchange(&mut simulation, rng.usize(..4));
            simulation.draft(&mut rng);
            simulation.step();
        }
        simulation.scheduler.slots.iter_mut().for_each(|slot| slot.paused = false);
        tier.finish(&mut simulation);
    }
    assert!(
        tier.loaded.iter().all(|loaded| *loaded > 200) && tier.failed > 50,
        "{:?} {}",
        tier.loaded,
        tier.failed
    );
}

#[test]
fn copies_of_a_stored_prompt_load_it_once_while_a_reply_goes_on() {
    let config = SchedulerConfig { blocks: 100, step_tokens: 64, sequences: 8, ..SchedulerConfig::default() };
    let start = || Simulation::of(SchedulerConfig { has_second_tier: true, ..config });
    let prompt = vec![7; 10 * BLOCK_TOKENS + 1];
    let mut tier = Tier::default();
    let mut before = start();
    before.add_with_lookup(0, prompt.clone(), 1);
    assert_eq!(tier.finish(&mut before), prompt.len());

    let mut after = start();
    after.add_with_lookup(1, vec![1], 5);
    (0..3).for_each(|_| after.add_with_lookup(0, prompt.clone(), 1));
    for _ in 0..5 {
        tier.exchange(&mut after, 1);
        assert_eq!(after.step_by_tenant(), [0, 1, 0]);
    }
    assert_eq!(tier.finish(&mut after), 3);
    assert_eq!(tier.loaded, [10, 0, 0]);
}
