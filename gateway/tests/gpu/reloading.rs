//! Reloads and upgrades, while the old engine holds its GPU's memory.

use roundhouse_testkit::{Server, eventually, kill};
use serde_json::json;

use crate::shim::{CUDA, Machine, config, log_after, reload};

const SMALL_POOL: &str = "kv_cache_tokens = 256";
const STAYS: &str = "the model has to stay on cuda:0";

/// The default pool leaves no room for a second engine on one of its GPUs.
fn machine() -> Machine {
    Machine::with(CUDA).set("SHIM_MEMORY_MIB", "1000,1000").set("SHIM_SHARED_BY", "ledger")
}

#[track_caller]
fn assert_has(log: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| log.contains(part)), "{log}");
}

/// What is logged until an upgrade has ended. The new process is then stopped.
fn upgrade(server: &Server) -> String {
    let log = log_after(server, "-USR2", ["stopping", "nothing was upgraded"]);
    if let Some((_, rest)) = log.split_once("taken over pid=") {
        assert!(kill("-KILL", rest.lines().next().unwrap()));
    }
    log
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_reload_or_upgrade_that_would_leave_the_gpu_fails_and_the_old_engine_goes_on() {
    let server = machine().serve_config(&config(&[("a", "")]));
    assert_has(&upgrade(&server), &["nothing was upgraded", STAYS, "MiB of GPU memory"]);

    std::os::unix::fs::symlink("m", server.folder.path().join("other")).unwrap();
    let changed = config(&[("a", "max_running = 8")]);
    let renamed = config(&[("b", "device = 'auto'")]);
    let replaced = renamed.replace("'m'", "'other'").replace("models.m", "models.other");
    for config in [changed, renamed, replaced] {
        assert_has(&reload(&server, &config), &["nothing was reloaded", STAYS, "MiB of GPU memory"]);
    }
    assert_eq!(server.complete(json!({"max_tokens": 2})).ok().backend(), "a");
    assert!(!server.log().contains("using the CPU"), "{}", server.log());

    assert_has(
        &reload(&server, &config(&[("a", "device = 'cpu'")])),
        &["reloaded the config", "using the CPU"],
    );
    eventually("the GPU is freed", || server.log().contains("closed device 0"));
    assert_has(&reload(&server, &config(&[("a", "")])), &["reloaded the config", "using cuda:0"]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn with_room_for_both_a_model_stays_on_its_gpu_until_another_is_named() {
    let on = |device: &str| config(&[("a", &format!("device = '{device}'\n{SMALL_POOL}"))]);
    let server = machine().serve_config(&on("cuda:0"));
    assert_has(&reload(&server, &on("cuda:1")), &["reloaded the config", "using cuda:1"]);
    eventually("the first GPU is freed", || server.log().contains("closed device 0"));
    assert_has(&reload(&server, &on("auto")), &["reloaded the config", "using cuda:1"]);
    assert_has(&upgrade(&server), &["taken over", "using cuda:1"]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_default_pool_that_is_sized_beside_the_old_engine_is_warned_of() {
    const WARNING: &str = "only the memory that the old engine left";
    let server = machine().serve_config(&config(&[("a", &format!("device = 'cuda'\n{SMALL_POOL}"))]));
    assert!(!server.log().contains(WARNING));
    assert_has(&reload(&server, &config(&[("a", "device = 'cuda'")])), &["reloaded the config", WARNING]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn a_model_that_auto_put_on_the_cpu_stays_there() {
    let server = machine().serve_config(&config(&[("a", "device = 'cuda'")]));
    let added = reload(&server, &config(&[("a", "device = 'cuda'"), ("b", "")]));
    assert_has(&added, &["reloaded the config", "chose the CPU"]);
    assert_has(
        &reload(&server, &config(&[("b", "threads = 1")])),
        &["reloaded the config", "stays on the CPU"],
    );
    assert_has(&upgrade(&server), &["taken over", "stays on the CPU"]);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn an_upgrade_from_a_version_that_lists_no_devices_does_not_fall_back_to_the_cpu() {
    // Such a version names an empty folder. This one is gone, so a process that has loaded ends.
    let successor = |machine: Machine| machine.set("ROUNDHOUSE_UPGRADE_FOLDER", "gone");
    let full = || successor(Machine::with(CUDA).set("SHIM_MEMORY_MIB", "20"));
    full().assert_refuses(&[], "does not say whether this model runs on cuda:0");
    full().assert_refuses(&["--device", "cpu"], "cannot make the socket");
    successor(Machine::with(&[])).assert_refuses(&[], "cannot make the socket");
}
