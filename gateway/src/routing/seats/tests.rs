use futures::FutureExt;

use super::*;
use crate::routing::pool::tests::member;

#[test]
fn under_random_traffic_no_seat_is_overbooked_idle_or_leaked() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (seats, members) = (Arc::<Seats>::default(), [1, 2, 5].map(|seats| (member(seats), seats)));
        seats.configure(1, 2000, &[]);
        let (mut held, mut tickets) = (Vec::<Seat>::new(), Vec::<(Ticket, Vec<Candidate>)>::new());
        for arrival in 0..500 {
            match rng.u8(0..8) {
                0..4 => {
                    let able = members.iter().skip(rng.usize(0..3)).take(rng.usize(1..4));
                    let candidate = |(member, _): &(Arc<Member>, _)| Candidate {
                        member: member.clone(),
                        weight: 1.0,
                        seen: Default::default(),
                    };
                    let candidates = Vec::from_iter(able.map(candidate));
                    let want = Want {
                        tenant: rng.u8(0..3).to_string().into(),
                        arrival,
                        candidates: candidates.clone(),
                        balancer: Arc::default(),
                        sequences: rng.usize(1..4),
                        prompt_tokens: 10,
                        bytes: rng.usize(1..300),
                        is_admitted: false,
                    };
                    match seats.ask(want).unwrap() {
                        Answer::Now(seat) => held.push(seat),
                        Answer::Later(ticket) => tickets.push((ticket, candidates)),
                    }
                }
                4 | 5 if !held.is_empty() => drop(held.swap_remove(rng.usize(..held.len()))),
                6 if !tickets.is_empty() => drop(tickets.swap_remove(rng.usize(..tickets.len()))),
                _ => held.last_mut().into_iter().for_each(|seat| seat.keep(1)),
            }
            // Some are dropped with a seat that they never looked at.
            if rng.bool() {
                tickets.retain_mut(|(ticket, _)| {
                    ticket.seat().now_or_never().map(|seat| held.extend(seat)).is_none()
                });
                assert!(tickets.iter().flat_map(|(_, able)| able).all(|one| one.member.free_seats() == 0));
            }
            assert!(members.iter().all(|(member, seats)| member.seated() <= *seats));
            assert!(lock(&seats.state).bytes <= 2000);
        }
        drop((held, tickets));
        assert!(members.iter().all(|(member, _)| member.seated() + member.queued() == 0));
        assert_eq!(lock(&seats.state).bytes, 0);
    }
}
