//! The limits of a key, a person or an end user, which apply inside their tenant's.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Rates;

const BILLION: i64 = 1_000_000_000;

/// An amount of the operator's currency, in whole billionths so that sums are exact.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, PartialOrd)]
#[serde(try_from = "f64", into = "f64")]
pub struct Money(pub i64);

impl Money {
    pub const MAX: Self = Self(BILLION * BILLION);
}

impl TryFrom<f64> for Money {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        let billionths = (0.0..=1e9).contains(&amount).then(|| (amount * BILLION as f64).round() as i64);
        billionths.map(Self).ok_or("an amount of money must be from 0 to 1,000,000,000")
    }
}

impl From<Money> for f64 {
    fn from(money: Money) -> Self {
        money.0 as f64 / BILLION as f64
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let fraction = format!("{:09}", self.0 % BILLION);
        write!(f, "{}.{:0<2}", self.0 / BILLION, fraction.trim_end_matches('0'))
    }
}

/// Rates, budgets and models. What is left out is not limited here.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    /// Requests in a minute
    pub requests_per_minute: Option<NonZeroU32>,
    /// Prompt and output tokens in a minute
    pub tokens_per_minute: Option<NonZeroU32>,
    /// Sequences at once
    pub max_concurrent: Option<NonZeroU32>,
    /// A budget, by UTC
    pub tokens_per_day: Option<u64>,
    /// A budget, by UTC
    pub tokens_per_month: Option<u64>,
    /// A budget, at the models' prices
    #[schemars(with = "Option<f64>", range(min = 0))]
    pub cost_per_day: Option<Money>,
    /// A budget, at the models' prices
    #[schemars(with = "Option<f64>", range(min = 0))]
    pub cost_per_month: Option<Money>,
    /// Those of the tenant's models that may be used; all by default
    pub models: Option<Vec<String>>,
}

impl Quota {
    pub const NONE: &'static Self = &Self {
        requests_per_minute: None,
        tokens_per_minute: None,
        max_concurrent: None,
        tokens_per_day: None,
        tokens_per_month: None,
        cost_per_day: None,
        cost_per_month: None,
        models: None,
    };

    pub fn rates(&self) -> Rates {
        let Self { requests_per_minute, tokens_per_minute, max_concurrent, .. } = *self;
        Rates { requests_per_minute, tokens_per_minute, max_concurrent }
    }
}

/// What is known of a key beside its tenant and its id.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyProfile {
    /// What it is for.
    pub name: Option<String>,
    /// The person whose key it is: their OIDC subject, or what an admin has called them.
    pub owner: Option<Arc<str>>,
    /// That person's email address or name.
    pub owner_name: Option<String>,
    pub quota: Quota,
}
