//! The same vectors, read as sixteen 32-bit words, and the integer dot products on those.

use super::{LANES, Simd};

/// For a shuffle of bytes: the order that swaps the middle two of each four shorts.
#[cfg(target_arch = "x86_64")]
pub(super) const SWAP_MIDDLE_SHORTS: [u8; 16] = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15];

/// Values of such a type are only made inside [`with_integers!`].
pub(in crate::cpu) trait Ints: Simd {
    /// Whether [`Ints::dot_bytes`] is one instruction. Otherwise [`Ints::add_byte_pairs`] exists.
    const DOT_BYTES: bool;
    /// Whether [`Ints::dot_bytes`] exists, and takes its first bytes as signed too.
    const SIGNED_BYTES: bool = false;

    fn and(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    /// Wraps around.
    fn add_words(self, other: Self) -> Self;
    /// By 32 bits, this gives zero.
    fn shift_left(self, bits: usize) -> Self;
    fn shift_right(self, bits: usize) -> Self;
    /// Replaces each byte, which is below 16, by its entry in `table`.
    fn look_up(self, table: [u8; 16]) -> Self;
    /// Converts each signed word.
    fn to_floats(self) -> Self;
    /// The nearest whole number to each float, which is within the range of the result.
    fn round_to_shorts(self) -> [i16; LANES];
    /// The same for the lanes of `self` and then of `next`, which are within the range of a byte.
    #[inline(always)]
    fn round_to_bytes(self, next: Self) -> [i8; 2 * LANES] {
        let shorts: [i16; 2 * LANES] = bytemuck::cast([self.round_to_shorts(), next.round_to_shorts()]);
        shorts.map(|short| short as i8)
    }
    /// Widens 32 bytes to 16 bits each.
    ///
    /// # Safety
    /// They are readable at `p`.
    unsafe fn load_byte_pairs(p: *const i8) -> Self;
    /// Adds to each word the products of its two signed halves in `a` and `b`.
    fn dot_shorts(self, a: Self, b: Self) -> Self;
    /// Adds to each word the products of its four unsigned bytes in `a` and signed bytes in `b`.
    fn dot_bytes(self, _a: Self, _b: Self) -> Self {
        unreachable!("this instruction set has no dot product of bytes")
    }
    /// The same for each half of a word and its two bytes. The sums must fit.
    fn add_byte_pairs(self, _a: Self, _b: Self) -> Self {
        unreachable!("this instruction set has a dot product of bytes")
    }

    /// Transposes a square of shorts, sixteen by sixteen. In both forms, vector `i` has rows `2i` and `2i + 1`, with a
    /// word for each column.
    #[inline(always)]
    fn transpose_shorts(vectors: [Self; 8]) -> [Self; 8] {
        // Two rows of two columns are 64 bits.
        let mut corners = [[0u64; 8]; 8];
        for (i, vector) in vectors.into_iter().enumerate() {
            for (j, corner) in bytemuck::cast::<_, [u64; 8]>(vector.array()).into_iter().enumerate() {
                let swapped = (corner ^ corner >> 16) & 0xffff_0000;
                corners[j][i] = corner ^ swapped ^ swapped << 16;
            }
        }
        let mut out = vectors;
        for (out, corners) in out.iter_mut().zip(&corners) {
            *out = Self::read(bytemuck::cast_slice(corners), 0.0);
        }
        out
    }

    #[inline(always)]
    fn word(bits: u32) -> Self {
        Self::splat(f32::from_bits(bits))
    }
}

/// Like [`vectorised!`](super::vectorised), for a function that is generic over [`Ints`], and perhaps
/// over a number too.
macro_rules! with_integers {
    ($(#[$doc:meta])* $vis:vis fn $name:ident<$S:ident $(, const $N:ident: usize)?>($($arg:ident: $ty:ty),* $(,)?) $body:block) => {
        $(#[$doc])*
        $vis fn $name<$(const $N: usize)?>(isa: $crate::cpu::isa::Supported, $($arg: $ty),*) {
            use $crate::cpu::{Isa, simd};

            #[inline(always)]
            fn generic<$S: simd::Ints $(, const $N: usize)?>($($arg: $ty),*) $body

            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx2,fma,f16c")]
                fn avx2<$(const $N: usize)?>($($arg: $ty),*) {
                    generic::<simd::avx2::Avx2<false> $(, $N)?>($($arg),*)
                }
                #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
                fn avx2_vnni<$(const $N: usize)?>($($arg: $ty),*) {
                    generic::<simd::avx2::Avx2<true> $(, $N)?>($($arg),*)
                }
                #[target_feature(enable = "avx512f,avx512bw")]
                fn avx512<$(const $N: usize)?>($($arg: $ty),*) {
                    generic::<simd::avx512::Avx512<false, false> $(, $N)?>($($arg),*)
                }
                #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
                fn avx512_vnni<$(const $N: usize)?>($($arg: $ty),*) {
                    generic::<simd::avx512::Avx512<false, true> $(, $N)?>($($arg),*)
                }
                // SAFETY: a `Supported` exists only for instructions that this processor has.
                match isa.get() {
                    Isa::Avx2 => return unsafe { avx2::<$($N)?>($($arg),*) },
                    Isa::Avx2Vnni => return unsafe { avx2_vnni::<$($N)?>($($arg),*) },
                    Isa::Avx512 => return unsafe { avx512::<$($N)?>($($arg),*) },
                    Isa::Avx512Vnni | Isa::Avx512Bf16 | Isa::Amx => return unsafe { avx512_vnni::<$($N)?>($($arg),*) },
                    Isa::Scalar | Isa::Neon => {}
                }
            }
            #[cfg(target_arch = "aarch64")]
            if isa.get() == Isa::Neon {
                #[target_feature(enable = "dotprod")]
                fn neon<$(const $N: usize)?>($($arg: $ty),*) {
                    generic::<simd::neon::Neon $(, $N)?>($($arg),*)
                }
                // SAFETY: as above.
                return unsafe { neon::<$($N)?>($($arg),*) };
            }
            debug_assert_eq!(isa.get(), Isa::Scalar);
            generic::<simd::scalar::Scalar $(, $N)?>($($arg),*)
        }
    };
}
pub(in crate::cpu) use with_integers;
