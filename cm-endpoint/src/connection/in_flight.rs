//! The buffers that a connection owns while a device or the peer may touch them.
//!
//! A lease is plain data that safe code can copy, keep and make up. So the holder lists the ones
//! that came with a buffer, allows safe transfers only on those, and releases each only after its
//! last transfer.

use std::collections::HashMap;

use mr_registry::Buffer;
use slab::Slab;

use crate::frame::{Header, Kind};
use crate::{Error, Lease, Result, Straggler};

/// The flags of a `Release` frame.
pub(super) const SUCCEEDED: u64 = 1;
const WAS_LISTED: u64 = 2;

struct LentBuffer {
    token: u64,
    buffer: Buffer,
    peer_writes: bool,
}

struct HeldLease {
    lease: Lease,
    transfers: usize,
    /// The release that waits for those transfers.
    release: Option<Header>,
}

#[derive(Default)]
pub(super) struct InFlightBuffers {
    moving: Slab<(u64, Buffer)>,
    lent: HashMap<u64, LentBuffer>,
    borrowed: HashMap<u64, HeldLease>,
    straggler: Option<Straggler>,
}

impl InFlightBuffers {
    pub fn lend(&mut self, token: u64, buffer: Buffer, lease: &Lease) {
        let lent = LentBuffer {
            token,
            buffer,
            peer_writes: lease.is_writable() && lease.is_direct(),
        };
        self.lent.insert(lease.id(), lent);
    }

    /// The buffer that a `Release` frame frees, if its lease has one.
    pub fn take_back(&mut self, release: &Header) -> Result<Option<Buffer>> {
        if release.offset() & WAS_LISTED == 0 && self.lent.contains_key(&release.id()) {
            return Err(Error::Protocol("it released a buffer before it had it"));
        }
        Ok(self.lent.remove(&release.id()).map(|lent| lent.buffer))
    }

    pub fn borrow(&mut self, lease: Lease) -> Result<()> {
        let borrowed = HeldLease {
            lease,
            transfers: 0,
            release: None,
        };
        match self.borrowed.insert(lease.id(), borrowed) {
            None => Ok(()),
            Some(_) => Err(Error::Protocol("it gave out one lease twice")),
        }
    }

    pub fn is_borrowed(&self, lease: &Lease) -> bool {
        let borrowed = self.borrowed.get(&lease.id());
        borrowed.is_some_and(|it| it.lease == *lease && it.release.is_none())
    }

    /// Keeps the buffer of a transfer on a borrowed lease, and returns its slot.
    pub fn start(&mut self, token: u64, buffer: Buffer, lease: &Lease) -> usize {
        if let Some(borrowed) = self.borrowed.get_mut(&lease.id()) {
            borrowed.transfers += 1;
        }
        self.moving.insert((token, buffer))
    }

    /// Returns the transfer's buffer, and the release that was waiting for it.
    pub fn finish(&mut self, slot: usize, lease: u64) -> (Buffer, Option<Header>) {
        if let Some(borrowed) = self.borrowed.get_mut(&lease) {
            borrowed.transfers -= 1;
        }
        (self.moving.remove(slot).1, self.take_release(lease))
    }

    /// The frame that releases `lease`, unless it must wait.
    pub fn release(&mut self, lease: &Lease, succeeded: bool) -> Option<Header> {
        let flags = if succeeded { SUCCEEDED } else { 0 };
        let frame = |flags| Some(Header::new(Kind::Release, lease.id(), flags, 0));
        let Some(borrowed) = self.borrowed.get_mut(&lease.id()) else {
            return frame(flags);
        };
        borrowed.release = frame(flags | WAS_LISTED);
        self.take_release(lease.id())
    }

    fn take_release(&mut self, lease: u64) -> Option<Header> {
        let borrowed = self.borrowed.get(&lease)?;
        let release = borrowed.release.filter(|_| borrowed.transfers == 0)?;
        self.borrowed.remove(&lease);
        Some(release)
    }

    /// The link is gone.
    pub fn end(&mut self, straggler: Option<&Straggler>) {
        self.borrowed.clear();
        self.straggler = straggler.map(Straggler::share);
    }

    /// After `end`, the buffers that nobody can write any more.
    pub fn reclaim(&mut self) -> Vec<(u64, Buffer)> {
        self.straggler.take_if(|peer| peer.has_left());
        let is_alone = self.straggler.is_none();
        let free = self.lent.extract_if(|_, it| is_alone || !it.peer_writes);
        let lent = free.map(|(_, lent)| (lent.token, lent.buffer));
        self.moving.drain().chain(lent).collect()
    }
}

impl Drop for InFlightBuffers {
    fn drop(&mut self) {
        if self.lent.is_empty() {
            return;
        }
        // These drop last, since an owner's destructor may panic.
        let _free = self.reclaim();
        let unsafe_to_free = Vec::from_iter(self.lent.drain().map(|(_, lent)| lent.buffer));
        if let Some(peer) = self.straggler.take().filter(|_| !unsafe_to_free.is_empty()) {
            peer.strand(unsafe_to_free);
        }
    }
}
