//! Doing without graphs and early start, by choice or because a capture fails.

use roundhouse_testkit::Server;
use serde_json::json;

use crate::checkpoint::reported;
use crate::shim::{CUDA, HIP, Machine, config, count, stop};

/// The logprobs of enough decode steps for a graph to be replayed, and the server's whole log.
fn decode(server: Server) -> (Vec<f64>, String) {
    let logprobs = reported(&server.complete(json!({"max_tokens": 6, "ignore_eos": true, "logprobs": 0})));
    assert_eq!(logprobs.len(), 6);
    (logprobs, stop(server))
}

/// Whether graphs were used, and whether early start was.
fn techniques(log: &str) -> [bool; 2] {
    ["captures", "early launches"].map(|name| count(log, name) > 0)
}

#[test]
#[ignore = "needs a C++ compiler"]
fn graphs_and_early_start_are_switched_off_alone_or_together_and_the_results_stay() {
    let serve = |flags: &[&str]| decode(Machine::with(CUDA).serve(&[&["--device", "cuda"], flags].concat()));
    let (expected, log) = serve(&[]);
    assert_eq!(techniques(&log), [true, true]);
    for (flags, used) in [
        (&["--no-graphs"][..], [false, true]),
        (&["--no-early-start"], [true, false]),
        (&["--no-graphs", "--no-early-start"], [false, false]),
    ] {
        let (logprobs, log) = serve(flags);
        assert_eq!((&logprobs, techniques(&log)), (&expected, used), "{flags:?}");
    }
    for [graphs, early_start] in [[false, true], [true, false]] {
        let config =
            config(&[("a", &format!("device = 'cuda'\ngraphs = {graphs}\nearly_start = {early_start}"))]);
        assert_eq!(techniques(&decode(Machine::with(CUDA).serve_config(&config)).1), [graphs, early_start]);
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn bench_keeps_both_off_in_every_variant() {
    let (succeeded, said) = Machine::with(CUDA).run(&[
        "bench",
        "tiny",
        "--device",
        "cuda",
        "--no-graphs",
        "--no-early-start",
        "--detail",
    ]);
    assert!(succeeded && said.contains("as Portable") && !said.contains("as NoGraphs"), "{said}");
    assert_eq!(techniques(&said), [false, false]);
}

#[test]
fn the_cpu_says_that_the_switches_have_no_effect() {
    let log = Machine::with(&[]).serve(&["--no-graphs"]).log();
    assert!(log.contains("no effect on the CPU"), "{log}");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_failed_capture_is_warned_of_once_and_the_steps_go_on_as_plain_launches() {
    for (libraries, device) in [(CUDA, "cuda"), (HIP, "hip")] {
        let (expected, _) = decode(Machine::with(libraries).serve(&["--device", device]));
        for part in ["begin", "launch", "invalidate", "instantiate"] {
            let machine = Machine::with(libraries).set("SHIM_CAPTURE_FAILS", part);
            let (logprobs, log) = decode(machine.serve(&["--device", device]));
            assert_eq!(logprobs, expected, "{device}, {part}");
            assert_eq!(log.matches("cannot make a graph").count(), 1, "{log}");
            let counts = ["captures", "graphs replayed", "graphs left"].map(|name| count(&log, name));
            assert_eq!(counts, [1, 0, 0], "{device}, {part}");
        }
    }
}
