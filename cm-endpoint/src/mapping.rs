//! A peer's memory in this address space.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{fmt, io, slice};

use memmap2::MmapOptions;
use mr_registry::Region;

use crate::Lease;
use crate::lease::GenerationTable;
use crate::span::SharedAddress;

/// A peer's lent memory, mapped into this process.
///
/// The peer may change it at any time, so reach it through the raw pointer and never through a
/// slice. Stop before releasing the lease.
pub struct Mapping {
    /// All of the lease's bytes are there.
    pub(crate) address: SharedAddress,
    /// Whether the kernel lets nobody change or shrink them.
    pub(crate) is_sealed: bool,
    pub(crate) lease: Lease,
    pub(crate) generations: GenerationTable,
}

impl Mapping {
    /// The first of the lease's [`len`](Lease::len) bytes. Write only if the lease allows it.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address.start
    }

    /// Whether the lease still stands. Ask after the last read and before trusting the data.
    pub fn is_live(&self) -> bool {
        self.generations.is_live(&self.lease)
    }

    /// The bytes for keeps, if the peer has [sealed](mr_registry::Registry::seal) them.
    pub fn into_sealed(self) -> Option<SealedBytes> {
        let (address, len) = (self.address, self.lease.len());
        self.is_sealed.then_some(SealedBytes { address, len })
    }
}

/// Pages that several processes map. They outlive the lease, the connection and the region, so they
/// suit only a region that its owner never uses for anything else.
pub struct SharedPages(SharedAddress);

impl SharedPages {
    /// Maps a [shared](Region::shared) region of this process a second time.
    ///
    /// # Errors
    /// If it has no file, or that cannot be mapped.
    pub fn of(region: &Region) -> io::Result<Self> {
        let file = region.shared_file().ok_or(io::ErrorKind::Unsupported)?;
        let pages = (MmapOptions::new().len(region.len())).map_raw(file.as_raw_fd())?;
        Ok(Self(SharedAddress::new(
            pages.as_mut_ptr(),
            Arc::new(pages),
        )))
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start
    }
}

impl From<Mapping> for SharedPages {
    fn from(mapping: Mapping) -> Self {
        Self(mapping.address)
    }
}

impl fmt::Debug for SharedPages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedPages").finish_non_exhaustive()
    }
}

/// A peer's memory that nobody can change. It outlives the lease, the connection and the peer.
pub struct SealedBytes {
    address: SharedAddress,
    len: usize,
}

impl AsRef<[u8]> for SealedBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the link checked the range against its mapping, whose file cannot change or shrink.
        unsafe { slice::from_raw_parts(self.address.start, self.len) }
    }
}

impl fmt::Debug for SealedBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SealedBytes")
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mapping")
            .field("lease", &self.lease)
            .finish_non_exhaustive()
    }
}
