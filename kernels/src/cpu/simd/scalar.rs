//! Plain arithmetic, lane by lane: the oracle for the other instruction sets, and what runs on a
//! processor that has none of them.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Scalar([f32; LANES]);

impl Scalar {
    #[inline(always)]
    fn zip(self, other: Self, op: impl Fn(f32, f32) -> f32) -> Self {
        Self(from_fn(|i| op(self.0[i], other.0[i])))
    }

    #[inline(always)]
    fn bits(self, op: impl Fn(u32) -> u32) -> Self {
        Self(from_fn(|i| f32::from_bits(op(self.0[i].to_bits()))))
    }
}

impl Simd for Scalar {
    const REGISTERS: usize = 8;

    fn splat(x: f32) -> Self {
        Self([x; LANES])
    }
    unsafe fn load(p: *const f32) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { p.cast::<[f32; LANES]>().read_unaligned() })
    }
    unsafe fn load_f16(p: *const u16) -> Self {
        // SAFETY: the caller's promise.
        let halves = unsafe { p.cast::<[u16; LANES]>().read_unaligned() };
        Self(halves.map(|bits| f16::from_bits(bits).to_f32()))
    }
    unsafe fn load_i8(p: *const i8) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { p.cast::<[i8; LANES]>().read() }.map(f32::from))
    }
    fn array(self) -> [f32; LANES] {
        self.0
    }
    fn narrow(self) -> [u16; LANES] {
        self.0.map(|x| f16::from_f32(x).to_bits())
    }
    fn add(self, other: Self) -> Self {
        self.zip(other, |a, b| a + b)
    }
    fn sub(self, other: Self) -> Self {
        self.zip(other, |a, b| a - b)
    }
    fn mul(self, other: Self) -> Self {
        self.zip(other, |a, b| a * b)
    }
    fn div(self, other: Self) -> Self {
        self.zip(other, |a, b| a / b)
    }
    fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }
    fn min(self, other: Self) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }
    fn fma(self, a: Self, b: Self) -> Self {
        self.add(a.mul(b))
    }
    fn at_least(self, floor: Self, value: Self) -> Self {
        Self(from_fn(|i| if self.0[i] >= floor.0[i] { value.0[i] } else { 0.0 }))
    }
    fn low_bf16(self) -> Self {
        self.bits(|pair| pair << 16)
    }
    fn high_bf16(self) -> Self {
        self.bits(|pair| pair & 0xffff_0000)
    }
    fn to_exponent(self) -> Self {
        self.bits(|n| n << 23)
    }
}
