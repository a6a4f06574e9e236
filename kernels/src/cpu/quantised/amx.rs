//! One strip of weights times a tile of rows, with the integer products of each sixteen rows on AMX.
//!
//! Those are exact, and they are scaled as in the vector kernel, so a row has the same bits in both.

use super::activations::{RUN, Run};
use super::kernel::Group;
use super::prefetcher::Prefetcher;
use super::strips::{QUADS, STRIP, STRIP_PANELS};
use super::{TILE_ROWS, layout_of};
use crate::cpu::isa::{Isa, Supported};
use crate::cpu::simd::Ints;
use crate::cpu::simd::amx::{MAX_ROWS, ROW_BYTES, TileRegisters};
use crate::cpu::simd::avx512::Avx512;

type Vector = Avx512<false, true>;
/// A row's dot products with each panel.
type Dots = [Vector; STRIP_PANELS];

/// The registers of the two panels' weights. Bands of rows take turns with the others, so that none waits for the last.
const LEFT: u8 = 6;
const RIGHT: u8 = 7;

pub(super) fn pays(isa: Supported, rows: usize) -> bool {
    isa.get() == Isa::Amx && rows >= MAX_ROWS
}

/// For a format whose groups are whole runs.
pub(super) fn multiply_strip<const F: usize>(
    isa: Supported,
    weights: &[u32],
    x: &[Run],
    sums: &mut [[f32; STRIP]],
    prefetcher: Prefetcher,
) {
    let dots = (MAX_ROWS, ROW_BYTES);
    let codes = (MAX_ROWS, RUN);
    let levels = (QUADS, ROW_BYTES);
    let registers = TileRegisters::new(isa, [dots, dots, dots, dots, codes, codes, levels, levels]);
    // SAFETY: a processor with tile registers has these instructions too.
    unsafe { multiply::<F>(&registers, weights, x, sums, prefetcher) }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
fn multiply<const F: usize>(
    registers: &TileRegisters,
    weights: &[u32],
    mut x: &[Run],
    sums: &mut [[f32; STRIP]],
    mut prefetcher: Prefetcher,
) {
    let encoding = const { layout_of(F) };
    let runs = encoding.values / RUN;
    let mut dots = [[Vector::word(0); STRIP_PANELS]; TILE_ROWS];
    sums.fill([0.0; STRIP]);
    for block in weights.chunks_exact(encoding.block_words()) {
        for run in 0..runs {
            let here = x.split_off(..sums.len()).expect("x has every run");
            prefetcher.allow(size_of_val(block) / runs);
            let group = Group::<Vector, F, STRIP_PANELS>::unpack(block, run, 0, 0);
            // SAFETY: the levels have a vector for each panel in each row of the registers.
            unsafe {
                let levels = group.levels.as_ptr().cast::<u8>();
                registers.load::<LEFT>(levels, size_of::<Dots>());
                registers.load::<RIGHT>(levels.add(ROW_BYTES), size_of::<Dots>());
            }
            let (bands, rest) = here.as_chunks::<MAX_ROWS>();
            for (index, (band, dots)) in bands.iter().zip(dots.as_chunks_mut().0).enumerate() {
                match index % 2 {
                    0 => multiply_band::<0, 1, 4>(registers, band, dots),
                    _ => multiply_band::<2, 3, 5>(registers, band, dots),
                }
            }
            let (band_sums, rest_sums) = sums.split_at_mut(bands.len() * MAX_ROWS);
            group.pass(rest, rest_sums, &mut prefetcher);
            for ((x, [left, right]), sums) in here.iter().zip(&dots).zip(band_sums) {
                let start = group.start(x);
                group.finish(x, [left.add_words(start), right.add_words(start)], sums);
            }
            while prefetcher.step() {}
        }
    }
}

#[inline(always)]
fn multiply_band<const LEFT_DOTS: u8, const RIGHT_DOTS: u8, const CODES: u8>(
    registers: &TileRegisters,
    x: &[Run; MAX_ROWS],
    dots: &mut [Dots; MAX_ROWS],
) {
    let out = dots.as_mut_ptr().cast::<u8>();
    registers.zero::<LEFT_DOTS>();
    registers.zero::<RIGHT_DOTS>();
    // SAFETY: each run begins with its codes, and each row of `dots` has a row of both registers.
    unsafe {
        registers.load::<CODES>(x.as_ptr().cast(), size_of::<Run>());
        registers.dot_bytes::<LEFT_DOTS, CODES, LEFT>();
        registers.dot_bytes::<RIGHT_DOTS, CODES, RIGHT>();
        registers.store::<LEFT_DOTS>(out, size_of::<Dots>());
        registers.store::<RIGHT_DOTS>(out.add(ROW_BYTES), size_of::<Dots>());
    }
}
