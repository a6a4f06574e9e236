//! Checks sampling and logprobs through the whole engine.

use std::collections::HashSet;

use roundhouse_engine::{EndReason, Job, Sampler};

use crate::{engine, job, run};

#[tokio::test]
async fn a_stop_token_ends_the_job_but_not_before_min_tokens() {
    let engine = engine();
    let sampler = Sampler { logit_bias: vec![(9, 100.0)], ..Sampler::GREEDY };
    for min_tokens in [0, 5] {
        let reply = run(
            &engine,
            &Job { sampler: sampler.clone(), stop_tokens: vec![9], min_tokens, ..job(1, 4, 20) },
        )
        .await;
        assert_eq!(
            (reply.ids().iter().position(|id| *id == 9), reply.ending),
            (Some(min_tokens), EndReason::Stop)
        );
        assert_eq!(reply.tokens.len(), min_tokens + 1);
    }
}

#[tokio::test]
async fn only_the_repetition_penalty_counts_the_prompt() {
    let engine = engine();
    let plain = job(1, 100, 100);
    let with = |sampler| Job { sampler, ..plain.clone() };
    let presence = run(&engine, &with(Sampler { presence_penalty: 100.0, ..Sampler::GREEDY })).await.ids();
    assert_eq!(presence.iter().collect::<HashSet<_>>().len(), 100);
    assert!(presence.iter().any(|id| plain.prompt.contains(id)));
    let repetition =
        run(&engine, &with(Sampler { repetition_penalty: 100.0, ..Sampler::GREEDY })).await.ids();
    assert!(repetition[..30].iter().all(|id| !plain.prompt.contains(id)));
}

#[tokio::test]
async fn draws_follow_the_reported_probabilities() {
    let engine = engine();
    let sampled = |seed| Job {
        seed,
        sampler: Sampler { temperature: 1.0, top_k: 2, ..Sampler::GREEDY },
        ..job(1, 3, 1)
    };
    let top = run(&engine, &sampled(0)).await.tokens[0].top.clone();
    let mut firsts = 0;
    for seed in 0..1000 {
        firsts += u16::from(run(&engine, &sampled(seed)).await.ids() == [top[0].0]);
    }
    let expected = 1000.0 / (1.0 + (top[1].1 - top[0].1).exp());
    assert!((f32::from(firsts) - expected).abs() < 50.0, "{firsts} is far from {expected}");
}

#[tokio::test]
async fn a_cached_prompt_is_still_scored_whole() {
    let (engine, scored) = (engine(), Job { score_prompt: true, ..job(1, 200, 0) });
    let cold = run(&engine, &scored).await;
    assert_eq!(cold.scores.iter().map(|drawn| drawn.token).collect::<Vec<_>>(), scored.prompt[1..]);
    assert_eq!((cold.tokens.len(), cold.ending), (0, EndReason::Length));
    assert_eq!(run(&engine, &scored).await, cold);
}
