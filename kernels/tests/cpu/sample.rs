//! Checks that the CPU's sampler draws tokens as its settings say.

use roundhouse_kernels::{Cpu, Device, Isa, SampleRequest, SampledToken, Sampler};

use crate::{assert_agrees, cpu, noise};

fn plain(sampler: &Sampler) -> SampleRequest<'_> {
    SampleRequest::plain(sampler, 0.5)
}

fn draw(cpu: &mut Cpu, logits: &[f32], draw: SampleRequest) -> SampledToken {
    let (mut logits, mut out) = (cpu.upload(logits, logits.len()).unwrap(), [None]);
    cpu.sample(&mut logits, &[draw], &mut out).unwrap();
    out[0].take().unwrap()
}

pub fn logprobs_agree(isa: Isa) {
    let logits: Vec<f32> = noise(1, 1003).iter().map(|x| x * 12.0).collect();
    let log_total = logits.iter().map(|x| f64::from(*x).exp()).sum::<f64>().ln() as f32;
    let mut ranked: Vec<usize> = (0..logits.len()).collect();
    ranked.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
    let formula =
        [77, ranked[0], ranked[1], ranked[2]].map(|token| [token as f32, logits[token] - log_total]);
    // The bias decides the token, but the logprobs stay the model's own.
    let sampler = Sampler { logit_bias: vec![(77, 100.0)], temperature: 0.5, ..Sampler::GREEDY };
    let kernel = |mut cpu: Cpu| {
        let drawn = draw(&mut cpu, &logits, SampleRequest { logprobs: Some(3), ..plain(&sampler) });
        let all = [(drawn.token, drawn.logprob.unwrap())].into_iter().chain(drawn.top);
        all.flat_map(|(token, logprob)| [token as f32, logprob]).collect()
    };
    assert_agrees(isa, kernel, formula.as_flattened(), 1e-5);
}

pub fn filters_keep_the_right_tokens_in_the_right_shares(isa: Isa) {
    let (mut cpu, mut logits, tokens) = (cpu(isa, 1), [-200.0; 531], [530, 3, 260, 255]);
    for (token, probability) in tokens.into_iter().zip([0.4f32, 0.3, 0.2, 0.1]) {
        logits[token] = probability.ln();
    }
    let warm = || Sampler { temperature: 1.0, ..Sampler::GREEDY };
    for (sampler, shares) in [
        (warm(), [4, 3, 2, 1]),
        (Sampler { temperature: 0.5, ..warm() }, [16, 9, 4, 1]),
        (Sampler { top_k: 2, ..warm() }, [4, 3, 0, 0]),
        (Sampler { top_k: 9999, ..warm() }, [4, 3, 2, 1]),
        (Sampler { top_p: 0.75, ..warm() }, [4, 3, 2, 0]),
        (Sampler { top_k: 3, top_p: 0.75, ..warm() }, [4, 3, 0, 0]),
        (Sampler { min_p: 0.3, ..warm() }, [4, 3, 2, 0]),
        // The entropy is 1.28, and the surprises are 0.92, 1.20, 1.61 and 2.30.
        (Sampler { typical_p: 0.0, ..warm() }, [0, 3, 0, 0]),
        (Sampler { typical_p: 0.45, ..warm() }, [0, 3, 2, 0]),
        (Sampler { typical_p: 0.55, ..warm() }, [4, 3, 2, 0]),
        (Sampler { typical_p: 0.95, ..warm() }, [4, 3, 2, 1]),
        // Of the three that are left, the second and then the first are nearest.
        (Sampler { top_p: 0.75, typical_p: 0.45, ..warm() }, [4, 3, 0, 0]),
    ] {
        let sample_requests = 2 * shares.iter().sum::<usize>();
        let mut counts = [0; 531];
        for i in 0..sample_requests {
            let random = (i as f64 + 0.5) / sample_requests as f64;
            counts[draw(&mut cpu, &logits, SampleRequest { random, ..plain(&sampler) }).token as usize] += 1;
        }
        assert_eq!(tokens.map(|token| counts[token]), shares.map(|share| 2 * share), "{sampler:?}");
    }
}

pub fn penalties_bias_and_bans_move_the_choice(isa: Isa) {
    let (mut cpu, logits) = (cpu(isa, 1), [3.0, 2.0, 1.0]);
    for (sampler, seen, banned, token) in [
        (Sampler::GREEDY, &[(0, 5)][..], &[][..], 0),
        (Sampler::GREEDY, &[], &[0, 1], 2),
        (Sampler { repetition_penalty: 1.6, ..Sampler::GREEDY }, &[(0, 0)], &[], 1),
        (Sampler { presence_penalty: 1.5, ..Sampler::GREEDY }, &[(0, 0)], &[], 0),
        (Sampler { presence_penalty: 1.5, ..Sampler::GREEDY }, &[(0, 1)], &[], 1),
        (Sampler { presence_penalty: 0.6, ..Sampler::GREEDY }, &[(0, 2)], &[], 0),
        (Sampler { frequency_penalty: 0.6, ..Sampler::GREEDY }, &[(0, 2)], &[], 1),
        (Sampler { logit_bias: vec![(2, 2.5)], ..Sampler::GREEDY }, &[], &[], 2),
        (
            Sampler { logit_bias: vec![(2, 4.0)], repetition_penalty: 2.0, ..Sampler::GREEDY },
            &[(2, 0)],
            &[],
            0,
        ),
    ] {
        assert_eq!(
            draw(&mut cpu, &logits, SampleRequest { seen, banned, ..plain(&sampler) }).token,
            token,
            "{sampler:?}"
        );
    }
    let biased = Sampler { logit_bias: vec![(0, 100.0)], ..Sampler::GREEDY };
    assert_eq!(draw(&mut cpu, &logits, SampleRequest { allowed: Some(&[0b100]), ..plain(&biased) }).token, 2);
    let repetition = Sampler { repetition_penalty: 3.0, ..Sampler::GREEDY };
    assert_eq!(
        draw(&mut cpu, &[-1.0, -2.0], SampleRequest { seen: &[(0, 0)], ..plain(&repetition) }).token,
        1
    );
}

pub fn extreme_settings_are_greedy(isa: Isa) {
    let (mut cpu, mut logits) = (cpu(isa, 1), noise(2, 300));
    logits[123] = 1.01;
    for (temperature, top_p, min_p) in
        [(1e-7, 1.0, 0.0), (2e-5, 1.0, 0.0), (2.0, 1e-9, 0.0), (2.0, 0.0, 0.0), (1.0, 1.0, 1.0)]
    {
        let sampler = Sampler { temperature, top_p, min_p, ..Sampler::GREEDY };
        for random in [0.0, 0.5, 1.0 - f64::EPSILON] {
            assert_eq!(
                draw(&mut cpu, &logits, SampleRequest { random, ..plain(&sampler) }).token,
                123,
                "{sampler:?}"
            );
        }
    }
}

pub fn logits_that_are_not_numbers_fail_their_row_alone(isa: Isa) {
    let (mut cpu, sampler) = (cpu(isa, 2), Sampler::GREEDY);
    let rows = [[0.0, f32::NAN, 1.0], [0.0, f32::NEG_INFINITY, 1.0], [0.0, f32::INFINITY, 1.0]];
    let (mut logits, mut out) = (cpu.upload(rows.as_flattened(), 3).unwrap(), [None, None, None]);
    cpu.sample(&mut logits, &[SampleRequest { logprobs: Some(5), ..plain(&sampler) }; 3], &mut out).unwrap();
    assert_eq!(
        out.map(|drawn| drawn.map(|drawn| (drawn.token, drawn.top.len()))),
        [None, Some((2, 2)), None]
    );
}
