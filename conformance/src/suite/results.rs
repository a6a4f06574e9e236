//! A test's results, and `conformance report`, which sets several side by side.

use std::collections::HashMap;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::Instant;

use crate::checks::Level;
use crate::output::{Files, Terminal, plain, word};

/// Many times what a run of every check writes.
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Passed,
    Failed,
    Unsupported,
    Skipped,
}

/// The result of one check.
#[derive(Deserialize, Serialize)]
pub(super) struct Finding {
    pub(super) id: String,
    pub(super) group: String,
    pub(super) level: Level,
    pub(super) expected: String,
    pub(super) status: Status,
    /// Whether it is in the list of known failures.
    pub(super) known: bool,
    /// What came, or why the check did not decide.
    pub(super) reason: Option<String>,
    pub(super) curl: Vec<String>,
    pub(super) seconds: f64,
}

#[derive(Default, Deserialize, Serialize)]
struct Summary {
    passed: usize,
    failed: usize,
    /// How many of the failed checks are known failures.
    known: usize,
    unsupported: usize,
    skipped: usize,
}

/// The results of all checks against one server, as the JSON file has them.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct TestRun {
    name: String,
    url: String,
    pub(super) model: String,
    pub(super) seconds: f64,
    summary: Summary,
    checks: Vec<Finding>,
}

pub(super) fn seconds(since: Instant) -> f64 {
    since.elapsed().as_millis() as f64 / 1000.0
}

impl Finding {
    fn is_new_failure(&self) -> bool {
        self.status == Status::Failed && !self.known
    }

    pub(super) fn show(&self, terminal: &mut Terminal, place: usize, of: usize) {
        let status = if self.is_new_failure() { "FAILED".to_owned() } else { word(self.status) };
        let head = format!("{place:>3}/{of} {status:<11} {}", self.id);
        match &self.reason {
            None => terminal.say(head),
            Some(reason) if self.is_new_failure() => {
                terminal.say(format!("{head} ({})", word(self.level)));
                terminal.say(format!("          expected: {}", self.expected));
                terminal.say(format!("          came:     {reason}"));
                self.curl.iter().for_each(|line| terminal.say(format!("          {line}")));
            }
            Some(reason) if self.status == Status::Failed => {
                terminal.say(format!("{head} (known): {reason}"))
            }
            Some(reason) => terminal.say(format!("{head}: {reason}")),
        }
    }
}

impl TestRun {
    pub(super) fn new(name: Option<String>, url: String, model: &str) -> Self {
        Self { name: plain(name.as_ref().unwrap_or(&url)), url, model: plain(model), ..Self::default() }
    }

    pub(super) fn add(&mut self, finding: Finding) {
        *match finding.status {
            Status::Passed => &mut self.summary.passed,
            Status::Failed => &mut self.summary.failed,
            Status::Unsupported => &mut self.summary.unsupported,
            Status::Skipped => &mut self.summary.skipped,
        } += 1;
        self.summary.known += usize::from(finding.status == Status::Failed && finding.known);
        self.checks.push(finding);
    }

    pub(super) fn passed(&self) -> bool {
        !self.checks.iter().any(Finding::is_new_failure)
    }

    pub(super) fn show(&self, terminal: &mut Terminal) {
        terminal.say("");
        let mut list = |title: &str, chosen: &dyn Fn(&Finding) -> bool| {
            let ids =
                Vec::from_iter(self.checks.iter().filter(|check| chosen(check)).map(|check| &*check.id));
            if !ids.is_empty() {
                terminal.say(format!("{title}: {}", ids.join(", ")));
            }
        };
        list("Known failures that now pass", &|check| check.known && check.status == Status::Passed);
        list("Failed, required by the API", &|check| {
            check.is_new_failure() && check.level == Level::Required
        });
        list("Failed, advice", &|check| check.is_new_failure() && check.level == Level::Advice);
        let Summary { passed, failed, known, unsupported, skipped } = self.summary;
        let known = if known > 0 { format!(" ({known} known)") } else { String::new() };
        let counts =
            format!("{passed} passed, {failed} failed{known}, {unsupported} unsupported, {skipped} skipped");
        terminal.say(format!("{counts}, in {:.1} s", self.seconds));
    }
}

/// A row for each check that any run has, and in it a cell for each run.
fn rows(runs: &[TestRun]) -> Vec<(&Finding, Vec<Option<&Finding>>)> {
    let mut rows = Vec::new();
    let mut places = HashMap::new();
    for (column, run) in runs.iter().enumerate() {
        for check in &run.checks {
            let place = *places.entry(&check.id).or_insert_with(|| {
                rows.push((check, vec![None; runs.len()]));
                rows.len() - 1
            });
            rows[place].1[column] = Some(check);
        }
    }
    rows
}

pub(super) fn write(files: &Files, json: &impl Serialize, runs: &[TestRun]) -> anyhow::Result<()> {
    let rows = rows(runs);
    let groups = rows.chunk_by(|a, b| a.0.group == b.0.group);
    let groups = groups.map(|rows| (&rows[0].0.group, Vec::from_iter(rows.iter().map(|(_, cells)| cells))));
    files.write(json, "test.html", &json!({"runs": runs, "groups": Vec::from_iter(groups)}))
}

#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// Files that `test --json` wrote
    #[arg(required = true, num_args = 1..=32)]
    results: Vec<PathBuf>,
    #[command(flatten)]
    files: Files,
}

fn load(path: &Path) -> anyhow::Result<TestRun> {
    let file = BufReader::new(std::fs::File::open(path)?.take(MAX_FILE_BYTES));
    serde_json::from_reader(file).context("it is not what `test --json` writes")
}

pub(crate) fn report(args: ReportArgs, terminal: &mut Terminal) -> anyhow::Result<bool> {
    let runs = args.results.iter().map(|path| load(path).with_context(|| path.display().to_string()));
    let runs = runs.collect::<Result<Vec<_>, _>>()?;
    let mut table = vec![Vec::from_iter(
        ["check"].into_iter().chain(runs.iter().map(|run| &*run.name)).map(String::from),
    )];
    for (check, cells) in rows(&runs) {
        if cells.iter().flatten().any(|cell| cell.status == Status::Failed || cell.status != check.status) {
            let cells = cells.iter().map(|cell| cell.map_or("not run".to_owned(), |cell| word(cell.status)));
            table.push([check.id.clone()].into_iter().chain(cells).collect());
        }
    }
    terminal.table(&table);
    write(&args.files, &runs, &runs).map(|()| true)
}
