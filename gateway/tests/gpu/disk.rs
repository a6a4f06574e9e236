//! The prefix cache on disk, with a GPU's layout.

use roundhouse_testkit::{Model, reference};
use serde_json::json;

use crate::checkpoint::reported;
use crate::shim::{CUDA, HIP, Machine, stop};

#[test]
#[ignore = "needs a C++ compiler"]
fn blocks_windows_and_states_come_back_after_a_restart() {
    let cache = tempfile::tempdir().unwrap();
    for (name, libraries, device) in
        [("gemma4_small", CUDA, "cuda"), ("qwen3_5_text", CUDA, "cuda"), ("glm", HIP, "hip")]
    {
        let start = || {
            let machine = Machine::with(libraries);
            Model { weights: reference::model(name), sentencepiece: false }
                .write(&machine.folder.path().join("m"));
            machine.serve(&[
                "--device",
                device,
                "--kv-cache-tokens",
                "256",
                "--kv-cache-dir",
                cache.path().to_str().unwrap(),
            ])
        };
        let fields =
            json!({"prompt": reference::prompt()[..44], "max_tokens": 3, "logprobs": 0, "ignore_eos": true});
        let before = start();
        assert_eq!(before.complete(fields.clone()).usage()[1], 0, "{name}");
        let from_memory = before.complete(fields.clone());
        stop(before);
        let from_disk = start().complete(fields);
        assert_eq!(
            (from_disk.usage(), reported(&from_disk)),
            ([44, 32, 3], reported(&from_memory)),
            "{name}"
        );
    }
}
