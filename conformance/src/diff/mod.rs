//! `conformance diff`: the same requests to two servers.

mod builtin;
mod cause;
mod compare;
mod defaults;
mod remedy;
mod report;

use std::path::PathBuf;

use anyhow::ensure;

use crate::args::{self, Connection, Connector, SecondServer, positive, within};
use crate::output::{Files, Terminal, progress};
use crate::probe::{Options, Probe};
use crate::wire::Root;
use crate::workload;
use defaults::Defaults;
use report::{Report, Verdict};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server that is in use
    old_url: Root,
    /// The server that is to replace it
    new_url: Root,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    second: SecondServer,
    /// Your own requests, one a line: OpenAI's batch format, or bare bodies [default: built in]
    #[arg(long, value_name = "FILE")]
    workload: Option<PathBuf>,
    /// Send only the first N requests
    #[arg(long, value_name = "N", value_parser = within::<1, 100_000_000>)]
    requests: Option<usize>,
    /// Compare no more of a reply than this
    #[arg(long, value_name = "TOKENS", default_value_t = 48, value_parser = within::<1, 8192>)]
    max_tokens: usize,
    /// The length of the built-in long prompt, which shows a server that cuts prompts
    #[arg(long, value_name = "WORDS", default_value_t = 4200, value_parser = within::<1, 2_000_000>)]
    long_prompt: usize,
    /// Do not search for sampling defaults, which takes about a hundred short requests to each server
    #[arg(long)]
    skip_defaults: bool,
    /// The largest lead in logprob that rounding may overturn
    #[arg(long, default_value_t = Options::TOLERANCE, value_parser = positive)]
    tolerance: f64,
    #[command(flatten)]
    files: Files,
}

/// The old server and the new.
struct Pair {
    sides: [Probe; 2],
    tolerance: f64,
    max_tokens: u64,
}

pub(crate) async fn run(
    args: Args,
    connector: &Connector,
    terminal: &mut Terminal<'_>,
) -> anyhow::Result<bool> {
    let mut items = match &args.workload {
        Some(path) => workload::load(path)?,
        None => builtin::items(args.long_prompt),
    };
    items.truncate(args.requests.unwrap_or(usize::MAX));
    args.files.check()?;
    let options = Options { tolerance: args.tolerance, context: None, embedding_model: None };
    let old = args::connect(connector, args.connection.server(&args.old_url)?, false).await?;
    let new = args::connect(connector, args.connection.second(&args.new_url, &args.second)?, false).await?;
    terminal.say(format!("old: {} at {}", old.model, args.old_url));
    terminal.say(format!("new: {} at {}", new.model, args.new_url));
    let sides = [old, new].map(|client| Probe::new(client, options.clone()));
    let pair = Pair { sides, tolerance: args.tolerance, max_tokens: args.max_tokens as u64 };

    let bar = progress(items.len());
    let mut comparisons = Vec::new();
    for item in &items {
        let comparison = pair.compare(item).await?;
        bar.suspend(|| comparison.show(terminal));
        bar.inc(1);
        comparisons.push(comparison);
    }
    drop(bar);
    let left_out = defaults::left_out(&items);
    let defaults = if args.skip_defaults {
        Defaults { untold: left_out, ..Defaults::default() }
    } else {
        pair.defaults(&left_out, terminal).await
    };
    let report = Report::new(&pair, comparisons, defaults);
    report.show(terminal);
    args.files.write(&report, "diff.html", &report)?;
    ensure!(report.verdict != Verdict::Inconclusive, "too few replies could be compared");
    Ok(report.verdict == Verdict::Same)
}
