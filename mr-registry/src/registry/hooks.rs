//! Hooks for an allocator that is not ours.

use super::Registry;
use crate::region::Release;
use crate::util::lock;
use crate::{Access, Error, Region, Result};

impl Registry {
    /// Lists a chunk that another allocator has just obtained, so that everything carved from it
    /// shares one registration.
    ///
    /// # Errors
    /// [`Error::ChunkOverlap`] if the chunk overlaps one that has not been freed, and
    /// [`Error::Register`] if the registry's [own domain](Self::with_domain) refuses it. Nothing is
    /// then listed.
    ///
    /// # Safety
    ///
    /// The conditions of [`Region::from_raw`] for writable memory apply. The region can outlive
    /// [`on_free`](Self::on_free): [`on_free_then`](Self::on_free_then) tells when it has ended,
    /// provided that nothing else has evicted the chunk first.
    pub unsafe fn on_alloc(&self, ptr: *mut u8, len: usize, access: Access) -> Result<Region> {
        // SAFETY: the caller meets the same conditions.
        let region = unsafe { Region::from_raw(ptr, len, access, true) };
        self.on_alloc_region(&region)?;
        Ok(region)
    }

    /// Like [`on_alloc`](Self::on_alloc), for a chunk that is [on a device](Region::on_device).
    ///
    /// # Errors
    /// As [`on_alloc`](Self::on_alloc), except that a NIC need not be able to reach the memory.
    ///
    /// # Safety
    ///
    /// The region must be in no registry. If its memory is released by other means than its end,
    /// the conditions of [`on_alloc`](Self::on_alloc) apply.
    pub unsafe fn on_device_alloc(&self, region: &Region) -> Result<()> {
        self.on_alloc_region(region)
    }

    pub(crate) fn on_alloc_region(&self, region: &Region) -> Result<()> {
        // A device's memory that the NIC cannot reach is still of use, by staging.
        match self.register_in_own_domain(region) {
            Ok(()) | Err(Error::Unreachable { .. }) => {}
            Err(error) => return Err(error),
        }

        let (ptr, len) = (region.as_ptr(), region.len());
        let address = ptr.addr();
        let mut chunks = lock(&self.0.chunks);
        let last_byte = address.saturating_add(len.saturating_sub(1));
        if let Some((&existing_address, existing)) = chunks.range(..=last_byte).next_back()
            && (existing_address >= address || existing.contains(ptr, 1))
        {
            let existing_len = existing.len();
            return Err(Error::ChunkOverlap {
                address,
                len,
                existing_address,
                existing_len,
            });
        }
        region.mark_as_chunk();
        self.enter(region);
        chunks.insert(address, region.clone());
        Ok(())
    }

    /// Evicts the chunk that starts at `ptr`, with any names for parts of it.
    ///
    /// No later lookup finds it. Clones of its region that are in use stay valid, and the last one
    /// deregisters it, so call this only if you know that there are none.
    ///
    /// # Errors
    /// [`Error::UnknownChunk`] if no chunk starts at `ptr`.
    pub fn on_free(&self, ptr: *const u8) -> Result<()> {
        self.evict(ptr).map(drop)
    }

    /// Like [`on_free`](Self::on_free), and calls `release` when the memory can be unmapped or
    /// reused: at once if the region is not in use or not known, and otherwise on the thread that
    /// drops its last clone. If the device refuses to deregister it, `release` is never called.
    ///
    /// # Errors
    /// [`Error::UnknownChunk`] if no chunk starts at `ptr`.
    pub fn on_free_then(
        &self,
        ptr: *const u8,
        release: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let release = Release::new(release);
        self.evict(ptr)?.backing().release_with(release);
        Ok(())
    }

    fn evict(&self, ptr: *const u8) -> Result<Region> {
        let address = ptr.addr();
        let region = lock(&self.0.chunks)
            .remove(&address)
            .ok_or(Error::UnknownChunk { address })?;
        if let Some(listing) = region.listing().get() {
            listing.remove();
        }
        lock(&self.0.names).retain(|_, span| span.region().id() != region.id());
        Ok(region)
    }
}
