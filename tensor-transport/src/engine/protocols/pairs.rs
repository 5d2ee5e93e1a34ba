//! Paired buffers: a reader's memory, exposed once, that one writer fills again and again.
//!
//! A write is one transfer with a notice. The writer then waits for the reader's `Free` before it
//! writes again. A notice is the slot of the reader's exposure.

use std::collections::VecDeque;
use std::task::Poll;

use cm_endpoint::{Piece, Transfer};

use super::topics::Item;
use crate::engine::message::{Message, PairOffer};
use crate::engine::operations::{OpPoll, Operations};
use crate::engine::resources::{Permission, Resources};
use crate::engine::{Id, Kind, Map, Op, Output, PairState, PeerKey};
use crate::{ErrorKind, limits};

#[derive(Default)]
pub(crate) struct Pairs {
    /// Of the readers' ends that are here. The rest of their state is in their operations.
    names: foldhash::HashSet<PeerKey>,
    writers: Map<PeerKey, Writer>,
}

#[derive(Default)]
struct Writer {
    /// The window on the reader's end, once that is set up.
    buffer: Option<(Id, PairOffer)>,
    /// The write that has the buffer until the reader frees it.
    taken_by: Option<Id>,
    writes: VecDeque<Id>,
}

fn state_of(op: &mut Op) -> Option<&mut PairState> {
    let Kind::Pair(state) = &mut op.kind else {
        return None;
    };
    Some(state)
}

/// Gives the reader's memory to the writer.
pub(crate) fn open(op: &mut Op, res: &mut Resources) -> OpPoll {
    let slot = res.exposures.next_id().slot() as usize;
    limits::check("the number of leases", slot + 1, 1 << Transfer::NOTICE_BITS)?;
    let (span, Some(via), Some(name), Some(tensor)) =
        (op.span(), op.via, op.key.clone(), op.memory.tensor())
    else {
        return Poll::Pending;
    };
    let layout = tensor.layout.clone();
    let mut permission = Permission::write(tensor.storage.keep_alive());
    permission.is_lasting = true;
    // SAFETY: the permission holds the operation's memory, which is shown only between a write's
    // notice and the `Free` that allows the next.
    if let Some((exposure, lease)) = unsafe { op.expose(via, span, permission, res) } {
        let offer = PairOffer {
            exposure,
            layout,
            lease,
        };
        res.links.send(via, &Message::Pair(name, offer), &[]);
    }
    Poll::Pending
}

/// A write's notice has come. Gives the arrival, unless the writer had no right to write.
pub(crate) fn written(op: &mut Op, via: Id, res: &mut Resources) -> Option<Item> {
    let state = state_of(op).filter(|it| !it.is_broken && !it.is_viewed)?;
    state.is_viewed = true;
    let len = op.memory.len() as u64;
    res.links.count(via, |it| it.received += len);
    // SAFETY: the writer waits for `Free`, and the owner for `is_viewed`, until the alias has gone.
    let tensor = op.memory.tensor().map(|tensor| unsafe { tensor.alias() });
    Some(Item::about(op, tensor, Ok(Output::Arrival(op.id))))
}

/// Its arrival has gone.
pub(crate) fn free(op: &mut Op, res: &mut Resources) {
    state_of(op).into_iter().for_each(|it| it.is_viewed = false);
    if let (true, Some(name), Some(&exposure)) =
        (op.is_running(), op.key.clone(), op.exposures().first())
    {
        op.tell_peer(&Message::Free { name, exposure }, &[], res);
    }
}

/// The pair can take no more writes. It lasts until it is closed, so that its last arrival can
/// still be read. The first time, this gives the item that tells of the failure.
pub(crate) fn mark_broken(op: &mut Op, why: &ErrorKind, res: &mut Resources) -> Option<Item> {
    state_of(op).filter(|it| !it.is_broken)?.is_broken = true;
    op.revoke_exposures(res);
    Some(Item::about(op, None, Err(why.clone())))
}

impl Pairs {
    pub fn claim_name(&mut self, op: &Op) -> Result<(), ErrorKind> {
        match op.peer_key() {
            Some(key) if !self.names.insert(key.clone()) => Err(ErrorKind::Duplicate {
                what: "paired buffer",
                name: key.1.name().into(),
            }),
            _ => Ok(()),
        }
    }

    pub fn release_name(&mut self, op: &Op) {
        op.peer_key().map(|key| self.names.remove(&key));
    }

    /// The reader has set its end up.
    pub fn opened(&mut self, key: &PeerKey, via: Id, offer: PairOffer, res: &mut Resources) {
        let window = res.windows.open(via, offer.exposure, offer.lease);
        let writer = self.writers.entry(key.clone()).or_default();
        writer.taken_by = None;
        if let Some((replaced, _)) = writer.buffer.replace((window, offer)) {
            res.windows.close(replaced, false, &mut res.links);
        }
    }

    pub fn freed(&mut self, key: &PeerKey, exposure: Id, ops: &mut Operations) {
        let is_its = |it: &&mut Writer| {
            it.buffer
                .as_ref()
                .is_some_and(|it| it.1.exposure == exposure)
        };
        let write = (self.writers.get_mut(key).filter(is_its)).and_then(|it| it.taken_by.take());
        // A NIC may report a write after the answer to it, and the reader may be gone by then.
        if let Some(write) = write.and_then(|id| ops.running(id)) {
            write.fix_result(Ok(()));
        }
    }

    pub fn queue_write(&mut self, key: PeerKey, id: Id) {
        self.writers.entry(key).or_default().writes.push_back(id);
    }

    /// Starts the next write if the buffer is free. Gives it, and what has become of it.
    pub fn write_next(
        &mut self,
        key: &PeerKey,
        ops: &mut Operations,
        res: &mut Resources,
    ) -> Option<(Id, OpPoll)> {
        let writer = (self.writers.get_mut(key)).filter(|it| it.taken_by.is_none())?;
        let &(window, ref offer) = writer.buffer.as_ref()?;
        let (via, lease) = res.windows.get(window).ok()?;
        let op = ops.running(writer.writes.pop_front()?)?;
        if let Err(why) = op.memory.layout()?.check_fits(&offer.layout) {
            return Some((op.id, Poll::Ready(Err(why))));
        }
        writer.taken_by = Some(op.id);
        (op.via, op.kind) = (Some(via), Kind::PairWrite(Some(window)));
        res.windows.enter(window);
        let (whole, notice) = (Piece::new(0, 0, lease.len()), offer.exposure.slot());
        let write = Transfer::write(op.id.token(), &lease, op.span(), &[whole]);
        Some((op.id, op.start_transfer(write.notice(notice), res)))
    }

    /// For a write that has ended before its turn.
    pub fn unqueue_write(&mut self, op: &Op) {
        if let Some(key) = op.peer_key()
            && let Some(writer) = self.writers.get_mut(&key)
        {
            if let Some(at) = writer.writes.iter().position(|&other| other == op.id) {
                writer.writes.remove(at);
            }
            if writer.buffer.is_none() && writer.writes.is_empty() {
                self.writers.remove(&key);
            }
        }
    }

    /// Forgets the pairs whose windows have ended. Gives the writes that waited for them, and why.
    pub fn forget_ended(&mut self, res: &mut Resources) -> Vec<(Id, ErrorKind)> {
        let mut failed = Vec::new();
        self.writers.retain(|_, writer| {
            let window = writer.buffer.as_ref().map(|it| it.0);
            let Some((window, Err(why))) = window.map(|it| (it, res.windows.get(it))) else {
                return true;
            };
            res.windows.close(window, false, &mut res.links);
            failed.extend(writer.writes.iter().map(|&write| (write, why.clone())));
            false
        });
        failed
    }
}
