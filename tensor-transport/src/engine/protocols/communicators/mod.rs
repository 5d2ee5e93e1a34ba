//! The state behind a node's [communicators](crate::communicator). It is handed the connections,
//! and knows of no operation.

mod call_state;
mod gossip;
mod inboxes;
mod inspect;
mod state;

use std::sync::Arc;
use std::time::Instant;

use hashlink::LinkedHashSet;
use slab::Slab;

pub(crate) use self::call_state::CallState;
pub(crate) use self::gossip::{Lateness, RankStatus};
pub(crate) use self::inboxes::Eager;
pub(crate) use self::state::CommunicatorMut;
use self::state::{CommunicatorState, Membership};
use crate::engine::resources::Resources;
use crate::engine::{Id, Map, earliest};
use crate::journal::Journal;
use crate::{ErrorKind, Peer};

/// How many ended communicators are remembered, so that a rank that is late hears of the end at
/// once, and its messages are dropped. One that is later still waits for its timeout.
const REMEMBERED: usize = 256;

/// Where a communicator's state is. That stays for as long as its handle does.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Slot(usize);

#[derive(Default)]
pub(crate) struct Communicators {
    states: Slab<CommunicatorState>,
    slots: Map<u64, Slot>,
    /// Those that nobody here has a use for, oldest first.
    ended: LinkedHashSet<Slot>,
    flushing: Vec<Slot>,
    has_gossip: bool,
    next_wake: Option<Instant>,
}

impl Communicators {
    #[inline]
    pub fn get<'a>(&'a mut self, slot: Slot, res: &'a mut Resources) -> CommunicatorMut<'a> {
        let (state, next_wake) = (&mut self.states[slot.0], &mut self.next_wake);
        CommunicatorMut {
            state,
            res,
            next_wake,
        }
    }

    /// The state is made by whichever comes first: the opening, or another rank's first message.
    fn slot_of(&mut self, id: u64) -> Slot {
        let new = || CommunicatorState {
            id,
            ..CommunicatorState::default()
        };
        *(self.slots.entry(id)).or_insert_with(|| Slot(self.states.insert(new())))
    }

    pub fn open(
        &mut self,
        id: u64,
        members: &Arc<[Peer]>,
        rank: usize,
        res: &mut Resources,
    ) -> Result<(Slot, Arc<CallState>), ErrorKind> {
        let slot = self.slot_of(id);
        let state = &mut self.states[slot.0];
        if state.membership != Membership::Unopened {
            let (what, name) = ("communicator", id.to_string());
            return Err(ErrorKind::Duplicate { what, name });
        }
        res.links.number_peers(members);
        (state.membership, state.members, state.rank) = (Membership::Open, members.clone(), rank);
        state.inboxes.order_by_rank(members, res);
        state.send_final_message(res);
        Ok((slot, state.calls.clone()))
    }

    /// The engine reads it for whoever asks, until this rank leaves.
    pub fn keep_journal(&mut self, slot: Slot, journal: Arc<Journal>) {
        self.states[slot.0].journal = Some(journal);
    }

    /// Tells the other ranks. With `is_dropped`, the slot must not be used again.
    pub fn leave(&mut self, slot: Slot, is_dropped: bool, res: &mut Resources) {
        let state = &mut self.states[slot.0];
        state.membership = if is_dropped {
            Membership::Dropped
        } else {
            Membership::Left
        };
        (state.journal, state.listing) = (None, None);
        state.inboxes.shut(res);
        state.unflushed.clear();
        state.send_final_message(res);
        state.wake(res);
        self.flushing.retain(|&it| it != slot);
        self.list_if_disused(slot);
    }

    /// Makes it the newest of the ended ones, and forgets the oldest.
    fn list_if_disused(&mut self, slot: Slot) {
        if self.states[slot.0].is_disused() {
            self.ended.insert(slot);
        }
        if self.ended.len() > REMEMBERED
            && let Some(Slot(oldest)) = self.ended.pop_front()
            && self.states[oldest].is_disused()
        {
            self.slots.remove(&self.states.remove(oldest).id);
        }
    }

    pub fn eager_arrived(&mut self, id: u64, from: Peer, message: Eager, res: &mut Resources) {
        let slot = self.slot_of(id);
        self.get(slot, res).arrived(from, message);
    }

    pub fn poison_arrived(
        &mut self,
        id: u64,
        culprit: Option<usize>,
        reason: &str,
        res: &mut Resources,
    ) {
        let slot = self.slot_of(id);
        self.get(slot, res).poison(culprit, reason, true);
        self.list_if_disused(slot);
    }

    pub fn conclusion_arrived(&mut self, id: u64, bytes: &[u8], res: &mut Resources) {
        let slot = self.slot_of(id);
        self.get(slot, res).conclude(bytes);
        self.list_if_disused(slot);
    }

    pub fn statuses_arrived(&mut self, id: u64, statuses: Vec<RankStatus>, res: &mut Resources) {
        if let Some(&slot) = self.slots.get(&id) {
            self.has_gossip |= self.get(slot, res).statuses_arrived(statuses);
        }
    }

    pub fn member_left(&mut self, id: u64, member: Peer, res: &mut Resources) {
        let slot = self.slot_of(id);
        let state = &mut self.states[slot.0];
        if let Some(inbox) = state.inboxes.find_or_add(member) {
            inbox.lost.get_or_insert_with(|| ErrorKind::Left.into());
            state.calls.note_lost_member();
            state.wake(res);
            self.list_if_disused(slot);
        }
    }

    pub fn member_lost(&mut self, member: Peer, why: &ErrorKind) {
        for (_, state) in &mut self.states {
            if let Some(inbox) = state.inboxes.find(member) {
                inbox.lost.get_or_insert_with(|| why.clone().into());
                state.calls.note_lost_member();
            }
        }
    }

    /// Tells a peer that has just connected what it has missed.
    pub fn repeat_final_messages(&self, via: Id, peer: Peer, res: &mut Resources) {
        for (_, state) in &self.states {
            if let Some(message) = state.final_message()
                && state.members.contains(&peer)
            {
                res.links.send(via, &message, &[]);
            }
        }
    }

    pub fn wake(&mut self, id: u64, res: &mut Resources) {
        if let Some(slot) = self.slots.get(&id) {
            self.states[slot.0].wake(res);
        }
    }

    pub fn wake_all(&mut self, res: &mut Resources) {
        self.states.iter_mut().for_each(|(_, it)| it.wake(res));
    }

    /// Wakes the futures whose time has come, and says whether it was time to look.
    #[inline]
    pub fn wake_due(&mut self, res: &mut Resources) -> bool {
        if self.next_wake.take_if(|at| *at <= res.now).is_none() {
            return false;
        }
        for (_, state) in &mut self.states {
            match state.waiters.iter().filter_map(|&(_, due)| due).min() {
                Some(due) if due <= res.now => state.wake(res),
                due => self.next_wake = earliest([self.next_wake, due]),
            }
        }
        true
    }

    /// When they next need a thread, if the engine's next service is at `next_service`.
    pub fn next_timer(&self, next_service: Instant) -> Option<Instant> {
        earliest([self.next_wake, self.has_gossip.then_some(next_service)])
    }

    /// It is left to a service, so that one message carries many statuses.
    pub fn spread_gossip(&mut self, res: &mut Resources) {
        if std::mem::take(&mut self.has_gossip) {
            for slot in Vec::from_iter(self.states.iter().map(|(slot, _)| Slot(slot))) {
                self.get(slot, res).spread_statuses();
            }
        }
    }

    /// Makes it an event when the links have taken all that has been sent to the ranks so far.
    pub fn begin_flush(&mut self, slot: Slot, res: &Resources) {
        let state = &mut self.states[slot.0];
        let is_member = |peer| state.members.iter().any(|it| it.incarnation == peer);
        state.unflushed = res.links.flush_marks(is_member);
        (self.flushing).extend((!state.unflushed.is_empty()).then_some(slot));
    }

    /// Says whether any flush has ended.
    #[inline]
    pub fn finish_flushes(&mut self, res: &mut Resources) -> bool {
        let count = self.flushing.len();
        if count > 0 {
            self.flushing
                .retain(|slot| !self.states[slot.0].finish_flush(res));
        }
        self.flushing.len() < count
    }
}

#[cfg(test)]
mod tests {
    use mr_registry::Pool;

    use super::*;
    use crate::engine::Watch;
    use crate::engine::message::Payload;

    fn peer(number: u8) -> Peer {
        postcard::from_bytes(&[number, 0]).unwrap()
    }

    #[test]
    fn ended_communicators_are_forgotten_and_those_in_use_are_not() {
        let (own, other) = (peer(1), peer(2));
        let res = &mut Resources::new(own, Pool::new(), Watch::new().unwrap(), Instant::now());
        let (mut all, members) = (Communicators::default(), Arc::from([own, other]));
        let (in_use, yet_to_open) = (u64::MAX, u64::MAX - 1);
        all.member_left(in_use, other, res);
        let (in_use, _) = all.open(in_use, &members, 0, res).unwrap();
        let message = Eager {
            via: Id::from_token(0),
            tag: 0,
            lease: None,
            payload: Payload::default(),
        };
        all.eager_arrived(yet_to_open, other, message, res);
        all.member_left(yet_to_open, other, res);

        let ids = 0..10 * REMEMBERED as u64;
        for id in ids.clone() {
            let (slot, _) = all.open(id, &members, 0, res).unwrap();
            all.leave(slot, true, res);
        }
        assert_eq!(all.states.len(), REMEMBERED + 2);
        ids.for_each(|id| all.member_left(id, other, res));
        assert_eq!(
            (all.states.len(), all.slots.len()),
            (REMEMBERED + 2, REMEMBERED + 2)
        );

        assert!(matches!(
            all.get(in_use, res).reach(1),
            Err(ErrorKind::Left)
        ));
        let (opened, _) = all.open(yet_to_open, &members, 0, res).unwrap();
        assert!(all.get(opened, res).recv(1, 0, &mut |_| ()));
    }
}
