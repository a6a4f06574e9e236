//! Tiny models with tokenizers. Ids below 256 are bytes, so a prompt's ids are easy to read.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::tiny::{HIDDEN, Tiny};

pub const WORDS: [u32; 3] = [256, 257, 258];
pub const BOS: u32 = 259;
pub const START: u32 = 260;
/// The three files name different end tokens.
pub const ENDS: [u32; 4] = [261, 262, 263, 264];
const SPECIAL: [&str; 6] = ["<s>", "<|im_start|>", "<|im_end|>", "</s>", "<|eot|>", "<|eom|>"];

const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
    {% endfor %}{{ preface }}<|im_start|>assistant\n{{ '' }}";

/// A tiny model with a tokenizer, which the binary can serve.
pub struct Model {
    pub weights: Tiny,
    pub sentencepiece: bool,
}

impl Model {
    /// Its `WORDS` are "an", " old" and " gate".
    pub fn random() -> Self {
        Self { weights: Tiny::new(), sentencepiece: false }
    }

    /// A model that follows each token of `chain` with the next. A chat prompt ends in a line feed.
    pub fn saying(chain: &[u32]) -> Self {
        let mut model = Self::random();
        for (_, (_, values)) in model.weights.tensors.iter_mut().filter(|(name, _)| !name.contains("norm")) {
            values.fill(0.0);
        }
        for (step, pair) in chain.windows(2).enumerate() {
            for (name, token) in [("model.embed_tokens.weight", pair[0]), ("lm_head.weight", pair[1])] {
                model.weights.tensors.get_mut(name).unwrap().1[token as usize * HIDDEN + step] = 8.0;
            }
        }
        model
    }

    /// Makes every token unlikely that is neither printable ASCII nor an end token. One dimension is kept positive for that.
    pub fn favour_plain_text(&mut self) {
        let tensors = &mut self.weights.tensors;
        tensors
            .get_mut("model.embed_tokens.weight")
            .unwrap()
            .1
            .iter_mut()
            .step_by(HIDDEN)
            .for_each(|it| *it = 1.0);
        for (_, (_, rows)) in
            tensors.iter_mut().filter(|(name, _)| name.contains("o_proj") || name.contains("down_proj"))
        {
            let width = rows.len() / HIDDEN;
            rows[..width].fill(0.0);
        }
        tensors.get_mut("model.norm.weight").unwrap().1.fill(4.0);
        for (token, weight) in
            (0..).zip(tensors.get_mut("lm_head.weight").unwrap().1.iter_mut().step_by(HIDDEN))
        {
            *weight = if (32..127).contains(&token) || token == ENDS[0] { 0.0 } else { -20.0 };
        }
    }

    pub fn write(&self, folder: &Path) {
        std::fs::create_dir_all(folder).unwrap();
        let mut weights = self.weights.clone();
        weights.config["eos_token_id"] = json!(ENDS[1]);
        weights.write(folder);
        let settings =
            json!({"bos_token": {"content": "<s>"}, "eos_token": "<|im_end|>", "chat_template": TEMPLATE});
        let generation = json!({"eos_token_id": ENDS[2..], "temperature": 0.6, "top_k": 20});
        for (name, json) in [
            ("tokenizer", self.tokenizer()),
            ("tokenizer_config", settings),
            ("generation_config", generation),
        ] {
            std::fs::write(folder.join(format!("{name}.json")), json.to_string()).unwrap();
        }
    }

    fn tokenizer(&self) -> Value {
        let mut stand_ins = '\u{100}'..;
        let bytes = (0..=255u8).map(|byte| match byte {
            _ if self.sentencepiece => format!("<0x{byte:02X}>"),
            0x21..=0x7e | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
            _ => stand_ins.next().unwrap().to_string(),
        });
        let words =
            if self.sentencepiece { ["▁slow", "▁night", "▁train"] } else { ["an", "Ġold", "Ġgate"] };
        let vocabulary: Map<_, _> =
            bytes.chain(words.map(str::to_owned)).zip(0..).map(|(token, id)| (token, json!(id))).collect();
        let added = SPECIAL.iter().zip(BOS..).map(|(token, id)| {
            json!({"id": id, "content": token, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
        });
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
        let pieces = json!({"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]});
        let sequence = [
            json!({"SpecialToken": {"id": "<s>", "type_id": 0}}),
            json!({"Sequence": {"id": "A", "type_id": 0}}),
        ];
        json!({
            "added_tokens": added.collect::<Value>(),
            // As left behind by a training run; it must cut nothing.
            "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
            "pre_tokenizer": if self.sentencepiece { &Value::Null } else { &byte_level },
            "post_processor": {"type": "TemplateProcessing", "single": sequence, "pair": sequence,
                "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}}},
            "decoder": if self.sentencepiece { &pieces } else { &byte_level },
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": self.sentencepiece},
        })
    }
}

/// A prompt's ids as text, with each control token in braces.
pub fn spelled(ids: &Value) -> String {
    let decode = |id: &Value| match id.as_u64().unwrap() as u32 {
        byte @ ..256 => vec![byte as u8],
        BOS => b"{bos}".to_vec(),
        START => b"{start}".to_vec(),
        _ => b"{end}".to_vec(),
    };
    String::from_utf8(ids.as_array().unwrap().iter().flat_map(decode).collect()).unwrap()
}
