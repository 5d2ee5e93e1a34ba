//! Which ranks share a host, as one rank sees it.

use std::collections::HashMap;

use super::butterfly::{self, Step};
use crate::tree::Tree;

/// In a list of the ranks' hosts, a rank that wants the flat algorithms.
pub(crate) const NO_HOST: u64 = 0;

/// Up to so many ranks of a flat group all connect to each other for a large reduction.
const MOST_IN_ONE_LEVEL: usize = 32;

/// A placement for which it pays to reduce inside each host first.
///
/// Hosts are in the order of their lowest ranks. On each host, one rank is the agent of each rank
/// elsewhere: it sums that owner's shard over the host, and fetches the result for the host.
#[derive(Debug)]
pub(super) struct Hosts {
    /// The ranks on this host, in order.
    pub neighbours: Vec<usize>,
    /// For each neighbour, the owners elsewhere whose agent it is.
    pub clients: Vec<Vec<usize>>,
    /// This rank's index among its neighbours.
    pub place: usize,
    /// This rank's agent on each host. Here, that is itself.
    pub agents: Vec<usize>,
    /// The lowest rank on each host.
    leaders: Vec<usize>,
    pub own_host: usize,
}

impl Hosts {
    /// `None` unless there are several hosts, and several ranks on one of them.
    pub fn new(rank: usize, host_of: &[u64]) -> Option<Self> {
        let (mut numbers, mut hosts) = (HashMap::new(), Vec::<Vec<usize>>::new());
        for (member, id) in host_of.iter().enumerate() {
            let number = *numbers.entry(id).or_insert(hosts.len());
            hosts.resize_with(hosts.len().max(number + 1), Vec::new);
            hosts[number].push(member);
        }
        if host_of.contains(&NO_HOST) || [1, host_of.len()].contains(&hosts.len()) {
            return None;
        }
        let own_host = numbers[&host_of[rank]];
        let neighbours = hosts[own_host].clone();
        let place = neighbours.binary_search(&rank).ok()?;
        // Equal hosts pair equal places, so each rank talks to one rank of every other host.
        let mut clients = vec![Vec::new(); neighbours.len()];
        for host in hosts.iter().filter(|&host| *host != neighbours) {
            for (their_place, &owner) in host.iter().enumerate() {
                clients[their_place % neighbours.len()].push(owner);
            }
        }
        Some(Self {
            agents: hosts.iter().map(|host| host[place % host.len()]).collect(),
            leaders: hosts.iter().map(|host| host[0]).collect(),
            neighbours,
            clients,
            place,
            own_host,
        })
    }

    /// Cuts the [`Tree`] of a large flat group into about √size subtrees, which stand in for hosts.
    /// Each rank then deals with about 2√size others, and the sums are those of the whole tree.
    pub fn of_flat_tree(rank: usize, size: usize) -> Option<Self> {
        if size <= MOST_IN_ONE_LEVEL {
            return None;
        }
        let tree = Tree::new(size);
        let leaves_each = 1 << (tree.leaves().ilog2() / 2);
        let subtree_of = |member| NO_HOST + 1 + (tree.leaf_of(member) / leaves_each) as u64;
        Self::new(rank, &Vec::from_iter((0..size).map(subtree_of)))
    }

    pub fn own_clients(&self) -> &[usize] {
        &self.clients[self.place]
    }

    /// The places and ranks of the other ranks on this host.
    pub fn other_neighbours(&self) -> impl Iterator<Item = (usize, usize)> {
        all_but(&self.neighbours, self.place)
    }

    /// The other hosts' numbers, each with this rank's agent there.
    pub fn other_agents(&self) -> impl Iterator<Item = (usize, usize)> {
        all_but(&self.agents, self.own_host)
    }

    /// A butterfly on this host, one among the hosts' leaders, and then the leader's word.
    pub fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::from_iter(butterfly::among(self.place, &self.neighbours));
        if self.place == 0 {
            steps.extend(butterfly::among(self.own_host, &self.leaders));
            steps.extend(self.other_neighbours().map(|(_, rank)| Step::Tell(rank)));
        } else {
            steps.push(Step::Adopt(self.neighbours[0]));
        }
        steps
    }
}

/// Starts after `own`, so that the ranks do not all turn to the same one at once.
fn all_but(ranks: &[usize], own: usize) -> impl Iterator<Item = (usize, usize)> {
    let indices = (own + 1..ranks.len()).chain(0..own);
    indices.map(|index| (index, ranks[index]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_placement_with_nothing_to_gain_stays_flat() {
        for host_of in [&[7][..], &[7, 7, 7], &[7, 8, 9], &[7, 7, NO_HOST, 8]] {
            assert!(Hosts::new(0, host_of).is_none(), "{host_of:?}");
        }
    }

    #[test]
    fn small_data_adds_inside_each_host_first() {
        let host_of = [9, 5, 9, 5, 9, 7];
        let steps = |rank| Hosts::new(rank, &host_of).unwrap().steps();
        let known = butterfly::tests::simulate(Vec::from_iter((0..6).map(steps)));
        assert_eq!(known, ["((((0+2)+4)+(1+3))+5)"; 6]);
    }

    proptest! {
        #[test]
        fn owners_and_agents_name_each_other(host_of in prop::collection::vec(1u64..5, 3..20)) {
            let views = (0..host_of.len()).map(|rank| Hosts::new(rank, &host_of));
            let views = Option::<Vec<_>>::from_iter(views);
            prop_assume!(views.is_some());
            let views = views.unwrap();
            let (mut by_owners, mut by_agents) = (Vec::new(), Vec::new());
            for (rank, view) in views.iter().enumerate() {
                by_owners.extend(view.other_agents().map(|(_, agent)| (rank, agent)));
                by_agents.extend(view.own_clients().iter().map(|&owner| (owner, rank)));
                prop_assert!(view.neighbours.iter().all(|&it| views[it].clients == view.clients));
            }
            by_owners.sort();
            by_agents.sort();
            prop_assert_eq!(by_owners, by_agents);
        }
    }
}
