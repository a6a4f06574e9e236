//! Parses the command line, runs the command, and turns its outcome into an exit code.

use std::ffi::OsString;
use std::io::Write;

use clap::Parser;

use crate::args::Connector;
use crate::output::{Terminal, plain};
use crate::{bench, diff, suite};

/// Tests, compares and measures any OpenAI-style server.
///
/// Exits 0 if all is well, 1 if it found a fault or a difference, and 2 if it could not run.
#[derive(Parser)]
#[command(name = "conformance", version)]
enum Command {
    /// Check what a server's parameters do, and the shape of its replies
    Test(suite::Args),
    /// Send the same requests to two servers, and tell how and why the replies differ
    Diff(diff::Args),
    /// Measure latency and throughput under load
    Bench(bench::Args),
    /// Set the JSON results of several tests side by side
    Report(suite::ReportArgs),
}

pub(crate) async fn run(
    args: impl IntoIterator<Item = impl Into<OsString>>,
    connector: &Connector,
    out: &mut dyn Write,
    errors: &mut dyn Write,
) -> u8 {
    let args = ["conformance".into()].into_iter().chain(args.into_iter().map(Into::into));
    let command = match Command::try_parse_from::<_, OsString>(args) {
        Ok(command) => command,
        Err(usage) => {
            let _ = if usage.use_stderr() { write!(errors, "{usage}") } else { write!(out, "{usage}") };
            return usage.exit_code() as u8;
        }
    };
    let terminal = &mut Terminal(out);
    let all_well = match command {
        Command::Test(args) => suite::test(args, connector, terminal).await,
        Command::Diff(args) => diff::run(args, connector, terminal).await,
        Command::Bench(args) => bench::run(args, connector, terminal).await,
        Command::Report(args) => suite::report(args, terminal),
    };
    all_well.map_or_else(|error| give_up(&error, errors), |well| u8::from(!well))
}

pub(crate) fn give_up(error: &anyhow::Error, errors: &mut dyn Write) -> u8 {
    let _ = writeln!(errors, "error: {}", plain(&format!("{error:#}")));
    2
}
