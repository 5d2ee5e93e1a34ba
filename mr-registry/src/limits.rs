//! The limits that a process runs under, and what to tell a user who has met one.

use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// If a limit explains a system call's error, the end of a message that names it. Otherwise empty.
pub fn remedy(cause: &io::Error) -> String {
    let (resource, what, option, unit) = match Errno::from_io_error(cause) {
        Some(Errno::MFILE) => (Resource::Nofile, "open files", 'n', 1),
        Some(Errno::NOMEM) => (Resource::As, "KiB of address space", 'v', 1024),
        Some(Errno::FBIG) => (Resource::Fsize, "KiB in a file", 'f', 1024),
        // How the start of a thread fails, whichever of these is short.
        Some(Errno::AGAIN) => {
            return "; raise `ulimit -u`, `ulimit -v` or the container's limit on processes".into();
        }
        _ => return String::new(),
    };
    getrlimit(resource).current.map_or(String::new(), |limit| {
        let limit = limit / unit;
        format!("; the process may have {limit} {what}, so raise `ulimit -{option}`")
    })
}

/// The limit on the size of files holds for memfds too, and the kernel enforces it with a fatal signal.
pub(crate) fn set_file_len(file: impl AsFd, len: usize) -> Result<(), Errno> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len as u64 > limit => Err(Errno::FBIG),
        _ => rustix::fs::ftruncate(file, len as u64),
    }
}
