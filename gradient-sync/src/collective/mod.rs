//! The collectives.
//!
//! Each starts with an [agreement](agreement::agree), which carries the data too if it is small.
//! Larger data is lent to other ranks, and each rank works through its own shard of it: in a
//! [`Pipeline`], or across hosts of several ranks and in large groups in a [`Relay`].

mod agreement;
mod bounce;
mod butterfly;
mod call;
mod exchange;
mod hosts;
mod job;
mod operand;
mod parts;
mod pipeline;
mod plan;
mod relay;
mod rouse;
mod route;
mod shards;
mod site;
mod spread;
mod stand_in;
mod tables;

use std::sync::Arc;

use tensor_transport::{DType, Element, Tensor};
use zerocopy::IntoBytes;

use self::agreement::{Cargo, agree};
pub use self::call::Call;
pub(crate) use self::call::{ServerCall, Spread};
pub(crate) use self::hosts::NO_HOST;
pub(crate) use self::job::{
    Aside, Destination, Job, Owners, Recipe, Source, Stage, Store, Terms, bytes_of,
};
pub(crate) use self::operand::{Operand, Operands};
pub use self::parts::Parts;
pub(crate) use self::parts::{Division, expect_len, hash};
use self::pipeline::Pipeline;
pub(crate) use self::plan::{Extent, Plan, Planner};
use self::relay::{Relay, RelayTables};
pub(crate) use self::route::Route;
pub(crate) use self::shards::{ALIGNMENT, Shards, chunks};
use self::site::Scratch;
pub(crate) use self::site::Site;
use self::tables::Tables;
use crate::channel::Communicator;
use crate::kernels::Reduction;
use crate::{Error, ReduceOp, Result};

/// The queues between two ranks. On each, the letters are in order, and so are the leases.
mod tag {
    pub const CALLS: u64 = 0;
    /// Leases on what is to be combined, and word of how much of it is ready.
    pub const INPUTS: u64 = 1;
    /// The same for results.
    pub const RESULTS: u64 = 2;
    pub const PIECES: u64 = 3;
    pub const NUDGES: u64 = 4;
}

pub(crate) fn reduction_of(dtype: DType, op: ReduceOp) -> Result<Reduction> {
    Reduction::new(dtype, op).ok_or(Error::Unsupported { dtype, op })
}

/// What the collectives of a group reuse, so that none of them allocates.
pub(crate) struct Workspace {
    route: Arc<Route>,
    partial: Vec<u8>,
    tables: Tables,
    relay_tables: RelayTables,
    scratch: Scratch,
    bounce: Option<Tensor>,
    /// False once a call has shown that every link is TCP, where a copy in the pool gains nothing.
    pool_is_direct: bool,
}

impl Workspace {
    pub fn new(route: Arc<Route>) -> Self {
        Self {
            route,
            partial: Vec::new(),
            scratch: Scratch::default(),
            relay_tables: RelayTables::default(),
            tables: Tables::default(),
            bounce: None,
            pool_is_direct: true,
        }
    }

    /// Operands up to this length may ride along, and so must be the host's.
    pub fn ride_limit(&self) -> usize {
        self.route.ride_limit
    }

    /// Ends once every rank has entered `call`.
    pub async fn agree_on(&mut self, communicator: &Communicator, call: Call) -> Result<()> {
        agree(communicator, &self.route, call, Cargo::Nothing).await
    }

    pub async fn broadcast(
        &mut self,
        communicator: &Communicator,
        call: Call,
        mut operand: Operand<'_>,
        root: usize,
    ) -> Result<()> {
        let (size, len) = (communicator.size(), operand.len());
        if root >= size {
            return self
                .refuse(communicator, call, Error::NoSuchRank { rank: root, size })
                .await;
        }
        if len > self.route.ride_limit {
            let job = Job::in_place(len, 1, size, Source::Root(root));
            return self.in_place(communicator, call, operand, job).await;
        }
        let cargo = if communicator.rank() == root {
            Cargo::Held(operand.bytes()?)
        } else {
            Cargo::Awaited(operand.bytes_mut()?)
        };
        agree(communicator, &self.route, call, cargo).await
    }

    pub async fn all_reduce(
        &mut self,
        communicator: &Communicator,
        call: Call,
        mut operand: Operand<'_>,
        dtype: DType,
        op: ReduceOp,
    ) -> Result<()> {
        let reduction = match reduction_of(dtype, op) {
            Ok(reduction) => reduction,
            Err(error) => return self.refuse(communicator, call, error).await,
        };
        if reduction.partial_len(operand.len()) > self.route.ride_limit {
            let (element, size) = (dtype.size(), communicator.size());
            let source = Source::Everyone(Recipe::plain(reduction, size));
            let job = Job::in_place(operand.len() / element, element, size, source);
            return self.in_place(communicator, call, operand, job).await;
        }
        let bytes = operand.bytes_mut()?;
        if reduction.partial_len(bytes.len()) == bytes.len() {
            let cargo = Cargo::Partial(reduction, bytes);
            agree(communicator, &self.route, call, cargo).await?;
            reduction.finish_in_place(bytes, communicator.size());
        } else {
            let partial = self
                .reduce_riding(communicator, call, bytes, reduction)
                .await?;
            reduction.finish(partial, communicator.size(), bytes);
        }
        Ok(())
    }

    /// An all-reduce of a few numbers, as a part of `call`.
    pub async fn combine<T: Element>(
        &mut self,
        communicator: &Communicator,
        call: Call,
        values: &mut [T],
        op: ReduceOp,
    ) -> Result<()> {
        let operand = Operand::Borrowed(values.as_mut_bytes());
        self.all_reduce(communicator, call, operand, T::DTYPE, op)
            .await
    }

    /// Has the agreement reduce every rank's `bytes`, and returns the result before its rounding.
    async fn reduce_riding(
        &mut self,
        communicator: &Communicator,
        call: Call,
        bytes: &[u8],
        reduction: Reduction,
    ) -> Result<&[u8]> {
        self.partial.resize(self.route.ride_limit, 0);
        let partial = &mut self.partial[..reduction.partial_len(bytes.len())];
        reduction.widen(bytes, partial);
        agree(
            communicator,
            &self.route,
            call,
            Cargo::Partial(reduction, partial),
        )
        .await?;
        Ok(partial)
    }

    /// Does `job`, with each rank working through its own shard. Returns whether any rank reached
    /// this one's memory directly.
    pub async fn by_shards(
        &mut self,
        communicator: &Communicator,
        call: Call,
        operands: Operands<'_>,
        job: Job<'_, impl Stage>,
    ) -> Result<bool> {
        let has_root = matches!(job.source, Source::Root(_));
        // The leases travel with the agreement. No rank touches one before that has ended.
        if let Some(hosts) = self.route.hosts.as_ref().filter(|_| !has_root) {
            let spares = (&mut self.relay_tables, &mut self.scratch);
            let lent = Relay::lend(communicator, hosts, spares, operands, job).await?;
            agree(communicator, &self.route, call, Cargo::Nothing).await?;
            let is_direct = lent.is_direct();
            return lent.work().await.map(|()| is_direct);
        }
        let spares = (&mut self.tables, &mut self.scratch);
        let lent = Pipeline::lend(communicator, spares, operands, job).await?;
        agree(communicator, &self.route, call, Cargo::Nothing).await?;
        let is_direct = lent.is_direct();
        lent.work().await.map(|()| is_direct)
    }

    /// Fails for bad arguments, but only once it is known that every rank has the same.
    async fn refuse(
        &mut self,
        communicator: &Communicator,
        call: Call,
        error: Error,
    ) -> Result<()> {
        self.agree_on(communicator, call).await?;
        Err(error)
    }
}
