//! How a buffer is divided among the ranks.

use std::hash::Hasher;
use std::ops::Range;

use smallvec::SmallVec;

use crate::{Error, Result};

/// Shards start on a cache line, so that no two ranks write the same one. Every dtype divides it.
pub(crate) const ALIGNMENT: usize = 64;

/// The counts, or split sizes, of a buffer that is cut into one part for each rank, in rank order.
#[derive(Clone, Copy, Debug)]
#[doc(alias("counts", "split_sizes"))]
#[non_exhaustive]
pub enum Parts<'a> {
    /// All have the same length.
    Even,
    /// They have these numbers of elements, which may be zero.
    Of(&'a [usize]),
}

/// One run of elements for each rank, which may be empty.
#[derive(Clone)]
pub(crate) struct Partition {
    bounds: Bounds,
    ranks: usize,
    /// Bytes per element.
    pub element: usize,
}

#[derive(Clone)]
enum Bounds {
    /// So many elements each.
    Even(usize),
    /// So many in all.
    Shards(usize),
    /// Where each rank's elements start, and then where the last end.
    Listed(SmallVec<[usize; 17]>),
}

impl Partition {
    /// Even parts have `even` elements, of `element` bytes each.
    #[inline]
    pub fn new(parts: Parts<'_>, even: usize, element: usize, ranks: usize) -> Result<Self> {
        let mut partition = Self::shards(0, element, ranks);
        partition.divide(parts, even).map(|()| partition)
    }

    /// As [`new`](Self::new), in place.
    #[inline]
    pub fn divide(&mut self, parts: Parts<'_>, even: usize) -> Result<()> {
        // No buffer is so long, so the lengths of parts that reach it are refused.
        let most = usize::MAX >> self.element.ilog2();
        match parts {
            Parts::Even => self.bounds = Bounds::Even(even.min(most / self.ranks)),
            Parts::Of(counts) => {
                expect_len("the list of parts", counts.len(), self.ranks)?;
                let ends = counts.iter().scan(0usize, |end, &count| {
                    *end = end.saturating_add(count).min(most);
                    Some(*end)
                });
                self.bounds = Bounds::Listed([0].into_iter().chain(ends).collect());
            }
        }
        Ok(())
    }

    /// Divides `count` elements as evenly as [`ALIGNMENT`] allows.
    pub fn shards(count: usize, element: usize, ranks: usize) -> Self {
        Self {
            bounds: Bounds::Shards(count),
            ranks,
            element,
        }
    }

    /// Where a rank's elements start. The rank after the last gives their end.
    #[inline]
    pub fn start(&self, rank: usize) -> usize {
        match self.bounds {
            Bounds::Even(count) => rank * count,
            Bounds::Shards(count) => {
                // The sizes are powers of two, and a call asks this often enough to feel divisions.
                let shift = ALIGNMENT.ilog2().saturating_sub(self.element.ilog2());
                let lines = count.div_ceil(1 << shift);
                let line = rank * (lines / self.ranks) + rank.min(lines % self.ranks);
                count.min(line << shift)
            }
            Bounds::Listed(ref starts) => starts[rank],
        }
    }

    /// A rank's number of elements.
    #[inline]
    pub fn len_of(&self, rank: usize) -> usize {
        match self.bounds {
            Bounds::Even(count) => count,
            _ => self.elements_of(rank).len(),
        }
    }

    #[inline]
    pub fn elements_of(&self, rank: usize) -> Range<usize> {
        self.start(rank)..self.start(rank + 1)
    }

    #[inline]
    pub fn bytes_of(&self, rank: usize) -> Range<usize> {
        bytes_of(&self.elements_of(rank), self.element)
    }

    #[inline]
    pub fn count(&self) -> usize {
        match self.bounds {
            Bounds::Shards(count) => count,
            _ => self.start(self.ranks),
        }
    }

    /// In bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.count() * self.element
    }

    fn counts(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks).map(|rank| self.elements_of(rank).len())
    }

    /// The most elements of any rank.
    #[inline]
    pub fn longest(&self) -> usize {
        match self.bounds {
            Bounds::Listed(_) => self.counts().max().unwrap_or(0),
            _ => self.start(1),
        }
    }

    /// Tells partitions of one length apart. It is 0 for even parts.
    #[inline]
    pub fn fingerprint(&self) -> u32 {
        match self.longest().checked_mul(self.ranks) == Some(self.count()) {
            true => 0,
            false => (hash(self.counts()) >> 32).max(1) as u32,
        }
    }
}

/// The bytes that hold these elements.
#[inline]
pub(crate) fn bytes_of(elements: &Range<usize>, element: usize) -> Range<usize> {
    elements.start * element..elements.end * element
}

/// Cuts `range` into pieces of `len`, of which the last may be shorter.
pub(crate) fn chunks(
    range: Range<usize>,
    len: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(len).map(move |at| at..end.min(at + len))
}

/// The piece with this index among those. It is empty beyond the last.
#[inline]
pub(super) fn chunk(range: Range<usize>, len: usize, index: usize) -> Range<usize> {
    let start = range.end.min(range.start + index * len);
    start..range.end.min(start + len)
}

/// The same on every host, and mixed well enough for sums of hashes to tell sets apart.
pub(crate) fn hash(numbers: impl IntoIterator<Item = usize>) -> u64 {
    let mut hasher = siphasher::sip::SipHasher13::new();
    numbers
        .into_iter()
        .for_each(|number| hasher.write(&(number as u64).to_le_bytes()));
    hasher.finish()
}

#[inline]
pub(crate) fn expect_len(what: &'static str, len: usize, expected: usize) -> Result<()> {
    if len == expected {
        return Ok(());
    }
    Err(Error::Length {
        what,
        len,
        expected,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn shards_tile_the_buffer_evenly(
            len in prop_oneof![0usize..2000, 0usize..1 << 40],
            ranks in 1usize..70,
            element in prop::sample::select(vec![1, 2, 4, 8]),
        ) {
            let (shards, mut covered) = (Partition::shards(len, element, ranks), 0);
            for shard in (0..ranks).map(|rank| shards.elements_of(rank)) {
                prop_assert_eq!(shard.start, covered);
                prop_assert!(shard.is_empty() || (shard.start * element).is_multiple_of(ALIGNMENT));
                prop_assert!(shard.len().abs_diff(len / ranks) * element <= 2 * ALIGNMENT);
                prop_assert!(shard.len() <= shards.longest());
                covered = shard.end;
            }
            prop_assert_eq!(covered, len);
        }
    }
}
