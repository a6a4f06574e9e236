//! How a stream is framed.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, content_type, "A stream is `text/event-stream`."),
    check!(Required, framing, "Each event is unnamed, and its data is one JSON object."),
    check!(Required, done, "A chat stream ends with one `data: [DONE]` and a blank line.", |p| done(p, CHAT)),
    check!(Required, shape, "Each chat chunk has the API's shape.", |p| shape(p, CHAT, Loose)),
    check!(Required, nulls, "Each chunk has `finish_reason`, even when null.", |p| shape(p, CHAT, Exact)),
    check!(Required, role, "The first delta has the role `assistant`."),
    check!(Advice, role_once, "No later delta repeats the role, which some clients would append."),
    check!(Required, one_id, "All chunks have the same id."),
    check!(Required, one_finish, "Exactly one chunk has a finish reason."),
    check!(Required, finish_last, "No text follows the finish reason."),
    check!(Advice, unbuffered, "Text is sent as it is made, not all at the end."),
    check!(Required, off, "`stream: false` gives a whole reply."),
    check!(Required, completion_shape, "Each completion chunk has the API's shape.", |p| shape(
        p,
        COMPLETIONS,
        Loose
    )),
    check!(Required, completion_done, "A completion stream ends with `data: [DONE]`.", |p| done(
        p,
        COMPLETIONS
    )),
];

async fn stream(p: &Probe, path: &str) -> Outcome<Rc<Reply>> {
    let fields = json!({"max_tokens": 6, "stream": true});
    let reply = p.once(&if path == CHAT { p.chat(fields) } else { p.completion(fields) }).await?;
    assure!(!reply.events.is_empty(), "no event, in {}", reply.summary());
    Ok(reply)
}

async fn content_type(p: &Probe) -> Outcome {
    let reply = stream(p, CHAT).await?;
    assure!(
        reply.header("content-type").starts_with("text/event-stream"),
        "{:?}",
        reply.header("content-type")
    );
    Ok(())
}

async fn framing(p: &Probe) -> Outcome {
    for event in &stream(p, CHAT).await?.events {
        assure!(["", "message"].contains(&&*event.name), "an event named {:?}", event.name);
        assure!(event.json.is_object() || event.data == "[DONE]", "the data {:?}", event.data);
    }
    Ok(())
}

async fn done(p: &Probe, path: &str) -> Outcome {
    let reply = stream(p, path).await?;
    let first = reply.events.iter().position(|event| event.data == "[DONE]");
    assure!(first.is_some(), "a stream that ends without it");
    assure!(first == Some(reply.events.len() - 1), "events after it");
    Ok(())
}

async fn shape(p: &Probe, path: &str, nulls: Nulls) -> Outcome {
    shaped(&*stream(p, path).await?, if path == CHAT { "chat_chunk" } else { "completion" }, nulls)
}

async fn role(p: &Probe) -> Outcome {
    opens_with_role(&*stream(p, CHAT).await?)
}

pub(super) fn opens_with_role(reply: &Reply) -> Outcome {
    for index in reply.choices.keys() {
        let first = reply.deltas().find(|choice| choice["index"] == *index).unwrap_or(&Value::Null);
        assure!(first["delta"]["role"] == "assistant", "{first}");
    }
    Ok(())
}

async fn role_once(p: &Probe) -> Outcome {
    let roles = stream(p, CHAT).await?.deltas().filter(|choice| choice["delta"]["role"].is_string()).count();
    assure!(roles <= 1, "{roles} deltas with a role");
    Ok(())
}

async fn one_id(p: &Probe) -> Outcome {
    let reply = stream(p, CHAT).await?;
    let mut ids = Vec::from_iter(reply.chunks().map(|chunk| text(&chunk["id"])));
    ids.dedup();
    assure!(ids.len() == 1, "{ids:?}");
    Ok(())
}

pub(super) fn finishes(reply: &Reply) -> Vec<&str> {
    reply.deltas().filter_map(|choice| choice["finish_reason"].as_str()).collect()
}

async fn one_finish(p: &Probe) -> Outcome {
    let reply = stream(p, CHAT).await?;
    assure!(finishes(&reply).len() == 1, "{:?}", finishes(&reply));
    Ok(())
}

async fn finish_last(p: &Probe) -> Outcome {
    let reply = stream(p, CHAT).await?;
    for choice in reply.deltas().skip_while(|choice| choice["finish_reason"].is_null()).skip(1) {
        assure!(text(&choice["delta"]["content"]).is_empty(), "{choice}");
    }
    Ok(())
}

async fn unbuffered(p: &Probe) -> Outcome {
    let request = p.greedy(CHAT).await?.request.streamed();
    let reply = p.ok(&request.with(json!({"max_tokens": 48}))).await?;
    let took = (reply.ended - reply.sent).as_secs_f64();
    if reply.pieces.first().is_some_and(|(first, _)| (reply.ended - *first).as_secs_f64() > took / 10.0) {
        return Ok(());
    }
    // Once may be a hiccup, here or there.
    let short = p.ok(&request.with(json!({"max_tokens": 1}))).await?;
    let reply = p.ok(&request.with(json!({"max_tokens": 48}))).await?;
    let short = (short.ended - short.sent).as_secs_f64();
    let took = (reply.ended - reply.sent).as_secs_f64();
    need!(took > 4.0 * short + 0.25, "the reply is made too quickly to tell");
    let spread = reply.pieces.first().map_or(0.0, |(first, _)| (reply.ended - *first).as_secs_f64());
    assure!(spread > took / 10.0, "all text in the last {spread:.3} s of {took:.3} s");
    Ok(())
}

async fn off(p: &Probe) -> Outcome {
    let reply = p.firm(&p.chat(json!({"stream": false}))).await?;
    assure!(reply.json.is_object(), "{}", reply.summary());
    Ok(())
}
