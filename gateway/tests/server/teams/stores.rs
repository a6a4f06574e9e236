//! The default store: where it is, and what becomes of it when the server stops.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;

use super::*;
use crate::startup::assert_fails;

const TENANT: &str = "tenants.a = { keys = ['key-a'], tokens_per_day = 1_000_000 }";

#[test]
fn a_clean_stop_loses_nothing_even_of_a_stream_that_it_cuts() {
    let site = Site::new(TENANT);
    let server = site.serve();
    let _open = server.stalled("key-a", 7);
    server.ask("key-a", 3, json!({})).ok();
    assert!(server.stop("-INT").success());
    // The one file is whole without its log.
    drop(fs::remove_file(site.folder.path().join("roundhouse.db-wal")));
    assert_eq!(site.totals(), [2, 20, 10]);
    assert_eq!(
        site.rows("usage --requests").iter().filter(|record| record["outcome"] == "cancelled").count(),
        1
    );
}

#[test]
fn after_a_kill_under_load_the_store_opens_and_has_what_open_streams_had_used() {
    let site = Site::new(&format!("{TENANT}\ntenants.b = {{ keys = ['key-b'], tokens_per_day = 100 }}"));
    let server = site.serve();
    let _open = server.stalled("key-b", 30);
    let mut written = 0;
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                // Until the server is gone.
                let (body, agent) = (
                    engine::body(5, Ending::Stops).to_string(),
                    ureq::Agent::config_builder().proxy(None).build().new_agent(),
                );
                let url = format!("http://{}/v1/completions", server.address);
                while agent.post(&url).header("x-api-key", "key-a").send(&body).is_ok() {}
            });
        }
        eventually("there is usage", || {
            written = site.totals()[0];
            written > 50 && site.rows("usage --tenant b").iter().any(|sums| sums["output_tokens"] == 30)
        });
        server.signal("-KILL");
    });
    drop(server);
    let records = site.rows("usage --requests --limit 500000");
    let output = records.iter().map(|record| record["output_tokens"].as_u64().unwrap()).sum();
    let [requests, _, total] = site.totals();
    assert!(requests >= written);
    assert_eq!((requests, total), (records.len() as u64, output));
    assert_eq!(site.rows("usage --requests --tenant b")[0]["outcome"], "unfinished");
    assert_eq!(site.serve().rest("key-b"), 60);
}

#[test]
fn a_corrupt_store_stops_the_start() {
    let site = Site::new(TENANT);
    fs::write(site.folder.path().join("roundhouse.db"), [7; 5000]).unwrap();
    assert_fails(
        &mut site.command("serve --config roundhouse.toml --listen 127.0.0.1:0"),
        "roundhouse.db: it was left as it is",
    );
}

#[test]
fn a_config_without_a_store_is_served_from_a_read_only_folder_only_if_it_has_no_tenants() {
    let site = Site::new(TENANT);
    let folder = site.folder.path();
    let serve = || {
        let mut command = site.command("serve --config roundhouse.toml");
        // Nothing is read-only to root. Another user may not reach the build, but can run an open file.
        if folder.metadata().unwrap().uid() == 0 {
            command = Command::new("/proc/self/fd/0");
            command.stdin(fs::File::open(env!("CARGO_BIN_EXE_roundhouse")).unwrap());
            command.args(["serve", "--config", "roundhouse.toml"]).current_dir(folder).uid(65534).gid(65534);
        }
        command
    };
    fs::set_permissions(folder, Permissions::from_mode(0o555)).unwrap();
    site.configure("tenants.a.keys = ['key-a']");
    assert_fails(serve().args(["--listen", "127.0.0.1:0"]), "tenants need a `store`");
    site.configure("");
    let server = Server::spawn(serve(), tempfile::tempdir().unwrap());
    fs::set_permissions(folder, Permissions::from_mode(0o755)).unwrap();
    server.ask("key-a", 1, json!({})).ok();
    assert!(server.log().contains("only in memory") && !folder.join("roundhouse.db").exists());
    assert_eq!(server.admin("/admin/usage").json()["data"][0]["requests"], 1);
}

#[test]
fn serving_one_model_leaves_no_file() {
    let site = Site::new("");
    let server = Server::spawn(site.command("serve tiny --name m --threads 1"), tempfile::tempdir().unwrap());
    server.complete(json!({})).ok();
    assert_eq!(server.get("/admin/usage").json()["data"][0]["requests"], 1);
    assert_eq!(fs::read_dir(&site.folder).unwrap().count(), 2);
}
