//! Several choices for one prompt: `n`.

use super::prelude::*;
use super::stop::Sample;
use super::stream::{finishes, opens_with_role};

pub(super) const CHECKS: &[Check] = &[
    check!(Required, count, "`n: 2` gives two choices, numbered 0 and 1.", |p| numbered(p, CHAT)),
    check!(Required, completions, "`n: 2` gives two completions.", |p| numbered(p, COMPLETIONS)),
    check!(Required, greedy, "At temperature 0 each choice is the greedy text."),
    check!(Required, independent, "Choices are sampled independently, even with a seed."),
    check!(Required, streamed, "Each streamed choice has its own text and one finish reason."),
    check!(Required, role, "Each streamed choice opens with the role."),
    check!(Required, stop, "A stop string ends each choice."),
    check!(Required, logprobs, "Each choice has its own logprobs."),
    check!(Required, usage, "Usage counts the prompt once, and the output of every choice."),
];

async fn numbered(p: &Probe, path: &str) -> Outcome {
    let reply = p.once(&p.greedy(path).await?.request.with(json!({"n": 2}))).await?;
    let choices = items(&reply.json["choices"]).len();
    assure!(
        choices == 2 && reply.choices.keys().eq(&[0, 1]),
        "{choices} numbered {:?}",
        reply.choices.keys()
    );
    Ok(())
}

/// The reply to `n: 2` and `fields`, from a server that gives two choices at all.
async fn pair(p: &Probe, fields: Value) -> Outcome<(Greedy, Rc<Reply>)> {
    let greedy = p.greedy(CHAT).await?;
    let request = greedy.request.with(json!({"n": 2}));
    need!(p.once(&request).await?.choices.len() == 2, "`n` does not work");
    let reply = p.once(&request.with(fields)).await?;
    assure!(reply.choices.len() >= 2, "{} choice", reply.choices.len());
    Ok((greedy, reply))
}

async fn each_is(p: &Probe, greedy: &Greedy, reply: &Reply, expected: &str) -> Outcome {
    for choice in reply.choices.values() {
        p.same(greedy, expected, &choice.said()).await?;
    }
    Ok(())
}

async fn greedy(p: &Probe) -> Outcome {
    let (greedy, reply) = pair(p, json!({})).await?;
    each_is(p, &greedy, &reply, &greedy.text).await
}

async fn independent(p: &Probe) -> Outcome {
    let mut said = String::new();
    for seed in 5..8 {
        let (_, reply) = pair(p, json!({"temperature": 1.8, "seed": seed})).await?;
        said = reply.said();
        if reply.choices.values().any(|choice| choice.said() != said) {
            return Ok(());
        }
    }
    // Three pairs of twins are as unlikely as four samples that are all alike.
    p.must_vary(&p.greedy(CHAT).await?, &vec![said; 4]).await
}

async fn streamed(p: &Probe) -> Outcome {
    let (greedy, reply) = pair(p, json!({"stream": true})).await?;
    let finished = reply.choices.values().all(|choice| !choice.finish.is_empty());
    assure!(finished && finishes(&reply).len() == 2, "the finish reasons {:?}", finishes(&reply));
    each_is(p, &greedy, &reply, &greedy.text).await
}

async fn role(p: &Probe) -> Outcome {
    opens_with_role(&pair(p, json!({"stream": true})).await?.1)
}

async fn stop(p: &Probe) -> Outcome {
    let sample = Sample::of(p, CHAT).await?;
    let stop = sample.any()?;
    let (greedy, reply) = pair(p, json!({"stop": [stop.text]})).await?;
    each_is(p, &greedy, &reply, sample.before(&stop)).await
}

async fn logprobs(p: &Probe) -> Outcome {
    p.scored(&p.greedy(CHAT).await?).await?;
    let (_, reply) = pair(p, json!({"logprobs": true, "top_logprobs": 1, "temperature": 1})).await?;
    reply.choices.values().try_for_each(super::logprobs::spelled_by_tokens)
}

async fn usage(p: &Probe) -> Outcome {
    let (greedy, reply) = pair(p, json!({})).await?;
    need!(reply.choices.values().all(|choice| choice.finish == "length"), "a choice ended by itself");
    let expected = (count(&greedy.reply, "prompt_tokens")?, 2 * TOKENS);
    let came = (count(&reply, "prompt_tokens")?, count(&reply, "completion_tokens")?);
    assure!(came == expected, "prompt and output of {came:?} in place of {expected:?}");
    Ok(())
}
