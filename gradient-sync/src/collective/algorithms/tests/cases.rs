//! Sets a collective up in the model, and checks its result.

use std::ops::Range;

use super::model::{Model, Rank, Rules, Value, along_tree, made, mix, rounded};
use crate::collective::algorithms::{Destination, Job, JobSchedule, Pairwise, Source};
use crate::collective::select::Algorithm;
use crate::collective::{Links, NO_HOST, Partition, Topology};

/// Every rank's view of one placement.
pub struct Placement {
    pub host_of: Vec<u64>,
    pub topologies: Vec<Topology>,
}

pub fn value(rank: usize, element: usize) -> Value {
    mix(mix(3, rank as u64), element as u64)
}

impl Placement {
    pub fn new(host_of: Vec<u64>, links: Links) -> Self {
        let topology = |rank| Topology::new(rank, &host_of, 0, links);
        Self {
            topologies: (0..host_of.len()).map(topology).collect(),
            host_of,
        }
    }

    pub fn of(size: usize, ranks_each: Option<usize>) -> Self {
        let host = |rank| ranks_each.map_or(NO_HOST, |each| (1 + rank / each) as u64);
        let (shm, rdma, tcp) = (false, true, false);
        Self::new((0..size).map(host).collect(), Links { shm, rdma, tcp })
    }

    pub fn size(&self) -> usize {
        self.host_of.len()
    }

    /// The sum that the manual promises, worked out with no help from the algorithms.
    pub fn sum(&self) -> impl Fn(usize) -> Value + use<> {
        let mut hosts = Vec::<(u64, Vec<usize>)>::new();
        for (rank, &host) in self.host_of.iter().enumerate() {
            let host = if self.topologies[0].is_two_level {
                host
            } else {
                NO_HOST
            };
            match hosts.iter_mut().find(|it| it.0 == host) {
                Some((_, ranks)) => ranks.push(rank),
                None => hosts.push((host, vec![rank])),
            }
        }
        move |element| {
            let on_host = |(_, ranks): &(u64, Vec<usize>)| {
                along_tree(&Vec::from_iter(ranks.iter().map(|&it| value(it, element))))
            };
            along_tree(&Vec::from_iter(hosts.iter().map(on_host)))
        }
    }

    /// Every third rank takes a device's chunks. Odd ranks work in place where they may choose.
    pub fn run_job(
        &self,
        algorithm: Algorithm,
        (shards, source, destination): (&Partition, Source, Destination),
        rules: Rules,
    ) -> Model {
        let count = shards.count();
        let job = |rank: usize| Job {
            topology: &self.topologies[rank],
            shards,
            source,
            destination: match destination {
                Destination::OwnersPart if rank % 2 == 1 => Destination::Owner,
                other => other,
            },
            is_on_device: rank % 3 == 2,
        };
        let rank = |rank: usize| {
            let (job, shard) = (job(rank), shards.elements_of(rank));
            let held = job.held_by(rank).len();
            let buffers = match (source, job.destination) {
                (Source::Part, _) if rank % 2 == 1 => [shard, 0..count],
                (Source::Part, _) => [shard, count..2 * count],
                (
                    Source::Inputs {
                        is_in_place: false, ..
                    },
                    Destination::Everyone,
                ) if rank % 2 == 0 => [0..count, count..2 * count],
                (_, Destination::OwnersPart) => [0..count, count..count + held],
                (_, Destination::Root(root)) if root != rank => [0..count, count..count + held],
                _ => [0..count, 0..count],
            };
            let memory = (0..buffers[1].end).map(|it| value(rank, it)).collect();
            Rank::new(
                JobSchedule::new(algorithm, job).get(),
                rules,
                memory,
                buffers,
            )
        };
        let model = Model::run((0..self.size()).map(rank).collect(), rules);

        let sum = self.sum();
        let shard = |owner| {
            shards
                .elements_of(owner)
                .map(move |element| (owner, element))
        };
        let expected =
            Vec::from_iter(
                (0..self.size())
                    .flat_map(shard)
                    .map(|(owner, element)| match source {
                        Source::Inputs { .. } => rounded(sum(element)),
                        Source::Root(root) => value(root, element),
                        Source::Part => value(owner, element),
                        Source::Kernel => made(element),
                    }),
            );
        for (rank, state) in model.ranks.iter().enumerate() {
            let (job, shard) = (job(rank), shards.elements_of(rank));
            let is_right = match job.destination {
                Destination::Root(root) if root != rank => true,
                Destination::Everyone | Destination::Root(_) => state.output() == expected,
                Destination::OwnersPart => state.output() == &expected[shard],
                Destination::Owner => {
                    let kept = |it| {
                        if shard.contains(&it) {
                            expected[it]
                        } else {
                            value(rank, it)
                        }
                    };
                    state.output().iter().copied().eq((0..count).map(kept))
                }
            };
            assert!(
                is_right && state.has_kept_input(),
                "rank {rank} has a wrong result"
            );
        }
        model
    }

    /// `count` gives the elements that one rank has for another.
    pub fn run_pairwise(&self, count: impl Fn(usize, usize) -> usize, rules: Rules) -> Model {
        let ranks = 0..self.size();
        let starts = |counts: &mut dyn Iterator<Item = usize>| {
            counts.fold(vec![0], |mut starts, count| {
                starts.push(starts[starts.len() - 1] + count);
                starts
            })
        };
        let sent = Vec::from_iter(
            ranks
                .clone()
                .map(|from| starts(&mut ranks.clone().map(|to| count(from, to)))),
        );
        let bytes = |starts: &[usize], rank: usize| -> Range<usize> {
            starts[rank] * rules.cell..starts[rank + 1] * rules.cell
        };
        let rank = |rank: usize| {
            let (sent, received) = (
                &sent[rank],
                starts(&mut ranks.clone().map(|from| count(from, rank))),
            );
            let schedule = Pairwise {
                topology: &self.topologies[rank],
                piece_for: &|to| bytes(sent, to),
                place_of: &|from| bytes(&received, from),
                checksum: None,
            };
            let (middle, end) = (sent[ranks.end], sent[ranks.end] + received[ranks.end]);
            let memory = (0..end).map(|it| value(rank, it)).collect();
            Rank::new(&schedule, rules, memory, [0..middle, middle..end])
        };
        let model = Model::run(ranks.clone().map(rank).collect(), rules);
        for (to, state) in model.ranks.iter().enumerate() {
            let piece =
                |from: usize| (sent[from][to]..sent[from][to + 1]).map(move |it| value(from, it));
            assert!(
                state
                    .output()
                    .iter()
                    .copied()
                    .eq(ranks.clone().flat_map(piece))
            );
            assert!(state.has_kept_input());
        }
        model
    }
}
