//! The commands, run against a scripted server on a paused clock.

mod bench;
mod checks;
mod diff;
mod faults;
mod hop;
mod proxy;
mod real;
mod suite;
mod toy;

use std::sync::Arc;

use serde_json::Value;
use tempfile::TempDir;

use crate::cli;
use proxy::Proxy;

struct Ran {
    code: u8,
    out: String,
    errors: String,
    /// Null if none was written.
    json: Value,
    folder: TempDir,
}

impl Ran {
    fn file(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(name)).unwrap()
    }
}

/// Runs a command line in which `OLD` and `NEW` stand for the servers, `FILE` for a file that holds `file`,
/// and `./` for a scratch folder.
fn run_with(line: &str, servers: &[Proxy], file: &str) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("given"), file).unwrap();
    let key = if servers.is_empty() { String::new() } else { format!("--key {}", toy::KEYS[0]) };
    let line = format!("{line} --json ./out.json {key}").replace("FILE", "./given");
    let line = line.replace("OLD", "http://127.0.0.1:1").replace("NEW", "http://127.0.0.1:2");
    let args =
        line.split_whitespace().map(|word| word.replace("./", &format!("{}/", folder.path().display())));
    let servers = servers.to_vec();
    let connector: &crate::args::Connector =
        &move |root, _| Ok(Arc::new(servers[usize::from(root.to_string().ends_with('2'))].clone()));
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let (mut out, mut errors) = (Vec::new(), Vec::new());
    let code = runtime.block_on(cli::run(args, connector, &mut out, &mut errors));
    let json = std::fs::read(folder.path().join("out.json"))
        .map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap());
    let [out, errors] = [out, errors].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code, out, errors, json, folder }
}

fn run(line: &str, servers: &[Proxy]) -> Ran {
    run_with(line, servers, "")
}
