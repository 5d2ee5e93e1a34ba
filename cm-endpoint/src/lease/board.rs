//! The generation of each direct lease, where the peer can read it. Zero means ended.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::Lease;
use crate::atomic::Atomic;

/// Where a board's words are.
pub(crate) trait Words {
    type Word: Atomic<u32>;

    fn get(&self, slot: u32) -> Option<&Self::Word>;
}

#[derive(Clone)]
pub(crate) struct Mapped {
    start: *const AtomicU32,
    _memory: Arc<dyn Send + Sync>,
}

// SAFETY: the words are atomics, in memory that `_memory` keeps mapped.
unsafe impl Send for Mapped {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapped {}

impl Words for Mapped {
    type Word = AtomicU32;

    #[inline]
    fn get(&self, slot: u32) -> Option<&AtomicU32> {
        // SAFETY: in bounds, and valid while `self` lives, by the contract of `Board::new`.
        ((slot as usize) < Board::SLOTS).then(|| unsafe { &*self.start.add(slot as usize) })
    }
}

#[derive(Clone)]
pub(crate) struct Board<W = Mapped>(pub(super) W);

impl Board {
    /// Leases beyond this many at once are served rather than direct.
    pub const SLOTS: usize = 16 * 1024;
    pub const BYTES: usize = Self::SLOTS * size_of::<u32>();

    /// # Safety
    /// `start` is aligned, and `memory` keeps [`Self::BYTES`] there that serve nothing else.
    pub unsafe fn new(start: *mut u8, memory: Arc<dyn Send + Sync>) -> Self {
        Self(Mapped {
            start: start.cast(),
            _memory: memory,
        })
    }
}

impl<W: Words> Board<W> {
    /// A new generation needs no ordering here: the frame that carries the lease gives it.
    pub(super) fn set(&self, slot: u32, generation: u32) {
        if let Some(word) = self.0.get(slot) {
            word.store(generation, Ordering::Relaxed);
            // A reader that sees what the owner writes next must also see this.
            W::Word::fence(Ordering::Release);
        }
    }

    /// Whether `lease` outlasted every read that came before this call.
    pub fn is_live(&self, lease: &Lease) -> bool {
        W::Word::fence(Ordering::Acquire);
        (self.0.get(lease.slot))
            .is_some_and(|word| word.load(Ordering::Relaxed) == lease.generation)
    }
}
