//! The values that the benchmarks move, and their check.

use anyhow::{Result, bail};

/// Whole numbers that vary by position, rank and run. They are small, so that sums are exact.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub run: usize,
}

impl Pattern {
    fn shared(self, index: usize) -> f32 {
        let mixed = (index as u32)
            .wrapping_add(self.run as u32)
            .wrapping_mul(0x9e37_79b9);
        (mixed >> 22) as f32
    }

    pub fn of_rank(self, rank: usize, index: usize) -> f32 {
        self.shared(index) + (rank % 16) as f32
    }

    /// The sum over `ranks` ranks, by index.
    pub fn sum(self, ranks: usize) -> impl Fn(usize) -> f32 {
        let offsets: usize = (0..ranks).map(|rank| rank % 16).sum();
        move |index| self.shared(index) * ranks as f32 + offsets as f32
    }

    pub fn fill(self, rank: usize, values: &mut [f32]) {
        for (index, value) in values.iter_mut().enumerate() {
            *value = self.of_rank(rank, index);
        }
    }
}

pub fn check(run: usize, values: &[f32], expected: impl Fn(usize) -> f32) -> Result<()> {
    let is_wrong = |&(index, &value): &(usize, &f32)| value != expected(index);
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
        let [old, new] = [0, 1].map(|run| Pattern { run });
        let mut values = [0.0; 100];
        old.fill(0, &mut values);
        assert!(check(0, &values, old.sum(1)).is_ok());
        assert!(check(1, &values, new.sum(1)).is_err());
        values[99] = f32::NAN;
        let message = check(0, &values, old.sum(1)).unwrap_err().to_string();
        assert!(message.contains("1 of 100 elements are wrong: element 99 is NaN"));
    }
}
