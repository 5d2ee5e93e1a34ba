//! The butterfly by which every rank hears from every other in a logarithmic number of hops. It
//! carries the consistency check, and with that any small data.

use crate::collective::topology::Hosts;
use crate::tree::Tree;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::collective) enum Hop {
    /// Send all that is known so far to this rank.
    Send(usize),
    /// Combine it with what this rank knows of the neighbouring subtree.
    Combine(usize),
    /// Replace it with the final result, which this rank has.
    Replace(usize),
}

/// They depend on nothing but the placement, and combine along the [`Tree`]. With hosts, that is
/// done on each host and then among their leaders, who send the result to their local ranks.
pub(in crate::collective) fn hops(rank: usize, size: usize, hosts: Option<&Hosts>) -> Vec<Hop> {
    let Some(hosts) = hosts else {
        return among(rank, size, |rank| rank).collect();
    };
    let (local_ranks, leaders) = (&hosts.local_ranks, &hosts.leaders);
    let mut hops = Vec::from_iter(among(hosts.local_index, local_ranks.len(), |it| {
        local_ranks[it]
    }));
    if hosts.local_index == 0 {
        hops.extend(among(hosts.own, leaders.len(), |it| leaders[it]));
        hops.extend(local_ranks[1..].iter().copied().map(Hop::Send));
    } else {
        hops.push(Hop::Replace(local_ranks[0]));
    }
    hops
}

/// The hops of the rank with this index among `count` ranks.
fn among(
    index: usize,
    count: usize,
    rank_of: impl Fn(usize) -> usize,
) -> impl Iterator<Item = Hop> {
    let tree = Tree::new(count);
    let leaf = tree.leaf_of(index);
    let mut indices = tree.ranks_of(leaf);
    let (before, levels, after) = if index != indices.start {
        let speaker = rank_of(indices.start);
        (Some(Hop::Send(speaker)), 0, Some(Hop::Replace(speaker)))
    } else {
        let (follower, levels) = (indices.nth(1).map(&rank_of), tree.leaves().ilog2());
        (follower.map(Hop::Combine), levels, follower.map(Hop::Send))
    };
    let exchanges = (0..levels).flat_map(move |level| {
        let partner = rank_of(tree.ranks_of(leaf ^ (1 << level)).start);
        [Hop::Send(partner), Hop::Combine(partner)]
    });
    before.into_iter().chain(exchanges).chain(after)
}
