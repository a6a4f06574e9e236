//! Checks that limits and usage stay exact while many requests run at once.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::engine::PROMPT_TOKENS;
use super::*;

const CALLERS: usize = 16;

#[test]
fn after_hang_ups_engine_errors_and_reloads_the_ledger_is_exact_and_nothing_is_held() {
    mishaps_leave_exact_accounts("", 400);
}

#[test]
#[ignore = "takes a minute; .ci/stores runs it"]
fn so_it_is_after_ten_thousand_requests() {
    mishaps_leave_exact_accounts("", 10_000);
}

pub(super) fn mishaps_leave_exact_accounts(stores: &str, requests: usize) {
    let config = |slots: usize, tokens: u64| {
        format!(
            "{stores}\ntenants.a = {{ keys = ['key-a'], max_concurrent = {slots}, tokens_per_day = {tokens}, \
            cost_per_month = 9999, tokens_per_minute = 9_999_999, per_key.max_concurrent = {slots} }}"
        )
    };
    let site = Site::new(&config(999, 9_999_999));
    let (server, prompts) = (site.serve(), AtomicU64::new(0));
    at_once(CALLERS, |caller| {
        let mut rng = fastrand::Rng::with_seed(caller as u64);
        for turn in 0..requests / CALLERS {
            if caller == 0 && turn % 10 == 0 {
                site.configure(&config(rng.usize(900..999), rng.u64(9_000_000..9_999_999)));
                server.reload();
            }
            // A few replies outlast their first lease.
            let tokens = if rng.u8(0..50) == 0 { rng.u32(60..200) } else { rng.u32(1..5) };
            let (tokens, ending) = match rng.u8(0..20) {
                0 => (0, Ending::Refuses),
                1 => (0, Ending::Stalls),
                2 => (tokens, Ending::Breaks),
                3..9 => (tokens, Ending::Stalls),
                _ => (tokens, Ending::Stops),
            };
            let mut stream = server.stream("key-a", engine::body(tokens, ending));
            if ending == Ending::Stalls && tokens == 0 {
                // It leaves at any moment from here to the engine.
                std::thread::sleep(std::time::Duration::from_micros(rng.u64(0..20_000)));
            }
            assert!(stream.read(if ending == Ending::Stalls { tokens } else { u32::MAX }) >= tokens);
            prompts.fetch_add(u64::from(ending != Ending::Refuses) * PROMPT_TOKENS, SeqCst);
        }
    });
    eventually("nothing is held", || server.gauge("leases") + server.gauge("requests_in_flight") == 0.0);
    server.admin("/admin/usage").ok();
    let output = site.engine.tokens_sent();
    eventually("all is written", || site.totals()[0] as f64 == server.gauge("requests_total"));
    let [_, prompt, written_output] = site.totals();
    assert_eq!(written_output, output);
    // A caller that leaves while its prompt is on the way to the engine pays for it too.
    assert!((site.engine.prompt_tokens_read()..=prompts.into_inner()).contains(&prompt), "{prompt}");
    let records = site.rows("usage --requests --limit 20000 --from 2026-01-01");
    let sum = |column: &str| records.iter().map(|record| record[column].as_u64().unwrap()).sum::<u64>();
    assert_eq!([records.len() as u64, sum("prompt_tokens"), sum("output_tokens")], site.totals());
    assert_eq!(records.len() as f64, server.gauge("requests_total"));
    for outcome in ["done", "cancelled", "failed", "refused"] {
        assert!(records.iter().any(|record| record["outcome"] == outcome), "{outcome}");
    }

    // The one slot is free, and so is all of the budget that was not spent.
    site.configure(&config(1, prompt + output + 500));
    server.reload();
    assert_eq!(server.rest("key-a"), 500);
}
