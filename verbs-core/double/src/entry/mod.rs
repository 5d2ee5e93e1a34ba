//! The C interface. Each function's pointers are valid as its manual page requires.

/// Defines functions that libibverbs exports.
macro_rules! entry_points {
    ($(fn $name:ident($($argument:tt: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? $body

        // Holds the signature to the header's.
        const _: [unsafe extern "C" fn($($type),*) $(-> $result)?; 2] =
            [$name, verbs_core::raw::$name];
    )+};
}

mod device;
mod fast_path;
mod memory;
mod queues;

use std::ffi::c_int;

pub use self::device::DEVICE_NAME;
use crate::{Counts, nic};

#[unsafe(no_mangle)]
extern "C" fn verbs_double_counts() -> Counts {
    nic::lock().counts
}

fn hand_out<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(object))
}

/// # Safety
/// `object` came from [`hand_out`], and is not used again.
unsafe fn take_back<T>(object: *mut T) -> T {
    // SAFETY: the caller's promise.
    *unsafe { Box::from_raw(object) }
}

/// Sets errno, and passes on the value by which a function says that it has failed.
fn fail<T>(errno: c_int, result: T) -> T {
    // SAFETY: errno is this thread's own.
    unsafe { *libc::__errno_location() = errno };
    result
}
