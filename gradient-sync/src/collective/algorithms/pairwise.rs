//! Each rank gives some of its input straight to each other rank: short pieces in messages, and
//! long ones to be read.

use std::ops::Range;

use crate::collective::plan::Work;
use crate::collective::schedule::{Action, BufferId, Round, Schedule};
use crate::collective::{Topology, hash};

/// Up to this size, a piece goes at once and needs no answer.
const EAGER_BYTES: usize = 8 * 1024;

/// A gather, a scatter or an all-to-all.
pub(in crate::collective) struct Pairwise<'a> {
    topology: &'a Topology,
    work: &'a Work,
}

impl<'a> Pairwise<'a> {
    pub fn new(topology: &'a Topology, work: &'a Work) -> Self {
        Self { topology, work }
    }

    /// The bytes of the input that a rank gets, and those of the output that its piece fills.
    fn pieces(&self, other: usize) -> [Range<usize>; 2] {
        let rank = self.topology.rank;
        let only_if = |holds: bool, bytes| if holds { bytes } else { 0..0 };
        match self.work {
            Work::Gather(parts, root) => [
                only_if(
                    root.is_none_or(|it| it == other),
                    0..parts.bytes_of(rank).len(),
                ),
                only_if(root.is_none_or(|it| it == rank), parts.bytes_of(other)),
            ],
            &Work::Scatter(ref parts, root) => [
                only_if(root == rank, parts.bytes_of(other)),
                only_if(root == other, 0..parts.bytes_of(rank).len()),
            ],
            Work::AllToAll(parts) => parts.each_ref().map(|it| it.bytes_of(other)),
            _ => unreachable!("only those have pieces"),
        }
    }

    /// No two ranks of an all-to-all have the same lists. Each piece's length is instead added to a
    /// hashed sum by its sender and subtracted by its receiver, so the sum is 0 if all agree.
    fn checksum(&self) -> u64 {
        let term = |other| {
            let (rank, [sent, expected]) = (self.topology.rank, self.pieces(other));
            hash([rank, other, sent.len()]).wrapping_sub(hash([other, rank, expected.len()]))
        };
        (0..self.topology.size).map(term).fold(0, u64::wrapping_add)
    }
}

impl Schedule for Pairwise<'_> {
    fn setup(&self, round: &mut Round) {
        for to in self.topology.others() {
            match BufferId::Input.of(self.topology.rank, self.pieces(to)[0].clone()) {
                piece if piece.len > EAGER_BYTES => round.expose(piece, to, false),
                piece => round.send(piece, to),
            }
        }
        let checksum = matches!(self.work, Work::AllToAll(_)).then(|| self.checksum());
        round.push(Action::Check(checksum));
        for from in self.topology.others() {
            if self.pieces(from)[1].len() > EAGER_BYTES {
                round.attach(from, BufferId::Input, 0);
            }
        }
    }

    fn rounds(&self) -> usize {
        1
    }

    fn round(&self, _: usize, round: &mut Round) {
        let rank = self.topology.rank;
        let place_of = |from| BufferId::Output.of(rank, self.pieces(from)[1].clone());
        for other in self.topology.others() {
            let to = place_of(other);
            let from = BufferId::Input.of(other, 0..to.len);
            match to.len > EAGER_BYTES {
                true => round.push(Action::Read { from, to }),
                false => round.recv(from, to),
            }
        }
        let own = BufferId::Input.of(rank, self.pieces(rank)[0].clone());
        round.copy(own, place_of(rank));
    }
}
