//! What `test` and `report` write, and how they exit.

use serde_json::json;

use super::proxy::Quirk;
use super::{Proxy, run, run_with};
use crate::wire::items;

/// Fails `chat.model` with words that would be markup, and that hold the key.
fn hostile() -> Proxy {
    Proxy::new(|h| h.put("/model", "<script>]]>&\u{1b}[2J\u{9b}\u{ffff} first-secret"))
}

#[test]
fn a_failure_shows_what_was_expected_what_came_and_a_curl_line() {
    let ran =
        run("test OLD/v1/ --only chat.model,chat.shape --html ./page.html --junit ./junit.xml", &[hostile()]);
    assert_eq!(ran.code, 1);
    assert_eq!(
        ran.json["summary"],
        json!({"passed": 1, "failed": 1, "known": 0, "unsupported": 0, "skipped": 0})
    );
    let curl =
        "curl -sSig 'http://127.0.0.1:1/v1/chat/completions' -H \"Authorization: Bearer $CONFORMANCE_KEY\"";
    for words in
        ["FAILED      chat.model (advice)", "expected: A reply names the model", "came:     \"<script>", curl]
    {
        assert!(ran.out.contains(words), "{}", ran.out);
    }
    let (page, junit) = (ran.file("page.html"), ran.file("junit.xml"));
    assert!(
        junit.contains("tests=\"2\" failures=\"1\"") && junit.contains("<failure type=\"advice\""),
        "{junit}"
    );
    for markup in [&page, &junit] {
        assert!(markup.contains("&lt;script&gt;") && !markup.contains("<script"), "{markup}");
    }
    for output in [&ran.out, &page, &junit, &ran.json.to_string()] {
        assert!(
            !output.contains("first-secret") && !output.contains(['\u{1b}', '\u{9b}', '\u{ffff}']),
            "{output}"
        );
    }
}

#[test]
fn a_known_failure_does_not_fail_the_run_however_its_file_was_saved() {
    for file in [
        "chat.model\nchat.shape",
        "# ours\rchat.model\rchat.shape",
        "\u{feff}# ours\r\n\r\n  Chat.Model  # a reason\r\nchat.sh*\r\n",
    ] {
        let ran =
            run_with("test OLD --only chat --known-failures FILE --junit ./junit.xml", &[hostile()], file);
        assert_eq!((ran.code, &ran.json["summary"]["known"]), (0, &json!(1)), "{}", ran.errors);
        assert!(ran.out.contains("Known failures that now pass: chat.shape\n"), "{}", ran.out);
        assert!(ran.file("junit.xml").contains("<skipped message=\"known failure: "));
    }
}

#[test]
fn filters_choose_by_name_group_pattern_and_level() {
    let ran = run(
        "test OLD --only models,usage.p* --skip *.unknown,models.shape --level required",
        &[Proxy::correct()],
    );
    let ids = Vec::from_iter(items(&ran.json["checks"]).iter().map(|check| &check["id"]));
    assert_eq!(ids, ["models.listed", "models.retrieve", "usage.prompt", "usage.prompt_list"]);
    assert_eq!(run("test --list", &[]).out.lines().count(), crate::checks::all().count());
}

#[test]
fn a_mistake_in_the_command_is_exit_2_before_any_request() {
    for (line, cause) in [
        ("test OLD --only stops", "`stops` matches no check"),
        ("test OLD --only stop --skip stop", "no check to run"),
        ("test OLD --known-failures FILE", "line 2: `nothing` matches no check"),
        ("test OLD --html ./absent/page.html", "cannot write"),
        ("test OLD --timeout 0", "give a number"),
        ("test localhost:8000", "must start with http://"),
        ("diff OLD OLD --workload FILE", "line 1: it is not JSON"),
        ("bench OLD --workload FILE", "line 1: it is not JSON"),
        ("bench OLD --sweep", "needs a limit"),
        ("bench OLD --prompt-tokens 9-3", "from low to high"),
        ("bench OLD --workload FILE --turns 2", "cannot be used with"),
    ] {
        let server = Proxy::correct();
        let ran = run_with(line, std::slice::from_ref(&server), "chat\nnothing");
        assert!(ran.code == 2 && ran.errors.contains(cause), "{line}: {}", ran.errors);
        assert!(server.history.lock().unwrap().requests.is_empty() && ran.json.is_null());
    }
}

#[test]
fn an_unknown_model_is_exit_2() {
    let ran = run("test OLD --model absent", &[Proxy::correct()]);
    assert!(ran.code == 2 && ran.errors.contains("does not serve the model `absent`"), "{}", ran.errors);
}

#[test]
fn a_silent_server_fails_that_check_alone() {
    let ran = run("test OLD --only chat --timeout 5", &[Proxy::new(|h| h.has("user").quirk(Quirk::Hangs))]);
    assert_eq!((ran.code, &ran.json["summary"]["failed"]), (1, &json!(1)));
    assert!(ran.out.contains("no whole reply within 5 s"), "{}", ran.out);
}

#[test]
fn a_server_that_dies_is_exit_2_and_the_results_so_far_are_kept() {
    let ran = run("test OLD --only chat", &[Proxy::new(|h| h.has("user").quirk(Quirk::Dies))]);
    assert!(ran.code == 2 && ran.errors.contains("stopped answering during chat.hints"), "{}", ran.errors);
    assert_eq!(
        ran.json["summary"],
        json!({"passed": 8, "failed": 1, "known": 0, "unsupported": 0, "skipped": 4})
    );
}

#[test]
fn a_rate_limit_is_waited_out() {
    let server = Proxy::new(|h| {
        h.has("model").only(|h| h.previous.raw != h.asked.raw).refuse(429).header("retry-after", "30")
    });
    assert_eq!(run("test OLD --only length", &[server]).json["summary"]["passed"], 10);
}

#[test]
fn a_report_sets_servers_side_by_side() {
    let first = run("test OLD --only chat --name first", &[Proxy::correct()]);
    let second = run("test OLD --only chat.model,models --name second", &[hostile()]);
    let line = format!("report {}/out.json FILE --html ./page.html", first.folder.path().display());
    let ran = run_with(&line, &[], &second.json.to_string());
    assert_eq!(
        (ran.code, &*ran.out),
        (0, "check       first   second\nchat.model  passed  failed\n"),
        "{}",
        ran.errors
    );
    assert!(ran.file("page.html").contains("<th>first<th>second"));
    assert!(run_with("report FILE", &[], "{}").errors.contains("not what `test --json` writes"));
}
