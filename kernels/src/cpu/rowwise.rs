//! Operations on one row at a time.

use super::simd::{LANES, Simd, vectorised};
use crate::Activation;

#[inline(always)]
fn inverse_rms<S: Simd>(values: &[f32], epsilon: f32) -> f32 {
    let mut squares = S::splat(0.0);
    for part in values.chunks(LANES) {
        let x = S::read(part, 0.0);
        squares = squares.fma(x, x);
    }
    (squares.total() / values.len() as f32 + epsilon).sqrt().recip()
}

vectorised! {
    pub(super) fn add_norm<S>(residual: &mut [f32], delta: Option<&[f32]>, weight: &[f32], epsilon: f32, out: &mut [f32]) {
        for (sum, delta) in residual.iter_mut().zip(delta.unwrap_or_default()) {
            *sum += delta;
        }
        let scale = inverse_rms::<S>(residual, epsilon);
        for ((out, x), weight) in out.iter_mut().zip(&*residual).zip(weight) {
            *out = x * scale * weight;
        }
    }
}

/// `x` times the sigmoid of `exponent`.
#[inline(always)]
pub(super) fn times_sigmoid<S: Simd>(x: S, exponent: S) -> S {
    x.div(S::splat(1.0).add(S::splat(0.0).sub(exponent).exp()))
}

vectorised! {
    pub(super) fn gated<S>(activation: Activation, gates: &[f32], ups: &[f32], out: &mut [f32]) {
        for ((out, gate), up) in out.chunks_mut(LANES).zip(gates.chunks(LANES)).zip(ups.chunks(LANES)) {
            let gate = S::read(gate, 0.0);
            let mut up = S::read(up, 0.0);
            let activated = match activation {
                Activation::Identity => gate,
                Activation::Relu => S::splat(0.0).max(gate),
                Activation::Sigmoid => times_sigmoid(S::splat(1.0), gate),
                Activation::Silu => times_sigmoid(gate, gate),
                // Half of one plus tanh is the sigmoid of twice the argument.
                Activation::Gelu => {
                    times_sigmoid(gate, gate.mul(S::splat(1.595_769).fma(gate.mul(gate), S::splat(0.071_354_82))))
                }
                Activation::ClampedSilu { alpha, limit } => {
                    up = S::splat(limit).min(S::splat(-limit).max(up)).add(S::splat(1.0));
                    let gate = S::splat(limit).min(gate);
                    times_sigmoid(gate, gate.mul(S::splat(alpha)))
                }
            };
            activated.mul(up).write(out);
        }
    }
}

vectorised! {
    pub(super) fn soft_cap<S>(x: &mut [f32], cap: f32) {
        for x in x.chunks_mut(LANES) {
            let exponent = S::read(x, 0.0).mul(S::splat(2.0 / cap));
            times_sigmoid(S::splat(2.0 * cap), exponent).sub(S::splat(cap)).write(x);
        }
    }
}

vectorised! {
    pub(super) fn norm_heads<S>(x: &mut [f32], weights: &[f32], head_dim: usize, epsilon: f32) {
        for (head, weights) in x.chunks_mut(head_dim).zip(weights.chunks(head_dim)) {
            let scale = inverse_rms::<S>(head, epsilon);
            for (x, weight) in head.iter_mut().zip(weights) {
                *x *= scale * weight;
            }
        }
    }
}

pub(super) fn add_scaled(out: &mut [f32], x: &[f32], factor: f32) {
    out.iter_mut().zip(x).for_each(|(out, x)| *out += factor * x);
}

pub(super) fn rotation(frequencies: &[f32], magnitudes: Option<&[f32]>, position: usize, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(frequencies.len());
    for (pair, frequency) in frequencies.iter().enumerate() {
        let magnitude = magnitudes.map_or(1.0, |magnitudes| magnitudes[pair]);
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        cosines[pair] = magnitude * cos;
        sines[pair] = magnitude * sin;
    }
}
