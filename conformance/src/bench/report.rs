//! A benchmark's tables and plots.

use serde::Serialize;
use serde_json::{Value, json};

use super::load::{LoadPattern, Target};
use super::measure::{BenchRun, Distribution, Slo};
use crate::output::{Line, Plot, Terminal};

/// One kind of latency in a report: its name, its figures in a run, and its objective.
type Time = (&'static str, fn(&BenchRun) -> &Option<Distribution>, fn(&Slo) -> Option<f64>);
const TIMES: [Time; 4] = [
    ("time to first token", |run| &run.ttft_ms, |limits| limits.max_ttft),
    ("time between tokens", |run| &run.itl_ms, |_| None),
    ("time per output token", |run| &run.tpot_ms, |limits| limits.max_tpot),
    ("end-to-end time", |run| &run.e2e_ms, |limits| limits.max_e2e),
];

/// All the runs against one server.
#[derive(Serialize)]
pub(super) struct ServerResults {
    pub(super) url: String,
    model: String,
    pub(super) swept: bool,
    /// The highest of a sweep that met the limits.
    pub(super) highest_rate: Option<f64>,
    /// One, or a sweep's by rate.
    pub(super) runs: Vec<BenchRun>,
}

impl ServerResults {
    pub(super) fn of(target: &Target) -> Self {
        let client = &target.sender.client;
        let url = client.server.root.to_string();
        let model = client.model.clone();
        Self { url, model, swept: false, highest_rate: None, runs: Vec::new() }
    }

    /// The fastest run that met the limits, or else the gentlest.
    pub(super) fn best(&self) -> &BenchRun {
        self.runs.iter().rfind(|run| run.met).unwrap_or(&self.runs[0])
    }
}

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) workload: String,
    pub(super) seed: u32,
    pub(super) limits: Slo,
    pub(super) servers: Vec<ServerResults>,
}

/// Three significant digits, or more for a large number.
pub(super) fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|size| value < **size).count();
    format!("{value:.decimals$}")
}

impl Report {
    pub(super) fn heading(&self) -> String {
        let limits =
            TIMES.iter().filter_map(|(name, _, limit)| Some(format!("{name} ≤ {} ms", limit(&self.limits)?)));
        let limits = Vec::from_iter(["no error".to_owned()].into_iter().chain(limits)).join(", ");
        format!(
            "{}. Seed {}. {}% of requests must be good: {limits}.",
            self.workload, self.seed, self.limits.attainment
        )
    }

    fn summary(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        let mut row = |name: &str, cell: &dyn Fn(&ServerResults, &BenchRun) -> String| {
            let cells = self.servers.iter().map(|server| cell(server, server.best()));
            rows.push([name.to_owned()].into_iter().chain(cells).collect());
        };
        row("server", &|server, _| server.url.clone());
        row("model", &|server, _| server.model.clone());
        if self.servers.iter().any(|server| server.swept) {
            row("highest rate within the limits", &|server, _| match server.highest_rate {
                Some(rate) if server.runs.iter().all(|run| run.met) => format!("{} or more", figure(rate)),
                rate => rate.map_or("none".to_owned(), figure),
            });
        }
        row("load", &|_, run| match run.pace {
            LoadPattern::Concurrency(open) => format!("{open} at a time, for {} s", figure(run.seconds)),
            LoadPattern::Rate(rate) => format!("{} a second, for {} s", figure(rate), figure(run.seconds)),
        });
        row("requests", &|_, run| format!("{}, of which {} failed", run.requests, run.failed));
        row("mean tokens in, out", &|_, run| {
            let mean = |tokens: u64| figure(tokens as f64 / (run.requests - run.failed).max(1) as f64);
            let remark = if run.tokens_estimated { " (no usage; counted by event)" } else { "" };
            format!("{}, {}{remark}", mean(run.prompt_tokens), mean(run.output_tokens))
        });
        row("requests a second", &|_, run| figure(run.requests_per_second));
        row("prompt tokens a second", &|_, run| figure(run.prompt_tokens_per_second));
        row("output tokens a second", &|_, run| figure(run.output_tokens_per_second));
        row("goodput, requests a second", &|_, run| {
            format!("{} ({:.1}% good)", figure(run.goodput), run.good_percent)
        });
        for (name, spread, _) in TIMES {
            row(&format!("{name}, ms: p50 / p90 / p99"), &|_, run| match spread(run) {
                Some(spread) => [spread.p50, spread.p90, spread.p99].map(figure).join(" / "),
                None => "none".to_owned(),
            });
        }
        rows
    }

    fn errors(&self) -> Vec<String> {
        let runs = self.servers.iter().flat_map(|server| server.runs.iter().map(move |run| (server, run)));
        let lines = runs.flat_map(|(server, run)| {
            let at = if server.swept {
                format!(" at {} a second", figure(run.pace.rate()))
            } else {
                String::new()
            };
            run.errors
                .values()
                .map(move |error| format!("{}{at}: {} × {}", server.url, error.count, error.example))
        });
        lines.collect()
    }

    fn sweep(&self) -> Vec<Vec<String>> {
        let head = [
            "server",
            "rate",
            "requests",
            "failed",
            "good",
            "goodput",
            "p95 first token, ms",
            "p95 end to end, ms",
        ];
        let mut rows = vec![head.map(String::from).into()];
        for server in self.servers.iter().filter(|server| server.swept) {
            rows.extend(server.runs.iter().map(|run| {
                let [first, end] = [&run.ttft_ms, &run.e2e_ms]
                    .map(|spread| spread.as_ref().map_or("none".into(), |spread| figure(spread.p95)));
                let requests = run.requests.to_string();
                let failed = run.failed.to_string();
                let good = format!("{:.1}%", run.good_percent);
                vec![
                    server.url.clone(),
                    figure(run.pace.rate()),
                    requests,
                    failed,
                    good,
                    figure(run.goodput),
                    first,
                    end,
                ]
            }));
        }
        rows
    }

    pub(super) fn show(&self, terminal: &mut Terminal) {
        terminal.say("");
        terminal.table(&self.summary());
        self.errors().iter().for_each(|error| terminal.say(error));
    }

    fn plots(&self) -> Vec<Plot> {
        let lines = |line: &dyn Fn(&ServerResults) -> Line| Vec::from_iter(self.servers.iter().map(line));
        let mut plots = Vec::new();
        for (name, spread, limit) in TIMES {
            let curve = |server: &ServerResults| {
                let times = spread(server.best()).iter().flat_map(|spread| &spread.curve);
                times.enumerate().map(|(percent, time)| (percent as f64, *time)).collect()
            };
            plots.push(Plot::new(format!("{name}, ms"), "percentile", &lines(&curve), limit(&self.limits)));
        }
        if self.servers.iter().any(|server| server.swept) {
            let mut by_rate = |title: String, value: &dyn Fn(&BenchRun) -> Option<f64>, limit| {
                let line = |server: &ServerResults| {
                    server.runs.iter().filter_map(|run| Some((run.pace.rate(), value(run)?))).collect()
                };
                plots.push(Plot::new(title, "requests sent a second", &lines(&line), limit));
            };
            by_rate("goodput, requests a second".into(), &|run| Some(run.goodput), None);
            by_rate("good requests, %".into(), &|run| Some(run.good_percent), Some(self.limits.attainment));
            for (name, spread, limit) in TIMES.into_iter().filter(|time| time.2(&self.limits).is_some()) {
                by_rate(
                    format!("p95 {name}, ms"),
                    &|run| Some(spread(run).as_ref()?.p95),
                    limit(&self.limits),
                );
            }
        }
        plots
    }

    pub(super) fn page(&self) -> Value {
        json!({
            "workload": self.heading(),
            "names": Vec::from_iter(self.servers.iter().map(|server| &server.url)),
            "summary": self.summary(),
            "errors": self.errors(),
            "sweep": self.sweep(),
            "plots": self.plots(),
        })
    }
}
