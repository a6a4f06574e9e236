//! Follows `docs/backup.md`, with the commands that it shows.

use super::*;
use crate::startup::assert_fails;

/// `section` is the guide's heading for this kind of store. It has one block that backs up, and one that restores.
pub(super) fn the_guide_is_followed(section: &str, stores: &str, url: &str) {
    let guide =
        include_str!("../../../../docs/backup.md").split_once(&format!("\n## {section}\n")).unwrap().1;
    let blocks = guide.split("\n## ").next().unwrap().split("```sh\n").skip(1);
    let [back_up, restore] = Vec::from_iter(blocks.map(|block| block.split("```").next().unwrap()))[..]
    else {
        panic!("{guide}")
    };
    let site = Site::new(&format!("{stores}tenants.a = {{}}"));
    let run = |script: &str| {
        let binary = std::path::PathBuf::from(site.command("").get_program());
        let path = format!("{}:{}", binary.parent().unwrap().display(), std::env::var("PATH").unwrap());
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(&site.folder)
            .env("PATH", path)
            .env("STORE_URL", url)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    };
    let server = site.serve();
    site.run("tenants create b --tokens-per-month 100 --label centre=7");
    let [_, key] = server.new_key(json!({"tenant": "b"}));
    let request = server.ask(&key, 20, json!({})).ok().header("x-request-id").unwrap().to_owned();
    let paths =
        ["tenants", "keys", "usage?by=label:centre,key,backend", "audit", &format!("requests/{request}")];
    let contents = |server: &Server| paths.map(|path| server.admin(&format!("/admin/{path}")).ok().text);
    let before = contents(&server);
    run(back_up);

    let [_, later] = server.new_key(json!({"tenant": "a"}));
    site.run("tenants remove b");
    // It is killed, so a SQLite store's log is left beside the file.
    drop(server);
    run(restore);
    let restored = site.serve();
    assert_eq!(contents(&restored), before);
    restored.ask(&later, 1, json!({})).error(401, "not accepted");
    assert_eq!(restored.rest(&key), 70);
    if section == "SQLite" {
        assert_fails(&mut site.command("backup backup.db"), "exists already");
    } else {
        assert_fails(&mut site.command("backup other.db"), "pg_dump");
    }
}

#[test]
fn a_sqlite_store_is_backed_up_while_in_use_and_restored() {
    the_guide_is_followed("SQLite", "", "");
}

#[test]
fn a_backup_migrates_nothing_and_makes_up_no_store() {
    let site = Site::new("tenants.a = {}");
    assert_fails(&mut site.command("backup backup.db"), "does not exist");
    let folder: &std::path::Path = site.folder.as_ref();
    let released = include_bytes!("../../../../policies/src/store/migrations/written-at-1.sqlite");
    std::fs::write(folder.join("roundhouse.db"), released).unwrap();
    site.run("backup backup.db");
    let copy = std::fs::read(folder.join("backup.db")).unwrap();
    let has_table = |name: &str| String::from_utf8_lossy(&copy).contains(name);
    assert!(has_table("roundhouse_keys") && !has_table("roundhouse_orders"));
}
