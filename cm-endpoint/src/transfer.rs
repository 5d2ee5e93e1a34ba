//! One-sided transfers, and how they are cut into chunks.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::piece_list::PieceList;
use crate::{Error, Lease, Result, Span};

/// A run of bytes to move, by its offsets in the local span and in the peer's lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub(crate) local: u64,
    pub(crate) remote: u64,
    pub(crate) len: u64,
}

impl Piece {
    /// `len` bytes at offset `local` here and offset `remote` at the peer.
    pub fn new(local: usize, remote: usize, len: usize) -> Self {
        Self {
            local: local as u64,
            remote: remote as u64,
            len: len as u64,
        }
    }

    /// Its length.
    pub fn byte_len(&self) -> u64 {
        self.len
    }
}

/// A [`Piece`] in a read request, from the point of view of the process that serves it.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct Requested([U64; 3]);

impl From<Piece> for Requested {
    fn from(piece: Piece) -> Self {
        Self([piece.remote, piece.local, piece.len].map(U64::new))
    }
}

impl From<&Requested> for Piece {
    fn from(requested: &Requested) -> Self {
        let [local, remote, len] = requested.0.map(U64::get);
        Self { local, remote, len }
    }
}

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

/// Hands out a list of pieces in chunks no longer than a link can take.
#[derive(Debug)]
pub(crate) struct Plan {
    pieces: PieceList,
    index: usize,
    taken: u64,
}

impl Plan {
    pub fn new(pieces: impl IntoIterator<Item = Piece>) -> Self {
        let pieces = pieces.into_iter();
        let mut list = PieceList::with_capacity(pieces.size_hint().0);
        list.extend(pieces.filter(|piece| piece.len > 0));
        Self {
            pieces: list,
            index: 0,
            taken: 0,
        }
    }

    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    pub fn bytes(&self) -> u64 {
        self.pieces
            .iter()
            .fold(0, |sum, piece| sum.saturating_add(piece.len))
    }

    pub fn is_finished(&self) -> bool {
        self.index == self.pieces.len()
    }

    pub fn peek(&self, limit: usize) -> Option<Piece> {
        self.pieces.get(self.index).map(|piece| Piece {
            local: piece.local.wrapping_add(self.taken),
            remote: piece.remote.wrapping_add(self.taken),
            len: (piece.len - self.taken).min(limit as u64),
        })
    }

    #[inline]
    pub fn take(&mut self, limit: usize) -> Option<Piece> {
        let chunk = self.peek(limit)?;
        self.taken += chunk.len;
        if self.taken == self.pieces[self.index].len {
            (self.index, self.taken) = (self.index + 1, 0);
        }
        Some(chunk)
    }

    pub fn rewind(&mut self) {
        (self.index, self.taken) = (0, 0);
    }
}

/// A read or write of a peer's lease, to give to [`Connection::start`](crate::Connection::start).
#[derive(Debug)]
pub struct Transfer {
    pub(crate) token: u64,
    pub(crate) direction: Direction,
    pub(crate) lease: Lease,
    pub(crate) local: Span,
    pub(crate) plan: Plan,
    pub(crate) notice: Option<u32>,
    pub(crate) confirmed: bool,
    /// Where the connection keeps the local buffer, if it owns it.
    pub(crate) held: Option<usize>,
    /// The step of the staging that this is a part of.
    pub(crate) step: Option<usize>,
    /// The loan that this fills, if it is made for the peer.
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
        let plan = Plan::new(pieces.iter().copied());
        Self {
            token,
            direction: Direction::Read,
            lease: *lease,
            local,
            plan,
            notice: None,
            confirmed: true,
            held: None,
            step: None,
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

    /// Gives the peer an [`Event::Notice`](crate::Event::Notice) once the bytes have moved. A
    /// write of one piece is then a single RDMA WRITE with immediate. It arrives once, even if a
    /// rail fails.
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
        self.step.is_some() || self.fills.is_some()
    }

    pub(crate) fn involves_device(&self) -> bool {
        self.lease.is_on_device() || self.local.device().is_some()
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.direction == Direction::Write && !self.lease.is_writable() {
            return Err(Error::ReadOnly);
        }
        for &Piece { local, remote, len } in self.plan.pieces() {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_tile_pieces_beyond_four_gibibytes() {
        let limit = 8 << 20;
        for len in [1, 30 << 20, (1 << 31) + 1, (1 << 32) + 5] {
            let mut plan = Plan::new([Piece::new(9, 9, 0), Piece::new(7, 1 << 32, len)]);
            let mut covered = 0;
            while let Some(chunk) = plan.take(limit) {
                assert_eq!(
                    chunk,
                    Piece::new(7 + covered, (1 << 32) + covered, limit.min(len - covered))
                );
                covered += chunk.len as usize;
            }
            assert_eq!(covered, len);
            assert!(plan.is_finished());
        }
    }
}
