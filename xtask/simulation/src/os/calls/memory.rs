//! Memory gets its pages when they are touched. Most never are, and clearing them would be a fifth
//! of a run.

use std::ffi::{c_int, c_void};

use crate::os::real::system_call;

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    match advice {
        libc::MADV_POPULATE_WRITE => 0,
        // SAFETY: the same contract.
        _ => unsafe { system_call!(SYS_madvise, start, len, advice) as c_int },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    start: *mut c_void,
    len: usize,
    rights: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> *mut c_void {
    let flags = flags & !libc::MAP_POPULATE;
    // SAFETY: the same contract.
    unsafe { system_call!(SYS_mmap, start, len, rights, flags, fd, offset) as *mut c_void }
}
