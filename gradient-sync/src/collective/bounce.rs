//! Short foreign slices, which travel as a copy in the pool.

use std::ops::Range;

use cm_endpoint::copy::copy_slice;
use smallvec::SmallVec;
use tensor_transport::Link;

use super::pipeline::others;
use super::{Call, Job, Operand, Source, Stage, Store, Terms, Workspace, bytes_of};
use crate::Result;
use crate::channel::Communicator;

/// Foreign memory up to this size is copied through the pool. While that stays in cache, it costs
/// less than registering the memory or serving it to each peer.
pub(super) const BOUNCE_LIMIT: usize = 4 << 20;
/// Up to so many ranks, a rank's own shard is enough of the whole to be worth not copying.
const FEW_RANKS: usize = 8;

/// Reduces this rank's shard where the user has it.
struct AtHome<'a> {
    shard: &'a mut [u8],
    first: usize,
    element: usize,
    rank: usize,
}

impl Stage for AtHome<'_> {
    unsafe fn process(
        &mut self,
        chunk: Range<usize>,
        mut terms: Option<Terms<'_>>,
        targets: &[*mut u8],
    ) -> Result<()> {
        let within = chunk.start - self.first..chunk.end - self.first;
        let home = self.shard[bytes_of(&within, self.element)].as_mut_ptr();
        let sources = &mut terms.as_mut().expect("only a reduction stays home").sources;
        sources[self.rank] = home;
        // The copy needs the result only for peers that are not among the targets.
        let unneeded = usize::from(targets.len() == sources.len());
        let targets = targets[unneeded..].iter().copied().chain([home]);
        let targets = SmallVec::<[_; FEW_RANKS]>::from_iter(targets);
        // SAFETY: the caller vouches for the rest, and the shard is borrowed and holds the chunk.
        unsafe { Store.process(chunk, terms, &targets) }
    }
}

impl Workspace {
    /// Like [`by_shards`](Self::by_shards), with a pool tensor in place of a short foreign slice.
    pub(super) async fn in_place(
        &mut self,
        communicator: &Communicator,
        call: Call,
        operand: Operand<'_>,
        job: Job<'_, Store>,
    ) -> Result<()> {
        let (node, rank, len) = (communicator.node(), communicator.rank(), operand.len());
        let is_foreign = |bytes: &[u8]| node.pool().registry().find(bytes.as_ptr(), len).is_none();
        let bounces = self.pool_is_direct && len <= BOUNCE_LIMIT && communicator.size() > 1;
        let values = match operand {
            Operand::Borrowed(bytes) if bounces && is_foreign(bytes) => bytes,
            _ => {
                let done = self
                    .by_shards(communicator, call, operand.into(), job)
                    .await;
                return done.map(drop);
            }
        };
        let mut bounce = match self.bounce.take().filter(|tensor| tensor.byte_len() >= len) {
            Some(tensor) => tensor,
            None => node.zeros::<u8>([len.next_power_of_two()])?,
        };
        let stays_home = matches!(job.source, Source::Everyone(_))
            && communicator.size() <= FEW_RANKS
            && !self.route.is_two_level();
        let own = if stays_home {
            job.owners.of(rank)
        } else {
            0..0
        };
        let home = bytes_of(&own, job.element);
        let copied = [0..home.start, home.end..len];
        for part in copied.clone().into_iter().filter(|_| job.reads_from(rank)) {
            copy_slice(&values[part.clone()], &mut bounce.as_bytes_mut()?[part]);
        }
        let (stand_in, is_output) = (
            Operand::Owned(&mut bounce, len).into(),
            job.delivers_to(rank),
        );
        let was_direct = if stays_home {
            let stage = AtHome {
                shard: &mut values[home],
                first: own.start,
                element: job.element,
                rank,
            };
            self.by_shards(communicator, call, stand_in, job.with_stage(stage))
                .await?
        } else {
            self.by_shards(communicator, call, stand_in, job).await?
        };
        for part in copied.into_iter().filter(|_| is_output) {
            copy_slice(&bounce.as_bytes()?[part.clone()], &mut values[part]);
        }
        // On a direct link, a lease is served only during a shortage, which may end.
        self.pool_is_direct = was_direct || links(communicator).any(|link| link != Link::Tcp);
        self.bounce = was_direct.then_some(bounce);
        Ok(())
    }
}

/// Those that exist so far.
pub(super) fn links(communicator: &Communicator) -> impl Iterator<Item = Link> {
    others(communicator).filter_map(|rank| communicator.node().link_to(communicator.member(rank)))
}
