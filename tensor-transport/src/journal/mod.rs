//! A ring of a rank's latest calls. The thread that makes a call writes it with no lock, and any
//! other can read it, also while that thread is stuck.

mod clock;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, SystemTime};

use self::clock::Clock;

/// How many calls are kept, less the one that is being overwritten.
pub(crate) const CAPACITY: usize = 512;

/// A call's arguments, in whatever form its communicator's user can turn into words.
pub(crate) type Label = [u64; 3];

#[derive(Default)]
struct Slot {
    label: [AtomicU64; 3],
    began: AtomicU64,
    ended: AtomicU64,
}

pub(crate) struct Journal {
    /// Counts the calls' beginnings and ends, so it is odd during a call.
    position: AtomicU64,
    clock: Clock,
    slots: Box<[Slot; CAPACITY]>,
    /// How many calls came before the one that has the number 1.
    unnumbered: OnceLock<u64>,
}

/// The latest numbered calls at one moment, oldest first.
pub(crate) struct Excerpt {
    pub taken: SystemTime,
    pub entries: Vec<Entry>,
}

pub(crate) struct Entry {
    pub number: u64,
    pub label: Label,
    /// How long ago it began.
    pub age: Duration,
    /// `None` while it goes on.
    pub duration: Option<Duration>,
}

impl Journal {
    pub fn new() -> Self {
        Self {
            position: AtomicU64::new(0),
            clock: Clock::get(),
            slots: Box::new(std::array::from_fn(|_| Slot::default())),
            unnumbered: OnceLock::new(),
        }
    }

    /// Of the call that so many others came before.
    #[inline]
    fn slot(&self, index: u64) -> &Slot {
        &self.slots[index as usize % CAPACITY]
    }

    fn calls(&self) -> u64 {
        self.position.load(Acquire).div_ceil(2)
    }

    #[inline]
    pub fn label_next(&self, label: Label) {
        let slot = self.slot(self.position.load(Relaxed).div_ceil(2));
        for (word, value) in slot.label.iter().zip(label) {
            word.store(value, Relaxed);
        }
    }

    #[inline]
    pub fn begin(&self) {
        let index = self.position.load(Relaxed) / 2;
        self.slot(index).began.store(self.clock.ticks(), Relaxed);
        self.position.store(2 * index + 1, Release);
    }

    /// It does nothing between calls.
    #[inline]
    pub fn end(&self) {
        let position = self.position.load(Relaxed);
        if position % 2 == 1 {
            (self.slot(position / 2).ended).store(self.clock.ticks(), Relaxed);
            self.position.store(position + 1, Release);
            // A reader that sees any of the next call's words then sees this position too.
            fence(Release);
        }
    }

    /// Gives the next call the number 1. Only the first time counts.
    pub fn start_numbering(&self) {
        self.unnumbered.get_or_init(|| self.calls());
    }

    /// That of the latest call, once they are numbered.
    pub fn number(&self) -> Option<u64> {
        self.unnumbered.get().map(|first| self.calls() - first)
    }

    pub fn latest(&self, most: usize) -> Excerpt {
        let first = self.unnumbered.get().copied().unwrap_or(u64::MAX);
        let position = self.position.load(Acquire);
        let calls = position.div_ceil(2);
        let indices = calls.saturating_sub(most.min(CAPACITY) as u64).max(first)..calls;
        let copies = Vec::from_iter(indices.map(|index| {
            let slot = self.slot(index);
            let times = [&slot.began, &slot.ended].map(|it| it.load(Relaxed));
            let label = slot.label.each_ref().map(|it| it.load(Relaxed));
            (index, label, times)
        }));
        fence(Acquire);
        // The slot of the next call may be half written.
        let oldest_intact = (self.calls() + 1).saturating_sub(CAPACITY as u64);
        let intact = copies.into_iter().filter(|it| it.0 >= oldest_intact);
        let now = self.clock.now();
        let entries = intact.map(|(index, label, [began, ended])| Entry {
            number: index - first + 1,
            label,
            age: now.since(began),
            duration: (index < position / 2)
                .then(|| now.since(began).saturating_sub(now.since(ended))),
        });
        Excerpt {
            entries: entries.collect(),
            taken: now.wall,
        }
    }
}

#[cfg(test)]
mod tests;
