//! A peer's memory in this address space, and the knowledge of when a peer has left ours.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::{fmt, io, slice};

use memmap2::{MmapOptions, MmapRaw};
use mr_registry::device::Device;
use rustix::fs::SealFlags;

use super::post::{Letter, Post};
use super::segment;
use crate::Lease;
use crate::lease::Board;

/// Held by all that may touch the peer's memory. The last to go tells the peer.
pub(super) struct Presence {
    pub post: Arc<Post>,
    pub board: Board,
    pub process: u32,
}

impl Presence {
    pub fn wake_peer(&self) {
        // A full socket wakes the peer anyway, and `service` reports a closed one.
        let _ = self.post.send(&Letter::Wake, None);
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // A forked child shares the socket, and must not speak for its parent.
        if self.process == std::process::id() {
            self.post.finish();
        }
    }
}

/// One of the peer's regions.
pub(super) struct Imported {
    /// Set when a device first needs it. It comes first, so that it ends before the mapping does.
    pinned: OnceLock<Option<Box<dyn Send + Sync>>>,
    pages: MmapRaw,
    /// The kernel lets nobody write it.
    sealed: bool,
}

impl Imported {
    pub fn map(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let sealed = segment::seals(file, len)?.contains(SealFlags::WRITE);
        let mut options = MmapOptions::new();
        let pages = if sealed {
            // SAFETY: the seals keep the file from changing. The mapping is private because Linux
            // before 6.7 refuses a shared one of such a file.
            unsafe { options.len(len).map_copy_read_only(file.as_raw_fd()) }?.into()
        } else {
            options.len(len).map_raw(file.as_raw_fd())?
        };
        Ok(Self {
            pinned: OnceLock::new(),
            pages,
            sealed,
        })
    }

    /// Whether devices can copy to and from it.
    pub fn pin(&self, device: &dyn Device) -> bool {
        let pin = || {
            // SAFETY: the pages are mapped for reading and writing until after the guard has gone.
            let pinned = unsafe { device.pin(self.pages.as_mut_ptr(), self.pages.len()) };
            let warn = |error: &_| tracing::warn!(%error, "cannot pin a peer's memory; staging it, which is slower");
            pinned.inspect_err(warn).ok()
        };
        !self.sealed && self.pinned.get_or_init(pin).is_some()
    }

    pub fn can_serve(&self, offset: usize, lease: &Lease) -> bool {
        let inside = offset
            .checked_add(lease.len())
            .is_some_and(|end| end <= self.pages.len());
        inside && !(self.sealed && lease.is_writable())
    }
}

/// A peer's lent memory, mapped into this process.
///
/// The peer may change it at any time, so reach it through the raw pointer and never through a
/// slice. Stop before releasing the lease.
pub struct Mapping {
    pub(super) memory: Arc<Imported>,
    pub(super) offset: usize,
    pub(super) lease: Lease,
    pub(super) presence: Arc<Presence>,
}

impl Mapping {
    /// The first of the lease's [`len`](Lease::len) bytes. Write only if the lease allows it.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.pages.as_mut_ptr().wrapping_add(self.offset)
    }

    /// Whether the lease still stands. Ask after the last read and before trusting the data.
    pub fn is_live(&self) -> bool {
        self.presence.board.is_live(&self.lease)
    }

    /// The bytes for keeps, if the peer has [sealed](mr_registry::Registry::seal) them.
    pub fn into_sealed(self) -> Option<SealedBytes> {
        let (offset, len) = (self.offset, self.lease.len());
        self.memory.sealed.then_some(SealedBytes {
            memory: self.memory,
            offset,
            len,
        })
    }
}

/// A peer's memory that nobody can change. It outlives the lease, the connection and the peer.
pub struct SealedBytes {
    memory: Arc<Imported>,
    offset: usize,
    len: usize,
}

impl AsRef<[u8]> for SealedBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range was checked against the mapping, whose file cannot change or shrink.
        unsafe { slice::from_raw_parts(self.memory.pages.as_ptr().add(self.offset), self.len) }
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

/// A peer on this host whose connection has ended, but which may be frozen in the middle of a
/// copy. Memory lent to it with [`Rights::ReadWrite`](crate::Rights::ReadWrite) must not be
/// reused until it [`has_left`](Self::has_left).
#[derive(Debug)]
pub struct Straggler(pub(super) Arc<Post>);

impl Straggler {
    /// Whether the peer has exited, or has ended its side of the connection.
    pub fn has_left(&self) -> bool {
        self.0.peer_has_finished()
    }

    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }
}
