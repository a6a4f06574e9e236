//! Sampling values. Every one is settled before an engine is asked, so that its own defaults never apply.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::Error;

/// Every sampling value. All are sent to every engine, because engines' defaults differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    pub temperature: f64,
    pub top_p: f64,
    /// Zero keeps every token.
    pub top_k: u32,
    pub min_p: f64,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub repetition_penalty: f64,
}

/// OpenAI's defaults.
impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
        }
    }
}

impl Sampling {
    pub fn is_greedy(&self) -> bool {
        self.temperature < 1e-5 || self.top_p < 1e-6
    }

    /// Each value, by its name in a request.
    pub fn values(&self) -> [(&'static str, f64); 7] {
        [
            ("temperature", self.temperature),
            ("top_p", self.top_p),
            ("top_k", self.top_k.into()),
            ("min_p", self.min_p),
            ("presence_penalty", self.presence_penalty),
            ("frequency_penalty", self.frequency_penalty),
            ("repetition_penalty", self.repetition_penalty),
        ]
    }
}

/// The values that a request, or a model's defaults, set.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(description = "Sampling values")]
pub struct SamplingOverrides {
    /// 0 is greedy
    #[schemars(range(min = 0, max = 2))]
    pub temperature: Option<f64>,
    /// Keeps this share of the probability
    #[schemars(range(min = 0, max = 1))]
    pub top_p: Option<f64>,
    /// 0 keeps every token
    pub top_k: Option<u32>,
    /// Relative to the likeliest token
    #[schemars(range(min = 0, max = 1))]
    pub min_p: Option<f64>,
    /// Counts the output
    #[schemars(range(min = -2, max = 2))]
    pub presence_penalty: Option<f64>,
    /// Counts the output
    #[schemars(range(min = -2, max = 2))]
    pub frequency_penalty: Option<f64>,
    /// Counts the prompt and the output
    #[schemars(range(min = 0.01, max = 100))]
    pub repetition_penalty: Option<f64>,
}

impl SamplingOverrides {
    /// Each fractional value, with its name and its allowed range.
    pub fn numbers(&mut self) -> [(&'static str, &mut Option<f64>, std::ops::RangeInclusive<f64>); 6] {
        [
            ("temperature", &mut self.temperature, 0.0..=2.0),
            ("top_p", &mut self.top_p, 0.0..=1.0),
            ("min_p", &mut self.min_p, 0.0..=1.0),
            ("presence_penalty", &mut self.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", &mut self.frequency_penalty, -2.0..=2.0),
            ("repetition_penalty", &mut self.repetition_penalty, 0.01..=100.0),
        ]
    }

    pub fn validate(mut self) -> Result<Self, Error> {
        for (name, value, range) in self.numbers() {
            if value.is_some_and(|value| !range.contains(&value)) {
                return Err(Error::invalid(
                    name,
                    format!("must be a number from {} to {}", range.start(), range.end()),
                ));
            }
        }
        Ok(self)
    }

    pub fn over(self, base: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(base.temperature),
            top_p: self.top_p.unwrap_or(base.top_p),
            top_k: self.top_k.unwrap_or(base.top_k),
            min_p: self.min_p.unwrap_or(base.min_p),
            presence_penalty: self.presence_penalty.unwrap_or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(base.frequency_penalty),
            repetition_penalty: self.repetition_penalty.unwrap_or(base.repetition_penalty),
        }
    }
}
