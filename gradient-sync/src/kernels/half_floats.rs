//! The 16-bit floats, which are combined as `f32`.
//!
//! The `half` crate converts with branches, which keep a loop from being vectorised.

use half::{bf16, f16};

use super::dispatch::Level;
use super::formats::{Format, map};
use super::{Canonical, InstructionSet};

impl Format for bf16 {
    type Stored = u16;
    type Accumulator = f32;

    #[inline(always)]
    fn widen<const N: usize>(_: InstructionSet, block: [u16; N]) -> [f32; N] {
        map(block, |bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: InstructionSet, block: [f32; N]) -> [u16; N] {
        map(block, |value| {
            shift_rounding(value.canonical().to_bits(), 16) as u16
        })
    }
}

impl Format for f16 {
    type Stored = u16;
    type Accumulator = f32;

    #[inline(always)]
    fn widen<const N: usize>(set: InstructionSet, block: [u16; N]) -> [f32; N] {
        match set.level() {
            Level::Baseline => map(block, f16_to_f32),
            // SAFETY: both levels include F16C.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => unsafe { f16c::widen(block) },
        }
    }

    #[inline(always)]
    fn narrow<const N: usize>(set: InstructionSet, block: [f32; N]) -> [u16; N] {
        let block = map(block, f32::canonical);
        match set.level() {
            Level::Baseline => map(block, f32_to_f16),
            // SAFETY: both levels include F16C.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => unsafe { f16c::narrow(block) },
        }
    }
}

/// The fraction bits that `f32` has and `f16` lacks.
const EXTRA_BITS: u32 = f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;
/// The difference between the exponent biases, in the position of an `f32` exponent.
const REBIAS: u32 = (127 - 15) << 23;
const F16_SIGN: u32 = 0x8000;
const F16_INFINITY: u32 = 0x7c00;
const F16_NAN: u32 = 0x7e00;
const F16_LEAST_NORMAL: u32 = 0x0400;
/// From here to twice this, `f32` values are 2^-24 apart, as `f16` subnormals are. So adding it
/// turns a subnormal into its count of steps, correctly rounded, and subtracting turns it back.
const SUBNORMAL_ANCHOR: f32 = 0.5;

/// Drops the low bits, rounding to nearest with ties to even.
#[inline(always)]
fn shift_rounding(bits: u32, dropped: u32) -> u32 {
    let just_under_half = (1 << (dropped - 1)) - 1;
    bits.wrapping_add(just_under_half + ((bits >> dropped) & 1)) >> dropped
}

#[inline(always)]
fn f16_to_f32(bits: u16) -> f32 {
    let sign = u32::from(bits) & F16_SIGN;
    let magnitude = u32::from(bits) & !F16_SIGN;
    let subnormal = f32::from_bits(SUBNORMAL_ANCHOR.to_bits() | magnitude) - SUBNORMAL_ANCHOR;
    let wide = if magnitude < F16_LEAST_NORMAL {
        subnormal.to_bits()
    } else if magnitude < F16_INFINITY {
        (magnitude << EXTRA_BITS) + REBIAS
    } else {
        (magnitude << EXTRA_BITS) | f32::INFINITY.to_bits()
    };
    f32::from_bits(wide | (sign << 16))
}

#[inline(always)]
fn f32_to_f16(value: f32) -> u16 {
    let sign = (value.to_bits() >> 16) & F16_SIGN;
    let magnitude = value.abs();
    let subnormal = (magnitude + SUBNORMAL_ANCHOR).to_bits() & !SUBNORMAL_ANCHOR.to_bits();
    let normal = shift_rounding(magnitude.to_bits().wrapping_sub(REBIAS), EXTRA_BITS);
    let narrow = if magnitude < f16::MIN_POSITIVE.to_f32_const() {
        subnormal
    } else if value.is_nan() {
        F16_NAN
    } else {
        normal.min(F16_INFINITY)
    };
    (narrow | sign) as u16
}

#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{
        __m128i, __m256, _MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph,
    };

    const LANES: usize = 8;

    /// # Safety
    ///
    /// The CPU must have F16C.
    #[inline(always)]
    pub(super) unsafe fn widen<const N: usize>(block: [u16; N]) -> [f32; N] {
        assert!(N.is_multiple_of(LANES));
        let mut wide = [0.0; N];
        let (from, to) = (
            block.as_ptr().cast::<__m128i>(),
            wide.as_mut_ptr().cast::<__m256>(),
        );
        for vector in 0..N / LANES {
            // SAFETY: both arrays hold `N / LANES` vectors, and the caller vouches for F16C.
            unsafe {
                let converted = _mm256_cvtph_ps(from.add(vector).read_unaligned());
                to.add(vector).write_unaligned(converted);
            }
        }
        wide
    }

    /// # Safety
    ///
    /// The CPU must have F16C.
    #[inline(always)]
    pub(super) unsafe fn narrow<const N: usize>(block: [f32; N]) -> [u16; N] {
        assert!(N.is_multiple_of(LANES));
        let mut narrow = [0; N];
        let (from, to) = (
            block.as_ptr().cast::<__m256>(),
            narrow.as_mut_ptr().cast::<__m128i>(),
        );
        for vector in 0..N / LANES {
            // SAFETY: both arrays hold `N / LANES` vectors, and the caller vouches for F16C.
            unsafe {
                let wide = from.add(vector).read_unaligned();
                let converted = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide);
                to.add(vector).write_unaligned(converted);
            }
        }
        narrow
    }
}
