//! An all-gather in which each rank passes the newest part that it has on to the next rank.

use super::Sharding;
use crate::collective::schedule::{BufferId, Round, Schedule};

pub(in crate::collective) struct Ring<'a>(pub Sharding<'a>);

impl Ring<'_> {
    /// The rank so many places before this one.
    fn before(&self, places: usize) -> usize {
        let (rank, size) = (self.0.topology.rank, self.0.topology.size);
        (rank + size - places) % size
    }

    fn next(&self) -> usize {
        self.before(self.0.topology.size - 1)
    }
}

impl Schedule for Ring<'_> {
    fn setup(&self, round: &mut Round) {
        round.expose(self.0.whole_output(), self.next(), false);
        round.check();
        round.attach(self.before(1), BufferId::Output, 0);
    }

    fn rounds(&self) -> usize {
        self.0.topology.size - 1
    }

    fn round(&self, index: usize, round: &mut Round) {
        let (sharding, rank) = (&self.0, self.0.topology.rank);
        if index == 0 {
            sharding.place_part(&sharding.shards.elements_of(rank), round);
        }
        let part =
            |places| sharding.output(rank, &sharding.shards.elements_of(self.before(places)));
        round.send(part(index), self.next());
        round.recv(part(index + 1).on(self.before(1)), part(index + 1));
    }
}
