//! A peer's memory in this address space.

use std::{fmt, slice};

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
