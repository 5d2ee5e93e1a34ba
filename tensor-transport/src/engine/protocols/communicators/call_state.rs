//! What a rank's calls and the engine tell each other without the lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

/// Why a communicator has failed.
#[derive(Debug)]
pub(crate) struct Poison {
    /// The rank at fault.
    pub culprit: Option<usize>,
    pub reason: Arc<str>,
    /// Whether the other ranks are told.
    pub spreads: bool,
}

/// A count may lose an increment to a race, since it only has to change.
#[derive(Debug, Default)]
pub(crate) struct CallState {
    poison: OnceLock<Poison>,
    /// Whether something has been sent that a link may have yet to take.
    needs_flush: AtomicBool,
    has_lost_member: AtomicBool,
    /// How many calls the rank has entered.
    calls: AtomicU64,
    progress: AtomicU64,
    /// `OUTSIDE`, `WORKING`, or `WAITING` plus the rank that was last waited for.
    place: AtomicUsize,
}

const OUTSIDE: usize = 0;
const WORKING: usize = 1;
const WAITING: usize = 2;

#[inline]
fn increment(count: &AtomicU64) {
    count.store(count.load(Relaxed) + 1, Relaxed);
}

impl CallState {
    #[inline]
    pub fn poison(&self) -> Option<&Poison> {
        self.poison.get()
    }

    #[inline]
    pub fn is_poisoned(&self) -> bool {
        self.poison().is_some()
    }

    /// Whether one has left or died. All that it had seen is then visible.
    #[inline]
    pub fn has_lost_member(&self) -> bool {
        self.has_lost_member.load(Acquire)
    }

    pub(super) fn note_lost_member(&self) {
        self.has_lost_member.store(true, Release);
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
        self.place.store(WORKING, Relaxed);
    }

    #[inline]
    pub fn leave(&self) {
        self.place.store(OUTSIDE, Relaxed);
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
        self.place.store(WAITING + rank, Relaxed);
    }

    pub fn awaited(&self) -> Option<usize> {
        self.place.load(Relaxed).checked_sub(WAITING)
    }

    pub(super) fn is_in_call(&self) -> bool {
        self.place.load(Relaxed) != OUTSIDE
    }

    /// Returns whether it is the first.
    pub(super) fn set_poison(&self, poison: Poison) -> bool {
        self.poison.set(poison).is_ok()
    }
}
