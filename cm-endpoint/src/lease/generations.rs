//! The generation of each direct lease, where the peer can read it. Zero means ended.

use std::sync::atomic::{AtomicU32, Ordering};

use super::Lease;
use crate::atomic::Atomic;
use crate::span::SharedAddress;

/// Where a generation table's words are.
pub(crate) trait Words {
    type Word: Atomic<u32>;

    fn get(&self, slot: u32) -> Option<&Self::Word>;
}

impl Words for SharedAddress {
    type Word = AtomicU32;

    #[inline]
    fn get(&self, slot: u32) -> Option<&AtomicU32> {
        // SAFETY: in bounds, and valid while `self` lives, by the contract of `GenerationTable::new`.
        ((slot as usize) < GenerationTable::SLOTS)
            .then(|| unsafe { &*self.start.cast::<AtomicU32>().add(slot as usize) })
    }
}

#[derive(Clone)]
pub(crate) struct GenerationTable<W = SharedAddress>(pub(super) W);

impl GenerationTable {
    /// Leases beyond this many at once are served rather than direct.
    pub const SLOTS: usize = 16 * 1024;
    pub const BYTES: usize = Self::SLOTS * size_of::<u32>();

    /// # Safety
    /// The address is aligned, and has [`Self::BYTES`] that serve nothing else.
    pub unsafe fn new(words: SharedAddress) -> Self {
        Self(words)
    }
}

impl<W: Words> GenerationTable<W> {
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
