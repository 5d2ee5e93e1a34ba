//! What a connection reports.

use mr_registry::Buffer;

#[cfg(doc)]
use crate::{Connection, Transfer};
use crate::{Lease, Outcome};

/// Something that happened on a connection.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The peer's next message. Messages arrive once each, in the order they were sent.
    Message(&'a [u8]),
    /// A transfer has ended, and its local memory is free again.
    #[non_exhaustive]
    Finished {
        /// As given to the [`Transfer`].
        token: u64,
        /// How it ended.
        outcome: Outcome,
    },
    /// The peer is done with a lease, and the lent memory is free again.
    #[non_exhaustive]
    Released {
        /// As given to [`Connection::lend`].
        token: u64,
        /// As the peer gave to [`Connection::release`].
        succeeded: bool,
    },
    /// A peer's transfer with this [`notice`](Transfer::notice) has moved its bytes.
    Notice(u32),
    /// The peer has called [`Connection::lend_buffer`]. This comes in order with its messages.
    #[non_exhaustive]
    Lent {
        /// To read or write, and then to [`release`](Connection::release).
        lease: Lease,
        /// What the peer said about it.
        message: &'a [u8],
    },
    /// The peer is done with a buffer from [`Connection::lend_buffer`].
    #[non_exhaustive]
    Returned {
        /// As given with the buffer.
        token: u64,
        /// As the peer gave to [`Connection::release`].
        succeeded: bool,
        /// The buffer, with whatever the peer wrote.
        buffer: Buffer,
    },
    /// A [`Connection::read_into`] or [`Connection::write_from`] has ended.
    #[non_exhaustive]
    Transferred {
        /// As given with the buffer.
        token: u64,
        /// How it ended.
        outcome: Outcome,
        /// The buffer, with whatever was read.
        buffer: Buffer,
    },
}

/// What a connection has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// Messages sent.
    pub messages_sent: u64,
    /// Messages received.
    pub messages_received: u64,
    /// Bytes in the messages sent.
    pub message_bytes: u64,
    /// Bytes that this end's transfers moved from buffer to buffer, with no copy on the way.
    pub direct_bytes: u64,
    /// Bytes of either end's transfers that travelled in frames. On TCP they go straight between
    /// buffer and socket; on the other links each end copies them once.
    pub served_bytes: u64,
    /// Bytes that this end has seen move so far, by any path, those of unfinished transfers
    /// included. It tells a slow transfer from one that is stuck.
    pub moved_bytes: u64,
    /// Bytes that a device here copied through pinned memory.
    pub staged_bytes: u64,
    /// Registrations made for one lease or transfer of foreign memory.
    pub registrations: u64,
    /// RDMA work requests posted to send queues, probes apart.
    pub work_requests: u64,
    /// Frames and chunks sent again after a rail failed.
    pub retries: u64,
    /// RDMA rails that are up now.
    pub rails: u64,
    /// This end's leases that the peer has yet to release.
    pub leases: u64,
}
