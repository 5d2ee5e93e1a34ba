//! A pool's slabs, and the handles on their blocks.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use verbs_core::ForkEpoch;

use super::best_fit::{Allocation, BestFit};
use super::growth::Growth;
use super::{PoolStats, memcheck};
use crate::device::late::{self, DeferredDrop};
use crate::os::page_size;
use crate::util::lock;
use crate::{Region, Registry};

const CACHE_LINE: usize = 64;
/// From this size up, padding to whole pages wastes little.
const PAGE_ALIGNED_FROM: usize = 64 << 10;
/// A released slab's memory is free only once peers have let go of it, which may take this long.
const PEERS_LET_GO: Duration = Duration::from_secs(2);

/// The size and alignment of the block that serves a request.
#[derive(Clone, Copy)]
pub(super) struct BlockShape {
    pub(super) len: usize,
    align: usize,
}

impl BlockShape {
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

/// The sizes of slabs that are being made.
#[derive(Default)]
pub(super) struct Pending {
    pub(super) bytes: usize,
    /// What they will have for other requests.
    pub(super) spare: usize,
}

#[derive(Default)]
pub(super) struct SlabTable {
    pub(super) pending: Pending,
    /// The slabs that have left the allocator's pool, and that it could not drop there and then.
    pub(super) retired: Released,
    /// When a slab was last released, and the bytes of those that went about then.
    last_release: Option<(Instant, usize)>,
    entries: slab::Slab<Entry>,
    space: BestFit,
    /// Holds the running counts. The figures that describe slabs are worked out on demand.
    counts: PoolStats,
}

impl SlabTable {
    pub(super) fn allocate(&mut self, shape: BlockShape) -> Option<(*mut u8, BlockHandle)> {
        let allocation = self.space.allocate(shape.len, shape.align)?;
        Some(self.record(allocation))
    }

    /// Adds a slab and allocates its start, in one step so that no other thread takes the space.
    pub(super) fn add_and_allocate(
        &mut self,
        slab: Slab,
        shape: BlockShape,
    ) -> (*mut u8, BlockHandle) {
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

    fn record(&mut self, allocation: Allocation) -> (*mut u8, BlockHandle) {
        let counts = &mut self.counts;
        counts.allocations += 1;
        counts.buffers += 1;
        counts.allocated_bytes += allocation.len;
        counts.peak_allocated_bytes = counts.peak_allocated_bytes.max(counts.allocated_bytes);
        let slab = Arc::clone(&self.entries[allocation.slab].slab);
        (
            slab.region.as_ptr().with_addr(allocation.start),
            BlockHandle {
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

    /// Takes out the idle slabs that `choose` picks by their size, largest first, for the caller to
    /// drop once it has unlocked.
    pub(super) fn remove_idle(&mut self, mut choose: impl FnMut(usize) -> bool) -> Released {
        let idle = (self.entries.iter()).filter(|(_, entry)| self.space.is_idle(entry.first_block));
        let mut idle = Vec::from_iter(idle.map(|(key, entry)| (entry.slab.region.len(), key)));
        idle.sort_unstable_by_key(|&(len, _)| Reverse(len));
        let mut released = Released::default();
        for (_, key) in idle.into_iter().filter(|&(len, _)| choose(len)) {
            let entry = self.entries.remove(key);
            self.space.remove_slab(entry.first_block);
            released.0.push(entry.slab);
        }
        if released.bytes() > 0 {
            let bytes = self.lately_released().saturating_add(released.bytes());
            self.last_release = Some((Instant::now(), bytes));
        }
        released
    }

    /// The bytes that the pool has given up, and that may not be free yet.
    pub(super) fn lately_released(&self) -> usize {
        let is_recent = |(time, _): &(Instant, usize)| time.elapsed() < PEERS_LET_GO;
        (self.last_release.filter(is_recent)).map_or(0, |(_, bytes)| bytes)
    }

    /// Leaves each slab to its remaining blocks. Nothing can be allocated afterwards.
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

    pub(super) fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub(super) fn take(&mut self, choose: impl Fn(&Region) -> bool) -> Self {
        Self((self.0.extract_if(.., |slab| choose(&slab.region))).collect())
    }
}

/// The sole right to one block of a slab. Dropping it frees the block.
pub(crate) struct BlockHandle {
    slab: Arc<Slab>,
    block: usize,
}

impl BlockHandle {
    #[inline]
    pub(crate) fn region(&self) -> &Region {
        &self.slab.region
    }
}

impl Drop for BlockHandle {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that no longer exists.
        if self.slab.shared_since.is_some_and(ForkEpoch::is_inherited) {
            return;
        }
        if self.slab.region.is_within_reach_of_device() && late::check().is_err() {
            let (slab, block) = (Arc::clone(&self.slab), self.block);
            drop(DeferredDrop::new(Self { slab, block }));
        } else {
            lock(&self.slab.table).free(self.block);
        }
    }
}
