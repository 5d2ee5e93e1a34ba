//! Keyed sends and receives.
//!
//! A send offers its tensor: a small one in the message, a large one as a lease. The receiver
//! keeps unexpected offers until their key is asked for, and its answer or its release ends the send.

use std::task::Poll;
use std::time::Instant;

use cm_endpoint::{Lease, Piece, Transfer};

use super::keyed_queues::KeyedQueues;
use crate::engine::message::{Message, Offered, Payload};
use crate::engine::operations::{OpPoll, Operations};
use crate::engine::resources::{Permission, Resources};
use crate::engine::{Id, Kind, Op, PeerKey};
use crate::tensor::anywhere;
use crate::{ErrorKind, Key, Layout, Peer};

/// How much of one sender's small tensors a receiver stores. Further ones wait at the sender.
const STORE_BYTES: usize = 4 << 20;
/// What a stored offer costs besides its tensor.
const OFFER_BYTES: usize = 256;
/// From this size, a second core saves more time than asking for it costs.
const SHARED_COPY_BYTES: usize = 64 << 10;
const CACHE_LINE: usize = 64;

/// A peer's send, as it has arrived.
pub(crate) struct Offer {
    pub via: Id,
    pub from: Peer,
    pub op: Id,
    pub tensor: Offered,
    pub payload: Payload,
}

impl Offer {
    fn refuse(self, why: ErrorKind, res: &mut Resources) {
        res.links.answer(self.via, self.op, &Err(why));
        res.links.release(Some(self.via), self.tensor.lease, false);
    }
}

#[derive(Default)]
pub(crate) struct Matching {
    posted: KeyedQueues<PeerKey, Id, ()>,
    /// The receives that take a tensor from any peer.
    posted_for_any: KeyedQueues<Key, Id, ()>,
    unexpected: KeyedQueues<PeerKey, Id, (Instant, Offer)>,
    /// Whether the last large send had a thread waiting for it, which could have shared the copy.
    sender_waited: bool,
}

#[inline]
fn offer_of(op: &Op, lease: Option<Lease>, can_help: bool) -> Option<Message<'_, &Key, &Layout>> {
    let (layout, checksum) = (op.memory.layout()?, op.checksum);
    Some(Message::Offer {
        op: op.id,
        key: op.key.as_ref()?,
        tensor: Offered {
            layout,
            checksum,
            lease,
            can_help,
        },
    })
}

impl Matching {
    pub fn send(&self, op: &mut Op, res: &mut Resources) {
        let Some(via) = op.via else { return };
        let can_help = self.sender_waited || op.memory.is_borrowed();
        let (len, charged) = (op.memory.len(), op.memory.len() + OFFER_BYTES);
        let bytes = match len {
            0 => Some(&[][..]),
            // SAFETY: it is host memory, and nothing writes a send's memory until it is done.
            _ => (op.memory.host_ptr()).map(|it| unsafe { std::slice::from_raw_parts(it, len) }),
        };
        if res.links.stored_there(via) + charged <= STORE_BYTES
            && let (Some(bytes), Some(message)) = (bytes, &offer_of(op, None, can_help))
            && res.links.try_send(via, message, [&[], bytes])
        {
            op.kind = Kind::Send(charged);
            return res.links.count(via, |traffic| {
                traffic.stored_there += charged;
                traffic.inlined += len as u64;
            });
        }
        // SAFETY: the span is the operation's memory.
        let exposed = unsafe { op.expose(via, op.span(), Permission::READ, res) };
        if let Some(message) = offer_of(op, exposed.map(|(_, lease)| lease), can_help) {
            res.links.try_send(via, &message, [&[], &[]]);
        }
    }

    pub fn send_ended(&self, op: &Op, charged: usize, res: &mut Resources) {
        let (Some(via), Some(key)) = (op.via, &op.key) else {
            return;
        };
        res.links.count(via, |it| it.stored_there -= charged);
        if let Some(Err(_)) = op.result() {
            let (op, key) = (op.id, key.clone());
            res.links.send(via, &Message::Withdraw { op, key }, &[]);
        }
    }

    pub fn note_collected(&mut self, op: &Op) {
        if let Kind::Send(0) = op.kind {
            self.sender_waited = op.is_waited_for();
        }
    }

    /// Gives the receive that the offer has matched, if any, and what has become of it.
    pub fn offered(
        &mut self,
        key: Key,
        offer: Offer,
        ops: &mut Operations,
        res: &mut Resources,
    ) -> Option<(Id, OpPoll)> {
        if let Err(why) = (key.check()).and_then(|()| res.aborts.check(Some(offer.from), key.step))
        {
            offer.refuse(why, res);
            return None;
        }
        let key = (offer.from.incarnation, key);
        if let Some((id, ())) = self.posted.pop(&key) {
            return Some((id, meet(ops.running(id)?, offer, res)));
        }
        if let Some((id, ())) = self.posted_for_any.pop(&key.1) {
            return Some((id, meet_any(ops.running(id)?, offer, res)));
        }
        self.unexpected.push(key, offer.op, (res.now, offer));
        None
    }

    pub fn withdrawn(&mut self, key: &PeerKey, op: Id, res: &mut Resources) {
        if let Some((_, offer)) = self.unexpected.remove(key, op) {
            let lease = offer.tensor.lease;
            res.links.release(Some(offer.via), lease, false);
        }
    }

    pub fn recv(&mut self, op: &mut Op, res: &mut Resources) -> OpPoll {
        let Some(key) = op.peer_key() else {
            return self.recv_from_any(op, res);
        };
        match self.unexpected.pop(&key) {
            Some((_, (_, offer))) => return meet(op, offer, res),
            None => self.posted.push(key, op.id, ()),
        }
        Poll::Pending
    }

    /// Takes the oldest offer under its key, whoever made it.
    fn recv_from_any(&mut self, op: &mut Op, res: &mut Resources) -> OpPoll {
        let key = op.key.clone().ok_or(ErrorKind::Cancelled)?;
        let offers = self.unexpected.firsts().filter(|(it, _)| it.1 == key);
        let oldest = offers.min_by_key(|((from, _), (at, _))| (*at, *from));
        match (oldest.map(|(it, _)| it.clone())).and_then(|it| self.unexpected.pop(&it)) {
            Some((_, (_, offer))) => return meet_any(op, offer, res),
            None => self.posted_for_any.push(key, op.id, ()),
        }
        Poll::Pending
    }

    pub fn recv_ended(&mut self, op: &Op, sender: Option<Id>, res: &mut Resources) {
        match (sender.zip(op.via), op.result()) {
            // After a leased tensor has arrived, the release says so.
            (Some(_), Some(Ok(()))) if op.lease.is_some() => {}
            (Some((sender, via)), Some(result)) => res.links.answer(via, sender, result),
            _ => match (op.peer_key(), &op.key) {
                (Some(key), _) => drop(self.posted.remove(&key, op.id)),
                (None, Some(key)) => drop(self.posted_for_any.remove(key, op.id)),
                (None, None) => {}
            },
        }
    }

    pub fn refuse_offers(
        &mut self,
        test: impl Fn(&PeerKey) -> bool,
        why: &ErrorKind,
        res: &mut Resources,
    ) {
        for (_, offer) in self.unexpected.drain(|key, _| test(key)) {
            offer.refuse(why.clone(), res);
        }
    }

    pub fn connection_ended(&mut self, via: Id) {
        self.unexpected.drain(|_, (_, offer)| offer.via == via);
    }
}

fn meet_any(op: &mut Op, offer: Offer, res: &mut Resources) -> OpPoll {
    // Should it end while its memory is being registered, the sender hears of that.
    (op.peer, op.via, op.lease) = (Some(offer.from), Some(offer.via), offer.tensor.lease);
    op.kind = Kind::Recv(Some(offer.op));
    op.when_registered(res, move |op, res| meet(op, offer, res))
}

fn meet(op: &mut Op, offer: Offer, res: &mut Resources) -> OpPoll {
    let (via, sender, payload) = (offer.via, offer.op, offer.payload);
    let can_help = offer.tensor.can_help;
    op.kind = Kind::Recv(Some(sender));
    (op.via, op.lease, op.checksum) = (Some(via), offer.tensor.lease, offer.tensor.checksum);
    op.with_destination(offer.tensor.layout, res, move |op, res| {
        let poll = match op.lease {
            None => copy_in(op, via, payload.bytes(), res),
            Some(lease) => {
                let asks = can_help || lease.is_on_device();
                let helped = asks.then(|| ask_for_help(op, sender, res)).flatten();
                let own_part = Piece::new(0, 0, lease.len() - helped.unwrap_or(0));
                op.start_read(&lease, own_part, res)
            }
        };
        payload.recycle(res);
        poll
    })
}

fn copy_in(op: &Op, via: Id, bytes: &[u8], res: &mut Resources) -> OpPoll {
    res.links.count(via, |it| it.inlined += bytes.len() as u64);
    // SAFETY: the payload has the size of the layout, as the destination now has, and nothing
    // else uses a receive's memory until it is done.
    Poll::Ready(unsafe { anywhere::copy(&anywhere::span_of(bytes), &op.memory.span()) })
}

/// Where a core does the copying, has the sender's do half. A device at the sender does it all.
/// Returns the size of the sender's part.
fn ask_for_help(op: &mut Op, sender: Id, res: &mut Resources) -> Option<usize> {
    let source = op.lease.filter(|it| it.len() >= SHARED_COPY_BYTES)?;
    let (via, tensor) = (op.via?, op.memory.tensor()?);
    let buffer = tensor.storage.keep_alive();
    buffer.region().shared_file()?;
    let connection = res.links.connection(via)?;
    let middle = (source.len() / 2).next_multiple_of(CACHE_LINE);
    let start = match source.is_on_device() {
        true => connection.shares_memory().then_some(0)?,
        false => connection.map(&source).map(|_| middle)?,
    };
    let half = tensor.storage.span().part(start, source.len() - start)?;
    // SAFETY: `buffer` holds the tensor's memory, and the receiver's own transfer stops at `start`.
    let (_, lease) = unsafe { op.expose(via, half, Permission::write(buffer), res) }?;
    op.tell_peer(&Message::Help { op: sender, lease }, &[], res);
    Some(lease.len())
}

/// The receiver asks a send to write the end of its tensor. `None` if this cannot do so.
pub(crate) fn help(op: &mut Op, lease: Lease, res: &mut Resources) -> Option<OpPoll> {
    let Kind::Send(_) = op.kind else { return None };
    let piece = Piece::new(op.memory.len().checked_sub(lease.len())?, 0, lease.len());
    op.lease = Some(lease);
    let write = Transfer::write(op.id.token(), &lease, op.span(), &[piece]);
    Some(op.start_transfer(write, res))
}
