//! `tekken.json` and `tiktoken.model`, against mistral-common and tiktoken.

use std::process::Command;

use roundhouse_testkit::Fake;
use serde_json::{Value, json};

use super::given;
use crate::tokenizer_files::serve;

#[test]
#[ignore = "needs OPENAI_PYTHON, with mistral-common"]
fn a_ranked_vocabulary_gives_the_ids_that_its_own_library_does() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/real/ranked_tokenizers.py");
    for kind in ["tekken", "kimi", "tiktoken"] {
        let mut answers: Vec<(String, Value)> = Vec::new();
        let server = serve(&Fake::agreeable(), |folder| {
            let output =
                Command::new(given("OPENAI_PYTHON")).args([script, kind]).arg(folder).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            answers = serde_json::from_slice(&output.stdout).unwrap();
        });
        assert_eq!(answers.len(), 20);
        for (text, expected) in answers {
            let ids = server.post("/tokenize", json!({"prompt": text})).ok().json()["tokens"].take();
            assert!(ids == expected, "{kind} differs on {text:?}");
        }
    }
}
