//! `conformance bench`: latency and throughput under load.

mod load;
mod measure;
mod report;
mod source;
mod sweep;

use std::path::PathBuf;

use anyhow::ensure;

use crate::args::{self, Connection, Connector, SecondServer, positive, within};
use crate::output::{Files, Terminal};
use crate::wire::Root;
use crate::workload;
use load::{LoadPattern, Target};
use measure::Slo;
use report::{Report, ServerResults};
use source::{Source, Synthetic};

const MAX_REQUESTS: usize = 1_000_000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server's root, with or without /v1
    url: Root,
    /// A second server, to be measured after the first with the same requests
    new_url: Option<Root>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    second: SecondServer,
    /// Your own requests, one a line: OpenAI's batch format, or bare bodies [default: synthetic]
    #[arg(long, value_name = "FILE", conflicts_with = "Synthetic")]
    workload: Option<PathBuf>,
    #[command(flatten)]
    synthetic: Synthetic,
    /// How many requests to send [default: the workload's, or 64; in a sweep, --step-seconds' worth]
    #[arg(long, value_name = "N", value_parser = within::<1, MAX_REQUESTS>)]
    requests: Option<usize>,
    /// Keep this many requests open
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = within::<1, { load::MAX_OPEN }>, conflicts_with_all = ["rate", "sweep"])]
    concurrency: usize,
    /// Send this many requests a second, at Poisson times; a sweep starts here
    #[arg(long, value_parser = positive)]
    rate: Option<f64>,
    /// Find the highest rate that meets the limits
    #[arg(long)]
    sweep: bool,
    /// How long a sweep holds each rate
    #[arg(long, value_name = "SECONDS", default_value_t = 30.0, value_parser = positive, requires = "sweep")]
    step_seconds: f64,
    #[command(flatten)]
    limits: Slo,
    /// Repeats the synthetic prompts and the arrival times [default: random, so that no cache knows the prompts]
    #[arg(long)]
    seed: Option<u32>,
    #[command(flatten)]
    files: Files,
}

pub(crate) async fn run(
    args: Args,
    connector: &Connector,
    terminal: &mut Terminal<'_>,
) -> anyhow::Result<bool> {
    ensure!(!args.sweep || args.limits.any(), "a sweep needs a limit: --max-ttft, --max-tpot or --max-e2e");
    let source = match &args.workload {
        Some(path) => Source::File(workload::load(path)?.into()),
        None => Source::Synthetic(args.synthetic),
    };
    args.files.check()?;
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..));
    let second = args.new_url.iter().map(|url| args.connection.second(url, &args.second));
    let mut targets = Vec::new();
    for server in [args.connection.server(&args.url)].into_iter().chain(second) {
        targets.push(Target::new(args::connect(connector, server?, true).await?, source.clone(), seed).await);
    }
    let mut report = Report { workload: source.describe(), seed, limits: args.limits, servers: Vec::new() };
    terminal.say(report.heading());

    for mut target in targets {
        let mut measured = ServerResults::of(&target);
        if args.sweep {
            sweep::run(&mut target, &args, &mut measured, terminal).await;
        } else {
            let pace = args.rate.map_or(LoadPattern::Concurrency(args.concurrency), LoadPattern::Rate);
            measured.runs.push(target.run(pace, args.requests.unwrap_or(source.size()), &args.limits).await);
        }
        report.servers.push(measured);
    }
    report.show(terminal);
    args.files.write(&report, "bench.html", &report.page())?;
    Ok(report.servers.iter().all(|server| server.best().met))
}
