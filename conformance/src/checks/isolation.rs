//! One request must not change another.

use super::prelude::*;
use super::usage::{cached, unseen};

pub(super) const CHECKS: &[Check] = &[
    check!(Advice, crowd, "A greedy reply is the same among 15 requests with other settings."),
    check!(Required, limits, "Concurrent requests each keep their own limit."),
    check!(Required, streams, "Concurrent streams each carry their own id and text."),
    check!(Advice, bad_neighbour, "A bad request does not upset one that is running."),
    check!(Required, settings, "A request's settings do not linger for the next."),
    check!(Required, prefix, "A cached prefix does not bring along what followed it before."),
    check!(Advice, tenants, "One tenant's prompt is not found in the cache by another."),
];

async fn crowd(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let mut requests = Vec::from_iter((1..=15).map(|number| {
        let question = user(format!("Count{}", " on".repeat(number)));
        p.chat(json!({"messages": [question], "max_tokens": 2 + number % 9, "temperature": 1.5, "presence_penalty": 1}))
    }));
    requests.insert(7, greedy.request.clone());
    let replies = p.together(&requests).await?;
    p.blame(&greedy.request);
    p.same(&greedy, &greedy.text, &replies[7].said()).await
}

async fn limits(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let limits = [8, 2, 6, 4];
    let replies = p.together(&limits.map(|limit| greedy.request.with(json!({"max_tokens": limit})))).await?;
    for (limit, reply) in limits.into_iter().zip(replies) {
        let tokens = count(&reply, "completion_tokens")?;
        assure!(
            tokens == limit || tokens < limit && reply.first().finish == "stop",
            "{tokens} tokens for a limit of {limit}"
        );
    }
    Ok(())
}

async fn streams(p: &Probe) -> Outcome {
    let mut alone = Vec::new();
    for question in ["Name a river.", "Count to ten.", "What is coal?"] {
        alone.push(p.yardstick(p.chat(json!({"messages": [user(question)], "max_tokens": 8}))).await?);
    }
    let replies = p.together(&Vec::from_iter(alone.iter().map(|greedy| greedy.request.streamed()))).await?;
    let ids = Vec::from_iter(
        replies.iter().filter_map(|reply| reply.chunks().next()).map(|chunk| text(&chunk["id"])),
    );
    assure!(std::collections::HashSet::<_>::from_iter(&ids).len() == ids.len(), "the ids {ids:?}");
    for (greedy, reply) in alone.iter().zip(replies) {
        p.same(greedy, &greedy.text, &reply.said()).await?;
    }
    Ok(())
}

async fn bad_neighbour(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let bad = [p.completion(json!({"prompt": [super::errors::NO_TOKEN]})), p.chat(json!({"top_p": -1}))];
    let (reply, ..) = futures::join!(p.firm(&greedy.request), p.send(&bad[0]), p.send(&bad[1]));
    p.same(&greedy, &greedy.text, &reply?.said()).await
}

async fn settings(p: &Probe) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    for fields in [json!({"logit_bias": {"70": 100}}), json!({"stop": ["e", " "], "frequency_penalty": -2})] {
        p.send(&greedy.request.with(fields)).await?;
        p.repeats(&greedy, &greedy.request).await?;
    }
    Ok(())
}

async fn prefix(p: &Probe) -> Outcome {
    let prefix = "The night train left the old station and ran along the coast. ".repeat(3);
    let asking = |end: &str| p.chat(json!({"messages": [user(format!("{prefix}{end}"))], "max_tokens": 8}));
    let first = p.yardstick(asking("Now count to ten.")).await?;
    p.ok(&asking("Who was on it?")).await?;
    p.repeats(&first, &first.request).await.map(drop)
}

async fn tenants(p: &Probe) -> Outcome {
    need!(p.client.server.other_key.is_some(), "no --other-key was given");
    let words = p.window().map_or(600, |window| (window / 4).min(600));
    let request = p.chat(json!({"messages": [user(unseen(words))]}));
    p.ok(&request).await?;
    need!(cached(&*p.ok(&request).await?)? > words as u64 / 2, "the server reports no cache hits");
    let reply = p.ok(&request.keyed(Key::Other)).await?;
    // The other tenant may have the template's opening from its own requests.
    let new = count(&reply, "prompt_tokens")?.saturating_sub(cached(&reply).unwrap_or(0));
    assure!(new >= words as u64, "{} for the second tenant", reply.usage);
    Ok(())
}
