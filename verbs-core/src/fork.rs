//! What `fork` does to registered memory and to inherited objects.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use crate::{Result, raw};

/// Whether a process with registered memory may fork.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ForkStatus {
    /// The kernel copies pinned pages at `fork`, so nothing needs doing.
    Unneeded,
    /// libibverbs hides registered pages from children, which crash if they touch one.
    Enabled,
    /// After a `fork`, the device may use pages that the parent no longer sees. Start the process
    /// with `RDMAV_FORK_SAFE=1`.
    Disabled,
    /// libibverbs is too old to say.
    Unknown,
}

/// Asks libibverbs whether this process may fork while it has registered memory.
///
/// # Errors
/// [`Unavailable`](crate::Error::Unavailable) if libibverbs cannot be loaded.
pub fn fork_status() -> Result<ForkStatus> {
    let Some(query) = raw::verbs()?.ibv_is_fork_initialized else {
        return Ok(ForkStatus::Unknown);
    };
    // SAFETY: the call has no preconditions.
    Ok(match unsafe { query() } {
        raw::IBV_FORK_UNNEEDED => ForkStatus::Unneeded,
        raw::IBV_FORK_ENABLED => ForkStatus::Enabled,
        raw::IBV_FORK_DISABLED => ForkStatus::Disabled,
        _ => ForkStatus::Unknown,
    })
}

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

/// Tells the process that made something from its forked children, with no system call.
///
/// Keep one beside what a child must leave alone, such as a shared mapping or a kernel's object.
#[derive(Clone, Copy, Debug)]
pub struct ForkEpoch(u32);

impl ForkEpoch {
    /// Stands for this process.
    pub fn now() -> Self {
        // A child could find a `Once` running for good, and counting twice does no harm.
        static IS_WATCHING: AtomicBool = AtomicBool::new(false);
        if !IS_WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only increments an atomic, which a forked child may do.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            IS_WATCHING.store(true, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process got the value through the C library's `fork`.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// The process that made an object. A forked child shares the kernel's objects with its parent, so
/// destroying one there would take it from the parent.
#[derive(Debug)]
pub(crate) struct Creator(ForkEpoch);

impl Creator {
    pub(crate) fn current() -> Self {
        Self(ForkEpoch::now())
    }

    /// Runs `destroy` unless this is a forked child, and says whether the object is gone.
    pub(crate) fn destroy(&self, call: &'static str, destroy: impl FnOnce() -> c_int) -> bool {
        if self.0.is_inherited() {
            return false;
        }
        let code = destroy();
        if code != 0 {
            tracing::warn!(
                call,
                code,
                "leaking a verbs object that could not be destroyed"
            );
        }
        code == 0
    }
}
