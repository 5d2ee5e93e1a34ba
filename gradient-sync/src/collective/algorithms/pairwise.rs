//! Each rank gives some of its input straight to each other rank: short pieces in messages, and
//! long ones to be read.

use std::ops::Range;

use crate::collective::Topology;
use crate::collective::plan::Work;
use crate::collective::schedule::{Action, BufferId, Round, Schedule};

/// Up to this size, a piece goes at once and needs no answer.
const EAGER_BYTES: usize = 8 * 1024;
/// The same on TCP, where a round trip costs more than a copy. It holds only between neighbours in the
/// consistency check, who are few, and whose link is known.
const EAGER_BYTES_ON_TCP: usize = 128 * 1024;

/// A gather, a scatter, an all-to-all or a broadcast.
pub(in crate::collective) struct Pairwise<'a> {
    topology: &'a Topology,
    work: &'a Work,
}

impl<'a> Pairwise<'a> {
    pub fn new(topology: &'a Topology, work: &'a Work) -> Self {
        Self { topology, work }
    }

    fn is_eager(&self, other: usize, len: usize) -> bool {
        len <= EAGER_BYTES
            || len <= EAGER_BYTES_ON_TCP
                && self.topology.links.are_all_tcp()
                && self.topology.is_neighbour(other)
    }

    fn sent_to(&self, other: usize) -> Range<usize> {
        self.work.sent(self.topology.rank, other)
    }

    fn received_from(&self, other: usize) -> Range<usize> {
        self.work.received(other, self.topology.rank)
    }
}

impl Schedule for Pairwise<'_> {
    fn setup(&self, round: &mut Round) {
        for to in self.topology.others() {
            match BufferId::Input.of(self.topology.rank, self.sent_to(to)) {
                piece if self.is_eager(to, piece.len) => round.send(piece, to),
                piece => round.expose(piece, to, false),
            }
        }
        let checksum = (self.work).checksum(self.topology.rank, self.topology.size);
        round.push(Action::Check(checksum));
        for from in self.topology.others() {
            if !self.is_eager(from, self.received_from(from).len()) {
                round.attach(from, BufferId::Input, 0);
            }
        }
    }

    fn rounds(&self) -> usize {
        1
    }

    fn round(&self, _: usize, round: &mut Round) {
        let rank = self.topology.rank;
        let place_of = |from| BufferId::Output.of(rank, self.received_from(from));
        for other in self.topology.others() {
            let to = place_of(other);
            let from = BufferId::Input.of(other, 0..to.len);
            match self.is_eager(other, to.len) {
                true => round.recv(from, to),
                false => round.push(Action::Read { from, to }),
            }
        }
        let own = BufferId::Input.of(rank, self.sent_to(rank));
        round.copy(own, place_of(rank));
    }
}
