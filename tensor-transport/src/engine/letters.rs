//! The mailboxes behind communicators.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use cm_endpoint::{Incarnation, Lease, Rights, Span};

use super::loans::{Keep, Terms};
use super::message::{Message, printable};
use super::roll_call::{Poison, Roll};
use super::{Engine, FlushMarks, Id, Kind, Map, Op, Pass, Payload, Signals, Status, earliest};
use crate::{Error, ErrorKind, Peer};

/// How many ended communicators are remembered, so that a member who is late hears of the end at once,
/// and its letters are dropped. One who is later still waits for its timeout.
const REMEMBERED_CHANNELS: usize = 256;

/// It is made by whichever comes first: the communicator's opening, or a member's first letter.
#[derive(Default)]
pub(super) struct Mailbox {
    /// Empty until the communicator is opened here.
    pub members: Arc<[Peer]>,
    pub rank: usize,
    pub status: Arc<Status>,
    pub roll: Roll,
    inboxes: Map<Incarnation, Inbox>,
    /// Each is woken at the next event, or at its time.
    waiters: Vec<(Waker, Option<Instant>)>,
    unflushed: FlushMarks,
    /// Whether any inbox has an end. Until then, a letter that leaves need not look.
    has_lost_member: bool,
    /// Nobody here will take another letter.
    shut: bool,
    left: bool,
}

#[derive(Default)]
struct Inbox {
    letters: VecDeque<Delivered>,
    /// Why no more will come. It is for good, since letters may have been lost.
    gone: Option<ErrorKind>,
}

struct Delivered {
    via: Id,
    tag: u64,
    lease: Option<Lease>,
    payload: Payload,
}

impl Mailbox {
    pub fn wake(&mut self, signals: &mut Signals) {
        self.waiters
            .drain(..)
            .for_each(|(waker, _)| signals.wake(waker));
    }

    /// One that has not been opened may yet be, so it must keep its letters.
    fn is_disused(&self) -> bool {
        let is_blank = || self.inboxes.values().all(|inbox| inbox.letters.is_empty());
        self.left || self.members.is_empty() && is_blank()
    }

    pub fn has_lost(&self, member: Peer) -> bool {
        (self.inboxes.get(&member.incarnation)).is_some_and(|inbox| inbox.gone.is_some())
    }

    fn lose(&mut self, member: Peer, why: &ErrorKind) {
        self.has_lost_member = true;
        let inbox = self.inboxes.entry(member.incarnation).or_default();
        inbox.gone.get_or_insert_with(|| why.clone());
    }

    /// What a member that connects now has missed.
    fn news(&self, communicator: u64) -> Option<Message<'_>> {
        match self.status.poison() {
            Some(Poison {
                culprit,
                reason,
                spreads: true,
            }) => Some(Message::Poison {
                communicator,
                culprit: *culprit,
                reason,
            }),
            _ => self.left.then_some(Message::Leave { communicator }),
        }
    }
}

fn plain_letter(communicator: u64, tag: u64) -> Message<'static> {
    Message::Letter {
        communicator,
        tag,
        lease: None,
    }
}

impl Engine {
    pub fn open_communicator(
        &mut self,
        communicator: u64,
        members: Arc<[Peer]>,
    ) -> Result<Arc<Status>, ErrorKind> {
        let mailbox = self.mailboxes.entry(communicator).or_default();
        if !mailbox.members.is_empty() {
            return Err(ErrorKind::Duplicate {
                what: "communicator",
                name: communicator.to_string(),
            });
        }
        if self.job.is_empty() {
            self.job = members.clone();
        }
        mailbox.rank = members.iter().position(|&it| it == self.own).unwrap_or(0);
        mailbox.members = members;
        let status = mailbox.status.clone();
        self.tell_members(communicator);
        Ok(status)
    }

    pub fn rank_in_job(&self, peer: Peer) -> Option<usize> {
        self.job.iter().position(|&member| member == peer)
    }

    /// Adds the peer's rank to an error, if the node is in a job with it.
    pub fn with_ranks(&self, error: Error) -> Error {
        let rank = error.peer().and_then(|peer| self.rank_in_job(peer));
        error.in_job(rank)
    }

    pub fn leave_communicator(&mut self, communicator: u64) {
        self.mailboxes.entry(communicator).or_default().left = true;
        self.shut_communicator(communicator);
        self.tell_members(communicator);
        self.list_if_disused(communicator);
    }

    /// Makes the communicator the newest of the ended ones, and forgets the oldest.
    fn list_if_disused(&mut self, communicator: u64) {
        if self
            .mailboxes
            .get(&communicator)
            .is_some_and(Mailbox::is_disused)
        {
            self.ended_communicators.insert(communicator);
        }
        if self.ended_communicators.len() > REMEMBERED_CHANNELS
            && let Some(oldest) = self.ended_communicators.pop_front()
            && self.mailboxes.get(&oldest).is_some_and(Mailbox::is_disused)
        {
            self.communicator_changed(oldest);
            self.mailboxes.remove(&oldest);
        }
    }

    /// Drops the letters that are waiting and those that come later, and gives their leases back.
    pub fn shut_communicator(&mut self, communicator: u64) {
        let mailbox = self.mailboxes.entry(communicator).or_default();
        mailbox.shut = true;
        for letter in std::mem::take(&mut mailbox.inboxes)
            .into_values()
            .flat_map(|inbox| inbox.letters)
        {
            self.links.release(Some(letter.via), letter.lease, false);
        }
    }

    /// Every member passes poison on, since not every pair of members is connected.
    pub fn poison(
        &mut self,
        communicator: u64,
        culprit: Option<usize>,
        reason: &str,
        spreads: bool,
    ) {
        let mailbox = self.mailboxes.entry(communicator).or_default();
        if !mailbox.status.is_poisoned() {
            mailbox.status.poison.get_or_init(|| Poison {
                culprit,
                reason: printable(reason).into(),
                spreads,
            });
            // Their owners keep their tensors until they have them back, and this member may be late.
            for inbox in mailbox.inboxes.values_mut() {
                inbox.letters.retain(|letter| {
                    self.links.release(Some(letter.via), letter.lease, false);
                    letter.lease.is_none()
                });
            }
            self.tell_members(communicator);
            self.list_if_disused(communicator);
            self.communicator_changed(communicator);
        }
    }

    fn tell_members(&mut self, communicator: u64) {
        let Some(mailbox) = self.mailboxes.get(&communicator) else {
            return;
        };
        let Some(news) = mailbox.news(communicator) else {
            return;
        };
        for &member in mailbox.members.iter() {
            if let Some(via) = self.links.established(member) {
                self.links.send(via, &news, &[]);
            }
        }
    }

    pub(super) fn repeat_communicator_news(&mut self, via: Id, peer: Peer) {
        for (&communicator, mailbox) in &self.mailboxes {
            if let Some(news) = mailbox
                .news(communicator)
                .filter(|_| mailbox.members.contains(&peer))
            {
                self.links.send(via, &news, &[]);
            }
        }
    }

    pub(super) fn member_left(&mut self, member: Peer, communicator: u64) {
        let mailbox = self.mailboxes.entry(communicator).or_default();
        if !mailbox.shut {
            mailbox.lose(member, &ErrorKind::Left);
            self.list_if_disused(communicator);
            self.communicator_changed(communicator);
        }
    }

    pub(super) fn member_lost(&mut self, member: Peer, kind: &ErrorKind) {
        for mailbox in self.mailboxes.values_mut().filter(|mailbox| !mailbox.shut) {
            if mailbox.members.contains(&member)
                || mailbox.inboxes.contains_key(&member.incarnation)
            {
                mailbox.lose(member, kind);
            }
        }
    }

    pub(super) fn letter_arrived(
        &mut self,
        via: Id,
        from: Peer,
        communicator: u64,
        tag: u64,
        lease: Option<Lease>,
        payload: Payload,
    ) {
        let mailbox = self.mailboxes.entry(communicator).or_default();
        let is_wanted = !(mailbox.shut || mailbox.status.is_poisoned() && lease.is_some());
        match is_wanted.then(|| mailbox.inboxes.entry(from.incarnation).or_default()) {
            Some(inbox) if inbox.gone.is_none() => inbox.letters.push_back(Delivered {
                via,
                tag,
                lease,
                payload,
            }),
            _ => self.links.release(Some(via), lease, false),
        }
        mailbox.wake(&mut self.signals);
    }

    /// The link to a member, or `None` while it is being made.
    #[inline]
    pub fn reach_member(
        &mut self,
        communicator: u64,
        member: Peer,
    ) -> Result<Option<Id>, ErrorKind> {
        self.check_welcome(Some(member), None)?;
        let mailbox = self
            .mailboxes
            .get(&communicator)
            .filter(|it| it.has_lost_member);
        let inbox = mailbox.and_then(|it| it.inboxes.get(&member.incarnation));
        if let Some(gone) = inbox.and_then(|inbox| inbox.gone.as_ref()) {
            return Err(gone.clone());
        }
        match self.links.established(member) {
            None => self.link_to(member).map(|_| None),
            connected => Ok(connected),
        }
    }

    /// The longest message that the link to `member` takes, if it is connected.
    pub fn message_limit(&mut self, member: Peer) -> Option<usize> {
        let via = self.links.established(member)?;
        Some(self.links.connection(via)?.message_limit())
    }

    /// Returns whether the link has taken it.
    pub fn post_letter(&mut self, via: Id, communicator: u64, tag: u64, parts: [&[u8]; 2]) -> bool {
        self.links
            .send_parts(via, &plain_letter(communicator, tag), parts);
        self.links.connection(via).is_none_or(|it| it.is_flushed())
    }

    /// Starts an operation that lends `span`, and ends when the member releases it.
    ///
    /// # Safety
    /// As [`Communicator::expose`](crate::communicator::Communicator::expose).
    pub unsafe fn post_lease(
        &mut self,
        via: Id,
        (communicator, call): (u64, u64),
        tag: u64,
        span: Span,
        rights: Rights,
        keep: Option<Keep>,
    ) -> (Id, Option<Lease>) {
        let peer = self.links.peer(via);
        let id = self.enrol(|place| {
            let op = place.insert(Op::new("expose", Kind::Lend, None));
            (op.peer, op.via, op.communicator) = (peer, Some(via), Some(communicator));
        });
        // SAFETY: passed on to the caller, whose loan ends with the operation.
        let lent = unsafe {
            self.lend(
                via,
                span,
                Terms {
                    op: Some(id),
                    rights,
                    keep,
                    lasting: false,
                },
            )
        };
        if let Some(loan) = lent.and_then(|(loan, _)| self.loans.get_mut(loan)) {
            loan.call = Some((communicator, call));
        }
        self.links.send(
            via,
            &Message::Letter {
                communicator,
                tag,
                lease: lent.map(|(_, lease)| lease),
            },
            &[],
        );
        (id, lent.map(|(_, lease)| lease))
    }

    fn next_letter(
        &mut self,
        communicator: u64,
        member: Peer,
        tag: u64,
        lent: bool,
    ) -> Option<Delivered> {
        let inboxes = &mut self.mailboxes.get_mut(&communicator)?.inboxes;
        let letters = &mut inboxes.get_mut(&member.incarnation)?.letters;
        let is_wanted = |it: &Delivered| it.tag == tag && it.lease.is_some() == lent;
        match letters.iter().position(is_wanted)? {
            0 => letters.pop_front(),
            index => letters.remove(index),
        }
    }

    /// Shows `read` the member's next letter, and says whether there was one. If none is waiting, it
    /// looks at the member's connection up to `looks` times, and spares a letter that comes the copy.
    pub fn take_letter(
        &mut self,
        (communicator, member, tag): (u64, Peer, u64),
        looks: usize,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<bool, ErrorKind> {
        if let Some(Delivered { payload, .. }) = self.next_letter(communicator, member, tag, false)
        {
            read(payload.bytes());
            self.spares.put(payload.message);
            return Ok(true);
        }
        // Only a connection shows that the member is still there.
        let Some(via) = self
            .reach_member(communicator, member)?
            .filter(|_| looks > 0)
        else {
            return Ok(false);
        };
        let mut room = [0; 32];
        let head = postcard::to_slice(&plain_letter(communicator, tag), &mut room);
        let (head, mut is_caught) = (&*head.expect("two numbers fit"), false);
        let mut catch = |message: &[u8]| {
            let letter = message.strip_prefix(head).filter(|_| !is_caught);
            is_caught |= letter.is_some();
            letter.map(&mut *read).is_some()
        };
        for _ in 0..looks {
            if self.drive_catching(via, Pass::Progress, &mut catch) {
                break;
            }
            std::hint::spin_loop();
        }
        match is_caught {
            true => Ok(true),
            false => self.take_letter((communicator, member, tag), 0, read),
        }
    }

    /// Opens a window on the member's next lease.
    pub fn take_lease(
        &mut self,
        communicator: u64,
        member: Peer,
        tag: u64,
    ) -> Result<Option<(Id, Lease)>, ErrorKind> {
        let Some(Delivered {
            via,
            lease: Some(lease),
            payload,
            ..
        }) = self.next_letter(communicator, member, tag, true)
        else {
            return self.reach_member(communicator, member).map(|_| None);
        };
        self.spares.put(payload.message);
        if !self.links.is_connected(via) {
            self.reach_member(communicator, member)?;
            return Err(ErrorKind::LeaseEnded);
        }
        Ok(Some((
            self.windows.open_on_communicator(via, communicator, lease),
            lease,
        )))
    }

    /// Has `waker` woken at the communicator's next event, or at `due`.
    pub fn wake_on_event(&mut self, communicator: u64, waker: &Waker, due: Option<Instant>) {
        let waiters = &mut self.mailboxes.entry(communicator).or_default().waiters;
        match waiters.iter_mut().find(|(it, _)| it.will_wake(waker)) {
            Some((_, time)) => *time = earliest([*time, due]),
            None => waiters.push((self.signals.keep(waker), due)),
        }
        self.next_wake = earliest([self.next_wake, due]);
    }

    /// Wakes the futures whose time has come, and says whether it was time to look.
    pub(super) fn wake_due(&mut self, now: Instant) -> bool {
        if self.next_wake.take_if(|at| *at <= now).is_none() {
            return false;
        }
        for mailbox in self.mailboxes.values_mut() {
            match mailbox.waiters.iter().filter_map(|&(_, due)| due).min() {
                Some(due) if due <= now => mailbox.wake(&mut self.signals),
                due => self.next_wake = earliest([self.next_wake, due]),
            }
        }
        true
    }

    /// Makes it an event when the links have taken all that has been sent to the members so far.
    pub fn begin_flush(&mut self, communicator: u64) {
        if let Some(Mailbox {
            members, unflushed, ..
        }) = self.mailboxes.get_mut(&communicator)
        {
            *unflushed =
                (self.links).flush_marks(|peer| members.iter().any(|it| it.incarnation == peer));
            self.flushing
                .extend((!unflushed.is_empty()).then_some(communicator));
        }
    }

    pub fn unflushed_rank(&self, communicator: u64) -> Option<usize> {
        let mailbox = self.mailboxes.get(&communicator)?;
        let peer = mailbox
            .unflushed
            .iter()
            .find_map(|&(via, _)| self.links.peer(via))?;
        mailbox.members.iter().position(|&it| it == peer)
    }

    /// Says whether any flush has ended.
    pub(super) fn finish_flushes(&mut self) -> bool {
        let count = self.flushing.len();
        self.flushing.retain(|communicator| {
            self.mailboxes.get_mut(communicator).is_some_and(|mailbox| {
                mailbox.unflushed.retain(|&mut (via, mark)| {
                    (self.links.connection(via)).is_some_and(|it| !it.is_flushed_to(mark))
                });
                if mailbox.unflushed.is_empty() {
                    mailbox.wake(&mut self.signals);
                }
                !mailbox.unflushed.is_empty()
            })
        });
        self.flushing.len() < count
    }
}

#[cfg(test)]
mod tests {
    use mr_registry::Pool;

    use super::*;
    use crate::engine::Watch;

    fn peer(number: u8) -> Peer {
        postcard::from_bytes(&[number, 0]).unwrap()
    }

    #[test]
    fn ended_communicators_are_forgotten_and_those_in_use_are_not() {
        let (own, other) = (peer(1), peer(2));
        let (pool, watch) = (Pool::new(), Watch::new().unwrap());
        let mut engine = Engine::new(own, pool, watch, Instant::now());
        let members = Arc::<[Peer]>::from([own, other]);
        let (in_use, yet_to_open) = (u64::MAX, u64::MAX - 1);
        engine.member_left(other, in_use);
        engine.open_communicator(in_use, members.clone()).unwrap();
        let via = Id::from_token(0);
        engine.letter_arrived(via, other, yet_to_open, 0, None, Payload::default());
        engine.member_left(other, yet_to_open);

        let communicators = 0..10 * REMEMBERED_CHANNELS as u64;
        for communicator in communicators.clone() {
            engine
                .open_communicator(communicator, members.clone())
                .unwrap();
            engine.leave_communicator(communicator);
        }
        assert_eq!(engine.mailboxes.len(), REMEMBERED_CHANNELS + 2);
        communicators.for_each(|communicator| engine.member_left(other, communicator));
        assert_eq!(engine.mailboxes.len(), REMEMBERED_CHANNELS + 2);

        let reached = engine.reach_member(in_use, other);
        assert!(matches!(reached, Err(ErrorKind::Left)));
        let taken = engine.take_letter((yet_to_open, other, 0), 0, &mut |_| ());
        assert!(matches!(taken, Ok(true)));
    }
}
