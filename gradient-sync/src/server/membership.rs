//! The processes that hold an elastic server's shards, and which of them are left.

use serde::{Deserialize, Serialize};

use super::layout::Role;
use super::ring::Ring;
use super::settings::Description;
use crate::Group;

/// It is the same on every rank.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Membership {
    /// The id of the group whose ranks hold the shards, and their seats.
    pub group: Option<u64>,
    pub holders: Vec<u64>,
    pub ring: Ring,
    /// Newcomers that know where the job stands, and have yet to get their shards.
    pub briefed: Vec<u64>,
    /// The ranks that took both copies of some shard with them, until a checkpoint is loaded.
    pub lost: Vec<usize>,
    /// The server as it was built, which a newcomer's must match.
    pub description: Description,
}

impl Membership {
    pub fn owners_in(&self, group: &Group) -> Owners<'_> {
        let ranks = foldhash::HashMap::from_iter(group.seats().iter().zip(0..));
        let rank_of = |seat| ranks.get(seat).copied();
        Owners {
            ring: &self.ring,
            ranks: self.holders.iter().map(rank_of).collect(),
        }
    }
}

/// The holders that are left in a later group.
pub(super) struct Owners<'a> {
    pub ring: &'a Ring,
    /// Each holder's rank there.
    pub ranks: Vec<Option<usize>>,
}

impl Owners<'_> {
    /// The present ranks of a shard's owners, in the order of their roles.
    pub fn of(&self, shard: usize) -> impl Iterator<Item = (usize, Role)> + Clone {
        let owner = move |role| Some((self.ranks[self.ring.owner(shard, role)]?, role));
        self.ring.roles().filter_map(owner)
    }

    pub fn are_all_there(&self) -> bool {
        self.ranks.iter().all(Option::is_some)
    }

    /// The former ranks of the owners of the shards that have none left.
    pub fn lost(&self) -> Vec<usize> {
        let shards = (0..self.ranks.len()).filter(|&shard| self.of(shard).next().is_none());
        let owners = |shard| {
            self.ring
                .roles()
                .map(move |role| self.ring.owner(shard, role))
        };
        let mut ranks = Vec::from_iter(shards.flat_map(owners));
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }
}
