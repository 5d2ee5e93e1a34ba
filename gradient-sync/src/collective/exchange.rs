//! Each rank gives some of its bytes to each other rank: short pieces in letters, long ones by lease.

use std::mem;
use std::ops::Range;

use tensor_transport::communicator::{Access, Span, copy};

use super::pipeline::others;
use super::tables::Tables;
use super::{Operand, chunks, tag};
use crate::channel::{Communicator, Piece};
use crate::{Error, Result};

/// Up to this size, a piece goes at once and needs no answer.
const LETTER_BYTES: usize = 8 * 1024;
/// The most of its own piece that a rank copies between two passes over its connections.
const COPY_BYTES: usize = 1 << 20;

/// An exchange whose pieces are on offer. Dropping it ends every transfer and lease.
pub(super) struct Exchange<'a> {
    communicator: &'a Communicator,
    tables: Tables,
    spare: &'a mut Tables,
    room: &'a mut Vec<u8>,
    own_piece: Span,
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        *self.spare = mem::take(&mut self.tables).emptied();
    }
}

fn part(span: &Span, bytes: Range<usize>) -> Span {
    let part = span.part(bytes.start, bytes.len());
    part.expect("the parts were checked against the buffer")
}

impl<'a> Exchange<'a> {
    /// Offers each rank the bytes of `source` that `piece_for` gives.
    pub async fn offer(
        communicator: &'a Communicator,
        spares: (&'a mut Tables, &'a mut Vec<u8>),
        mut source: Operand<'a>,
        piece_for: impl Fn(usize) -> Range<usize>,
    ) -> Result<Self> {
        let source = source.span(communicator.node(), false)?;
        Self::offer_span(communicator, spares, source, piece_for).await
    }

    /// Offers each rank this one's part of `all`, and after `agreement` fills in the others'.
    pub async fn in_place(
        communicator: &'a Communicator,
        spares: (&'a mut Tables, &'a mut Vec<u8>),
        mut all: Operand<'a>,
        place_of: impl Fn(usize) -> Range<usize>,
        agreement: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let all = all.span(communicator.node(), true)?;
        let own = |_| place_of(communicator.rank());
        let exchange = Self::offer_span(communicator, spares, all.clone(), own).await?;
        agreement.await?;
        exchange.fill(all, place_of).await
    }

    /// The caller has borrowed `source` for `'a`.
    async fn offer_span(
        communicator: &'a Communicator,
        (spare, room): (&'a mut Tables, &'a mut Vec<u8>),
        source: Span,
        piece_for: impl Fn(usize) -> Range<usize>,
    ) -> Result<Self> {
        let mut exchange = Self {
            communicator,
            tables: mem::take(spare),
            spare,
            room,
            own_piece: part(&source, piece_for(communicator.rank())),
        };
        let takers = || others(communicator).filter(|&to| !piece_for(to).is_empty());
        takers().for_each(|to| communicator.connect(to));
        for to in takers() {
            let piece = part(&source, piece_for(to));
            if piece.len() <= LETTER_BYTES {
                let room = &mut *exchange.room;
                room.resize(room.len().max(LETTER_BYTES), 0);
                // SAFETY: the source is borrowed, and the room is long enough.
                unsafe { copy(&piece, &Span::foreign(room.as_mut_ptr(), piece.len())) }?;
                communicator
                    .send(to, tag::PIECES, &[], &room[..piece.len()])
                    .await?;
                continue;
            }
            // SAFETY: the source is borrowed for as long as the exchange lives, whose drop ends the loan.
            let loan = unsafe { communicator.expose(to, tag::PIECES, piece, Access::Read) }.await?;
            exchange.tables.loans.push(loan);
        }
        Ok(exchange)
    }

    /// Fills `into` with each rank's piece, at the disjoint places that `place_of` gives. Every rank
    /// must have agreed to the same lengths.
    pub async fn take(
        self,
        mut into: Operand<'a>,
        place_of: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let span = into.span(self.communicator.node(), true)?;
        self.fill(span, place_of).await
    }

    /// The caller has borrowed `span` exclusively for `'a`. It overlaps the source only where this
    /// rank's piece is in its place.
    async fn fill(mut self, span: Span, place_of: impl Fn(usize) -> Range<usize>) -> Result<()> {
        let communicator = self.communicator;
        let place = |rank, len| {
            let range: Range<usize> = place_of(rank);
            let part = span.part(range.start, len).filter(|_| range.len() == len);
            part.ok_or(Error::Garbled { rank })
        };
        for from in others(communicator).filter(|&from| !place_of(from).is_empty()) {
            if place_of(from).len() <= LETTER_BYTES {
                // A copy to a device would take too long with the node locked.
                let keep = |letter: &[u8]| letter.clone_into(self.room);
                communicator.recv(from, tag::PIECES, keep).await?;
                let piece = Span::foreign(self.room.as_ptr(), self.room.len());
                // SAFETY: the place lies in `into`, has this length, and no read fills it.
                unsafe { copy(&piece, &place(from, piece.len())?) }?;
                continue;
            }
            let piece = communicator.attach(from, tag::PIECES).await?;
            let len = piece.lease().len();
            // SAFETY: `into` is borrowed for as long as the exchange lives, whose drop ends the read,
            // and this place is for it alone.
            let read = unsafe { piece.read(place(from, len)?, &[Piece::new(0, 0, len)]) };
            self.tables.deliveries.push_back(read);
            piece.release()?;
        }
        let own_place = place(communicator.rank(), self.own_piece.len())?;
        let is_in_place = own_place.as_ptr() == self.own_piece.as_ptr();
        for bytes in chunks(0..self.own_piece.len(), COPY_BYTES).filter(|_| !is_in_place) {
            if bytes.start > 0 {
                communicator.yield_now().await;
            }
            // SAFETY: as for a letter, and the source is borrowed too.
            unsafe {
                copy(
                    &part(&self.own_piece, bytes.clone()),
                    &part(&own_place, bytes),
                )
            }?;
        }
        for read in &mut self.tables.deliveries {
            read.await?;
        }
        for loan in &mut self.tables.loans {
            loan.await?;
        }
        Ok(())
    }
}
