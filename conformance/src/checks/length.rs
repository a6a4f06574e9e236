//! Limits on a reply's length, and how a reply ends.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, max_tokens, "`max_tokens` cuts a chat reply short.", |p| max_tokens(p, CHAT)),
    check!(Required, completions, "`max_tokens` cuts a completion short.", |p| max_tokens(p, COMPLETIONS)),
    check!(
        Required,
        max_completion_tokens,
        "`max_completion_tokens` alone cuts a reply short, with `length`."
    ),
    check!(Required, one_token, "A limit of 1 gives one token."),
    check!(Required, finish_reason, "A reply that is cut short finishes with `length`."),
    check!(Advice, no_default, "Without a limit, a chat reply is not cut short."),
    check!(Required, end, "A reply that the model ends finishes with `stop`."),
    check!(Advice, end_token, "The end token's text is not in the reply."),
    check!(Advice, min_tokens, "`min_tokens` keeps a reply going.", |p| goes_on(
        p,
        json!({"min_tokens": ROOMY})
    )),
    check!(Advice, ignore_eos, "`ignore_eos` keeps a reply going.", |p| goes_on(
        p,
        json!({"ignore_eos": true})
    )),
];

/// `reply` must be the first `limit` tokens of the yardstick.
async fn cut(p: &Probe, greedy: &Greedy, reply: &Reply, limit: u64) -> Outcome {
    let said = reply.said();
    let tokens = reply.count("completion_tokens");
    assure!(tokens.is_none_or(|tokens| tokens <= limit), "{} tokens: {said:?}", tokens.unwrap_or(0));
    assure!(said.len() < greedy.text.len(), "{said:?}, as long as with a limit of {TOKENS}");
    if greedy.text.starts_with(whole(&said)) { Ok(()) } else { p.same(greedy, &greedy.text, &said).await }
}

async fn max_tokens(p: &Probe, path: &str) -> Outcome {
    let greedy = p.greedy(path).await?;
    cut(p, &greedy, &*p.once(&greedy.request.with(json!({"max_tokens": 3}))).await?, 3).await
}

async fn max_completion_tokens(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let request = greedy.request.without("max_tokens").with(json!({"max_completion_tokens": 3}));
    let reply = p.ok(&request.metered().cut_after(TOKENS as usize)).await?;
    cut(p, &greedy, &reply, 3).await?;
    assure!(reply.first().finish == "length", "the finish reason {:?}", reply.first().finish);
    Ok(())
}

async fn one_token(p: &Probe) -> Outcome {
    let request = p.greedy(CHAT).await?.request.with(json!({"max_tokens": 1}));
    let tokens = count(&*p.firm(&request).await?, "completion_tokens")?;
    assure!(tokens == 1, "{tokens} tokens");
    Ok(())
}

async fn finish_reason(p: &Probe) -> Outcome {
    let reply = p.once(&p.greedy(CHAT).await?.request.with(json!({"max_tokens": 3}))).await?;
    assure!(reply.first().finish == "length", "{:?}", reply.first().finish);
    Ok(())
}

async fn no_default(p: &Probe) -> Outcome {
    p.default_limit()
        .await?
        .map_or(Ok(()), |limit| Err(NotPassed::Failed(format!("`length` after {limit} tokens"))))
}

async fn end(p: &Probe) -> Outcome {
    let reply = p.ending().await?.reply;
    assure!(reply.first().finish == "stop", "{:?}", reply.first().finish);
    Ok(())
}

async fn end_token(p: &Probe) -> Outcome {
    let said = p.ending().await?.text;
    let ends =
        ["<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end|>", "<|return|>", "<end_of_turn>", "</s>"];
    assure!(!ends.iter().any(|end| said.trim_end().ends_with(end)), "{said:?}");
    Ok(())
}

async fn goes_on(p: &Probe, fields: Value) -> Outcome {
    let tokens = count(&*p.ok(&p.ending().await?.request.with(fields)).await?, "completion_tokens")?;
    assure!(tokens == ROOMY, "{tokens} tokens of {ROOMY}");
    Ok(())
}
