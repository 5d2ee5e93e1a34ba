//! The one order in which the ranks' values are combined.

use std::ops::Range;

/// A balanced tree over rank numbers. Every algorithm follows it, so all give the same bits.
///
/// The number of leaves is the largest power of two that does not exceed the number of ranks. The
/// first leaves take two ranks each, until every rank has a place. Leaves then combine pairwise,
/// neighbours first. Six ranks give `((r0 + r1) + (r2 + r3)) + (r4 + r5)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tree {
    leaves: usize,
    paired_leaves: usize,
}

impl Tree {
    /// The tree over `world` ranks, of which there must be at least one.
    #[inline]
    pub(crate) fn new(world: usize) -> Self {
        let leaves = 1 << world.ilog2();
        Self {
            leaves,
            paired_leaves: world - leaves,
        }
    }

    /// The number of leaves: a power of two.
    #[inline]
    pub(crate) fn leaves(self) -> usize {
        self.leaves
    }

    /// The leaf that holds `rank`.
    #[inline]
    pub(crate) fn leaf_of(self, rank: usize) -> usize {
        rank - self.paired_leaves.min(rank.div_ceil(2))
    }

    /// The one or two ranks that `leaf` holds.
    #[inline]
    pub(crate) fn ranks_of(self, leaf: usize) -> Range<usize> {
        let first_rank = |leaf: usize| leaf + self.paired_leaves.min(leaf);
        first_rank(leaf)..first_rank(leaf + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::Tree;

    fn layout(world: usize) -> Vec<Vec<usize>> {
        let tree = Tree::new(world);
        (0..tree.leaves())
            .map(|leaf| tree.ranks_of(leaf).collect())
            .collect()
    }

    #[test]
    fn the_first_leaves_take_the_surplus_ranks() {
        assert_eq!(layout(1), [[0]]);
        assert_eq!(layout(3), [&[0, 1][..], &[2]]);
        assert_eq!(layout(4), [[0], [1], [2], [3]]);
        assert_eq!(layout(6), [&[0, 1][..], &[2, 3], &[4], &[5]]);
    }

    #[test]
    fn every_rank_is_in_exactly_the_leaf_that_it_names() {
        for world in 1..=130 {
            let (tree, layout) = (Tree::new(world), layout(world));
            assert!(tree.leaves().is_power_of_two() && tree.leaves() * 2 > world);
            assert_eq!(layout.concat(), Vec::from_iter(0..world));
            for rank in 0..world {
                assert!(layout[tree.leaf_of(rank)].contains(&rank));
            }
        }
    }
}
