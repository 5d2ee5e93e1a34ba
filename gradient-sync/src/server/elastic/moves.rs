//! Who reads what from whom when the shards are divided anew. It is pure, and every rank works out
//! the same.

use std::ops::Range;

use crate::collective::{Partition, Read, bytes_of};
use crate::server::layout::{ModelLayout, Role, shared};
use crate::server::membership::Owners;
use crate::server::ring::Ring;

/// What is kept for each shard.
#[derive(Clone, Copy)]
pub(super) enum Kept {
    State,
    /// Of one bucket.
    Weights(usize),
    Sums(usize),
}

pub(super) struct Moves<'a> {
    pub old: &'a Owners<'a>,
    pub new: &'a Ring,
    /// This rank in the new group, and in the old one if it was there.
    pub rank: usize,
    pub old_rank: Option<usize>,
    /// Its layout in the role that is being filled.
    pub layout: &'a ModelLayout,
}

impl Moves<'_> {
    /// The ranks that read of what this one has kept in the `source` role.
    pub fn readers(&self, kept: Kept, source: Role) -> Vec<usize> {
        let Some(shard) = self.old_rank.map(|it| self.old.ring.shard(it, source)) else {
            return Vec::new();
        };
        let reads_here = |&reader: &usize| {
            reader != self.rank
                && self.holder(shard, reader) == Some((self.rank, source))
                && self.overlaps(kept, shard, reader).next().is_some()
        };
        (0..self.new.size()).filter(reads_here).collect()
    }

    /// What this rank reads of what others, or it itself, have kept in that role.
    pub fn reads(&self, kept: Kept, source: Role) -> Vec<Read> {
        let read = |shard| {
            let (from, _) = (self.holder(shard, self.rank)).filter(|&(_, role)| role == source)?;
            let (bucket, elements) = self.overlaps(kept, shard, self.rank).next()?;
            let element = self.layout.precision.stored.size();
            let within = |first| bytes_of(&(elements.start - first..elements.end - first), element);
            let pieces = match kept {
                Kept::State => self.rows(shard).into(),
                Kept::Weights(_) => [(within(0), within(0).start)].into(),
                Kept::Sums(_) => {
                    let there = within(self.old_shards(bucket).start(shard));
                    [(there, within(self.layout.own_in(bucket).start).start)].into()
                }
            };
            Some(Read { from, pieces })
        };
        (0..self.old.ring.size()).filter_map(read).collect()
    }

    /// Where `reader` gets an old shard: from itself if it can, and else from the owner in its own role.
    fn holder(&self, shard: usize, reader: usize) -> Option<(usize, Role)> {
        let preference = |&(rank, role): &_| (rank != reader, role != self.layout.role);
        self.old.of(shard).min_by_key(preference)
    }

    fn old_shards(&self, bucket: usize) -> Partition {
        let (count, element) = (
            self.layout.buckets[bucket].count,
            self.layout.precision.stored.size(),
        );
        Partition::shards(count, element, self.old.ring.size())
    }

    /// The elements that an old shard shares with a reader's new one, in each bucket where there are any.
    fn overlaps(
        &self,
        kept: Kept,
        shard: usize,
        reader: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let buckets = match kept {
            Kept::State => 0..self.layout.buckets.len(),
            Kept::Weights(bucket) | Kept::Sums(bucket) => bucket..bucket + 1,
        };
        let wanted = self.new.shard(reader, self.layout.role);
        buckets.filter_map(move |bucket| {
            let new = self.layout.shards(bucket).elements_of(wanted);
            Some((
                bucket,
                shared(&self.old_shards(bucket).elements_of(shard), &new)?,
            ))
        })
    }

    fn rows(&self, shard: usize) -> Vec<(Range<usize>, usize)> {
        let theirs = self
            .layout
            .of_shard(shard, self.old.ring.size(), Role::First);
        let mut pieces = Vec::new();
        for (old, new) in theirs.parameters.iter().zip(&self.layout.parameters) {
            if let Some(elements) = shared(&old.own, &new.own) {
                let piece = |row| (old.in_row(row, &elements), new.in_row(row, &elements).start);
                pieces.extend((0..new.state_rows().end).map(piece));
            }
        }
        pieces
    }
}
