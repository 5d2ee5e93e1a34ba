//! Noticing a `fork` without a system call.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// Identifies the process that made something, among that process's descendants.
#[derive(Clone, Copy)]
pub(crate) struct ForkEpoch(u32);

impl ForkEpoch {
    pub(crate) fn now() -> Self {
        // A child could find a `Once` running for good, and counting twice does no harm.
        static IS_WATCHING: AtomicBool = AtomicBool::new(false);
        if !IS_WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only increments an atomic, which a forked child may do.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            IS_WATCHING.store(true, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}
