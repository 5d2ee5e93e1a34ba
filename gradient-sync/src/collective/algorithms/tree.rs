//! A pipelined broadcast along a binary tree: of the hosts' leaders, who serve their local ranks, or
//! in a flat group of all ranks.
//!
//! The tree is the same for every root, and the data flows away from wherever that is. A tree for
//! each root would in time connect every pair of ranks.

use std::iter::successors;

use smallvec::SmallVec;

use super::{Origin, Sharding};
use crate::collective::partition::chunk;
use crate::collective::schedule::{BufferId, Round, Schedule, Slice};

/// Each level of the tree adds the time of a chunk or two, and each chunk costs a message.
const CHUNKS: usize = 32;
const SMALLEST_CHUNK: usize = 64 << 10;
const LARGEST_CHUNK: usize = 2 << 20;

pub(in crate::collective) struct BinaryTree {
    data: Slice,
    chunk_len: usize,
    upstream: Option<usize>,
    downstream: SmallVec<[usize; 20]>,
}

fn parent(node: usize) -> Option<usize> {
    Some(node.checked_sub(1)? / 2)
}

fn neighbours(node: usize, count: usize) -> impl Iterator<Item = usize> {
    (parent(node).into_iter()).chain((2 * node + 1..count).take(2))
}

/// The neighbour of `node` on the way to `root`.
fn towards(node: usize, root: usize) -> Option<usize> {
    let child = successors(Some(root), |&it| parent(it)).find(|&it| parent(it) == Some(node));
    child.or(parent(node)).filter(|_| node != root)
}

impl BinaryTree {
    pub fn new(sharding: Sharding<'_>) -> Self {
        let (topology, rank) = (sharding.topology, sharding.topology.rank);
        let Origin::Root(root) = sharding.origin else {
            unreachable!("only a broadcast takes the tree");
        };
        let (upstream, mut downstream): (_, SmallVec<_>) =
            match topology.hosts.as_ref().filter(|_| topology.is_two_level) {
                None => (
                    towards(rank, root),
                    neighbours(rank, topology.size).collect(),
                ),
                Some(hosts) if hosts.local_index > 0 => {
                    let leader = hosts.local_ranks[0];
                    (Some(leader), [leader].into_iter().collect())
                }
                Some(hosts) => {
                    let leader = |host: usize| hosts.leaders[host];
                    let upstream = towards(hosts.own, hosts.host_of[root]).map_or(root, leader);
                    let leaders = neighbours(hosts.own, hosts.leaders.len()).map(leader);
                    let local_ranks = hosts.local_ranks[1..].iter().copied();
                    (Some(upstream), leaders.chain(local_ranks).collect())
                }
            };
        let (upstream, data) = (upstream.filter(|_| rank != root), sharding.whole_output());
        downstream.retain(|&mut it| Some(it) != upstream);
        Self {
            chunk_len: (data.len / CHUNKS)
                .next_power_of_two()
                .clamp(SMALLEST_CHUNK, LARGEST_CHUNK),
            data,
            upstream,
            downstream,
        }
    }
}

impl Schedule for BinaryTree {
    fn setup(&self, round: &mut Round) {
        for &to in &self.downstream {
            round.expose(self.data, to, false);
        }
        round.check();
        if let Some(from) = self.upstream {
            round.attach(from, BufferId::Output, 0);
        }
    }

    fn rounds(&self) -> usize {
        (self.upstream).map_or(1, |_| self.data.len.div_ceil(self.chunk_len) + 1)
    }

    fn round(&self, index: usize, round: &mut Round) {
        let chunk = |index| {
            let bytes = chunk(0..self.data.len, self.chunk_len, index);
            BufferId::Output.of(self.data.rank, bytes)
        };
        let held = self.upstream.map_or(Some(self.data), |from| {
            // The next chunk is on its way while this rank waits for the last, and passes it on.
            round.recv(chunk(index).on(from), chunk(index));
            index.checked_sub(1).map(chunk)
        });
        if let Some(held) = held {
            self.downstream.iter().for_each(|&to| round.send(held, to));
        }
    }
}
