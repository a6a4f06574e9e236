//! Finds the highest rate that meets the limits: by doubling or halving, and then by bisection.

use super::load::{LoadPattern, Target};
use super::report::{ServerResults, figure};
use super::{Args, MAX_REQUESTS};
use crate::output::Terminal;

/// The search ends when a rate that misses is this close to one that meets.
const PRECISION: f64 = 1.05;
const MAX_STEPS: usize = 20;
const MAX_HALVINGS: usize = 4;
/// Fewer say too little about a share of 95%.
const MIN_REQUESTS: usize = 20;

pub(super) async fn run(
    target: &mut Target,
    args: &Args,
    measured: &mut ServerResults,
    terminal: &mut Terminal<'_>,
) {
    let mut rate = args.rate.unwrap_or(1.0);
    let mut misses = None;
    for step in 0..MAX_STEPS {
        let requests =
            args.requests.unwrap_or(((rate * args.step_seconds) as usize).clamp(MIN_REQUESTS, MAX_REQUESTS));
        let run = target.run(LoadPattern::Rate(rate), requests, &args.limits).await;
        let verdict = if run.met { "meets" } else { "misses" };
        terminal.say(format!(
            "{}: {} a second {verdict} the limits: {:.1}% good",
            measured.url,
            figure(rate),
            run.good_percent
        ));
        *if run.met { &mut measured.highest_rate } else { &mut misses } = Some(rate);
        measured.runs.push(run);
        rate = match (measured.highest_rate, misses) {
            (Some(low), Some(high)) if high <= low * PRECISION => break,
            (Some(low), Some(high)) => (low * high).sqrt(),
            (Some(low), None) => low * 2.0,
            (None, _) if step == MAX_HALVINGS => break,
            (None, _) => rate / 2.0,
        };
    }
    measured.runs.sort_by(|a, b| a.pace.rate().total_cmp(&b.pace.rate()));
    measured.swept = true;
}

impl LoadPattern {
    pub(super) fn rate(self) -> f64 {
        if let Self::Rate(rate) = self { rate } else { 0.0 }
    }
}
