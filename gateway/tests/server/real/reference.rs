//! SmolLM2 against what transformers computes in float32.

use roundhouse_native::Isa;
use roundhouse_testkit::Server;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{SMOL, given, serve, shared};

#[derive(Deserialize)]
pub struct Case {
    pub messages: Value,
    pub prompt_ids: Vec<u32>,
    pub output_ids: Vec<u32>,
    pub logprobs: Vec<f64>,
    margins: Vec<f64>,
}

pub fn cases() -> Vec<Case> {
    let cases = Vec::from_iter(
        shared("reference/smollm2-135m-greedy.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()),
    );
    assert!(!cases.is_empty());
    cases
}

impl Case {
    /// The tokens before the first that led by less than 0.1, where rounding may decide.
    pub fn certain(&self) -> &[u32] {
        &self.output_ids[..self.margins.iter().take_while(|margin| **margin >= 0.1).count()]
    }
}

/// The tokens and logprobs of `ids`, scored by the server.
fn scored(server: &Server, ids: &[u32]) -> Value {
    server.complete(json!({"prompt": ids, "echo": true, "logprobs": 0, "max_tokens": 0})).pieces(0)[0]["logprobs"].take()
}

#[test]
#[ignore = "needs ../shared and SmolLM2"]
fn greedy_tokens_and_logprobs_match_transformers_on_every_vector_instruction_set_here() {
    for isa in
        Isa::ALL.into_iter().filter(|isa| isa.is_available() && (*isa != Isa::Scalar || *isa == Isa::best()))
    {
        let (server, mut worst) =
            (serve(&[SMOL, "--name", "m", "--device", "cpu", "--isa", &isa.to_string()]), 0f64);
        for case in cases() {
            let (start, certain) = (case.prompt_ids.len(), case.certain().len());
            let fed = scored(&server, &[&case.prompt_ids[..], &case.output_ids].concat());
            for (index, expected) in case.logprobs.iter().enumerate() {
                worst = worst.max((fed["token_logprobs"][start + index].as_f64().unwrap() - expected).abs());
            }

            let reply = server
                .chat(json!({"messages": case.messages, "max_tokens": certain.max(1), "logprobs": true}));
            assert_eq!(reply.usage()[0], start as u64);
            let entries = reply.pieces(0)[0]["logprobs"]["content"].take();
            for index in (0..certain).filter(|index| fed["tokens"][start + index] != "<|im_end|>") {
                assert_eq!(entries[index]["token"], fed["tokens"][start + index], "{isa}");
                // Decoded one by one from a cached prefix, or all in one prompt: the same bits.
                assert_eq!(entries[index]["logprob"], fed["token_logprobs"][start + index], "{isa}");
            }
        }
        println!("{isa}: the largest difference in a logprob is {worst:.4}");
        assert!(worst < 0.1, "{isa}: a logprob is off by {worst}");
    }
}

#[test]
#[ignore = "needs ../shared, SmolLM2 and SMOL_GGUF"]
fn a_gguf_file_alone_answers_to_the_bit_as_its_folder_does() {
    let file = given("SMOL_GGUF");
    let servers =
        [SMOL, file.to_str().unwrap()].map(|model| serve(&[model, "--name", "m", "--device", "cpu"]));
    for case in cases().into_iter().take(3) {
        let [folder, file] = servers.each_ref().map(|server| {
            let reply = server.chat(json!({"messages": case.messages, "max_tokens": 12, "logprobs": true}));
            (reply.usage()[0], reply.pieces(0))
        });
        assert_eq!((file.0, &file), (case.prompt_ids.len() as u64, &folder));
    }
}
