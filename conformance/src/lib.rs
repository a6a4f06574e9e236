//! A black-box test, comparison and benchmark of any OpenAI-style server.

mod args;
mod bench;
mod checks;
mod cli;
mod diff;
mod output;
mod probe;
mod schema;
mod suite;
#[cfg(test)]
mod tests;
mod wire;
mod workload;

use std::ffi::OsString;
use std::io::Write;
use std::sync::Arc;

/// Runs a command line, given without the program's name, and returns its exit code.
///
/// It blocks, on a runtime of its own: from async code, call it through `spawn_blocking`.
pub fn run(
    args: impl IntoIterator<Item = impl Into<OsString>>,
    out: &mut dyn Write,
    errors: &mut dyn Write,
) -> u8 {
    let connector: &crate::args::Connector =
        &|root, keep_alive| Ok(Arc::new(wire::Http::new(root, keep_alive)?));
    match tokio::runtime::Runtime::new() {
        Ok(runtime) => runtime.block_on(cli::run(args, connector, out, errors)),
        Err(error) => cli::give_up(&error.into(), errors),
    }
}
