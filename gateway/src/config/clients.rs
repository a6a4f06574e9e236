//! What the config says of the wire APIs: where images may come from, and TGI's limits.

use std::num::NonZeroUsize;

use roundhouse_protocols::{ImageHost, TgiLimits};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Text;

/// A host whose URLs are passed on as images
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "Text")]
pub struct ImageHostEntry(#[schemars(with = "String")] pub ImageHost);

impl TryFrom<Text> for ImageHostEntry {
    type Error = &'static str;

    fn try_from(text: Text) -> Result<Self, Self::Error> {
        text.0.parse().map(Self)
    }
}

/// `[tgi]`. The first three hold on TGI's own routes, and the last for every generation.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TgiEntry {
    /// On its routes
    pub max_best_of: Option<Within<1, 128>>,
    /// On its routes
    pub max_stop_sequences: Option<Within<0, 64>>,
    /// On its routes
    pub max_top_n_tokens: Option<Within<0, 20>>,
    /// Open generations, through any API
    pub max_concurrent_requests: Option<NonZeroUsize>,
}

impl TgiEntry {
    pub fn limits(self) -> TgiLimits {
        TgiLimits {
            best_of: self.max_best_of.map_or(2, |most| most.0),
            stop_sequences: self.max_stop_sequences.map_or(4, |most| most.0),
            top_n_tokens: self.max_top_n_tokens.map_or(5, |most| most.0),
            max_concurrent_requests: self.max_concurrent_requests,
        }
    }
}

/// A count from `LEAST` to `MOST`.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "usize")]
#[schemars(extend("minimum" = LEAST, "maximum" = MOST))]
pub struct Within<const LEAST: usize, const MOST: usize>(pub usize);

impl<const LEAST: usize, const MOST: usize> TryFrom<usize> for Within<LEAST, MOST> {
    type Error = String;

    fn try_from(count: usize) -> Result<Self, String> {
        (LEAST..=MOST)
            .contains(&count)
            .then_some(Self(count))
            .ok_or(format!("the value must be from {LEAST} to {MOST}"))
    }
}

impl<const LEAST: usize, const MOST: usize> std::str::FromStr for Within<LEAST, MOST> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().unwrap_or(usize::MAX).try_into()
    }
}
