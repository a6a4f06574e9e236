//! One strip of weights times a tile of rows.
//!
//! A group of weights is unpacked into registers, and stays there while every row passes by. The sums
//! live in the first-level cache. So one loop serves one row and many, and nothing is unpacked twice.

#![expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use super::activations::{RUN, Run};
use super::layout_of;
use super::prefetcher::Prefetcher;
use super::strips::{QUADS, STRIP, locate_field};
use crate::blocks::{BlockLayout, FLOAT8_UNIT};
use crate::cpu::isa::Supported;
use crate::cpu::simd::{Ints, LANES, with_integers};

/// Rows whose dot products run side by side, which hides the latency of each.
const BAND: usize = 4;
/// Where there are registers for so many, they are some percent faster.
const WIDE_BAND: usize = 6;

/// `x` has, for each run of inputs, every row's run.
pub(super) fn multiply_strip<const F: usize>(
    isa: Supported,
    weights: &[u32],
    x: &[Run],
    sums: &mut [[f32; STRIP]],
    prefetcher: Prefetcher,
) {
    #[cfg(target_arch = "x86_64")]
    if const { layout_of(F).group_values() == RUN } && super::amx::pays(isa, sums.len()) {
        return super::amx::multiply_strip::<F>(isa, weights, x, sums, prefetcher);
    }
    multiply_vectors::<F>(isa, weights, x, sums, prefetcher)
}

with_integers! {
    fn multiply_vectors<S, const F: usize>(weights: &[u32], x: &[Run], sums: &mut [[f32; STRIP]], prefetcher: Prefetcher) {
        if const { S::REGISTERS >= 32 } {
            multiply_by::<S, F, 2>(weights, x, sums, prefetcher)
        } else {
            multiply_by::<S, F, 1>(weights, x, sums, prefetcher)
        }
    }
}

/// Takes `P` panels at a time.
#[inline(always)]
fn multiply_by<S: Ints, const F: usize, const P: usize>(
    weights: &[u32],
    mut x: &[Run],
    sums: &mut [[f32; STRIP]],
    mut prefetcher: Prefetcher,
) {
    let encoding = const { layout_of(F) };
    let runs = encoding.values / RUN;
    let groups = RUN / encoding.group_values();
    sums.fill([0.0; STRIP]);
    for block in weights.chunks_exact(encoding.block_words()) {
        for run in 0..runs {
            let here = x.split_off(..sums.len()).expect("x has every run");
            prefetcher.allow(size_of_val(block) / runs);
            if runs == 1 {
                prefetcher.pace(block);
            }
            for lane in (0..STRIP).step_by(P * LANES) {
                Group::<S, F, P>::unpack(block, run, 0, lane).pass(here, sums, &mut prefetcher);
                if groups == 2 {
                    Group::<S, F, P>::unpack(block, run, 1, lane).pass(here, sums, &mut prefetcher);
                }
            }
            while prefetcher.step() {}
        }
    }
}

/// Weights that share their scales, for `P` panels from `lane` on.
pub(super) struct Group<S, const F: usize, const P: usize> {
    lane: usize,
    /// Which of its run's groups this is.
    index: usize,
    pub(super) levels: [[S; P]; QUADS],
    scales: [S; P],
    mins: [S; P],
}

impl<S: Ints, const F: usize, const P: usize> Group<S, F, P> {
    const ENCODING: BlockLayout = layout_of(F);
    const QUADS: usize = Self::ENCODING.group_values() / 4;
    /// Whether 128 has to be taken off the levels, which is then their zero.
    const CENTRED: bool = S::SIGNED_BYTES && Self::ENCODING.level_bits() == 8;

    #[inline(always)]
    pub(super) fn unpack(block: &[u32], run: usize, index: usize, lane: usize) -> Self {
        let (encoding, zeros) = (Self::ENCODING, [S::word(0); P]);
        let mut group = Self { lane, index, levels: [zeros; QUADS], scales: zeros, mins: zeros };
        for p in 0..P {
            let (lane, codes) = (lane + p * LANES, encoding.codes_of(run, lane + p * LANES));
            for quad in 0..Self::QUADS {
                let [low, high] = encoding.pieces(index * Self::QUADS + quad);
                let mut levels =
                    load::<S>(block, codes + low.line * LANES).shift_right(low.shift).and(S::word(low.mask));
                if high.mask != 0 {
                    let word = load::<S>(block, codes + high.line * LANES);
                    let moved = if high.shift > high.place {
                        word.shift_right(high.shift - high.place)
                    } else {
                        word.shift_left(high.place - high.shift)
                    };
                    levels = levels.xor(moved.and(S::word(high.mask << high.place)));
                }
                if let Some(table) = encoding.levels {
                    levels = levels.look_up(table);
                }
                group.levels[quad][p] = if Self::CENTRED { levels.xor(S::word(0x8080_8080)) } else { levels };
            }
            let field = (run * QUADS / Self::QUADS + index) * encoding.fields();
            group.scales[p] = Self::scaled(block, 0, field, lane);
            if encoding.has_offset() {
                group.mins[p] = Self::scaled(block, 1, field + 1, lane);
            }
        }
        group
    }

    /// The block's factor (0) or offset (1), times a scale or min of a group.
    #[inline(always)]
    fn scaled(block: &[u32], which: usize, field: usize, lane: usize) -> S {
        let BlockLayout { scale_bits, bias, .. } = Self::ENCODING;
        // SAFETY: the slice holds sixteen halves.
        let factor = unsafe { S::load_f16(block[(which * STRIP + lane) / 2..][..LANES / 2].as_ptr().cast()) };
        if scale_bits == 0 {
            return factor;
        }
        let (at, shift) = locate_field(Self::ENCODING, field);
        let mut bits = load::<S>(block, at + lane).shift_right(shift);
        if !scale_bits.is_power_of_two() {
            bits = bits.xor(load::<S>(block, at + STRIP + lane).shift_left(32 - shift));
        }
        if Self::ENCODING.float_scales {
            return factor.mul(bits.and(S::word(0xff)).shift_left(20).mul(S::splat(FLOAT8_UNIT)));
        }
        factor.mul(bits.and(S::word((1 << scale_bits) - 1)).to_floats().sub(S::splat(bias.into())))
    }

    /// Adds the group's products to the sums of every row.
    #[inline(always)]
    pub(super) fn pass<'a>(
        &self,
        mut x: &'a [Run],
        mut sums: &'a mut [[f32; STRIP]],
        prefetcher: &mut Prefetcher,
    ) {
        if const { S::REGISTERS >= 32 && S::DOT_BYTES } {
            (x, sums) = self.add_bands::<WIDE_BAND>(x, sums, prefetcher);
        }
        let (rest, rest_sums) = self.add_bands::<BAND>(x, sums, prefetcher);
        for (x, sums) in rest.iter().zip(rest_sums) {
            self.add(std::array::from_ref(x), std::array::from_mut(sums));
        }
    }

    /// Returns the rows that are left over.
    #[inline(always)]
    fn add_bands<'a, const R: usize>(
        &self,
        x: &'a [Run],
        sums: &'a mut [[f32; STRIP]],
        prefetcher: &mut Prefetcher,
    ) -> (&'a [Run], &'a mut [[f32; STRIP]]) {
        let (bands, rest) = x.as_chunks::<R>();
        let (band_sums, rest_sums) = sums.as_chunks_mut::<R>();
        for (x, sums) in bands.iter().zip(band_sums) {
            prefetcher.step();
            self.add(x, sums);
        }
        (rest, rest_sums)
    }

    #[inline(always)]
    fn add<const R: usize>(&self, x: &[Run; R], sums: &mut [[f32; STRIP]; R]) {
        let mut dots = [[S::word(0); P]; R];
        for r in 0..R {
            dots[r] = [self.start(&x[r]); P];
        }
        if S::DOT_BYTES || Self::CENTRED {
            for quad in 0..Self::QUADS {
                for r in 0..R {
                    let codes = S::word(x[r].codes[self.index * Self::QUADS + quad]);
                    for p in 0..P {
                        dots[r][p] = dots[r][p].dot_bytes(self.levels[quad][p], codes);
                    }
                }
            }
        } else {
            self.dot_in_shorts(x, &mut dots);
        }
        for r in 0..R {
            self.finish(&x[r], dots[r], &mut sums[r]);
        }
    }

    /// The words that a row's dot products start from.
    #[inline(always)]
    pub(super) fn start(&self, x: &Run) -> S {
        match Self::ENCODING.has_offset() {
            true if Self::ENCODING.is_coarse() => S::splat(x.scale),
            false if !Self::CENTRED => S::word(x.terms[self.index]),
            _ => S::word(0),
        }
    }

    /// Scales a row's dot products, and adds them to its sums.
    #[inline(always)]
    pub(super) fn finish(&self, x: &Run, dots: [S; P], sums: &mut [f32; STRIP]) {
        for p in 0..P {
            let out = &mut sums[self.lane + p * LANES..][..LANES];
            let scale = S::splat(x.scale);
            let mut sum = if Self::ENCODING.is_coarse() {
                S::read(out, 0.0).fma(dots[p].sub(scale), self.scales[p])
            } else {
                S::read(out, 0.0).fma(dots[p].to_floats(), self.scales[p].mul(scale))
            };
            if Self::ENCODING.has_offset() {
                sum = sum.fma(self.mins[p], S::word(x.terms[self.index]));
            }
            sum.write(out);
        }
    }

    /// Without a dot product of bytes, sums stay in 16 bits for as long as they cannot overflow. Levels of
    /// eight bits would at once, so their two halves take turns.
    #[inline(always)]
    fn dot_in_shorts<const R: usize>(&self, x: &[Run; R], dots: &mut [[S; P]; R]) {
        let bits = Self::ENCODING.level_bits();
        let (halves, safe) = if bits == 8 { (2, QUADS) } else { (1, (128 >> bits).min(Self::QUADS)) };
        for half in 0..halves {
            for turn in 0..Self::QUADS / safe {
                let mut shorts = [[S::word(0); P]; R];
                for step in 0..safe {
                    let quad = turn * safe + step;
                    for p in 0..P {
                        let mut levels = self.levels[quad][p];
                        if halves == 2 {
                            levels = levels.shift_right(4 * half).and(S::word(0x0f0f_0f0f));
                        }
                        for r in 0..R {
                            let codes = S::word(x[r].codes[self.index * Self::QUADS + quad]);
                            shorts[r][p] = shorts[r][p].add_byte_pairs(levels, codes);
                        }
                    }
                }
                for r in 0..R {
                    for p in 0..P {
                        dots[r][p] = dots[r][p].dot_shorts(shorts[r][p], S::word(0x0001_0001 << (4 * half)));
                    }
                }
            }
        }
    }
}

#[inline(always)]
pub(super) fn load<S: Ints>(block: &[u32], at: usize) -> S {
    // SAFETY: the slice holds sixteen words.
    unsafe { S::load(block[at..][..LANES].as_ptr().cast()) }
}
