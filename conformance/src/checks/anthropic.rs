//! Anthropic's Messages API, where a server has it.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, shape, "A message, whole or streamed, has the API's shape.", |p| shape(p, Loose)),
    check!(Required, nulls, "A message has the fields that must be there even when null.", |p| shape(
        p, Exact
    )),
    check!(Required, blocks, "Each streamed block has its own start, deltas and stop, and loses nothing."),
    check!(
        Advice,
        agent_fields,
        "A request with `cache_control`, `thinking` and `context_management` is served."
    ),
    check!(Advice, billing_header, "A billing header that opens the system prompt is left out of it."),
    check!(Advice, overflow, "A prompt past the context is refused with `prompt is too long`."),
];

async fn plain(p: &Probe) -> Outcome<(Request, Rc<Reply>)> {
    let messages = &p.greedy(CHAT).await?.request.json["messages"];
    let request =
        p.client.request("/v1/messages", json!({"messages": messages, "max_tokens": 8, "temperature": 0}));
    let reply = p.offered(&request).await?;
    Ok((request, reply))
}

async fn shape(p: &Probe, nulls: Nulls) -> Outcome {
    let (request, reply) = plain(p).await?;
    shaped(&reply, "anthropic_message", nulls)?;
    shaped(&*p.once(&request.streamed()).await?, "anthropic_event", nulls)
}

async fn blocks(p: &Probe) -> Outcome {
    let (request, _) = plain(p).await?;
    // Sent again, so that both find the prompt cached and round alike.
    let unstreamed = p.ok(&request).await?;
    let reply = p.ok(&request.streamed()).await?;
    let words = |block: &Value| format!("{}{}", text(&block["thinking"]), text(&block["text"]));
    let mut open = false;
    let mut blocks = 0;
    let mut said = String::new();
    for event in reply.chunks() {
        let Some(step) = text(&event["type"]).strip_prefix("content_block_") else { continue };
        assure!(event["index"] == blocks && open == (step != "start"), "out of turn, {event}");
        open = step != "stop";
        blocks += u64::from(!open);
        said += &(words(&event["content_block"]) + &words(&event["delta"]));
    }
    let ends = reply.chunks().next_back().is_some_and(|event| event["type"] == "message_stop");
    assure!(ends && !open, "a stream that ends with a block or the message still open");
    let expected: String = items(&unstreamed.json["content"]).iter().map(words).collect();
    let lost = said != expected && (expected.ends_with(&said) || expected.starts_with(&said));
    assure!(!lost, "{said:?} in place of {expected:?}");
    Ok(())
}

async fn agent_fields(p: &Probe) -> Outcome {
    let system = json!([{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]);
    let fields =
        json!({"system": system, "thinking": {"type": "disabled"}, "context_management": {"edits": []}});
    p.firm(&plain(p).await?.0.with(fields)).await.map(drop)
}

async fn billing_header(p: &Probe) -> Outcome {
    let request = plain(p).await?.0;
    let mut sizes = Vec::new();
    let blocks = ["x-anthropic-billing-header: cc_version=2.1; cch=4f2a1;", "Be brief."]
        .map(|text| json!({"type": "text", "text": text}));
    for system in [&blocks[1..], &blocks] {
        let reply = p.ok(&request.with(json!({"system": system, "max_tokens": 1}))).await?;
        let cached = ["cache_read_input_tokens", "cache_creation_input_tokens"]
            .map(|name| reply.count(name).unwrap_or(0));
        sizes.push(count(&reply, "input_tokens")? + cached[0] + cached[1]);
    }
    assure!(sizes[0] == sizes[1], "{} prompt tokens with it, and {} without", sizes[1], sizes[0]);
    Ok(())
}

async fn overflow(p: &Probe) -> Outcome {
    let request = plain(p).await?.0.with(json!({"messages": [user(FILL)], "max_tokens": 1}));
    let reply = super::context::overflows(p, &request, p.window()).await?;
    assure!(reply.message().starts_with("prompt is too long"), "{}", reply.summary());
    Ok(())
}
