//! The collectives in which ranks give or get different parts.
//!
//! An operand that rides along with the agreement is the host's. A longer one may be a device's.

use tensor_transport::DType;
use tensor_transport::communicator::{copy, span_of};

use super::agreement::{Cargo, agree};
use super::exchange::Exchange;
use super::parts::{Division, hash};
use super::{
    Aside, Call, Destination, Job, Operand, Owners, Recipe, Source, Store, Workspace, reduction_of,
};
use crate::channel::Communicator;
use crate::kernels::Reduction;
use crate::{Error, ReduceOp, Result};

impl Workspace {
    /// Gives every rank's part to `root`, or with no root to every rank. Others' `all` is not used.
    pub async fn gather(
        &mut self,
        communicator: &Communicator,
        call: Call,
        (own, all): (Operand<'_>, Operand<'_>),
        parts: &Division,
        root: Option<usize>,
    ) -> Result<()> {
        let gets = |rank| root.is_none_or(|root| root == rank);
        let (rank, len) = (communicator.rank(), own.len());
        let mut all = if gets(rank) { all } else { Operand::none() };
        if parts.len() <= self.route.ride_limit {
            let pooled = self
                .pool_bytes(
                    communicator,
                    call,
                    parts.len(),
                    parts.of(rank).start,
                    own.bytes()?,
                )
                .await?;
            if gets(rank) {
                all.bytes_mut()?.copy_from_slice(pooled);
            }
            return Ok(());
        }
        let spares = (&mut self.tables, &mut self.partial);
        let exchange = Exchange::offer(communicator, spares, own, |to| {
            if gets(to) { 0..len } else { 0..0 }
        })
        .await?;
        agree(communicator, &self.route, call, Cargo::Nothing).await?;
        let place_of = |from| if gets(rank) { parts.of(from) } else { 0..0 };
        exchange.take(all, place_of).await
    }

    pub async fn all_gather_in_place(
        &mut self,
        communicator: &Communicator,
        call: Call,
        mut all: Operand<'_>,
        parts: &Division,
    ) -> Result<()> {
        if parts.len() <= self.route.ride_limit {
            let (all, own) = (all.bytes_mut()?, parts.of(communicator.rank()));
            let pooled = self
                .pool_bytes(communicator, call, all.len(), own.start, &all[own])
                .await?;
            all.copy_from_slice(pooled);
            return Ok(());
        }
        let spares = (&mut self.tables, &mut self.partial);
        let agreement = agree(communicator, &self.route, call, Cargo::Nothing);
        Exchange::in_place(communicator, spares, all, |rank| parts.of(rank), agreement).await
    }

    pub async fn reduce_scatter_in_place(
        &mut self,
        communicator: &Communicator,
        call: Call,
        mut all: Operand<'_>,
        parts: &Division,
        reduction: Reduction,
    ) -> Result<()> {
        if reduction.partial_len(all.len()) <= self.route.ride_limit {
            let (all, own) = (all.bytes_mut()?, parts.of(communicator.rank()));
            let partial = self
                .reduce_riding(communicator, call, all, reduction)
                .await?;
            let partial =
                &partial[reduction.partial_len(own.start)..reduction.partial_len(own.end)];
            reduction.finish(partial, communicator.size(), &mut all[own]);
            return Ok(());
        }
        let job = Job {
            owners: Owners::Given(parts),
            element: parts.element,
            source: Source::Everyone(Recipe::plain(reduction, communicator.size())),
            destination: Destination::Owner,
            stage: Store,
        };
        self.by_shards(communicator, call, all.into(), job)
            .await
            .map(drop)
    }

    /// `all` is used only on the root.
    pub async fn scatter(
        &mut self,
        communicator: &Communicator,
        call: Call,
        (all, mut own): (Operand<'_>, Operand<'_>),
        parts: &Division,
        root: usize,
    ) -> Result<()> {
        let (gives, len) = (communicator.rank() == root, own.len());
        let all = if gives { all } else { Operand::none() };
        if parts.len() <= self.route.ride_limit {
            let pooled = self
                .pool_bytes(communicator, call, parts.len(), 0, all.bytes()?)
                .await?;
            own.bytes_mut()?
                .copy_from_slice(&pooled[parts.of(communicator.rank())]);
            return Ok(());
        }
        let spares = (&mut self.tables, &mut self.partial);
        let exchange = Exchange::offer(communicator, spares, all, |to| {
            if gives { parts.of(to) } else { 0..0 }
        })
        .await?;
        agree(communicator, &self.route, call, Cargo::Nothing).await?;
        let place_of = |from| if from == root { 0..len } else { 0..0 };
        exchange.take(own, place_of).await
    }

    /// Has the agreement carry `len` bytes, of which this rank knows `own`, from `start` on.
    async fn pool_bytes(
        &mut self,
        communicator: &Communicator,
        call: Call,
        len: usize,
        start: usize,
        own: &[u8],
    ) -> Result<&[u8]> {
        self.partial.resize(self.route.ride_limit, 0);
        let bytes = &mut self.partial[..len];
        bytes.fill(0);
        bytes[start..][..own.len()].copy_from_slice(own);
        let cargo = Cargo::Partial(reduction_of(DType::U8, ReduceOp::Or)?, bytes);
        agree(communicator, &self.route, call, cargo).await?;
        Ok(bytes)
    }

    pub async fn reduce_scatter(
        &mut self,
        communicator: &Communicator,
        call: Call,
        (mut all, mut own): (Operand<'_>, Operand<'_>),
        parts: &Division,
        reduction: Reduction,
    ) -> Result<()> {
        let (first, element) = (parts.elements_of(communicator.rank()).start, parts.element);
        if reduction.partial_len(all.len()) <= self.route.ride_limit {
            let partial = self
                .reduce_riding(communicator, call, all.bytes()?, reduction)
                .await?;
            let partial = &partial[reduction.partial_len(first * element)..]
                [..reduction.partial_len(own.len())];
            reduction.finish(partial, communicator.size(), own.bytes_mut()?);
            return Ok(());
        }
        let node = communicator.node();
        let (site, result) = (
            self.scratch.site_of(&all.span(node, false)?)?,
            own.span(node, true)?,
        );
        // The arithmetic happens where the input is, and can store only there.
        let mut nearby = match site.holds(&result) {
            true => None,
            false => Some(site.allocate(communicator, result.len()).await?),
        };
        let job = Job {
            owners: Owners::Given(parts),
            element,
            source: Source::Everyone(Recipe::plain(reduction, communicator.size())),
            destination: Destination::Stage,
            stage: Aside::new(
                node,
                nearby.as_mut().map_or(own.reborrow(), Operand::all_of),
                first,
                element,
            )?,
        };
        self.by_shards(communicator, call, all.into(), job).await?;
        if let Some(nearby) = nearby {
            let result = own.span(node, true)?;
            // SAFETY: both are this call's alone, and as long as each other.
            unsafe { copy(&span_of(&nearby), &result) }?;
        }
        Ok(())
    }

    pub async fn reduce(
        &mut self,
        communicator: &Communicator,
        call: Call,
        mut values: Operand<'_>,
        reduction: Reduction,
        root: usize,
    ) -> Result<()> {
        if reduction.partial_len(values.len()) <= self.route.ride_limit {
            let partial = self
                .reduce_riding(communicator, call, values.bytes()?, reduction)
                .await?;
            if communicator.rank() == root {
                reduction.finish(partial, communicator.size(), values.bytes_mut()?);
            }
            return Ok(());
        }
        let (node, element) = (communicator.node(), reduction.element_size());
        let shards = Division::of_shards(values.len() / element, element, communicator.size());
        let site = self.scratch.site_of(&values.span(node, false)?)?;
        let mut own = site
            .allocate(communicator, shards.of(communicator.rank()).len())
            .await?;
        self.reduce_scatter(
            communicator,
            call,
            (values.reborrow(), Operand::all_of(&mut own)),
            &shards,
            reduction,
        )
        .await?;
        self.gather(
            communicator,
            call,
            (Operand::all_of(&mut own), values),
            &shards,
            Some(root),
        )
        .await
    }

    pub async fn all_to_all(
        &mut self,
        communicator: &Communicator,
        call: Call,
        (send, receive): (Operand<'_>, Operand<'_>),
        [sent, expected]: &[Division; 2],
    ) -> Result<()> {
        // No two ranks have the same lists. Each piece's length is instead added to a hashed sum by
        // its sender and subtracted by its receiver, so the sum is 0 if all pairs agree.
        let rank = communicator.rank();
        let term = |other| {
            hash([rank, other, sent.of(other).len()]).wrapping_sub(hash([
                other,
                rank,
                expected.of(other).len(),
            ]))
        };
        let mut balance = (0..communicator.size())
            .map(term)
            .fold(0, u64::wrapping_add)
            .to_ne_bytes();

        let spares = (&mut self.tables, &mut self.partial);
        let exchange = Exchange::offer(communicator, spares, send, |to| sent.of(to)).await?;
        let cargo = Cargo::Partial(reduction_of(DType::U64, ReduceOp::Sum)?, &mut balance);
        agree(communicator, &self.route, call, cargo).await?;
        if balance == [0; 8] {
            return exchange.take(receive, |from| expected.of(from)).await;
        }
        drop(exchange);

        let size = communicator.size();
        let mut lengths = vec![[0u64; 2]; size * size];
        for other in 0..size {
            lengths[rank * size + other][0] = sent.of(other).len() as u64;
            lengths[other * size + rank][1] = expected.of(other).len() as u64;
        }
        self.combine(
            communicator,
            call,
            lengths.as_flattened_mut(),
            ReduceOp::Max,
        )
        .await?;
        let pair = lengths
            .iter()
            .position(|[sent, expected]| sent != expected)
            .ok_or(Error::Garbled { rank })?;
        let [sent, expected] = lengths[pair].map(|bytes| bytes as usize / sent.element);
        Err(Error::PartsDiffer {
            from: pair / size,
            to: pair % size,
            sent,
            expected,
        })
    }
}
