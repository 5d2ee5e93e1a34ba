//! The values that the benchmarks move, and their check.

use std::fmt::Display;
use std::marker::PhantomData;

use anyhow::{Result, bail, ensure};

use crate::{Element, bf16, f16};

/// An element type that holds every whole number up to [`EXACT`](Self::EXACT).
pub trait Number: Element + PartialEq + Display {
    const EXACT: usize;

    fn whole(value: i32) -> Self;
}

macro_rules! numbers {
    ($($type:ty, $exact:expr, |$value:ident| $convert:expr;)*) => {$(
        impl Number for $type {
            const EXACT: usize = $exact;

            fn whole($value: i32) -> Self {
                $convert
            }
        }
    )*};
}

numbers! {
    f64, 1 << 30, |value| value.into();
    f32, 1 << 24, |value| value as f32;
    f16, 1 << 11, |value| f16::from_f32(value as f32);
    bf16, 1 << 8, |value| bf16::from_bits(((value as f32).to_bits() >> 16) as u16);
    i64, 1 << 30, |value| value.into();
    i32, 1 << 30, |value| value;
    u8, 255, |value| value as u8;
}

/// Whole numbers that vary by position, rank and run. They are small, so that sums are exact.
#[derive(Clone, Copy)]
pub struct Pattern<T> {
    /// How many ranks' values are summed.
    terms: usize,
    /// Of each of a value's two summands.
    bits: u32,
    element: PhantomData<T>,
}

impl<T: Number> Pattern<T> {
    pub fn new(terms: usize) -> Result<Self> {
        let most = T::EXACT / 2;
        ensure!(
            terms <= most,
            "sums of {} are exact, and can be checked, only for up to {most} ranks",
            T::DTYPE.name()
        );
        Ok(Self {
            terms,
            bits: (most / terms + 1).ilog2().min(10),
            element: PhantomData,
        })
    }

    fn shared(self, run: usize, index: usize) -> i32 {
        let place = (index as u32).wrapping_add(run as u32);
        (place.wrapping_mul(0x9e37_79b9) >> (32 - self.bits)) as i32
    }

    fn offset(self, rank: usize) -> i32 {
        (rank % (1 << self.bits)) as i32
    }

    /// One rank's values, by index.
    pub fn of_rank(self, run: usize, rank: usize) -> impl Fn(usize) -> T {
        let offset = self.offset(rank);
        move |index| T::whole(self.shared(run, index) + offset)
    }

    /// The sum over the first ranks, by index.
    pub fn sum(self, run: usize) -> impl Fn(usize) -> T {
        let offsets: i32 = (0..self.terms).map(|rank| self.offset(rank)).sum();
        move |index| T::whole(self.shared(run, index) * self.terms as i32 + offsets)
    }

    pub fn fill(self, run: usize, rank: usize, values: &mut [T]) {
        let own = self.of_rank(run, rank);
        for (index, value) in values.iter_mut().enumerate() {
            *value = own(index);
        }
    }
}

pub fn check<T: Number>(run: usize, values: &[T], expected: impl Fn(usize) -> T) -> Result<()> {
    let is_wrong = |&(index, &value): &(usize, &T)| value != expected(index);
    // Counting has no early exit, so it is vectorised.
    let wrong = values.iter().enumerate().filter(is_wrong).count();
    if wrong > 0
        && let Some((index, value)) = values.iter().enumerate().find(is_wrong)
    {
        bail!(
            "in run {run}, {wrong} of {} elements are wrong: element {index} is {value}, not {}",
            values.len(),
            expected(index)
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_element_or_a_stale_run_fails_the_check() {
        let (pattern, mut values) = (Pattern::new(1).unwrap(), [0.0; 100]);
        pattern.fill(0, 0, &mut values);
        assert!(check(0, &values, pattern.sum(0)).is_ok());
        assert!(check(1, &values, pattern.sum(1)).is_err());
        values[99] = f32::NAN;
        let message = check(0, &values, pattern.sum(0)).unwrap_err().to_string();
        assert!(message.contains("1 of 100 elements are wrong: element 99 is NaN"));
    }

    #[test]
    fn sums_of_a_narrow_type_are_exact_or_refused() {
        for ranks in [2, 3, 8, 128] {
            let pattern = Pattern::<bf16>::new(ranks).unwrap();
            let sum = |at| (0..ranks).fold(bf16::ZERO, |sum, it| sum + pattern.of_rank(7, it)(at));
            check(7, &Vec::from_iter((0..500).map(sum)), pattern.sum(7)).unwrap();
        }
        assert!(Pattern::<bf16>::new(129).is_err());
    }
}
