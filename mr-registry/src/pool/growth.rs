//! Adding a slab when no free block fits.
//!
//! A thread reserves the slab's bytes in the table, and makes the slab with no lock held. Another
//! thread waits for that only if the slab will serve it too, or if there is no room for both.

use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::budget::Budget;
use super::builder::SlabKind;
use super::slabs::{BlockHandle, BlockShape, Pending, Released, Slab, SlabTable};
use super::{Contents, Inner, PoolBuilder, PoolRole};
use crate::device::DeviceHeap;
use crate::os::{self, HUGE_PAGE, Pages, Sharing, page_size};
use crate::region::Backing;
use crate::util::lock;
use crate::{Access, Error, Region, Result};

const LOOK_INTERVAL: Duration = Duration::from_millis(5);

/// How large a new slab is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    Doubling,
    /// As large as the request, unless that is below the size of the first slab.
    Snug,
}

/// One thread's part of the table's pending bytes, until it is dropped.
struct PendingSlab<'a>(&'a Inner, Pending);

impl Drop for PendingSlab<'_> {
    fn drop(&mut self) {
        let pending = &mut lock(&self.0.table).pending;
        pending.bytes -= self.1.bytes;
        pending.spare -= self.1.spare;
        self.0.grown.notify_all();
    }
}

impl Inner {
    /// Allocates the start of a new slab, or a block that has come free meanwhile.
    #[cold]
    pub(super) fn grow(
        &self,
        requested: usize,
        shape: BlockShape,
        growth: Growth,
    ) -> Result<((*mut u8, BlockHandle), Contents)> {
        let needed = round_up(shape.len, page_size());
        let growth = if needed < self.settings.first_slab_size {
            Growth::Doubling
        } else {
            growth
        };
        let (reserved, released) = loop {
            let pending = lock(&self.table).pending.bytes;
            let available = self.available()?;
            let mut table = lock(&self.table);
            if let Some(block) = table.allocate(shape) {
                return Ok((block, Contents::Reused));
            }
            let (pending, stats) = (pending.max(table.pending.bytes), table.stats());
            let budget = Budget {
                requested,
                needed,
                max_bytes: self.settings.max_bytes,
                available,
                pending,
                stats,
            };
            match budget.room_after_releasing(0) {
                _ if table.pending.spare >= shape.len => {}
                Ok(room) => {
                    let released = self.remove_outgrown(&mut table, budget.surplus());
                    break (self.reserve(&mut table, needed, room, growth), released);
                }
                // A request that is bound to fail releases nothing.
                Err(_) if budget.room_after_releasing(stats.idle_bytes).is_ok() => {
                    let released = table.remove_idle(|_| true);
                    drop(table);
                    self.release(released);
                    continue;
                }
                Err(_) if pending > 0 || budget.fits_with(table.lately_released()) => {}
                Err(error) => return Err(error),
            }
            drop(self.grown.wait_timeout(table, LOOK_INTERVAL));
        };
        self.release(released);
        let slab = self.make_slab(reserved.1.bytes, needed, growth)?;
        let block = lock(&self.table).add_and_allocate(slab, shape);
        Ok((block, Contents::Zeroed))
    }

    fn available(&self) -> Result<usize> {
        match (&self.settings.source, self.role) {
            (SlabKind::Device(heap), _) => heap.available(),
            (_, PoolRole::Buffers) => Ok(os::available_memory()),
            // As with malloc, pages that are never touched cost nothing.
            (_, PoolRole::Allocator) => Ok(isize::MAX as usize),
        }
    }

    /// Takes out the idle slabs that are oversize, and others until `surplus` bytes have gone.
    ///
    /// Each is smaller than the slab that takes its place, so work that repeats stops making slabs.
    fn remove_outgrown(&self, table: &mut SlabTable, mut surplus: usize) -> Released {
        table.remove_idle(|len| {
            let goes = surplus > 0 || len > self.settings.slab_size;
            surplus = surplus.saturating_sub(if goes { len } else { 0 });
            goes
        })
    }

    fn release(&self, released: Released) {
        match (&self.worker, self.role) {
            _ if released.bytes() == 0 => {}
            (_, PoolRole::Allocator) => lock(&self.table).retired.append(released),
            // A driver waits for all work on its device before it frees or unpins.
            (Some(worker), _) => worker.discard(released),
            (None, _) => drop(released),
        }
    }

    /// Reserves a slab of `needed` bytes or more, but no more than `room`.
    fn reserve(
        &self,
        table: &mut SlabTable,
        needed: usize,
        room: usize,
        growth: Growth,
    ) -> PendingSlab<'_> {
        let slab_size = self.settings.slab_size;
        let held = match growth {
            Growth::Doubling => table.slab_lens().filter(|&len| len <= slab_size).sum(),
            Growth::Snug => 0,
        };
        let bytes = next_slab_len(&self.settings, held, needed).min(room);
        // The few bytes behind a large buffer are not worth the wait for its slab.
        let spare = if bytes / 2 >= needed {
            bytes - needed
        } else {
            0
        };
        table.pending.bytes += bytes;
        table.pending.spare += spare;
        PendingSlab(self, Pending { bytes, spare })
    }

    fn make_slab(&self, mut len: usize, needed: usize, growth: Growth) -> Result<Slab> {
        loop {
            let made = match &self.settings.source {
                SlabKind::Device(heap) => self.device_slab(&**heap, len, growth),
                _ => self.map_slab(len, growth),
            };
            match made {
                // Address space is short, and only the spare capacity may not fit.
                Err(error) if len > needed && error.errno() == Some(Errno::NOMEM) => {
                    len = needed.max(round_up(len / 2, page_size()));
                }
                made => return made,
            }
        }
    }

    fn map_slab(&self, len: usize, growth: Growth) -> Result<Slab> {
        let (sharing, access) = match self.role {
            PoolRole::Buffers => (Sharing::Shared, Access::RemoteReadWrite),
            PoolRole::Allocator => (Sharing::Private, Access::RemoteRead),
        };
        let map = |sharing| Pages::new(len, sharing, self.settings.placement);
        let (pages, placed) = match map(sharing) {
            Err(error) if sharing == Sharing::Shared && forbids_memfds(&error) => {
                tracing::warn!(%error, "the slab is private, so peers on this host get it by staging");
                map(Sharing::Private).inspect(|(pages, _)| pages.populate())?
            }
            other => other?,
        };
        let start = pages.as_ptr();
        let backing = match &self.settings.source {
            // SAFETY: the backing drops the pin before the pages.
            SlabKind::Pinned(device) => Backing::Pinned(unsafe { device.pin(start, len) }?, pages),
            _ => Backing::Pages(pages),
        };
        let region = Region::new(start, len, access, true, backing);
        self.settings.registry.enter(&region);
        if self.role == PoolRole::Buffers {
            tracing::debug!(
                region = region.id(),
                len,
                huge_bytes = placed.huge_bytes,
                "new slab"
            );
            if let Some(Err(error)) = &placed.numa {
                let node = self.settings.placement.numa_node;
                tracing::warn!(?node, %error, "the slab could not be tied to its NUMA node");
            }
        }
        Ok(Slab {
            region,
            huge_bytes: placed.huge_bytes,
            is_on_numa_node: matches!(placed.numa, Some(Ok(()))),
            growth,
            shared_since: self.shared_since,
            table: Arc::clone(&self.table),
            announced_to: None,
        })
    }

    fn device_slab(&self, heap: &dyn DeviceHeap, len: usize, growth: Growth) -> Result<Slab> {
        let region = heap.allocate(len)?;
        self.settings.registry.on_alloc_region(&region)?;
        tracing::debug!(region = region.id(), len, ?heap, "new slab");
        Ok(Slab {
            region,
            huge_bytes: 0,
            is_on_numa_node: false,
            growth,
            shared_since: self.shared_since,
            table: Arc::clone(&self.table),
            announced_to: Some(self.settings.registry.clone()),
        })
    }
}

/// A sandbox may forbid them, or large ones. Only peers on this host need them, and only for speed.
fn forbids_memfds(error: &Error) -> bool {
    matches!(
        error.errno(),
        Some(Errno::PERM | Errno::ACCESS | Errno::NOSYS | Errno::FBIG)
    )
}

/// The size of the slab that doubles a pool of `held` bytes and serves a block of `needed` bytes.
fn next_slab_len(settings: &PoolBuilder, held: usize, needed: usize) -> usize {
    let doubling = held.max(settings.first_slab_size).min(settings.slab_size);
    // A run of equal requests, the usual case, should leave no unusable tail in each slab.
    let len = (doubling / needed).max(1) * needed;
    round_up(
        len,
        if doubling.max(len) >= HUGE_PAGE {
            HUGE_PAGE
        } else {
            page_size()
        },
    )
}

fn round_up(len: usize, unit: usize) -> usize {
    len.checked_next_multiple_of(unit).unwrap_or(usize::MAX)
}
