//! Which device is used, and what is said when one cannot be.

use roundhouse_testkit::Model;
use serde_json::json;

use crate::shim::{CUDA, HIP, Machine};

#[track_caller]
fn assert_auto_says(machine: Machine, parts: &[&str]) {
    let server = machine.serve(&[]);
    server.complete(json!({"max_tokens": 2})).ok();
    let log = server.log();
    assert!(parts.iter().all(|part| log.contains(part)), "{log}");
}

#[test]
fn without_a_gpu_auto_says_why_it_chose_the_cpu_and_a_named_gpu_is_an_error() {
    assert_auto_says(Machine::with(&[]), &["chose the CPU; cuda: ", "; hip: "]);
    Machine::with(&[]).assert_refuses(&["--device", "cuda"], "NVIDIA driver");
    Machine::with(&[]).assert_refuses(&["--device", "hip"], "ROCm");
    Machine::with(&[]).assert_refuses(&["--quantize", "fp8"], "Ada or Hopper");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn auto_takes_a_gpu_that_passes_its_self_test() {
    assert_auto_says(Machine::with(CUDA), &["cuda:0 has passed its self-test", "using cuda:0, Shim (sm_90"]);
    assert_auto_says(Machine::with(&HIP[..2]), &["hip:0 has passed its self-test", "no hipBLAS"]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn auto_leaves_a_gpu_that_computes_wrongly_or_cannot_take_the_model() {
    assert_auto_says(
        Machine::with(HIP).set("SHIM_WRONG", "products"),
        &["self-test failed: matmul", "chose the CPU"],
    );
    let machine = Machine::with(CUDA);
    Model::random().write(&machine.folder.path().join("m"));
    assert_auto_says(machine, &["multiple of 16", "chose the CPU"]);
}

#[test]
#[ignore = "needs a C++ compiler, and a machine without NVIDIA's or AMD's libraries"]
fn a_missing_library_is_named() {
    Machine::with(&CUDA[..1]).assert_refuses(&["--device", "cuda"], "libnvrtc.so");
    Machine::with(&CUDA[..2]).assert_refuses(&["--device", "cuda"], "libcublasLt.so");
    Machine::with(&HIP[..1]).assert_refuses(&["--device", "hip"], "libhiprtc.so");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_device_that_is_too_old_or_too_small_is_named() {
    let cuda = ["--device", "cuda"];
    for (name, value, cause) in [
        ("SHIM_ARCHITECTURE", "75", "compute capability is 7.5"),
        ("SHIM_DRIVER", "12040", "driver is too old"),
        ("SHIM_CUBLASLT", "110504", "cuBLASLt 11.5.4"),
        ("SHIM_MEMORY_MIB", "40", "MiB of GPU memory, with"),
        ("SHIM_MEMORY_MIB", "500", "a KV pool needs more"),
    ] {
        Machine::with(CUDA).set(name, value).assert_refuses(&cuda, cause);
    }
    Machine::with(CUDA)
        .assert_refuses(&["--device", "cuda", "--kv-cache-tokens", "9000000"], "kv_cache_tokens");
    Machine::with(CUDA)
        .set("SHIM_ARCHITECTURE", "86")
        .assert_refuses(&["--device", "cuda", "--quantize", "fp8"], "Ada");
    for old in ["gfx906", "gfx90c"] {
        Machine::with(HIP).set("SHIM_ARCHITECTURE", old).assert_refuses(&["--device", "hip"], old);
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn hipblas_is_left_alone_on_an_architecture_that_it_may_lack() {
    let server =
        Machine::with(HIP).set("SHIM_ARCHITECTURE", "gfx1036").set("SHIM_WRONG", "products").serve(&[]);
    assert!(
        ["passed its self-test", "no hipBLAS"].iter().all(|part| server.log().contains(part)),
        "{}",
        server.log()
    );
}

#[test]
#[ignore = "needs a C++ compiler"]
fn doctor_fails_for_a_broken_driver_but_not_for_one_without_a_gpu() {
    for (status, healthy) in [("100", true), ("803", false)] {
        let (succeeded, said) =
            Machine::with(&[CUDA, HIP].concat()).set("SHIM_INIT_STATUS", status).run(&["doctor"]);
        assert_eq!(
            (succeeded, said.matches("does not start").count()),
            (healthy, if healthy { 0 } else { 2 }),
            "{said}"
        );
    }
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_kv_pool_grows_with_the_free_memory() {
    let [small, large] = ["1000", "1100"].map(|mib| {
        Machine::with(CUDA)
            .set("SHIM_MEMORY_MIB", mib)
            .serve(&["--device", "cuda"])
            .metric("backend_kv_capacity_tokens", "")
    });
    // A token takes 1 KiB, and the pool 95% of what there is.
    assert!((large - small - 95.0 * 1024.0).abs() <= 16.0, "{small} and {large}");
    let shared = Machine::with(CUDA)
        .set("SHIM_MEMORY_MIB", "1000")
        .set("SHIM_INTEGRATED", "1")
        .serve(&["--device", "cuda"]);
    assert!(shared.metric("backend_kv_capacity_tokens", "") < 0.6 * small);
}
