//! Log probabilities.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, shape, "`logprobs: true` gives entries of the API's shape."),
    check!(Required, not_asked, "There are none unless they are asked for."),
    check!(Required, count, "There is one entry for each token.", |p| one_each(p)),
    check!(Required, text, "The entries spell the text.", |p| spelling(p, CHAT, json!({}))),
    check!(Required, sampled, "An entry is for the token that was drawn, not the likeliest.", |p| {
        spelling(p, CHAT, json!({"temperature": 1.5}))
    }),
    check!(Required, range, "They are logarithms of probabilities that sum to at most 1."),
    check!(Required, top_count, "`top_logprobs` sets the number of alternatives."),
    check!(Required, top_absent, "Without `top_logprobs` there are no alternatives."),
    check!(Advice, top_order, "Alternatives come likeliest first."),
    check!(Required, top_agrees, "A token has the same logprob among the alternatives."),
    check!(Required, finite, "Each is a finite number, even when sampling rules tokens out."),
    check!(Advice, raw, "They are the model's own, whatever the temperature."),
    check!(Advice, neutral, "Asking for them does not change the text."),
    check!(Required, completions, "A completion's come as lists of tokens, scores and alternatives."),
    check!(Required, completion_text, "A completion's tokens spell its text, spaces and all.", |p| {
        spelling(p, COMPLETIONS, json!({}))
    }),
    check!(Required, offsets, "`text_offset` steps by each token's length."),
];

async fn scored(p: &Probe) -> Outcome<Rc<Reply>> {
    p.scored(&p.greedy(CHAT).await?).await
}

async fn shape(p: &Probe) -> Outcome {
    let reply = p.once(&p.greedy(CHAT).await?.request.scored(5)).await?;
    let logprobs = &reply.json["choices"][0]["logprobs"];
    assure!(!items(&logprobs["content"]).is_empty(), "the logprobs {logprobs}");
    crate::schema::validate("logprobs", Loose, logprobs).map_err(NotPassed::Failed)
}

async fn not_asked(p: &Probe) -> Outcome {
    let reply = p.greedy(CHAT).await?.reply;
    assure!(reply.first().tokens.is_empty(), "{} entries", reply.first().tokens.len());
    Ok(())
}

async fn one_each(p: &Probe) -> Outcome {
    let reply = scored(p).await?;
    let entries = reply.first().tokens.len() as u64;
    let tokens = count(&reply, "completion_tokens")?;
    let plain =
        reply.said().is_ascii() && reply.first().reasoning.is_empty() && reply.first().finish == "length";
    need!(entries == tokens || plain, "some tokens are not whole characters of the content");
    assure!(entries == tokens, "{entries} entries for {tokens} tokens");
    Ok(())
}

pub(super) fn spells(reply: &Reply) -> Outcome {
    spelled_by_tokens(reply.first())
}

pub(super) fn spelled_by_tokens(choice: &Choice) -> Outcome {
    need!(choice.reasoning.is_empty(), "the model reasons first; turn that off with --extra");
    // A control token may have an entry, and has no text.
    let is_control = |token: &Token| {
        let marked = [('<', '>'), ('[', ']')]
            .iter()
            .any(|(a, b)| token.text.starts_with(*a) && token.text.ends_with(*b));
        marked && !choice.content.contains(&token.text)
    };
    let bytes = Vec::from_iter(
        choice.tokens.iter().filter(|token| !is_control(token)).flat_map(|token| token.bytes.clone()),
    );
    // Bytes that are no character may be replaced or left out.
    let [spelled, said] =
        [&*String::from_utf8_lossy(&bytes), &choice.content].map(|text| text.replace('\u{fffd}', ""));
    assure!(spelled == said, "{spelled:?} for the text {said:?}");
    Ok(())
}

async fn spelling(p: &Probe, path: &str, fields: Value) -> Outcome {
    let greedy = p.greedy(path).await?;
    p.scored(&greedy).await?;
    let reply = p.once(&greedy.request.scored(5).with(fields)).await?;
    let verdict = spells(&reply);
    // Without `bytes`, a part of a character cannot be spelled.
    let has_bytes = reply.json["choices"][0]["logprobs"]["content"][0]["bytes"].is_array();
    let partial =
        reply.first().tokens.iter().any(|token| token.text.starts_with("bytes:")) || !reply.said().is_ascii();
    need!(verdict.is_ok() || has_bytes || !partial, "some tokens are not whole characters");
    verdict
}

async fn range(p: &Probe) -> Outcome {
    for token in &scored(p).await?.first().tokens {
        let sum: f64 = token.top.iter().map(|other| other.logprob.exp()).sum();
        assure!(
            token.logprob <= 1e-4 && sum <= 1.02,
            "{} for {:?}, with alternatives that sum to {sum}",
            token.logprob,
            token.text
        );
    }
    Ok(())
}

async fn alternatives(p: &Probe, fields: Value, expected: usize) -> Outcome {
    scored(p).await?;
    let reply = p.ok(&p.greedy(CHAT).await?.request.with(json!({"logprobs": true})).with(fields)).await?;
    // The API allows fewer "in rare cases".
    let most = reply.first().tokens.iter().map(|token| token.top.len()).max();
    assure!(most.is_some(), "no logprobs");
    assure!(most == Some(expected), "up to {} in place of {expected}", most.unwrap_or(0));
    Ok(())
}

async fn top_count(p: &Probe) -> Outcome {
    alternatives(p, json!({"top_logprobs": 3}), 3).await
}

async fn top_absent(p: &Probe) -> Outcome {
    alternatives(p, json!({}), 0).await
}

async fn top_order(p: &Probe) -> Outcome {
    for token in &scored(p).await?.first().tokens {
        let scores = Vec::from_iter(token.top.iter().map(|other| other.logprob));
        assure!(scores.is_sorted_by(|a, b| a >= b), "{scores:?}");
    }
    Ok(())
}

async fn top_agrees(p: &Probe) -> Outcome {
    for token in scored(p).await?.first().tokens.iter().filter(|token| token.text.is_ascii()) {
        let listed = Vec::from_iter(
            token.top.iter().filter(|other| other.bytes == token.bytes).map(|other| other.logprob),
        );
        let agrees = listed.is_empty() || listed.iter().any(|score| (score - token.logprob).abs() < 1e-3);
        assure!(agrees, "{} for {:?}, and {listed:?} among the alternatives", token.logprob, token.text);
    }
    Ok(())
}

pub(super) fn all_finite(reply: &Reply) -> Outcome {
    assure!(!reply.first().tokens.is_empty(), "no logprobs");
    for token in reply.first().tokens.iter().flat_map(|token| token.top.iter().chain([token])) {
        assure!(token.logprob.is_finite(), "no number for {:?}", token.text);
    }
    Ok(())
}

async fn finite(p: &Probe) -> Outcome {
    scored(p).await?;
    let request = p.greedy(CHAT).await?.request.scored(5);
    all_finite(&*p.ok(&request.with(json!({"temperature": 1, "top_k": 1, "top_p": 0.01}))).await?)
}

async fn raw(p: &Probe) -> Outcome {
    scored(p).await?;
    let request = p.greedy(CHAT).await?.request.scored(5);
    let mut spans = Vec::new();
    for temperature in [0.5, 2.0] {
        let reply = p.ok(&request.with(json!({"temperature": temperature, "max_tokens": 4}))).await?;
        let top = reply.first().tokens.first().map_or(&[][..], |token| &token.top);
        need!(top.len() == 5, "the first token has too few alternatives");
        spans.push(top[0].logprob - top[4].logprob);
    }
    // Scaled by these temperatures, one would be four times the other.
    assure!(
        spans[0] <= 2.0 * spans[1] + p.options.tolerance,
        "alternatives that span {:.2} at 0.5, and {:.2} at 2",
        spans[0],
        spans[1]
    );
    Ok(())
}

async fn neutral(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    p.same(&greedy, &greedy.text, &p.scored(&greedy).await?.said()).await
}

async fn completions(p: &Probe) -> Outcome {
    let reply = p.once(&p.greedy(COMPLETIONS).await?.request.scored(5)).await?;
    let logprobs = &reply.json["choices"][0]["logprobs"];
    let lengths = ["tokens", "token_logprobs", "top_logprobs"].map(|name| items(&logprobs[name]).len());
    assure!(lengths[0] > 0 && lengths == [lengths[0]; 3], "lists of {lengths:?} entries, in {logprobs}");
    crate::schema::validate("text_logprobs", Loose, logprobs).map_err(NotPassed::Failed)
}

async fn offsets(p: &Probe) -> Outcome {
    let reply = p.scored(&p.greedy(COMPLETIONS).await?).await?;
    let logprobs = &reply.json["choices"][0]["logprobs"];
    let tokens = items(&logprobs["tokens"]);
    let offsets = items(&logprobs["text_offset"]);
    need!(!tokens.is_empty(), "the server gives no list of tokens");
    need!(
        reply.said().is_ascii() && tokens.iter().map(text).collect::<String>() == reply.said(),
        "the tokens are not plain text"
    );
    let steps = offsets.windows(2).zip(tokens).all(|(pair, token)| {
        pair[0].as_u64().is_some_and(|start| pair[1] == start.saturating_add(text(token).len() as u64))
    });
    assure!(steps && offsets.len() == tokens.len(), "{} for {}", json!(offsets), json!(tokens));
    Ok(())
}
