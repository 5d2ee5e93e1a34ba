//! An owned range of a region.

use std::{fmt, slice};

use crate::pool::Lease;
use crate::{Location, Region, Result};

/// The owner of a range of registrable memory.
///
/// A buffer from a [`Pool`](crate::Pool) goes back to it when dropped, and may outlive it.
pub struct Buffer {
    ptr: *mut u8,
    len: usize,
    lease: Lease,
}

// SAFETY: a buffer owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above: a shared buffer only reads.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    ///
    /// `lease` must be the sole right to `len` initialised, writable bytes at `ptr`.
    pub(crate) unsafe fn leased(ptr: *mut u8, len: usize, lease: Lease) -> Self {
        Self { ptr, len, lease }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte's address, which does not change when the buffer moves.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.ptr
    }

    /// The first byte's address, for writing.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.ptr
    }

    /// The region that contains the buffer, and has its keys.
    #[inline]
    pub fn region(&self) -> &Region {
        self.lease.region()
    }

    /// Where the memory is.
    #[inline]
    pub fn location(&self) -> Location {
        self.region().location()
    }

    /// The bytes. Fails if the host cannot address the buffer's [`location`](Self::location).
    #[inline]
    pub fn as_slice(&self) -> Result<&[u8]> {
        // SAFETY: the bytes are initialised host memory, which is written only through `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.ptr, self.len) })
    }

    /// The bytes, for writing. Fails where [`as_slice`](Self::as_slice) does.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the buffer is the only owner of its bytes, and is borrowed exclusively.
        Ok(unsafe { slice::from_raw_parts_mut(self.ptr, self.len) })
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("ptr", &self.ptr)
            .field("len", &self.len)
            .field("region", &self.region().id())
            .finish_non_exhaustive()
    }
}
