//! Reducing inside each host first.

use std::fs;

use tensorverbs::{Group, Link, ParameterServer, Parts, ReduceOp, Sgd, bf16};

use crate::support::model::{host_sum, noise, noises};
use crate::support::two_hosts::with_two_hosts;
use crate::support::{Job, Memory, assert_same_bits, hosts_of};

on_every_link!(every_reduction_adds_inside_each_host_first);

fn assert_sums_by(group: &Group, hosts: &[Vec<usize>], count: usize, memories: &[Memory]) {
    let (rank, size) = (group.rank(), group.size());
    let input = noises(count, rank, count);
    let expected =
        Vec::from_iter((0..count).map(|at| host_sum(hosts, |rank| noise(count, rank, at))));
    for memory in memories {
        let sums = memory.all_reduce(group, &input, ReduceOp::Sum).unwrap();
        assert_same_bits(
            &sums,
            &expected,
            format!("{count} in {memory:?} on {hosts:?}"),
        );
    }
    let mut values = input.clone();
    group.reduce(&mut values, ReduceOp::Sum, 1).unwrap();
    assert_same_bits(
        &values,
        if rank == 1 { &expected } else { &input },
        "reduce",
    );

    // One rank gets nearly all, and one nothing.
    let mut counts = vec![count.min(1); size];
    (counts[0], counts[1]) = (0, count.saturating_sub(size - 2));
    if counts.iter().sum::<usize>() == count {
        let (start, mut own) = (counts[..rank].iter().sum(), vec![0.0; counts[rank]]);
        group
            .reduce_scatter(&input, &mut own, Parts::Of(&counts), ReduceOp::Sum)
            .unwrap();
        assert_same_bits(&own, &expected[start..][..own.len()], "reduce_scatter");
    }

    let narrow = |rank, at| bf16::from_f32(noise(count, rank, at));
    let input = Vec::from_iter((0..count).map(|at| narrow(rank, at)));
    let average =
        |at| bf16::from_f32(host_sum(hosts, |rank| narrow(rank, at).to_f32()) / size as f32);
    let greatest = |at| {
        (0..size)
            .map(|rank| narrow(rank, at))
            .fold(bf16::MIN, bf16::max)
    };
    assert!(
        Memory::Tensor
            .all_reduce(group, &input, ReduceOp::Avg)
            .unwrap()
            .into_iter()
            .eq((0..count).map(average))
    );
    assert!(
        Memory::Heap
            .all_reduce(group, &input, ReduceOp::Max)
            .unwrap()
            .into_iter()
            .eq((0..count).map(greatest))
    );
    assert_same_bits(
        &Memory::Heap
            .broadcast(group, &noises(1, rank, count), 2)
            .unwrap(),
        &noises(1, 2, count),
        "broadcast",
    );
}

fn every_reduction_adds_inside_each_host_first(link: Link) {
    if link == Link::Rdma {
        let names = ["a", "b", "a"];
        return Job::new(link, 3).on_hosts(&names).run(|group| {
            assert_sums_by(&group, &hosts_of(&names), 100, &[Memory::Heap]);
            assert_sums_by(&group, &hosts_of(&names), 250_001, &[Memory::Mixed(0)]);
        });
    }
    let names = ["a", "b", "a", "c", "b", "a", "a"];
    Job::new(link, names.len()).on_hosts(&names).run(|world| {
        for size in 3..=names.len() {
            let Some(group) = world.split((world.rank() < size).then_some(0)).unwrap() else {
                continue;
            };
            assert!(group.is_two_level());
            let hosts = hosts_of(&names[..size]);
            for count in [0, 1, 100, 20_003] {
                assert_sums_by(&group, &hosts, count, &Memory::ALL);
            }
            // Enough rounds for every slot to be used again.
            if size == 5 {
                assert_sums_by(&group, &hosts, 1_000_003, &[Memory::Mixed(0)]);
            }
        }
        let local = world
            .split(Some(names[world.rank()].as_bytes()[0].into()))
            .unwrap();
        assert!(!local.unwrap().is_two_level());
    });
    let job = Job::new(link, 3).on_hosts(&names[..3]);
    job.env_of(1, "TENSORVERBS_TWO_LEVEL", "off").run(|group| {
        assert!(!group.is_two_level());
        assert_sums_by(&group, &[vec![0, 1, 2]], 20_003, &[Memory::Tensor]);
    });
}

fn bytes_sent_by_this_host() -> usize {
    let table = fs::read_to_string("/proc/self/net/dev").unwrap();
    let row = table
        .lines()
        .find_map(|line| line.trim().strip_prefix("cable:"))
        .unwrap();
    row.split_whitespace().nth(8).unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs iproute2 and user namespaces; `cargo xtask test namespaces` runs it"]
fn across_namespaces_each_byte_leaves_a_host_once() {
    with_two_hosts(count_the_bytes_on_the_cable);
}

fn count_the_bytes_on_the_cable() {
    const COUNT: usize = 2 << 20;
    let names = ["1", "2", "2", "1", "1", "2"];
    // Flat, each of a host's three ranks sends half of its input, and its sixth of the result thrice.
    for (two_level, crossings) in [("on", 1.0), ("off", 3.0)] {
        let job = Job::new(Link::Tcp, names.len())
            .in_namespaces(&names)
            .env("MASTER_ADDR", "192.0.2.1");
        job.env("TENSORVERBS_LINK", "auto")
            .env("TENSORVERBS_TWO_LEVEL", two_level)
            .run_unjoined(|rank| {
                let group = tensorverbs::join_from_env().unwrap();
                assert_eq!(group.is_two_level(), two_level == "on");
                let hosts = if group.is_two_level() {
                    hosts_of(&names)
                } else {
                    vec![(0..6).collect()]
                };
                assert_sums_by(&group, &hosts, 100_003, &Memory::ALL);
                for (other, link) in group.links() {
                    assert_eq!(
                        link,
                        if names[other] == names[rank] {
                            Link::Shm
                        } else {
                            Link::Tcp
                        }
                    );
                }

                let builder = ParameterServer::builder(&group).optimizer(Sgd::new(0.1));
                let mut server = builder.parameter("w", vec![0f32; COUNT]).build().unwrap();
                let all_reduce = &mut || {
                    group
                        .all_reduce(&mut vec![1f32; COUNT], ReduceOp::Sum)
                        .unwrap()
                };
                let step = &mut || {
                    server.split().unwrap().1.get_mut("w").unwrap().fill(1.0);
                    server.step().unwrap();
                };
                for call in [all_reduce as &mut dyn FnMut(), step] {
                    let before = bytes_sent_by_this_host();
                    group.barrier().unwrap();
                    call();
                    group.barrier().unwrap();
                    let ratio = (bytes_sent_by_this_host() - before) as f64 / (4 * COUNT) as f64;
                    assert!(
                        (crossings..1.06 * crossings).contains(&ratio),
                        "two levels {two_level}: {ratio}"
                    );
                    group.barrier().unwrap();
                }
            });
    }
}
