//! What the collectives send, as the number of ranks grows.

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;

use parking_lot::Mutex;
use tensor_transport::{Config, Link, LinkReport, Node, Secret};

use crate::collective::NO_HOST;
use crate::simulation::network::Traffic;
use crate::simulation::{simulate, traffic_of};

const SMALL: usize = 4 << 10;
const LARGE: usize = 1 << 20;
/// A barrier, and all-reduces of so many bytes.
const CALLS: [Option<usize>; 3] = [None, Some(SMALL), Some(LARGE)];

/// Makes one of the calls and checks its result, on a simulated group or a real one.
macro_rules! call {
    ($package:ident, $group:expr, $bytes:expr) => {
        match $bytes.map(|bytes| bytes / size_of::<f32>()) {
            None => $group.barrier().unwrap(),
            Some(count) => {
                let (rank, size) = ($group.rank(), $group.size());
                let values = Vec::from_iter((0..count).map(|index| (index % 251 + rank) as f32));
                let tensor = $group.transport().tensor_from(&values, [count]).unwrap();
                drop(values);
                let sums = $group
                    .all_reduce_tensor(tensor, $package::ReduceOp::Sum)
                    .unwrap();
                let sum = |index| (index % 251 * size + size * (size - 1) / 2) as f32;
                assert!(
                    sums.as_slice::<f32>()
                        .unwrap()
                        .iter()
                        .copied()
                        .eq((0..count).map(sum))
                );
            }
        }
    };
}

fn hosts(size: usize, ranks_each: Option<usize>) -> Vec<u64> {
    let host = |rank| ranks_each.map_or(NO_HOST, |each| (1 + rank / each) as u64);
    (0..size).map(host).collect()
}

fn simulated<const N: usize>(host_of: &[u64], calls: [Option<usize>; N]) -> Vec<[Traffic; N]> {
    simulate(host_of, 0, |group| {
        calls.map(|bytes| traffic_of(|| call!(crate, group, bytes)))
    })
}

#[derive(Clone, Default)]
struct Notes(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl gradient_sync::Store for Notes {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.0.lock().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(key).cloned())
    }
}

/// For each rank and call, the reports of its connections before and after.
fn real(host_of: &[u64]) -> Vec<[[Vec<Option<LinkReport>>; 2]; 3]> {
    let (size, notes) = (host_of.len(), Notes::default());
    let config = Config::new(Secret::new("the tests' key")).link(Link::Tcp);
    let rank = |rank: usize| {
        let group = gradient_sync::Group::builder(rank, size)
            .node(Node::builder(config.clone()).bind(Ipv4Addr::LOCALHOST.into()))
            .store(notes.clone())
            .host(host_of[rank].to_string())
            .two_level(host_of[rank] != NO_HOST)
            .join()
            .unwrap();
        let report = |rank| group.transport().report(group.peer(rank).unwrap());
        let reports = || Vec::from_iter((0..size).map(report));
        CALLS.map(|bytes| {
            let before = reports();
            call!(gradient_sync, group, bytes);
            [before, reports()]
        })
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..size).map(|it| scope.spawn(move || rank(it))));
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

#[test]
fn the_simulation_counts_what_real_connections_do() {
    /// What the transport puts before a letter, and the most that a lease adds.
    const ENVELOPE: u64 = 4;
    const LEASE: u64 = 12;
    for (size, ranks_each) in [(2, None), (5, None), (8, None), (6, Some(2)), (7, Some(3))] {
        let host_of = hosts(size, ranks_each);
        let (simulated, real) = (simulated(&host_of, CALLS), real(&host_of));
        for (traffic, [before, after]) in simulated.iter().flatten().zip(real.iter().flatten()) {
            let rise_with = |rank: usize, count: fn(&LinkReport) -> u64| {
                after[rank].as_ref().map_or(0, count) - before[rank].as_ref().map_or(0, count)
            };
            let rise = |count| (0..size).map(|rank| rise_with(rank, count)).sum::<u64>();
            let (messages, case) = (traffic.letters + traffic.leases, (&host_of, traffic));
            assert_eq!(rise(|it| it.messages_sent), messages, "{case:?}");
            assert_eq!(rise(|it| it.bytes_received), traffic.bytes_read, "{case:?}");
            assert_eq!(rise(|it| it.bytes_sent), traffic.bytes_written, "{case:?}");
            let least = traffic.letter_bytes + ENVELOPE * messages;
            let expected = least..=least + LEASE * traffic.leases;
            assert!(expected.contains(&rise(|it| it.message_bytes)), "{case:?}");
            let peers = (0..size).filter(|&rank| {
                rise_with(rank, |it| {
                    it.messages_sent + it.bytes_sent + it.bytes_received
                }) > 0
            });
            assert!(peers.eq(traffic.peers.iter().copied()), "{case:?}");
        }
    }
}

#[test]
fn a_large_flat_all_reduce_involves_few_of_many_ranks() {
    const BYTES: usize = 64 << 10;
    for [traffic] in simulated(&hosts(256, None), [Some(BYTES)]) {
        assert_eq!(traffic.peers.len(), 2 * (16 - 1));
        assert!(traffic.bytes_read + traffic.bytes_written < 2 * BYTES as u64);
    }
}

#[test]
#[ignore = "it prints a table for `cargo xtask bench growth`"]
fn table() {
    println!("\nSimulated: the most on any rank of peers, messages, transfers and KiB\n");
    println!("| ranks | placement | barrier | all-reduce, 4 KiB | all-reduce, 1 MiB |");
    println!("|--:|---|--:|--:|--:|");
    let flat = [8, 32, 64, 256, 1024].map(|size| (size, None, "flat"));
    let two_level = [64, 256, 1024].map(|size| (size, Some(8), "8 on each host"));
    for (size, ranks_each, placement) in flat.into_iter().chain(two_level) {
        let ranks = simulated(&hosts(size, ranks_each), CALLS);
        let cell = |call: usize| {
            let most = |count: fn(&Traffic) -> u64| {
                let counts = ranks.iter().map(|rank| count(&rank[call]));
                counts.max().unwrap()
            };
            format!(
                " {}, {}, {}, {:.1} |",
                most(|it| it.peers.len() as u64),
                most(|it| it.letters + it.leases),
                most(|it| it.transfers),
                most(|it| it.letter_bytes + it.bytes_read + it.bytes_written) as f64 / 1024.0,
            )
        };
        let cells = String::from_iter((0..CALLS.len()).map(cell));
        println!("| {size} | {placement} |{cells}");
    }
}
