//! Operations on one row at a time.

use super::simd::{LANES, Simd, vectorised};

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

vectorised! {
    pub(super) fn gated_silu<S>(x: &[f32], out: &mut [f32]) {
        let (gates, ups) = x.split_at(out.len());
        for ((out, gate), up) in out.chunks_mut(LANES).zip(gates.chunks(LANES)).zip(ups.chunks(LANES)) {
            let gate = S::read(gate, 0.0);
            let silu = gate.div(S::splat(1.0).add(S::splat(0.0).sub(gate).exp()));
            silu.mul(S::read(up, 0.0)).write(out);
        }
    }
}

vectorised! {
    /// Half of one plus tanh is the logistic function of twice the argument.
    pub(super) fn gated_gelu<S>(x: &[f32], out: &mut [f32]) {
        let (gates, ups) = x.split_at(out.len());
        for ((out, gate), up) in out.chunks_mut(LANES).zip(gates.chunks(LANES)).zip(ups.chunks(LANES)) {
            let gate = S::read(gate, 0.0);
            let exponent = gate.mul(S::splat(-1.595_769).fma(gate.mul(gate), S::splat(-0.071_354_82)));
            gate.div(S::splat(1.0).add(exponent.exp())).mul(S::read(up, 0.0)).write(out);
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

pub(super) fn rotation(frequencies: &[f32], position: usize, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(frequencies.len());
    for ((frequency, cos), sin) in frequencies.iter().zip(cosines).zip(sines) {
        (*sin, *cos) = (position as f32 * frequency).sin_cos();
    }
}
