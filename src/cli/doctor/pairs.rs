//! Testing every pair of ranks: the lower sends a tensor, and checks what the higher sends back.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::gather;
use super::report::Pair;
use crate::cli::bench::data::{Pattern, check};
use crate::{Group, Node, Peer};

/// Up to this many ranks, each pair has the machines and the network to itself.
const MOST_RANKS_IN_TURN: usize = 8;
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// The elements in a tensor, and the round trips that are timed after one to warm up.
type Load = (usize, usize);
const FOR_LATENCY: Load = (2, 101);
const FOR_BANDWIDTH: Load = (1 << 20, 5);

/// Every rank gets the results of all.
pub fn test_all(group: &Group) -> Result<Vec<Pair>> {
    // A pair must give up well before the ranks that wait for it do.
    let timeout = LONGEST_WAIT.min(group.transport().timeout() / 4);
    let node = group.transport().with_timeout(timeout);
    let mut own = Vec::new();
    for (step, partner) in (1..).zip(partners(group.rank(), group.size())) {
        group.barrier()?;
        if let Some(partner) = partner {
            let end = End {
                node: &node,
                peer: group.peer(partner)?,
                step,
                leads: group.rank() < partner,
            };
            let ranks = [group.rank().min(partner), group.rank().max(partner)];
            let pair = end.test(ranks);
            own.extend((end.leads || pair.error.is_some()).then_some(pair));
        }
    }
    let mut pairs = Vec::from_iter(gather::from_all(group, &own)?.into_iter().flatten());
    pairs.sort_by_key(|pair| pair.ranks);
    // The higher rank reports only a failure, which the lower may not have seen.
    pairs.dedup_by(|higher, lower| {
        let is_same = higher.ranks == lower.ranks;
        if is_same && lower.error.is_none() {
            lower.error = higher.error.take();
        }
        is_same
    });
    Ok(pairs)
}

/// Whom `rank` meets in each round.
fn partners(rank: usize, size: usize) -> Vec<Option<usize>> {
    if size > MOST_RANKS_IN_TURN {
        let partner = |round| Some((round + size - rank) % size).filter(|&other| other != rank);
        return (0..size).map(partner).collect();
    }
    let pairs = (0..size).flat_map(|low| (low + 1..size).map(move |high| (low, high)));
    let partner = |(low, high)| (rank == low || rank == high).then(|| low + high - rank);
    pairs.map(partner).collect()
}

struct End<'a> {
    node: &'a Node,
    peer: Peer,
    step: u64,
    leads: bool,
}

impl End<'_> {
    fn test(&self, ranks: [usize; 2]) -> Pair {
        let mut pair = Pair {
            ranks,
            ..Pair::default()
        };
        let short = self.one_way(FOR_LATENCY);
        match short.and_then(|short| Ok((short, self.one_way(FOR_BANDWIDTH)?))) {
            Ok((short, long)) => {
                let bytes = (FOR_BANDWIDTH.0 * size_of::<f32>()) as f64;
                pair.latency_microseconds = short.map(|seconds| seconds * 1e6);
                pair.bytes_per_second = long.map(|seconds| bytes / seconds);
            }
            Err(error) => {
                // The other end need not wait out its timeout.
                self.node.abort_step(self.step, &error.to_string());
                pair.error = Some(error.to_string());
            }
        }
        if let Some(report) = self.node.report(self.peer) {
            pair.same_host = Some(report.same_host);
            pair.link = Some(report.link.to_string());
            pair.reason = Some(report.reason);
        }
        pair
    }

    /// Half of the median round trip, in seconds, at the leading end.
    fn one_way(&self, (count, runs): Load) -> Result<Option<f64>> {
        let (node, peer) = (self.node, self.peer);
        let (key, ready) = ((self.step, "tensor"), (self.step, "ready"));
        let (mut sent, mut echo) = (node.zeros::<f32>([count])?, node.zeros::<f32>([count])?);
        let (pattern, mut times) = (Pattern::<f32>::new(1)?, Vec::new());
        for run in 0..=runs {
            let receiving = node.recv_into(peer, key, echo);
            if !self.leads {
                node.recv_slice(peer, ready, &mut [0u8][..])?;
                echo = node.send(peer, key, receiving.wait()?).wait()?;
                continue;
            }
            pattern.fill(run, 1, sent.as_mut_slice()?);
            // The other end has fallen asleep meanwhile, and its waking is not to be timed.
            node.send_from(peer, ready, &[0u8][..])?;
            let start = Instant::now();
            sent = node.send(peer, key, sent).wait()?;
            echo = receiving.wait()?;
            times.extend((run > 0).then(|| start.elapsed().as_secs_f64() / 2.0));
            check(run, echo.as_slice()?, pattern.of_rank(run, 1))?;
        }
        times.sort_by(f64::total_cmp);
        Ok(times.get(runs / 2).copied())
    }
}

#[cfg(test)]
mod tests {
    use crate::{Config, Secret};

    use super::*;

    #[test]
    fn an_echo_with_other_data_fails_the_pair() {
        let builder = Node::builder(Config::new(Secret::new("a pair"))).bind([127, 0, 0, 1].into());
        let [own, other] = [(); 2].map(|()| builder.clone().build().unwrap());
        let zeros = other.zeros::<f32>([FOR_LATENCY.0]).unwrap();
        let _receiving = ["ready", "tensor"].map(|name| other.recv(own.peer(), (1, name)));
        let _sending = other.send(own.peer(), (1, "tensor"), zeros);
        let end = End {
            node: &own,
            peer: other.peer(),
            step: 1,
            leads: true,
        };
        let pair = end.test([0, 1]);
        assert!(pair.error.unwrap().contains("2 of 2 elements are wrong"));
        assert_eq!(pair.latency_microseconds, None);
    }

    #[test]
    fn every_rank_meets_every_other_once_and_in_the_same_round() {
        for size in 1..20 {
            let all = Vec::from_iter((0..size).map(|rank| partners(rank, size)));
            for (rank, own) in all.iter().enumerate() {
                assert_eq!(own.len(), all[0].len());
                for (round, partner) in own.iter().enumerate() {
                    assert!(partner.is_none_or(|other| all[other][round] == Some(rank)));
                }
                let mut met = Vec::from_iter(own.iter().flatten().copied().chain([rank]));
                met.sort_unstable();
                assert_eq!(met, Vec::from_iter(0..size));
            }
        }
    }
}
