//! The draft heads of `heads.py`, and texts that follow what transformers guesses with them.

use std::path::Path;
use std::sync::LazyLock;

use serde_json::Value;

use crate::tiny::Tiny;
use crate::{Model, reference};

/// The models of [`reference`] that have one.
pub const MODELS: [&str; 5] = ["qwen3_5", "qwen3_5_moe_text", "qwen3_next", "gemma4_small", "gemma4"];

static ALL: LazyLock<Value> = LazyLock::new(|| serde_json::from_str(include_str!("heads.json")).unwrap());

/// A prompt, and the reply that goes with [`right_guesses`]. Up to the end of the first round, both are ASCII.
pub fn text(name: &str) -> (Vec<u32>, Vec<u32>) {
    let mut prompt: Vec<u32> = serde_json::from_value(ALL[name]["text"].clone()).unwrap();
    let reply = prompt.split_off(ALL["prompt_tokens"].as_u64().unwrap() as usize);
    (prompt, reply)
}

/// For each round of two guesses, how many are right.
pub fn right_guesses() -> Vec<u64> {
    serde_json::from_value(ALL["right"].clone()).unwrap()
}

/// The model, with its head's tensors unless the head is a model of its own.
pub fn model(name: &str) -> (Tiny, Option<Tiny>) {
    let mut model = reference::saved(name);
    let tensors = reference::tensors(&ALL[name]["shapes"]);
    let Some(config) = ALL[name].get("config") else {
        model.tensors.extend(tensors);
        return (model, None);
    };
    let head = Tiny { config: config.clone(), tensors, ..model };
    (model, Some(head))
}

/// Writes the model to the folder `m`, and such a head to `m-assistant`.
pub fn write(name: &str, parent: &Path) {
    let (model, head) = model(name);
    for (folder, weights) in [("m", Some(model)), ("m-assistant", head)] {
        if let Some(weights) = weights {
            Model { weights, sentencepiece: false }.write(&parent.join(folder));
        }
    }
}

/// The fields of a completion that is made to be the first round of the text, and one more token.
pub fn first_round(name: &str) -> Value {
    let (prompt, reply) = text(name);
    let choice = String::from_iter(reply[..3].iter().map(|token| char::from(*token as u8))) + "!";
    serde_json::json!({"prompt": prompt, "guided_choice": [choice], "max_tokens": 4, "temperature": 0})
}
