//! Activations as bytes, with a scale for each run of 32.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::blocks::Encoding;
use crate::cpu::Rows;
use crate::cpu::simd::{LANES, ROUNDER, with_integers};

pub(super) const RUN: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Run {
    /// Four signed bytes in each.
    pub(super) codes: [u32; RUN / 4],
    /// What a code stands for; or if the format is coarse, [`ROUNDER`] times that.
    pub(super) scale: f32,
    /// For each group of the weights. If they have an offset, this is the sum of the values. Otherwise it
    /// is what the dot product starts from, which makes up for the weights' zero.
    pub(super) terms: [u32; 2],
}

impl Encoding {
    /// The bits of a weight as it is multiplied.
    #[inline(always)]
    pub(super) const fn level_bits(self) -> usize {
        if self.looks_up { 8 } else { self.code_bits }
    }

    /// Whether scales are powers of two. A dot product that starts from the bits of [`ROUNDER`] times
    /// such a scale ends as a float that is scaled already, which saves a multiplication. It costs the
    /// activations half a bit: little beside few bits of weight, or beside ggml's one scale for 256.
    #[inline(always)]
    pub(super) const fn is_coarse(self) -> bool {
        matches!(self.level_bits(), 2..=4 | 6)
    }
}

with_integers! {
    /// Fills `out` with each of the `runs` in turn, for all the `rows`.
    pub(super) fn round<S>(encoding: Encoding, x: &Rows, rows: Range<usize>, runs: Range<usize>, out: &mut [Run]) {
        const FRACTION: u32 = (1 << 23) - 1;
        let height = rows.len();
        for (index, row) in rows.enumerate() {
            for (run, values) in x.row(row).as_chunks::<RUN>().0[runs.clone()].iter().enumerate() {
                // Sizes are ordered like their bits, with NaN above all.
                let mut largest = 1e-25f32.to_bits();
                for value in values {
                    largest = largest.max(value.abs().to_bits());
                }
                let mut scale = f32::from_bits(largest) * (1.0 / 127.0);
                if encoding.is_coarse() && scale.is_finite() {
                    scale = f32::from_bits((scale.to_bits() + FRACTION) & !FRACTION);
                }
                let (mut codes, mut sums) = ([[0i8; LANES]; 2], [0i32; 2]);
                for half in 0..2 {
                    let shorts = S::read(&values[half * LANES..], 0.0).mul(S::splat(scale.recip())).round_to_shorts();
                    let mut sum = 0i16;
                    for (code, short) in codes[half].iter_mut().zip(shorts) {
                        (*code, sum) = (short as i8, sum.wrapping_add(short));
                    }
                    sums[half] = sum.into();
                }
                if encoding.group_values() == RUN {
                    sums[0] += sums[1];
                }
                let (stored, mut terms) = (if encoding.is_coarse() { scale * ROUNDER } else { scale }, [0; 2]);
                let start = if encoding.is_coarse() { stored.to_bits() } else { 0 };
                for (term, sum) in terms.iter_mut().zip(sums) {
                    *term = if encoding.has_offset() {
                        (sum as f32 * scale).to_bits()
                    } else {
                        start.wrapping_add_signed(-sum * i32::from(encoding.zero))
                    };
                }
                out[run * height + index] = Run { codes: bytemuck::cast(codes), scale: stored, terms };
            }
        }
    }
}
