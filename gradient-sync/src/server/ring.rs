//! Which rank is the second owner of each shard.

use serde::{Deserialize, Serialize};

use super::layout::Role;

/// Each rank is the second owner of one other rank's shard, on another host where it can be.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Ring {
    /// For each rank, the second owner of its shard, and the shard whose second owner it is.
    next: Vec<usize>,
    previous: Vec<usize>,
}

/// The same for one rank.
#[derive(Clone, Copy)]
pub(super) struct Neighbours {
    pub next: usize,
    pub previous: usize,
}

impl Ring {
    /// `hosts` has a number for each rank's.
    pub fn new(hosts: &[u64]) -> Self {
        let size = hosts.len();
        let mut order = Vec::from_iter(0..size);
        order.sort_by_key(|&rank| hosts[rank]);
        let on_one_host = order
            .chunk_by(|&a, &b| hosts[a] == hosts[b])
            .map(<[_]>::len);
        let stride = on_one_host.max().filter(|&most| most < size).unwrap_or(1);
        let (mut next, mut previous) = (vec![0; size], vec![0; size]);
        for (place, &rank) in order.iter().enumerate() {
            next[rank] = order[(place + stride) % size];
            previous[next[rank]] = rank;
        }
        Self { next, previous }
    }

    pub fn size(&self) -> usize {
        self.next.len()
    }

    /// A rank that is alone has only the first.
    pub fn roles(&self) -> impl Iterator<Item = Role> + Clone + use<> {
        [Role::First, Role::Second].into_iter().take(self.size())
    }

    pub fn owner(&self, shard: usize, role: Role) -> usize {
        match role {
            Role::First => shard,
            Role::Second => self.next[shard],
        }
    }

    pub fn shard(&self, rank: usize, role: Role) -> usize {
        match role {
            Role::First => rank,
            Role::Second => self.previous[rank],
        }
    }

    pub fn neighbours(&self, rank: usize) -> Option<Neighbours> {
        (self.size() > 1).then(|| Neighbours {
            next: self.next[rank],
            previous: self.previous[rank],
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn as_few_shards_as_can_be_have_both_owners_on_one_host(
            hosts in prop::collection::vec(0u64..4, 2..14),
        ) {
            let (ring, ranks) = (Ring::new(&hosts), 0..hosts.len());
            for rank in ranks.clone() {
                let second = ring.owner(rank, Role::Second);
                prop_assert!(second != rank && ring.shard(second, Role::Second) == rank);
            }
            let count_on = |host| hosts.iter().filter(|&&it| it == host).count();
            let most = (0..4).map(count_on).max().unwrap();
            let together = ranks.filter(|&it| hosts[it] == hosts[ring.owner(it, Role::Second)]);
            prop_assert_eq!(together.count(), (2 * most).saturating_sub(hosts.len()));
        }
    }
}
