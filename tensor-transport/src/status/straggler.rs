//! Which rank the others usually wait for.
//!
//! No rank ends a collective before all have begun it, so the last to come spends the least time in
//! it. Comparing those times needs no common clock, and does not blame a rank that passes a wait on.

use std::time::Duration;

use crate::inspection::Snapshot;

/// A straggler has caused so many times the mean delay of the other ranks.
const MARGIN: f64 = 3.0;
/// Fewer may be chance.
const LEAST_CALLS: usize = 5;

#[derive(Clone, Default)]
pub(super) struct Tally {
    pub came_last: usize,
    pub delay: Duration,
    longest: Duration,
}

pub(super) struct Comparison {
    pub calls: usize,
    pub tallies: Vec<Tally>,
}

/// Goes through the calls that every rank has ended and still remembers.
pub(super) fn compare(ranks: &[&Snapshot]) -> Comparison {
    let last_ended = |it: &Snapshot| it.sequence.saturating_sub(it.is_in_call.into());
    let newest = ranks.iter().map(|it| last_ended(it)).min().unwrap_or(0);
    let mut durations = Vec::from_iter(ranks.iter().map(|it| {
        let ahead = (last_ended(it) - newest) as usize;
        it.durations.iter().rev().skip(ahead)
    }));
    let (mut calls, mut tallies) = (0, vec![Tally::default(); ranks.len()]);
    while ranks.len() > 1
        && let Some(call) = Option::<Vec<_>>::from_iter(durations.iter_mut().map(Iterator::next))
        && let Some((last, &&least)) = call.iter().enumerate().min_by_key(|it| it.1)
    {
        let waits = call.iter().map(|&&it| u64::from(it - least));
        let wait = Duration::from_micros(waits.sum::<u64>() / (ranks.len() as u64 - 1));
        let tally = &mut tallies[last];
        tally.came_last += usize::from(!wait.is_zero());
        (tally.delay, tally.longest) = (tally.delay + wait, tally.longest.max(wait));
        calls += 1;
    }
    Comparison { calls, tallies }
}

impl Comparison {
    pub fn straggler(&self) -> Option<usize> {
        // One long wait, as for a checkpoint, is not what usually happens.
        let usual = Vec::from_iter(self.tallies.iter().map(|it| it.delay - it.longest));
        let (rank, &most) = usual.iter().enumerate().max_by_key(|it| it.1)?;
        let of_others = (usual.iter().sum::<Duration>() - most).as_secs_f64();
        let stands_out = most.as_secs_f64() * (usual.len() - 1) as f64 > MARGIN * of_others;
        (stands_out && self.tallies[rank].came_last >= LEAST_CALLS).then_some(rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank has the number of its last call, and the durations up to that one.
    fn comparison(ranks: &[(u64, &[u32])]) -> Comparison {
        let snapshots = Vec::from_iter(ranks.iter().map(|&(sequence, durations)| Snapshot {
            host: String::new(),
            process: 1,
            links: Default::default(),
            sequence,
            call: None,
            is_in_call: false,
            awaited: None,
            elapsed: None,
            durations: durations.into(),
        }));
        compare(&Vec::from_iter(&snapshots))
    }

    #[test]
    fn calls_are_matched_by_number_and_one_long_wait_does_not_count() {
        let compared = comparison(&[
            (9, &[5, 105, 105, 105, 105, 105]),
            (10, &[9005, 105, 105, 105, 105, 105, 1]),
            (9, &[7, 9005, 5, 5, 5, 5, 5]),
        ]);
        let tallies = compared.tallies.iter();
        let tallies = Vec::from_iter(tallies.map(|it| (it.came_last, it.delay.as_micros())));
        assert_eq!(tallies, [(1, 9000), (0, 0), (5, 500)]);
        assert_eq!((compared.calls, compared.straggler()), (6, Some(2)));
    }

    #[test]
    fn turns_ties_and_a_few_calls_make_no_straggler() {
        let turns = comparison(&[(20, &[1, 9].repeat(10)), (20, &[8, 1].repeat(10))]);
        let few = comparison(&[(4, &[1; 4]), (4, &[9; 4])]);
        let ties = comparison(&[(3, &[4, 4, 4]), (3, &[4, 4, 4])]);
        let alone = comparison(&[(3, &[4, 5, 6])]);
        assert_eq!(
            [turns, few, ties, alone].map(|it| it.straggler()),
            [None; 4]
        );
    }
}
