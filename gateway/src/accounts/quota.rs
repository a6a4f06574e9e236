//! The flags for rates, budgets and models, which keys and tenants share.

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Map, Value};

/// Each takes `none` for no limit of its own.
#[derive(Args)]
#[command(next_help_heading = "Limits (`none` takes one away)")]
pub(super) struct QuotaFlags {
    /// Requests in a minute
    #[arg(long, value_name = "N")]
    requests_per_minute: Option<String>,
    /// Prompt and output tokens in a minute
    #[arg(long, value_name = "N")]
    tokens_per_minute: Option<String>,
    /// Sequences at once
    #[arg(long, value_name = "N")]
    max_concurrent: Option<String>,
    /// A budget, by UTC
    #[arg(long, value_name = "N")]
    tokens_per_day: Option<String>,
    /// A budget, by UTC
    #[arg(long, value_name = "N")]
    tokens_per_month: Option<String>,
    /// A budget, at the models' prices
    #[arg(long, value_name = "AMOUNT")]
    cost_per_day: Option<String>,
    /// A budget, at the models' prices
    #[arg(long, value_name = "AMOUNT")]
    cost_per_month: Option<String>,
    /// The models that it may use, apart by commas
    #[arg(long, value_name = "NAMES")]
    models: Option<String>,
}

pub(super) fn is_none(text: &str) -> bool {
    text.trim().eq_ignore_ascii_case("none")
}

/// Reads a value as the config would, so a number may be written `5_000_000`.
pub(super) fn toml_value(text: &str) -> Option<Value> {
    serde_json::to_value(text.trim().parse::<toml::Value>().ok()?).ok()
}

impl QuotaFlags {
    /// As the admin API takes them.
    pub(super) fn fields(&self) -> Result<Map<String, Value>> {
        let mut fields = Map::new();
        for (name, text) in [
            ("requests_per_minute", &self.requests_per_minute),
            ("tokens_per_minute", &self.tokens_per_minute),
            ("max_concurrent", &self.max_concurrent),
            ("tokens_per_day", &self.tokens_per_day),
            ("tokens_per_month", &self.tokens_per_month),
            ("cost_per_day", &self.cost_per_day),
            ("cost_per_month", &self.cost_per_month),
            ("models", &self.models),
        ] {
            let value = match text {
                None => continue,
                Some(text) if is_none(text) => Value::Null,
                Some(text) if name == "models" => {
                    text.split(',').map(str::trim).filter(|it| !it.is_empty()).collect()
                }
                Some(text) => toml_value(text).filter(Value::is_number).with_context(|| {
                    format!("--{} must be a number such as 5000 or 2.5, or `none`", name.replace('_', "-"))
                })?,
            };
            fields.insert(name.into(), value);
        }
        Ok(fields)
    }
}
