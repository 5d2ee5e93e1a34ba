//! Each rank gives some of its input straight to each other rank: short pieces in messages, and
//! long ones to be read.

use std::ops::Range;

use crate::collective::Topology;
use crate::collective::schedule::{Buffer, Round, Schedule, Step};

/// Up to this size, a piece goes at once and needs no answer.
const EAGER_BYTES: usize = 8 * 1024;

type BytesOf<'a> = &'a (dyn Fn(usize) -> Range<usize> + Sync);

pub(in crate::collective) struct Pairwise<'a> {
    pub topology: &'a Topology,
    /// The bytes of the input that a rank gets.
    pub piece_for: BytesOf<'a>,
    /// The bytes of the output that a rank's piece fills.
    pub place_of: BytesOf<'a>,
    pub checksum: Option<u64>,
}

impl Schedule for Pairwise<'_> {
    fn setup(&self, round: &mut Round) {
        for to in self.topology.others() {
            match Buffer::Input.of(self.topology.rank, (self.piece_for)(to)) {
                piece if piece.len > EAGER_BYTES => round.expose(piece, to, false),
                piece => round.send(piece, to),
            }
        }
        let checksum = self.checksum;
        round.push(Step::Check { checksum });
        for from in self.topology.others() {
            if (self.place_of)(from).len() > EAGER_BYTES {
                round.attach(from, Buffer::Input, 0);
            }
        }
    }

    fn rounds(&self) -> usize {
        1
    }

    fn round(&self, _: usize, round: &mut Round) {
        let rank = self.topology.rank;
        let place_of = |from| Buffer::Output.of(rank, (self.place_of)(from));
        for other in self.topology.others() {
            let to = place_of(other);
            let from = Buffer::Input.of(other, 0..to.len);
            match to.len > EAGER_BYTES {
                true => round.push(Step::Read { from, to }),
                false => round.recv(from, to),
            }
        }
        let own = Buffer::Input.of(rank, (self.piece_for)(rank));
        round.copy(own, place_of(rank));
    }
}
