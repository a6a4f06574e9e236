//! Checks that waiting tenants are served in proportion to their weights.

use std::collections::VecDeque;

use super::lanes::LOOKAHEAD;
use super::*;

/// A request is its tenant's number, its size and its tab.
#[derive(Default)]
struct Simulation {
    queue: FairQueue<(usize, usize, VirtualTokenCounter)>,
    arrivals: u64,
}

impl Simulation {
    fn join(&mut self, tenant: usize, weight: u32, size: usize) {
        let name = tenant.to_string().into();
        let tab = self.queue.arrive(&name, weight.try_into().unwrap());
        self.arrivals += 1;
        self.queue.push(&name, &"".into(), self.arrivals, (tenant, size, tab));
    }

    fn serve(&mut self) -> (usize, usize) {
        let (tenant, size, tab) = self.queue.take(|_| Fit::Good).unwrap();
        tab.charge(size);
        (tenant, size)
    }
}

#[test]
fn busy_tenants_receive_tokens_by_weight_whatever_their_requests_are_like() {
    for seed in 0..50 {
        let (mut rng, mut simulation) = (fastrand::Rng::with_seed(seed), Simulation::default());
        let tenants = Vec::from_iter((0..rng.usize(2..6)).map(|_| (rng.u32(1..5), rng.usize(1..500))));
        for (tenant, (weight, largest)) in tenants.iter().enumerate() {
            (0..rng.usize(2..40)).for_each(|_| simulation.join(tenant, *weight, *largest));
        }
        let mut received = vec![0.0; tenants.len()];
        for _ in 0..2000 {
            let (tenant, size) = simulation.serve();
            let (weight, largest) = tenants[tenant];
            received[tenant] += size as f64 / f64::from(weight);
            simulation.join(tenant, weight, rng.usize(1..=largest));
            // The paper's bound: no two are further apart than one request.
            assert!(received.iter().all(|a| received.iter().all(|b| a - b < 510.0)), "{received:?}");
        }
    }
}

#[test]
fn a_newcomer_is_next_and_neither_idling_nor_using_idle_capacity_is_remembered() {
    let mut simulation = Simulation::default();
    simulation.join(1, 1, 1_000_000);
    simulation.serve();
    (0..100).for_each(|_| simulation.join(0, 1, 10));
    assert!((0..10).all(|_| simulation.serve().0 == 0));
    simulation.join(1, 1, 10);
    assert_eq!(simulation.serve().0, 1);

    (0..40).for_each(|_| simulation.join(2, 1, 10));
    assert_eq!((0..40).filter(|_| simulation.serve().0 == 2).count(), 20);
}

#[test]
fn a_better_fit_goes_first_but_starves_nobody_and_no_slot_stays_free() {
    let mut simulation = Simulation::default();
    let fit = |(_, size, _): &(usize, usize, VirtualTokenCounter)| [Fit::No, Fit::Poor, Fit::Good][*size];
    (0..2).for_each(|size| simulation.join(0, 1, size));
    let turns = (0..100).position(|_| {
        simulation.join(0, 1, 2);
        simulation.queue.take(fit).unwrap().1 == 1
    });
    assert_eq!(turns, Some(LOOKAHEAD));
    simulation.join(0, 1, 1);
    assert_eq!(
        [(); 3].map(|()| simulation.queue.take(fit).map(|request| request.1)),
        [Some(2), Some(1), None]
    );
}

#[test]
fn the_heaviest_tenants_newest_request_is_shed() {
    let mut simulation = Simulation::default();
    for (tenant, size) in [(0, 5), (0, 5), (1, 9), (0, 0)] {
        simulation.join(tenant, 1, size);
    }
    assert_eq!(simulation.queue.heaviest(|request| request.1), Some((10, "0".into(), 2)));
    simulation.queue.remove("0", 2);
    assert_eq!(simulation.queue.heaviest(|request| request.1), Some((9, "1".into(), 3)));
}

#[test]
fn a_tenants_keys_take_turns_however_many_requests_each_has_waiting() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut queue = FairQueue::default();
        let tenant = "a".into();
        let keys = rng.usize(2..6);
        // For each key: what it has waiting, and the turns that others have had since its own.
        let mut waiting = vec![VecDeque::new(); keys];
        let mut passed = vec![0; keys];
        for arrival in 0..1000 {
            let key = if rng.u8(0..4) == 0 { rng.usize(1..keys) } else { 0 };
            queue.push(&tenant, &key.to_string().into(), arrival, (key, arrival));
            waiting[key].push_back(arrival);
            if rng.bool() {
                let (served, arrival) = queue.take(|_| Fit::Good).unwrap();
                assert_eq!(waiting[served].pop_front(), Some(arrival));
                for key in 0..keys {
                    passed[key] = if key == served || waiting[key].is_empty() { 0 } else { passed[key] + 1 };
                    assert!(passed[key] < keys, "seed {seed}");
                }
            }
        }
        assert_eq!(queue.displaced_by("a", "1", |_| true), waiting[0].back().copied());
        assert_eq!(queue.displaced_by("a", "0", |_| true), None);
    }
}
