//! An all-reduce of foreign memory among a few ranks, through a pool tensor that stays in cache.
//!
//! Each rank copies only the others' shards there and back, and reduces its own where it is.

use std::ops::Range;

use cm_endpoint::copy::copy_slice;
use smallvec::SmallVec;
use tensor_transport::Location;

use super::memory::Role;
use super::operand::CACHED_BYTES;
use super::{
    Arithmetic, ChunkKernel, Executor, Operand, Operands, ReduceOnly, ReduceSpec, Sources,
};
use crate::Result;
use crate::collective::select::Algorithm;
use crate::collective::{Call, Destination, Partition, bytes_of, chunks};

/// Up to so many ranks, a rank's own shard is enough of the whole to be worth not copying.
const FEW_RANKS: usize = 8;
/// A longer call goes in segments with shards of this size.
const SEGMENTS_SHARD: usize = 256 << 10;

/// Reduces this rank's shard where the user has it.
struct InPlace<'a> {
    shard: &'a mut [u8],
    first: usize,
    element: usize,
    rank: usize,
}

impl ChunkKernel for InPlace<'_> {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        mut sources: Option<Sources<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        let within = chunk.start - self.first..chunk.end - self.first;
        let own = self.shard[bytes_of(&within, self.element)].as_mut_ptr();
        let starts = &mut sources.as_mut().expect("a reduction has sources").starts;
        starts[self.rank] = own;
        // The copy needs the result only for peers that are not among the targets.
        let unneeded = usize::from(targets.len() == starts.len());
        let targets = targets[unneeded..].iter().copied().chain([own]);
        let targets = SmallVec::<[_; FEW_RANKS]>::from_iter(targets);
        // SAFETY: the caller vouches for the rest, and the shard is borrowed and holds the chunk.
        unsafe { ReduceOnly.process(chunk, sources, &targets) }
    }
}

impl Executor {
    /// It is the same on every rank. On TCP, a copy in the pool gains nothing.
    pub(super) fn can_bounce(&self, algorithm: Algorithm, destination: Destination) -> bool {
        let (links, size) = (self.topology.links, self.topology.size);
        (algorithm, destination) == (Algorithm::Direct, Destination::Everyone)
            && (links.shm || links.rdma)
            && size <= FEW_RANKS
    }

    pub(super) async fn all_reduce_among_few(
        &mut self,
        call: Call,
        spec: ReduceSpec<'_>,
        mut values: Operand<'_>,
    ) -> Result<()> {
        let (len, rank, size) = (values.len(), self.topology.rank, self.topology.size);
        let bounces = values.is_foreign(self.communicator.node());
        // If one rank needs segments, all must make them.
        let mut bouncing = [0];
        if len > CACHED_BYTES {
            bouncing[0] = bounces.into();
            self.check_and_sum(call, &mut bouncing).await?;
        }
        let segment = if bouncing == [0] {
            len
        } else {
            size * SEGMENTS_SHARD
        };
        let (element, origin) = (spec.reduction.element_size(), spec.origin(true));
        let mut copy = None;
        if bounces {
            let place = (Location::Host, Role::Output);
            copy = Some(self.workspace.take(place, segment.min(len)).await?);
        }
        for bytes in chunks(0..len, segment) {
            let (len, mut values) = (bytes.len(), values.part(bytes));
            let shards = &Partition::shards(len / element, element, size);
            let sharding = (Algorithm::Direct, shards, origin, Destination::Everyone);
            let Some(copy) = &mut copy else {
                let (operands, kernel) = (Operands::new(None, values), &mut ReduceOnly);
                let arithmetic = Arithmetic::new(Some(spec), kernel);
                (self.run_sharded(call, sharding, operands, arithmetic)).await?;
                continue;
            };
            let (values, own) = (values.bytes_mut()?, shards.bytes_of(rank));
            let others = [0..own.start, own.end..len];
            for part in others.clone() {
                copy_slice(&values[part.clone()], &mut copy.as_bytes_mut()?[part]);
            }
            let (shard, first) = (&mut values[own], shards.start(rank));
            let kernel = &mut InPlace {
                shard,
                first,
                element,
                rank,
            };
            let operands = Operands::new(None, Operand::Owned(copy, 0..len));
            let arithmetic = Arithmetic::new(Some(spec), kernel);
            (self.run_sharded(call, sharding, operands, arithmetic)).await?;
            for part in others {
                copy_slice(&copy.as_bytes()?[part.clone()], &mut values[part]);
            }
        }
        self.workspace.keep(Role::Output, copy);
        Ok(())
    }
}
