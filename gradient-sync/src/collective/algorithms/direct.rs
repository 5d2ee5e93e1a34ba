//! Each rank makes its shard straight from the others' memory, and hands it out, a chunk at a time.
//!
//! Only its owner reads a chunk of the inputs, and only after that does anyone write its result. So
//! the output can be the input.

use std::ops::Range;

use super::{Job, ROUND_BYTES, SMALLEST_CHUNK, Source};
use crate::collective::partition::{chunk, chunks};
use crate::collective::schedule::{Buffer, DEPTH, Round, Schedule, Slice, Step, Values};

/// On a device, a round must outweigh starting a kernel and waiting for it.
const DEVICE_ROUND_BYTES: usize = 8 << 20;

pub(in crate::collective) struct Direct<'a> {
    job: Job<'a>,
    /// In elements. Ranks may differ in it.
    chunk_len: usize,
    own_shard: Range<usize>,
    /// Where the ranks expose their inputs, if those are used.
    inputs: Option<Buffer>,
}

impl<'a> Direct<'a> {
    pub fn new(job: Job<'a>) -> Self {
        let round = match job.is_on_device {
            true => DEVICE_ROUND_BYTES,
            false => ROUND_BYTES,
        };
        let bytes = SMALLEST_CHUNK.max(round / (job.topology.size - 1).next_power_of_two());
        Self {
            chunk_len: bytes.div_ceil(job.input_element()),
            own_shard: job.shards.elements_of(job.topology.rank),
            inputs: match job.source {
                Source::Inputs { is_in_place, .. } if is_in_place => Some(Buffer::Output),
                Source::Inputs { .. } => Some(Buffer::Input),
                _ => None,
            },
            job,
        }
    }

    /// The ranks that give this one results, or get them from it.
    fn partners(&self) -> impl Iterator<Item = usize> {
        let (job, receives) = (&self.job, self.job.receives(self.job.topology.rank));
        (job.topology.others()).filter(move |&other| receives || job.receives(other))
    }

    fn inputs(
        &self,
        ranks: impl Iterator<Item = usize>,
        elements: Range<usize>,
    ) -> impl Iterator<Item = Slice> {
        let input = self.job.input(0, &elements);
        ranks.filter_map(move |rank| {
            let buffer = self.inputs?;
            Some(Slice { buffer, ..input }.on(rank))
        })
    }

    /// Starts on what this rank's chunk with this index is made of.
    fn fetch(&self, index: usize, round: &mut Round) {
        let (job, rank) = (&self.job, self.job.topology.rank);
        let elements = chunk(self.own_shard.clone(), self.chunk_len, index);
        match job.source {
            _ if elements.is_empty() => {}
            Source::Root(root) if root != rank => {
                let to = job.output(rank, &elements);
                let from = to.on(root);
                round.push(Step::Read { from, to });
            }
            _ => (round.steps).extend(
                self.inputs(job.topology.others(), elements)
                    .map(Step::Fetch),
            ),
        }
    }
}

impl Schedule for Direct<'_> {
    fn setup(&self, round: &mut Round) {
        let (job, rank) = (&self.job, self.job.topology.rank);
        let apart = || (job.topology.others()).filter(|_| self.inputs == Some(Buffer::Input));
        // Nobody writes an input. But what is exposed for writing is never taken back, so a reader
        // need not check it before passing on a result.
        let (input, is_writable) = (
            job.input(rank, &(0..job.shards.count())),
            job.receives(rank),
        );
        (self.partners()).for_each(|to| round.expose(job.whole_output(), to, is_writable));
        apart().for_each(|to| round.expose(input, to, is_writable));
        round.check();
        let fetched = self.chunk_len * job.input_element();
        let fetch_len = |buffer| usize::from(self.inputs == Some(buffer)) * fetched;
        (self.partners())
            .for_each(|it| round.attach(it, Buffer::Output, fetch_len(Buffer::Output)));
        apart().for_each(|from| round.attach(from, Buffer::Input, fetched));
    }

    fn rounds(&self) -> usize {
        self.own_shard.len().div_ceil(self.chunk_len).max(1)
    }

    fn round(&self, index: usize, round: &mut Round) {
        let (job, rank) = (&self.job, self.job.topology.rank);
        if index == 0 {
            (0..DEPTH).for_each(|index| self.fetch(index, round));
        }
        let elements = chunk(self.own_shard.clone(), self.chunk_len, index);
        let receivers = job.topology.others().filter(|&other| job.receives(other));
        if matches!(job.source, Source::Root(_)) {
            receivers.for_each(|to| round.send(job.output(rank, &elements), to));
        } else {
            let sources = self.inputs(0..job.topology.size, elements.clone());
            let targets = [rank].into_iter().chain(receivers);
            let targets = targets.map(|to| job.output(to, &elements));
            let (sources, targets) = ((Values::Final, sources), (Values::Final, targets));
            round.reduce(elements.clone(), sources, targets);
        }
        self.fetch(index + DEPTH, round);

        // A rank waits only for chunks well behind its own, until its last round takes the rest.
        for owner in job.topology.others().filter(|_| job.receives(rank)) {
            let shard = job.shards.elements_of(owner);
            let start = |index: usize| chunk(shard.clone(), self.chunk_len, index).start;
            let end = match index + 1 == self.rounds() {
                true => shard.end,
                false => start((index + 1).saturating_sub(DEPTH)),
            };
            let elements = start(index.saturating_sub(DEPTH))..end;
            for elements in chunks(elements, self.chunk_len) {
                round.recv(job.output(owner, &elements), job.output(rank, &elements));
            }
        }
    }
}
