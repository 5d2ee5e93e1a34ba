//! One communicator: its messages, its failure, and the futures that wait on it.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use cm_endpoint::Lease;

use super::call_state::{CallState, Poison};
use super::gossip::Gossip;
use super::inboxes::{Eager, Inbox, Inboxes};
use super::inspect::Listing;
use crate::engine::message::{Message, printable};
use crate::engine::resources::{FlushMarks, Resources};
use crate::engine::{Id, earliest};
use crate::journal::Journal;
use crate::{ErrorKind, Peer};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Membership {
    /// Another rank has been heard from, and this one has yet to open it.
    #[default]
    Unopened,
    Open,
    Left,
    /// It has been left, and has no handle any more.
    Dropped,
}

#[derive(Default)]
pub(super) struct CommunicatorState {
    pub id: u64,
    pub membership: Membership,
    /// Empty until it is opened.
    pub members: Arc<[Peer]>,
    pub rank: usize,
    pub calls: Arc<CallState>,
    pub journal: Option<Arc<Journal>>,
    pub listing: Option<Listing>,
    pub inboxes: Inboxes,
    pub gossip: Gossip,
    /// Each is woken at the next event, or at its time.
    pub waiters: Vec<(Waker, Option<Instant>)>,
    pub unflushed: FlushMarks,
    pub conclusion: Option<Arc<[u8]>>,
}

impl CommunicatorState {
    /// One that has not been opened may yet be, so it must keep its messages.
    pub fn is_disused(&self) -> bool {
        match self.membership {
            Membership::Unopened => self.inboxes.are_empty(),
            Membership::Open | Membership::Left => false,
            Membership::Dropped => true,
        }
    }

    pub fn wake(&mut self, res: &mut Resources) {
        (self.waiters.drain(..)).for_each(|(waker, _)| res.signals.wake(waker));
    }

    /// What a rank that connects now has missed.
    pub fn final_message(&self) -> Option<Message<'_>> {
        let communicator = self.id;
        if let Some(bytes) = &self.conclusion {
            return Some(Message::Conclusion(communicator, bytes));
        }
        match self.calls.poison() {
            Some(poison) if poison.spreads => Some(Message::Poison {
                communicator,
                culprit: poison.culprit,
                reason: &poison.reason,
            }),
            _ => matches!(self.membership, Membership::Left | Membership::Dropped)
                .then_some(Message::Leave(communicator)),
        }
    }

    /// Those that are connected.
    pub fn tell_others(&self, message: &Message<'_>, res: &mut Resources) {
        for &member in self.members.iter().filter(|&&it| it != res.own) {
            (res.links.established(member)).inspect(|&via| res.links.send(via, message, &[]));
        }
    }

    pub fn send_final_message(&self, res: &mut Resources) {
        self.final_message().inspect(|it| self.tell_others(it, res));
    }

    /// Says whether the flush has ended.
    pub fn finish_flush(&mut self, res: &mut Resources) -> bool {
        self.unflushed.retain(|&mut (via, mark)| {
            (res.links.connection(via)).is_some_and(|it| !it.is_flushed_to(mark))
        });
        if self.unflushed.is_empty() {
            self.wake(res);
        }
        self.unflushed.is_empty()
    }

    /// The inboxes are shut only after a failure.
    #[inline]
    fn inbox(&mut self, rank: usize) -> Result<&mut Inbox, ErrorKind> {
        self.inboxes.of_rank(rank).ok_or_else(|| {
            let reason = self.calls.poison().map(|it| it.reason.clone());
            reason.map_or(ErrorKind::Left, ErrorKind::Poisoned)
        })
    }
}

/// A communicator, with the resources that its calls need.
pub(crate) struct CommunicatorMut<'a> {
    pub(super) state: &'a mut CommunicatorState,
    pub(super) res: &'a mut Resources,
    /// No future of any communicator is due before this.
    pub(super) next_wake: &'a mut Option<Instant>,
}

impl CommunicatorMut<'_> {
    /// The connection to a rank, or `None` while it is being made.
    #[inline]
    pub fn reach(&mut self, rank: usize) -> Result<Option<Id>, ErrorKind> {
        let member = self.state.members[rank];
        self.res.aborts.check(Some(member), None)?;
        let inbox = self.state.inbox(rank)?;
        match (&inbox.lost, inbox.via) {
            (Some(why), _) => return Err((**why).clone()),
            (None, Some(_)) => {}
            (None, None) => {
                let via = self.res.links.reach(member)?;
                inbox.via = self.res.links.is_connected(via).then_some(via);
            }
        }
        Ok(inbox.via)
    }

    /// A member that is gone, and why. One that has left may only have given up on one that died.
    pub fn loss(&mut self) -> Option<(usize, ErrorKind)> {
        let inboxes = &mut self.state.inboxes;
        let lost = |rank| Some((rank, (**inboxes.of_rank(rank)?.lost.as_ref()?).clone()));
        let losses = (0..self.state.members.len()).filter_map(lost);
        losses.min_by_key(|(_, why)| matches!(why, ErrorKind::Left))
    }

    /// What precedes the payload of a message with this tag.
    #[inline]
    pub fn header(&self, tag: u64, lease: Option<Lease>) -> Message<'static> {
        let communicator = self.state.id;
        Message::Eager {
            communicator,
            tag,
            lease,
        }
    }

    #[inline]
    pub fn send(&mut self, via: Id, tag: u64, lease: Option<Lease>, parts: [&[u8]; 2]) {
        let header = self.header(tag, lease);
        self.res.links.try_send(via, &header, parts);
        if (self.res.links.connection(via)).is_some_and(|it| !it.is_flushed()) {
            self.state.calls.note_needs_flush();
        }
    }

    pub fn set_cork(&mut self, rank: usize, is_corked: bool) {
        let via = self.state.inboxes.of_rank(rank).and_then(|it| it.via);
        if let Some(connection) = via.and_then(|via| self.res.links.connection(via)) {
            connection.set_cork(is_corked);
        }
    }

    /// Shows `read` the rank's next message if one is waiting, and says whether one was.
    #[inline]
    pub fn recv(&mut self, rank: usize, tag: u64, read: &mut dyn FnMut(&[u8])) -> bool {
        let message = (self.state.inboxes.of_rank(rank)).and_then(|it| it.pop(tag, false));
        message.is_some_and(|message| {
            read(message.payload.bytes());
            message.payload.recycle(self.res);
            true
        })
    }

    /// Opens a window on the rank's next lease.
    pub fn attach(&mut self, rank: usize, tag: u64) -> Result<Option<(Id, Lease)>, ErrorKind> {
        let Some(message) = self.state.inbox(rank)?.pop(tag, true) else {
            return self.reach(rank).map(|_| None);
        };
        let (via, lease) = (message.via, message.lease.ok_or(ErrorKind::LeaseEnded)?);
        message.payload.recycle(self.res);
        if !self.res.links.is_connected(via) {
            self.reach(rank)?;
            return Err(ErrorKind::LeaseEnded);
        }
        let window = (self.res.windows).open_on_communicator(via, self.state.id, lease);
        Ok(Some((window, lease)))
    }

    pub(super) fn arrived(&mut self, from: Peer, message: Eager) {
        let is_wanted = !(self.state.calls.is_poisoned() && message.lease.is_some());
        match self.state.inboxes.find_or_add(from) {
            Some(inbox) if is_wanted && inbox.lost.is_none() => inbox.messages.push_back(message),
            _ => message.give_lease_back(self.res),
        }
        self.state.wake(self.res);
    }

    /// Every rank passes poison on, since not every pair of ranks is connected.
    pub(super) fn poison(&mut self, culprit: Option<usize>, reason: &str, spreads: bool) {
        let reason = printable(reason).into();
        if self.state.calls.set_poison(Poison {
            culprit,
            reason,
            spreads,
        }) {
            // Their owners keep their tensors until they have them back, and this rank may be late.
            self.state.inboxes.give_leases_back(self.res);
            self.state.send_final_message(self.res);
            self.state.wake(self.res);
        }
    }

    /// It spreads as poison does.
    pub fn conclude(&mut self, bytes: &[u8]) {
        if self.state.conclusion.is_none() {
            self.state.conclusion = Some(bytes.into());
            self.state.send_final_message(self.res);
            self.state.wake(self.res);
        }
    }

    pub fn conclusion(&self) -> Option<Arc<[u8]>> {
        self.state.conclusion.clone()
    }

    /// Poisons it, for a rank that will receive no more.
    pub fn fail(&mut self, culprit: Option<usize>, reason: &str, spreads: bool) {
        self.poison(culprit, reason, spreads);
        self.state.inboxes.shut(self.res);
    }

    /// Has `waker` woken at the communicator's next event, or at `due`.
    pub fn wake_on_event(&mut self, waker: &Waker, due: Option<Instant>) {
        let waiters = &mut self.state.waiters;
        match waiters.iter_mut().find(|(it, _)| it.will_wake(waker)) {
            Some((_, time)) => *time = earliest([*time, due]),
            None => waiters.push((self.res.signals.keep(waker), due)),
        }
        *self.next_wake = earliest([*self.next_wake, due]);
    }

    /// A rank whose link has yet to take what the flush waits for.
    pub fn unflushed_rank(&self) -> Option<usize> {
        let peer = (self.state.unflushed.iter()).find_map(|&(via, _)| self.res.links.peer(via))?;
        self.state.members.iter().position(|&it| it == peer)
    }
}
