//! A reduction in messages: a reduce-scatter by recursive halving, and then an all-gather by
//! recursive doubling. Neighbours meet first, so the sums follow the [`Tree`].
//!
//! The scratch memory has a place for each element's partial result, for what a partner sends of
//! it, and for its result.

use std::ops::Range;

use super::{Destination, Sharding};
use crate::collective::schedule::{BufferId, Round, Schedule, Slice, Values};
use crate::collective::{Partition, bytes_of};
use crate::tree::Tree;

pub(in crate::collective) struct RecursiveHalving<'a> {
    sharding: Sharding<'a>,
    tree: Tree,
    /// One block for each leaf.
    blocks: Partition,
    /// Bytes per element of a partial result.
    partial: usize,
}

impl<'a> RecursiveHalving<'a> {
    pub fn new(sharding: Sharding<'a>) -> Self {
        let tree = Tree::new(sharding.topology.size);
        Self {
            blocks: match sharding.shards {
                shards if sharding.topology.size == 2 => shards.clone(),
                shards => Partition::shards(shards.count(), shards.element, tree.leaves()),
            },
            partial: sharding
                .partial_element()
                .expect("only a reduction is halved"),
            sharding,
            tree,
        }
    }

    /// The elements that `leaf` still works on after so many levels.
    fn share(&self, leaf: usize, levels: u32) -> Range<usize> {
        let len = self.tree.leaves() >> levels;
        let first = (0..levels).fold(0, |first, level| 2 * first + (leaf >> level & 1)) * len;
        self.blocks.start(first)..self.blocks.start(first + len)
    }

    /// Of these elements, the results that `leaf` needs for the leaves that it has yet to reach,
    /// with so many levels to go.
    fn needed_by(&self, leaf: usize, levels: u32, elements: Range<usize>) -> Range<usize> {
        let first = leaf >> levels << levels;
        let [start, end] = [first, first + (1 << levels)].map(|it| self.tree.ranks_of(it).start);
        let needed = match self.sharding.destination {
            Destination::Root(root) if !(start..end).contains(&root) => 0..0,
            Destination::Root(_) | Destination::Everyone => return elements,
            _ => self.sharding.shards.start(start)..self.sharding.shards.start(end),
        };
        let within = |at: usize| at.clamp(elements.start, elements.end);
        within(needed.start)..within(needed.end)
    }

    fn scratch(&self, row: usize, elements: &Range<usize>, element: usize) -> Slice {
        let (start, bytes) = (self.row_start(row), bytes_of(elements, element));
        BufferId::Scratch.of(
            self.sharding.topology.rank,
            start + bytes.start..start + bytes.end,
        )
    }

    fn row_start(&self, row: usize) -> usize {
        row * self.blocks.count() * self.partial
    }

    /// This rank's values so far, and the place for a partner's.
    fn operands(&self, values: Values, elements: &Range<usize>) -> [Slice; 2] {
        match values {
            Values::Partial => [0, 1].map(|row| self.scratch(row, elements, self.partial)),
            Values::Final => [
                self.sharding.input(self.sharding.topology.rank, elements),
                self.scratch(1, elements, self.sharding.input_element()),
            ],
        }
    }

    /// Results travel from the output only if every rank has room for all of them there.
    fn result(&self, elements: &Range<usize>) -> Slice {
        match self.sharding.destination {
            Destination::Everyone => self.sharding.output(self.sharding.topology.rank, elements),
            _ => self.scratch(2, elements, self.sharding.shards.element),
        }
    }

    /// The actions of a rank that speaks for its leaf.
    fn halve_and_double(&self, leaf: usize, follower: Option<usize>, round: &mut Round) {
        let (all, levels) = (0..self.blocks.count(), self.tree.leaves().ilog2());
        let partner = |level: u32| self.tree.ranks_of(leaf ^ (1 << level)).start;
        let sums = |elements: &_| {
            (
                Values::Partial,
                [self.operands(Values::Partial, elements)[0]],
            )
        };
        let mut values = Values::Final;
        // Where some leaves have two ranks, all start from partial results.
        if self.tree.leaves() < self.sharding.topology.size {
            round.check();
            let inputs = self.operands(values, &all);
            if let Some(follower) = follower {
                round.recv(inputs[0].on(follower), inputs[1]);
            }
            let inputs = inputs.into_iter().take(1 + follower.iter().len());
            round.reduce(all.clone(), (values, inputs), sums(&all));
            values = Values::Partial;
        }
        for level in 0..levels {
            let [kept, given] = [leaf, leaf ^ (1 << level)].map(|it| self.share(it, level + 1));
            let mut operands = self.operands(values, &kept);
            round.send(self.operands(values, &given)[0], partner(level));
            if values == Values::Final {
                round.check();
            }
            round.recv(operands[0].on(partner(level)), operands[1]);
            operands.rotate_left(leaf >> level & 1);
            let target = match level + 1 == levels {
                true => (Values::Final, [self.result(&kept)]),
                false => sums(&kept),
            };
            round.reduce(kept, (values, operands), target);
            values = Values::Partial;
        }
        for level in (0..levels).rev() {
            let [own, theirs] = [leaf, leaf ^ (1 << level)].map(|it| self.share(it, level + 1));
            let own = self.needed_by(leaf ^ (1 << level), level, own);
            let theirs = self.needed_by(leaf, level, theirs);
            round.send(self.result(&own), partner(level));
            round.recv(
                self.result(&theirs).on(partner(level)),
                self.result(&theirs),
            );
        }
        follower
            .into_iter()
            .for_each(|to| round.send(self.result(&all), to));
    }
}

impl Schedule for RecursiveHalving<'_> {
    fn scratch_len(&self) -> usize {
        self.row_start(3)
    }

    /// It is short, and its first message travels beside the check.
    fn setup(&self, round: &mut Round) {
        let (sharding, rank, all) = (
            &self.sharding,
            self.sharding.topology.rank,
            0..self.blocks.count(),
        );
        let leaf = self.tree.leaf_of(rank);
        let mut ranks = self.tree.ranks_of(leaf);
        if rank == ranks.start {
            self.halve_and_double(leaf, ranks.nth(1), round);
        } else {
            round.send(sharding.input(rank, &all), ranks.start);
            round.check();
            round.recv(self.result(&all).on(ranks.start), self.result(&all));
        }
        let wanted = match sharding.destination {
            Destination::Root(root) if root == rank => all,
            Destination::Owner | Destination::OwnersPart => sharding.shards.elements_of(rank),
            Destination::Root(_) | Destination::Everyone => return,
        };
        round.copy(self.result(&wanted), sharding.output(rank, &wanted));
    }

    fn rounds(&self) -> usize {
        0
    }

    fn round(&self, _: usize, _: &mut Round) {}
}
