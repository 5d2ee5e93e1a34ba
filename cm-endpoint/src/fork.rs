//! Keeping sockets from forked children.
//!
//! A socket stays open while any process has it. A child that outlived its parent, as a data loader's
//! worker may, would hide the parent's death from its peers and keep its port taken.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

/// A bit for each descriptor up to Linux's usual ceiling. A forked child can take no lock.
static MARKED: [AtomicU64; (1 << 20) / 64] = [const { AtomicU64::new(0) }; _];
/// No later word has ever had a bit set.
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// While this lives, a forked child finds a socket that leads nowhere in the descriptor's place.
#[derive(Debug)]
pub(crate) struct CloseOnFork(usize);

impl CloseOnFork {
    /// # Safety
    /// It is dropped before `fd` is closed.
    pub unsafe fn new(fd: BorrowedFd<'_>) -> Self {
        // A child could find a `Once` running for good, and closing twice does no harm.
        static IS_WATCHING: AtomicBool = AtomicBool::new(false);
        if !IS_WATCHING.load(SeqCst) {
            // SAFETY: the handler only uses atomics and system calls, which a forked child may do.
            unsafe { libc::pthread_atfork(None, None, Some(close_marked)) };
            IS_WATCHING.store(true, SeqCst);
        }
        let number = fd.as_raw_fd() as usize;
        if let Some(word) = MARKED.get(number / 64) {
            WORDS_IN_USE.fetch_max(number / 64 + 1, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        Self(number)
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if let Some(word) = MARKED.get(self.0 / 64) {
            word.fetch_and(!(1 << (self.0 % 64)), SeqCst);
        }
    }
}

/// The numbers stay taken, since their owners in the child will still close them.
extern "C" fn close_marked() {
    // SAFETY: the call takes no pointer.
    let dead_end =
        unsafe { libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0) };
    if dead_end < 0 {
        return;
    }
    let mut is_kept = false;
    for (index, word) in MARKED[..WORDS_IN_USE.load(SeqCst)].iter().enumerate() {
        let bits = word.swap(0, SeqCst);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            let number = index as i32 * 64 + bit;
            // Linux copies the descriptors before the memory, so the newest may be missing here.
            is_kept |= number == dead_end;
            // SAFETY: the number is a `CloseOnFork`'s, whose owner allows this and is left a valid one.
            unsafe { libc::dup3(dead_end, number, libc::O_CLOEXEC) };
        }
    }
    if !is_kept {
        // SAFETY: nothing else has this descriptor.
        unsafe { libc::close(dead_end) };
    }
}
