//! A pool's slabs, and the leases on their blocks.

use std::sync::{Arc, Mutex};

use super::best_fit::{Allocation, BestFit};
use super::growth::Growth;
use super::{PoolStats, memcheck};
use crate::os::{ForkEpoch, page_size};
use crate::util::lock;
use crate::{Region, Registry};

const CACHE_LINE: usize = 64;
/// From this size up, padding to whole pages wastes little.
const PAGE_ALIGNED_FROM: usize = 64 << 10;

/// The size and alignment of the block that serves a request.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) len: usize,
    align: usize,
}

impl Shape {
    pub(super) fn of(requested: usize) -> Self {
        let align = if requested >= PAGE_ALIGNED_FROM {
            page_size()
        } else {
            CACHE_LINE
        };
        Self::aligned(requested, align)
    }

    /// As a device's own allocator aligns, which its kernels count on.
    pub(super) fn on_device(requested: usize) -> Self {
        Self::aligned(requested, 256)
    }

    /// A request too large to round saturates, and then fits nowhere.
    fn aligned(requested: usize, align: usize) -> Self {
        let len = requested
            .max(1)
            .checked_add(align - 1)
            .map_or(usize::MAX, |len| len & !(align - 1));
        Self { len, align }
    }
}

pub(super) struct Slab {
    pub(super) region: Region,
    pub(super) huge_bytes: usize,
    pub(super) is_on_numa_node: bool,
    pub(super) growth: Growth,
    /// Set if a forked child would share the memory with its parent.
    pub(super) shared_since: Option<ForkEpoch>,
    /// Makes a cycle, which the pool breaks when it drops.
    pub(super) table: Arc<Mutex<SlabTable>>,
    /// Set if the slab was announced through the allocation hooks.
    pub(super) announced_to: Option<Registry>,
}

impl Drop for Slab {
    fn drop(&mut self) {
        if let Some(registry) = &self.announced_to {
            // This fails only if someone has evicted the slab already.
            let _ = registry.on_free(self.region.as_ptr());
        }
    }
}

struct Entry {
    slab: Arc<Slab>,
    first_block: usize,
}

#[derive(Default)]
pub(super) struct SlabTable {
    entries: slab::Slab<Entry>,
    space: BestFit,
    /// Holds the running counts. The figures that describe slabs are worked out on demand.
    counts: PoolStats,
}

impl SlabTable {
    pub(super) fn lease(&mut self, shape: Shape) -> Option<(*mut u8, Lease)> {
        let allocation = self.space.allocate(shape.len, shape.align)?;
        Some(self.record(allocation))
    }

    /// Adds a slab and leases its start, in one step so that no other thread takes the space.
    pub(super) fn add_and_lease(&mut self, slab: Slab, shape: Shape) -> (*mut u8, Lease) {
        let (start, len) = (slab.region.as_ptr().addr(), slab.region.len());
        memcheck::forbid(start, len);
        let vacant = self.entries.vacant_entry();
        let first_block = self.space.add_slab(vacant.key(), start, len);
        vacant.insert(Entry {
            slab: Arc::new(slab),
            first_block,
        });
        self.counts.slabs_created += 1;
        let allocation = self
            .space
            .allocate_from(first_block, shape.len, shape.align);
        self.record(allocation)
    }

    fn record(&mut self, allocation: Allocation) -> (*mut u8, Lease) {
        let counts = &mut self.counts;
        counts.allocations += 1;
        counts.buffers += 1;
        counts.allocated_bytes += allocation.len;
        counts.peak_allocated_bytes = counts.peak_allocated_bytes.max(counts.allocated_bytes);
        let slab = Arc::clone(&self.entries[allocation.slab].slab);
        (
            slab.region.as_ptr().with_addr(allocation.start),
            Lease {
                slab,
                block: allocation.id,
            },
        )
    }

    fn free(&mut self, block: usize) {
        let Allocation { start, len, .. } = self.space.free(block);
        memcheck::forbid(start, len);
        self.counts.buffers -= 1;
        self.counts.allocated_bytes -= len;
    }

    /// Takes out the idle slabs that `choose` picks, for the caller to drop once it has unlocked.
    pub(super) fn remove_idle(&mut self, choose: impl Fn(&Region) -> bool) -> Released {
        let mut released = Released::default();
        self.entries.retain(|_, entry| {
            let goes = self.space.is_idle(entry.first_block) && choose(&entry.slab.region);
            if goes {
                self.space.remove_slab(entry.first_block);
                released.0.push(Arc::clone(&entry.slab));
            }
            !goes
        });
        released
    }

    /// Leaves each slab to its remaining leases. Nothing can be leased afterwards.
    pub(super) fn remove_all(&mut self) -> Released {
        Released(self.entries.drain().map(|entry| entry.slab).collect())
    }

    /// The sizes of the slabs that count towards the next doubling.
    pub(super) fn slab_lens(&self) -> impl Iterator<Item = usize> {
        self.entries
            .iter()
            .filter(|(_, entry)| entry.slab.growth == Growth::Doubling)
            .map(|(_, entry)| entry.slab.region.len())
    }

    pub(super) fn stats(&self) -> PoolStats {
        let mut stats = self.counts;
        stats.largest_free_bytes = self.space.largest_free();
        for (_, Entry { slab, first_block }) in &self.entries {
            let len = slab.region.len();
            stats.slabs += 1;
            stats.reserved_bytes += len;
            stats.idle_bytes += if self.space.is_idle(*first_block) {
                len
            } else {
                0
            };
            stats.huge_page_bytes += slab.huge_bytes;
            stats.numa_bytes += if slab.is_on_numa_node { len } else { 0 };
        }
        stats
    }
}

/// Slabs that have left their pool. Dropping them deregisters and unmaps, which is slow.
#[derive(Default)]
#[must_use]
pub(crate) struct Released(Vec<Arc<Slab>>);

impl Released {
    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(|slab| slab.region.len()).sum()
    }
}

/// The sole right to one block of a slab. Dropping it frees the block.
pub(crate) struct Lease {
    slab: Arc<Slab>,
    block: usize,
}

impl Lease {
    #[inline]
    pub(crate) fn region(&self) -> &Region {
        &self.slab.region
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that no longer exists.
        if !self.slab.shared_since.is_some_and(ForkEpoch::is_inherited) {
            lock(&self.slab.table).free(self.block);
        }
    }
}
