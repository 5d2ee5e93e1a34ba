//! Small pieces that several modules need.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The locks are the standard library's because they neither allocate nor share a wait table,
/// which matters inside an allocator and across `fork`. No caller's code runs while one guards
/// half-changed state, so poison carries no information.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The treap priority of the node with this serial number (the SplitMix64 finaliser).
pub(crate) fn priority(serial: u64) -> u64 {
    let mixed = (serial ^ (serial >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}
