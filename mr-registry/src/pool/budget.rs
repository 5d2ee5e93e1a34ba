//! How much a pool may grow by, and how much it should give up first.

use super::PoolStats;
use crate::os::page_size;
use crate::{Error, Result};

/// The figures at a moment when no free block serves a request.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub requested: usize,
    /// The smallest slab that would serve it.
    pub needed: usize,
    pub max_bytes: usize,
    /// What the machine or the device has left.
    pub available: usize,
    /// The size of the slabs that other threads are making.
    pub pending: usize,
    pub stats: PoolStats,
}

impl Budget {
    /// The most that the new slab may have once idle slabs of `released` bytes have gone.
    pub fn room_after_releasing(&self, released: usize) -> Result<usize> {
        let (requested, needed, max_bytes) = (self.requested, self.needed, self.max_bytes);
        let held = (self.stats.reserved_bytes - released).saturating_add(self.pending);
        let under_cap = max_bytes.saturating_sub(held);
        let available = (self.available.saturating_sub(self.pending))
            .saturating_add(released)
            .min(isize::MAX as usize);
        if needed > under_cap && max_bytes != usize::MAX {
            Err(Error::PoolFull {
                requested,
                allocated: self.stats.allocated_bytes,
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
    }

    /// Whether the request would fit if the machine or the device had so many bytes more.
    pub fn fits_with(mut self, bytes: usize) -> bool {
        self.available = self.available.saturating_add(bytes);
        self.room_after_releasing(0).is_ok()
    }

    /// By how much serving the request would take the pool past twice its peak.
    pub fn surplus(&self) -> usize {
        let peak = (self.stats.allocated_bytes.saturating_add(self.needed))
            .max(self.stats.peak_allocated_bytes);
        (self.stats.reserved_bytes.saturating_add(self.needed))
            .saturating_sub(peak.saturating_mul(2))
    }
}
