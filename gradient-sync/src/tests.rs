//! Groups of threads: more ranks than the suite's processes can be, and many orders of events.

use std::time::Duration;

use half::bf16;
use tensor_transport::Link;

use crate::collective::NO_HOST;
use crate::fuzz::ranks::Ranks;
use crate::{Group, ParameterServer, Parts, ReduceOp, Sgd};

/// So long that no rank asks where the others are, which would add messages.
const TIMEOUT: Duration = Duration::from_secs(1 << 16);

fn run<T: Send>(size: usize, link: Link, body: impl Fn(Group) -> T + Sync) -> Vec<T> {
    Ranks::new(size, link).run(&vec![NO_HOST; size], TIMEOUT, |group| body(group.unwrap()))
}

/// Their sum depends on the order in which they are added.
fn noise(seed: usize, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let value = |_| (random.f32() - 0.5) * 2f32.powi(random.i32(-8..8));
    (0..count).map(value).collect()
}

/// Each size of piece takes another algorithm.
fn assert_same_sums<T: tensor_transport::Element + PartialEq>(group: &Group, values: Vec<T>) {
    let [small, medium, large] = [15_000, 35_000, 70_000].map(|len| {
        let mut sums = values.clone();
        (sums.chunks_mut(len)).for_each(|piece| group.all_reduce(piece, ReduceOp::Avg).unwrap());
        sums
    });
    assert!(small == medium && small == large, "{} ranks", group.size());
}

#[test]
fn every_algorithm_adds_in_the_same_order() {
    for size in [2, 3, 4, 6, 33, 47, 65] {
        run(size, Link::Tcp, |group| {
            let values = noise(group.rank(), 69_999);
            assert_same_sums(&group, values.iter().copied().map(bf16::from_f32).collect());
            assert_same_sums(&group, values);
        });
    }
}

#[test]
fn only_an_exchange_among_all_connects_all_of_64_ranks() {
    const COUNT: usize = 64 * 1200;
    let peers = run(64, Link::Tcp, |group| {
        let (rank, counts) = (group.rank(), [1200; 64]);
        let builder = ParameterServer::builder(&group).parameter("w", noise(rank, COUNT));
        let server = builder.optimizer(Sgd::new(0.1)).build().unwrap();
        assert!(server.weights().unwrap().get("w").unwrap() == noise(0, COUNT));
        let (mut all, mut own) = (vec![0u32; COUNT], vec![0; COUNT / 64]);
        for root in [0, 17, 63] {
            all.fill(rank as u32);
            group.broadcast(&mut all, root).unwrap();
            group.reduce(&mut all, ReduceOp::Sum, root).unwrap();
            assert!(all == vec![(root * if rank == root { 64 } else { 1 }) as u32; COUNT]);
        }
        all.fill(1);
        (group.reduce_scatter(&all, &mut own, Parts::Of(&counts), ReduceOp::Sum)).unwrap();
        own.iter_mut().for_each(|it| *it += rank as u32);
        group.all_gather(&own, &mut all, Parts::Even).unwrap();
        assert!(
            all.iter()
                .copied()
                .eq((0..COUNT as u32).map(|it| 64 + it / 1200))
        );
        let peers = group.links().count();
        group.barrier().unwrap();
        peers
    });
    // 7 ranks of its own subtree and 7 of others, among which are those of the check, and the tree's 3.
    assert!(peers.iter().all(|&count| count <= 17), "{peers:?}");
}

#[test]
fn a_large_flat_group_gathers_long_parts_along_a_ring() {
    const PART: usize = 1 << 20;
    run(33, Link::Tcp, |group| {
        let (own, mut all) = (vec![group.rank() as u8; PART], vec![0; 33 * PART]);
        let before = group.links().count();
        group.all_gather(&own, &mut all, Parts::Even).unwrap();
        assert!((all.chunks(PART).zip(0..)).all(|(part, rank)| part == vec![rank; PART]));
        assert!(group.links().count() <= before + 2);
        group.barrier().unwrap();
    });
}

#[test]
fn a_long_hierarchical_reduce_goes_in_segments() {
    const COUNT: u32 = 9_000_001;
    Ranks::new(3, Link::Shm).run(&[1, 1, 2], TIMEOUT, |group| {
        let (group, mut values) = (group.unwrap(), Vec::from_iter(0..COUNT));
        group.reduce(&mut values, ReduceOp::Sum, 1).unwrap();
        let factor = if group.rank() == 1 { 3 } else { 1 };
        assert!(values.into_iter().eq((0..COUNT).map(|it| factor * it)));
        group.barrier().unwrap();
    });
}

#[test]
fn ranks_with_pool_memory_follow_the_segments_of_one_with_heap_memory() {
    const COUNT: usize = 1_300_003;
    run(3, Link::Shm, |group| {
        let mut values = Vec::from_iter(0..COUNT as u32);
        let mut tensor = group.transport().tensor_from(&values, [COUNT]).unwrap();
        let sums = match group.rank() {
            0 => &mut values[..],
            1 => tensor.as_mut_slice().unwrap(),
            _ => {
                tensor = group.all_reduce_tensor(tensor, ReduceOp::Sum).unwrap();
                tensor.as_mut_slice().unwrap()
            }
        };
        if group.rank() < 2 {
            group.all_reduce(sums, ReduceOp::Sum).unwrap();
        }
        assert!(sums.iter().copied().eq((0..COUNT as u32).map(|it| 3 * it)));
        group.barrier().unwrap();
    });
}

const NAMES: [&str; 3] = ["a", "b", "c"];
const ELEMENTS: usize = 48;

fn server(group: &Group, always_overlaps: bool) -> ParameterServer {
    let builder = ParameterServer::builder(group).bucket_bytes(ELEMENTS * size_of::<f32>());
    let builder = builder.always_overlap(always_overlaps);
    let builder = (NAMES.iter()).fold(builder, |it, &name| it.parameter(name, noise(0, ELEMENTS)));
    builder.optimizer(Sgd::new(0.125)).build().unwrap()
}

fn step(server: &mut ParameterServer, rank: usize, mut marks: impl FnMut() -> bool) {
    let seed = (server.steps() as usize * 1000 + rank) * NAMES.len();
    let (_, mut gradients) = server.split().unwrap();
    gradients.set_samples(1 + seed as u64 % 2).unwrap();
    for (index, name) in NAMES.into_iter().enumerate() {
        gradients.set(name, &noise(seed + index, ELEMENTS)).unwrap();
        if marks() {
            gradients.mark_ready(name).unwrap();
        }
    }
    server.step().unwrap();
}

#[test]
fn a_large_group_steps_by_the_weighted_mean_of_its_gradients() {
    const RANKS: usize = 37;
    let gradient = |rank: usize| noise(rank * NAMES.len(), ELEMENTS);
    for marks in [false, true] {
        run(RANKS, Link::Tcp, |group| {
            let mut server = server(&group, true);
            step(&mut server, group.rank(), || marks);
            let samples = 1.0 + (group.rank() % 2) as f32;
            let mut sums = Vec::from_iter(gradient(group.rank()).iter().map(|it| it * samples));
            group.all_reduce(&mut sums, ReduceOp::Sum).unwrap();
            let total = (RANKS + RANKS / 2) as f32;
            let expected = noise(0, ELEMENTS).into_iter().zip(sums);
            let expected = expected.map(|(weight, sum)| weight - 0.125 * (sum / total));
            assert_eq!(
                server.weights().unwrap().get("a").unwrap(),
                Vec::from_iter(expected)
            );
        });
    }
}

#[test]
fn the_weights_do_not_depend_on_who_marks_what_in_which_step() {
    let train = |seed: u64, chance: f32| {
        run(3, Link::Shm, |group| {
            let mut random = fastrand::Rng::with_seed(seed * 3 + group.rank() as u64);
            let mut server = server(&group, random.u8(..4) > 0);
            (0..12).for_each(|_| step(&mut server, group.rank(), || random.f32() < chance));
            NAMES.map(|name| server.weights().unwrap().to_vec(name).unwrap())
        })
    };
    let expected = train(0, 0.0);
    for seed in 1..=20 {
        assert_eq!(train(seed, [0.08, 0.6][seed as usize % 2]), expected);
    }
}

#[test]
fn a_step_has_no_round_of_the_overlap_unless_it_or_the_last_one_was_marked() {
    run(2, Link::Tcp, |group| {
        let mut server = server(&group, true);
        let other = group.peer(1 - group.rank()).unwrap();
        let sent = || group.transport().report(other).unwrap().messages_sent;
        let [first, _, after_marked, last] = [false, true, false, false].map(|marks| {
            let before = sent();
            step(&mut server, 0, || marks);
            sent() - before
        });
        // One check for the step. For each bucket a check, and leases on its gradients and weights.
        let least = 1 + 3 * NAMES.len() as u64;
        assert_eq!([first, last], [least; 2]);
        assert!(after_marked > least);
        group.barrier().unwrap();
    });
}

#[test]
fn a_short_backward_pass_stops_overlapping_only_within_one_host() {
    for hosts in [[1, 1], [1, 2]] {
        Ranks::new(2, Link::Tcp).run(&hosts, TIMEOUT, |group| {
            let group = group.unwrap();
            let mut server = server(&group, false);
            let other = group.peer(1 - group.rank()).unwrap();
            let sent = || group.transport().report(other).unwrap().messages_sent;
            let [unmarked, marked @ ..]: [_; 20] = std::array::from_fn(|index| {
                let before = sent();
                step(&mut server, 0, || index > 0);
                sent() - before
            });
            assert!(marked[0] > unmarked, "{marked:?}");
            assert_eq!(marked.contains(&unmarked), hosts[0] == hosts[1]);
            group.barrier().unwrap();
        });
    }
}
