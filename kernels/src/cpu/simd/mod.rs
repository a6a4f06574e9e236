//! Kernels are written once, over vectors of sixteen floats, and compiled for each instruction set.

#[cfg(target_arch = "x86_64")]
pub(super) mod amx;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
mod ints;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
pub(super) mod scalar;

pub(super) use self::ints::{Ints, with_integers};

pub(super) const LANES: usize = 16;
/// Adding 1.5 * 2^23 rounds a float to an integer, and leaves that in the low bits.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// Sixteen floats. Values of such a type are only made inside [`vectorised!`], which runs on a
/// processor that has the type's instructions: that is why the arithmetic is safe to call.
pub(super) trait Simd: Copy {
    /// Vectors that fit in the registers at once.
    const REGISTERS: usize;
    /// Whether [`Simd::dot_bf16`] exists.
    const DOT_BF16: bool = false;

    fn splat(x: f32) -> Self;
    /// # Safety
    /// Sixteen values are readable at `p`; it need not be aligned.
    unsafe fn load(p: *const f32) -> Self;
    /// # Safety
    /// As for [`Simd::load`].
    unsafe fn load_f16(p: *const u16) -> Self;
    fn array(self) -> [f32; LANES];
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    /// Where either is NaN, the result is `other`. The same holds for [`Simd::min`].
    fn max(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    /// `self + a * b`
    fn fma(self, a: Self, b: Self) -> Self;
    /// `value` in the lanes where `self` is at least `floor`, zero elsewhere.
    fn at_least(self, floor: Self, value: Self) -> Self;
    /// Reads each lane as two bfloat16 numbers, and widens the first.
    fn low_bf16(self) -> Self;
    fn high_bf16(self) -> Self;
    /// Shifts the lowest bits of each lane into the exponent.
    fn to_exponent(self) -> Self;
    /// `self` plus the dot products of the bfloat16 pairs in `a` and `b`.
    fn dot_bf16(self, _a: Self, _b: Self) -> Self {
        unreachable!("this instruction set has no bfloat16 dot product")
    }

    /// The lanes of `self` and then of `next` as bfloat16, two to a lane. It exists where [`Simd::dot_bf16`] does.
    fn round_to_bf16(self, _next: Self) -> Self {
        unreachable!("this instruction set does not round to bfloat16")
    }

    /// Loads again what was just loaded. Left to itself the compiler would keep the first copy, and
    /// spill a sum to make room for it.
    ///
    /// # Safety
    /// As for [`Simd::load`], and `p` is aligned to a cache line.
    #[inline(always)]
    unsafe fn reload(p: *const f32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::load(p) }
    }

    /// Reads up to sixteen values; lanes past the end of `values` hold `pad`.
    #[inline(always)]
    fn read(values: &[f32], pad: f32) -> Self {
        if values.len() >= LANES {
            // SAFETY: the length was just checked.
            return unsafe { Self::load(values.as_ptr()) };
        }
        let mut lanes = [pad; LANES];
        lanes[..values.len()].copy_from_slice(values);
        // SAFETY: the array has sixteen values.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    /// Writes as many lanes as `out` has room for.
    #[inline(always)]
    fn write(self, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(whole) => *whole = self.array(),
            None => out.copy_from_slice(&self.array()[..out.len()]),
        }
    }

    #[inline(always)]
    fn total(self) -> f32 {
        let lanes = self.array();
        let fours: [f32; 4] =
            std::array::from_fn(|i| (lanes[i] + lanes[i + 8]) + (lanes[i + 4] + lanes[i + 12]));
        (fours[0] + fours[2]) + (fours[1] + fours[3])
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        let mut lanes = self.max(Self::splat(f32::NEG_INFINITY)).array();
        for half in [8, 4, 2, 1] {
            for i in 0..half {
                lanes[i] = if lanes[i + half] > lanes[i] { lanes[i + half] } else { lanes[i] };
            }
        }
        lanes[0]
    }

    /// Two to each lane, which is not above zero, within three parts in ten million; exactly zero at
    /// -127 and below.
    #[inline(always)]
    #[expect(clippy::approx_constant, reason = "the coefficients are fitted")]
    fn exp2(self) -> Self {
        self.exp2_by([1.326_472_7e-3, 9.671_513e-3, 5.550_733_7e-2, 0.240_222_42, 0.693_147, 1.0])
    }

    /// The same within a part in ten thousand, which is still finer than float16.
    #[inline(always)]
    fn rough_exp2(self) -> Self {
        self.exp2_by([5.517_177e-2, 0.242_611_6, 0.693_261, 0.999_928])
    }

    #[inline(always)]
    fn exp2_by<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let magic = Self::splat(ROUNDER + 127.0);
        let x = Self::splat(-127.0).max(self);
        let biased = magic.add(x);
        let r = x.sub(biased.sub(magic));
        let mut series = Self::splat(coefficients[0]);
        for coefficient in &coefficients[1..] {
            series = Self::splat(*coefficient).fma(series, r);
        }
        series.mul(biased.to_exponent())
    }

    /// `e` to each lane, within three parts in ten million; exactly zero at -88 and below.
    #[inline(always)]
    fn exp(self) -> Self {
        // 127 is the bias of an exponent.
        let magic = Self::splat(ROUNDER + 127.0);
        let x = Self::splat(88.0).min(Self::splat(-88.0).max(self));
        let biased = magic.fma(x, Self::splat(std::f32::consts::LOG2_E));
        let n = biased.sub(magic);
        // ln 2 in two parts, the first exact when multiplied by n.
        let r = x.fma(n, Self::splat(-355.0 / 512.0)).fma(n, Self::splat(2.121_944_4e-4));
        let mut series = Self::splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = Self::splat(coefficient).fma(series, r);
        }
        series.mul(biased.to_exponent())
    }
}

/// Asks for the cache line at `p`, which need not be a valid address.
#[inline(always)]
pub(super) fn prefetch<T>(p: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(p.cast())
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) p, options(readonly, nostack, preserves_flags))
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = p;
}

/// The same for what is read once, and so need not stay in any cache.
#[inline(always)]
pub(super) fn prefetch_once<T>(p: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_NTA }>(p.cast())
    };
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(p);
}

/// Turns a function that is generic over [`Simd`] into one that takes a [`Supported`] instruction
/// set first. All that it calls with vectors must be `#[inline(always)]`, and no closure: code that
/// is not inlined is compiled without the instructions.
///
/// [`Supported`]: super::isa::Supported
macro_rules! vectorised {
    ($(#[$doc:meta])* $vis:vis fn $name:ident<$S:ident>($($arg:ident: $ty:ty),* $(,)?) $(-> $ret:ty)? $body:block) => {
        $(#[$doc])*
        $vis fn $name(isa: $crate::cpu::isa::Supported, $($arg: $ty),*) $(-> $ret)? {
            use $crate::cpu::{Isa, simd};

            #[inline(always)]
            fn generic<$S: simd::Simd>($($arg: $ty),*) $(-> $ret)? $body

            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx2,fma,f16c")]
                fn avx2($($arg: $ty),*) $(-> $ret)? {
                    generic::<simd::avx2::Avx2<false>>($($arg),*)
                }
                #[target_feature(enable = "avx512f")]
                fn avx512($($arg: $ty),*) $(-> $ret)? {
                    generic::<simd::avx512::Avx512<false, false>>($($arg),*)
                }
                #[target_feature(enable = "avx512f,avx512bf16")]
                fn avx512_bf16($($arg: $ty),*) $(-> $ret)? {
                    generic::<simd::avx512::Avx512<true, false>>($($arg),*)
                }
                // SAFETY: a `Supported` exists only for instructions that this processor has.
                match isa.get() {
                    Isa::Avx2 | Isa::Avx2Vnni => return unsafe { avx2($($arg),*) },
                    Isa::Avx512 | Isa::Avx512Vnni => return unsafe { avx512($($arg),*) },
                    Isa::Avx512Bf16 | Isa::Amx => return unsafe { avx512_bf16($($arg),*) },
                    Isa::Scalar | Isa::Neon => {}
                }
            }
            #[cfg(target_arch = "aarch64")]
            if isa.get() == Isa::Neon {
                return generic::<simd::neon::Neon>($($arg),*);
            }
            debug_assert_eq!(isa.get(), Isa::Scalar);
            generic::<simd::scalar::Scalar>($($arg),*)
        }
    };
}
pub(super) use vectorised;

/// Calls `$function::<$S, N>` with the constant `N` that equals `$count`.
macro_rules! with_rows {
    ($count:expr, $function:ident::<$($T:tt),+>$args:tt) => {
        with_rows!(@ $count, $function, [$($T),+], $args, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@ $count:expr, $function:ident, $types:tt, $args:tt, $($n:literal)+) => {
        match $count {
            // A constant `if`, unlike a guard, keeps tiles that are too tall from being compiled.
            $($n => if const { $n <= $crate::cpu::simd::tile_rows::<S>() } {
                with_rows!(@call $function, $types, $n, $args)
            } else {
                unreachable!()
            },)+
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
    (@call $function:ident, [$($T:tt),+], $n:literal, $args:tt) => { $function::<$($T),+, $n>$args };
}
pub(super) use with_rows;

/// The most rows whose sums one inner loop keeps in registers.
pub(super) const fn tile_rows<S: Simd>() -> usize {
    if S::REGISTERS >= 32 { MAX_TILE_ROWS } else { 6 }
}
pub(super) const MAX_TILE_ROWS: usize = 12;

vectorised! {
    pub(super) fn tile_rows_of<S>() -> usize {
        tile_rows::<S>()
    }
}
