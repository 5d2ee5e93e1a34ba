//! The one table that picks a collective's algorithm. Every rank must pick the same, so it uses only
//! what the ranks have agreed on.

use super::Topology;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Barrier,
    Broadcast,
    /// An all-reduce or a reduce.
    Reduction,
    ReduceScatter,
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
/// Two ranks need only two hops for it, and leases more, so they go on to this size.
const PAIR_HALVING_BYTES: usize = 128 << 10;
/// From this size, sending half the bytes saves more than a schedule costs.
const PAIR_BYTES: usize = 8 << 10;
/// From this size, a part keeps a link busy for much longer than a step of the ring takes to start.
const RING_PART: usize = 1 << 20;

/// `bytes` counts the whole buffer, as partial results if it is reduced.
#[inline]
pub(super) fn select(collective: Family, bytes: usize, topology: &Topology) -> Algorithm {
    use Family::*;
    let is_small = bytes <= topology.eager_limit;
    // Two ranks can send each other just what the other needs, in as many hops as the check has.
    let is_pair = topology.size == 2 && topology.links.has_network() && bytes > PAIR_BYTES;
    // Mapped memory is reduced in one pass, and hosts have their own order of adding.
    let is_medium = (bytes <= HALVING_MESSAGES * topology.eager_limit
        || is_pair && bytes <= PAIR_HALVING_BYTES)
        && topology.links.has_network()
        && !topology.is_two_level;
    let has_levels = topology.hosts.is_some();
    let has_long_parts = bytes >= RING_PART * topology.size && !topology.is_two_level;
    match collective {
        Barrier => Algorithm::RecursiveDoubling,
        ReduceScatter if is_pair && is_medium => Algorithm::RecursiveHalving,
        AllGather | GatherOrScatter if is_pair && topology.links.tcp => Algorithm::Pairwise,
        Broadcast | Reduction | ReduceScatter | AllGather | GatherOrScatter if is_small => {
            Algorithm::RecursiveDoubling
        }
        Broadcast if is_pair && topology.links.tcp => Algorithm::Pairwise,
        Reduction | ReduceScatter if is_medium => Algorithm::RecursiveHalving,
        Broadcast if has_levels => Algorithm::Tree,
        AllGather if has_levels && has_long_parts => Algorithm::Ring,
        Reduction | ReduceScatter | Update | AllGather if has_levels => Algorithm::Hierarchical,
        Reduction | ReduceScatter | Update | Broadcast => Algorithm::Direct,
        AllGather | GatherOrScatter | AllToAll => Algorithm::Pairwise,
    }
}

/// Up to so many ranks on one host share an arena. Each reads every other's slot in every step.
pub(super) const ARENA_RANKS: usize = 8;
/// From this size, saving a copy pays for the leases.
const MAPPED_BYTES: usize = 256 << 10;
/// Up to so many bytes from all other ranks, saving a step pays for reducing everything.
const ONE_SHOT_BYTES: usize = 32 << 10;
/// Two ranks move as many bytes either way, so for them the second shot only saves arithmetic.
/// That is worth more for 16-bit floats, which are converted.
const PAIR_ONE_SHOT_BYTES: usize = 512 << 10;

pub(crate) fn has_arena(topology: &Topology) -> bool {
    (2..=ARENA_RANKS).contains(&topology.size)
        && topology.hosts.is_none()
        && !topology.links.has_network()
}

/// Whether a rank's source of this length is better read where it is, if others can map it, than
/// copied through the arena. Ranks may differ in this, and the arena is then not used.
#[inline]
pub(super) fn prefers_mapping(bytes: usize) -> bool {
    bytes >= MAPPED_BYTES
}

/// Whether each rank reduces everything in the arena, which saves a step.
#[inline]
pub(super) fn prefers_one_shot(bytes: usize, element: usize, ranks: usize) -> bool {
    match ranks {
        2 if element != 2 => bytes <= PAIR_ONE_SHOT_BYTES,
        _ => bytes <= ONE_SHOT_BYTES / (ranks - 1),
    }
}

impl Algorithm {
    /// Whether all the data travels in messages, so that no peer touches this rank's memory.
    pub fn is_eager(self) -> bool {
        matches!(self, Self::RecursiveDoubling | Self::RecursiveHalving)
    }
}
