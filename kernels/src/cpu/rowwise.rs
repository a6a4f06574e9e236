//! Operations on one row at a time.

use super::simd::{LANES, vectorised};

vectorised! {
    pub(super) fn add_norm<S>(residual: &mut [f32], delta: Option<&[f32]>, weight: &[f32], epsilon: f32, out: &mut [f32]) {
        for (sum, delta) in residual.iter_mut().zip(delta.unwrap_or_default()) {
            *sum += delta;
        }
        let mut squares = S::splat(0.0);
        for part in residual.chunks(LANES) {
            let x = S::read(part, 0.0);
            squares = squares.fma(x, x);
        }
        let scale = (squares.total() / residual.len() as f32 + epsilon).sqrt().recip();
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

pub(super) fn rotation(frequencies: &[f32], position: usize, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(frequencies.len());
    for ((frequency, cos), sin) in frequencies.iter().zip(cosines).zip(sines) {
        (*sin, *cos) = (position as f32 * frequency).sin_cos();
    }
}
