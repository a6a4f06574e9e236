//! A streamed reply equals the whole one.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, chat_text, "A chat stream's pieces join to the whole text.", |p| same_text(p, CHAT)),
    check!(Required, completion_text, "A completion's pieces join to the whole text, spaces and all.", |p| {
        same_text(p, COMPLETIONS)
    }),
    check!(Required, finish_reason, "The finish reason is the same, streamed or not."),
    check!(Required, usage, "The token counts are the same, streamed or not."),
    check!(Required, logprobs, "The logprobs are the same, streamed or not."),
    check!(Advice, seeded, "A seed gives the same sample, streamed or not."),
];

async fn same_text(p: &Probe, path: &str) -> Outcome {
    let greedy = p.greedy(path).await?;
    p.repeats(&greedy, &greedy.request.streamed()).await.map(drop)
}

/// Both replies, if their texts let the rest be compared.
async fn both(p: &Probe, whole: &Request, streamed: &Request) -> Outcome<[Rc<Reply>; 2]> {
    let replies = [p.once(whole).await?, p.once(streamed).await?];
    need!(replies[0].said() == replies[1].said(), "the texts differ");
    Ok(replies)
}

async fn finish_reason(p: &Probe) -> Outcome {
    let request = p.greedy(CHAT).await?.request;
    let replies = both(p, &request, &request.streamed()).await?;
    let [whole, streamed] = replies.each_ref().map(|reply| &reply.first().finish);
    assure!(whole == streamed, "{streamed:?} streamed, and {whole:?} whole");
    Ok(())
}

async fn usage(p: &Probe) -> Outcome {
    let request = p.greedy(CHAT).await?.request;
    let [whole, streamed] = both(p, &request, &request.metered()).await?;
    for name in ["prompt_tokens", "completion_tokens"] {
        let whole = count(&whole, name)?;
        let streamed = count(&streamed, name)?;
        assure!(whole == streamed, "`{name}` is {streamed} streamed, and {whole} whole");
    }
    Ok(())
}

async fn logprobs(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    p.scored(&greedy).await?;
    let request = greedy.request.scored(5);
    let replies = both(p, &request, &request.streamed()).await?;
    let [whole, streamed] = replies.each_ref().map(|reply| &reply.first().tokens);
    assure!(whole.len() == streamed.len(), "{} entries streamed, and {} whole", streamed.len(), whole.len());
    for (a, b) in whole.iter().zip(streamed) {
        let near = (a.logprob - b.logprob).abs() <= p.options.tolerance;
        assure!(near, "{:?} at {} streamed, and {:?} at {} whole", b.text, b.logprob, a.text, a.logprob);
    }
    Ok(())
}

async fn seeded(p: &Probe) -> Outcome {
    let request = p.seeded().await?;
    assure!(p.alike(&request, &request.streamed()).await?, "another sample when streamed");
    Ok(())
}
