//! Has the kernel kill a process group when this process ends, even of SIGKILL.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::process::Pid;

/// Linux's number, which the libc crate lacks.
const F_SETSIG: libc::c_int = 10;

/// Both ends of a pipe. Whichever closes first, the other sends its signal for I/O to the group,
/// and that signal is SIGKILL.
pub struct Lifeline {
    _ends: [OwnedFd; 2],
}

impl Lifeline {
    pub fn of(group: Pid) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let ends: [OwnedFd; 2] = [reader.into(), writer.into()];
        for end in &ends {
            for (command, argument) in [
                (libc::F_SETOWN, -group.as_raw_pid()),
                (F_SETSIG, libc::SIGKILL),
                (libc::F_SETFL, libc::O_ASYNC),
            ] {
                // SAFETY: the descriptor is open, and each of these commands takes one integer.
                if unsafe { libc::fcntl(end.as_raw_fd(), command, argument) } == -1 {
                    return Err(io::Error::last_os_error());
                }
            }
        }
        Ok(Self { _ends: ends })
    }
}
