//! Memory that its owner has finished with, while something else may still touch it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;
use std::{fmt, mem};

use crate::fence::poll;

type Held<U> = Vec<(U, Box<dyn Send>)>;

/// Keeps memory until its last user `U`, such as a frozen peer or a device's stream, has finished.
///
/// It is made to be a `static`. Nothing runs by itself: memory is dropped by a [sweep](Self::sweep).
pub struct Quarantine<U> {
    held: Mutex<Held<U>>,
    holds_any: AtomicBool,
}

impl<U> Quarantine<U> {
    /// An empty one.
    pub const fn new() -> Self {
        Self {
            held: Mutex::new(Vec::new()),
            holds_any: AtomicBool::new(false),
        }
    }

    /// Keeps `memory` until a sweep finds that `user` has finished.
    pub fn hold(&self, user: U, memory: impl Send + 'static) {
        let Some(mut held) = self.lock() else {
            return mem::forget(memory);
        };
        held.push((user, Box::new(memory)));
        self.holds_any.store(true, Relaxed);
    }

    /// Drops the memory whose user `has_finished`. While none is held, it takes no lock.
    #[inline]
    pub fn sweep(&self, has_finished: impl Fn(&U) -> bool) {
        if self.holds_any.load(Relaxed)
            && let Some(mut held) = self.lock()
        {
            let free = Vec::from_iter(held.extract_if(.., |(user, _)| has_finished(user)));
            self.holds_any.store(!held.is_empty(), Relaxed);
            // Dropping memory can run its owner's code, so the lock goes first.
            drop((held, free));
        }
    }

    /// Gives up after a while, because a forked child could find the lock held for good.
    fn lock(&self) -> Option<MutexGuard<'_, Held<U>>> {
        let mut guard = None;
        let _ = poll::<()>(Duration::from_secs(1), || {
            guard = match self.held.try_lock() {
                Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
                attempt => attempt.ok(),
            };
            Ok(guard.is_some())
        });
        guard
    }
}

impl<U> Default for Quarantine<U> {
    fn default() -> Self {
        Self::new()
    }
}

impl<U> fmt::Debug for Quarantine<U> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Quarantine").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn memory_is_dropped_only_once_its_user_has_finished() {
        let (quarantine, memory) = (Quarantine::new(), Arc::new(()));
        (1..=3).for_each(|user| quarantine.hold(user, memory.clone()));
        let held_after = [0, 2, 2, 3].map(|finished| {
            quarantine.sweep(|&user| user <= finished);
            Arc::strong_count(&memory) - 1
        });
        assert_eq!(held_after, [3, 1, 1, 0]);
    }
}
