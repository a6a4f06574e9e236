//! From replies to figures. Times are in milliseconds.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use super::load::LoadPattern;
use crate::args::positive;
use crate::wire::{Reply, excerpt};

/// The latency objectives of a benchmark, and the share of requests that must meet them.
#[derive(Clone, Copy, Serialize, clap::Args)]
pub(super) struct Slo {
    /// A good request's most time to its first token
    #[arg(long, value_name = "MS", value_parser = positive)]
    pub(super) max_ttft: Option<f64>,
    /// A good request's most time per output token after the first, on average
    #[arg(long, value_name = "MS", value_parser = positive)]
    pub(super) max_tpot: Option<f64>,
    /// A good request's most time from end to end
    #[arg(long, value_name = "MS", value_parser = positive)]
    pub(super) max_e2e: Option<f64>,
    /// The share of requests that must be good
    #[arg(long, value_name = "PERCENT", default_value_t = 95.0, value_parser = percent)]
    pub(super) attainment: f64,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok().filter(|percent| (1.0..=100.0).contains(percent));
    percent.ok_or("give a percentage from 1 to 100")
}

impl Slo {
    pub(super) fn any(&self) -> bool {
        self.max_ttft.or(self.max_tpot).or(self.max_e2e).is_some()
    }

    fn allow(&self, sample: &Sample) -> bool {
        // A reply with no text is first heard of at its end.
        let times = [Some(sample.ttft.unwrap_or(sample.e2e)), sample.tpot, Some(sample.e2e)];
        let limits = [self.max_ttft, self.max_tpot, self.max_e2e];
        times
            .into_iter()
            .zip(limits)
            .all(|(time, limit)| time.zip(limit).is_none_or(|(time, limit)| time <= limit))
    }
}

/// The timings and the token counts of one reply.
pub(super) struct Sample {
    ttft: Option<f64>,
    gaps: Vec<f32>,
    tpot: Option<f64>,
    e2e: f64,
    prompt_tokens: u64,
    output_tokens: u64,
    /// The server gave no usage, so each piece counts as a token.
    estimated: bool,
}

impl Sample {
    pub(super) fn of(reply: &Reply, due: Instant, generates: bool) -> Result<Self, String> {
        if !reply.is_ok() {
            return Err(format!("status {}: {}", reply.status, excerpt(&reply.message())));
        }
        if let Some(error) = reply.late_error() {
            return Err(format!("an error in the stream: {}", excerpt(&error.to_string())));
        }
        let finished =
            !reply.choices.is_empty() && reply.choices.values().all(|choice| !choice.finish.is_empty());
        if generates && !finished {
            return Err("a stream that ended without a finish reason".to_owned());
        }
        let ms = |from: Instant, to: Instant| (to - from).as_secs_f64() * 1000.0;
        let times = Vec::from_iter(reply.pieces.iter().map(|(at, _)| *at));
        let output_tokens = reply.count("completion_tokens").unwrap_or(times.len() as u64);
        // Choices are made side by side, and an event may hold several tokens.
        let steps = output_tokens as f64 / reply.choices.len().max(1) as f64 - 1.0;
        let span = times.first().zip(times.last()).map(|(first, last)| ms(*first, *last));
        let tpot = if steps > 0.0 && times.len() > 1 { span.map(|span| span / steps) } else { None };
        let mut gaps = Vec::new();
        if reply.choices.len() == 1 {
            gaps.extend(times.windows(2).map(|pair| ms(pair[0], pair[1]) as f32));
        }
        Ok(Self {
            ttft: times.first().map(|first| ms(due, *first)),
            gaps,
            tpot,
            e2e: ms(due, reply.ended),
            prompt_tokens: reply.count("prompt_tokens").unwrap_or(0),
            output_tokens,
            estimated: generates && reply.count("completion_tokens").is_none(),
        })
    }
}

/// The mean and the percentiles of one measure.
#[derive(Serialize)]
pub(super) struct Distribution {
    pub(super) mean: f64,
    pub(super) p50: f64,
    pub(super) p90: f64,
    pub(super) p95: f64,
    pub(super) p99: f64,
    pub(super) max: f64,
    /// Each percentile from 0 to 100, by nearest rank.
    #[serde(skip)]
    pub(super) curve: Vec<f64>,
}

impl Distribution {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let max = *values.last()?;
        let curve = Vec::from_iter(
            (0..=100).map(|percent| values[(percent * values.len()).div_ceil(100).max(1) - 1]),
        );
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Some(Self { mean, p50: curve[50], p90: curve[90], p95: curve[95], p99: curve[99], max, curve })
    }
}

/// How often one kind of error occurred, with an example.
#[derive(Serialize)]
pub(super) struct Failure {
    pub(super) count: usize,
    pub(super) example: String,
}

/// The results of one server under one load.
#[derive(Serialize)]
pub(super) struct BenchRun {
    #[serde(flatten)]
    pub(super) pace: LoadPattern,
    pub(super) seconds: f64,
    pub(super) requests: usize,
    pub(super) failed: usize,
    /// By kind, such as `status 429`.
    pub(super) errors: BTreeMap<String, Failure>,
    pub(super) prompt_tokens: u64,
    pub(super) output_tokens: u64,
    pub(super) tokens_estimated: bool,
    pub(super) requests_per_second: f64,
    pub(super) prompt_tokens_per_second: f64,
    pub(super) output_tokens_per_second: f64,
    /// Requests a second that were served within the limits.
    pub(super) goodput: f64,
    pub(super) good_percent: f64,
    pub(super) met: bool,
    pub(super) ttft_ms: Option<Distribution>,
    pub(super) itl_ms: Option<Distribution>,
    pub(super) tpot_ms: Option<Distribution>,
    pub(super) e2e_ms: Option<Distribution>,
}

impl BenchRun {
    pub(super) fn new(
        pace: LoadPattern,
        results: &[Result<Sample, String>],
        took: Duration,
        limits: &Slo,
    ) -> Self {
        let mut errors = BTreeMap::<String, Failure>::new();
        for error in results.iter().filter_map(|result| result.as_ref().err()) {
            let kind = error.split(':').next().unwrap_or(error).to_owned();
            errors.entry(kind).or_insert_with(|| Failure { count: 0, example: error.clone() }).count += 1;
        }
        let samples = || results.iter().flatten();
        let seconds = took.as_secs_f64().max(1e-6);
        let served = samples().count();
        let good = samples().filter(|sample| limits.allow(sample)).count();
        let sum = |tokens: fn(&Sample) -> u64| samples().map(tokens).fold(0, u64::saturating_add);
        let prompt_tokens = sum(|sample| sample.prompt_tokens);
        let output_tokens = sum(|sample| sample.output_tokens);
        let good_percent = 100.0 * good as f64 / results.len() as f64;
        Self {
            pace,
            seconds,
            requests: results.len(),
            failed: results.len() - served,
            errors,
            prompt_tokens,
            output_tokens,
            tokens_estimated: samples().any(|sample| sample.estimated),
            requests_per_second: served as f64 / seconds,
            prompt_tokens_per_second: prompt_tokens as f64 / seconds,
            output_tokens_per_second: output_tokens as f64 / seconds,
            goodput: good as f64 / seconds,
            good_percent,
            met: good_percent >= limits.attainment,
            ttft_ms: Distribution::of(samples().filter_map(|sample| sample.ttft)),
            itl_ms: Distribution::of(samples().flat_map(|sample| &sample.gaps).map(|gap| f64::from(*gap))),
            tpot_ms: Distribution::of(samples().filter_map(|sample| sample.tpot)),
            e2e_ms: Distribution::of(samples().map(|sample| sample.e2e)),
        }
    }
}
