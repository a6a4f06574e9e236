//! Checks how the admission queue hands out slots.

use futures::FutureExt;

use super::*;
use crate::pool::tests::endpoint;

#[test]
fn under_random_traffic_no_slot_is_overbooked_idle_or_leaked() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (queue, endpoints) =
            (Arc::<AdmissionQueue>::default(), [1, 2, 5].map(|slots| (endpoint(slots), slots)));
        queue.configure(1, 2000);
        let (mut held, mut tickets) =
            (Vec::<SlotPermit>::new(), Vec::<(QueueTicket, Vec<WeightedEndpoint>)>::new());
        for arrival in 0..500 {
            match rng.u8(0..8) {
                0..4 => {
                    let able = endpoints.iter().skip(rng.usize(0..3)).take(rng.usize(1..4));
                    let candidate = |(endpoint, _): &(Arc<Endpoint>, _)| WeightedEndpoint {
                        endpoint: endpoint.clone(),
                        weight: 1.0,
                        prefix_match: Default::default(),
                    };
                    let candidates = Vec::from_iter(able.map(candidate));
                    let request = SlotRequest {
                        tenant: rng.u8(0..3).to_string().into(),
                        key: rng.u8(0..3).to_string().into(),
                        arrival,
                        candidates: candidates.clone(),
                        balancer: Arc::default(),
                        sequences: rng.usize(1..4),
                        prompt_tokens: 10,
                        bytes: rng.usize(1..300),
                        was_admitted: false,
                        is_running: false,
                        is_brief: false,
                    };
                    match queue.acquire(request).unwrap() {
                        Admission::Now(slot) => held.push(slot),
                        Admission::Later(ticket) => tickets.push((ticket, candidates)),
                    }
                }
                4 | 5 if !held.is_empty() => drop(held.swap_remove(rng.usize(..held.len()))),
                6 if !tickets.is_empty() => drop(tickets.swap_remove(rng.usize(..tickets.len()))),
                _ => held.last_mut().into_iter().for_each(|slot| slot.keep(1)),
            }
            // Some are dropped with a slot that they never looked at.
            if rng.bool() {
                tickets.retain_mut(|(ticket, _)| {
                    ticket.slot().now_or_never().map(|slot| held.extend(slot)).is_none()
                });
                assert!(tickets.iter().flat_map(|(_, able)| able).all(|one| one.endpoint.free_slots() == 0));
            }
            assert!(endpoints.iter().all(|(endpoint, slots)| endpoint.in_flight() <= *slots));
            assert!(lock(&queue.state).bytes <= 2000);
        }
        drop((held, tickets));
        assert!(endpoints.iter().all(|(endpoint, _)| endpoint.in_flight() + endpoint.queued() == 0));
        assert_eq!(lock(&queue.state).bytes, 0);
    }
}
