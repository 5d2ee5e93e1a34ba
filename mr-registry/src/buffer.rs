//! An owned range of a region.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, slice};

use crate::pool::BlockHandle;
use crate::region::Owner;
use crate::subregion::checked_len;
use crate::{Error, Location, Region, Result, Subregion};

/// The owner of a range of registrable memory.
///
/// A buffer from a [`Pool`](crate::Pool) goes back to it when dropped, and may outlive it. One
/// from [`Registry::adopt`](crate::Registry::adopt) guards a caller's value, which is dropped only
/// after its memory has been deregistered.
///
/// A writable buffer is the only owner of its bytes. Read-only buffers can share theirs.
pub struct Buffer {
    ptr: *mut u8,
    len: usize,
    home: Home,
}

enum Home {
    /// The common case, which needs no heap allocation. Always writable.
    Pool(BlockHandle),
    Held(Arc<Held>),
}

/// Shared between buffers only if it is not writable.
struct Held {
    region: Region,
    writable: bool,
    _block: Option<BlockHandle>,
    /// Whatever has the right to the bytes, if the region does not hold it.
    owner: Option<Owner>,
}

// SAFETY: a buffer owns its bytes as a `Box<[u8]>` does, or shares them as an `Arc<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above: a shared buffer only reads.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    ///
    /// `handle` must be the sole right to `len` initialised, writable bytes at `ptr`.
    pub(crate) unsafe fn in_block(ptr: *mut u8, len: usize, handle: BlockHandle) -> Self {
        Self {
            ptr,
            len,
            home: Home::Pool(handle),
        }
    }

    /// # Safety
    ///
    /// The region's bytes must be initialised, and nothing else may write to them while it lives.
    /// If it is writable, nothing else may read them either.
    pub(crate) unsafe fn over(region: Region) -> Self {
        let (ptr, len, writable) = (region.as_ptr(), region.len(), region.is_writable());
        Self::held(
            ptr,
            len,
            Held {
                region,
                writable,
                _block: None,
                owner: None,
            },
        )
    }

    /// Makes a buffer of part of a region, such as a framework's tensor in a chunk that was
    /// [announced](crate::Registry::on_alloc). It shares the region's registrations, and keeps
    /// `owner` until it and its views have dropped.
    ///
    /// # Safety
    ///
    /// The bytes must be initialised, and their address not null even if there are none. While
    /// `owner` lives, nothing else may write to them, nor read them if the region is writable.
    pub unsafe fn from_subregion(subregion: &Subregion, owner: impl Send + 'static) -> Self {
        let held = Held {
            region: subregion.region().clone(),
            writable: subregion.region().is_writable(),
            _block: None,
            owner: Some(Owner::new(owner, |_| ()).0),
        };
        Self::held(subregion.as_ptr(), subregion.len(), held)
    }

    fn held(ptr: *mut u8, len: usize, held: Held) -> Self {
        Self {
            ptr,
            len,
            home: Home::Held(Arc::new(held)),
        }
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

    /// Whether the bytes may be written. A read-only buffer can lie in a writable region.
    #[inline]
    pub fn is_writable(&self) -> bool {
        match &self.home {
            Home::Pool(_) => true,
            Home::Held(held) => held.writable,
        }
    }

    /// The first byte's address, which does not change when the buffer moves.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.ptr
    }

    /// The first byte's address. Write through it only if the buffer [is writable](Self::is_writable).
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.ptr
    }

    /// The region that contains the buffer, and has its keys.
    #[inline]
    pub fn region(&self) -> &Region {
        match &self.home {
            Home::Pool(handle) => handle.region(),
            Home::Held(held) => &held.region,
        }
    }

    /// Where the memory is.
    #[inline]
    pub fn location(&self) -> Location {
        self.region().location()
    }

    /// The bytes.
    ///
    /// # Errors
    /// As [`Region::check_host_access`].
    #[inline]
    pub fn as_slice(&self) -> Result<&[u8]> {
        self.region().check_host_access()?;
        // SAFETY: the bytes are initialised host memory, which is written only through `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.ptr, self.len) })
    }

    /// The bytes, for writing.
    ///
    /// # Errors
    /// [`Error::ReadOnly`] if the buffer is not writable. Otherwise as
    /// [`as_slice`](Self::as_slice).
    #[inline]
    pub fn as_mut_slice(&mut self) -> Result<&mut [u8]> {
        if !self.is_writable() {
            return Err(Error::ReadOnly { len: self.len });
        }
        self.region().check_host_access()?;
        // SAFETY: a writable buffer is the only owner of its bytes, and is borrowed exclusively.
        Ok(unsafe { slice::from_raw_parts_mut(self.ptr, self.len) })
    }

    /// Gives up writing, so that the buffer can have [views](Self::view).
    #[must_use]
    pub fn into_read_only(self) -> Self {
        if !self.is_writable() {
            return self;
        }
        let region = self.region().clone();
        let (handle, owner) = match self.home {
            Home::Pool(handle) => (Some(handle), None),
            Home::Held(held) => (None, held.owner.clone()),
        };
        Self::held(
            self.ptr,
            self.len,
            Held {
                region,
                writable: false,
                _block: handle,
                owner,
            },
        )
    }

    /// Another read-only buffer over `range` of this one, with no copy and no new registration.
    /// The memory lasts until all of them have dropped.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] if `range` is outside this buffer, and [`Error::Writable`] if this
    /// buffer is writable.
    pub fn view(&self, range: Range<usize>) -> Result<Self> {
        let len = checked_len(&range, self.len)?;
        match &self.home {
            Home::Held(held) if !held.writable => Ok(Self {
                ptr: self.ptr.wrapping_add(range.start),
                len,
                home: Home::Held(Arc::clone(held)),
            }),
            _ => Err(Error::Writable),
        }
    }

    /// Deregisters an [adopted](crate::Registry::adopt) value's memory, and gives the value back.
    ///
    /// # Errors
    /// Gives the buffer back if it does not hold a `T`, if a view or a clone of its region is still
    /// in use, or if the device refuses to deregister it.
    pub fn into_owner<T: Send + 'static>(self) -> Result<T, Self> {
        let Self { ptr, len, home } = self;
        let Home::Held(held) = home else {
            return Err(Self { ptr, len, home });
        };
        let held = Arc::try_unwrap(held).map_err(|held| Self {
            ptr,
            len,
            home: Home::Held(held),
        })?;
        held.region
            .into_owner()
            .map_err(|region| Self::held(ptr, len, Held { region, ..held }))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("ptr", &self.ptr)
            .field("len", &self.len)
            .field("writable", &self.is_writable())
            .field("region", &self.region().id())
            .finish()
    }
}
