//! What tokens cost.

use roundhouse_api::{Money, Usage};
use schemars::JsonSchema;
use serde::Deserialize;

/// Prices are for this many tokens.
const MILLION: i64 = 1_000_000;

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
        sum.div_ceil(MILLION as u128).min(Money::MAX.0 as u128) as i64
    }
}
