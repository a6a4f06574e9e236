//! Quantised matrices, as the libraries that define each format packed them. `packed.py` has those write `packed.json`.

use roundhouse_kernels::Tensor;
use serde_json::{Value, json};

use super::*;

const MATRIX: &str = "m.weight";

fn cases() -> serde_json::Map<String, Value> {
    serde_json::from_str(include_str!("packed.json")).unwrap()
}

fn open(case: &Value) -> Result<Weights> {
    let hex = case["file"].as_str().unwrap();
    let bytes =
        Vec::from_iter((0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()));
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("model.safetensors"), bytes)?;
    Weights::open(folder.path())?.for_decoder(&[], Packing::read(&case["config"])?)
}

fn shape(case: &Value) -> [usize; 2] {
    serde_json::from_value(case["shape"].clone()).unwrap()
}

#[test]
fn each_format_has_the_values_that_its_own_library_packed_and_stays_in_blocks() {
    let mut formats = Vec::new();
    for (name, case) in cases().iter() {
        let [outputs, inputs] = shape(case);
        let mut weights = open(case).unwrap();
        // Backwards, since the layers choose rows too.
        let matrix = weights.take(MATRIX, &[outputs, inputs]).unwrap().select((0..outputs).rev());
        weights.finish().unwrap();
        let expected: Vec<f32> = serde_json::from_value(case["products"].clone()).unwrap();
        for (row, expected) in matrix.values().unwrap().chunks(inputs).rev().zip(expected) {
            let got: f32 =
                row.iter().enumerate().map(|(input, value)| value * ((input * input) as f32).sin()).sum();
            // Scales are rounded to float16.
            let length = row.iter().map(|value| value * value).sum::<f32>().sqrt();
            assert!((got - expected).abs() < 0.005 * length, "{name}: {got} is not {expected}");
        }
        formats.push(format!("{name} {:?}", matrix.dtype()));
    }
    assert_eq!(
        formats.join(", "),
        "awq INT4_G128, awq_64 Q4_1, gptq INT4_G128, gptq_32 Q4_0, gptq_8 Q8_0, gptq_reordered INT4_G128, W4A16 INT4_G128, W4A16_ASYM INT4_G128, \
         W8A16 Q8_0, W8A8 Q8_0, FP8_BLOCK FP8_G64, MXFP4A16 MXFP4, NVFP4A16 NVFP4, FP8_DYNAMIC FP8_G64, \
         modelopt NVFP4, fp8 FP8_G64, mxfp4 MXFP4"
    );
}

#[test]
fn a_packed_matrix_of_another_shape_is_refused() {
    for (name, case) in cases() {
        let [outputs, inputs] = shape(&case);
        for shape in
            [[2 * outputs, inputs], [outputs, 2 * inputs], [outputs, 8], [1, 1], [outputs - 1, inputs + 1]]
        {
            assert!(open(&case).unwrap().take(MATRIX, &shape).is_err(), "{name} is taken as {shape:?}");
        }
    }
}

#[test]
fn a_matrix_keeps_its_values_in_another_order_of_inputs() {
    let take = |name: &str| open(&cases()[name]).unwrap().take(MATRIX, &shape(&cases()[name])).unwrap();
    let [plain, reordered] = ["gptq", "gptq_reordered"].map(take);
    assert!(plain.input_order().is_none() && reordered.input_order().is_some());
    for (matrix, order) in [(&plain, reordered.input_order()), (&reordered, None)] {
        let moved = matrix.clone().in_order(order).unwrap();
        assert_eq!(moved.input_order(), order);
        for (got, expected) in moved.values().unwrap().into_iter().zip(matrix.values().unwrap()) {
            assert!((got - expected).abs() <= expected.abs() / 256.0, "{got} is not {expected}");
        }
    }
}

#[test]
fn groups_of_unequal_size_are_refused() {
    let mut case = cases()["gptq"].clone();
    // In `g_idx`, the first group takes an input of the second.
    let [first, second] = ["00000000", "01000000"];
    let boundary = first.repeat(128) + second;
    case["file"] = json!(case["file"].as_str().unwrap().replace(&boundary, &first.repeat(129)));
    let error = open(&case).unwrap().take(MATRIX, &shape(&case)).err().unwrap();
    assert!(
        format!("{error:#}").contains("`m.g_idx` must give each of its 2 groups 128 inputs"),
        "{error:#}"
    );
}

#[test]
fn what_cannot_be_unpacked_is_named() {
    let three_bits = json!({"0": {"weights": {"type": "int", "num_bits": 3}}});
    for (config, cause) in [
        (json!({"quant_method": "awq", "version": "GEMV"}), "gemm"),
        (json!({"quant_method": "gptq", "bits": 3}), "bits"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "marlin"),
        (json!({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}), "W4A8_AWQ"),
        (json!({"quant_method": "compressed-tensors", "config_groups": three_bits}), "3 bits"),
        (
            json!({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}),
            "transform_config",
        ),
    ] {
        assert!(Packing::read(&config).err().unwrap().to_string().contains(cause), "{config}");
    }
}
