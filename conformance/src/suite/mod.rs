//! `conformance test`: runs the checks against one server.

mod results;
mod select;

use std::path::PathBuf;

use anyhow::bail;
use tokio::time::Instant;

use crate::args::{self, Connection, Connector, positive, within};
use crate::checks::Check;
use crate::output::{self, Files, Terminal, plain};
use crate::probe::{NotPassed, Options, Probe};
use crate::wire::{MODELS, Request, Root, excerpt};
use results::{Finding, Status, TestRun};
use select::{Patterns, Selection};

pub(crate) use results::{ReportArgs, report};

/// The last requests of a failed check are shown: the one at fault, and those that it was compared with.
const CURL_LINES: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server's root, with or without /v1
    #[arg(required_unless_present = "list")]
    url: Option<Root>,
    #[command(flatten)]
    connection: Connection,
    /// A key of another tenant, to test that the two share no cache
    #[arg(long, env = "CONFORMANCE_OTHER_KEY", hide_env_values = true)]
    other_key: Option<String>,
    /// The model to ask for embeddings [default: --model]
    #[arg(long, value_name = "MODEL")]
    embedding_model: Option<String>,
    /// The model's context window [default: what /v1/models says]
    #[arg(long, value_name = "TOKENS", value_parser = within::<16, 16_000_000>)]
    context: Option<usize>,
    /// The largest lead in logprob that rounding may overturn
    #[arg(long, default_value_t = Options::TOLERANCE, value_parser = positive)]
    tolerance: f64,
    #[command(flatten)]
    selection: Selection,
    /// A file of checks that may fail, one name or pattern a line
    #[arg(long, value_name = "FILE")]
    known_failures: Option<PathBuf>,
    /// List the checks, and run none
    #[arg(long)]
    list: bool,
    /// What to call the server in reports [default: its URL]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    files: Files,
    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
}

pub(crate) async fn test(
    args: Args,
    connector: &Connector,
    terminal: &mut Terminal<'_>,
) -> anyhow::Result<bool> {
    let checks = args.selection.checks()?;
    let url = if args.list { None } else { args.url.as_ref() };
    let Some(url) = url else {
        let row = |(id, check): &(String, &Check)| {
            vec![id.clone(), output::word(check.level), check.expected.into()]
        };
        terminal.table(&Vec::from_iter(checks.iter().map(row)));
        return Ok(true);
    };
    let known = args.known_failures.as_deref().map(Patterns::load).transpose()?.unwrap_or_default();
    args.files.check()?;
    args.junit.as_deref().map(output::writable).transpose()?;
    let mut server = args.connection.server(url)?;
    server.other_key = args::key(args.other_key.as_deref())?;
    let started = Instant::now();
    let options =
        Options { tolerance: args.tolerance, context: args.context, embedding_model: args.embedding_model };
    let probe = Probe::new(args::connect(connector, server, false).await?, options);
    let mut run = TestRun::new(args.name, url.to_string(), &probe.client.model);
    terminal.say(format!("Testing {} at {url}: {} checks", run.model, checks.len()));

    let mut lost = None;
    for (place, (id, check)) in checks.iter().enumerate() {
        let began = Instant::now();
        let halt = match lost {
            Some(_) => Some(NotPassed::Skipped("the server stopped answering".into())),
            None => (check.run)(&probe).await.err(),
        };
        let finding = finding(&probe, id, check, halt, known.matches(id), began);
        finding.show(terminal, place + 1, checks.len());
        // Without this, a server that died would fail every later check, each after a timeout.
        if finding.status == Status::Failed {
            let alive = probe.client.send(&Request::get(MODELS)).await;
            lost = alive.err().map(|cause| format!("{url} stopped answering during {id}: {cause}"));
        }
        run.add(finding);
    }
    run.seconds = results::seconds(started);
    run.show(terminal);
    results::write(&args.files, &run, std::slice::from_ref(&run))?;
    args.junit.iter().try_for_each(|path| output::render(path, "junit.xml", &run))?;
    if let Some(cause) = lost {
        bail!(cause);
    }
    Ok(run.passed())
}

fn finding(
    probe: &Probe,
    id: &str,
    check: &Check,
    halt: Option<NotPassed>,
    known: bool,
    began: Instant,
) -> Finding {
    let status = match halt {
        None => Status::Passed,
        Some(NotPassed::Failed(_)) => Status::Failed,
        Some(NotPassed::Unsupported(_)) => Status::Unsupported,
        Some(NotPassed::Skipped(_)) => Status::Skipped,
    };
    let trail = probe.trail.take();
    let shown = if status == Status::Failed { &trail[trail.len().saturating_sub(CURL_LINES)..] } else { &[] };
    Finding {
        id: id.to_owned(),
        group: select::group(id).to_owned(),
        level: check.level,
        expected: check.expected.to_owned(),
        status,
        known,
        reason: halt.map(|halt| plain(&excerpt(&probe.client.scrub(halt.reason())))),
        curl: shown.iter().map(|request| plain(&probe.client.curl(request))).collect(),
        seconds: results::seconds(began),
    }
}
