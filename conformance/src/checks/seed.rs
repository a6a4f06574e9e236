//! Seeds.

use super::prelude::*;

pub(super) const CHECKS: &[Check] = &[
    check!(Required, repeats, "A seed repeats a sample.", |p| repeats(p, CHAT, json!({"seed": 7}))),
    check!(Required, zero, "0 is a seed like any other.", |p| repeats(p, CHAT, json!({"seed": 0}))),
    check!(Required, negative, "-1 is a seed like any other.", |p| repeats(p, CHAT, json!({"seed": -1}))),
    check!(Required, large, "A seed may take 63 bits.", |p| repeats(
        p,
        CHAT,
        json!({"seed": (1u64 << 62) + 12_345})
    )),
    check!(Required, completions, "A seed repeats a completion.", |p| repeats(
        p,
        COMPLETIONS,
        json!({"seed": 7})
    )),
    check!(Required, choices, "A seed repeats every choice.", |p| repeats(
        p,
        CHAT,
        json!({"seed": 7, "n": 2})
    )),
    check!(Required, differs, "Other seeds give other samples.", |p| varies(p, true)),
    check!(Required, absent, "Without a seed, samples vary.", |p| varies(p, false)),
];

async fn repeats(p: &Probe, path: &str, fields: Value) -> Outcome {
    p.sampling().await?;
    let request = p.greedy(path).await?.request.with(json!({"temperature": 1.8})).with(fields);
    assure!(p.steady(&request).await?, "four different samples in a row");
    Ok(())
}

async fn varies(p: &Probe, seeded: bool) -> Outcome {
    let greedy = p.greedy(CHAT).await?;
    let request = greedy.request.with(json!({"temperature": 1.8}));
    let mut samples = Vec::new();
    for seed in 11..15 {
        let request = if seeded { request.with(json!({"seed": seed})) } else { request.clone() };
        samples.push(p.ok(&request).await?.said());
    }
    p.must_vary(&greedy, &samples).await
}
