//! Finding out whom a collective is waiting for.
//!
//! A member that has waited for a while publishes a record of itself at each tick, and so asks all
//! others for theirs. Records spread over the connections that exist, and a node answers for its
//! member whatever the program is doing. They show who is late, and whether anyone still advances.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::message::Message;
use super::{Engine, Id, Map};

/// So many fit in a message on every link.
const RECORDS_PER_MESSAGE: usize = 256;

/// What a member's calls and the engine tell each other without the lock. A count may lose an
/// increment to a race, since it only has to change.
#[derive(Debug, Default)]
pub(crate) struct Status {
    pub(super) poison: OnceLock<Poison>,
    /// Whether something has been sent that a link may have yet to take.
    needs_flush: AtomicBool,
    /// How many calls the member has entered.
    calls: AtomicU64,
    progress: AtomicU64,
    /// `OUTSIDE`, `WORKING`, or `WAITING` plus the rank that was last waited for.
    state: AtomicUsize,
}

/// Why a communicator has failed.
#[derive(Debug)]
pub(crate) struct Poison {
    /// The rank at fault.
    pub culprit: Option<usize>,
    pub reason: Arc<str>,
    pub(super) spreads: bool,
}

const OUTSIDE: usize = 0;
const WORKING: usize = 1;
const WAITING: usize = 2;

#[inline]
fn increment(count: &AtomicU64) {
    count.store(count.load(Relaxed) + 1, Relaxed);
}

impl Status {
    #[inline]
    pub fn poison(&self) -> Option<&Poison> {
        self.poison.get()
    }

    #[inline]
    pub fn is_poisoned(&self) -> bool {
        self.poison().is_some()
    }

    #[inline]
    pub fn note_needs_flush(&self) {
        self.needs_flush.store(true, Relaxed);
    }

    #[inline]
    pub fn take_needs_flush(&self) -> bool {
        self.needs_flush.load(Relaxed) && self.needs_flush.swap(false, Relaxed)
    }

    #[inline]
    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    #[inline]
    pub fn enter(&self) {
        increment(&self.calls);
        self.state.store(WORKING, Relaxed);
    }

    #[inline]
    pub fn leave(&self) {
        self.state.store(OUTSIDE, Relaxed);
    }

    #[inline]
    pub fn progress(&self) -> u64 {
        self.progress.load(Relaxed) + self.calls()
    }

    #[inline]
    pub fn advance(&self) {
        increment(&self.progress);
    }

    #[inline]
    pub fn wait_for(&self, rank: usize) {
        self.state.store(WAITING + rank, Relaxed);
    }

    pub fn awaited(&self) -> Option<usize> {
        self.state.load(Relaxed).checked_sub(WAITING)
    }
}

/// What a member says of itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Record {
    rank: u32,
    sequence: u64,
    calls: u64,
    progress: u64,
    is_in_call: bool,
    /// Whether that call waits for another member.
    is_waiting: bool,
    /// It wants a record of everyone at this interval in microseconds.
    asks: Option<u64>,
    /// It has gone straight to every member, so nobody passes it on.
    reaches_all: bool,
}

/// Why a member holds a call up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lateness {
    Absent,
    Working,
    Silent,
}

/// What one member has heard of the others.
#[derive(Default)]
pub(super) struct Roll {
    records: Map<u32, (Record, Instant)>,
    /// The ranks whose records are yet to be passed on.
    unsent: Vec<u32>,
    /// Since when the member has waited, and how often it has since heard of progress.
    asking_since: Option<Instant>,
    progress_heard: u64,
}

impl Roll {
    fn record_since(&self, rank: usize, since: Instant) -> Option<&Record> {
        let (record, at) = self.records.get(&(rank as u32))?;
        (*at >= since).then_some(record)
    }
}

impl Engine {
    /// A count that changes when this member advances, also in the middle of one long transfer.
    pub fn own_progress(&mut self, communicator: u64) -> u64 {
        let has_moved = self.windows.have_moved(communicator, &self.links);
        let Some(mailbox) = self.mailboxes.get(&communicator) else {
            return 0;
        };
        if has_moved {
            mailbox.status.advance();
        }
        mailbox.status.progress()
    }

    /// Asks every member for its record. Returns a count that changes when one has advanced since
    /// an earlier answer in the wait that began at `since`.
    pub fn call_roll(
        &mut self,
        communicator: u64,
        since: Instant,
        interval: Duration,
        now: Instant,
    ) -> u64 {
        self.now = now;
        self.publish_record(communicator, Some(interval));
        self.spread_records();
        self.mailboxes.get_mut(&communicator).map_or(0, |mailbox| {
            mailbox.roll.asking_since = Some(since);
            mailbox.roll.progress_heard
        })
    }

    fn publish_record(&mut self, communicator: u64, asks: Option<Duration>) {
        let progress = self.own_progress(communicator);
        let Some(mailbox) = self.mailboxes.get_mut(&communicator) else {
            return;
        };
        let (rank, status, roll) = (mailbox.rank as u32, &mailbox.status, &mut mailbox.roll);
        let is_reached = |&member| member == self.own || self.links.established(member).is_some();
        let record = Record {
            rank,
            sequence: roll.records.get(&rank).map_or(0, |(it, _)| it.sequence + 1),
            calls: status.calls(),
            progress,
            is_in_call: status.state.load(Relaxed) != OUTSIDE,
            is_waiting: status.awaited().is_some(),
            asks: asks.map(|it| it.as_micros().try_into().unwrap_or(u64::MAX)),
            reaches_all: mailbox.members.iter().all(is_reached),
        };
        roll.records.insert(rank, (record, self.now));
        roll.unsent.push(rank);
        self.unsent_rolls.insert(communicator);
    }

    pub(super) fn records_arrived(&mut self, communicator: u64, records: Vec<Record>) {
        let Some(mailbox) = self.mailboxes.get_mut(&communicator) else {
            return;
        };
        let (own, size, roll) = (mailbox.rank, mailbox.members.len(), &mut mailbox.roll);
        let mut is_answer_due = false;
        for record in records {
            let (rank, old) = (record.rank as usize, roll.records.get(&record.rank));
            if rank == own
                || rank >= size
                || old.is_some_and(|(old, _)| old.sequence >= record.sequence)
            {
                continue;
            }
            let earlier = roll.asking_since.and_then(|it| roll.record_since(rank, it));
            roll.progress_heard +=
                u64::from(earlier.is_some_and(|it| it.progress != record.progress));
            roll.records.insert(record.rank, (record, self.now));
            if !record.reaches_all {
                roll.unsent.push(record.rank);
                self.unsent_rolls.insert(communicator);
            }
            // However many members ask, one answer serves them all for half an interval.
            let fresh = (record.asks).map(|it| self.now.checked_sub(Duration::from_micros(it / 2)));
            is_answer_due |= fresh
                .flatten()
                .is_some_and(|it| roll.record_since(own, it).is_none());
        }
        if is_answer_due {
            self.publish_record(communicator, None);
        }
    }

    /// It is left to the next service, so that one message carries many.
    pub(super) fn spread_records(&mut self) {
        while let Some(communicator) = self.unsent_rolls.pop_front() {
            let Some(mailbox) = self.mailboxes.get_mut(&communicator) else {
                continue;
            };
            let unsent = std::mem::take(&mut mailbox.roll.unsent);
            let others = mailbox.members.iter().filter(|&&it| it != self.own);
            let links: Vec<Id> = others
                .filter_map(|&it| self.links.established(it))
                .collect();
            for ranks in unsent.chunks(RECORDS_PER_MESSAGE) {
                let records = Vec::from_iter(ranks.iter().map(|it| mailbox.roll.records[it].0));
                let message = Message::Records {
                    communicator,
                    records,
                };
                links
                    .iter()
                    .for_each(|&via| self.links.send(via, &message, &[]));
            }
        }
    }

    /// The members that hold this one's call up, by their records from `since` on. One that waits
    /// for another is not among them.
    pub fn late_members(&self, communicator: u64, since: Instant) -> Vec<(Lateness, usize)> {
        let Some(mailbox) = self.mailboxes.get(&communicator) else {
            return Vec::new();
        };
        let lateness = |rank: usize| match mailbox.roll.record_since(rank, since) {
            _ if rank == mailbox.rank => mailbox
                .status
                .awaited()
                .is_none()
                .then_some(Lateness::Working),
            None => (!mailbox.has_lost(mailbox.members[rank])).then_some(Lateness::Silent),
            Some(record) if record.is_waiting => None,
            Some(record) if record.is_in_call => Some(Lateness::Working),
            Some(record) => (record.calls < mailbox.status.calls()).then_some(Lateness::Absent),
        };
        let ranks = 0..mailbox.members.len();
        let mut late = Vec::from_iter(ranks.filter_map(|rank| Some((lateness(rank)?, rank))));
        late.sort();
        late
    }

    /// A member may seem silent only because the way to it leads through one that is. This dials
    /// the next such member.
    pub fn dial_silent_member(&mut self, communicator: u64, since: Instant) {
        let late = self.late_members(communicator, since);
        let Some(mailbox) = self.mailboxes.get(&communicator) else {
            return;
        };
        let is_unlinked = |rank: usize| {
            !self
                .links
                .primary
                .contains_key(&mailbox.members[rank].incarnation)
        };
        let silent = late
            .iter()
            .filter(|&&(why, rank)| why == Lateness::Silent && is_unlinked(rank));
        if let Some(&(_, rank)) = silent.min_by_key(|(_, rank)| rank.wrapping_sub(mailbox.rank)) {
            // A failure shows in the first call that needs the member.
            let _ = self.reach_member(communicator, mailbox.members[rank]);
        }
    }
}
