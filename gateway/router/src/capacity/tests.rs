//! Floods simulated engines, and compares the limit that is found with the best fixed one.

use std::collections::VecDeque;

use super::*;

const TICK_MS: u64 = 250;

/// An engine that runs `slots` sequences at once, and queues the rest in order. Times are ranges of milliseconds.
#[derive(Clone, Debug)]
struct Engine {
    slots: usize,
    to_first_token: std::ops::RangeInclusive<u64>,
    to_the_end: std::ops::RangeInclusive<u64>,
}

struct Outcome {
    finished: usize,
    /// The share of the time, after the first seconds, for which the engine had a queue of its own.
    time_with_queue: f64,
    longest_queue: usize,
}

/// `fixed` replaces the limit that is found.
fn flood(engine: &Engine, callers: usize, seconds: u64, fixed: Option<usize>) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(1);
    let start = Instant::now();
    let mut finder = CapacityFinder::new(if engine.slots > 256 { 256 } else { 8 }, start);
    let mut queue = VecDeque::new();
    // The ticket of each running sequence, when its first token comes, and when it ends.
    let mut running = Vec::<(u64, u64, u64)>::new();
    let mut outcome = Outcome { finished: 0, time_with_queue: 0.0, longest_queue: 0 };
    let settled_ms = 5000;
    for ms in 0..1000 * seconds {
        let now = start + Duration::from_millis(ms);
        let mut has_changed = ms % TICK_MS == 0;
        for (ticket, ..) in running.iter().filter(|(_, first, _)| *first == ms) {
            finder.began(now, *ticket);
            has_changed = true;
        }
        let ended = running.iter().filter(|(.., end)| *end == ms).count();
        if has_changed || ended > 0 {
            finder.update(now, running.len() + queue.len());
        }
        running.retain(|(.., end)| *end != ms);
        finder.ended(ended);
        outcome.finished += ended;
        while running.len() + queue.len() < fixed.unwrap_or(finder.limit()).min(callers) {
            let in_flight = running.len() + queue.len() + 1;
            queue.push_back(finder.sent(now, in_flight, false));
            finder.update(now, in_flight);
        }
        while running.len() < engine.slots
            && let Some(ticket) = queue.pop_front()
        {
            let first = ms + rng.u64(engine.to_first_token.clone());
            running.push((ticket, first, first + rng.u64(engine.to_the_end.clone())));
        }
        if ms >= settled_ms && !queue.is_empty() {
            outcome.time_with_queue += 1.0 / (1000 * seconds - settled_ms) as f64;
            outcome.longest_queue = outcome.longest_queue.max(queue.len());
        }
    }
    outcome
}

#[test]
fn an_engine_is_kept_as_busy_as_by_the_best_fixed_limit() {
    let engine = |slots, to_first_token, to_the_end| Engine { slots, to_first_token, to_the_end };
    for engine in [
        engine(1, 20..=20, 200..=200),
        engine(4, 20..=20, 880..=880),
        engine(4, 50..=600, 200..=2000),
        engine(4, 900..=900, 1..=1),
        engine(256, 20..=20, 1000..=1000),
        engine(256, 20..=200, 200..=4000),
        engine(256, 300..=300, 50..=50),
        // As a hosted API does, it answers after any time, and in any order.
        engine(500, 200..=2000, 500..=3000),
    ] {
        let seconds = if *engine.to_first_token.end() > 1000 { 80 } else { 40 };
        let found = flood(&engine, 2048, seconds, None).finished;
        let best = flood(&engine, 2048, seconds, Some(engine.slots)).finished;
        assert!(100 * found >= 95 * best, "{engine:?}: {found} of {best}");
    }
}

#[test]
fn an_engine_whose_replies_are_short_is_not_given_a_standing_queue() {
    let engine = Engine { slots: 4, to_first_token: 50..=55, to_the_end: 45..=55 };
    let outcome = flood(&engine, 100, 60, None);
    assert!(outcome.time_with_queue < 0.3, "{} {}", outcome.time_with_queue, outcome.longest_queue);
}

#[test]
fn hardly_anything_waits_inside_an_engine() {
    for (slots, callers, to_the_end) in [
        (1, 2048, 200..=200),
        (4, 2048, 880..=880),
        (4, 2048, 400..=1400),
        (256, 2048, 1000..=1000),
        // Too few to reach the next limit that would be tried.
        (256, 500, 1000..=1000),
        (10, 30, 400..=1400),
    ] {
        let engine = Engine { slots, to_first_token: 20..=20, to_the_end };
        let outcome = flood(&engine, callers, 60, None);
        assert!(outcome.time_with_queue < 0.2, "{engine:?}: {}", outcome.time_with_queue);
        assert!(outcome.longest_queue <= 3 + slots / 5, "{engine:?}: {}", outcome.longest_queue);
    }
}

#[test]
fn an_engine_that_says_nothing_gets_more_only_slowly() {
    let start = Instant::now();
    let mut finder = CapacityFinder::new(2, start);
    for in_flight in 1..=2 {
        finder.sent(start, in_flight, false);
    }
    finder.update(start + SILENCE / 2, 2);
    assert_eq!(finder.limit(), 2);
    finder.update(start + SILENCE, 2);
    assert_eq!(finder.limit(), 2 + SILENCE_STEP);
}

#[test]
fn a_queue_that_the_engine_reports_lowers_the_limit_to_what_it_runs() {
    let mut finder = CapacityFinder::new(8, Instant::now());
    finder.reported(Load { running: 3, waiting: 5, ..Load::default() }, 8);
    assert_eq!((finder.limit(), finder.has_found_it()), (3, true));
}
