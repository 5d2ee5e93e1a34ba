//! Ending blocking collectives and joins early, for a language whose signal handlers run only when
//! it is asked, as Python's do.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How often a blocked thread asks.
pub const INTERVAL: Duration = Duration::from_millis(100);

static CHECK: OnceLock<fn() -> bool> = OnceLock::new();

thread_local! {
    static DUE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Has each thread that is blocked in a collective or a join call `check` at every [`INTERVAL`].
/// If that returns true, the call fails with [`Interrupted`](crate::ErrorKind::Interrupted), and a
/// collective that had begun ends its group. Only the first `check` that a process gives is kept.
pub fn set_check(check: fn() -> bool) {
    CHECK.get_or_init(|| check);
}

/// A waker that unparks this thread, for a wait that parks between calls of [`poll`].
#[doc(hidden)]
pub fn unparker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    Arc::new(Unpark(thread::current())).into()
}

/// Calls the check if this thread's turn has come, and returns when it next does.
///
/// # Errors
/// If the check says to stop.
#[inline]
pub fn poll() -> crate::Result<Option<Instant>> {
    let Some(check) = CHECK.get() else {
        return Ok(None);
    };
    let now = Instant::now();
    if DUE.get().is_none_or(|due| now >= due) {
        DUE.set(Some(now + INTERVAL));
        if check() {
            return Err(crate::ErrorKind::Interrupted.into());
        }
    }
    Ok(DUE.get())
}
