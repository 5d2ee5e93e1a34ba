//! The one table that picks a collective's algorithm. Every rank must pick the same, so it uses only
//! what the ranks have agreed on.

use super::Topology;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Barrier,
    Broadcast,
    /// An all-reduce, a reduce or a reduce-scatter.
    Reduction,
    /// A reduction or an all-gather with a kernel of the parameter server's.
    Update,
    AllGather,
    GatherOrScatter,
    AllToAll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Algorithm {
    /// The data travels in the messages of the consistency check.
    RecursiveDoubling,
    RecursiveHalving,
    Direct,
    Hierarchical,
    Pairwise,
    Ring,
    Tree,
}

/// Recursive halving sends about twice so many messages at most. Beyond, leases cost less.
const HALVING_MESSAGES: usize = 4;
/// From this size, a part keeps a link busy for much longer than a step of the ring takes to start.
const RING_PART: usize = 1 << 20;

/// `bytes` counts the whole buffer, as partial results if it is reduced.
#[inline]
pub(super) fn select(collective: Family, bytes: usize, topology: &Topology) -> Algorithm {
    use Family::*;
    let is_small = bytes <= topology.eager_limit;
    // Mapped memory is reduced in one pass, and hosts have their own order of adding.
    let is_medium = bytes <= HALVING_MESSAGES * topology.eager_limit
        && topology.links.has_network()
        && !topology.is_two_level;
    let has_levels = topology.hosts.is_some();
    let has_long_parts = bytes >= RING_PART * topology.size && !topology.is_two_level;
    match collective {
        Barrier => Algorithm::RecursiveDoubling,
        Broadcast | Reduction | AllGather | GatherOrScatter if is_small => {
            Algorithm::RecursiveDoubling
        }
        Reduction if is_medium => Algorithm::RecursiveHalving,
        Broadcast if has_levels => Algorithm::Tree,
        AllGather if has_levels && has_long_parts => Algorithm::Ring,
        Reduction | Update | AllGather if has_levels => Algorithm::Hierarchical,
        Reduction | Update | Broadcast => Algorithm::Direct,
        AllGather | GatherOrScatter | AllToAll => Algorithm::Pairwise,
    }
}

impl Algorithm {
    /// Whether all the data travels in messages, so that no peer touches this rank's memory.
    pub fn is_eager(self) -> bool {
        matches!(self, Self::RecursiveDoubling | Self::RecursiveHalving)
    }
}
