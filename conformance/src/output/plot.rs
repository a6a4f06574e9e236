//! A line plot, as coordinates for the page's SVG.

use serde::Serialize;

/// The drawing area; the page's template adds the margins.
const WIDTH: f64 = 300.0;
const HEIGHT: f64 = 170.0;

pub(crate) type Line = Vec<(f64, f64)>;

#[derive(Serialize)]
pub(crate) struct Plot {
    title: String,
    x_label: &'static str,
    /// Each tick's place and label.
    x_ticks: Vec<(f64, String)>,
    y_ticks: Vec<(f64, String)>,
    lines: Vec<Line>,
    limit: Option<f64>,
}

impl Plot {
    /// Both axes start at 0. `limit` is drawn as a level line.
    pub(crate) fn new(title: String, x_label: &'static str, lines: &[Line], limit: Option<f64>) -> Self {
        let points = || lines.iter().flatten();
        let (x_end, x_ticks) = axis(points().map(|point| point.0).fold(0.0, f64::max));
        let (y_end, y_ticks) = axis(points().map(|point| point.1).chain(limit).fold(0.0, f64::max));
        let x = |value: f64| (value / x_end * WIDTH * 10.0).round() / 10.0;
        let y = |value: f64| ((1.0 - value / y_end) * HEIGHT * 10.0).round() / 10.0;
        let label = |value: f64| (value as f32).to_string();
        Self {
            title,
            x_label,
            x_ticks: x_ticks.into_iter().map(|tick| (x(tick), label(tick))).collect(),
            y_ticks: y_ticks.into_iter().map(|tick| (y(tick), label(tick))).collect(),
            lines: lines
                .iter()
                .map(|line| line.iter().map(|point| (x(point.0), y(point.1))).collect())
                .collect(),
            limit: limit.map(y),
        }
    }
}

/// An axis's end, and its round ticks.
fn axis(largest: f64) -> (f64, Vec<f64>) {
    let largest = if largest > 0.0 { largest } else { 1.0 };
    let unit = 10f64.powf((largest / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * unit * 5.0 >= largest).unwrap_or(10.0) * unit;
    let steps = (largest / step).ceil();
    (steps * step, (0..=steps as usize).map(|tick| tick as f64 * step).collect())
}
