//! The C structs that callers hold, each followed by what finds it in its fabric's model.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::Arc;

use super::errno_of;
use crate::simulated::model::{Answer, Model};
use crate::simulated::runner::Runner;

/// It is counted, so that an event keeps it alive until it is acknowledged. libibverbs makes the
/// destroying thread wait instead, which a manual fabric must not.
#[repr(C)]
struct Object<T> {
    raw: UnsafeCell<T>,
    runner: Arc<Runner>,
    key: usize,
}

pub fn hand_out<T>(raw: T, runner: &Arc<Runner>, key: usize) -> *mut T {
    let (raw, runner) = (UnsafeCell::new(raw), runner.clone());
    Arc::into_raw(Arc::new(Object { raw, runner, key })) as *mut T
}

/// The object's fabric, and its key there.
///
/// # Safety
/// `raw` came from [`hand_out`], and stays alive for `'a`.
#[inline]
pub unsafe fn find<'a, T>(raw: *mut T) -> (&'a Arc<Runner>, usize) {
    // SAFETY: the caller's promise, and the C struct comes first in its object.
    let object = unsafe { &*raw.cast::<Object<T>>() };
    (&object.runner, object.key)
}

/// # Safety
/// `raw` came from [`hand_out`], and is alive.
pub unsafe fn retain<T>(raw: *mut T) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe { Arc::increment_strong_count(raw.cast::<Object<T>>()) };
    raw
}

/// # Safety
/// The caller gives up a count that [`hand_out`] or [`retain`] gave it.
pub unsafe fn release<T>(raw: *mut T) {
    // SAFETY: the caller's promise.
    unsafe { Arc::decrement_strong_count(raw.cast::<Object<T>>()) };
}

/// Releases the object if the model lets it go. Returns the errno if not.
///
/// # Safety
/// As for [`release`].
pub unsafe fn destroy<T>(raw: *mut T, remove: impl FnOnce(&mut Model, usize) -> Answer) -> c_int {
    // SAFETY: the caller's promise. The lock is let go before the release.
    unsafe {
        let (runner, key) = find(raw);
        let removed = remove(&mut runner.lock(), key);
        errno_of(removed.map(|()| release(raw)))
    }
}
