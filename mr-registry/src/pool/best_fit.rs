//! Best-fit allocation of address ranges, with coalescing. It never touches the memory itself.
//!
//! The published sub-allocators each miss something: `offset-allocator` counts in 32 bits, it and
//! the TLSF crates are good-fit only, `rlsf` keeps headers where a peer could overwrite them, and
//! `range-alloc` scans every free range.

use slab::Slab;

use super::free_tree::{FreeBlock, FreeTree};
use crate::os::HUGE_PAGE;

/// One piece of a slab, linked to the pieces on either side of it in the same slab.
#[derive(Clone, Copy)]
struct Block {
    start: usize,
    len: usize,
    slab: usize,
    before: Option<usize>,
    after: Option<usize>,
    is_free: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Allocation {
    pub(super) id: usize,
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) slab: usize,
}

#[derive(Default)]
pub(super) struct BestFit {
    blocks: Slab<Block>,
    free: FreeTree,
}

impl BestFit {
    /// Adds a slab, and returns its first block. That id lasts until the slab is removed, because
    /// splitting and merging both leave the id with the lower part.
    pub(super) fn add_slab(&mut self, slab: usize, start: usize, len: usize) -> usize {
        let block = Block {
            start,
            len,
            slab,
            before: None,
            after: None,
            is_free: false,
        };
        let id = self.blocks.insert(block);
        self.mark_free(id);
        id
    }

    /// Whether nothing is allocated from the slab with this first block.
    pub(super) fn is_idle(&self, first_block: usize) -> bool {
        let block = &self.blocks[first_block];
        block.is_free && block.after.is_none()
    }

    /// The slab must be idle.
    pub(super) fn remove_slab(&mut self, first_block: usize) {
        self.mark_used(first_block);
        self.blocks.remove(first_block);
    }

    /// Takes `len` bytes, not 0, from the smallest free block that has them at a multiple of
    /// `align`, a power of two.
    pub(super) fn allocate(&mut self, len: usize, align: usize) -> Option<Allocation> {
        let fits = |block: FreeBlock| block.len - len >= padding(block.start, align);
        let block = self.free.smallest(len, fits)?;
        Some(self.allocate_from(block.id, len, align))
    }

    /// Block `id` must be free and large enough.
    pub(super) fn allocate_from(&mut self, mut id: usize, len: usize, align: usize) -> Allocation {
        self.mark_used(id);
        let padding = padding(self.blocks[id].start, align);
        if padding > 0 {
            let aligned = self.split(id, padding);
            self.mark_free(id);
            id = aligned;
        }
        let Block { after, .. } = self.blocks[id];
        let rest = self.blocks[id].len - len;
        // Slabs are whole huge pages. A small buffer in the sliver that this leaves behind a large
        // one would keep the whole slab from being released.
        let is_sliver = after.is_none() && len > HUGE_PAGE && rest < HUGE_PAGE.min(len / 8);
        if rest > 0 && !is_sliver {
            let rest = self.split(id, len);
            self.mark_free(rest);
        }
        self.allocation(id)
    }

    /// Frees block `id`, and returns what it was.
    pub(super) fn free(&mut self, mut id: usize) -> Allocation {
        let freed = self.allocation(id);
        let Block { before, after, .. } = self.blocks[id];
        if let Some(after) = after.filter(|&after| self.blocks[after].is_free) {
            self.mark_used(after);
            self.merge(id, after);
        }
        if let Some(before) = before.filter(|&before| self.blocks[before].is_free) {
            self.mark_used(before);
            self.merge(before, id);
            id = before;
        }
        self.mark_free(id);
        freed
    }

    pub(super) fn largest_free(&self) -> usize {
        self.free.largest().map_or(0, |block| block.len)
    }

    fn allocation(&self, id: usize) -> Allocation {
        let Block {
            start, len, slab, ..
        } = self.blocks[id];
        Allocation {
            id,
            start,
            len,
            slab,
        }
    }

    /// Cuts a used block after `len` bytes, and returns the upper part.
    fn split(&mut self, id: usize, len: usize) -> usize {
        let whole = self.blocks[id];
        let upper = Block {
            start: whole.start + len,
            len: whole.len - len,
            before: Some(id),
            ..whole
        };
        let upper = self.blocks.insert(upper);
        if let Some(after) = whole.after {
            self.blocks[after].before = Some(upper);
        }
        self.blocks[id] = Block {
            len,
            after: Some(upper),
            ..whole
        };
        upper
    }

    fn merge(&mut self, lower: usize, upper: usize) {
        let upper = self.blocks.remove(upper);
        if let Some(after) = upper.after {
            self.blocks[after].before = Some(lower);
        }
        self.blocks[lower].len += upper.len;
        self.blocks[lower].after = upper.after;
    }

    fn mark_free(&mut self, id: usize) {
        let block = &mut self.blocks[id];
        block.is_free = true;
        self.free.insert(FreeBlock {
            len: block.len,
            start: block.start,
            id,
        });
    }

    fn mark_used(&mut self, id: usize) {
        let block = &mut self.blocks[id];
        block.is_free = false;
        self.free.remove(FreeBlock {
            len: block.len,
            start: block.start,
            id,
        });
    }
}

/// The bytes from `start` to the next multiple of `align`, a power of two.
fn padding(start: usize, align: usize) -> usize {
    start.wrapping_neg() & (align - 1)
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    /// The gaps between live allocations, worked out afresh.
    fn gaps(slabs: &[Range<usize>], live: &[Allocation]) -> Vec<Range<usize>> {
        let mut live = live.to_vec();
        live.sort_by_key(|used| used.start);
        let mut gaps = Vec::new();
        for slab in slabs {
            let mut start = slab.start;
            for used in live.iter().filter(|used| slab.contains(&used.start)) {
                gaps.push(start..used.start);
                start = used.start + used.len;
            }
            gaps.push(start..slab.end);
        }
        gaps
    }

    proptest! {
        /// The slabs touch, and must still never merge. The larger unit takes sizes past 4 GiB.
        #[test]
        fn it_picks_what_a_scan_of_all_gaps_picks(
            unit in prop::sample::select(vec![1usize, 1 << 30]),
            steps in prop::collection::vec((1..40usize, 0..4u32, any::<Option<Index>>()), 1..200),
        ) {
            let slabs = [8..72, 72..104, 104..360].map(|slab| slab.start * unit..slab.end * unit);
            let mut space = BestFit::default();
            let first_blocks = [0, 1, 2].map(|n| space.add_slab(n, slabs[n].start, slabs[n].len()));
            let mut live: Vec<Allocation> = Vec::new();

            for (len, align_bits, freed) in steps {
                if let Some(freed) = freed.filter(|_| !live.is_empty()) {
                    let freed = live.swap_remove(freed.index(live.len()));
                    prop_assert_eq!(space.free(freed.id).len, freed.len);
                }
                let (len, align) = (len * unit, unit << align_bits);
                let gaps = gaps(&slabs, &live);
                prop_assert_eq!(Some(space.largest_free()), gaps.iter().map(|gap| gap.len()).max());
                let expected = gaps
                    .iter()
                    .filter(|gap| gap.start.next_multiple_of(align) + len <= gap.end)
                    .min_by_key(|gap| (gap.len(), gap.start))
                    .map(|gap| (gap.start.next_multiple_of(align), len));
                let got = space.allocate(len, align);
                prop_assert_eq!(got.map(|got| (got.start, got.len)), expected);
                prop_assert!(got.is_none_or(|got| slabs[got.slab].contains(&got.start)));
                live.extend(got);
                for (slab, &first) in first_blocks.iter().enumerate() {
                    prop_assert_eq!(space.is_idle(first), live.iter().all(|used| used.slab != slab));
                }
            }

            for used in live {
                space.free(used.id);
            }
            for first in first_blocks {
                prop_assert!(space.is_idle(first));
                space.remove_slab(first);
            }
            prop_assert!(space.blocks.is_empty());
            prop_assert_eq!(space.largest_free(), 0);
        }
    }
}
