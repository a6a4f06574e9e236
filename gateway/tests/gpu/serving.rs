//! Requests that a GPU answers.

use roundhouse_testkit::{Server, eventually};
use serde_json::json;

use crate::checkpoint::{logprobs, reported, save_as_fp8, scores};
use crate::shim::{CUDA, HIP, Machine};

#[track_caller]
fn assert_close(got: &[f64], expected: &[f64], bound: f64) {
    let worst = got.iter().zip(expected).map(|(got, expected)| (got - expected).abs()).fold(0.0, f64::max);
    assert!(got.len() == expected.len() && worst <= bound, "the logprobs differ by {worst}");
}

/// The ids of a prompt and of what was sampled after it, with the logprobs of the latter. Only two
/// letters can be drawn, so the text shows the ids.
fn sampled(server: &Server, seed: usize) -> (Vec<usize>, Vec<f64>) {
    let mut ids = vec![65; 1 + 9 * seed];
    let reply = server
        .complete(json!({"prompt": ids, "seed": seed, "temperature": 2, "max_tokens": 20, "logprobs": 0,
        "logit_bias": {"97": 100, "98": 100}, "frequency_penalty": if seed == 3 { 1 } else { 0 }}));
    let text = reply.choice(0).0;
    assert!(text.len() == 20 && text.contains('a') && text.contains('b'), "{text}");
    ids.extend(text.bytes().map(usize::from));
    (ids, reported(&reply))
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_gpu_answers_as_the_cpu_does_from_a_small_pool() {
    let cpu = Machine::with(&[]).serve(&[]);
    for (libraries, device) in [(CUDA, "cuda"), (HIP, "hip")] {
        let gpu = Machine::with(libraries).serve(&["--device", device, "--kv-cache-tokens", "96"]);
        assert_close(&logprobs(&gpu, 90), &logprobs(&cpu, 90), 0.05);
        let gpu = &gpu;
        let replies = std::thread::scope(|scope| {
            [0, 1, 2, 3]
                .map(|seed| scope.spawn(move || sampled(gpu, seed)))
                .map(|thread| thread.join().unwrap())
        });
        for (ids, got) in replies {
            assert_close(&got, &scores(&cpu, &ids)[ids.len() - 21..], 0.05);
        }
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn fp8_weights_work_whether_saved_so_or_made_at_load() {
    let cpu = Machine::with(&[]).serve(&[]);
    let saved = Machine::with(CUDA);
    save_as_fp8(&saved.folder.path().join("m"), json!({"quant_method": "fp8"}));
    let saved = saved.serve(&["--device", "cuda"]);
    let made = Machine::with(CUDA).serve(&["--device", "cuda", "--quantize", "fp8"]);
    // In a short step only the weights are float8, and the saved ones are exact.
    assert_close(&logprobs(&saved, 20), &logprobs(&cpu, 20), 0.05);
    for server in [&saved, &made] {
        assert_close(&logprobs(server, 60), &logprobs(&cpu, 60), 0.3);
    }
    // Half the bytes of the layers leave room for more tokens.
    let room = |server: &Server| server.metric("backend_kv_capacity_tokens", "");
    assert!(room(&saved) > room(&Machine::with(CUDA).serve(&["--device", "cuda"])));
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_nan_fails_its_own_request_and_does_not_reach_the_prefix_before_it() {
    let mut model = crate::checkpoint::model();
    let (shape, embedding) = model.weights.tensors.get_mut("model.embed_tokens.weight").unwrap();
    embedding[7 * shape[1]] = f32::NAN;
    let machine = Machine::with(CUDA);
    model.write(&machine.folder.path().join("m"));
    let server = machine.serve(&["--device", "cuda"]);
    let ask = |last: u32| {
        server.complete(json!({"prompt": ([vec![65; 66], vec![last, 65]].concat()), "max_tokens": 1}))
    };
    ask(7).error(500, "not a number");
    assert_eq!(ask(66).ok().usage(), [68, 64, 1]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn after_a_fault_the_running_request_gets_an_error_and_health_fails() {
    let server = Machine::with(CUDA).set("SHIM_FAULT_AFTER", "200").serve(&["--device", "cuda"]);
    server.get("/health").ok();
    server.complete(json!({"max_tokens": 100, "ignore_eos": true})).error(500, "the engine has stopped");
    eventually("/health fails", || server.get("/health").status == 503);
    assert!(server.log().contains("illegal memory access"), "{}", server.log());
}
