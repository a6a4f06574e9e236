//! What steps have cost lately, and so how likely a guess must be to pay for itself.

use std::time::Duration;

/// The weight of the newest step in each mean.
const ADAPTATION: f64 = 1.0 / 32.0;
/// Until steps of several sizes have been timed, a step is taken to cost as much as so many more rows would.
const FIXED_ROWS: f64 = 6.0;

/// The chances of being right from which a guess pays.
#[derive(Clone, Copy)]
pub(super) struct Bars {
    /// For its row in the step that checks it.
    pub(super) row: f32,
    /// For that, and for the draft model's step that makes it.
    pub(super) guess: f32,
    /// Not a chance: the tokens that the engine yields in a second, or zero until that has been measured.
    pub(super) rate: f32,
}

/// Moving means over the steps that only decode. Times are in seconds.
#[derive(Default)]
pub(super) struct StepCosts {
    rows: f64,
    time: f64,
    /// The rows and the time of the last step.
    last: (f64, f64),
    /// From each step to the next: the square of the change in rows, and its product with the change in time. Unlike
    /// the steps' own times, these changes hardly depend on how fast the machine is at the moment.
    variance: f64,
    covariance: f64,
    /// The tokens that came of a step, and the time for its drafts.
    tokens: f64,
    drafting: f64,
    /// The time of one step of the draft model.
    draft_step: f64,
}

fn blend(mean: &mut f64, value: f64) {
    *mean += ADAPTATION * (value - *mean);
}

/// Caps an outlier at three times the `usual`, since an interrupted step does not predict the next.
fn seconds(time: Duration, usual: f64) -> f64 {
    if usual > 0.0 { time.as_secs_f64().min(3.0 * usual) } else { time.as_secs_f64() }
}

impl StepCosts {
    pub(super) fn record_step(&mut self, rows: usize, tokens: usize, time: Duration) {
        let time = seconds(time, self.time);
        if self.time == 0.0 {
            *self =
                Self { rows: rows as f64, time, tokens: tokens as f64, last: (rows as f64, time), ..*self };
        }
        let (last_rows, last_time) = std::mem::replace(&mut self.last, (rows as f64, time));
        let more_rows = rows as f64 - last_rows;
        blend(&mut self.variance, more_rows * more_rows);
        blend(&mut self.covariance, more_rows * (time - last_time));
        blend(&mut self.rows, rows as f64);
        blend(&mut self.time, time);
        blend(&mut self.tokens, tokens as f64);
    }

    /// The drafter has taken so many `steps` of guessing. Returns the time that those usually take.
    pub(super) fn record_drafting(&mut self, steps: usize, time: Duration) -> Duration {
        if steps > 0 {
            let step = seconds(time / steps as u32, self.draft_step);
            // The first steps are slow, since they touch fresh memory. Nothing makes a step faster than usual.
            if self.draft_step == 0.0 || self.draft_step > 2.0 * step {
                self.draft_step = step;
            }
            blend(&mut self.draft_step, step);
        }
        blend(&mut self.drafting, steps as f64 * self.draft_step);
        Duration::from_secs_f64(steps as f64 * self.draft_step)
    }

    /// A guess pays if it yields tokens faster than the engine now does. The step has `batch` sure tokens.
    pub(super) fn bars(&self, batch: usize) -> Bars {
        let batch = batch as f64;
        if self.time == 0.0 {
            let row = (batch / (batch + FIXED_ROWS)) as f32;
            return Bars { row, guess: row, rate: 0.0 };
        }
        // A line through the steps' times, which leans on the assumed cost while they all have one size.
        let assumed = self.time / (self.rows + FIXED_ROWS);
        let row_time = (self.covariance + assumed) / (self.variance + 1.0);
        let rate = self.tokens / (self.time + self.drafting);
        // The bounds keep noise in the times from stopping all guesses, or from letting any through.
        let row = (rate * row_time).clamp(batch / (batch + 32.0), batch / (batch + 0.5));
        Bars {
            row: row as f32,
            guess: (row + rate * self.draft_step / batch.max(1.0)) as f32,
            rate: rate as f32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After steps that take 10 ms and `row_ms` for each row, and yield two tokens.
    fn bars(row_ms: f64, draft_ms: u64) -> Bars {
        let mut costs = StepCosts::default();
        for rows in (1..9).cycle().take(400) {
            costs.record_drafting(1, Duration::from_millis(draft_ms));
            costs.record_step(rows, 2, Duration::from_secs_f64((10.0 + row_ms * rows as f64) / 1e3));
        }
        costs.bars(1)
    }

    #[test]
    fn a_machine_that_slows_down_as_drafts_get_shorter_does_not_make_rows_look_free() {
        let mut costs = StepCosts::default();
        for step in 0..400 {
            let (fixed_ms, fewest_rows) = if step / 50 % 2 == 0 { (10, 5) } else { (20, 1) };
            let rows = fewest_rows + step % 4;
            costs.record_step(rows, 2, Duration::from_millis(fixed_ms + rows as u64));
        }
        let Bars { row, rate, .. } = costs.bars(1);
        assert!((0.0008..0.0016).contains(&(row / rate)), "{}", row / rate);
    }

    #[test]
    fn a_slow_first_draft_step_is_forgotten_at_once() {
        let mut costs = StepCosts::default();
        costs.record_drafting(1, Duration::from_millis(500));
        assert_eq!(costs.record_drafting(2, Duration::from_millis(10)).as_millis(), 10);
    }

    #[test]
    fn the_bars_follow_what_a_row_and_a_draft_step_cost() {
        // Two tokens in 14.5 ms, and a row takes 1 ms.
        assert!((bars(1.0, 0).row - 2.0 / 14.5).abs() < 0.02);
        assert!((bars(10.0, 0).row - 20.0 / 55.0).abs() < 0.04);
        assert!((bars(1.0, 3).guess - 8.0 / 17.5).abs() < 0.03);
    }
}
