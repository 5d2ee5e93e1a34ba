//! The collectives whose data is small enough to travel with the consistency check.

use tensor_transport::DType;

use super::check::Payload;
use super::{Executor, Operands};
use crate::collective::plan::{Work, reduction_of};
use crate::collective::{Destination, Plan, bytes_of};
use crate::{ReduceOp, Result};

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
}
