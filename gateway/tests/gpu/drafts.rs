//! Draft models and draft heads on a GPU.

use roundhouse_testkit::heads;
use serde_json::json;

use crate::shim::{CUDA, Machine};

#[test]
#[ignore = "needs a C++ compiler"]
fn a_model_that_drafts_for_itself_has_guesses_confirmed() {
    let server = Machine::with(CUDA).serve(&["--device", "cuda", "--draft", "m", "--kv-cache-tokens", "256"]);
    let fields = json!({"prompt": [65, 66], "max_tokens": 12, "ignore_eos": true});
    assert_eq!(server.complete(fields).ok().json()["usage"]["completion_tokens"], 12);
    assert!(server.metric("backend_confirmed_tokens_total", "") > 0.0);
}

#[test]
#[ignore = "needs a C++ compiler"]
fn both_kinds_of_head_guess_what_they_do_in_transformers() {
    for name in ["qwen3_5_moe_text", "gemma4_small"] {
        let machine = Machine::with(CUDA);
        heads::write(name, machine.folder.path());
        let server = machine.serve(&["--device", "cuda", "--kv-cache-tokens", "256"]);
        server.complete(heads::first_round(name)).ok();
        assert_eq!(server.metric("backend_confirmed_tokens_total", ""), 2.0, "{name}");
    }
}
