//! Token counts, which bills and quotas rest on.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Advice, present, "A whole reply counts its prompt and its output."),
    check!(Required, total, "`total_tokens` is the sum of the two counts."),
    check!(Required, output, "A reply that is cut at `max_tokens` counts that many."),
    check!(
        Required,
        prompt,
        "Twenty more words add at least twenty prompt tokens, and no more than their bytes."
    ),
    check!(Required, cached_prompt, "A prompt counts in full when it is cached."),
    check!(
        Required,
        cached_tokens,
        "`cached_tokens` is no more than what an earlier prompt can have shared."
    ),
    check!(Required, prompt_list, "A list of prompts counts as their sum."),
    check!(Required, chunk, "`include_usage` adds a last chunk with usage and no choices.", |p| chunk(
        p, CHAT
    )),
    check!(Required, completion_chunk, "`include_usage` does the same for completions.", |p| chunk(
        p,
        COMPLETIONS
    )),
    check!(Required, one_chunk, "No other chunk has usage."),
    check!(Required, not_asked, "Without `include_usage`, every chunk has a choice."),
];

async fn present(p: &Probe) -> Outcome {
    let reply = p.once(&p.chat(json!({}))).await?;
    assure!(
        reply.count("prompt_tokens") > Some(0) && reply.count("completion_tokens").is_some(),
        "{}",
        reply.usage
    );
    Ok(())
}

async fn total(p: &Probe) -> Outcome {
    let reply = p.once(&p.chat(json!({}))).await?;
    let sum = count(&reply, "prompt_tokens")? + count(&reply, "completion_tokens")?;
    assure!(reply.count("total_tokens") == Some(sum), "{}", reply.usage);
    Ok(())
}

async fn output(p: &Probe) -> Outcome {
    let reply = p.greedy(CHAT).await?.reply;
    let tokens = count(&reply, "completion_tokens")?;
    assure!(tokens == TOKENS, "{tokens} for a limit of {TOKENS}");
    Ok(())
}

async fn prompt(p: &Probe) -> Outcome {
    let short = p.prompt_tokens(&p.chat(json!({}))).await?;
    let long = p.chat(json!({"messages": [user(format!("Hello{}", " the".repeat(20)))]}));
    let long = p.prompt_tokens(&long).await?;
    assure!((short + 20..=short + 80).contains(&long), "{short} tokens, and then {long}");
    Ok(())
}

/// A prompt that the server has not seen, sent twice.
async fn twice(p: &Probe) -> Outcome<[Rc<Reply>; 2]> {
    let request = p.chat(json!({"messages": [user(unseen(60))]}));
    Ok([p.ok(&request).await?, p.ok(&request).await?])
}

pub(super) fn unseen(words: usize) -> String {
    format!("{}{}", fastrand::u64(..), " a".repeat(words))
}

pub(super) fn cached(reply: &Reply) -> Outcome<u64> {
    let tokens = reply.usage["prompt_tokens_details"]["cached_tokens"].as_u64();
    tokens.map_or_else(|| skip("the server does not report `cached_tokens`"), Ok)
}

async fn cached_prompt(p: &Probe) -> Outcome {
    let [first, second] = twice(p).await?;
    let first = count(&first, "prompt_tokens")?;
    let second = count(&second, "prompt_tokens")?;
    assure!(first == second, "{first} tokens, and then {second}");
    Ok(())
}

async fn cached_tokens(p: &Probe) -> Outcome {
    let [first, second] = twice(p).await?;
    assure!(cached(&second)? <= count(&second, "prompt_tokens")?, "{}", second.usage);
    let new = count(&first, "prompt_tokens")?.saturating_sub(cached(&first).unwrap_or(0));
    assure!(new >= 60, "{}, for 60 words that are new", first.usage);
    Ok(())
}

async fn prompt_list(p: &Probe) -> Outcome {
    let prompts = ["Rails are steel", "Sleepers are made of wood"];
    let mut sum = 0;
    for prompt in prompts {
        sum += p.prompt_tokens(&p.completion(json!({"prompt": prompt}))).await?;
    }
    let both = p.prompt_tokens(&p.completion(json!({"prompt": prompts}))).await?;
    assure!(both == sum, "{both} prompt tokens in place of {sum}");
    Ok(())
}

async fn chunk(p: &Probe, path: &str) -> Outcome {
    let reply = p.once(&p.greedy(path).await?.request.metered()).await?;
    let last = reply.chunks().next_back().unwrap_or(&Value::Null);
    assure!(last["choices"] == json!([]) && last["usage"]["total_tokens"].is_u64(), "the last chunk {last}");
    Ok(())
}

async fn one_chunk(p: &Probe) -> Outcome {
    let reply = p.once(&p.greedy(CHAT).await?.request.metered()).await?;
    let chunks = reply.chunks().filter(|chunk| !chunk["usage"].is_null()).count();
    assure!(chunks <= 1, "{chunks} chunks with usage");
    Ok(())
}

async fn not_asked(p: &Probe) -> Outcome {
    for chunk in p.once(&p.greedy(CHAT).await?.request.streamed()).await?.chunks() {
        assure!(!items(&chunk["choices"]).is_empty(), "{chunk}");
    }
    Ok(())
}
