//! Finding out whom a collective is waiting for.
//!
//! A rank that has waited for a while gossips its status at each tick, and so asks all others for
//! theirs. Statuses spread over the connections that exist, and a node answers for its rank whatever
//! the program is doing. They show who is late, and whether anyone still advances.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::CommunicatorMut;
use crate::engine::Map;
use crate::engine::message::Message;
use crate::inspection::{Finding, Snapshot};

/// So many fit in a message on every link.
const STATUSES_PER_MESSAGE: usize = 32;

/// What a rank says of itself.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RankStatus {
    rank: u32,
    sequence: u64,
    calls: u64,
    progress: u64,
    is_in_call: bool,
    /// Whether that call waits for another rank.
    is_waiting: bool,
    /// It wants everyone's status at this interval in microseconds.
    asks: Option<u64>,
    /// It has gone straight to every rank, so nobody passes it on.
    reaches_all: bool,
    /// For the report that comes with a timeout. A rank that has left has none.
    snapshot: Option<Box<Snapshot>>,
}

/// Why a rank holds a call up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lateness {
    Absent,
    Working,
    Silent,
}

/// What one rank has heard of the others.
#[derive(Default)]
pub(super) struct Gossip {
    statuses: Map<u32, (RankStatus, Instant)>,
    /// The ranks whose statuses are yet to be passed on.
    unsent: Vec<u32>,
    /// Since when the rank has waited, and how often it has since heard of progress.
    asking_since: Option<Instant>,
    progress_heard: u64,
}

impl Gossip {
    fn status_since(&self, rank: usize, since: Instant) -> Option<&RankStatus> {
        let (status, at) = self.statuses.get(&(rank as u32))?;
        (*at >= since).then_some(status)
    }
}

impl CommunicatorMut<'_> {
    /// A count that changes when this rank advances, also in the middle of one long transfer.
    pub fn own_progress(&mut self) -> u64 {
        if (self.res.windows).have_moved(self.state.id, &self.res.links) {
            self.state.calls.advance();
        }
        self.state.calls.progress()
    }

    /// Asks every rank for its status. Returns a count that changes when one has advanced since an
    /// earlier answer in the wait that began at `since`.
    pub fn ask_for_statuses(&mut self, since: Instant, interval: Duration, now: Instant) -> u64 {
        self.res.now = now;
        self.add_own_status(Some(interval));
        self.spread_statuses();
        self.state.gossip.asking_since = Some(since);
        self.state.gossip.progress_heard
    }

    fn add_own_status(&mut self, asks: Option<Duration>) {
        let snapshot = self.witness().map(|it| it.snapshot().into());
        let (progress, state, res) = (self.own_progress(), &mut *self.state, &*self.res);
        let (rank, gossip) = (state.rank as u32, &mut state.gossip);
        let is_reached = |&member| member == res.own || res.links.established(member).is_some();
        let status = RankStatus {
            rank,
            sequence: (gossip.statuses.get(&rank)).map_or(0, |(it, _)| it.sequence + 1),
            calls: state.calls.calls(),
            progress,
            is_in_call: state.calls.is_in_call(),
            is_waiting: state.calls.awaited().is_some(),
            asks: asks.map(|it| it.as_micros().try_into().unwrap_or(u64::MAX)),
            reaches_all: state.members.iter().all(is_reached),
            snapshot,
        };
        gossip.statuses.insert(rank, (status, res.now));
        gossip.unsent.push(rank);
    }

    /// Returns whether there are any to pass on.
    pub(super) fn statuses_arrived(&mut self, statuses: Vec<RankStatus>) -> bool {
        let (own, size, now) = (self.state.rank, self.state.members.len(), self.res.now);
        let (gossip, mut is_answer_due) = (&mut self.state.gossip, false);
        for status in statuses {
            let (rank, old) = (status.rank as usize, gossip.statuses.get(&status.rank));
            let is_stale = old.is_some_and(|(old, _)| old.sequence >= status.sequence);
            if rank == own || rank >= size || is_stale {
                continue;
            }
            let earlier = (gossip.asking_since).and_then(|it| gossip.status_since(rank, it));
            gossip.progress_heard +=
                u64::from(earlier.is_some_and(|it| it.progress != status.progress));
            (gossip.unsent).extend((!status.reaches_all).then_some(status.rank));
            // However many ranks ask, one answer serves them all for half an interval.
            let fresh = (status.asks).and_then(|it| now.checked_sub(Duration::from_micros(it / 2)));
            is_answer_due |= fresh.is_some_and(|it| gossip.status_since(own, it).is_none());
            gossip.statuses.insert(status.rank, (status, now));
        }
        if is_answer_due {
            self.add_own_status(None);
        }
        !self.state.gossip.unsent.is_empty()
    }

    pub(super) fn spread_statuses(&mut self) {
        for ranks in std::mem::take(&mut self.state.gossip.unsent).chunks(STATUSES_PER_MESSAGE) {
            let statuses = ranks.iter().map(|it| &self.state.gossip.statuses[it].0);
            let statuses = Vec::from_iter(statuses.cloned());
            let communicator = self.state.id;
            (self.state).tell_others(&Message::Statuses(communicator, statuses), self.res);
        }
    }

    /// The ranks that hold this one's call up, by their statuses from `since` on. One that waits
    /// for another is not among them.
    pub fn late_ranks(&self, since: Instant) -> Vec<(Lateness, usize)> {
        let (state, calls) = (&*self.state, &self.state.calls);
        let lateness = |rank: usize| match state.gossip.status_since(rank, since) {
            _ if rank == state.rank => calls.awaited().is_none().then_some(Lateness::Working),
            None => (!state.inboxes.has_lost(rank)).then_some(Lateness::Silent),
            Some(status) if status.is_waiting => None,
            Some(status) if status.is_in_call => Some(Lateness::Working),
            Some(status) => (status.calls < calls.calls()).then_some(Lateness::Absent),
        };
        let ranks = 0..state.members.len();
        let mut late = Vec::from_iter(ranks.filter_map(|rank| Some((lateness(rank)?, rank))));
        late.sort();
        late
    }

    /// What each rank has said from `since` on.
    pub fn findings(&self, since: Instant) -> Vec<Finding> {
        let finding = |rank: usize| {
            let heard = self.state.gossip.statuses.get(&(rank as u32));
            let (snapshot, at) = match heard.filter(|(_, at)| *at >= since) {
                _ if rank == self.state.rank => {
                    (self.witness().map(|it| it.snapshot()), Instant::now())
                }
                Some((status, at)) if !self.state.inboxes.has_lost(rank) => {
                    (status.snapshot.as_deref().cloned(), *at)
                }
                _ => return self.finding_without_answer(rank),
            };
            snapshot.map_or(Finding::Left, |it| Finding::of_snapshot(it, at))
        };
        (0..self.state.members.len()).map(finding).collect()
    }

    /// A rank may seem silent only because the way to it leads through one that is. This dials the
    /// next such rank.
    pub fn dial_silent_rank(&mut self, since: Instant) {
        let silent = self.late_ranks(since).into_iter().filter(|&(why, rank)| {
            why == Lateness::Silent
                && !(self.res.links).has_peer(self.state.members[rank].incarnation)
        });
        if let Some((_, rank)) = silent.min_by_key(|(_, rank)| rank.wrapping_sub(self.state.rank)) {
            // A failure shows in the first call that needs the rank.
            let _ = self.reach(rank);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::Link;
    use crate::inspection::Witness;
    use crate::journal::Journal;

    #[test]
    fn a_message_of_the_longest_statuses_fits_every_link() {
        let journal = Arc::new(Journal::new());
        journal.start_numbering();
        for _ in 0..100 {
            journal.begin();
            journal.end();
        }
        let witness = Witness {
            journal,
            describe: Some(|_| "é".repeat(1000)),
            links: [Link::Shm, Link::Rdma, Link::Tcp].into(),
            awaited: None,
            failure: None,
        };
        let mut snapshot = witness.snapshot();
        snapshot.durations.fill(u32::MAX);
        (snapshot.host, snapshot.sequence) = ("h".repeat(64), u64::MAX);
        (snapshot.awaited, snapshot.elapsed) = (Some(usize::MAX), Some(Duration::MAX));
        let status = RankStatus {
            rank: u32::MAX,
            sequence: u64::MAX,
            calls: u64::MAX,
            progress: u64::MAX,
            is_in_call: true,
            is_waiting: true,
            asks: Some(u64::MAX),
            reaches_all: true,
            snapshot: Some(snapshot.into()),
        };
        let message: Message<'_> = Message::Statuses(u64::MAX, vec![status; STATUSES_PER_MESSAGE]);
        assert!(postcard::to_stdvec(&message).unwrap().len() <= cm_endpoint::MESSAGE_LIMIT);
    }
}
