//! The shared-memory link: frames in rings, and lent memory mapped from its owner's memfds.

mod bulk;
mod devices;
mod exports;
mod mapping;
mod post;
mod rings;
mod segment;
pub(crate) mod setup;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use mr_registry::device::Device;
use mr_registry::device::late::DeferredDrop;
use mr_registry::{Region, Worker};
use verbs_core::ForkEpoch;

pub(crate) use self::devices::Reach;
use self::devices::{PeersRegion, Receipt};
use self::exports::Exports;
use self::mapping::{Imported, Presence};
pub use self::mapping::{Mapping, SealedBytes, Straggler};
use self::post::{Letter, Post};
use self::rings::Rings;
use self::segment::Segment;
use super::{DirectLink, Sink};
use crate::copy::copy_part;
use crate::fair_queue::FairQueue;
use crate::frame::{Body, Header};
use crate::lease::{Board, Route};
use crate::transfer::Direction;
use crate::{ConnectionStats, Error, Lease, Outcome, Result, Span, Transfer};

/// Bytes copied in one `poll`, so that other peers and threads get their turn.
const COPY_BUDGET: usize = 1 << 20;

struct Copying {
    transfer: Transfer,
    mapping: Mapping,
}

struct ShmLink {
    rings: Rings<Segment>,
    presence: Arc<Presence>,
    /// Takes what would keep the connection's caller for long.
    worker: Worker,
    exports: Exports,
    imported: HashMap<u64, Arc<Imported>>,
    on_devices: HashMap<u64, PeersRegion>,
    has_warned_of_staging: bool,
    /// By token.
    copies: FairQueue<u64, Copying>,
    moved_bytes: u64,
    cancelled: VecDeque<Transfer>,
    peers_beats: u64,
}

impl ShmLink {
    fn new(segment: Segment, post: Post) -> Self {
        let presence = Arc::new(Presence {
            post: Arc::new(post),
            board: segment.peers_board(),
            made_in: ForkEpoch::now(),
            closed: Default::default(),
        });
        let worker = Worker::default();
        Self {
            rings: Rings::new(segment),
            exports: Exports::new(presence.post.clone(), worker.clone()),
            presence,
            worker,
            imported: HashMap::default(),
            on_devices: HashMap::default(),
            has_warned_of_staging: false,
            copies: FairQueue::default(),
            moved_bytes: 0,
            cancelled: VecDeque::new(),
            peers_beats: 0,
        }
    }

    fn read_post(&mut self) -> Result<()> {
        while let Some((letter, file)) = self.presence.post.receive().map_err(Error::lost)? {
            match letter {
                Letter::Region { id, len } => {
                    let file = file.ok_or(rustix::io::Errno::MFILE.into());
                    let map =
                        |file: OwnedFd| Imported::map(file.as_fd(), len as usize, &self.worker);
                    match file.and_then(map) {
                        Ok(memory) => drop(self.imported.insert(id, Arc::new(memory))),
                        Err(error) => {
                            tracing::warn!(%error, "cannot map a peer's memory; it will be staged");
                        }
                    }
                }
                Letter::DeviceRegion {
                    id,
                    len,
                    ipc_handle,
                } => {
                    let ipc_handle = ipc_handle
                        .try_into()
                        .map_err(|_| Error::Protocol("an IPC handle is malformed"))?;
                    let presence = self.presence.clone();
                    let region =
                        PeersRegion::new(ipc_handle, len as usize, Receipt { id, presence });
                    self.on_devices.insert(id, region);
                }
                Letter::Forget { id } => {
                    drop((self.imported.remove(&id), self.on_devices.remove(&id)))
                }
                Letter::Closed { id } => self.exports.closed(id),
                Letter::Wake | Letter::Proof(_) => {}
            }
        }
        Ok(())
    }

    fn is_copying(&self) -> bool {
        !(self.copies.is_empty() && self.cancelled.is_empty())
    }

    fn copy_some(&mut self, sink: &mut dyn Sink) {
        while let Some(transfer) = self.cancelled.pop_front() {
            sink.finished(transfer, Outcome::Cancelled);
        }
        let mut budget = COPY_BUDGET;
        while let Some(Copying { transfer, mapping }) = self.copies.front_mut() {
            let live = mapping.is_live();
            if live && !transfer.plan.is_finished() {
                let Some(chunk) = transfer.plan.take(budget).filter(|_| budget > 0) else {
                    return;
                };
                let local = transfer.local.at(chunk.local);
                let remote = mapping.as_ptr().wrapping_add(chunk.remote as usize);
                let (from, to) = match transfer.direction {
                    Direction::Read => (remote, local),
                    Direction::Write => (local, remote),
                };
                // SAFETY: the piece was checked against both lengths, `map` checked the lease
                // against the mapping, and the caller of `Connection::start` vouches for `local`.
                unsafe { copy_part(from, to, chunk.len as usize, transfer.local.len()) };
                budget -= chunk.len as usize;
                self.moved_bytes += chunk.len;
                let is_finished = transfer.plan.is_finished();
                self.copies.charge(chunk.len, is_finished);
                continue;
            }
            let outcome = if live {
                Outcome::Done
            } else {
                Outcome::Revoked
            };
            if let Some(copying) = self.copies.pop_front() {
                sink.finished(copying.transfer, outcome);
            }
        }
    }
}

impl DirectLink for ShmLink {
    fn max_body(&self) -> usize {
        segment::MAX_BODY
    }

    fn try_send(&mut self, header: &Header, body: Body<'_>) -> bool {
        (self.rings).send(header, body, || self.presence.wake_peer())
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let take = |header: &Header, body: &[u8]| sink.frame(header, body);
        let received = self.rings.receive(take, || self.presence.wake_peer())?;
        let copying = self.is_copying();
        if copying {
            self.copy_some(sink);
        }
        Ok(received || copying)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.presence.post.as_fd()
    }

    fn arm(&mut self, wants_room: bool) -> bool {
        self.rings.fall_asleep(wants_room);
        !self.is_copying()
    }

    fn service(&mut self, _now: Instant, beat: bool) -> Result<bool> {
        self.read_post()?;
        if beat {
            self.rings.memory().beat();
            self.exports.sweep();
            self.presence.report_closed();
        }
        let beats = self.rings.memory().peers_beats();
        Ok(std::mem::replace(&mut self.peers_beats, beats) != beats)
    }

    fn board(&self) -> Board {
        self.rings.memory().own_board()
    }

    fn export(&mut self, span: &mut Span, _writable: bool) -> Route {
        let can_pass = |it: &&Region| it.shared_file().is_some() || span.device().is_some();
        let Some(region) = span.region().filter(can_pass) else {
            return Route::Served;
        };
        if let Err(error) = self.exports.introduce(region) {
            if !std::mem::replace(&mut self.has_warned_of_staging, true) {
                tracing::warn!(%error, "cannot pass memory to a peer; staging it, which is slower");
            }
            return Route::Served;
        }
        Route::Mapped {
            region: region.id(),
            offset: (span.as_ptr().addr() - region.as_ptr().addr()) as u64,
        }
    }

    fn start(&mut self, transfer: Transfer) -> Option<Transfer> {
        let mapping = self.map(&transfer.lease);
        let Some(mapping) = mapping.filter(|_| !transfer.involves_device()) else {
            return Some(transfer);
        };
        let (token, bytes) = (transfer.token, transfer.plan.bytes());
        (self.copies).push(token, bytes, Copying { transfer, mapping });
        None
    }

    fn is_transferring(&self) -> bool {
        !self.copies.is_empty()
    }

    fn count(&self, stats: &mut ConnectionStats) {
        stats.moved_bytes += self.moved_bytes;
    }

    fn cancel(&mut self, token: u64) {
        while let Some(copying) = self.copies.take_tagged(token) {
            self.cancelled.push_back(copying.transfer);
        }
    }

    fn map(&mut self, lease: &Lease) -> Option<Mapping> {
        let (Route::Mapped { region, offset }, false) = (lease.route, lease.is_on_device()) else {
            return None;
        };
        if !self.imported.contains_key(&region) {
            // The memfd was sent before the lease. A closed socket is reported by `service`.
            let _ = self.read_post();
        }
        let (memory, offset) = (self.imported.get(&region)?, offset as usize);
        memory.can_serve(offset, lease).then(|| Mapping {
            memory: memory.clone(),
            offset,
            lease: *lease,
            presence: self.presence.clone(),
        })
    }

    fn reach(&mut self, lease: &Lease, device: &Arc<dyn Device>) -> Option<Reach> {
        let (start, memory): (_, Arc<dyn Send + Sync>) = match lease.route {
            Route::Mapped { region, offset } if lease.is_on_device() => {
                if !self.on_devices.contains_key(&region) {
                    let _ = self.read_post();
                }
                let end = (offset as usize).checked_add(lease.len())?;
                let opened = self
                    .on_devices
                    .get_mut(&region)
                    .filter(|it| end <= it.len)?
                    .open(&**device, &self.worker)?;
                let start = std::ptr::with_exposed_provenance_mut::<u8>(opened.start);
                (start.wrapping_add(offset as usize), opened)
            }
            _ => {
                let mapping = self.map(lease).filter(|it| it.memory.pin(device))?;
                (mapping.as_ptr(), mapping.memory)
            }
        };
        Some(Reach {
            start,
            lease: *lease,
            _memory: DeferredDrop::new((memory, self.presence.clone())),
            presence: self.presence.clone(),
        })
    }

    fn retire(self: Box<Self>) -> Option<Straggler> {
        Some(Straggler(self.presence.post.clone()))
    }
}
