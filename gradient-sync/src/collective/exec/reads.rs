//! Ranks read pieces of each other's tensors, in a pattern that each has worked out by itself.
//!
//! Nothing is lent for writing, so a failure leaves no peer that could still write.

use std::ops::Range;

use smallvec::SmallVec;
use tensor_transport::communicator::{Access, Communicator, Span, copy, span_of};
use tensor_transport::{ErrorKind, Location, Piece, Tensor};

use super::{Executor, send, tag};
use crate::{Error, Result};

/// What this rank reads of one rank's tensor.
pub(crate) struct Read {
    pub from: usize,
    /// Bytes there, each with where they start here.
    pub pieces: SmallVec<[(Range<usize>, usize); 1]>,
}

impl Read {
    /// The first `len` bytes, to the same place.
    pub fn whole(from: usize, len: usize) -> Self {
        let pieces = [(0..len, 0)].into();
        Self { from, pieces }
    }
}

fn part(span: &Span, start: usize, len: usize) -> Span {
    span.part(start, len).expect("a piece lies in its tensor")
}

impl Executor {
    /// Lends `own` to the `readers`, and does the `reads` into `target`, which may be from this rank
    /// too. With no `own`, it lends the target, of which no rank reads what another writes.
    pub async fn read_pieces(
        &mut self,
        (own, readers): (Option<&Tensor>, &[usize]),
        (target, reads): (&mut Tensor, &[Read]),
    ) -> Result<()> {
        let (communicator, rank) = (&*self.communicator, self.topology.rank);
        if !target.is_writable() {
            return Err(Error::Transport(ErrorKind::ReadOnly.into()));
        }
        let (lent, local) = (span_of(own.unwrap_or(target)), span_of(target));
        let remote = || reads.iter().filter(|it| it.from != rank);
        let others = readers.iter().copied().chain(remote().map(|it| it.from));
        others.for_each(|other| communicator.connect(other));
        let mut leases = SmallVec::<[_; 2]>::new();
        for &to in readers {
            // SAFETY: the tensor is borrowed for longer than the lease, and what is read is not written.
            let lease = unsafe { communicator.expose(to, tag::READ, lent.clone(), Access::Read) };
            leases.push(lease.await?);
        }
        let (mut windows, mut transfers) = (SmallVec::<[_; 2]>::new(), SmallVec::<[_; 2]>::new());
        for Read { from, pieces } in remote() {
            let window = communicator.attach(*from, tag::READ).await?;
            let piece =
                |(there, here): &(Range<usize>, _)| Piece::new(*here, there.start, there.len());
            let pieces = SmallVec::<[_; 1]>::from_iter(pieces.iter().map(piece));
            if !pieces.is_empty() {
                // SAFETY: the target is borrowed for longer than the transfer, which checks the pieces.
                transfers.push(unsafe { window.read(local.clone(), &pieces) });
            }
            windows.push(window);
        }
        let copies = reads.iter().filter(|it| it.from == rank && own.is_some());
        for (from, to) in copies.flat_map(|it| &it.pieces) {
            let (from, to) = (
                part(&lent, from.start, from.len()),
                part(&local, *to, from.len()),
            );
            // SAFETY: the tensors are borrowed and apart, and the pieces do not overlap.
            unsafe { copy(&from, &to) }?;
            communicator.yield_now().await;
        }
        for transfer in transfers {
            transfer.await?;
        }
        windows.into_iter().try_for_each(|it| it.release())?;
        for lease in &mut leases {
            lease.await?;
        }
        Ok(())
    }

    /// Gives all of `own` to one rank, and fills `target` from another.
    pub async fn pass_on(
        &mut self,
        (own, to): (&Tensor, usize),
        (target, from): (&mut Tensor, usize),
    ) -> Result<()> {
        let is_short = |it: &Tensor| {
            it.location() == Location::Host && it.byte_len() <= Communicator::MESSAGE_LIMIT
        };
        let (sends, receives) = (is_short(own), is_short(target));
        if sends {
            send(&self.communicator, to, tag::READ, &[], own.as_bytes()?).await?;
        }
        let (readers, reads) = ([to], [Read::whole(from, target.byte_len())]);
        let (readers, reads) = (&readers[sends.into()..], &reads[receives.into()..]);
        (self.read_pieces((Some(own), readers), (target, reads))).await?;
        if receives {
            let bytes = target.as_bytes_mut()?;
            let keep = |it: &[u8]| (it.len() == bytes.len()).then(|| bytes.copy_from_slice(it));
            let kept = self.communicator.recv(from, tag::READ, keep).await?;
            kept.ok_or(Error::Garbled { rank: from })?;
        }
        Ok(())
    }
}
