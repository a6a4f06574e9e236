//! Bad requests, and how they are refused.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, shape, "An error has the API's shape.", |p| shape(p, Loose)),
    check!(Required, nulls, "An error has `param` and `code`, even when null.", |p| shape(p, Exact)),
    check!(Required, content_type, "An error is `application/json`."),
    check!(Advice, names_field, "An error names the field that is wrong."),
    check!(
        Required,
        streamed,
        "A bad request for a stream is refused by its status, not inside a 200.",
        |p| refuses(p, json!({"temperature": "hot", "stream": true}))
    ),
    check!(Required, malformed_json, "A body that is not JSON is refused.", |p| body(p, "{\"model\": ")),
    check!(Required, not_an_object, "A body that is a list is refused.", |p| body(p, "[]")),
    check!(Required, no_messages, "A chat without `messages` is refused."),
    check!(Required, empty_messages, "An empty list of messages is refused.", |p| refuses(
        p,
        json!({"messages": []})
    )),
    check!(Required, unknown_role, "An unknown role is refused.", |p| refuses(
        p,
        json!({"messages": [{"role": "stoker", "content": "Hi"}]})
    )),
    check!(Required, content, "A number for content is refused.", |p| refuses(
        p,
        json!({"messages": [user(7)]})
    )),
    check!(Required, wrong_type, "A word for a number is refused.", |p| refuses(p, json!({"top_p": "high"}))),
    check!(Required, temperature, "A temperature below 0 is refused.", |p| refuses(
        p,
        json!({"temperature": -1})
    )),
    check!(Required, top_p, "A `top_p` above 1 is refused.", |p| refuses(p, json!({"top_p": 1.5}))),
    check!(Required, penalty, "A penalty above 2 is refused.", |p| refuses(
        p,
        json!({"presence_penalty": 3})
    )),
    check!(Required, n, "`n: 0` is refused.", |p| refuses(p, json!({"n": 0}))),
    check!(Required, top_logprobs, "A `top_logprobs` below 0 is refused.", |p| refuses(
        p,
        json!({"logprobs": true, "top_logprobs": -2})
    )),
    check!(Advice, max_tokens, "A `max_tokens` below 0 is refused."),
    check!(Required, unknown_model, "An unknown model is a 404, not another model's reply."),
    check!(Advice, unknown_route, "An unknown route is a 404 with an error in JSON."),
    check!(Advice, wrong_method, "A GET of the chat route is a 404 or a 405."),
    check!(Advice, empty_prompt, "A prompt of no tokens is refused.", |p| prompt(p, json!([]))),
    check!(Advice, prompt_id, "A prompt with an id beyond the vocabulary is refused.", |p| prompt(
        p,
        json!([70, NO_TOKEN])
    )),
    check!(Advice, bias_id, "A bias for an id beyond the vocabulary is refused.", |p| refuses(
        p,
        json!({"logit_bias": {NO_TOKEN.to_string(): 1}})
    )),
    check!(Advice, stop_id, "A stop id beyond the vocabulary is refused.", |p| refuses(
        p,
        json!({"stop_token_ids": [NO_TOKEN]})
    )),
];

/// An id that no vocabulary reaches.
pub(super) const NO_TOKEN: u32 = 99_999_999;

async fn refuses(p: &Probe, fields: Value) -> Outcome {
    p.refused(&p.chat(fields)).await.map(drop)
}

/// Some error or other, whatever its status.
async fn error(p: &Probe) -> Outcome<Rc<Reply>> {
    let reply = p.send_once(&p.chat(json!({"messages": 7}))).await?;
    assure!(!reply.is_ok(), "{}", reply.summary());
    Ok(reply)
}

async fn shape(p: &Probe, nulls: Nulls) -> Outcome {
    shaped(&*error(p).await?, "error", nulls)
}

async fn content_type(p: &Probe) -> Outcome {
    let reply = error(p).await?;
    assure!(
        reply.header("content-type").starts_with("application/json"),
        "{:?}",
        reply.header("content-type")
    );
    Ok(())
}

async fn names_field(p: &Probe) -> Outcome {
    let reply = p.send(&p.chat(json!({"temperature": "hot"}))).await?;
    need!(!reply.is_ok(), "a word for a number is served");
    assure!(reply.text().to_lowercase().contains("temperature"), "{}", reply.summary());
    Ok(())
}

async fn body(p: &Probe, body: &str) -> Outcome {
    p.refused(&p.chat(json!({})).rewritten(|_| body.to_owned())).await.map(drop)
}

async fn no_messages(p: &Probe) -> Outcome {
    p.refused(&p.chat(json!({})).without("messages")).await.map(drop)
}

async fn max_tokens(p: &Probe) -> Outcome {
    p.refused(&p.chat(json!({"max_tokens": -5})).cut_after(2)).await.map(drop)
}

async fn unknown_model(p: &Probe) -> Outcome {
    let reply = p.send(&p.chat(json!({"model": "conformance-no-such-model"}))).await?;
    assure!(reply.status == 404, "{}", reply.summary());
    Ok(())
}

async fn unknown_route(p: &Probe) -> Outcome {
    let reply = p.send(&Request::post("/v1/no-such-route", json!({}))).await?;
    assure!(reply.status == 404 && reply.json["error"]["message"].is_string(), "{}", reply.summary());
    Ok(())
}

async fn wrong_method(p: &Probe) -> Outcome {
    let reply = p.send(&Request::get(CHAT)).await?;
    // OpenAI itself lists stored completions here.
    assure!(matches!(reply.status, 404 | 405) || reply.json["object"] == "list", "{}", reply.summary());
    Ok(())
}

async fn prompt(p: &Probe, ids: Value) -> Outcome {
    p.refused(&p.completion(json!({"prompt": ids}))).await.map(drop)
}
