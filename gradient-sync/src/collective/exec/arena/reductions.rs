//! Reductions. In one shot, every rank shows all its values, and each that wants the result makes
//! it. In two, each rank reduces its shard, and shows the result in the next step.

use std::ops::Range;

use cm_endpoint::BulkWriter;
use cm_endpoint::copy::copy_slice;
use tensor_transport::communicator::Slots;

use super::stepwise::{DATA, Progress, Stepwise, data_start, lane_between, lane_len};
use crate::collective::partition::chunk;
use crate::collective::select::ARENA_RANKS;
use crate::collective::{Destination, Partition};
use crate::kernels::{Fold, Reduction};

/// A rank's buffers, and the arithmetic on them.
pub(super) struct Reducer<'a> {
    fold: Fold<'static>,
    /// If there is none, the output is the input too.
    input: Option<&'a [u8]>,
    output: &'a mut [u8],
    rank: usize,
    size: usize,
}

impl<'a> Reducer<'a> {
    #[inline]
    pub fn new(
        reduction: Reduction,
        input: Option<&'a [u8]>,
        output: &'a mut [u8],
        (rank, size): (usize, usize),
    ) -> Self {
        Self {
            fold: reduction.whole(&[], size),
            input,
            output,
            rank,
            size,
        }
    }

    #[inline]
    fn values(&self) -> &[u8] {
        self.input.unwrap_or(self.output)
    }

    /// Combines these bytes of this rank's values with the others', into the output at `place`
    /// and into `shown`.
    #[inline]
    fn reduce<'b>(
        &mut self,
        bytes: Range<usize>,
        values_of: impl Fn(usize) -> &'b [u8],
        place: Option<usize>,
        shown: Option<&mut [u8]>,
    ) {
        let (len, mut sources) = (bytes.len(), [std::ptr::null(); ARENA_RANKS]);
        for rank in (0..self.size).filter(|&rank| rank != self.rank) {
            sources[rank] = values_of(rank)[..len].as_ptr();
        }
        let kept = place.map(|place| self.output[place..][..len].as_mut_ptr());
        sources[self.rank] = match (self.input, kept) {
            (None, Some(same)) => same,
            _ => self.values()[bytes].as_ptr(),
        };
        let shown = shown.map(|it| it[..len].as_mut_ptr());
        let targets: &[_] = match (kept, shown) {
            (Some(kept), Some(shown)) => &[kept, shown],
            (Some(only), None) | (None, Some(only)) => &[only],
            (None, None) => return,
        };
        let count = len >> self.fold.source_size.ilog2();
        // SAFETY: all come from borrows of `len` bytes. Only in place is a target also a source.
        unsafe { self.fold.run(&sources[..self.size], targets, count) };
    }
}

pub(super) struct OneShot<'a> {
    reducer: Reducer<'a>,
    len: usize,
    destination: Destination,
}

impl<'a> OneShot<'a> {
    #[inline]
    pub fn new(reducer: Reducer<'a>, len: usize, destination: Destination) -> Self {
        Self {
            reducer,
            len,
            destination,
        }
    }

    #[inline]
    fn chunk(&self, index: usize) -> Range<usize> {
        chunk(0..self.len, lane_len(self.reducer.size, 1), index)
    }

    #[inline]
    fn is_root(&self) -> bool {
        self.destination == Destination::Root(self.reducer.rank)
    }
}

impl Stepwise for OneShot<'_> {
    fn start(&self) -> usize {
        data_start(self.len)
    }

    fn write(&mut self, index: usize, slot: &mut [u8], writer: &mut BulkWriter) {
        if !self.is_root() {
            let values = &self.reducer.values()[self.chunk(index)];
            writer.write(values, &mut slot[self.start()..]);
        }
    }

    fn read(&mut self, index: usize, slots: Slots<'_>, _: &mut [u8]) -> Progress {
        let (bytes, start) = (self.chunk(index), self.start());
        let progress = Progress::is_finished(bytes.end == self.len);
        if self.is_root() || self.destination == Destination::Everyone {
            let place = Some(bytes.start);
            (self.reducer).reduce(bytes, |rank| &slots.of(rank)[start..], place, None);
        }
        progress
    }
}

/// A reduce-scatter is only the first shot.
pub(super) struct TwoShot<'a> {
    reducer: Reducer<'a>,
    shards: &'a Partition,
    destination: Destination,
    hands_out: bool,
    /// A slot has a lane for each other owner, and then one for its own rank's result.
    lane_len: usize,
    /// The bytes of the longest shard.
    longest: usize,
}

impl<'a> TwoShot<'a> {
    #[inline]
    pub fn new(reducer: Reducer<'a>, shards: &'a Partition, destination: Destination) -> Self {
        let hands_out = matches!(destination, Destination::Everyone | Destination::Root(_));
        Self {
            lane_len: lane_len(reducer.size, reducer.size - usize::from(!hands_out)),
            longest: shards.longest() * shards.element,
            reducer,
            shards,
            destination,
            hands_out,
        }
    }

    #[inline]
    fn chunk(&self, owner: usize, index: usize) -> Range<usize> {
        chunk(self.shards.bytes_of(owner), self.lane_len, index)
    }

    #[inline]
    fn lane(&self, from: usize, to: usize) -> usize {
        DATA + self.lane_len * lane_between(from, to, self.reducer.size)
    }

    #[inline]
    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let rank = self.reducer.rank;
        (0..self.reducer.size).filter(move |&it| it != rank)
    }
}

impl Stepwise for TwoShot<'_> {
    fn start(&self) -> usize {
        DATA
    }

    fn write(&mut self, index: usize, slot: &mut [u8], writer: &mut BulkWriter) {
        for to in self.others() {
            let values = &self.reducer.values()[self.chunk(to, index)];
            writer.write(values, &mut slot[self.lane(self.reducer.rank, to)..]);
        }
    }

    fn read(&mut self, index: usize, slots: Slots<'_>, next: &mut [u8]) -> Progress {
        let (rank, size, lane_len) = (self.reducer.rank, self.reducer.size, self.lane_len);
        let bytes = self.chunk(rank, index);
        let (place, is_shown, receives) = match self.destination {
            Destination::Everyone => (Some(bytes.start), true, true),
            Destination::Root(root) if root == rank => (Some(bytes.start), false, true),
            Destination::Root(_) => (None, true, false),
            Destination::Owner => (Some(bytes.start), false, false),
            Destination::OwnersPart => {
                let first = self.shards.bytes_of(rank).start;
                (Some(bytes.start - first), false, false)
            }
        };
        let shown = is_shown.then(|| &mut next[self.lane(rank, rank)..]);
        let values_of = |from| &slots.of(from)[DATA + lane_len * lane_between(from, rank, size)..];
        self.reducer.reduce(bytes, values_of, place, shown);
        for owner in self.others().filter(|_| receives && index > 0) {
            let bytes = self.chunk(owner, index - 1);
            let result = &slots.of(owner)[self.lane(owner, owner)..][..bytes.len()];
            copy_slice(result, &mut self.reducer.output[bytes]);
        }
        Progress::is_finished((index + usize::from(!self.hands_out)) * lane_len >= self.longest)
    }
}
