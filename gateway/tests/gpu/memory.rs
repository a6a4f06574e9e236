//! What weights take of a GPU's memory, which the driver gives out in pages of 2 MiB.

use roundhouse_testkit::Model;
use serde_json::json;

use crate::checkpoint::{self, logprobs};
use crate::shim::{CUDA, Machine};

const LAYERS: usize = 24;
/// Makes a layer's last matrix a little larger than half a page, and the one before it than a page.
const INTERMEDIATE: usize = 6560;
const HIDDEN: usize = 80;

/// The usual model with many layers, each of which has other weights in its feed-forward.
fn deep_model(intermediate: usize) -> Model {
    let mut model = checkpoint::model();
    let weights = &mut model.weights;
    weights.config["num_hidden_layers"] = json!(LAYERS);
    weights.config["intermediate_size"] = json!(intermediate);
    for (name, (shape, values)) in weights.tensors.clone() {
        let Some(module) = name.strip_prefix("model.layers.0.") else { continue };
        let shape = Vec::from_iter(shape.iter().map(|size| if *size == 112 { intermediate } else { *size }));
        for layer in 0..LAYERS {
            // Zeros for the most part, so that the sums stay small.
            let mut own = vec![0.0; shape.iter().product()];
            own[..values.len()].copy_from_slice(&values);
            own[..values.len()].rotate_left(layer);
            weights.tensors.insert(format!("model.layers.{layer}.{module}"), (shape.clone(), own));
        }
    }
    model
}

#[test]
#[ignore = "needs a C++ compiler"]
fn matrices_share_pages_and_keep_their_values() {
    let machines = [112, INTERMEDIATE].map(|intermediate| {
        let machine = Machine::with(CUDA);
        deep_model(intermediate).write(&machine.folder.path().join("m"));
        machine
    });
    let [small, large] = machines.map(|machine| machine.serve(&["--device", "cuda", "--step-tokens", "4"]));

    // A token takes 512 bytes in each layer, and the pool 95% of what the weights leave.
    let [before, after] = [&small, &large].map(|server| server.metric("backend_kv_capacity_tokens", ""));
    let taken = (before - after) * (512 * LAYERS) as f64 / 0.95;
    let weights = (LAYERS * 3 * (INTERMEDIATE - 112) * HIDDEN * 2) as f64;
    // In allocations of their own they would take twice their size.
    assert!((1.0..1.5).contains(&(taken / weights)), "{taken} bytes for {weights}");

    let cpu = Machine::with(&[]);
    let model = large.folder.path().join("m");
    std::fs::remove_dir_all(cpu.folder.path().join("m")).unwrap();
    std::os::unix::fs::symlink(model, cpu.folder.path().join("m")).unwrap();
    for (got, expected) in logprobs(&large, 3).into_iter().zip(logprobs(&cpu.serve(&[]), 3)) {
        assert!((got - expected).abs() < 0.1, "{got} and {expected}");
    }
}
