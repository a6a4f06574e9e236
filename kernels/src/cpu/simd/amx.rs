//! Intel's matrix instructions. They work on eight tile registers, each of up to sixteen rows of 64 bytes.
//!
//! Rust has no stable intrinsics for them. The compiler never uses these registers itself, so their contents last from
//! one `asm!` to the next.

use std::arch::asm;
use std::marker::PhantomData;

use crate::cpu::isa::{Isa, Supported};

pub(in crate::cpu) const MAX_ROWS: usize = 16;
pub(in crate::cpu) const ROW_BYTES: usize = 64;

/// The rows of a tile register, and the bytes in each. Without rows, the register is not in use.
pub(in crate::cpu) type TileShape = (usize, usize);

/// This thread's tile registers, for as long as they have their shapes. A thread has one at a time.
pub(in crate::cpu) struct TileRegisters(PhantomData<*const ()>);

/// Asks Linux for the right to use the tile registers. It refuses where the processor has none.
pub(in crate::cpu) fn request_permission() -> bool {
    #[cfg(target_os = "linux")]
    {
        const REQUEST_PERMISSION: i32 = 0x1023;
        const TILE_DATA: u64 = 18;
        unsafe extern "C" {
            safe fn arch_prctl(code: i32, feature: u64) -> i32;
        }
        arch_prctl(REQUEST_PERMISSION, TILE_DATA) == 0
    }
    #[cfg(not(target_os = "linux"))]
    false
}

impl TileRegisters {
    /// All registers start as zeros.
    #[inline(always)]
    pub(in crate::cpu) fn new(isa: Supported, shapes: [TileShape; 8]) -> Self {
        assert_eq!(isa.get(), Isa::Amx);
        let mut config = [0_u8; 64];
        // The only palette, which has the eight registers.
        config[0] = 1;
        for (register, (rows, bytes)) in shapes.into_iter().enumerate() {
            assert!(rows <= MAX_ROWS && bytes <= ROW_BYTES);
            config[16 + 2 * register] = if rows == 0 { 0 } else { bytes as u8 };
            config[48 + register] = rows as u8;
        }
        // SAFETY: the processor has the instruction, and the configuration is valid.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags)) };
        Self(PhantomData)
    }

    /// # Safety
    /// All the register's rows are readable, from `first` on and `stride` bytes apart.
    #[inline(always)]
    pub(in crate::cpu) unsafe fn load<const T: u8>(&self, first: *const u8, stride: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {}]", const T, in(reg) first, in(reg) stride, options(readonly, nostack, preserves_flags))
        }
    }

    /// # Safety
    /// As for [`Self::load`], and they are writable.
    #[inline(always)]
    pub(in crate::cpu) unsafe fn store<const T: u8>(&self, first: *mut u8, stride: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) first, in(reg) stride, const T, options(nostack, preserves_flags))
        }
    }

    #[inline(always)]
    pub(in crate::cpu) fn zero<const T: u8>(&self) {
        // SAFETY: it touches no memory. A register that is not in use ends the process.
        unsafe { asm!("tilezero tmm{}", const T, options(nomem, nostack, preserves_flags)) }
    }

    /// Adds to `SUMS` the product of `X`, whose rows are bfloat16 pairs, and `W`, which has a row for each pair.
    #[inline(always)]
    pub(in crate::cpu) fn dot_bf16<const SUMS: u8, const X: u8, const W: u8>(&self) {
        // SAFETY: it touches no memory. Shapes that do not fit end the process.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const X, const W, options(nomem, nostack, preserves_flags))
        }
    }

    /// The same for fours of bytes, which are signed in `X` and unsigned in `W`.
    #[inline(always)]
    pub(in crate::cpu) fn dot_bytes<const SUMS: u8, const X: u8, const W: u8>(&self) {
        // SAFETY: as above.
        unsafe {
            asm!("tdpbsud tmm{}, tmm{}, tmm{}", const SUMS, const X, const W, options(nomem, nostack, preserves_flags))
        }
    }
}

impl Drop for TileRegisters {
    /// Otherwise the system would save 8 KiB at each switch of threads.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the processor has the instruction.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) }
    }
}
