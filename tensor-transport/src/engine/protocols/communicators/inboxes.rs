//! The eager messages and leases that have come from each rank, until they are received.

use std::collections::VecDeque;

use cm_endpoint::{Incarnation, Lease};

use crate::engine::message::Payload;
use crate::engine::resources::Resources;
use crate::engine::{Id, Map};
use crate::{ErrorKind, Peer};

pub(crate) struct Eager {
    pub via: Id,
    pub tag: u64,
    pub lease: Option<Lease>,
    pub payload: Payload,
}

impl Eager {
    pub(super) fn give_lease_back(&self, res: &mut Resources) {
        res.links.release(Some(self.via), self.lease, false);
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    pub messages: VecDeque<Eager>,
    /// The connection to the rank, once it has been looked up.
    pub via: Option<Id>,
    /// Why no more will come. It is for good, since messages may have been lost.
    pub lost: Option<Box<ErrorKind>>,
}

impl Inbox {
    /// The oldest with this tag, among those with a lease or those without.
    #[inline]
    pub fn pop(&mut self, tag: u64, has_lease: bool) -> Option<Eager> {
        let is_wanted = |it: &Eager| it.tag == tag && it.lease.is_some() == has_lease;
        match self.messages.iter().position(is_wanted)? {
            0 => self.messages.pop_front(),
            index => self.messages.remove(index),
        }
    }
}

/// By rank once the ranks are known here. Until then, whoever sends something gets one.
#[derive(Default)]
pub(super) struct Inboxes {
    list: Vec<Inbox>,
    places: Map<Incarnation, usize>,
    is_closed_to_others: bool,
}

impl Inboxes {
    pub fn order_by_rank(&mut self, members: &[Peer], res: &mut Resources) {
        let mut early = std::mem::take(self);
        for (rank, &member) in members.iter().enumerate() {
            self.places.entry(member.incarnation).or_insert(rank);
            (self.list).push(early.find(member).map(std::mem::take).unwrap_or_default());
        }
        self.is_closed_to_others = true;
        early.shut(res);
    }

    /// Drops the messages that are waiting and those that come later, and gives their leases back.
    pub fn shut(&mut self, res: &mut Resources) {
        self.give_leases_back(res);
        *self = Self::default();
        self.is_closed_to_others = true;
    }

    pub fn give_leases_back(&mut self, res: &mut Resources) {
        for inbox in &mut self.list {
            inbox.messages.iter().for_each(|it| it.give_lease_back(res));
            inbox.messages.retain(|it| it.lease.is_none());
        }
    }

    /// `None` once they are shut.
    #[inline]
    pub fn of_rank(&mut self, rank: usize) -> Option<&mut Inbox> {
        self.list.get_mut(rank)
    }

    pub fn find(&mut self, peer: Peer) -> Option<&mut Inbox> {
        self.list.get_mut(*self.places.get(&peer.incarnation)?)
    }

    pub fn find_or_add(&mut self, peer: Peer) -> Option<&mut Inbox> {
        if !self.is_closed_to_others && !self.places.contains_key(&peer.incarnation) {
            self.places.insert(peer.incarnation, self.list.len());
            self.list.push(Inbox::default());
        }
        self.find(peer)
    }

    pub fn has_lost(&self, rank: usize) -> bool {
        self.loss_of(rank).is_some()
    }

    pub fn loss_of(&self, rank: usize) -> Option<&ErrorKind> {
        self.list.get(rank)?.lost.as_deref()
    }

    pub fn are_empty(&self) -> bool {
        self.list.iter().all(|inbox| inbox.messages.is_empty())
    }
}
