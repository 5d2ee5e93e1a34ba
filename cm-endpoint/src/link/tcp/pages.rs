//! Giving a socket the pages of a buffer, and not a copy of them.
//!
//! The kernel reads the pages when it sends them, or on one host when the peer receives them, and
//! says nothing of when that is. So the reader must [ask](crate::frame::Kind::ReadPages) afterwards
//! whether the lease stood throughout.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::{Errno, Result};
use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};

const PIPE_BYTES: usize = 512 * 1024;
/// A user's pipes share a budget of 64 MiB, and past it those of their other programs shrink.
const MOST_PIPES: usize = 4;

static PIPES: AtomicUsize = AtomicUsize::new(0);

/// Holds pages on their way to a socket.
pub(super) struct Pipe {
    read_end: OwnedFd,
    write_end: OwnedFd,
    held: usize,
}

impl Pipe {
    /// `None` if the process has its share of them.
    pub fn new() -> Result<Option<Self>> {
        if PIPES.load(Relaxed) >= MOST_PIPES {
            return Ok(None);
        }
        let (read_end, write_end) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        pipe::fcntl_setpipe_size(&write_end, PIPE_BYTES)?;
        PIPES.fetch_add(1, Relaxed);
        Ok(Some(Self {
            read_end,
            write_end,
            held: 0,
        }))
    }

    pub fn is_empty(&self) -> bool {
        self.held == 0
    }

    /// Takes some of `bytes`, and returns how many. What is sent is whatever they hold by then.
    pub fn fill(&mut self, bytes: &[u8]) -> Result<usize> {
        let pages = [IoSliceRaw::from_slice(bytes)];
        // SAFETY: this is the end for writing, so the kernel only reads the pages, and it keeps them.
        let count = unsafe { pipe::vmsplice(&self.write_end, &pages, SpliceFlags::NONBLOCK) }?;
        self.held += count;
        Ok(count)
    }

    /// Gives the socket what it has room for.
    pub fn drain_into(&mut self, socket: BorrowedFd<'_>) -> Result<()> {
        let (read_end, held) = (&self.read_end, self.held);
        let splice = || pipe::splice(read_end, None, socket, None, held, SpliceFlags::NONBLOCK);
        self.held -= without_sigpipe(splice)?;
        Ok(())
    }

    /// Appends a copy of what it holds to `bytes`.
    pub fn empty_into(self, bytes: &mut Vec<u8>) -> Result<()> {
        let start = bytes.len();
        bytes.resize(start + self.held, 0);
        match rustix::io::read(&self.read_end, &mut bytes[start..]) {
            Ok(count) if count == self.held => Ok(()),
            other => Err(other.err().unwrap_or(Errno::IO)),
        }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPES.fetch_sub(1, Relaxed);
    }
}

/// `splice` has no flag against the signal, which would end a program that does not ignore it.
fn without_sigpipe<T>(call: impl FnOnce() -> T) -> T {
    let (mut signal, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (signal, before) = (signal.as_mut_ptr(), before.as_mut_ptr());
    // SAFETY: each set is filled before it is read, and only this thread's mask changes.
    unsafe {
        libc::sigemptyset(signal);
        libc::sigemptyset(before);
        libc::sigaddset(signal, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, signal, before);
        let outcome = call();
        libc::sigtimedwait(signal, ptr::null_mut(), &std::mem::zeroed());
        libc::pthread_sigmask(libc::SIG_SETMASK, before, ptr::null_mut());
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_closed_socket_gives_an_error_and_no_signal() {
        static IS_SIGNALLED: AtomicBool = AtomicBool::new(false);
        extern "C" fn note(_: libc::c_int) {
            IS_SIGNALLED.store(true, Relaxed);
        }
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(libc::SIGPIPE, note as *const () as libc::sighandler_t) };
        let socket = OwnedFd::from(UnixStream::pair().unwrap().0);
        let mut pipe = Pipe::new().unwrap().unwrap();
        assert_eq!(pipe.fill(b"pages"), Ok(5));
        assert_eq!(pipe.drain_into(socket.as_fd()), Err(Errno::PIPE));
        assert!(!IS_SIGNALLED.load(Relaxed));

        let mut left = b"the ".to_vec();
        pipe.empty_into(&mut left).unwrap();
        assert_eq!(left, b"the pages");
    }
}
