//! The side that has lent device memory which the holder cannot reach.

use mr_registry::device::CopyKind;
use zerocopy::FromBytes;

use super::{CHUNK, State, Step};
use crate::connection::exchange::Exchange;
use crate::connection::wiring::Wires;
use crate::frame::{Header, Kind};
use crate::transfer::Requested;
use crate::{Error, Lease, Piece, Result, Rights, Span, Transfer};

impl Exchange {
    /// The `len` bytes at `offset` of a loan on a device, unless that has ended.
    fn chunk_of(&self, loan: u64, offset: u64, len: u64) -> Result<Option<Span>> {
        let chunk = |span: &Span| {
            let chunk = span.part(offset as usize, len as usize);
            chunk.filter(|chunk| chunk.device().is_some() && chunk.len() <= CHUNK)
        };
        let chunk = self.loans.live(loan).map(|loan| chunk(&loan.span));
        chunk
            .map(|chunk| chunk.ok_or(Error::Protocol("it named no chunk of a lease on a device")))
            .transpose()
    }

    /// Starts to copy a chunk to pinned memory, for the holder's step `asker`.
    pub(in crate::connection) fn stage_chunk(
        &mut self,
        loan: u64,
        asker: u64,
        body: &[u8],
    ) -> Result<()> {
        let wanted = Requested::ref_from_bytes(body)
            .map_err(|_| Error::Protocol("a request for a chunk is malformed"))?;
        let piece = Piece::from(wanted);
        let chunk = self.chunk_of(loan, piece.local, piece.len)?;
        let Some((from, device)) = chunk
            .as_ref()
            .and_then(|chunk| Some((chunk.as_ptr(), chunk.device()?)))
        else {
            self.queue_signal(Kind::Staged, asker);
            return Ok(());
        };
        let mut bounce = device.staging(piece.len as usize)?;
        let ends = (from, bounce.as_mut_ptr());
        let step = self.staging.steps.insert(Step {
            job: None,
            piece,
            bounce: Some(bounce),
            state: State::Answering(asker),
        });
        self.counters.staged_bytes += piece.len;
        self.counters.moved_bytes += piece.len;
        // SAFETY: the loan stands, and ends only after its copies. The step keeps the buffer.
        unsafe {
            self.staging
                .copy(device, CopyKind::DeviceToHost, ends, step, Some(loan))
        }
    }

    pub(super) fn lend_chunk(
        &mut self,
        wires: &mut Wires,
        step: usize,
        asker: u64,
        loan: Option<u64>,
    ) {
        let stands = loan.is_some_and(|loan| self.loans.live(loan).is_some());
        let Some(bounce) = self.staging.steps[step].bounce.as_ref().filter(|_| stands) else {
            self.staging.steps.remove(step);
            return self.send(wires, Header::new(Kind::Staged, asker, 0, 0), [&[], &[]]);
        };
        let lease = self.lend(wires, step as u64, Span::of(bounce), Rights::Read, true);
        self.staging.steps[step].state = State::Lent(lease);
        self.send_lease(wires, Kind::Staged, asker, 0, &lease);
    }

    /// Starts to read all of `source` into a loan, from `offset` on.
    pub(super) fn pull(
        &mut self,
        wires: &mut Wires,
        loan: u64,
        offset: u64,
        source: Lease,
    ) -> Result<()> {
        if self.loans.live(loan).is_some_and(|loan| !loan.writable) {
            return Err(Error::Protocol("it wrote to a read-only lease"));
        }
        match self.chunk_of(loan, offset, source.len() as u64)? {
            None => self.give_back(wires, &source, false),
            Some(chunk) => {
                let read = Transfer::read(
                    Transfer::RESERVED_TOKEN,
                    &source,
                    chunk,
                    &[Piece::new(0, 0, source.len())],
                );
                self.dispatch(
                    wires,
                    Transfer {
                        fills: Some(loan),
                        ..read
                    },
                );
            }
        }
        Ok(())
    }
}
