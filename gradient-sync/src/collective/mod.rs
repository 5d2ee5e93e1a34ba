//! The collectives.
//!
//! Each starts with an [agreement](agreement::agree), which carries the data too if it is small.
//! Larger data is lent to every other rank, and each rank works through its own shard of it.

mod agreement;
mod butterfly;
mod call;
mod exchange;
mod job;
mod operand;
mod parts;
mod pipeline;
mod shards;
mod spread;
mod tables;

use tensor_transport::channel::{Channel, Letter};
use tensor_transport::{DType, Tensor};

pub(crate) use self::agreement::letter_limit;
use self::agreement::{Cargo, agree, ride_limit};
pub use self::call::Call;
pub(crate) use self::call::Spread;
pub(crate) use self::job::{Job, Source, Stage};
pub(crate) use self::operand::Operand;
pub use self::parts::Parts;
pub(crate) use self::parts::{Division, expect_len, hash};
use self::pipeline::{Pipeline, Spares};
pub(crate) use self::shards::{ALIGNMENT, Shards, chunks};
use self::tables::Tables;
use crate::kernels::Reduction;
use crate::{Error, ReduceOp, Result};

/// The queues between two ranks. Each is in order by itself.
mod lane {
    pub const CALLS: u64 = 0;
    pub const LEASES: u64 = 1;
    /// How far an owner has got with its shard, for ranks that must pull the result.
    pub const READY: u64 = 2;
    pub const PIECES: u64 = 3;
}

/// Foreign memory up to this size is copied through the pool. While that stays in cache, it costs
/// less than registering the memory or serving it to each peer.
const BOUNCE_LIMIT: usize = 1 << 20;

pub(crate) fn reduction_of(dtype: DType, op: ReduceOp) -> Result<Reduction> {
    Reduction::new(dtype, op).ok_or(Error::Unsupported { dtype, op })
}

/// What the collectives of a group reuse, so that none of them allocates.
pub(crate) struct Workspace {
    letter: Letter,
    /// The same on every rank.
    ride_limit: usize,
    partial: Vec<u8>,
    spares: Spares,
    tables: Tables<'static>,
    bounce: Option<Tensor>,
    /// Until a lease shows otherwise, peers are taken to reach the pool directly.
    pool_is_direct: bool,
}

impl Workspace {
    pub fn new() -> Self {
        Self {
            letter: Letter::default(),
            ride_limit: ride_limit(Channel::LETTER_LIMIT),
            partial: Vec::new(),
            spares: Spares::default(),
            tables: Tables::default(),
            bounce: None,
            pool_is_direct: true,
        }
    }

    /// Every rank must give the same `len`.
    pub fn allow_letters_of(&mut self, len: usize) {
        self.ride_limit = ride_limit(len.max(Channel::LETTER_LIMIT));
    }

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
        if len > self.ride_limit {
            let job = Job::in_place(len, Source::<Reduction>::Root(root));
            return self.in_place(channel, call, operand, job).await;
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
        let reduction = match reduction_of(dtype, op) {
            Ok(reduction) => reduction,
            Err(error) => return self.refuse(channel, call, error).await,
        };
        if reduction.partial_len(operand.len()) > self.ride_limit {
            let job = Job::in_place(operand.len(), Source::Everyone(reduction));
            return self.in_place(channel, call, operand, job).await;
        }
        let bytes = operand.bytes_mut()?;
        let partial = self.reduce_riding(channel, call, bytes, reduction).await?;
        reduction.finish(partial, channel.size(), bytes);
        Ok(())
    }

    /// Has the agreement reduce every rank's `bytes`, and returns the result before its rounding.
    async fn reduce_riding(
        &mut self,
        channel: &Channel,
        call: Call,
        bytes: &[u8],
        reduction: Reduction,
    ) -> Result<&[u8]> {
        self.partial.resize(self.ride_limit, 0);
        let partial = &mut self.partial[..reduction.partial_len(bytes.len())];
        reduction.widen(bytes, partial);
        agree(
            channel,
            &mut self.letter,
            call,
            Cargo::Partial(reduction, partial),
        )
        .await?;
        Ok(partial)
    }

    /// Like [`by_shards`](Self::by_shards), with a pool tensor in place of a short foreign slice.
    async fn in_place(
        &mut self,
        channel: &Channel,
        call: Call,
        mut operand: Operand<'_>,
        job: Job<impl Stage>,
    ) -> Result<()> {
        let (node, rank, len) = (channel.node(), channel.rank(), job.len);
        let is_foreign = |bytes: &[u8]| node.pool().registry().find(bytes.as_ptr(), len).is_none();
        let bounces = self.pool_is_direct && len <= BOUNCE_LIMIT && channel.size() > 1;
        if !matches!(&operand, Operand::Borrowed(bytes) if bounces && is_foreign(bytes)) {
            return self.by_shards(channel, call, operand, job).await.map(drop);
        }
        let mut bounce = match self.bounce.take().filter(|tensor| tensor.byte_len() >= len) {
            Some(tensor) => tensor,
            None => node.zeros::<u8>([len.next_power_of_two()])?,
        };
        let (is_input, is_output) = (job.reads_from(rank), job.delivers_to(rank));
        if is_input {
            bounce.as_bytes_mut()?[..len].copy_from_slice(operand.bytes()?);
        }
        let stand_in = Operand::Owned(&mut bounce, len);
        self.pool_is_direct = self.by_shards(channel, call, stand_in, job).await?;
        if is_output {
            operand
                .bytes_mut()?
                .copy_from_slice(&bounce.as_bytes()?[..len]);
        }
        self.bounce = self.pool_is_direct.then_some(bounce);
        Ok(())
    }

    /// Does `job` on `operand`, with each rank working through its own shard. Returns whether any
    /// rank reached the operand directly.
    pub async fn by_shards(
        &mut self,
        channel: &Channel,
        call: Call,
        operand: Operand<'_>,
        job: Job<impl Stage>,
    ) -> Result<bool> {
        // The leases travel with the agreement. No rank touches one before that has ended.
        let lent = Pipeline::lend(channel, &mut self.spares, operand, job).await?;
        agree(channel, &mut self.letter, call, Cargo::Nothing).await?;
        let is_direct = lent.is_direct();
        lent.work(&mut self.letter).await?;
        Ok(is_direct)
    }

    /// Fails for bad arguments, but only once it is known that every rank has the same.
    async fn refuse(&mut self, channel: &Channel, call: Call, error: Error) -> Result<()> {
        agree(channel, &mut self.letter, call, Cargo::Nothing).await?;
        Err(error)
    }
}
