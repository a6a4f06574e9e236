//! From a row of logits to a token.

use super::scratch;
use super::simd::{LANES, Simd, vectorised};
use crate::{MAX_TOP_LOGPROBS, SampleRequest, SampledToken};

/// Below this temperature a draw is greedy.
const COLD: f32 = 1e-5;

vectorised! {
    /// `None` if the logits are not numbers, or no token is left to draw.
    pub(super) fn sample<S>(logits: &mut [f32], draw: &SampleRequest, buffer: &mut Vec<f32>) -> Option<SampledToken> {
        let largest = largest::<S>(logits)?;
        let Some(alternatives) = draw.logprobs else {
            return Some(SampledToken { token: choose::<S>(logits, draw)?, ..SampledToken::default() });
        };
        let copy = scratch(buffer, logits.len());
        copy.copy_from_slice(logits);
        let log_total = exponentiate::<S>(copy, largest, 1.0).ln();
        copy.copy_from_slice(logits);
        let token = choose::<S>(copy, draw)?;
        let mut top = likeliest(logits, MAX_TOP_LOGPROBS.min(alternatives.into()));
        top.iter_mut().for_each(|(_, logit)| *logit = *logit - largest - log_total);
        Some(SampledToken { token, logprob: Some(logits[token as usize] - largest - log_total), top })
    }
}

#[inline(always)]
fn choose<S: Simd>(logits: &mut [f32], draw: &SampleRequest) -> Option<u32> {
    if draw.forced.is_some() {
        return draw.forced;
    }
    adjust(logits, draw);
    if let Some(allowed) = draw.allowed {
        mask(logits, allowed);
    }
    let largest = largest::<S>(logits)?;
    let sampler = draw.sampler;
    if sampler.temperature < COLD || sampler.top_k == 1 {
        return logits.iter().position(|logit| *logit == largest).map(|token| token as u32);
    }
    exponentiate::<S>(logits, largest, sampler.temperature.recip());
    let weights = logits;

    // The best token weighs 1. Each filter raises the weight that a token needs in order to stay.
    let mut floor = f32::MIN_POSITIVE;
    if sampler.top_k > 0 {
        floor = highest_floor::<S, true>(weights, floor, sampler.top_k as f32);
    }
    if sampler.top_p < 1.0 {
        let mass = sampler.top_p * tally::<S, false>(weights, floor);
        floor = highest_floor::<S, false>(weights, floor, mass);
    }
    floor = floor.max(sampler.min_p.min(1.0));
    if sampler.typical_p < 1.0 {
        floor = keep_typical::<S>(weights, floor, sampler.typical_p);
    }

    const RUN: usize = 16 * LANES;
    let mut total = 0.0;
    for run in weights.chunks(RUN) {
        total += f64::from(tally::<S, false>(run, floor));
    }
    let mut left = draw.random * total;
    let mut chosen = None;
    for (index, run) in weights.chunks(RUN).enumerate() {
        let mass = f64::from(tally::<S, false>(run, floor));
        if mass > 0.0 {
            chosen = Some((index * RUN, run, left));
            left -= mass;
            if left < 0.0 {
                break;
            }
        }
    }
    let (start, run, mut left) = chosen?;
    let mut token = None;
    for (index, weight) in run.iter().enumerate().filter(|(_, weight)| **weight >= floor) {
        token = Some((start + index) as u32);
        left -= f64::from(*weight);
        if left < 0.0 {
            break;
        }
    }
    token
}

fn adjust(logits: &mut [f32], draw: &SampleRequest) {
    let sampler = draw.sampler;
    for &(token, bias) in &sampler.logit_bias {
        logits[token as usize] += bias;
    }
    for &(token, generated) in draw.seen {
        let logit = &mut logits[token as usize];
        let penalty = sampler.repetition_penalty;
        *logit = if *logit > 0.0 { (*logit / penalty).min(f32::MAX) } else { *logit * penalty };
        if generated > 0 {
            *logit -= sampler.presence_penalty + sampler.frequency_penalty * generated as f32;
        }
    }
    for &token in draw.banned {
        logits[token as usize] = f32::NEG_INFINITY;
    }
}

#[inline(always)]
fn mask(logits: &mut [f32], allowed: &[u32]) {
    assert_eq!(allowed.len(), logits.len().div_ceil(32));
    for (logits, word) in logits.chunks_mut(32).zip(allowed) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
}

/// The largest logit, if it is finite and none is NaN.
#[inline(always)]
fn largest<S: Simd>(logits: &[f32]) -> Option<f32> {
    let mut largest = S::splat(f32::NEG_INFINITY);
    let mut poison = S::splat(0.0);
    for part in logits.chunks(LANES) {
        let x = S::read(part, f32::NEG_INFINITY);
        largest = x.max(largest);
        poison = poison.add(S::splat(0.0).min(x));
    }
    Some(largest.largest()).filter(|largest| largest.is_finite() && !poison.total().is_nan())
}

/// Replaces each logit by its weight relative to the largest, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(logits: &mut [f32], largest: f32, scale: f32) -> f32 {
    let mut total = S::splat(0.0);
    for part in logits.chunks_mut(LANES) {
        let weights = S::read(part, f32::NEG_INFINITY).sub(S::splat(largest)).mul(S::splat(scale)).exp();
        weights.write(part);
        total = total.add(weights);
    }
    total.total()
}

/// The number, or the sum, of the weights that reach `floor`.
#[inline(always)]
fn tally<S: Simd, const COUNT: bool>(weights: &[f32], floor: f32) -> f32 {
    let mut total = S::splat(0.0);
    for part in weights.chunks(LANES) {
        let x = S::read(part, 0.0);
        total = total.add(x.at_least(S::splat(floor), if COUNT { S::splat(1.0) } else { x }));
    }
    total.total()
}

/// The highest floor, from `lowest` to 1, whose tally still reaches `target`. Positive floats are
/// ordered like their bits, so bisecting those needs no sort.
#[inline(always)]
fn highest_floor<S: Simd, const COUNT: bool>(weights: &[f32], lowest: f32, target: f32) -> f32 {
    let mut low = lowest.to_bits();
    let mut high = 1f32.to_bits();
    while low < high {
        let middle = low + (high - low).div_ceil(2);
        if tally::<S, COUNT>(weights, f32::from_bits(middle)) >= target {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    f32::from_bits(low)
}

/// Finds the narrowest band around the weights' geometric mean that holds `share` of their mass. Clears
/// the weights above it, and returns its floor.
#[inline(always)]
fn keep_typical<S: Simd>(weights: &mut [f32], floor: f32, share: f32) -> f32 {
    let total = tally::<S, false>(weights, floor);
    let kept = weights.iter().filter(|weight| **weight >= floor);
    let logs: f64 = kept.map(|weight| f64::from(weight * weight.ln())).sum();
    let centre = (logs as f32 / total).exp();
    let band = |ratio: u32| ((centre / f32::from_bits(ratio)).max(floor), centre * f32::from_bits(ratio));
    let mut low = 1f32.to_bits();
    let mut high = f32::MAX.to_bits();
    while low < high {
        let middle = low + (high - low) / 2;
        let (least, most) = band(middle);
        let mut mass = S::splat(0.0);
        for part in weights.chunks(LANES) {
            let x = S::read(part, 0.0);
            mass = mass.add(x.at_least(S::splat(least), S::splat(most).at_least(x, x)));
        }
        if mass.total() >= (share * total).max(floor) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    let (least, most) = band(low);
    weights.iter_mut().for_each(|weight| *weight = if *weight > most { 0.0 } else { *weight });
    least
}

/// The `count` largest logits that are possible at all, best first.
fn likeliest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut top: Vec<(u32, f32)> = Vec::new();
    let mut bar = if count == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
    for (token, &logit) in logits.iter().enumerate() {
        if logit > bar {
            top.truncate(count - 1);
            top.insert(top.partition_point(|(_, better)| *better >= logit), (token as u32, logit));
            if top.len() == count {
                bar = top[count - 1].1;
            }
        }
    }
    top
}
