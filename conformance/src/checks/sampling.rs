//! What each sampling parameter does.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Advice, greedy, "Temperature 0 gives the same text each time."),
    check!(Required, likeliest, "Temperature 0 takes the likeliest token."),
    check!(Required, temperature, "A high temperature gives varied texts."),
    check!(Advice, tiny_temperature, "A temperature of 1e-7 gives the greedy text.", |p| narrows(
        p,
        json!({"temperature": 1e-7})
    )),
    check!(Required, top_p, "`top_p: 1e-9` gives the greedy text at any temperature.", |p| narrows(
        p,
        json!({"top_p": 1e-9})
    )),
    check!(Advice, top_k, "`top_k: 1` gives the greedy text at any temperature.", |p| narrows(
        p,
        json!({"top_k": 1})
    )),
    check!(Advice, top_k_rank, "`top_k: 2` draws from the two likeliest tokens."),
    check!(Advice, min_p, "`min_p: 0.5` draws no token under half as likely as the best."),
    check!(Required, frequency_penalty, "`frequency_penalty` moves tokens that were used.", |p| penalty(
        p,
        "frequency_penalty"
    )),
    check!(Required, presence_penalty, "`presence_penalty` moves tokens that were used.", |p| penalty(
        p,
        "presence_penalty"
    )),
    check!(Advice, repetition_penalty, "`repetition_penalty` moves tokens that were used."),
    check!(Required, logit_bias, "A bias of 100 leaves only that token."),
    check!(Required, logit_bias_size, "Of two biased tokens, the one with the far larger bias wins."),
];

async fn greedy(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    for _ in 0..2 {
        p.repeats(&greedy, &greedy.request).await?;
    }
    Ok(())
}

/// Each token of `reply` must be no less likely than `floor` says, given its alternatives.
fn drawn_above(p: &Probe, reply: &Reply, floor: impl Fn(&[Token]) -> f64) -> Outcome {
    let tokens = Vec::from_iter(reply.first().tokens.iter().filter(|token| token.lead().is_some()));
    need!(!tokens.is_empty(), "the server gives no logprobs");
    for token in tokens {
        let floor = floor(&token.top);
        let best = &token.top[0];
        let above = token.logprob >= floor - p.options.tolerance;
        assure!(
            above,
            "{:?} at {:.2}, where {:?} has {:.2}",
            token.text,
            token.logprob,
            best.text,
            best.logprob
        );
    }
    Ok(())
}

async fn likeliest(p: &Probe) -> Outcome {
    drawn_above(p, &*p.scored(&p.greedy(CHAT).await?).await?, |top| top[0].logprob)
}

async fn temperature(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let mut samples = vec![greedy.text.clone()];
    for _ in 0..4 {
        samples.push(p.ok(&greedy.request.with(json!({"temperature": 1.8}))).await?.said());
    }
    p.must_vary(&greedy, &samples).await
}

async fn narrows(p: &Probe, fields: Value) -> Outcome {
    let greedy = p.sampling().await?;
    let request = greedy.request.with(json!({"temperature": 1.8})).with(fields);
    // A sample that strays at a near tie proves nothing, but the next may stray elsewhere.
    let mut verdict = Ok(());
    for _ in 0..3 {
        match p.repeats(&greedy, &request).await {
            Err(NotPassed::Skipped(reason)) => verdict = Err(NotPassed::Skipped(reason)),
            other => drop(other?),
        }
    }
    verdict
}

async fn sampled_above(p: &Probe, fields: Value, floor: fn(&[Token]) -> f64) -> Outcome {
    let greedy = p.sampling().await?;
    p.scored(&greedy).await?;
    let request = greedy.request.scored(5).with(json!({"max_tokens": 24})).with(fields);
    for _ in 0..2 {
        drawn_above(p, &*p.ok(&request).await?, floor)?;
    }
    Ok(())
}

async fn top_k_rank(p: &Probe) -> Outcome {
    sampled_above(p, json!({"temperature": 1.8, "top_k": 2}), |top| top[1].logprob).await
}

async fn min_p(p: &Probe) -> Outcome {
    // At temperature 1, it does not matter whether a server applies the temperature first.
    sampled_above(p, json!({"temperature": 1, "min_p": 0.5}), |top| top[0].logprob + 0.5f64.ln()).await
}

/// Passes if one of `values` changes a greedy text. If none does, `should` tells from logprobs whether one had to.
async fn moves(p: &Probe, name: &str, values: [f64; 2], should: impl Fn(&[Token], f64) -> bool) -> Outcome {
    let mut missed = None;
    for request in [p.repetitive(), p.greedy(CHAT).await?.request.with(json!({"max_tokens": 32}))] {
        let greedy = p.yardstick(request).await?;
        for value in values {
            let request = greedy.request.with(json!({name: value}));
            if !p.alike(&greedy.request, &request).await? {
                return Ok(());
            }
            if p.scored(&greedy).await.is_ok_and(|reply| should(&reply.first().tokens, value)) {
                missed = Some((request, greedy.text.clone()));
            }
        }
    }
    let Some((request, said)) = missed else {
        return skip("nothing changed, and no logprobs show that it had to");
    };
    p.blame(&request);
    Err(NotPassed::Failed(format!("{said:?}, the same as without it")))
}

async fn penalty(p: &Probe, name: &str) -> Outcome {
    let overturns = |tokens: &[Token], value: f64| {
        tokens.iter().enumerate().any(|(place, token)| {
            let score = |token: &Token| {
                let uses = tokens[..place].iter().filter(|used| used.bytes == token.bytes).count();
                token.logprob - value * if name == "presence_penalty" { uses.min(1) } else { uses } as f64
            };
            token.top.iter().any(|rival| score(rival) > score(token) + p.options.tolerance)
        })
    };
    moves(p, name, [2.0, -2.0], overturns).await
}

async fn repetition_penalty(p: &Probe) -> Outcome {
    // It scales logits, which logprobs do not give; a close race with a used token in it must turn one way or the other.
    let contested = |tokens: &[Token], _| {
        tokens.iter().enumerate().any(|(place, token)| {
            let used = |token: &Token| tokens[..place].iter().any(|used| used.bytes == token.bytes);
            token.top.iter().any(|rival| used(rival) != used(token) && token.logprob - rival.logprob < 3.0)
        })
    };
    moves(p, "repetition_penalty", [2.0, 0.1], contested).await
}

/// As [`biased`], for a check that only uses a bias to choose a token.
pub(super) async fn steered(p: &Probe, id: u32) -> Outcome<Greedy> {
    match biased(p, id).await {
        Err(NotPassed::Failed(_)) => skip("`logit_bias` does not work, so no token can be chosen"),
        other => other,
    }
}

async fn biased(p: &Probe, id: u32) -> Outcome<Greedy> {
    let forced = p.forced(id).await?;
    need!(!whole(&forced.text).trim().is_empty(), "token {id} has no text in this model");
    let piece = forced.text.get(..forced.text.len() / 4).unwrap_or_default();
    assure!(forced.text == piece.repeat(4), "{:?}, which is not one token four times", forced.text);
    Ok(forced)
}

async fn logit_bias(p: &Probe) -> Outcome {
    let first = biased(p, 70).await?;
    let second = biased(p, 75).await?;
    assure!(first.text != second.text, "{:?} for both tokens", first.text);
    Ok(())
}

async fn logit_bias_size(p: &Probe) -> Outcome {
    for (large, small) in [(70, 75), (75, 70)] {
        let forced = steered(p, large).await?;
        let bias = json!({"logit_bias": {small.to_string(): 40, large.to_string(): 100}});
        let said = p.ok(&forced.request.with(bias)).await?.said();
        assure!(said == forced.text, "{said:?} in place of {:?}", forced.text);
    }
    Ok(())
}
