//! How a buffer is divided among the ranks.

use std::hash::Hasher;
use std::ops::Range;

use smallvec::SmallVec;

use super::Shards;
use crate::{Error, Result};

/// How a buffer is cut into one part for each rank, in rank order.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Parts<'a> {
    /// All have the same length.
    Even,
    /// They have these numbers of elements, which may be zero.
    Of(&'a [usize]),
}

/// Checked [`Parts`]: where each rank's bytes start, and then where the last end.
pub(crate) struct Division(SmallVec<[usize; 17]>);

impl Division {
    /// Even parts have `even` elements, of `element` bytes each.
    pub fn new(parts: Parts<'_>, even: usize, element: usize, ranks: usize) -> Result<Self> {
        if let Parts::Of(counts) = parts {
            expect_len("the list of parts", counts.len(), ranks)?;
        }
        let mut end = 0usize;
        let ends = (0..ranks).map(|rank| {
            let count = match parts {
                Parts::Even => even,
                Parts::Of(counts) => counts[rank],
            };
            end = end.saturating_add(count.saturating_mul(element));
            end
        });
        Ok(Self([0].into_iter().chain(ends).collect()))
    }

    pub(super) fn of_shards(len: usize, ranks: usize) -> Self {
        let shards = Shards::new(len, ranks);
        Self(
            (0..ranks)
                .map(|rank| shards.of(rank).start)
                .chain([len])
                .collect(),
        )
    }

    pub fn of(&self, rank: usize) -> Range<usize> {
        self.0[rank]..self.0[rank + 1]
    }

    pub fn len(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    /// Tells divisions of one length apart. It is 0 for even parts.
    pub fn fingerprint(&self) -> u32 {
        let ranks = 0..self.0.len() - 1;
        if ranks
            .into_iter()
            .all(|rank| self.of(rank).len() == self.of(0).len())
        {
            return 0;
        }
        (hash(self.0.iter().copied()) >> 32).max(1) as u32
    }
}

/// The same on every host, and mixed well enough for sums of hashes to tell sets apart.
pub(crate) fn hash(numbers: impl IntoIterator<Item = usize>) -> u64 {
    let mut hasher = siphasher::sip::SipHasher13::new();
    numbers
        .into_iter()
        .for_each(|number| hasher.write(&(number as u64).to_le_bytes()));
    hasher.finish()
}

pub(crate) fn expect_len(what: &'static str, len: usize, expected: usize) -> Result<()> {
    (len == expected).then_some(()).ok_or(Error::Length {
        what,
        len,
        expected,
    })
}
