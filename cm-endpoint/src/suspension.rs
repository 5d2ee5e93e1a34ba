//! Noticing that this process was suspended, as by Ctrl-Z or a scheduler.
//!
//! The whole job may have been, so that time must not count towards a timeout. It shows only as a
//! wait that ends late.

use std::time::{Duration, Instant};

/// A wait that ends later than this after its time was slept through.
pub const THRESHOLD: Duration = Duration::from_millis(100);

/// For how long the process was suspended, if a wait that was to end when `due` has ended `now`.
#[inline]
pub fn overslept(due: Instant, now: Instant) -> Duration {
    let lateness = now.saturating_duration_since(due);
    if lateness > THRESHOLD {
        lateness
    } else {
        Duration::ZERO
    }
}
