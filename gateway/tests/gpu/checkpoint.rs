//! A model whose sizes suit a GPU, saved plainly or as FP8.

use std::path::Path;

use roundhouse_testkit::{Model, Reply, Server, merged};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::shim::Machine;

/// A layer's weights are float8 codes of this exponent, either sign and any fraction, over 32.
const EXPONENT: u8 = 0x40;

pub fn model() -> Model {
    let (mut model, mut rng) = (Model::random(), fastrand::Rng::with_seed(1));
    let sizes = json!({"hidden_size": 80, "intermediate_size": 112, "head_dim": 64});
    model.weights.config = merged(model.weights.config, sizes);
    for (shape, values) in model.weights.tensors.values_mut() {
        for size in shape.iter_mut() {
            *size = [(40, 80), (50, 112), (48, 256), (24, 128)]
                .iter()
                .find(|(old, _)| old == size)
                .map_or(*size, |new| new.1);
        }
        let weight = |_| {
            if shape.len() == 1 { 1.0 } else { f32::from(rng.i8(8..16) * [1, -1][rng.usize(..2)]) / 128.0 }
        };
        *values = (0..shape.iter().product()).map(weight).collect();
    }
    model
}

/// Rewrites the layers' matrices as float8, with no loss. Those of attention get one scale, and the
/// others one for each row, of which every second is halved.
pub fn save_as_fp8(folder: &Path, quantization: Value) {
    let (plain, path) = (model().weights, folder.join("model.safetensors"));
    let old = std::fs::read(&path).unwrap();
    let mut tensors: Vec<(String, Dtype, Vec<usize>, Vec<u8>)> = Vec::new();
    for (name, view) in SafeTensors::deserialize(&old).unwrap().tensors() {
        let (shape, values) = plain.tensors[&name].clone();
        if !name.contains("_proj") {
            tensors.push((name, view.dtype(), shape, view.data().to_vec()));
            continue;
        }
        let scales = if name.contains("mlp") { vec![shape[0], 1] } else { vec![] };
        let halved = |row: usize| u8::from(!scales.is_empty() && row % 2 == 1);
        let code = |(i, x): (usize, &f32)| {
            u8::from(*x < 0.0) << 7 | (EXPONENT + 8 * halved(i / shape[1]) + (x.abs() * 128.0) as u8 - 8)
        };
        let codes = values.iter().enumerate().map(code).collect();
        let bytes = (0..scales.iter().product())
            .flat_map(|row| (1.0 / f32::from(32u8 << halved(row))).to_le_bytes())
            .collect();
        tensors.push((format!("{name}_scale"), Dtype::F32, scales, bytes));
        tensors.push((
            name.replace("weight", "input_scale"),
            Dtype::F32,
            vec![],
            1f32.to_le_bytes().to_vec(),
        ));
        tensors.push((name, Dtype::F8_E4M3, shape, codes));
    }
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &path).unwrap();
    let config = merged(plain.config, json!({"quantization_config": quantization}));
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

pub fn reported(reply: &Reply) -> Vec<f64> {
    let logprobs = reply.pieces(0)[0]["logprobs"]["token_logprobs"].take();
    logprobs.as_array().unwrap().iter().filter_map(Value::as_f64).collect()
}

/// The logprob of each token but the first.
pub fn scores(server: &Server, prompt: &[usize]) -> Vec<f64> {
    let scores =
        reported(&server.complete(json!({"prompt": prompt, "echo": true, "logprobs": 0, "max_tokens": 0})));
    assert_eq!(scores.len(), prompt.len() - 1);
    scores
}

/// Those of a prompt of `len` tokens.
pub fn logprobs(server: &Server, len: usize) -> Vec<f64> {
    scores(server, &Vec::from_iter((0..len).map(|i| 33 + (i * i + len) % 90)))
}

#[test]
fn an_fp8_checkpoint_is_widened_on_the_cpu() {
    let expected = logprobs(&Machine::with(&[]).serve(&[]), 30);
    let groups = json!({"group_0": {"weights": {"type": "float", "num_bits": 8}}});
    for quantization in [
        json!({"quant_method": "fp8"}),
        json!({"quant_method": "compressed-tensors", "config_groups": groups}),
    ] {
        let machine = Machine::with(&[]);
        save_as_fp8(&machine.folder.path().join("m"), quantization);
        assert_eq!(logprobs(&machine.serve(&[]), 30), expected);
    }
}
