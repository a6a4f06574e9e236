//! Runs the `conformance` binary as a user's script would.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

/// Runs a command in an empty folder, against a port that answers with `reply` and hangs up.
fn against(reply: &'static str, command: &[&str]) -> (Option<i32>, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let _ = socket.read(&mut [0; 4096]).and_then(|_| socket.write_all(reply.as_bytes()));
        }
    });
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_conformance"))
        .args(command.iter().map(|word| word.replace("URL", &url)))
        .env("CONFORMANCE_KEY", "secret-key")
        .current_dir(&folder)
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_server_that_is_unreachable_or_refuses_the_key_is_exit_2_with_the_cause() {
    let refusal = "HTTP/1.1 401 Unauthorized\r\ncontent-length: 17\r\n\r\nsecret-key is bad";
    for command in [&["test", "URL"][..], &["diff", "URL", "URL"], &["bench", "URL"]] {
        for (reply, cause) in [("", "cannot reach"), (refusal, "refuses the key: status 401: [key] is bad")] {
            let (code, errors) = against(reply, command);
            assert!(code == Some(2) && errors.contains(cause), "{code:?} {errors}");
        }
    }
}
