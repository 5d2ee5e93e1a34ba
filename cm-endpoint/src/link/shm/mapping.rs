//! A peer's memory in this address space, and the knowledge of when a peer has left ours.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fmt, io, slice};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use mr_registry::Worker;
use mr_registry::device::Device;
use parking_lot::Mutex;
use rustix::fs::SealFlags;
use verbs_core::ForkEpoch;

use super::post::{Letter, Post};
use super::segment;
use crate::Lease;
use crate::lease::Board;

/// Pinning or unmapping up to so much takes a few milliseconds. More is left to the worker.
const BRIEF_BYTES: usize = 32 << 20;

/// Held by all that may touch the peer's memory. The last to go tells the peer.
pub(super) struct Presence {
    pub post: Arc<Post>,
    pub board: Board,
    pub made_in: ForkEpoch,
    /// The closed regions that the peer is yet to hear of, because the socket was full.
    pub closed: Mutex<Vec<u64>>,
}

impl Presence {
    pub fn wake_peer(&self) {
        // A full socket wakes the peer anyway, and `service` reports a closed one.
        let _ = self.post.send(&Letter::Wake, None);
    }

    pub fn report_closed(&self) {
        (self.closed.lock()).retain(|&id| self.post.send(&Letter::Closed { id }, None).is_err());
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        // A forked child shares the socket, and must not speak for its parent.
        if !self.made_in.is_inherited() {
            self.post.finish();
        }
    }
}

/// One of the peer's regions.
pub(super) struct Imported {
    /// Set when a device has first needed it.
    pinned: OnceLock<Option<Box<dyn Send + Sync>>>,
    is_pinning: AtomicBool,
    /// Only the drop takes it.
    pages: Option<MmapRaw>,
    worker: Worker,
    /// The kernel lets nobody write it.
    sealed: bool,
}

impl Imported {
    pub fn map(file: BorrowedFd<'_>, len: usize, worker: &Worker) -> io::Result<Self> {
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
            is_pinning: AtomicBool::new(false),
            pages: Some(pages),
            worker: worker.clone(),
            sealed,
        })
    }

    fn pages(&self) -> &MmapRaw {
        self.pages.as_ref().expect("it has not been dropped")
    }

    /// Whether devices can copy to and from it. A large one is not ready at the first call.
    pub fn pin(self: &Arc<Self>, device: &Arc<dyn Device>) -> bool {
        if !self.sealed && !self.is_pinning.swap(true, Ordering::Relaxed) {
            let (memory, device) = (self.clone(), device.clone());
            let pin = move || memory.pin_now(&*device);
            match self.pages().len() <= BRIEF_BYTES {
                true => pin(),
                false => self.worker.run(pin),
            }
        }
        matches!(self.pinned.get(), Some(Some(_)))
    }

    fn pin_now(&self, device: &dyn Device) {
        // SAFETY: the pages are mapped for reading and writing until after the guard has gone.
        let pinned = unsafe { device.pin(self.pages().as_mut_ptr(), self.pages().len()) };
        let warn = |error: &_| tracing::warn!(%error, "cannot pin a peer's memory; staging it, which is slower");
        self.pinned.get_or_init(|| pinned.inspect_err(warn).ok());
    }

    pub fn can_serve(&self, offset: usize, lease: &Lease) -> bool {
        let inside = offset
            .checked_add(lease.len())
            .is_some_and(|end| end <= self.pages().len());
        inside && !(self.sealed && lease.is_writable())
    }
}

impl Drop for Imported {
    fn drop(&mut self) {
        let (pin, pages) = (self.pinned.take().flatten(), self.pages.take());
        // Unpinning may wait for the device, and the last process to unmap frees the pages.
        if let Some(pages) = pages.filter(|pages| pin.is_some() || pages.len() > BRIEF_BYTES) {
            self.worker.run(move || {
                drop(pin);
                unmap(pages);
            });
        }
    }
}

/// Takes the pages out bit by bit, since no other thread can map memory during such a call.
fn unmap(pages: MmapRaw) {
    for offset in (0..pages.len()).step_by(BRIEF_BYTES) {
        let len = BRIEF_BYTES.min(pages.len() - offset);
        // SAFETY: nothing reads the mapping again.
        let _ = unsafe { pages.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, len) };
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
        self.memory.pages().as_mut_ptr().wrapping_add(self.offset)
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
        unsafe { slice::from_raw_parts(self.memory.pages().as_ptr().add(self.offset), self.len) }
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
