//! Calls among GPUs that map each other's buffers. The proxy only lets the streams meet.
//!
//! A rank writes only its own buffer, and every chunk ends with a meeting. So a stream that runs on
//! after a failure spoils no result that another rank takes for good.

use std::ops::Range;

use mr_registry::device::CopyRange;
use mr_registry::device::late::DeferredDrop;
use tensor_transport::communicator::{Mapping, span_of};
use tensor_transport::gpu_direct::ordered::{Letter, Mailbox};
use tensor_transport::{Gpu, Tensor, gpu_direct};

use super::call::{Arrays, Kind, NEXT, PIECE_ALIGNMENT, StreamCall};
use crate::collective::{Call, Partition, Planner};
use crate::group::CompoundCall;
use crate::kernels::{Reduction, device_reduction};
use crate::{Group, ReduceOp, Result};

/// More would not fit the arguments of one launch.
const MOST_RANKS: usize = 32;
/// Up to so many bytes from all other ranks, saving a meeting pays for reducing everything.
const ONE_SHOT_BYTES: usize = 1 << 20;

/// What the stream and the proxy both go by.
#[derive(Clone, Copy)]
pub(super) struct Meetings {
    room: usize,
    size: usize,
}

impl Meetings {
    fn chunks(self, call: StreamCall) -> impl Iterator<Item = Range<usize>> {
        let is_in_pieces = matches!(call.kind, Kind::ReduceScatter(_));
        call.chunks(self.room, if is_in_pieces { self.size } else { 1 })
    }

    fn is_two_shot(self, call: StreamCall, len: usize) -> bool {
        matches!(call.kind, Kind::AllReduce(_))
            && self.size > 2
            && len * (self.size - 1) > ONE_SHOT_BYTES
    }

    pub fn count(self, call: StreamCall) -> usize {
        self.chunks(call)
            .map(|it| 2 + usize::from(self.is_two_shot(call, it.len())))
            .sum()
    }
}

pub(super) struct MappedBuffers {
    /// In the ranks' order, with `None` for this one.
    mappings: Vec<Option<DeferredDrop<Mapping>>>,
    own: Tensor,
    planner: Planner,
}

impl MappedBuffers {
    /// It is `None` on every rank unless each can map all the others.
    pub fn new(group: &Group, gpu: &Gpu, room: usize) -> Result<Option<Self>> {
        let planner @ Planner { rank, size } = group.planner();
        if !group.is_flat_on_one_host() || size > MOST_RANKS {
            return Ok(None);
        }
        let mut call = CompoundCall::new(group.guard()?, Call::JOIN);
        let buffers = call.guard.run(Call::JOIN, async |executor| {
            let own = executor.communicator().allocate(gpu.pool(), room).await?;
            // SAFETY: the buffer outlasts the leases, during which nobody touches it.
            let mut shared = unsafe { executor.share(gpu, &[span_of(&own)]).await }?;
            let windows = shared.windows.iter_mut();
            let mut mappings = Vec::from_iter(windows.map(|it| {
                it.take_device_mapping()
                    .filter(|_| it.lease().len() == room)
            }));
            mappings.insert(rank, None);
            shared.release().await?;
            Ok(Self {
                mappings,
                own,
                planner,
            })
        })?;
        let mut mapped = [buffers.mappings.iter().flatten().count() as u64];
        call.all_reduce(&mut mapped, ReduceOp::Min)?;
        Ok((mapped == [size as u64 - 1]).then_some(buffers))
    }

    pub fn meetings(&self) -> Meetings {
        Meetings {
            room: self.own.byte_len(),
            size: self.planner.size,
        }
    }

    fn at(&self, rank: usize, offset: usize) -> *mut u8 {
        let start = self.mappings[rank]
            .as_ref()
            .map_or(self.own.as_ptr(), |it| it.as_ptr());
        start.wrapping_add(offset)
    }

    /// # Safety
    /// As the methods of [`StreamGroup`](super::StreamGroup), and the call has been checked.
    pub unsafe fn enqueue(
        &self,
        (gpu, mailbox): (&Gpu, &Mailbox),
        call: StreamCall,
        arrays: Arrays,
    ) -> gpu_direct::Result<()> {
        let reduction = call.reduction().expect("it has been checked");
        let mut steps = Steps {
            buffers: self,
            gpu,
            mailbox,
            call,
            reduction,
            arrays,
            letter: call.to_letter(),
        };
        self.meetings()
            .chunks(call)
            .try_for_each(|chunk| steps.chunk(chunk))
    }
}

/// One call's work for the stream. Whoever makes this vouches for the arrays.
struct Steps<'a> {
    buffers: &'a MappedBuffers,
    gpu: &'a Gpu,
    mailbox: &'a Mailbox,
    call: StreamCall,
    reduction: Option<Reduction>,
    arrays: Arrays,
    letter: Letter,
}

impl Steps<'_> {
    fn chunk(&mut self, chunk: Range<usize>) -> gpu_direct::Result<()> {
        let (buffers, Planner { rank, size }, len) =
            (self.buffers, self.buffers.planner, chunk.len());
        let (arrays, part, others) = (
            self.arrays,
            self.call.len(),
            (0..size).filter(|&it| it != rank),
        );
        let input = |offset: usize| arrays.input.wrapping_add(chunk.start + offset);
        let output = |offset: usize| arrays.output.wrapping_add(chunk.start + offset);
        let copy = |from: *const u8, to, len| CopyRange { from, to, len };
        let offer = copy(input(0), buffers.at(rank, 0), len);
        match self.call.kind {
            Kind::AllReduce(_) if buffers.meetings().is_two_shot(self.call, len) => {
                let element = self.call.dtype.size();
                let shards = Partition::shards(len / element, element, size);
                let (own, shard_of) = (shards.bytes_of(rank), |owner| shards.bytes_of(owner));
                let rest = [0..own.start, own.end..len];
                self.copy(
                    rest.map(|it| copy(input(it.start), buffers.at(rank, it.start), it.len())),
                )?;
                self.meet()?;
                let targets = [output(own.start), buffers.at(rank, own.start)];
                self.reduce(input(own.start), own.start, &targets, own.len())?;
                self.meet()?;
                let shards = others.map(|owner| (owner, shard_of(owner)));
                self.copy(shards.map(|(owner, it)| {
                    copy(buffers.at(owner, it.start), output(it.start), it.len())
                }))?;
            }
            Kind::AllReduce(_) => {
                self.copy([offer])?;
                self.meet()?;
                self.reduce(input(0), 0, &[output(0)], len)?;
            }
            Kind::ReduceScatter(_) => {
                let piece = len.next_multiple_of(PIECE_ALIGNMENT);
                self.copy(
                    others.map(|to| copy(input(to * part), buffers.at(rank, to * piece), len)),
                )?;
                self.meet()?;
                self.reduce(input(rank * part), rank * piece, &[output(0)], len)?;
            }
            Kind::AllGather => {
                self.copy([offer, copy(input(0), output(rank * part), len)])?;
                self.meet()?;
                self.copy(others.map(|from| copy(buffers.at(from, 0), output(from * part), len)))?;
            }
            Kind::Broadcast(root) => {
                self.copy((root == rank).then_some(offer))?;
                self.meet()?;
                self.copy((root != rank).then(|| copy(buffers.at(root, 0), output(0), len)))?;
            }
        }
        self.meet()
    }

    fn meet(&mut self) -> gpu_direct::Result<()> {
        let letter = std::mem::replace(&mut self.letter, NEXT);
        // SAFETY: the group drains its streams before it drops the mailbox.
        unsafe { self.mailbox.ask(self.arrays.stream, letter) }
    }

    fn copy(&self, copies: impl IntoIterator<Item = CopyRange>) -> gpu_direct::Result<()> {
        let copies = Vec::from_iter(copies.into_iter().filter(|it| it.from != it.to));
        // SAFETY: they lie in the arrays and the buffers, and meetings keep the ranks apart.
        unsafe { self.gpu.copy_many(self.arrays.stream, &copies) }
    }

    /// Combines `own` with what the others have at `offset`, in the ranks' order.
    fn reduce(
        &self,
        own: *const u8,
        offset: usize,
        targets: &[*mut u8],
        len: usize,
    ) -> gpu_direct::Result<()> {
        let Planner { rank, size } = self.buffers.planner;
        let source = |it| {
            if it == rank {
                own
            } else {
                self.buffers.at(it, offset)
            }
        };
        let fold = self.reduction.expect("the call reduces").whole(&[], size);
        let (sources, count) = (
            Vec::from_iter((0..size).map(source)),
            len / self.call.dtype.size(),
        );
        // SAFETY: as for a copy. A target overlaps only this rank's source, and then exactly.
        unsafe {
            (self.gpu).reduce(
                self.arrays.stream,
                &device_reduction(&fold),
                &sources,
                targets,
                count,
            )
        }
    }
}
