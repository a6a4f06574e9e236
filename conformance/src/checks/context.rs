//! The end of the context window.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, chat, "A message past the context is refused, not cut.", |p| refuses(p, one_message(p))),
    check!(Required, history, "Earlier turns are not dropped to make a conversation fit.", |p| refuses(
        p,
        history(p)
    )),
    check!(Required, completions, "A raw prompt past the context is refused, not cut.", |p| refuses(
        p,
        p.completion(json!({"prompt": FILL}))
    )),
    check!(Required, streamed, "For a stream, too, the refusal is a status.", |p| refuses(
        p,
        one_message(p).metered()
    )),
    check!(Advice, code, "The error's code is `context_length_exceeded`, which agents match."),
    check!(Advice, message, "The error gives the limit and the length."),
    check!(Advice, large_limit, "A `max_tokens` past the context is served."),
    check!(Advice, full, "A reply that fills the context finishes there, with `length`."),
];

/// Past the common window of 128K tokens.
const UNKNOWN_WINDOW: usize = 140_000;
const MAX_WINDOW: usize = 16_000_000;
/// Filling a larger one takes too long, unless the user asks for it with `--context`.
const QUICK_WINDOW: usize = 2048;

fn one_message(p: &Probe) -> Request {
    p.chat(json!({"messages": [user(FILL)]}))
}

fn history(p: &Probe) -> Request {
    p.chat(json!({"messages": [user(FILL), {"role": "assistant", "content": "Yes"}, user("Hello")]}))
}

/// The refusal of `request`, filled with more words than the window holds.
pub(super) async fn overflows(p: &Probe, request: &Request, window: Option<usize>) -> Outcome<Rc<Reply>> {
    let words = window.unwrap_or(UNKNOWN_WINDOW).min(MAX_WINDOW) + 100;
    let reply = p.send_once(&request.filled(" the", words)).await?;
    if reply.is_ok() && reply.late_error().is_none() {
        let read = count(&reply, "prompt_tokens").or_else(|_| count(&reply, "input_tokens"));
        let read = read? + reply.count("cache_read_input_tokens").unwrap_or(0);
        need!(read < words as u64, "{words} words fit in the context; give its size with --context");
        return Err(NotPassed::Failed(format!("status 200, with {read} prompt tokens for {words} words")));
    }
    need!(reply.status != 413, "the body is refused before its tokens are counted; give --context");
    assure!(matches!(reply.status, 400 | 422), "{}", reply.summary());
    Ok(reply)
}

async fn refuses(p: &Probe, request: Request) -> Outcome {
    p.once(&if request.path == CHAT { p.chat(json!({})) } else { p.completion(json!({})) }).await?;
    overflows(p, &request, p.window()).await.map(drop)
}

async fn refusal(p: &Probe) -> Outcome<Rc<Reply>> {
    p.once(&p.chat(json!({}))).await?;
    match overflows(p, &one_message(p), p.window()).await {
        Err(NotPassed::Failed(_)) => skip("a message past the context is not refused"),
        other => other,
    }
}

async fn code(p: &Probe) -> Outcome {
    let reply = refusal(p).await?;
    assure!(reply.json["error"]["code"] == "context_length_exceeded", "{}", reply.summary());
    Ok(())
}

async fn message(p: &Probe) -> Outcome {
    let message = refusal(p).await?.message().replace(',', "");
    let numbers = message.split(|c: char| !c.is_ascii_digit()).filter(|digits| digits.len() >= 2).count();
    assure!(numbers >= 2, "{message:?}");
    Ok(())
}

async fn large_limit(p: &Probe) -> Outcome {
    let limit = p.window().unwrap_or(UNKNOWN_WINDOW).min(MAX_WINDOW) + 1000;
    let reply =
        p.send(&p.greedy(CHAT).await?.request.with(json!({"max_tokens": limit})).cut_after(2)).await?;
    assure!(reply.is_ok() && reply.late_error().is_none(), "{}", reply.summary());
    Ok(())
}

async fn full(p: &Probe) -> Outcome {
    let window = p.window().filter(|window| *window <= QUICK_WINDOW || p.options.context.is_some());
    let Some(window) = window.map(|window| window as u64) else {
        return skip("the context is large or unknown; give --context to fill it");
    };
    let request = p.chat(json!({"messages": [user(format!("Go on:{FILL}"))]}));
    let ten = p.prompt_tokens(&request.filled(" a", 10)).await?;
    let each = p.prompt_tokens(&request.filled(" a", 20)).await?.saturating_sub(ten) / 10;
    need!(each > 0 && window > ten + 8, "the context is too small for this check");
    let words = 10 + (window - ten - 6) / each;
    let Some(reply) =
        p.served_or_refused(&request.with(json!({"max_tokens": 24})).filled(" a", words as usize)).await?
    else {
        return skip("a `max_tokens` past the context is refused");
    };
    let total = count(&reply, "prompt_tokens")? + count(&reply, "completion_tokens")?;
    // The last token is never read back, so it needs no room.
    assure!(total <= window + 1, "{total} tokens in a context of {window}");
    need!(reply.first().finish != "stop", "the model ended the reply by itself");
    assure!(reply.first().finish == "length", "{:?} at {total} tokens", reply.first().finish);
    Ok(())
}
