//! Prices and costs, in whole billionths of the operator's currency so that sums are exact.

use std::fmt;

use roundhouse_api::Usage;
use schemars::JsonSchema;
use serde::Deserialize;

const BILLION: i64 = 1_000_000_000;
/// Prices are for this many tokens.
const MILLION: i64 = 1_000_000;

/// An amount of the operator's currency
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, PartialOrd)]
#[serde(try_from = "f64")]
pub struct Money(pub i64);

impl TryFrom<f64> for Money {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        let billionths = (0.0..=1e9).contains(&amount).then(|| (amount * BILLION as f64).round() as i64);
        billionths.map(Self).ok_or("an amount of money must be from 0 to 1,000,000,000")
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let fraction = format!("{:09}", self.0 % BILLION);
        write!(f, "{}.{:0<2}", self.0 / BILLION, fraction.trim_end_matches('0'))
    }
}

/// What a million tokens of each kind cost
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    /// Of the prompt
    #[schemars(with = "f64", range(min = 0))]
    pub input: Money,
    /// Of its cached part
    #[schemars(with = "Option<f64>", range(min = 0))]
    pub cached_input: Option<Money>,
    /// Of the reply
    #[schemars(with = "f64", range(min = 0))]
    pub output: Money,
}

impl Price {
    /// Rounded up.
    pub(crate) fn of(&self, usage: Usage) -> i64 {
        let cached = usage.cached_tokens.min(usage.prompt_tokens);
        let parts = [
            (usage.prompt_tokens - cached, self.input),
            (cached, self.cached_input.unwrap_or(self.input)),
            (usage.output_tokens, self.output),
        ];
        let sum: u128 = parts.iter().map(|(tokens, price)| *tokens as u128 * price.0 as u128).sum();
        sum.div_ceil(MILLION as u128).min((BILLION * BILLION) as u128) as i64
    }
}
