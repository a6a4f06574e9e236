//! Rotary positions: for each pair of a head's dimensions, the angle it turns by from one position to the next.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

/// `rope` is transformers' `rope_parameters`, and `base` holds where that has no `rope_theta`.
pub(crate) fn frequencies(mut rope: Map<String, Value>, base: f32, head_dim: usize) -> Result<Vec<f32>> {
    rope.retain(|_, value| !value.is_null());
    if let Some((name, _)) = rope.iter().find(|(_, value)| value.is_object()) {
        bail!("rope settings for each kind of layer (`{name}`) are not supported");
    }
    let number = |name: &str, default: Option<f32>| {
        let value = rope.get(name).map_or(default, |value| value.as_f64().map(|value| value as f32));
        value
            .filter(|value| *value > 0.0)
            .with_context(|| format!("the rope setting `{name}` must be a positive number"))
    };
    let share = number("partial_rotary_factor", Some(1.0))?;
    ensure!(share == 1.0, "`partial_rotary_factor` is not supported");
    let base = number("rope_theta", Some(base))?;
    let plain = (0..head_dim / 2).map(|pair| base.powf(2.0 * pair as f32 / head_dim as f32).recip());

    let kind = rope.get("rope_type").or(rope.get("type"));
    ensure!(
        kind.is_some() || !rope.contains_key("factor"),
        "the rope settings have a `factor` but no `rope_type`"
    );
    Ok(match kind.map_or(Some("default"), Value::as_str) {
        Some("default") => plain.collect(),
        Some("linear") => {
            let factor = number("factor", None)?;
            plain.map(|frequency| frequency / factor).collect()
        }
        Some("llama3") => {
            let factor = number("factor", None)?;
            let window = number("original_max_position_embeddings", None)?;
            let low = number("low_freq_factor", None)?;
            let high = number("high_freq_factor", None)?;
            // Pairs that turn often within the original window keep their speed; slow ones are stretched.
            let kept = |frequency: f32| ((window * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
            plain.map(|frequency| frequency * (kept(frequency) + (1.0 - kept(frequency)) / factor)).collect()
        }
        _ => bail!(
            "the rope kind {} is not supported; default, linear and llama3 are",
            kind.unwrap_or(&Value::Null)
        ),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Config;

    fn with_rope(scaling: Value) -> Vec<f32> {
        let config = json!({"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8,
            "num_hidden_layers": 1, "num_attention_heads": 1, "rope_theta": 10000, "rope_scaling": scaling});
        Config::parse(config).unwrap().frequencies
    }

    #[test]
    fn rope_kinds_scale_the_frequencies_as_published() {
        let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 1024});
        for (scaling, expected) in [
            (Value::Null, [1.0, 0.1, 0.01, 0.001]),
            (json!({"type": "linear", "factor": 2}), [0.5, 0.05, 0.005, 0.0005]),
            // The third pair turns 1.63 times in the window: 21% of the way from stretched to kept.
            (llama3, [1.0, 0.1, 0.003_086_76, 0.000_125]),
        ] {
            for (got, expected) in with_rope(scaling).into_iter().zip(expected) {
                assert!((got / expected - 1.0).abs() < 1e-5, "{got} is not {expected}");
            }
        }
    }
}
