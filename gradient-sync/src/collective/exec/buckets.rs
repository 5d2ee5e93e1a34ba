//! A reduce-scatter or an all-gather of many buckets with one launch, among GPUs that map each other.
//!
//! Each rank only reads the others' buckets, and writes its own where nobody reads them.

use mr_registry::device::CopyRange;
use tensor_transport::Tensor;
use tensor_transport::communicator::{Span, span_of};
use tensor_transport::gpu_direct::kernels::Operands;

use super::{Backend, Executor, ReduceSpec};
use crate::collective::{Call, Partition, Planner, bytes_of};
use crate::kernels::Accelerator;
use crate::{ReduceOp, Result};

/// So many are leased at a time, which leaves most of a connection's leases to others.
const MOST_BUCKETS: usize = 1024;

/// A mapping may be missing only for now.
const CALLS_BETWEEN_TRIES: usize = 64;

/// A bucket on this rank's GPU.
pub(crate) struct Bucket<'a> {
    /// What the other ranks read, if that is not the output.
    pub input: Option<&'a Tensor>,
    pub output: &'a mut Tensor,
    /// Its elements are the output's.
    pub shards: Partition,
    /// Whether the output of a sum is only this rank's shard.
    pub is_part: bool,
    /// Another rank's shard that an all-gather finds here already.
    pub known: Option<usize>,
}

impl Executor {
    /// With a `sum`, puts that of each rank's shard in its output. With none, gives every rank every
    /// owner's shard. It returns false on every rank, having done nothing, unless all map each other.
    pub async fn exchange_mapped(
        &mut self,
        call: Call,
        buckets: &[Bucket<'_>],
        sum: Option<ReduceSpec<'_>>,
    ) -> Result<bool> {
        let (rank, size) = (self.topology.rank, self.topology.size);
        if self.topology.links.has_network() || self.topology.hosts.is_some() {
            return Ok(false);
        } else if self.unmapped_calls > 0 {
            self.unmapped_calls -= 1;
            return Ok(false);
        }
        let Some(first) = buckets.first() else {
            return Ok(true);
        };
        let Backend::Device(accelerator) = self.workspace.backend(first.output.location())? else {
            return Ok(false);
        };
        let batches = buckets.chunks(MOST_BUCKETS);
        // Nothing may be done before all are known to be mapped.
        for batch in batches.clone().skip(1) {
            if !self
                .with_mapped(call, &accelerator, batch, |_| Ok(()))
                .await?
            {
                return Ok(false);
            }
        }
        for (index, batch) in batches.enumerate() {
            let work = |starts: &[*const u8]| {
                let each = batch.iter().zip(starts.chunks(size));
                match sum {
                    Some(spec) => {
                        let fold = spec.reduction.whole(spec.weights, spec.total);
                        let shards = Vec::from_iter(each.map(|(bucket, starts)| {
                            let own = bucket.shards.elements_of(rank);
                            let from = bytes_of(&own, fold.source_size).start;
                            let to =
                                usize::from(!bucket.is_part) * bucket.shards.bytes_of(rank).start;
                            let sources =
                                Vec::from_iter(starts.iter().map(|it| it.wrapping_add(from)));
                            (
                                sources,
                                [bucket.output.as_ptr().wrapping_add(to)],
                                own.len(),
                            )
                        }));
                        let sets = shards.iter().map(|(sources, targets, count)| Operands {
                            sources,
                            targets,
                            count: *count,
                        });
                        // SAFETY: every rank's bucket has this one's length, and only this rank
                        // reads or writes its shard.
                        unsafe { accelerator.fold_many(&fold, &Vec::from_iter(sets)) }
                    }
                    None => {
                        let copies = each.flat_map(|(bucket, starts)| {
                            let is_wanted =
                                |&owner: &usize| owner != rank && Some(owner) != bucket.known;
                            (0..size).filter(is_wanted).map(|owner| {
                                let shard = bucket.shards.bytes_of(owner);
                                CopyRange {
                                    from: starts[owner].wrapping_add(shard.start),
                                    to: bucket.output.as_ptr().wrapping_add(shard.start),
                                    len: shard.len(),
                                }
                            })
                        });
                        // SAFETY: as above, and the others read only this rank's own shard.
                        unsafe { accelerator.copy_many(&Vec::from_iter(copies)) }
                    }
                }
            };
            if !self.with_mapped(call, &accelerator, batch, work).await? {
                return (index == 0)
                    .then_some(false)
                    .ok_or(crate::Error::Garbled { rank });
            }
        }
        Ok(true)
    }

    /// Gives `work` the start of each rank's copy of each bucket, unless some rank lacks a mapping.
    async fn with_mapped(
        &mut self,
        call: Call,
        accelerator: &Accelerator,
        buckets: &[Bucket<'_>],
        work: impl FnOnce(&[*const u8]) -> Result<()>,
    ) -> Result<bool> {
        let Planner { rank, size } = self.planner();
        let spans = Vec::from_iter(
            buckets
                .iter()
                .map(|it| span_of(it.input.unwrap_or(it.output))),
        );
        self.check_call(call).await?;
        // SAFETY: the buckets are borrowed, and `work` writes no byte that another rank reads.
        let shared = unsafe { self.share(accelerator.gpu(), &spans).await }?;
        let places = (spans.iter()).flat_map(|span| (0..size).map(move |owner| (span, owner)));
        let windows = &shared.windows;
        for ((span, owner), window) in places.clone().filter(|it| it.1 != rank).zip(windows) {
            if window.lease().len() != span.len() {
                return Err(crate::Error::Garbled { rank: owner });
            }
        }
        let mut are_mapped = [u8::from(windows.iter().all(|it| it.mapping().is_some()))];
        self.combine(call, &mut are_mapped, ReduceOp::Min).await?;
        if are_mapped == [0] {
            self.unmapped_calls = CALLS_BETWEEN_TRIES;
        } else {
            let mut theirs = windows.iter().filter_map(|it| Some(it.mapping()?.as_ptr()));
            let start = |(span, owner): (&Span, usize)| match owner == rank {
                true => Some(span.as_ptr().cast_const()),
                false => theirs.next().map(<*mut u8>::cast_const),
            };
            let starts: Option<Vec<_>> = places.map(start).collect();
            work(&starts.ok_or(crate::Error::Garbled { rank })?)?;
        }
        shared.release().await?;
        Ok(are_mapped != [0])
    }
}
