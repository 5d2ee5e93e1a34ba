//! Which connections a pass looks at.
//!
//! One that has carried nothing for a while is armed as if for sleep, and is then idle: passes leave
//! it alone until its descriptor is readable, its timer is due, or this node uses it.

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use cm_endpoint::Connection;
use rustix::event::{Timespec, epoll};
use smallvec::SmallVec;

use super::Connections;
use crate::engine::{Id, earliest};

/// Much longer than it takes to wake an idle connection, and than the pauses within a collective.
const IDLE_AFTER: Duration = Duration::from_millis(10);

type Ids = SmallVec<[Id; 32]>;

#[derive(Default)]
pub(super) struct Polling {
    polled: Vec<Id>,
    /// By the time of their next service.
    idle: BTreeSet<(Instant, Id)>,
}

/// What [`Polling`] knows of one connection.
#[derive(Default)]
pub(super) struct Attention {
    /// While it is idle, the time of its next service.
    idle_until: Option<Instant>,
    /// A count that grows with whatever it carries, and since when that has stood still.
    carried: u64,
    quiet_since: Option<Instant>,
}

impl Polling {
    pub fn add(&mut self, via: Id) {
        self.polled.push(via);
    }

    pub fn remove(&mut self, via: Id, attention: &Attention) {
        match attention.idle_until {
            Some(due) => drop(self.idle.remove(&(due, via))),
            None => self.polled.retain(|&other| other != via),
        }
    }

    #[inline]
    pub fn wake(&mut self, via: Id, attention: &mut Attention) {
        if attention.idle_until.is_some() {
            self.end_idleness(via, attention);
        }
    }

    #[cold]
    fn end_idleness(&mut self, via: Id, attention: &mut Attention) {
        self.remove(via, attention);
        self.add(via);
        (attention.idle_until, attention.quiet_since) = (None, None);
    }
}

impl Attention {
    /// Whether it has nothing left to do, and has carried nothing since the last call.
    fn is_quiet(&mut self, connection: &Connection) -> bool {
        let stats = connection.stats();
        let carried = stats.messages_sent + stats.messages_received + stats.moved_bytes;
        std::mem::replace(&mut self.carried, carried) == carried
            && connection.is_flushed()
            && !connection.is_transferring()
    }
}

impl Connections {
    /// Those that are not idle. Only these can have anything to send or to transfer.
    #[inline]
    pub fn polled(&self) -> &[Id] {
        &self.polling.polled
    }

    pub(super) fn polled_connections(&self) -> impl Iterator<Item = (Id, &Connection)> {
        let connection = |&via| Some((via, self.table.get(via)?.connection.as_ref()?));
        self.polled().iter().filter_map(connection)
    }

    #[inline]
    pub fn has_idle(&self) -> bool {
        !self.polling.idle.is_empty()
    }

    pub fn is_idle(&self, via: Id) -> bool {
        (self.table.get(via)).is_some_and(|it| it.attention.idle_until.is_some())
    }

    /// Something is expected on it, so passes are to look at it.
    #[inline]
    pub fn expect(&mut self, via: Id) {
        self.connection(via);
    }

    /// Whether it has nothing left to do, and has carried nothing since it was last asked.
    pub fn is_quiet(&mut self, via: Id) -> bool {
        self.table.get_mut(via).is_some_and(|entry| {
            (entry.connection.as_ref()).is_some_and(|it| entry.attention.is_quiet(it))
        })
    }

    /// Those that have been quiet for long, newest first. One always stays, since looking at it
    /// costs no more than asking which are ready.
    pub fn long_quiet(&mut self, now: Instant) -> Ids {
        let (mut quiet, count) = (Ids::new(), self.polled().len());
        for index in (0..count).rev().filter(|_| count > 1) {
            let via = self.polled()[index];
            let is_quiet = self.is_quiet(via);
            if let Some(entry) = self.table.get_mut(via) {
                let since = &mut entry.attention.quiet_since;
                let since = *since.insert(since.filter(|_| is_quiet).unwrap_or(now));
                quiet.extend((now >= since + IDLE_AFTER).then_some(via));
            }
        }
        quiet.truncate(count.saturating_sub(1));
        quiet
    }

    /// It has just been armed, and had no work.
    pub fn make_idle(&mut self, via: Id) {
        let Polling { polled, idle } = &mut self.polling;
        if let Some(entry) = self.table.get_mut(via)
            && let Some(connection) = &entry.connection
            && let Some(index) = polled.iter().rposition(|&other| other == via)
        {
            let due = connection.next_service();
            entry.attention.idle_until = Some(due);
            polled.remove(index);
            idle.insert((due, via));
        }
    }

    /// Those whose descriptors are readable, and those whose timers are due.
    pub fn needing_service(&self, now: Instant) -> Ids {
        let mut room = [const { MaybeUninit::uninit() }; 32];
        let waited = epoll::wait(&self.watch, &mut room, Some(&Timespec::default()));
        let ready = waited.map(|(ready, _)| &*ready).unwrap_or_default().iter();
        let ready = ready.map(|event: &epoll::Event| Id::from_token({ event.data }.u64()));
        let polled = (self.polled_connections()).filter(|(_, it)| it.next_service() <= now);
        let idle = self.polling.idle.iter().take_while(|&&(due, _)| due <= now);
        let due = polled.map(|(via, _)| via).chain(idle.map(|&(_, via)| via));
        ready.chain(due).collect()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let polled = self.polled_connections().map(|(_, it)| it.next_service());
        let redials = self.unconnected().filter_map(|(_, it)| it.redial_at);
        let idle = self.polling.idle.first().map(|&(due, _)| due);
        earliest([polled.chain(redials).min(), idle])
    }
}
