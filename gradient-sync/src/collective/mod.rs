//! The collectives.
//!
//! Each starts with an [agreement](agreement::agree), which carries the data too if it is small.
//! Larger data is lent to every other rank, and each rank works through its own shard of it.

mod agreement;
mod butterfly;
mod call;
mod job;
mod operand;
mod pipeline;
mod shards;
mod tables;

use tensor_transport::DType;
use tensor_transport::channel::{Channel, Letter};

use self::agreement::{Cargo, RIDE_LIMIT, agree};
pub use self::call::Call;
pub(crate) use self::job::{Job, Source, Stage};
pub(crate) use self::operand::Operand;
use self::pipeline::{Pipeline, Spares};
pub(crate) use self::shards::{ALIGNMENT, Shards, chunks};
use crate::kernels::Reduction;
use crate::{Error, ReduceOp, Result};

/// The queues between two ranks. Each is in order by itself.
mod lane {
    pub const CALLS: u64 = 0;
    pub const LEASES: u64 = 1;
    /// How far an owner has got with its shard, for ranks that must pull the result.
    pub const READY: u64 = 2;
}

/// What the collectives of a group reuse, so that none of them allocates.
#[derive(Default)]
pub(crate) struct Workspace {
    letter: Letter,
    partial: Vec<u8>,
    spares: Spares,
}

impl Workspace {
    pub async fn barrier(&mut self, channel: &Channel) -> Result<()> {
        agree(channel, &mut self.letter, Call::BARRIER, Cargo::Nothing).await
    }

    pub async fn broadcast(
        &mut self,
        channel: &Channel,
        call: Call,
        mut operand: Operand<'_>,
        root: usize,
    ) -> Result<()> {
        let (size, len) = (channel.size(), operand.len());
        if root >= size {
            return self
                .refuse(channel, call, Error::NoSuchRank { rank: root, size })
                .await;
        }
        if len > RIDE_LIMIT {
            let job = Job::in_place(len, Source::<Reduction>::Root(root));
            return self.by_shards(channel, call, operand, job).await;
        }
        let cargo = if channel.rank() == root {
            Cargo::Held(operand.bytes()?)
        } else {
            Cargo::Awaited(operand.bytes_mut()?)
        };
        agree(channel, &mut self.letter, call, cargo).await
    }

    pub async fn all_reduce(
        &mut self,
        channel: &Channel,
        call: Call,
        mut operand: Operand<'_>,
        dtype: DType,
        op: ReduceOp,
    ) -> Result<()> {
        let Some(reduction) = Reduction::new(dtype, op) else {
            return self
                .refuse(channel, call, Error::Unsupported { dtype, op })
                .await;
        };
        let partial_len = operand.len() / dtype.size() * reduction.accumulator_size();
        if partial_len > RIDE_LIMIT {
            let job = Job::in_place(operand.len(), Source::Everyone(reduction));
            return self.by_shards(channel, call, operand, job).await;
        }
        let bytes = operand.bytes_mut()?;
        self.partial.resize(RIDE_LIMIT, 0);
        let partial = &mut self.partial[..partial_len];
        reduction.widen(bytes, partial);
        agree(
            channel,
            &mut self.letter,
            call,
            Cargo::Partial(reduction, partial),
        )
        .await?;
        reduction.finish(partial, channel.size(), bytes);
        Ok(())
    }

    /// Does `job` on `operand`, with each rank working through its own shard.
    pub async fn by_shards(
        &mut self,
        channel: &Channel,
        call: Call,
        operand: Operand<'_>,
        job: Job<impl Stage>,
    ) -> Result<()> {
        // The leases travel with the agreement. No rank touches one before that has ended.
        let lent = Pipeline::lend(channel, &mut self.spares, operand, job).await?;
        agree(channel, &mut self.letter, call, Cargo::Nothing).await?;
        lent.work(&mut self.letter).await
    }

    /// Fails for bad arguments, but only once it is known that every rank has the same.
    async fn refuse(&mut self, channel: &Channel, call: Call, error: Error) -> Result<()> {
        agree(channel, &mut self.letter, call, Cargo::Nothing).await?;
        Err(error)
    }
}
