//! The collectives that only move bytes. Each step carries a chunk of every piece.

use std::ops::Range;

use cm_endpoint::BulkWriter;
use cm_endpoint::copy::copy_slice_of;
use tensor_transport::communicator::Slots;
use zerocopy::{FromBytes, IntoBytes};

use super::stepwise::{DATA, HEAD, Progress, Stepwise, data_start, lane_between, lane_len};
use crate::collective::Plan;
use crate::collective::partition::chunk;
use crate::collective::plan::Work;

/// A broadcast goes in about so many chunks, so that its receivers need not wait for all of it.
const BROADCAST_CHUNKS: usize = 4;
const SHORTEST_CHUNK: usize = 16 << 10;

/// What each rank of an all-to-all adds to its head: its checksum, and its longest piece.
type Summary = [u64; 2];
const SUMMARY: Range<usize> = HEAD..HEAD + size_of::<Summary>();

/// Shows `read` the parts of a list that hold these bytes, each with its offset among them.
#[inline]
fn read_list(list: &[impl AsRef<[u8]>], bytes: Range<usize>, mut read: impl FnMut(&[u8], usize)) {
    if let [only] = list {
        return read(&only.as_ref()[bytes], 0);
    }
    let mut first = 0;
    for buffer in list.iter().map(AsRef::as_ref) {
        let (start, end) = (bytes.start.max(first), bytes.end.min(first + buffer.len()));
        if start < end {
            read(&buffer[start - first..end - first], start - bytes.start);
        }
        first += buffer.len();
    }
}

/// Copies `from` to a list, at `offset`.
#[inline]
fn write_list(from: &[u8], list: &mut [&mut [u8]], offset: usize) {
    if let [only] = list {
        let len = only.len();
        return copy_slice_of(from, &mut only[offset..][..from.len()], len);
    }
    let mut first = 0;
    for buffer in list {
        let len = buffer.len();
        let (start, end) = (offset.max(first), (offset + from.len()).min(first + len));
        if start < end {
            let part = &mut buffer[start - first..end - first];
            copy_slice_of(&from[start - offset..end - offset], part, len);
        }
        first += len;
    }
}

pub(super) struct Copies<'a, 'b> {
    work: &'a Work,
    /// If there are none, this rank's piece is in its place among the targets.
    sources: &'a [&'b [u8]],
    targets: &'a mut [&'b mut [u8]],
    is_in_place: bool,
    rank: usize,
    size: usize,
    start: usize,
    chunk_len: usize,
    /// Between the lanes of two receivers. It is 0 if all get the same bytes.
    stride: usize,
    /// The bytes of the longest piece of any rank, as far as this one knows.
    longest: usize,
    /// An all-to-all's, until the first step has shown that they add up.
    checksum: Option<u64>,
}

impl<'a, 'b> Copies<'a, 'b> {
    #[inline]
    pub fn new(
        plan: &'a Plan,
        sources: &'a [&'b [u8]],
        targets: &'a mut [&'b mut [u8]],
        (rank, size): (usize, usize),
    ) -> Self {
        let room = lane_len(size, 1);
        let (start, chunk_len, stride, longest) = match &plan.work {
            &Work::Broadcast(len, _) => {
                let chunk_len = (len / BROADCAST_CHUNKS) & !(SHORTEST_CHUNK - 1);
                (
                    data_start(len),
                    chunk_len.max(SHORTEST_CHUNK).min(room),
                    0,
                    len,
                )
            }
            Work::Gather(parts, _) => {
                let longest = parts.longest() * parts.element;
                (data_start(longest), room, 0, longest)
            }
            Work::Scatter(parts, _) | Work::AllToAll([parts, _]) => {
                let lane = lane_len(size, size - 1);
                (DATA, lane, lane, parts.longest() * parts.element)
            }
            _ => unreachable!("only those have pieces"),
        };
        Self {
            work: &plan.work,
            sources,
            targets,
            is_in_place: plan.is_in_place,
            rank,
            size,
            start,
            chunk_len,
            stride,
            longest,
            checksum: plan.work.checksum(rank, size),
        }
    }

    #[inline]
    fn copy_own(&mut self, index: usize) {
        if !self.is_in_place {
            let piece = chunk(self.work.sent(self.rank, self.rank), self.chunk_len, index);
            let place = self.work.received(self.rank, self.rank).start + index * self.chunk_len;
            if !piece.is_empty() {
                let write = |part: &[u8], at| write_list(part, self.targets, place + at);
                read_list(self.sources, piece, write);
            }
        }
    }

    #[inline]
    fn lane(&self, from: usize, to: usize) -> usize {
        self.start + self.stride * lane_between(from, to, self.size)
    }
}

impl Stepwise for Copies<'_, '_> {
    fn start(&self) -> usize {
        self.start
    }

    fn write(&mut self, index: usize, slot: &mut [u8], writer: &mut BulkWriter) {
        for to in (0..self.size).filter(|&to| to != self.rank) {
            let piece = chunk(self.work.sent(self.rank, to), self.chunk_len, index);
            if piece.is_empty() {
                continue;
            }
            let room = &mut slot[self.lane(self.rank, to)..];
            let show = |part: &[u8], at| writer.write(part, &mut room[at..]);
            if self.sources.is_empty() {
                let place = self.work.received(self.rank, self.rank).start;
                read_list(self.targets, place + piece.start..place + piece.end, show);
            } else {
                read_list(self.sources, piece, show);
            }
            if self.stride == 0 {
                break;
            }
        }
        if let Some(checksum) = self.checksum {
            slot[SUMMARY].copy_from_slice([checksum, self.longest as u64].as_bytes());
        }
    }

    /// A call that the ranks disagree on must change nothing, so this waits for the first step.
    fn meanwhile(&mut self, index: usize) {
        if index > 0 {
            self.copy_own(index);
        }
    }

    fn read(&mut self, index: usize, slots: Slots<'_>, _: &mut [u8]) -> Progress {
        let (rank, size) = (self.rank, self.size);
        let others = || (0..size).filter(move |&from| from != rank);
        if let Some(mut sum) = self.checksum.take() {
            for from in others() {
                let summary = Summary::read_from_bytes(&slots.of(from)[SUMMARY]);
                let [checksum, longest] = summary.expect("it is that long");
                sum = sum.wrapping_add(checksum);
                self.longest = self.longest.max(longest as usize);
            }
            // The schedule finds out which pieces differ.
            if sum != 0 {
                return Progress::Declined;
            }
        }
        if index == 0 {
            self.copy_own(index);
        }
        for from in others() {
            let place = chunk(self.work.received(from, rank), self.chunk_len, index);
            if !place.is_empty() {
                let bytes = &slots.of(from)[self.lane(from, rank)..][..place.len()];
                write_list(bytes, self.targets, place.start);
            }
        }
        Progress::is_finished((index + 1) * self.chunk_len >= self.longest)
    }
}
