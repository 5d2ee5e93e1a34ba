//! What each rank gives each other in the collectives that only move bytes.

use std::ops::Range;

use super::plan::Work;

impl Work {
    /// The bytes of its input that `from`, which is this rank, has for `to`.
    #[inline]
    pub(super) fn sent(&self, from: usize, to: usize) -> Range<usize> {
        match self {
            &Self::Broadcast(len, root) if root == from => 0..len,
            Self::Gather(parts, root) if root.is_none_or(|it| it == to) => {
                0..parts.bytes_of(from).len()
            }
            Self::Scatter(parts, root) if *root == from => parts.bytes_of(to),
            Self::AllToAll([parts, _]) => parts.bytes_of(to),
            _ => 0..0,
        }
    }

    /// The bytes of its output that `to`, which is this rank, gets from `from`.
    #[inline]
    pub(super) fn received(&self, from: usize, to: usize) -> Range<usize> {
        match self {
            &Self::Broadcast(len, root) if root == from => 0..len,
            Self::Gather(parts, root) if root.is_none_or(|it| it == to) => parts.bytes_of(from),
            Self::Scatter(parts, root) if *root == from => 0..parts.bytes_of(to).len(),
            Self::AllToAll([_, parts]) => parts.bytes_of(from),
            _ => 0..0,
        }
    }

    /// No two ranks of an all-to-all have the same lists. Each piece's length is instead added to a
    /// hashed sum by its sender and subtracted by its receiver, so the sum is 0 if all agree.
    #[inline]
    pub(super) fn checksum(&self, rank: usize, size: usize) -> Option<u64> {
        let Self::AllToAll([sent, expected]) = self else {
            return None;
        };
        let term = |other| {
            let [sent, expected] = [sent, expected].map(|it| it.len_of(other));
            term_of(rank, other, sent).wrapping_sub(term_of(other, rank, expected))
        };
        Some((0..size).map(term).fold(0, u64::wrapping_add))
    }
}

/// SplitMix64's mixing, which costs a short all-to-all far less than a general hash does.
#[inline]
fn term_of(from: usize, to: usize, len: usize) -> u64 {
    let mix = |bits: u64| {
        let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    };
    mix(mix((from as u64) << 32 | to as u64).wrapping_add(len as u64))
}
