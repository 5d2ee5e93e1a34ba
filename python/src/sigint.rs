//! Seeing Ctrl-C from another thread, while the main one is stuck in code that runs no handlers.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::{mem, ptr};

use pyo3::prelude::*;

static COUNT: AtomicU64 = AtomicU64::new(0);
static PYTHONS_HANDLER: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count(signal: c_int) {
    // SAFETY: it was stored before this was installed, and is a handler of this type.
    unsafe { mem::transmute::<usize, extern "C" fn(c_int)>(PYTHONS_HANDLER.load(Relaxed))(signal) };
    COUNT.fetch_add(1, Relaxed);
}

/// How many SIGINTs have come while they were counted.
#[pyfunction]
pub fn _interrupts() -> u64 {
    COUNT.load(Relaxed)
}

/// Counts SIGINTs until Python next sets a handler. Its own still runs, with the same flags.
///
/// The signal crates would add `SA_RESTART`, under which Ctrl-C no longer ends Python's own reads.
#[pyfunction]
pub fn _count_interrupts() {
    let own = count as *const () as libc::sighandler_t;
    // SAFETY: zeros are a valid action, and the GIL keeps Python from setting one meanwhile.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGINT, ptr::null(), &mut action);
        let is_plain = action.sa_flags & libc::SA_SIGINFO == 0;
        // A handler that came after this one may call it, and must not be called by it.
        let is_pythons = [0, action.sa_sigaction].contains(&PYTHONS_HANDLER.load(Relaxed));
        if is_plain && is_pythons && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
        {
            PYTHONS_HANDLER.store(mem::replace(&mut action.sa_sigaction, own), Relaxed);
            libc::sigaction(libc::SIGINT, &action, ptr::null_mut());
        }
    }
}
