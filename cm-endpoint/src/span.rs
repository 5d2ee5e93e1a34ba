//! A range of this process's memory.

use std::sync::Arc;

use mr_registry::device::Device;
use mr_registry::{Buffer, Region, Registry};

/// An address range, with the region that holds it where there is one.
///
/// It is only a description: it neither owns nor borrows the memory, so the calls that take one
/// are `unsafe`. Memory in a region can be reached directly; any other is staged or registered
/// for the one call. A device's memory is known as such only by its region.
#[derive(Clone, Debug)]
pub struct Span {
    start: *mut u8,
    len: usize,
    region: Option<Region>,
}

// SAFETY: a span never dereferences its pointer; those who do have promised that it is valid.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    /// Describes `len` bytes at `start`, looking their region up in `registry`.
    pub fn find(start: *const u8, len: usize, registry: &Registry) -> Self {
        Self {
            start: start.cast_mut(),
            len,
            region: registry.find(start, len),
        }
    }

    /// Describes memory that is in no region.
    pub fn foreign(start: *const u8, len: usize) -> Self {
        Self {
            start: start.cast_mut(),
            len,
            region: None,
        }
    }

    /// Describes all of `buffer`.
    pub fn of(buffer: &Buffer) -> Self {
        let region = Some(buffer.region().clone());
        Self {
            start: buffer.as_ptr().cast_mut(),
            len: buffer.len(),
            region,
        }
    }

    /// The `len` bytes from `offset`, or `None` if they are not all inside.
    pub fn part(&self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self {
            start: self.at(offset as u64),
            len,
            region: self.region.clone(),
        })
    }

    /// The first byte's address.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device whose memory this is, unless it is the host's or there is none of it.
    pub fn device(&self) -> Option<&Arc<dyn Device>> {
        self.region.as_ref()?.device().filter(|_| self.len > 0)
    }

    pub(crate) fn at(&self, offset: u64) -> *mut u8 {
        self.start.wrapping_add(offset as usize)
    }

    pub(crate) fn holds(&self, offset: u64, len: u64) -> bool {
        offset
            .checked_add(len)
            .is_some_and(|end| end <= self.len as u64)
    }

    pub(crate) fn region(&self) -> Option<&Region> {
        self.region.as_ref()
    }

    pub(crate) fn set_region(&mut self, region: Region) {
        self.region = Some(region);
    }
}

/// An address, with a share in what keeps it mapped.
#[derive(Clone)]
pub(crate) struct SharedAddress {
    pub start: *mut u8,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: it never dereferences its pointer, and those who do treat the memory as shared.
unsafe impl Send for SharedAddress {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedAddress {}

impl SharedAddress {
    pub fn new(start: *mut u8, _owner: Arc<dyn Send + Sync>) -> Self {
        Self { start, _owner }
    }
}
