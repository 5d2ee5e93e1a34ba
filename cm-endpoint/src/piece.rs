//! The pieces of a transfer, and how they are cut into chunks.

use parking_lot::Mutex;
use smallvec::SmallVec;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::VecPool;

/// Shared, because one thread may start a transfer and another end it. Nobody waits for the lock,
/// which a forked child could find held for good.
static SPARES: Mutex<VecPool<Piece>> = Mutex::new(VecPool::new(16));

/// A segment, or scatter-gather entry: a run of bytes to move, by its offsets in the local span and
/// in the peer's lease.
#[doc(alias("segment", "SGE"))]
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

/// Hands out a list of pieces in chunks no longer than a link can take.
#[derive(Debug)]
pub(crate) struct PieceCursor {
    pieces: SmallVec<[Piece; 1]>,
    index: usize,
    taken: u64,
}

impl PieceCursor {
    pub fn new(pieces: impl IntoIterator<Item = Piece>) -> Self {
        let pieces = pieces.into_iter();
        let mut list = match pieces.size_hint().0 {
            0 | 1 => SmallVec::new(),
            len => SmallVec::from_vec(match SPARES.try_lock() {
                Some(mut spares) => spares.take(len),
                None => Vec::with_capacity(len),
            }),
        };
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

impl Drop for PieceCursor {
    fn drop(&mut self) {
        if self.pieces.spilled()
            && let Some(mut spares) = SPARES.try_lock()
        {
            spares.put(std::mem::take(&mut self.pieces).into_vec());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_tile_pieces_beyond_four_gibibytes() {
        let limit = 8 << 20;
        for len in [1, 30 << 20, (1 << 31) + 1, (1 << 32) + 5] {
            let mut cursor = PieceCursor::new([Piece::new(9, 9, 0), Piece::new(7, 1 << 32, len)]);
            let mut covered = 0;
            while let Some(chunk) = cursor.take(limit) {
                assert_eq!(
                    chunk,
                    Piece::new(7 + covered, (1 << 32) + covered, limit.min(len - covered))
                );
                covered += chunk.len as usize;
            }
            assert_eq!(covered, len);
            assert!(cursor.is_finished());
        }
    }
}
