//! Adding a slab when no free block fits.

use std::sync::Arc;

use rustix::io::Errno;

use super::builder::Source;
use super::slabs::{Lease, Shape, Slab};
use super::{Inner, PoolBuilder, Role};
use crate::device::DeviceHeap;
use crate::os::{self, HUGE_PAGE, Pages, Sharing, page_size};
use crate::region::Backing;
use crate::util::lock;
use crate::{Access, Error, Region, Result};

/// How large a new slab is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    Doubling,
    /// As large as the request, unless that is below the size of the first slab.
    Snug,
}

impl Inner {
    /// Leases the start of a new slab. The caller holds the growth lock.
    pub(super) fn grow(
        &self,
        requested: usize,
        shape: Shape,
        growth: Growth,
    ) -> Result<(*mut u8, Lease)> {
        let needed = round_up(shape.len, page_size());
        let room = self.make_room(requested, needed)?;
        let slab_size = self.settings.slab_size;
        let growth = if needed < self.settings.first_slab_size {
            Growth::Doubling
        } else {
            growth
        };
        let held = match growth {
            Growth::Doubling => lock(&self.table)
                .slab_lens()
                .filter(|&len| len <= slab_size)
                .sum(),
            Growth::Snug => 0,
        };
        let mut len = next_slab_len(&self.settings, held, needed).min(room);
        let slab = loop {
            let made = match &self.settings.source {
                Source::Device(heap) => self.device_slab(&**heap, len, growth),
                _ => self.map_slab(len, growth),
            };
            match made {
                // Address space is short, and only the spare capacity may not fit.
                Err(error) if len > needed && error.errno() == Some(Errno::NOMEM) => {
                    len = needed.max(round_up(len / 2, page_size()));
                }
                made => break made?,
            }
        };
        Ok(lock(&self.table).add_and_lease(slab, shape))
    }

    /// Releases idle slabs as far as a new one of `needed` bytes calls for, and returns the most
    /// that the new one may have. A request that is bound to fail releases nothing.
    fn make_room(&self, requested: usize, needed: usize) -> Result<usize> {
        let max_bytes = self.settings.max_bytes;
        let available = match (&self.settings.source, self.role) {
            (Source::Device(heap), _) => heap.available()?,
            (_, Role::Buffers) => os::available_memory(),
            // As with malloc, pages that are never touched cost nothing.
            (_, Role::Allocator) => isize::MAX as usize,
        };
        let before = lock(&self.table).stats();
        let room_after_releasing = |released: usize| {
            let under_cap = max_bytes - (before.reserved_bytes - released);
            let available = available.saturating_add(released);
            if needed > under_cap && max_bytes != usize::MAX {
                Err(Error::PoolFull {
                    requested,
                    allocated: before.allocated_bytes,
                    max_bytes,
                })
            } else if needed > available {
                Err(Error::OutOfMemory {
                    requested,
                    available,
                })
            } else {
                // Spare capacity is not worth the last of the machine's memory.
                Ok(needed.max(under_cap.min(available / 2) / page_size() * page_size()))
            }
        };
        room_after_releasing(before.idle_bytes)?;

        // Idle oversize slabs always go, or requests of rising size would pile them up.
        let is_tight = room_after_releasing(0).is_err();
        let released = lock(&self.table).remove_idle(|slab| {
            (is_tight || slab.len() > self.settings.slab_size)
                && !slab.may_be_open()
                && (self.role == Role::Buffers || slab.is_unshared_and_unregistered())
        });
        room_after_releasing(released.bytes())
    }

    fn map_slab(&self, len: usize, growth: Growth) -> Result<Slab> {
        let (sharing, access) = match self.role {
            Role::Buffers => (Sharing::Shared, Access::RemoteReadWrite),
            Role::Allocator => (Sharing::Private, Access::RemoteRead),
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
            Source::Pinned(device) => Backing::Pinned(unsafe { device.pin(start, len) }?, pages),
            _ => Backing::Pages(pages),
        };
        let region = Region::new(start, len, access, true, backing);
        self.settings.registry.enter(&region);
        if self.role == Role::Buffers {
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
