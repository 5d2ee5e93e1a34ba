//! The operations' deadlines, soonest first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Instant;

/// Stale entries that are put up with however few the others are.
const SLACK: usize = 32;

/// Nothing is taken out when an operation ends or gets another deadline, since most end long before
/// theirs. The caller says instead which entries still hold.
pub(super) struct Deadlines<T> {
    entries: BinaryHeap<Reverse<(Instant, T)>>,
    tidy_at: usize,
}

impl<T: Ord> Default for Deadlines<T> {
    fn default() -> Self {
        Self {
            entries: BinaryHeap::with_capacity(8 * SLACK),
            tidy_at: SLACK,
        }
    }
}

impl<T: Copy + Ord> Deadlines<T> {
    /// Nothing is due before this.
    pub fn next(&self) -> Option<Instant> {
        self.entries.peek().map(|&Reverse((at, _))| at)
    }

    pub fn add(&mut self, at: Instant, item: T, holds: impl Fn(Instant, T) -> bool) {
        if self.entries.len() >= self.tidy_at {
            self.entries.retain(|&Reverse((at, item))| holds(at, item));
            self.tidy_at = 2 * self.entries.len() + SLACK;
        }
        self.entries.push(Reverse((at, item)));
    }

    pub fn take_due(&mut self, now: Instant, holds: impl Fn(Instant, T) -> bool) -> Option<T> {
        while let Some(&Reverse((at, item))) = self.entries.peek() {
            let is_current = holds(at, item);
            if is_current && at > now {
                break;
            }
            self.entries.pop();
            if is_current {
                return Some(item);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use super::*;

    #[test]
    fn each_expiry_looks_at_few_entries_however_many_wait() {
        const COUNT: u64 = 10_000;
        let (start, looks) = (Instant::now(), Cell::new(0));
        let time = |item| start + Duration::from_secs(item);
        let holds = |_, item: u64| {
            looks.set(looks.get() + 1);
            item.is_multiple_of(2)
        };
        let mut deadlines = Deadlines::default();
        for item in (0..COUNT).rev() {
            deadlines.add(time(item), item, holds);
        }
        for item in (0..COUNT).step_by(2) {
            assert_eq!(deadlines.take_due(time(item), holds), Some(item));
            assert_eq!(deadlines.take_due(time(item), holds), None);
        }
        assert_eq!(deadlines.next(), None);
        assert!(looks.get() < 6 * COUNT, "{} looks", looks.get());
    }

    #[test]
    fn operations_that_end_in_time_leave_nothing_behind() {
        let (at, mut deadlines) = (Instant::now(), Deadlines::default());
        for item in 0..10_000 {
            deadlines.add(at, item, |_, item| item == 0);
            assert!(deadlines.entries.len() <= SLACK + 2);
        }
        assert_eq!(deadlines.take_due(at, |_, item| item == 0), Some(0));
    }
}
