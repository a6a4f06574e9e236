//! `doctor` and `bench`.

use crate::shim::{CUDA, HIP, Machine};

#[track_caller]
fn assert_prints(machine: Machine, arguments: &[&str], success: bool, parts: &[&str]) -> String {
    let (succeeded, said) = machine.run(arguments);
    assert!(succeeded == success && parts.iter().all(|part| said.contains(part)), "{said}");
    said
}

#[test]
fn without_a_gpu_doctor_checks_the_cpu() {
    assert_prints(
        Machine::with(&[]),
        &["doctor"],
        true,
        &["cpu: ", "ok     whole model", "cuda: none", "hip: none"],
    );
}

#[test]
#[ignore = "needs a C++ compiler"]
fn doctor_passes_at_warp_width_32_with_tensor_cores_and_without() {
    let parts = ["cuda 0: Shim", "Bf16, Portable", "F16, Default", "ok     whole model, made FP8"];
    let said = assert_prints(Machine::with(CUDA), &["doctor", "--quick"], true, &parts);
    assert_eq!(said.matches("    skipped ").count(), 3, "{said}");
}

#[test]
#[ignore = "needs a C++ compiler"]
fn doctor_passes_without_hoppers_instructions_and_with_little_shared_memory() {
    let ada = Machine::with(CUDA).set("SHIM_ARCHITECTURE", "89");
    assert_prints(
        ada,
        &["doctor", "--quick", "--device", "cuda"],
        true,
        &["(sm_89", "ok     matmul, block formats"],
    );
}

#[test]
#[ignore = "needs a C++ compiler"]
fn doctor_passes_at_warp_width_64() {
    assert_prints(Machine::with(HIP), &["doctor", "--quick"], true, &["hip 0: Shim (gfx942", "F16, Default"]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn doctor_fails_for_a_device_that_faults_or_cannot_be_opened() {
    assert_prints(
        Machine::with(HIP).set("SHIM_FAULT_AFTER", "3"),
        &["doctor", "--quick"],
        false,
        &["FAILED", "illegal memory access"],
    );
    assert_prints(
        Machine::with(CUDA).set("SHIM_ARCHITECTURE", "70"),
        &["doctor"],
        false,
        &["FAILED Shim is too old"],
    );
}

#[test]
fn doctor_checks_only_the_device_that_is_named_and_fails_if_it_is_absent() {
    let said =
        assert_prints(Machine::with(&[]), &["doctor", "--device", "cpu"], true, &["ok     whole model"]);
    assert!(!said.contains("cuda"), "{said}");
    let said = assert_prints(Machine::with(&[]), &["doctor", "--device", "cuda"], false, &["NVIDIA driver"]);
    assert!(!said.contains("cpu"), "{said}");
}

#[test]
fn bench_prints_each_step_beside_its_floor() {
    let said =
        assert_prints(Machine::with(&[]), &["bench", "tiny", "--threads", "1"], true, &["tiny on the CPU"]);
    assert_eq!(said.matches("tokens/s; floor").count(), 4, "{said}");
    assert_prints(Machine::with(&[]), &["bench", "huge"], false, &["llama-3.1-8b"]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn bench_details_a_gpus_kernels_and_its_steps_run_as_graphs() {
    let arguments = ["bench", "tiny", "--device", "cuda", "--quantize", "fp8", "--detail"];
    let parts = ["stream_8 416x144", "attend_wide", "as NoGraphs", "graphs replayed: "];
    let said = assert_prints(Machine::with(CUDA), &arguments, true, &parts);
    assert!(!said.contains("graphs replayed: 0"), "{said}");
}
