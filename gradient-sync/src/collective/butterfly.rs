//! The schedule by which every rank hears from every other in a logarithmic number of steps.

use crate::tree::Tree;

/// One step of a rank's schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Send all that is known so far to this rank.
    Tell(usize),
    /// Combine it with what this rank knows of the neighbouring subtree.
    Merge(usize),
    /// Replace it with the final result, which this rank has.
    Adopt(usize),
}

/// The steps of `rank`. They depend on nothing but the size, and they merge along the [`Tree`].
pub(super) fn steps(rank: usize, size: usize) -> impl Iterator<Item = Step> {
    let tree = Tree::new(size);
    let leaf = tree.leaf_of(rank);
    let ranks = tree.ranks_of(leaf);
    let (before, levels, after) = if rank != ranks.start {
        let speaker = ranks.start;
        (Some(Step::Tell(speaker)), 0, Some(Step::Adopt(speaker)))
    } else {
        let follower = ranks.into_iter().nth(1);
        let levels = tree.leaves().ilog2();
        (follower.map(Step::Merge), levels, follower.map(Step::Tell))
    };
    let exchanges = (0..levels).flat_map(move |level| {
        let partner = tree.ranks_of(leaf ^ (1 << level)).start;
        [Step::Tell(partner), Step::Merge(partner)]
    });
    before.into_iter().chain(exchanges).chain(after)
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, VecDeque};

    use super::*;

    /// Runs every rank's schedule on expressions, and returns each rank's last one.
    fn simulate(size: usize) -> Vec<String> {
        let mut known = Vec::from_iter((0..size).map(|rank| rank.to_string()));
        let mut left = Vec::from_iter((0..size).map(|rank| VecDeque::from_iter(steps(rank, size))));
        let mut mail = HashMap::new();
        while left.iter().any(|steps| !steps.is_empty()) {
            let before: usize = left.iter().map(VecDeque::len).sum();
            for rank in 0..size {
                match left[rank].front() {
                    None => continue,
                    Some(&Step::Tell(to)) => {
                        assert_eq!(mail.insert((rank, to), known[rank].clone()), None);
                    }
                    Some(&step @ (Step::Merge(from) | Step::Adopt(from))) => {
                        let Some(theirs) = mail.remove(&(from, rank)) else {
                            continue;
                        };
                        known[rank] = match step {
                            Step::Adopt(_) => theirs,
                            _ if from < rank => format!("({theirs}+{})", known[rank]),
                            _ => format!("({}+{theirs})", known[rank]),
                        };
                    }
                }
                left[rank].pop_front();
            }
            let after: usize = left.iter().map(VecDeque::len).sum();
            assert!(after < before, "{size} ranks are stuck");
        }
        assert!(mail.is_empty());
        known
    }

    #[test]
    fn six_ranks_add_along_the_tree() {
        assert_eq!(simulate(6), ["(((0+1)+(2+3))+(4+5))"; 6]);
    }

    #[test]
    fn every_rank_ends_with_every_rank_once_and_in_order() {
        for size in (1..=40).chain([255, 1024]) {
            let known = simulate(size);
            assert!(known.iter().all(|sum| *sum == known[0]));
            let terms = known[0]
                .split(['(', '+', ')'])
                .flat_map(str::parse::<usize>);
            assert!(terms.eq(0..size));
            assert!(steps(0, size).count() <= 2 * size.ilog2() as usize + 2);
        }
    }
}
