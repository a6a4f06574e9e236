//! The engine against Llama's formulas, written out in double precision.

use roundhouse_engine::{Isa, Job, Options};
use roundhouse_testkit::tiny::Tiny;

use crate::{job, run, start};

/// The logprobs after each token.
fn logprobs(model: &Tiny, tokens: &[u32]) -> Vec<Vec<f64>> {
    let weight = |name: &str| {
        model.tensors[&format!("{name}.weight")].1.iter().map(|x| f64::from(*x)).collect::<Vec<_>>()
    };
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let linear =
        |name: &str, x: &[f64]| weight(name).chunks(x.len()).map(|row| dot(row, x)).collect::<Vec<_>>();
    let norm = |name: &str, x: &[f64]| {
        let rms = (dot(x, x) / x.len() as f64 + 1e-5).sqrt();
        x.iter().zip(weight(name)).map(|(x, weight)| x / rms * weight).collect::<Vec<_>>()
    };
    let rope = |mut x: Vec<f64>, position: usize| {
        for (head, i) in (0..x.len()).step_by(12).flat_map(|head| (0..6).map(move |i| (head, i))) {
            let (sin, cos) = (position as f64 / 250_000f64.powf(i as f64 / 6.0)).sin_cos();
            let (a, b) = (x[head + i], x[head + i + 6]);
            (x[head + i], x[head + i + 6]) = (a * cos - b * sin, b * cos + a * sin);
        }
        x
    };
    let log_softmax = |x: Vec<f64>| {
        let total = x.iter().map(|x| x.exp()).sum::<f64>().ln();
        x.iter().map(|x| x - total).collect::<Vec<_>>()
    };
    let add = |x: &mut [f64], delta: Vec<f64>| x.iter_mut().zip(delta).for_each(|(x, delta)| *x += delta);

    let mut past = [vec![], vec![]];
    let step = |(position, token): (usize, &u32)| {
        let mut x = weight("model.embed_tokens")[*token as usize * 40..][..40].to_vec();
        for (layer, past) in past.iter_mut().enumerate() {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            let h = norm(&name("input_layernorm"), &x);
            let [q, k, v] = ["q", "k", "v"].map(|part| linear(&name(&format!("self_attn.{part}_proj")), &h));
            past.push((rope(k, position), v));
            let mut attended = vec![0.0; 48];
            for (head, (q, out)) in rope(q, position).chunks(12).zip(attended.chunks_mut(12)).enumerate() {
                let shared = head / 2 * 12;
                let scores =
                    log_softmax(past.iter().map(|(k, _)| dot(q, &k[shared..]) / 12f64.sqrt()).collect());
                for (score, (_, v)) in scores.iter().zip(&*past) {
                    add(out, v[shared..].iter().map(|v| v * score.exp()).collect());
                }
            }
            add(&mut x, linear(&name("self_attn.o_proj"), &attended));
            let h = norm(&name("post_attention_layernorm"), &x);
            let (gate, up) = (linear(&name("mlp.gate_proj"), &h), linear(&name("mlp.up_proj"), &h));
            let gated: Vec<f64> =
                gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
            add(&mut x, linear(&name("mlp.down_proj"), &gated));
        }
        log_softmax(linear("lm_head", &norm("model.norm", &x)))
    };
    tokens.iter().enumerate().map(step).collect()
}

#[tokio::test]
async fn logprobs_follow_the_formulas_on_every_instruction_set_here() {
    let (model, job) = (Tiny::new(), Job { score_prompt: true, ..job(1, 37, 8) });
    for isa in Isa::ALL.into_iter().filter(|isa| isa.is_available()) {
        let reply =
            run(&start(&model, Options { isa: Some(isa), ..Options::default() }).unwrap(), &job).await;
        let expected = logprobs(&model, &[job.prompt.clone(), reply.ids()].concat());
        let tolerance = if isa.rounds_to_bf16() { 0.1 } else { 0.01 };
        assert_eq!((reply.scores.len(), reply.tokens.len()), (36, 8));
        for (drawn, expected) in reply.scores.iter().chain(&reply.tokens).zip(expected) {
            for (token, logprob) in drawn.top.iter().copied().chain([(drawn.token, drawn.logprob.unwrap())]) {
                let expected = expected[token as usize];
                assert!(
                    (f64::from(logprob) - expected).abs() < tolerance,
                    "{isa}: {logprob} is not {expected}"
                );
            }
        }
    }
}
