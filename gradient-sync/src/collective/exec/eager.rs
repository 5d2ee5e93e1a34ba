//! Data that travels in messages: with the consistency check if it is small enough, or after it.

use tensor_transport::DType;
use tensor_transport::communicator::{Span, copy};

use super::check::Payload;
use super::operand::pieces;
use super::{Executor, Operands, send};
use crate::collective::plan::{Work, reduction_of};
use crate::collective::schedule::Slice;
use crate::collective::{Destination, Plan, bytes_of};
use crate::device_slice::DeviceSlice;
use crate::{Error, ReduceOp, Result};

impl Executor {
    fn take_message(&mut self) -> Vec<u8> {
        self.message.resize(self.topology.eager_limit, 0);
        std::mem::take(&mut self.message)
    }

    /// The operands that the plan uses are the host's.
    pub(super) async fn run_eager(&mut self, plan: &Plan, operands: Operands<'_>) -> Result<()> {
        let (call, rank, size) = (plan.call, self.topology.rank, self.topology.size);
        let (input, mut output) = (operands.input, operands.output);
        match plan.work {
            Work::Barrier => self.check(call, Payload::Nothing).await,
            Work::Broadcast(_, root) if root == rank => {
                self.check(call, Payload::Held(output.bytes()?)).await
            }
            Work::Broadcast(..) => {
                self.check(call, Payload::Awaited(output.bytes_mut()?))
                    .await
            }
            Work::Reduce(reduction, _, Destination::Everyone) if !reduction.widens() => {
                let values = output.bytes_mut()?;
                self.check(call, Payload::Partial(reduction, values))
                    .await?;
                reduction.finish_in_place(values, size);
                Ok(())
            }
            Work::Reduce(reduction, ref shards, destination) => {
                let element = reduction.accumulator_size();
                let mut message = self.take_message();
                let partial = &mut message[..shards.count() * element];
                reduction.widen(input.as_ref().unwrap_or(&output).bytes()?, partial);
                self.check(call, Payload::Partial(reduction, partial))
                    .await?;
                let (elements, place) = match destination {
                    Destination::Everyone | Destination::Root(_) => {
                        (0..shards.count(), 0..shards.len())
                    }
                    Destination::Owner => (shards.elements_of(rank), shards.bytes_of(rank)),
                    Destination::OwnersPart => (shards.elements_of(rank), 0..output.len()),
                };
                let partial = &partial[bytes_of(&elements, element)];
                if plan.writes_output(rank) {
                    reduction.finish(partial, size, &mut output.bytes_mut()?[place]);
                }
                self.message = message;
                Ok(())
            }
            // Each rank gives what it has of the whole, among zeros.
            Work::Gather(ref parts, _) | Work::Scatter(ref parts, _) => {
                let (own, all) = (parts.bytes_of(rank), 0..parts.len());
                let (given, wanted) = match plan.work {
                    Work::Gather(..) => (own, all),
                    _ => (all, own),
                };
                let mut message = self.take_message();
                let whole = &mut message[..parts.len()];
                whole.fill(0);
                match &input {
                    None => whole[given.clone()].copy_from_slice(&output.bytes()?[given]),
                    Some(input) if plan.reads_input(rank) => {
                        whole[given].copy_from_slice(input.bytes()?)
                    }
                    Some(_) => {}
                }
                let or = reduction_of(DType::U8, ReduceOp::Or)?;
                self.check(call, Payload::Partial(or, whole)).await?;
                if plan.writes_output(rank) {
                    output.bytes_mut()?.copy_from_slice(&whole[wanted]);
                }
                self.message = message;
                Ok(())
            }
            Work::Refuse(ref error) => self
                .check(call, Payload::Nothing)
                .await
                .and(Err(error.clone())),
            Work::Abort(ref error) => {
                self.communicator
                    .abort(plan.call.name(), &error.to_string());
                Err(error.clone())
            }
            Work::AllToAll(_) => unreachable!("its pieces travel apart"),
        }
    }

    /// `to` names the receiver, and the sender's buffer.
    ///
    /// # Safety
    /// `span` is valid, and nothing writes it.
    pub(super) async unsafe fn send_in_messages(&mut self, span: &Span, to: Slice) -> Result<()> {
        for piece in pieces(span, self.topology.eager_limit) {
            // SAFETY: passed on to the caller.
            let piece = unsafe { DeviceSlice::from_span(piece) };
            let bytes = piece.read(&mut self.message)?;
            send(&self.communicator, to.rank, to.buffer as u64, &[], bytes).await?;
        }
        Ok(())
    }

    /// # Safety
    /// `span` is valid, and nothing else touches it.
    pub(super) async unsafe fn recv_in_messages(&mut self, from: Slice, span: &Span) -> Result<()> {
        let (rank, tag, room) = (from.rank, from.buffer as u64, &mut self.message);
        for place in pieces(span, self.topology.eager_limit) {
            let store = |message: &[u8]| {
                (message.len() == place.len())
                    .then_some(())
                    .ok_or(Error::Garbled { rank })?;
                // SAFETY: the caller vouches for the place, which has this length.
                Ok::<_, Error>(unsafe {
                    copy(&Span::foreign(message.as_ptr(), message.len()), &place)
                }?)
            };
            if place.device().is_none() {
                self.communicator.recv(rank, tag, store).await??;
            } else {
                // A copy to a device would take too long with the node locked.
                (self.communicator.recv(rank, tag, |it| it.clone_into(room))).await?;
                store(room)?;
            }
        }
        Ok(())
    }
}
