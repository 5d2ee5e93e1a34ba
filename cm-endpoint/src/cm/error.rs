//! What can go wrong while connecting through rdma_cm.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddr;

use verbs_core::Unavailable;

/// The most private data that every connect, accept and reject can carry.
pub const PRIVATE_DATA_LIMIT: usize = 56;

pub(super) type Result<T> = std::result::Result<T, CmError>;

/// A failed rdma_cm call or connection.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CmError {
    /// This host cannot use rdma_cm at all.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The queue pair or its device refused a step.
    #[error(transparent)]
    Verbs(#[from] verbs_core::Error),
    /// The local address cannot be used.
    #[error(
        "cannot listen for RDMA on {address}: {cause}; \
         it must be a free port on an interface that `rdma link` lists"
    )]
    #[non_exhaustive]
    Bind {
        /// The address that was asked for.
        address: SocketAddr,
        /// The operating system's error.
        cause: io::Error,
    },
    /// No RDMA device leads to the peer.
    #[error(
        "no RDMA route to {peer}: {cause}; \
         the address must be reachable through an interface that `rdma link` lists"
    )]
    #[non_exhaustive]
    NoRoute {
        /// The peer.
        peer: SocketAddr,
        /// The operating system's error.
        cause: io::Error,
    },
    /// The peer's host answered that nothing listens on the port.
    #[error(
        "nothing is listening for RDMA at {peer}; check the port, and that the peer has started"
    )]
    #[non_exhaustive]
    NotListening {
        /// The peer.
        peer: SocketAddr,
    },
    /// The peer turned the connection down, or gave up on it.
    #[error("{peer} rejected the RDMA connection (reason {reason}); its log may say why")]
    #[non_exhaustive]
    Rejected {
        /// The peer.
        peer: SocketAddr,
        /// InfiniBand's reject reason; 28 means that the peer's program decided it.
        reason: i32,
        /// What the peer sent with its refusal, perhaps padded with zeros.
        private_data: Vec<u8>,
    },
    /// The peer stopped answering during set-up.
    #[error(
        "{peer} did not complete the RDMA connection (status {status}); \
         check that it is up and that RDMA traffic is not filtered"
    )]
    #[non_exhaustive]
    Unreachable {
        /// The peer.
        peer: SocketAddr,
        /// A negated errno, or a code of the transport's.
        status: i32,
    },
    /// The peer disconnected while a blocking call waited for something else.
    #[error("{peer} disconnected during RDMA set-up; its log may say why")]
    #[non_exhaustive]
    Disconnected {
        /// The peer.
        peer: SocketAddr,
    },
    /// A blocking call reached its deadline.
    #[error("timed out {step} {peer} over RDMA; check that it is running, or allow more time")]
    #[non_exhaustive]
    TimedOut {
        /// What was being done.
        step: &'static str,
        /// The peer.
        peer: SocketAddr,
    },
    /// The device is going away. The id must be dropped, as the removal waits for that.
    #[error("the RDMA device was removed")]
    DeviceRemoved,
    /// The queue pair is not on the device that the id resolved to.
    #[error("the connection uses {expected}, but its queue pair is on {actual}")]
    #[non_exhaustive]
    WrongDevice {
        /// The id's device.
        expected: String,
        /// The queue pair's device.
        actual: String,
    },
    /// The device is neither InfiniBand nor RoCE.
    #[error("{0} is neither an InfiniBand nor a RoCE device; use another link")]
    UnsupportedTransport(String),
    /// The private data has this many bytes, which is too many.
    #[error("{0} bytes of private data do not fit; the most is {PRIVATE_DATA_LIMIT}")]
    PrivateDataTooLong(usize),
    /// A step was taken before the one that it needs.
    #[error("{0}")]
    OutOfOrder(&'static str),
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

impl CmError {
    pub(super) fn call<E: Into<io::Error>>(call: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Call {
            call,
            cause: cause.into(),
        }
    }
}

/// librdmacm returns -1 and sets errno.
pub(super) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
