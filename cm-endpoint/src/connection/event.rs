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
    /// Immediate data: a peer's transfer with this [`notice`](Transfer::notice) has moved its bytes.
    #[doc(alias = "immediate data")]
    Notice(u32),
    /// The peer has exposed a buffer with [`Connection::lend_buffer`]. This comes in order with its
    /// messages.
    #[doc(alias = "exposed")]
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
