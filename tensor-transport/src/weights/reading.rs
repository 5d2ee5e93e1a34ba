//! Filling a subscriber's targets, chunk by chunk and in order.

use std::cell::Cell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use cm_endpoint::Span;

use super::catalog::Catalog;
use super::plan::{Extent, Plan};
use super::protocol::{Client, Reply, Request, malformed};
use super::targets::Targets;
use super::waiting::within;
use crate::tensor::anywhere;
use crate::{Batch, DType, ErrorKind, Peer, Result};

/// Links share their time among transfers, so with more in flight each would reach a follower later.
const CHUNKS_IN_FLIGHT: usize = 3;
/// The limit for chunks that are short.
const MOST_IN_FLIGHT: usize = 64;

/// It has the targets to itself.
pub(super) struct Reading<'a> {
    pub plan: &'a Plan<'a>,
    targets: &'a Targets<'a>,
    /// The chunks before this are in place.
    pub done: Cell<usize>,
}

impl<'a> Reading<'a> {
    /// The targets are writable, and their fences are passed.
    pub fn new(plan: &'a Plan<'a>, targets: &'a Targets<'a>) -> Self {
        Self {
            plan,
            targets,
            done: Cell::new(0),
        }
    }

    pub fn span(&self, (target, bytes): Extent) -> Span {
        let span = self.targets.0[target]
            .0
            .storage
            .span()
            .part(bytes.start, bytes.len());
        span.expect("the plan has checked the places")
    }

    /// Reads the chunks that are left. `start` sets one going, and gives the future of its end.
    pub async fn pipeline<End: Future<Output = Result<()>>>(
        &self,
        start: impl AsyncFn(usize) -> Result<End>,
    ) -> Result<()> {
        let (mut in_flight, mut bytes, mut starting) =
            (VecDeque::<std::pin::Pin<Box<End>>>::new(), 0, None);
        poll_fn(|context| {
            while self.done.get() < self.plan.len() {
                if let Some(oldest) = in_flight.front_mut()
                    && oldest.as_mut().poll(context)?.is_ready()
                {
                    in_flight.pop_front();
                    bytes -= self.plan.chunk_len(self.done.replace(self.done.get() + 1));
                    continue;
                }
                let next = self.done.get() + in_flight.len();
                let is_full = in_flight.len() >= MOST_IN_FLIGHT
                    || bytes >= CHUNKS_IN_FLIGHT * self.plan.chunk_bytes;
                if is_full || next == self.plan.len() {
                    return Poll::Pending;
                }
                let started = starting.get_or_insert_with(|| Box::pin(start(next)));
                in_flight.push_back(Box::pin(std::task::ready!(started.as_mut().poll(context))?));
                (bytes, starting) = (bytes + self.plan.chunk_len(next), None);
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Reads the chunks that are left from the publisher's ranks.
    pub async fn read_from_ranks(
        &self,
        client: &Client,
        leader: Peer,
        catalog: &Catalog,
    ) -> Result<()> {
        let (mut remotes, timeout) = (foldhash::HashMap::default(), client.node.timeout());
        for source @ (rank, cast) in self.plan.sources(self.done.get()) {
            let peer = catalog
                .ranks
                .get(rank)
                .ok_or_else(malformed)?
                .told_by(leader);
            let request = Request::Open {
                serial: catalog.serial,
                cast: cast.map(DType::code),
            };
            let reply = within(timeout, client.call(peer, request)).await;
            let Reply::Opened(descriptor) = reply.ok_or(ErrorKind::Timeout(timeout))?? else {
                return Err(malformed());
            };
            remotes.insert(source, client.node.open(&descriptor).await?);
        }
        let start = async |chunk| {
            let local = self.span(self.plan.extent(chunk));
            let reads = Vec::from_iter(self.plan.reads(chunk).map(|(source, pieces)| {
                // SAFETY: the targets are borrowed for longer than the read, and no two pieces overlap.
                unsafe { remotes[&source].read_span(Batch::new(pieces), local.clone()) }
            }));
            Ok(async {
                for read in reads {
                    read.await?;
                }
                Ok(())
            })
        };
        self.pipeline(start).await
    }

    pub fn copy_tied(&self) -> Result<()> {
        let mut outcome = Ok(());
        self.plan.for_each_copy(|extents| {
            let [from, to] = extents.map(|it| self.span(it));
            if outcome.is_ok() {
                // SAFETY: the targets are borrowed, no read is in flight, and the places are apart.
                outcome = unsafe { anywhere::copy(&from, &to) };
            }
        });
        Ok(outcome?)
    }
}
