//! Ollama's own API, where a server has it.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, lines, "`/api/chat` streams lines of JSON unless it is told not to."),
    check!(Required, last_line, "The last line has `done`, its reason and the token counts."),
];

async fn chat(p: &Probe) -> Outcome<(Rc<Reply>, Vec<Value>)> {
    let messages = &p.greedy(CHAT).await?.request.json["messages"];
    let fields = json!({"messages": messages, "options": {"num_predict": 6, "temperature": 0}});
    let reply = p.offered(&p.client.request("/api/chat", fields)).await?;
    let lines = reply.text().lines().map(|line| serde_json::from_str(line).unwrap_or_default()).collect();
    Ok((reply, lines))
}

async fn lines(p: &Probe) -> Outcome {
    let (reply, lines) = chat(p).await?;
    let kind = reply.header("content-type");
    assure!(
        kind.starts_with("application/x-ndjson") && lines.iter().all(Value::is_object),
        "{kind:?}, {}",
        reply.summary()
    );
    Ok(())
}

async fn last_line(p: &Probe) -> Outcome {
    let last = chat(p).await?.1.pop().unwrap_or_default();
    let counted = last["prompt_eval_count"].is_u64() && last["eval_count"].is_u64();
    assure!(last["done"] == true && last["done_reason"].is_string() && counted, "{last}");
    Ok(())
}
