//! A peer's memory in this address space, and the knowledge of when a peer has left ours.

use std::fmt;
use std::sync::Arc;

use memmap2::MmapRaw;

use super::post::Post;
use crate::Lease;
use crate::lease::Board;

/// Held by all that may touch the peer's memory. The last to go tells the peer.
pub(super) struct Presence {
    pub post: Arc<Post>,
    pub board: Board,
    pub process: u32,
}

impl Drop for Presence {
    fn drop(&mut self) {
        // A forked child shares the socket, and must not speak for its parent.
        if self.process == std::process::id() {
            self.post.finish();
        }
    }
}

/// A peer's lent memory, mapped into this process.
///
/// The peer may change it at any time, so reach it through the raw pointer and never through a
/// slice. Stop before releasing the lease.
pub struct Mapping {
    pub(super) memory: Arc<MmapRaw>,
    pub(super) offset: usize,
    pub(super) lease: Lease,
    pub(super) presence: Arc<Presence>,
}

impl Mapping {
    /// The first of the lease's [`len`](Lease::len) bytes. Write only if the lease allows it.
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.offset)
    }

    /// Whether the lease still stands. Ask after the last read and before trusting the data.
    pub fn is_live(&self) -> bool {
        self.presence.board.is_live(&self.lease)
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
