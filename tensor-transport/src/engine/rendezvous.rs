//! Keyed sends and receives.
//!
//! A send offers its tensor: a small one in the message, a large one as a lease. The receiver
//! keeps offers until their key is asked for, and its answer or its release ends the send.

use cm_endpoint::{Lease, Piece, Transfer};

use super::loans::Terms;
use super::message::Message;
use super::{Engine, Id, Kind, Memory, Op, Payload};
use crate::tensor::anywhere;
use crate::{ErrorKind, Key, Layout, Peer};

/// How much of one sender's small tensors a receiver stores. Further ones wait at the sender.
const STORE_BYTES: usize = 4 << 20;
/// What a stored offer costs besides its tensor.
const OFFER_BYTES: usize = 256;
/// From this size, a second core saves more time than asking for it costs.
const SHARED_COPY_BYTES: usize = 64 << 10;
const CACHE_LINE: usize = 64;

pub(super) struct Offered {
    pub via: Id,
    pub op: Id,
    pub layout: Layout,
    pub checksum: Option<u32>,
    pub lease: Option<Lease>,
    pub can_help: bool,
    pub payload: Payload,
}

#[inline]
fn offer_of(
    id: Id,
    op: &Op,
    lease: Option<Lease>,
    can_help: bool,
) -> Option<Message<'_, &Key, &Layout>> {
    Some(Message::Offer {
        op: id,
        key: op.key.as_ref()?,
        layout: op.memory.layout()?,
        checksum: op.checksum,
        lease,
        can_help,
    })
}

impl Engine {
    pub(super) fn offer(&mut self, id: Id, via: Id) {
        let (Some(op), Some(link)) = (self.ops.get_mut(id), self.links.table.get(via)) else {
            return;
        };
        let (len, stored) = (op.memory.len(), link.stored_there);
        let can_help = self.sender_waited || matches!(op.memory, Memory::Borrowed(..));
        let charged = len + OFFER_BYTES;
        let bytes = match len {
            0 => Some(&[][..]),
            _ if op.memory.is_on_device() => None,
            // SAFETY: it is host memory, and nothing writes a send's memory until it is done.
            _ => Some(unsafe { std::slice::from_raw_parts(op.memory.as_ptr(), len) }),
        };
        if stored + charged <= STORE_BYTES
            && let (Some(bytes), Some(message)) = (bytes, &offer_of(id, op, None, can_help))
            && self.links.try_send(via, message, bytes)
        {
            op.kind = Kind::Send { charged };
            if let Some(link) = self.links.table.get_mut(via) {
                link.stored_there += charged;
                link.inlined += len as u64;
            }
            return;
        }
        let span = op.span();
        // SAFETY: the span is the operation's memory.
        let lent = unsafe { self.lend(via, span, Terms::read(id)) };
        let lease = lent.map(|(_, lease)| lease);
        if let Some(message) = (self.ops.get(id)).and_then(|op| offer_of(id, op, lease, can_help)) {
            self.links.try_send(via, &message, &[]);
        }
    }

    pub(super) fn send_ended(&mut self, id: Id, verdict: &Result<(), ErrorKind>) {
        let Some(op) = self.ops.get(id) else { return };
        let (&Kind::Send { charged }, Some(via), Some(key)) = (&op.kind, op.via, &op.key) else {
            return;
        };
        if let Some(link) = self.links.table.get_mut(via) {
            link.stored_there -= charged;
        }
        if verdict.is_err() {
            self.links.send(
                via,
                &Message::Withdraw {
                    op: id,
                    key: key.clone(),
                },
                &[],
            );
        }
    }

    pub(super) fn offered(&mut self, from: Peer, key: Key, offer: Offered) {
        if let Err(kind) = key
            .check()
            .and_then(|()| self.check_welcome(Some(from), key.step))
        {
            return self.refuse(offer, kind);
        }
        let route = (from.incarnation, key);
        match self.recvs.pop(&route) {
            Some((recv, ())) => self.meet(recv, offer),
            None => match self.open_recvs.pop(&route.1) {
                Some((recv, ())) => self.meet_open(recv, from, offer),
                None => self.offers.push(route, offer.op, (from, self.now, offer)),
            },
        }
    }

    pub(super) fn withdrawn(&mut self, from: Peer, key: Key, op: Id) {
        if let Some((.., offer)) = self.offers.remove(&(from.incarnation, key), op) {
            self.links.release(Some(offer.via), offer.lease, false);
        }
    }

    pub(super) fn refuse(&mut self, offer: Offered, kind: ErrorKind) {
        self.links.answer(offer.via, offer.op, &Err(kind));
        self.links.release(Some(offer.via), offer.lease, false);
    }

    pub(super) fn post_recv(&mut self, id: Id) {
        let Some(route) = self.ops.get(id).and_then(|op| op.route()) else {
            return;
        };
        match self.offers.pop(&route) {
            Some((_, (.., offer))) => self.meet(id, offer),
            None => self.recvs.push(route, id, ()),
        }
    }

    /// Takes the oldest offer under its key, whoever made it.
    pub(super) fn post_open_recv(&mut self, id: Id) {
        let Some(key) = self.ops.get(id).and_then(|op| op.key.clone()) else {
            return;
        };
        let offers = self.offers.firsts().filter(|(route, _)| route.1 == key);
        let oldest = offers.min_by_key(|(route, (_, at, _))| (*at, route.0));
        match (oldest.map(|(route, _)| route.clone())).and_then(|route| self.offers.pop(&route)) {
            Some((_, (from, _, offer))) => self.meet_open(id, from, offer),
            None => self.open_recvs.push(key, id, ()),
        }
    }

    fn meet_open(&mut self, id: Id, from: Peer, offer: Offered) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        // Should it end while its memory is being registered, the sender hears of that.
        let sender = Some(offer.op);
        (op.peer, op.via, op.lease) = (Some(from), Some(offer.via), offer.lease);
        op.kind = Kind::Recv { sender };
        self.when_registered(id, move |engine| engine.meet(id, offer));
    }

    fn meet(&mut self, id: Id, offer: Offered) {
        let Offered {
            via,
            op: sender,
            layout,
            checksum,
            lease,
            can_help,
            payload,
        } = offer;
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        op.kind = Kind::Recv {
            sender: Some(sender),
        };
        (op.via, op.lease, op.checksum) = (Some(via), lease, checksum);
        self.with_destination(id, layout, move |engine| {
            match lease {
                None => engine.copy_in(id, via, payload.bytes()),
                Some(lease) => engine.read_in(id, via, sender, &lease, can_help),
            }
            engine.spares.put(payload.message);
        });
    }

    fn copy_in(&mut self, id: Id, via: Id, bytes: &[u8]) {
        let Some(op) = self.ops.get(id) else { return };
        // SAFETY: the payload has the size of the layout, as the destination now has, and nothing
        // else uses a receive's memory until it is done.
        let copied = unsafe { anywhere::copy(&anywhere::span_of(bytes), &op.memory.span()) };
        if let Some(link) = self.links.table.get_mut(via) {
            link.inlined += bytes.len() as u64;
        }
        self.end(id, copied);
    }

    fn read_in(&mut self, id: Id, via: Id, sender: Id, lease: &Lease, can_help: bool) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        let span = op.span();
        let helped = (can_help || lease.is_on_device())
            .then(|| self.ask_for_help(id, via, sender, lease))
            .flatten();
        let own_part = Piece::new(0, 0, lease.len() - helped.unwrap_or(0));
        self.start_transfer(id, Transfer::read(id.token(), lease, span, &[own_part]));
    }

    /// Where a core does the copying, has the sender's do half. A device at the sender does it all.
    /// Returns the size of the sender's part.
    fn ask_for_help(&mut self, id: Id, via: Id, sender: Id, source: &Lease) -> Option<usize> {
        if source.len() < SHARED_COPY_BYTES {
            return None;
        }
        let tensor = self.ops.get_mut(id)?.memory.tensor()?;
        let keep = tensor.storage.keeper();
        keep.region().shared_file()?;
        let connection = self.links.connection(via)?;
        let start = match source.is_on_device() {
            true => connection.shares_memory().then_some(0)?,
            false => connection
                .map(source)
                .map(|_| (source.len() / 2).next_multiple_of(CACHE_LINE))?,
        };
        let half = tensor.storage.span().part(start, source.len() - start)?;
        // SAFETY: `keep` holds the tensor's memory, and the receiver's own transfer stops at `start`.
        let (_, lease) = unsafe { self.lend(via, half, Terms::write(id, keep)) }?;
        self.links
            .send(via, &Message::Help { op: sender, lease }, &[]);
        Some(lease.len())
    }

    pub(super) fn help(&mut self, via: Id, id: Id, lease: Lease) {
        let op = self.running(id).filter(|op| {
            matches!(op.kind, Kind::Send { .. }) && op.via == Some(via) && op.lease.is_none()
        });
        let Some((start, op)) =
            op.and_then(|op| Some((op.memory.len().checked_sub(lease.len())?, op)))
        else {
            return self.links.release(Some(via), Some(lease), false);
        };
        op.lease = Some(lease);
        let transfer = Transfer::write(
            id.token(),
            &lease,
            op.span(),
            &[Piece::new(start, 0, lease.len())],
        );
        self.start_transfer(id, transfer);
    }

    pub(super) fn recv_ended(&mut self, id: Id, verdict: &Result<(), ErrorKind>) {
        let Some(op) = self.ops.get(id) else { return };
        match (&op.kind, op.via) {
            // After a lent tensor has arrived, the release says so.
            (Kind::Recv { sender: Some(_) }, _) if verdict.is_ok() && op.lease.is_some() => {}
            (
                &Kind::Recv {
                    sender: Some(sender),
                },
                Some(via),
            ) => self.links.answer(via, sender, verdict),
            _ => {
                match (op.route(), &op.key) {
                    (Some(route), _) => self.recvs.remove(&route, id),
                    (None, key) => key.as_ref().and_then(|key| self.open_recvs.remove(key, id)),
                };
            }
        }
    }
}
