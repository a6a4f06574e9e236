//! The models and adapters of `references.py`, and what transformers and PEFT computed for them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use safetensors::Dtype;
use serde_json::Value;

use super::tiny::Tiny;

static ALL: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("references.json")).unwrap());

pub fn prompt() -> Vec<u32> {
    serde_json::from_value(ALL["prompt"].clone()).unwrap()
}

/// The logprob of each of the prompt's tokens but the first.
pub fn expected(name: &str) -> Vec<f64> {
    serde_json::from_value(ALL[name]["logprobs"].clone()).unwrap()
}

/// The name of each model.
pub fn models() -> impl Iterator<Item = &'static str> {
    ALL.as_object()
        .unwrap()
        .iter()
        .filter(|(_, case)| case.get("published").is_some())
        .map(|(name, _)| name.as_str())
}

/// With its config spelled as the family's authors published theirs.
pub fn model(name: &str) -> Tiny {
    Tiny { config: ALL[name]["published"].clone(), ..saved(name) }
}

/// With the config that transformers or PEFT saved.
pub fn saved(name: &str) -> Tiny {
    Tiny {
        config: ALL[name]["saved"].clone(),
        tensors: tensors(&ALL[name]["shapes"]),
        dtype: Dtype::BF16,
        shards: 1,
    }
}

/// The formula's tensors, for an object of names and shapes.
pub(crate) fn tensors(shapes: &Value) -> BTreeMap<String, (Vec<usize>, Vec<f32>)> {
    let tensors = shapes.as_object().unwrap().iter().map(|(name, shape)| {
        let shape: Vec<usize> = serde_json::from_value(shape.clone()).unwrap();
        (name.clone(), (shape.clone(), weights(name, &shape)))
    });
    tensors.collect()
}

pub fn weights(name: &str, shape: &[usize]) -> Vec<f32> {
    // Adler-32.
    let (low, high) = name.bytes().fold((1, 0), |(low, high), byte| {
        let low = (low + u32::from(byte)) % 65521;
        (low, (high + low) % 65521)
    });
    let divisor = if shape.len() > 1 && shape[shape.len() - 1] > 64 { 256.0 } else { 128.0 };
    let endings = ["norm.weight", "norm_f.weight", "layer_scalar", "scale"];
    let is_factor = endings.iter().any(|ending| name.ends_with(ending)) || name.contains("layernorm_");
    let value = |index: u32| {
        let mut x = index.wrapping_mul(0x9E37_79B9).wrapping_add(high << 16 | low);
        for (shift, factor) in [(16, 0x85EB_CA6B), (13, 0xC2B2_AE35), (16, 1)] {
            x = (x ^ x >> shift).wrapping_mul(factor);
        }
        ((x % 81) as f32 - 40.0) / divisor + f32::from(is_factor)
    };
    (0..shape.iter().product::<usize>() as u32).map(value).collect()
}

pub fn write_adapter(adapter: &Tiny, folder: &Path) {
    std::fs::create_dir_all(folder).unwrap();
    adapter.write(folder);
    for name in ["config.json", "model.safetensors"] {
        std::fs::rename(folder.join(name), folder.join(format!("adapter_{name}"))).unwrap();
    }
}

/// The median and the largest difference, over as many as there are of `got`.
pub fn differences(got: &[f64], expected: &[f64]) -> [f64; 2] {
    assert!((20..=expected.len()).contains(&got.len()));
    let mut all = Vec::from_iter(got.iter().zip(expected).map(|(got, expected)| (got - expected).abs()));
    all.sort_by(f64::total_cmp);
    [all[all.len() / 2], all[all.len() - 1]]
}
