//! Runs plans. All of the collectives' `unsafe` code is under this module.

mod bounce;
mod check;
mod eager;
mod kernel;
mod memory;
mod operand;
mod run;
mod staging;
mod wake;

use std::slice;
use std::sync::Arc;

use tensor_transport::communicator::Communicator;
use tensor_transport::{Element, Location};
use zerocopy::IntoBytes;

use self::kernel::Arithmetic;
pub(crate) use self::kernel::{ChunkKernel, ReduceOnly, ReduceSpec, Sources};
pub(crate) use self::memory::Backend;
use self::memory::{Purpose, Workspace};
pub(crate) use self::operand::{Operand, Operands};
use self::run::Tables;
use super::algorithms::{Job, JobSchedule, Pairwise, Source};
use super::plan::Work;
use super::select::{Algorithm, Collective, select};
use super::{Call, Destination, Partition, Plan, Planner, Topology, hash};
use crate::kernels::Reduction;
use crate::{Error, ReduceOp, Result};

/// The tags of messages that are about no [buffer](super::schedule::Buffer).
mod tag {
    pub const CHECK: u64 = 0;
    pub const WAKE: u64 = 4;
    pub const SIGNAL: u64 = 5;
}

/// Every message of the collectives leaves here, where a fuzzer may forge it.
#[inline]
fn send(
    communicator: &Communicator,
    to: usize,
    tag: u64,
    head: &[u8],
    payload: &[u8],
) -> impl Future<Output = tensor_transport::Result<()>> {
    #[cfg(any(test, fuzzing))]
    return crate::fuzz::send_forged(communicator, to, tag, [head, payload].concat());
    #[cfg(not(any(test, fuzzing)))]
    communicator.send(to, tag, head, payload)
}

/// Runs one collective at a time, and keeps what they reuse, so that none of them allocates.
pub(crate) struct Executor {
    topology: Arc<Topology>,
    /// The data of one message.
    message: Vec<u8>,
    tables: Tables,
    workspace: Workspace,
}

impl Executor {
    pub fn new(topology: Arc<Topology>) -> Self {
        Self {
            topology,
            message: Vec::new(),
            tables: Tables::default(),
            workspace: Workspace::default(),
        }
    }

    pub fn planner(&self) -> Planner {
        Planner {
            rank: self.topology.rank,
            size: self.topology.size,
        }
    }

    /// Each list stands for its operands laid end to end. A plan that works in place has no inputs.
    pub async fn execute(
        &mut self,
        communicator: &Communicator,
        plan: &Plan,
        inputs: &mut [Operand<'_>],
        outputs: &mut [Operand<'_>],
    ) -> Result<()> {
        let algorithm = plan.algorithm(&self.topology);
        let is_plain = |list: &[Operand<'_>]| match list {
            [only] => only.location() == Location::Host,
            _ => list.is_empty(),
        };
        // A short call feels each layer of futures.
        if algorithm == Algorithm::RecursiveDoubling && is_plain(inputs) && is_plain(outputs) {
            let operands = Operands::first_of(plan, inputs.first_mut(), outputs.first_mut());
            return self.run_eager(communicator, plan, operands).await;
        }
        (self.run_staged(communicator, plan, algorithm, inputs, outputs)).await
    }

    /// An all-reduce of a few numbers, as a part of `call`.
    pub async fn combine<T: Element>(
        &mut self,
        communicator: &Communicator,
        call: Call,
        values: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        let plan = self.planner().all_reduce((T::DTYPE, values.len()), op);
        let values = &mut [Operand::Borrowed(values.as_mut_bytes())];
        (self.execute(communicator, &plan.within(call), &mut [], values)).await
    }

    /// Broadcasts bytes, as a part of `call`.
    pub async fn broadcast(
        &mut self,
        communicator: &Communicator,
        call: Call,
        mut bytes: Operand<'_>,
        root: usize,
    ) -> Result<()> {
        let plan = self.planner().broadcast((u8::DTYPE, bytes.len()), root);
        let bytes = slice::from_mut(&mut bytes);
        (self.execute(communicator, &plan.within(call), &mut [], bytes)).await
    }

    /// Has `kernel` make each rank's shard: of all the ranks' inputs, or with no `spec` of what its
    /// rank has.
    pub async fn update(
        &mut self,
        communicator: &Communicator,
        call: Call,
        operands: Operands<'_>,
        (shards, destination): (&Partition, Destination),
        spec: Option<ReduceSpec<'_>>,
        kernel: &mut dyn ChunkKernel,
    ) -> Result<()> {
        let algorithm = select(Collective::Update, shards.len(), &self.topology);
        let source = spec.map_or(Source::Kernel, |spec| spec.source(false));
        let (job, arithmetic) = ((shards, source, destination), Arithmetic { spec, kernel });
        (self.run_job(communicator, call, algorithm, job, operands, arithmetic)).await
    }

    /// The operands are where the algorithm needs them.
    async fn run_algorithm(
        &mut self,
        communicator: &Communicator,
        plan: &Plan,
        algorithm: Algorithm,
        mut operands: Operands<'_>,
    ) -> Result<()> {
        let (call, rank, size) = (plan.call, self.topology.rank, self.topology.size);
        let (mut kernel, bytes) = (
            ReduceOnly,
            Partition::shards(operands.output.len(), 1, size),
        );
        let arithmetic = Arithmetic::none(&mut kernel);
        if let (Work::Gather(parts, _), true) = (&plan.work, plan.is_in_place) {
            operands.part = Some(parts.bytes_of(rank));
        }
        let job = match plan.work {
            _ if algorithm == Algorithm::RecursiveDoubling => {
                return self.run_eager(communicator, plan, operands).await;
            }
            Work::Broadcast(_, root) => (&bytes, Source::Root(root), Destination::Everyone),
            Work::Reduce(reduction, ref shards, destination) => {
                let job = (reduction, shards, destination);
                return self
                    .reduce(communicator, call, algorithm, job, operands)
                    .await;
            }
            Work::Gather(ref parts, _) if algorithm != Algorithm::Pairwise => {
                (parts, Source::Part, Destination::Everyone)
            }
            _ => return self.exchange(communicator, plan, operands).await,
        };
        (self.run_job(communicator, call, algorithm, job, operands, arithmetic)).await
    }

    async fn reduce(
        &mut self,
        communicator: &Communicator,
        call: Call,
        algorithm: Algorithm,
        (reduction, shards, mut destination): (Reduction, &Partition, Destination),
        operands: Operands<'_>,
    ) -> Result<()> {
        let spec = ReduceSpec::plain(reduction, self.topology.size);
        let source = spec.source(destination == Destination::Everyone);
        if self.can_bounce(algorithm, destination) {
            return self
                .all_reduce_among_few(communicator, call, spec, operands.output)
                .await;
        }
        // A reduce leaves the other ranks' values as they are, so their results go elsewhere.
        let (mut elsewhere, mut len) = (None, shards.bytes_of(self.topology.rank).len());
        if let Destination::Root(root) = destination {
            if algorithm == Algorithm::Hierarchical {
                (destination, len) = (Destination::Everyone, shards.len());
            }
            if root != self.topology.rank {
                let place = (operands.output.location(), Purpose::Result);
                elsewhere = Some(self.workspace.take(communicator, place, len).await?);
            }
        }
        let Operands { input, output, .. } = operands;
        let operands = match &mut elsewhere {
            Some(tensor) => Operands::new(Some(output), Operand::Owned(tensor, 0..len)),
            None => Operands::new(input, output),
        };
        let (job, spec, kernel) = ((shards, source, destination), Some(spec), &mut ReduceOnly);
        let arithmetic = Arithmetic { spec, kernel };
        (self.run_job(communicator, call, algorithm, job, operands, arithmetic)).await?;
        self.workspace
            .keep(communicator.node(), Purpose::Result, elsewhere);
        Ok(())
    }

    async fn run_job(
        &mut self,
        communicator: &Communicator,
        call: Call,
        algorithm: Algorithm,
        (shards, source, destination): (&Partition, Source, Destination),
        operands: Operands<'_>,
        arithmetic: Arithmetic<'_>,
    ) -> Result<()> {
        let topology = &*self.topology;
        let job = Job {
            topology,
            shards,
            source,
            destination,
            is_on_device: operands.location() != Location::Host,
        };
        let schedule = JobSchedule::new(algorithm, job);
        let writes = source != Source::Root(topology.rank);
        let state = (topology, &mut self.tables, &mut self.workspace);
        let run = run::Run::new(communicator, call, state, operands, writes, arithmetic)?;
        run.follow(schedule.get()).await
    }

    /// A gather, a scatter or an all-to-all.
    async fn exchange(
        &mut self,
        communicator: &Communicator,
        plan: &Plan,
        operands: Operands<'_>,
    ) -> Result<()> {
        let (topology, rank) = (&*self.topology, self.topology.rank);
        let whole_if =
            |holds, parts: &Partition| 0..usize::from(holds) * parts.bytes_of(rank).len();
        let piece_for = |to| match &plan.work {
            Work::Gather(parts, _) => whole_if(plan.writes_output(to), parts),
            Work::Scatter(parts, root) if *root == rank => parts.bytes_of(to),
            Work::AllToAll([sent, _]) => sent.bytes_of(to),
            _ => 0..0,
        };
        let place_of = |from| match &plan.work {
            Work::Gather(parts, _) if plan.writes_output(rank) => parts.bytes_of(from),
            Work::Scatter(parts, root) => whole_if(from == *root, parts),
            Work::AllToAll([_, expected]) => expected.bytes_of(from),
            _ => 0..0,
        };
        // No two ranks of an all-to-all have the same lists. Each piece's length is instead added to
        // a hashed sum by its sender and subtracted by its receiver, so the sum is 0 if all agree.
        let terms = (0..topology.size).map(|other| {
            let [sent, expected] = [piece_for(other).len(), place_of(other).len()];
            hash([rank, other, sent]).wrapping_sub(hash([other, rank, expected]))
        });
        let schedule = Pairwise {
            topology,
            piece_for: &piece_for,
            place_of: &place_of,
            checksum: matches!(plan.work, Work::AllToAll(_))
                .then(|| terms.fold(0, u64::wrapping_add)),
        };
        let (state, mut kernel) = (
            (topology, &mut self.tables, &mut self.workspace),
            ReduceOnly,
        );
        let (writes, arithmetic) = (plan.writes_output(rank), Arithmetic::none(&mut kernel));
        let run = run::Run::new(communicator, plan.call, state, operands, writes, arithmetic)?;
        match (run.follow(&schedule).await, &plan.work) {
            (Err(Error::PartsDiffer { .. }), Work::AllToAll(parts)) => {
                check::find_differing_parts(communicator, topology, plan.call, parts).await
            }
            (outcome, _) => outcome,
        }
    }
}
