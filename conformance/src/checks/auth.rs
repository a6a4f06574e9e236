//! Keys, on a server that has them.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, missing_key, "A request without a key is a 401.", |p| shut_out(p, Key::Absent)),
    check!(Required, wrong_key, "A request with a wrong key is a 401.", |p| shut_out(p, Key::Wrong)),
    check!(Required, shape, "A 401 has the API's error shape."),
    check!(Advice, secret, "An error does not repeat the key that was sent."),
    check!(Advice, other_routes, "No other route that reaches the model is open without a key."),
];

/// The reply to `key`, from a server that wants keys.
async fn knock(p: &Probe, key: Key) -> Outcome<Rc<Reply>> {
    need!(p.client.server.key.is_some(), "no --key was given");
    let with = async |key| p.send_once(&p.chat(json!({})).keyed(key)).await;
    need!(
        !with(Key::Absent).await?.is_ok() || !with(Key::Wrong).await?.is_ok(),
        "the server takes any key, or none"
    );
    with(key).await
}

async fn shut_out(p: &Probe, key: Key) -> Outcome {
    let reply = knock(p, key).await?;
    assure!(reply.status == 401, "{}", reply.summary());
    Ok(())
}

async fn shape(p: &Probe) -> Outcome {
    let reply = knock(p, Key::Wrong).await?;
    need!(!reply.is_ok(), "a wrong key is served");
    shaped(&reply, "error", Loose)
}

async fn secret(p: &Probe) -> Outcome {
    let reply = knock(p, Key::Wrong).await?;
    assure!(!format!("{:?}{}", reply.headers, reply.text()).contains(Key::WRONG), "{}", reply.summary());
    Ok(())
}

async fn other_routes(p: &Probe) -> Outcome {
    knock(p, Key::Absent).await?;
    let fields = json!({"prompt": "Hi", "input": "Hi", "inputs": "Hi", "text": "Hi", "content": "Hi"});
    let body =
        p.chat(fields).with(json!({"parameters": {"max_new_tokens": 1}, "options": {"num_predict": 1}})).json;
    for path in [
        COMPLETIONS,
        EMBEDDINGS,
        "/v1/responses",
        "/v1/messages",
        "/",
        "/generate",
        "/invocations",
        "/tokenize",
        "/api/chat",
    ] {
        let reply = p.send(&Request::post(path, body.clone()).keyed(Key::Absent)).await?;
        assure!(matches!(reply.status, 401 | 403..=405), "at {path}, {}", reply.summary());
    }
    Ok(())
}
