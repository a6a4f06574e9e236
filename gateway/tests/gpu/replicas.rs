//! Several GPUs in one process. The shim aborts if one's memory or handles are used with another.

use roundhouse_testkit::eventually;
use serde_json::json;

use crate::shim::{CUDA, HIP, Machine, config, reload, stop};

#[test]
#[ignore = "needs a C++ compiler"]
fn one_process_runs_a_replica_on_each_gpu_and_frees_each_on_its_own() {
    for (libraries, api) in [(CUDA, "cuda"), (HIP, "hip")] {
        let [first, second] = [0, 1].map(|index| format!("device = '{api}:{index}'"));
        let server = Machine::with(libraries)
            .set("SHIM_MEMORY_MIB", "1000,1100")
            .serve_config(&config(&[("a", &first), ("b", &second)]));
        // A token takes 1 KiB, and each pool 95% of what its own device has.
        let [a, b] = ["\"a\"", "\"b\""].map(|backend| server.metric("backend_kv_capacity_tokens", backend));
        assert!((b - a - 95.0 * 1024.0).abs() <= 16.0, "{a} and {b}");

        // The prompt goes through the matrix library, and the later steps through a graph.
        let chat = json!({"model": "m", "messages": [{"role": "user", "content": "x".repeat(30)}],
            "temperature": 0, "max_tokens": 5, "ignore_eos": true, "logprobs": true});
        let ask = |backend| server.post(&format!("/admin/backends/{backend}/chat"), chat.clone()).ok();
        let replies = std::thread::scope(|scope| {
            ["a", "b"].map(|backend| scope.spawn(move || ask(backend))).map(|thread| thread.join().unwrap())
        });
        assert_eq!(replies.each_ref().map(|reply| reply.backend()), ["a", "b"]);
        assert_eq!(replies[0].pieces(0), replies[1].pieces(0));

        reload(&server, &config(&[("a", &first)]));
        eventually("the second GPU is freed", || server.log().contains("closed device 1"));
        assert!(!server.log().contains("closed device 0"));
        ask("a");
        stop(server);
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_gpu_that_is_not_there_is_refused_with_those_that_are() {
    let two = |libraries| Machine::with(libraries).set("SHIM_MEMORY_MIB", "1000,1000");
    two(CUDA).assert_refuses(&["--device", "cuda:2"], "no device cuda:2; this machine has cuda:0, cuda:1");
    two(HIP).assert_refuses(&["--device", "hip:7"], "no device hip:7; this machine has hip:0, hip:1");
    two(CUDA).assert_refuses(&["--device", "cuda:x"], "such as cuda:1; not `cuda:x`");

    let machine = two(CUDA);
    std::fs::write(machine.folder.path().join("c.toml"), config(&[("a", "device = 'cuda:2'")])).unwrap();
    let (succeeded, said) = machine.run(&["check", "--config", "c.toml"]);
    assert!(!succeeded && said.contains("no device cuda:2"), "{said}");
}
