//! The route that continues a raw prompt.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, shape, "A completion has the API's shape.", |p| shape(p, Loose)),
    check!(
        Required,
        nulls,
        "Fields that must be there even when null are, and no other is null.",
        |p| shape(p, Exact)
    ),
    check!(Required, raw, "A prompt is not wrapped in the chat template."),
    check!(Required, default_length, "Without `max_tokens` a completion has at most 16 tokens."),
    check!(Required, zero_tokens, "`max_tokens: 0` generates nothing."),
    check!(Required, prompt_list, "Each prompt of a list gets the choice that it would get alone, in order."),
    check!(Required, token_ids, "A list of token ids is the prompt, as it is."),
    check!(Required, echo, "`echo` puts the prompt before the text.", |p| echo(p, false)),
    check!(Required, echo_streamed, "`echo` puts the prompt before a streamed text.", |p| echo(p, true)),
    check!(Required, echo_logprobs, "`echo` scores each prompt token but the first, cached or not."),
    check!(Required, suffix, "`suffix` reaches the prompt."),
];

async fn shape(p: &Probe, nulls: Nulls) -> Outcome {
    shaped(&*p.once(&p.completion(json!({}))).await?, "completion", nulls)
}

async fn raw(p: &Probe) -> Outcome {
    // A start token, a leading space and the letter, at the very most.
    let tokens = p.prompt_tokens(&p.completion(json!({"prompt": "a"}))).await?;
    assure!(tokens <= 5, "{tokens} prompt tokens for one letter");
    Ok(())
}

async fn default_length(p: &Probe) -> Outcome {
    let request = p.greedy(COMPLETIONS).await?.request.without("max_tokens");
    let reply = p.ok(&request.cut_after(24)).await?;
    assure!(reply.pieces.len() <= 17, "{} pieces or more", reply.pieces.len());
    need!(reply.first().finish == "length", "the model ended the text by itself");
    Ok(())
}

async fn zero_tokens(p: &Probe) -> Outcome {
    let request = p.greedy(COMPLETIONS).await?.request.with(json!({"max_tokens": 0}));
    let said = p.ok(&request.cut_after(4)).await?.said();
    assure!(said.is_empty(), "{said:?}");
    Ok(())
}

async fn prompt_list(p: &Probe) -> Outcome {
    let first = p.greedy(COMPLETIONS).await?;
    let second = p.yardstick(first.request.with(json!({"prompt": "Seven ships sailed"}))).await?;
    let prompts = [&first, &second].map(|greedy| &greedy.request.json["prompt"]);
    let reply = p.ok(&first.request.with(json!({"prompt": prompts}))).await?;
    assure!(reply.choices.keys().eq(&[0, 1]), "choices numbered {:?}", reply.choices.keys());
    p.same(&first, &first.text, &reply.choices[&0].said()).await?;
    p.same(&second, &second.text, &reply.choices[&1].said()).await
}

async fn token_ids(p: &Probe) -> Outcome {
    let tokens = p.prompt_tokens(&p.completion(json!({"prompt": [70, 71, 72, 73, 74, 75, 76]}))).await?;
    assure!(tokens == 7, "{tokens} prompt tokens for 7 ids");
    Ok(())
}

async fn echo(p: &Probe, stream: bool) -> Outcome {
    let greedy = p.greedy(COMPLETIONS).await?;
    let said = p.ok(&greedy.request.with(json!({"echo": true, "stream": stream}))).await?.said();
    match said.strip_prefix(text(&greedy.request.json["prompt"])) {
        Some(rest) => p.same(&greedy, &greedy.text, rest).await,
        None => Err(NotPassed::Failed(format!("{said:?}"))),
    }
}

async fn echo_logprobs(p: &Probe) -> Outcome {
    // A server that takes 0 for no limit would run on and on.
    let limit = if zero_tokens(p).await.is_ok() { 0 } else { 1 };
    let prompt =
        "Rails are steel, sleepers are wood, and the ballast under both of them is made of broken stone.";
    let request = p.completion(json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": limit}));
    for _ in 0..2 {
        let reply = p.ok(&request).await?;
        let scores = items(&reply.json["choices"][0]["logprobs"]["token_logprobs"]);
        let tokens = count(&reply, "prompt_tokens")?;
        // A start token may have no entry.
        let complete = (scores.len() as u64).abs_diff(tokens) <= 1 && !scores.is_empty();
        assure!(complete, "{} scores for {tokens} prompt tokens", scores.len());
        assure!(scores[0].is_null() && scores[1..].iter().all(Value::is_number), "{}", json!(scores));
    }
    Ok(())
}

async fn suffix(p: &Probe) -> Outcome {
    let without = p.prompt_tokens(&p.completion(json!({}))).await?;
    let with = p.prompt_tokens(&p.completion(json!({"suffix": " and that is the end of it."}))).await?;
    assure!(with > without, "{with} prompt tokens with it, and {without} without");
    Ok(())
}
