//! Drives the scheduler without a model, to check what must hold under any traffic.

mod second_tier;

use std::hash::{DefaultHasher, Hash, Hasher};

use roundhouse_kernels::Span;

use super::*;

/// A request in a simulation whose "KV" for a position is a hash of the tenant and all tokens so far.
#[derive(Default)]
struct Simulated {
    tenant: u8,
    length: usize,
    /// The next position that must yield logits.
    next_logits: usize,
    done: bool,
    /// Where each is, and which of a few images it is.
    images: Vec<(Range<usize>, u8)>,
}

struct Simulation {
    scheduler: Scheduler<Simulated>,
    pool: Vec<[u64; BLOCK_TOKENS]>,
    /// The same for the layers with a sliding window.
    window_pool: Vec<[u64; BLOCK_TOKENS]>,
    /// A recurrent state is the "KV" of its last token.
    states: Vec<u64>,
    output: SchedulerOutput,
}

fn kv(request: &Simulated, tokens: &[u32]) -> impl Iterator<Item = u64> {
    let mut hasher = DefaultHasher::new();
    tokens.iter().enumerate().map(move |(position, token)| {
        let image = request.images.iter().find(|(positions, _)| positions.contains(&position));
        (request.tenant, token, image).hash(&mut hasher);
        hasher.finish()
    })
}

/// What the simulated model says after a position that has this KV.
fn next_token(kv: u64) -> u32 {
    u32::from(kv.is_multiple_of(8))
}

impl Simulation {
    fn new(blocks: usize, step_tokens: usize, sequences: usize) -> Self {
        Self::of(SchedulerConfig { blocks, step_tokens, sequences, ..SchedulerConfig::default() })
    }

    fn of(config: SchedulerConfig) -> Self {
        Self {
            scheduler: Scheduler::new(config),
            pool: vec![[0; BLOCK_TOKENS]; config.blocks],
            window_pool: vec![[0; BLOCK_TOKENS]; config.window_blocks],
            states: vec![0; config.states],
            output: SchedulerOutput::default(),
        }
    }

    fn add(&mut self, tenant: u8, prompt: Vec<u32>, new: usize, scored: bool) {
        self.add_with_images(tenant, prompt, new, scored, vec![]);
    }

    fn add_with_images(
        &mut self,
        tenant: u8,
        tokens: Vec<u32>,
        new: usize,
        scored: bool,
        images: Vec<(Range<usize>, u8)>,
    ) {
        let next_logits = if scored { 0 } else { tokens.len() - 1 };
        let spans =
            images.iter().map(|(positions, image)| ImageSpan::new(positions.clone(), [*image; 32])).collect();
        let state = Simulated { tenant, length: tokens.len() + new, next_logits, done: false, images };
        self.scheduler.add(Prompt { tokens, images: spans }, next_logits, [tenant; 32], [tenant; 32], state);
    }

    /// Gives some sequences a draft of zeros, which is right up to the model's first one.
    fn draft(&mut self, rng: &mut fastrand::Rng) {
        let most = self.scheduler.config.draft;
        for slot in &mut self.scheduler.slots {
            let room = (slot.state.length - slot.tokens.len() - 1).min(most);
            slot.draft = vec![0; if slot.backlog() == 1 { rng.usize(0..=room) } else { 0 }];
        }
    }

    /// Runs a step, checks that every sequence would read its own KV, and returns the tokens computed.
    fn step(&mut self) -> usize {
        loop {
            self.scheduler.schedule(&mut self.output);
            let Some(&stalled) = self.output.stalled.first() else { break };
            let slot = &mut self.scheduler.slots[stalled];
            let awaited = slot.awaited_image().unwrap();
            slot.images[awaited].is_encoded = true;
            if !self.output.scheduled.is_empty() {
                break;
            }
        }
        let (SchedulerOutput { batch, scheduled, .. }, capacity) = (&self.output, self.scheduler.config);
        assert!(
            batch.tokens.len() <= capacity.step_tokens + capacity.image_tokens
                && batch.logits_indices.len() <= capacity.logits()
        );
        assert!(
            scheduled.iter().map(|scheduled| scheduled.logits_positions.len()).sum::<usize>()
                <= capacity.sequences
        );
        let cell = |span: &Span, position: usize| {
            (batch.blocks[span.block_table_start + position / BLOCK_TOKENS] as usize, position % BLOCK_TOKENS)
        };
        for check in [false, true] {
            for (scheduled, span) in scheduled.iter().zip(&batch.spans) {
                let slot = &self.scheduler.slots[scheduled.slot];
                assert!(!slot.paused && !span.rows.is_empty());
                let end = span.position + span.rows.len();
                for image in slot
                    .images
                    .iter()
                    .filter(|it| it.positions.start < end && it.positions.end > span.position)
                {
                    assert!(image.is_encoded && (capacity.image_tokens == 0 || image.positions.end <= end));
                }
                let tokens =
                    [&slot.tokens[..scheduled.logits_positions.end], &slot.draft[..scheduled.drafted]]
                        .concat();
                assert_eq!(batch.tokens[span.rows.clone()], tokens[span.position..]);
                for (position, value) in kv(&slot.state, &tokens).enumerate() {
                    let (block, place) = cell(span, position);
                    if capacity.window.is_some_and(|window| position + window > span.position) {
                        let block = batch.window_blocks[span.block_table_start + position / BLOCK_TOKENS];
                        let stored = &mut self.window_pool[block as usize][place];
                        assert!(
                            !check || *stored == value,
                            "position {position} holds other KV in its window"
                        );
                        if position >= span.position {
                            *stored = value;
                        }
                    }
                    if capacity.states > 0 && !check {
                        assert_eq!(span.state.is_some(), span.position > 0);
                        if position + 1 == span.position {
                            assert_eq!(
                                self.states[span.state.unwrap() as usize],
                                value,
                                "the state is another's"
                            );
                        } else if let Some(row) = position.checked_sub(span.position)
                            && let Some(saved) = batch.saved_states[span.rows.start + row]
                        {
                            let readers = batch.spans.iter().filter(|other| other.state == Some(saved));
                            assert!(readers.into_iter().all(|reader| reader.rows == span.rows));
                            self.states[saved as usize] = value;
                        }
                    }
                    if check {
                        assert_eq!(self.pool[block][place], value, "position {position} holds other KV");
                    } else if position >= span.position {
                        self.pool[block][place] = value;
                    }
                }
            }
        }
        self.scheduler.commit(&self.output);
        for (scheduled, span) in scheduled.iter().zip(&batch.spans) {
            let draft = std::mem::take(&mut self.scheduler.slots[scheduled.slot].draft);
            for position in
                scheduled.logits_positions.start..scheduled.logits_positions.end + scheduled.drafted
            {
                let guess = position.checked_sub(scheduled.logits_positions.end).map(|index| draft[index]);
                if guess.is_some_and(|guess| !self.scheduler.confirm(scheduled.slot, position, guess)) {
                    continue;
                }
                let (slot, (block, place)) =
                    (&mut self.scheduler.slots[scheduled.slot], cell(span, position));
                assert_eq!(position, slot.state.next_logits, "logits were lost or repeated");
                slot.state.next_logits += 1;
                if position + 1 == slot.tokens.len() {
                    let own = kv(&slot.state, &slot.tokens).last();
                    assert_eq!(Some(self.pool[block][place]), own, "a token came of a wrong guess");
                    slot.push(next_token(self.pool[block][place]));
                    slot.state.done = slot.tokens.len() == slot.state.length;
                }
            }
        }
        self.scheduler.remove(|state| state.done).for_each(drop);
        batch.tokens.len()
    }

    fn finish(&mut self) -> usize {
        let mut num_computed_tokens = 0;
        while !self.scheduler.slots.is_empty() {
            let step = self.step();
            assert!(step > 0, "the scheduler is stuck");
            num_computed_tokens += step;
        }
        let Caches { blocks, windows, states, .. } = &self.scheduler.caches;
        assert_eq!(blocks.in_use(), 0);
        assert!(windows.iter().all(|windows| windows.pool.in_use() == 0));
        assert!(states.iter().all(|states| states.pool.in_use() == 0));
        num_computed_tokens
    }
}

#[test]
fn random_traffic_always_reads_its_own_kv_and_drains() {
    const LONGEST_IMAGE: usize = 30;
    let (mut preemptions, mut drafted, mut confirmed) = (0, 0, 0);
    for seed in 0..480 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let blocks = rng.usize(2..12);
        let step_tokens = rng.usize(1..50);
        let image_tokens = if seed % 5 == 0 { LONGEST_IMAGE } else { 0 };
        let window = (seed % 2 == 1).then(|| rng.usize(1..50));
        let mut simulation = Simulation::of(SchedulerConfig {
            blocks,
            window,
            window_blocks: window.map_or(0, |window| {
                blocks.min(most_window_blocks(window, step_tokens + image_tokens) + rng.usize(..3))
            }),
            states: if seed % 4 >= 2 { rng.usize(2..12) } else { 0 },
            step_tokens,
            image_tokens,
            sequences: rng.usize(1..6),
            draft: [0, 3, 20][seed as usize % 3],
            has_second_tier: false,
        });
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
                    if seed % 5 < 2 {
                        let spans = [3..3 + LONGEST_IMAGE, 40..48, 48..70]
                            .into_iter()
                            .filter(|it| it.end <= prompt.len());
                        let images = spans.map(|positions| (positions, rng.u8(..2))).collect();
                        simulation.add_with_images(rng.u8(0..3), prompt, new, false, images);
                    } else {
                        simulation.add(rng.u8(0..3), prompt, new, rng.u8(..) < 40);
                    }
                }
                _ => {}
            }
            simulation.scheduler.remove(|state| state.done).for_each(drop);
            simulation.draft(&mut rng);
            let someone_is_ready = simulation.scheduler.slots.iter().any(|slot| !slot.paused);
            assert_eq!(simulation.step() > 0, someone_is_ready, "seed {seed}");
        }
        simulation.scheduler.slots.iter_mut().for_each(|slot| slot.paused = false);
        simulation.finish();
        preemptions += simulation.scheduler.preemptions;
        drafted += simulation.scheduler.drafted;
        confirmed += simulation.scheduler.confirmed;
    }
    assert!(preemptions > 100, "the traffic hardly tested preemption");
    assert!(confirmed > 500 && drafted > confirmed + 500, "{confirmed} of {drafted} guesses were right");
}

#[test]
fn a_draft_takes_only_rows_that_no_known_token_wants() {
    let rows = |sequences, prompt| {
        let mut simulation = Simulation::new(100, 32, sequences);
        simulation.scheduler.config.draft = 8;
        simulation.add(0, vec![1], 50, false);
        simulation.step();
        (prompt > 0).then(|| simulation.add(0, vec![2; prompt], 1, false));
        simulation.scheduler.slots[0].draft = vec![0; 8];
        simulation.step();
        Vec::from_iter(simulation.output.batch.spans.iter().map(|span| span.rows.len()))
    };
    assert_eq!([rows(1, 0), rows(2, 6), rows(2, 200)], [vec![9], vec![4, 6], vec![1, 31]]);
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
    let num_computed_tokens = [1, 2, 1, 3, 1, 2].map(|token| {
        simulation.add(0, vec![token; BLOCK_TOKENS + 1], 1, false);
        simulation.finish()
    });
    assert_eq!(num_computed_tokens, [17, 17, 1, 17, 1, 17]);
}

#[test]
fn a_long_prompt_does_not_stop_others_decoding() {
    let mut simulation = Simulation::new(100, 32, 8);
    simulation.add(0, vec![1], 50, false);
    simulation.add(0, vec![2; 200], 1, false);
    for _ in 0..6 {
        simulation.step();
        assert_eq!(
            simulation.output.batch.spans.iter().map(|span| span.rows.len()).collect::<Vec<_>>(),
            [1, 31]
        );
    }
}

impl Simulation {
    /// Runs a step, and returns the tokens that it computed for each of three tenants.
    fn step_by_tenant(&mut self) -> [usize; 3] {
        let tenants = Vec::from_iter(self.scheduler.slots.iter().map(|slot| usize::from(slot.state.tenant)));
        self.step();
        let mut tokens = [0; 3];
        for (scheduled, span) in self.output.scheduled.iter().zip(&self.output.batch.spans) {
            tokens[tenants[scheduled.slot]] += span.rows.len();
        }
        tokens
    }
}

#[test]
fn a_short_prompt_overtakes_another_tenants_long_ones_and_its_reply_keeps_its_pace() {
    let mut simulation = Simulation::new(1000, 256, 64);
    (0..12).for_each(|prompt| simulation.add(0, vec![prompt; 400], 1, false));
    simulation.step();
    simulation.add(1, vec![1; 3], 5, false);
    let steps = [(); 7].map(|()| simulation.step_by_tenant());
    let beside_reply = [32, 1, 0];
    assert_eq!(steps[..2], [[256, 0, 0], [253, 3, 0]]);
    assert_eq!(steps[2..], [beside_reply, beside_reply, beside_reply, beside_reply, [256, 0, 0]]);
}

#[test]
fn tenants_get_equal_shares_of_prompt_tokens_whatever_their_number_of_sequences() {
    let mut simulation = Simulation::new(1000, 64, 64);
    (0..20).for_each(|prompt| simulation.add(0, vec![prompt; 300], 1, false));
    // What it gets while it is alone is not held against it.
    for _ in 0..10 {
        simulation.step();
    }
    simulation.add(1, vec![1; 3000], 1, false);
    let steps = [(); 40].map(|()| simulation.step_by_tenant());
    let [first, second] = [0, 1].map(|tenant| steps.iter().map(|tokens| tokens[tenant]).sum::<usize>());
    assert!(first.abs_diff(second) <= 2 * 64, "{first} and {second}");
}

#[test]
fn the_tenant_that_holds_the_most_blocks_gives_them_up_first() {
    let mut simulation = Simulation::new(4, 256, 8);
    (0..3).for_each(|prompt| simulation.add(0, vec![prompt; BLOCK_TOKENS - 2], 9, false));
    simulation.add(1, vec![1; BLOCK_TOKENS - 2], 9, false);
    simulation.step();
    assert!((0..8).all(|_| simulation.step_by_tenant()[1] == 1));
    assert!(simulation.scheduler.preemptions > 0);
}

#[test]
fn a_stream_of_small_requests_cannot_starve_a_prompt_that_waits_for_blocks() {
    let mut simulation = Simulation::new(8, 256, 8);
    simulation.add(1, vec![1], 4, false);
    simulation.step();
    simulation.add(0, vec![2; 8 * BLOCK_TOKENS - 1], 1, false);
    let is_served = (0..20).any(|round| {
        simulation.add(1 + round % 2, vec![3], 4, false);
        simulation.step_by_tenant()[0] > 0
    });
    assert!(is_served);
}

#[test]
fn a_long_sequence_touches_only_a_few_windows_worth_of_blocks_and_a_few_states() {
    let config = SchedulerConfig { blocks: 200, step_tokens: 32, sequences: 4, ..SchedulerConfig::default() };
    let mut simulation =
        Simulation::of(SchedulerConfig { window: Some(64), window_blocks: 200, states: 50, ..config });
    simulation.add(0, Vec::from_iter(0..2000), 500, false);
    simulation.finish();
    let touched = simulation.window_pool.iter().filter(|block| block[0] != 0).count();
    // The window with the next step, and the window at the end of the prompt.
    assert!(touched <= most_window_blocks(64, 32) + 4, "{touched} blocks");
    assert_eq!(simulation.states.iter().filter(|state| **state != 0).count(), 4);
}

#[test]
fn a_crowd_behind_one_prefix_computes_it_twice_where_there_are_recurrent_states() {
    let config =
        SchedulerConfig { blocks: 400, step_tokens: 64, sequences: 20, ..SchedulerConfig::default() };
    let mut simulation = Simulation::of(SchedulerConfig { states: 80, ..config });
    (0..20).for_each(|own| simulation.add(0, [vec![99; 160], vec![own; 40]].concat(), 1, false));
    assert_eq!(simulation.finish(), 2 * 160 + 20 * 40);
}

#[test]
fn a_long_prompt_does_not_yield_its_window_to_a_tenant_whose_replies_hold_more() {
    let config =
        SchedulerConfig { blocks: 400, step_tokens: 32, sequences: 16, ..SchedulerConfig::default() };
    let mut simulation = Simulation::of(SchedulerConfig { window: Some(32), window_blocks: 16, ..config });
    simulation.add(0, Vec::from_iter(0..1000), 1, false);
    (0..10).for_each(|own| simulation.add(1, vec![own; 3], 60, false));
    let mut computed = 0;
    while simulation.scheduler.slots.first().is_some_and(|slot| slot.state.tenant == 0) {
        computed += simulation.step_by_tenant()[0];
    }
    assert!(simulation.scheduler.preemptions > 0);
    assert_eq!(computed, 1000);
}

#[test]
fn a_block_that_is_computed_again_counts_as_newly_used() {
    let mut pool = blocks::BlockPool::new(3);
    let [old, other, new] = [(); 3].map(|()| pool.allocate().unwrap());
    for (id, hash) in [(old, [1; 32]), (other, [2; 32]), (new, [1; 32])] {
        pool.publish(id, hash);
        pool.release(&[id]);
    }
    assert_eq!([pool.allocate(), pool.allocate()], [Some(old), Some(other)]);
    assert_eq!(pool.find(&[[1; 32]]).next(), Some(new));
}
