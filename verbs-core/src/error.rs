//! Errors, and the conversions from the C library's several ways to report one.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use rustix::process::{Resource, getrlimit};

use crate::{AccessFlags, Gid, PostError, QueuePairState};

/// The result of a verbs call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why this host cannot use RDMA at all.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// A library could not be loaded.
    #[error(
        "cannot load {library} ({reason}); install rdma-core \
         (on Debian: libibverbs1, librdmacm1 and ibverbs-providers)"
    )]
    #[non_exhaustive]
    LibraryMissing {
        /// The library's file name.
        library: &'static str,
        /// What the dynamic loader said.
        reason: String,
    },
    /// A library lacks a function that is needed.
    #[error("{library} has no {symbol}; install a newer rdma-core")]
    #[non_exhaustive]
    LibraryTooOld {
        /// The library's file name.
        library: &'static str,
        /// The missing function.
        symbol: &'static str,
    },
    /// The kernel does not offer verbs to user space.
    #[error("the kernel offers no RDMA; load the NIC's driver and the ib_uverbs module")]
    NoKernelSupport,
    /// The kernel offers verbs, but no device is usable.
    #[error(
        "no RDMA device found; check `rdma link`, that the NIC's provider is installed \
         (on Debian: ibverbs-providers), and that a container is given /dev/infiniband"
    )]
    NoDevices,
    /// librdmacm found no device, or no `/dev/infiniband/rdma_cm`.
    #[error(
        "the RDMA connection manager is unavailable; it needs an RDMA device, \
         the rdma_ucm module and /dev/infiniband/rdma_cm"
    )]
    NoConnectionManager,
}

/// A failed verbs call. The message includes the operating system's error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This host cannot use RDMA at all.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// No device has the name that was asked for.
    #[error("no RDMA device is named {name:?}; this host has {}", available.join(", "))]
    #[non_exhaustive]
    NoSuchDevice {
        /// The name that was asked for.
        name: String,
        /// The names that exist.
        available: Vec<String>,
    },
    /// A device is listed but cannot be opened.
    #[error(
        "cannot open {device}: {cause}; check that {node} exists and that this user may write to it"
    )]
    #[non_exhaustive]
    Open {
        /// The device's name.
        device: String,
        /// The device's file.
        node: String,
        /// The operating system's error.
        cause: io::Error,
    },
    /// Pinning memory failed in a process whose locked memory is limited.
    #[error(
        "cannot pin {} for RDMA: `ulimit -l` is {} KiB; raise it with \
         `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity or Docker's --ulimit memlock=-1",
        bytes.map_or("a queue".to_owned(), |bytes| format!("{bytes} more bytes")),
        limit / 1024
    )]
    #[non_exhaustive]
    LockedMemoryLimit {
        /// The size of the registration that failed, or `None` for a queue's own memory.
        bytes: Option<usize>,
        /// The limit in bytes.
        limit: u64,
    },
    /// Registering memory failed for another reason.
    #[error("cannot register {bytes} bytes with {access:?}: {cause}")]
    #[non_exhaustive]
    Register {
        /// The size of the registration.
        bytes: usize,
        /// The rights that were asked for.
        access: AccessFlags,
        /// The operating system's error.
        cause: io::Error,
    },
    /// Deregistration failed, or was tried in a forked child, so the buffer was leaked.
    #[error(
        "the buffer could not be deregistered, and was leaked as the device can still reach it"
    )]
    StillRegistered,
    /// More was asked of a device than it has.
    #[error("{what} is {requested}, but the device allows at most {limit}")]
    #[non_exhaustive]
    OverLimit {
        /// The quantity.
        what: &'static str,
        /// What was asked for.
        requested: u64,
        /// The most that is allowed.
        limit: u64,
    },
    /// A queue pair refused to change state.
    #[error(
        "queue pair {qp_number} cannot go from {from:?} to {to:?}{}: {cause}; {}",
        remote_gid.map(|gid| format!(" towards GID {gid}")).unwrap_or_default(),
        transition_remedy(cause)
    )]
    #[non_exhaustive]
    Transition {
        /// The queue pair's number.
        qp_number: u32,
        /// The state it was in.
        from: QueuePairState,
        /// The state that was asked for.
        to: QueuePairState,
        /// The peer's GID, if this step named one.
        remote_gid: Option<Gid>,
        /// The operating system's error.
        cause: io::Error,
    },
    /// The provider would not take a request.
    #[error(transparent)]
    Post(#[from] PostError),
    /// Every slot of a send or receive queue is in use.
    #[error("the queue is full; take a completion first")]
    QueueFull,
    /// The installed libibverbs lacks an optional function.
    #[error("libibverbs has no {0}; install a newer rdma-core")]
    Unsupported(&'static str),
    /// An argument was refused before it reached the device.
    #[error("{0}")]
    InvalidArgument(&'static str),
    /// Any other failed call.
    #[error("{call} failed: {cause}")]
    #[non_exhaustive]
    Call {
        /// The C function.
        call: &'static str,
        /// The operating system's error.
        cause: io::Error,
    },
}

fn transition_remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH) => {
            "check that the local GID index belongs to an interface with a route to the peer"
        }
        _ => {
            "states go Reset, Init, ReadyToReceive, ReadyToSend; \
             check that order, the port, the GID index, the MTU and the READ depths"
        }
    }
}

impl Error {
    pub(crate) fn call(call: &'static str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        Self::Call { call, cause }
    }

    /// Hardware queues live in pinned memory, so they count against the limit too.
    pub(crate) fn creating_queue(call: &'static str, cause: io::Error) -> Self {
        Self::locked_memory(None, &cause).unwrap_or(Self::Call { call, cause })
    }

    /// Blames the locked-memory limit, if there is one and `cause` is what exceeding it gives.
    pub(crate) fn locked_memory(bytes: Option<usize>, cause: &io::Error) -> Option<Self> {
        let limit = getrlimit(Resource::Memlock).current?;
        let expected = if limit == 0 {
            libc::EPERM
        } else {
            libc::ENOMEM
        };
        (cause.raw_os_error() == Some(expected)).then_some(Self::LockedMemoryLimit { bytes, limit })
    }
}

/// For calls that return an errno. Some providers negate it.
pub(crate) fn returned_errno(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// For calls that return -1 and set errno.
pub(crate) fn thread_errno(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// For calls that return null and set errno.
pub(crate) fn created<T>(pointer: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(io::Error::last_os_error)
}

pub(crate) fn at_most(what: &'static str, requested: u64, limit: u64) -> Result<()> {
    if requested <= limit {
        return Ok(());
    }
    Err(Error::OverLimit {
        what,
        requested,
        limit,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_returned_errno_may_have_either_sign() {
        for code in [libc::ENOMEM, -libc::ENOMEM] {
            let error = returned_errno(code).unwrap_err();
            assert_eq!(error.raw_os_error(), Some(libc::ENOMEM));
        }
        assert!(returned_errno(0).is_ok());
    }
}
