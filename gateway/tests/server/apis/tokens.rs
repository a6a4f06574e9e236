//! `/tokenize` and `/detokenize`.

use serde_json::json;

use super::*;

#[test]
fn each_servers_spelling_gets_its_own_reply_and_no_engine_is_asked() {
    let fake = Fake::agreeable();
    let server = Server::over(&fake, "", "");
    let tokenize = |body| server.post("/tokenize", body).ok().json();
    assert_eq!(tokenize(json!({"prompt": "Hé"}))["tokens"], json!([BOS, 72, 195, 169]));
    assert_eq!(
        tokenize(json!({"content": "H", "with_pieces": true}))["tokens"],
        json!([{"id": 72, "piece": "H"}])
    );
    assert_eq!(tokenize(json!({"inputs": "Hi"}))[2], json!({"id": 105, "text": "i", "start": 1, "stop": 2}));
    let text = server.post("/detokenize", json!({"tokens": [72, 195, 169]})).json();
    assert_eq!(text, json!({"prompt": "Hé", "content": "Hé"}));
    server.post("/detokenize", json!({"tokens": [9999]})).error(400, "9999");

    let messages = says("<|im_end|>");
    let counted = tokenize(json!({"messages": messages}));
    assert_eq!(fake.jobs().len(), 0);
    server.chat(json!({"messages": messages})).ok();
    assert_eq!(counted["tokens"], fake.last_job()["prompt"]);
}
