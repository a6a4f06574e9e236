//! Loops that do nothing but read, or nothing but multiply: what the kernels are measured against.

use std::hint::black_box;

use super::Cpu;
use super::matrix::Matrix;
use super::simd::{LANES, prefetch, tile_rows, vectorised, with_integers};

#[doc(hidden)]
impl Cpu {
    /// Reads the matrix once, on all threads. Some cores are fastest on one stream, and some on several.
    pub fn only_read(&mut self, matrix: &Matrix, streams: usize) {
        let isa = self.isa;
        let values = bytemuck::cast_slice(matrix.parts[0].packed().unwrap_or_default());
        let share = values.len() / self.pool.threads();
        self.pool.run(self.pool.threads(), |range, _| {
            read(isa, &values[range.start * share..range.end * share], streams)
        });
    }

    /// Does `operations` multiplications and additions in registers, on all threads, as for bfloat16 weights.
    pub fn only_multiply(&mut self, operations: usize) {
        let isa = self.isa;
        let share = operations / self.pool.threads();
        self.pool.run(self.pool.threads(), |range, _| multiply(isa, share * range.len()));
    }

    /// The same on integers of 8 or 16 `bits`.
    pub fn only_multiply_integers(&mut self, bits: usize, operations: usize) {
        let isa = self.isa;
        let share = operations / self.pool.threads();
        self.pool.run(self.pool.threads(), |range, _| multiply_integers(isa, bits, share * range.len()));
    }
}

vectorised! {
    fn read<S>(values: &[f32], streams: usize) {
        let (pieces, mut sums) = (values.as_chunks::<{ 16 * LANES }>().0, [S::splat(0.0); 4]);
        let len = pieces.len() / streams;
        for at in 0..len {
            for stream in 0..streams {
                for (line, values) in pieces[stream * len + at].chunks_exact(LANES).enumerate() {
                    prefetch(values.as_ptr().wrapping_add(512));
                    sums[line % 4] = sums[line % 4].add(S::read(values, 0.0));
                }
            }
        }
        black_box(sums);
    }
}

vectorised! {
    fn multiply<S>(operations: usize) {
        let (mut sums, factor) = (black_box([S::splat(1.0); 12]), black_box(S::splat(1e-9)));
        for _ in 0..operations / (2 * LANES * tile_rows::<S>() * (1 + usize::from(S::DOT_BF16))) {
            for sum in &mut sums[..tile_rows::<S>()] {
                *sum = if S::DOT_BF16 { sum.dot_bf16(factor, factor) } else { sum.fma(factor, factor) };
            }
        }
        black_box(sums);
    }
}

with_integers! {
    fn multiply_integers<S>(bits: usize, operations: usize) {
        let (mut sums, factor) = (black_box([S::word(1); 12]), black_box(S::word(1)));
        let turns = operations / (2 * LANES * tile_rows::<S>() * 32 / bits);
        // Each sum is an operand too, or a product without its own addition would leave the loop.
        if bits == 16 {
            for _ in 0..turns {
                for sum in &mut sums[..tile_rows::<S>()] {
                    *sum = sum.dot_shorts(*sum, factor);
                }
            }
        } else {
            for _ in 0..turns {
                for sum in &mut sums[..tile_rows::<S>()] {
                    *sum = if S::DOT_BYTES { sum.dot_bytes(*sum, factor) } else { sum.add_byte_pairs(*sum, factor) };
                }
            }
        }
        black_box(sums);
    }
}
