//! One-sided transfers.

use crate::piece::PieceCursor;
use crate::{Error, Lease, Piece, Result, Span};

/// How a transfer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every byte was moved.
    Done,
    /// The owner ended the lease first. Bytes that were read cannot be trusted.
    Revoked,
    /// It was cancelled here. Some bytes may have been moved.
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// A read or write of a peer's lease, to give to [`Connection::start`](crate::Connection::start).
#[derive(Debug)]
pub struct Transfer {
    pub(crate) token: u64,
    pub(crate) direction: Direction,
    pub(crate) lease: Lease,
    pub(crate) local: Span,
    pub(crate) cursor: PieceCursor,
    pub(crate) notice: Option<u32>,
    pub(crate) confirmed: bool,
    /// Where the connection keeps the local buffer, if it owns it.
    pub(crate) held: Option<usize>,
    /// The chunk of a staged transfer that this moves.
    pub(crate) chunk: Option<usize>,
    /// The lease that this fills, if it is made for the peer.
    pub(crate) fills: Option<u64>,
}

impl Transfer {
    /// How many bits of a [`notice`](Self::notice) reach the peer.
    pub const NOTICE_BITS: u32 = 22;

    /// The token of the transfers that a connection makes for its peer. Cancelling it fails those.
    pub(crate) const RESERVED_TOKEN: u64 = u64::MAX;

    /// Reads `pieces` of `lease` into `local`. `token` comes back in the completion. It may be
    /// anything but `u64::MAX`, which the connection uses for itself.
    pub fn read(token: u64, lease: &Lease, local: Span, pieces: &[Piece]) -> Self {
        let cursor = PieceCursor::new(pieces.iter().copied());
        Self {
            token,
            direction: Direction::Read,
            lease: *lease,
            local,
            cursor,
            notice: None,
            confirmed: true,
            held: None,
            chunk: None,
            fills: None,
        }
    }

    /// Writes `pieces` of `local` into `lease`. It is done once the bytes are in the owner's memory.
    pub fn write(token: u64, lease: &Lease, local: Span, pieces: &[Piece]) -> Self {
        Self {
            direction: Direction::Write,
            ..Self::read(token, lease, local, pieces)
        }
    }

    /// Adds immediate data: the peer gets an [`Event::Notice`](crate::Event::Notice) once the bytes
    /// have moved. A write of one piece is then a single RDMA WRITE with immediate. It arrives
    /// once, even if a rail fails.
    #[doc(alias = "immediate")]
    #[must_use]
    pub fn notice(mut self, number: u32) -> Self {
        self.notice = Some(number & ((1 << Self::NOTICE_BITS) - 1));
        self
    }

    /// Lets a write in frames be done as soon as they have left, which saves a round trip. What is
    /// sent afterwards still arrives after its bytes, but if the owner revokes the lease first they
    /// are dropped, and nothing here says so.
    #[must_use]
    pub fn unconfirmed(mut self) -> Self {
        self.confirmed = false;
        self
    }

    /// Whether the connection made it, so that no event tells of it.
    pub(crate) fn is_internal(&self) -> bool {
        self.chunk.is_some() || self.fills.is_some()
    }

    pub(crate) fn involves_device(&self) -> bool {
        self.lease.is_on_device() || self.local.device().is_some()
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.direction == Direction::Write && !self.lease.is_writable() {
            return Err(Error::ReadOnly);
        }
        for &Piece { local, remote, len } in self.cursor.pieces() {
            let sides = [
                ("local", local, self.local.len()),
                ("peer's", remote, self.lease.len()),
            ];
            for (side, offset, size) in sides {
                let size = size as u64;
                if offset.checked_add(len).is_none_or(|end| end > size) {
                    return Err(Error::OutOfRange {
                        side,
                        offset,
                        len,
                        size,
                    });
                }
            }
        }
        Ok(())
    }
}
