//! The collectives whose data is small enough to travel with the consistency check.

use tensor_transport::DType;
use tensor_transport::communicator::Communicator;

use super::check::{Payload, check};
use super::{Executor, Operands};
use crate::collective::plan::{Work, reduction_of};
use crate::collective::{Destination, Plan, bytes_of};
use crate::{ReduceOp, Result};

impl Executor {
    /// The operands that the plan uses are the host's.
    pub(super) async fn run_eager(
        &mut self,
        communicator: &Communicator,
        plan: &Plan,
        operands: Operands<'_>,
    ) -> Result<()> {
        let (topology, message) = (&*self.topology, &mut self.message);
        let (call, rank, size) = (plan.call, topology.rank, topology.size);
        let (input, mut output) = (operands.input, operands.output);
        match plan.work {
            Work::Barrier => check(communicator, topology, call, Payload::Nothing).await,
            Work::Broadcast(_, root) if root == rank => {
                check(communicator, topology, call, Payload::Held(output.bytes()?)).await
            }
            Work::Broadcast(..) => {
                check(
                    communicator,
                    topology,
                    call,
                    Payload::Awaited(output.bytes_mut()?),
                )
                .await
            }
            Work::Reduce(reduction, _, Destination::Everyone) if !reduction.widens() => {
                let values = output.bytes_mut()?;
                check(
                    communicator,
                    topology,
                    call,
                    Payload::Partial(reduction, values),
                )
                .await?;
                reduction.finish_in_place(values, size);
                Ok(())
            }
            Work::Reduce(reduction, ref shards, destination) => {
                let element = reduction.accumulator_size();
                message.resize(topology.eager_limit, 0);
                let partial = &mut message[..shards.count() * element];
                reduction.widen(input.as_ref().unwrap_or(&output).bytes()?, partial);
                check(
                    communicator,
                    topology,
                    call,
                    Payload::Partial(reduction, partial),
                )
                .await?;
                let (elements, place) = match destination {
                    Destination::Root(root) if root != rank => return Ok(()),
                    Destination::Everyone | Destination::Root(_) => {
                        (0..shards.count(), 0..shards.len())
                    }
                    Destination::Owner => (shards.elements_of(rank), shards.bytes_of(rank)),
                    Destination::OwnersPart => (shards.elements_of(rank), 0..output.len()),
                };
                let partial = &partial[bytes_of(&elements, element)];
                reduction.finish(partial, size, &mut output.bytes_mut()?[place]);
                Ok(())
            }
            // Each rank gives what it has of the whole, among zeros.
            Work::Gather(ref parts, _) | Work::Scatter(ref parts, _) => {
                let (own, all) = (parts.bytes_of(rank), 0..parts.len());
                let (given, wanted) = match plan.work {
                    Work::Gather(..) => (own, all),
                    _ => (all, own),
                };
                message.resize(topology.eager_limit, 0);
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
                check(communicator, topology, call, Payload::Partial(or, whole)).await?;
                if plan.writes_output(rank) {
                    output.bytes_mut()?.copy_from_slice(&whole[wanted]);
                }
                Ok(())
            }
            Work::Refuse(ref error) => check(communicator, topology, call, Payload::Nothing)
                .await
                .and(Err(error.clone())),
            Work::Abort(ref error) => {
                communicator.abort(plan.call.name(), &error.to_string());
                Err(error.clone())
            }
            Work::AllToAll(_) => unreachable!("its pieces travel apart"),
        }
    }
}
