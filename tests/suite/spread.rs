//! Every collective against a sequential model, with parts of any size.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tensorverbs::{Error, Group, Link, Parts, ReduceOp, bf16};

use crate::support::model::{noise, noises, sums, tree_sum};
use crate::support::{Job, assert_mentions, assert_same_bits};

on_every_link!(
    every_collective_matches_the_model,
    the_known_cases_give_their_results,
    disagreements_and_bad_parts_fail_every_rank
);

#[derive(Clone, Debug)]
struct Case {
    seed: usize,
    root: usize,
    /// What each rank has for each. The calls with one list of parts take the first row.
    counts: Vec<Vec<usize>>,
    even: bool,
}

fn cases(size: usize) -> impl Strategy<Value = Case> {
    // All of it goes with the check; pieces go in messages; pieces go by lease or in several steps;
    // pool memory is read in place.
    let scales = proptest::sample::select(vec![4, 2000, 50_000 / size, 250_000 / size]);
    scales.prop_flat_map(move |most: usize| {
        let count = prop_oneof![1 => Just(0), 4 => 0..most];
        (
            0..1000usize,
            0..size,
            vec(vec(count, size), size),
            prop::bool::weighted(0.3),
        )
            .prop_map(move |(seed, root, counts, even)| {
                let counts = if even {
                    vec![vec![counts[0][0]; size]; size]
                } else {
                    counts
                };
                Case {
                    seed,
                    root,
                    counts,
                    even,
                }
            })
    })
}

fn check(group: &Group, case: &Case) {
    let (rank, size, &Case { seed, root, .. }) = (group.rank(), group.size(), case);
    let same = |what: &str, actual: &[f32], expected: &[f32]| {
        assert_same_bits(
            actual,
            expected,
            format_args!("{what} on rank {rank} in {case:?}"),
        )
    };
    let of = |counts| {
        if case.even {
            Parts::Even
        } else {
            Parts::Of(counts)
        }
    };
    let (counts, parts) = (&case.counts[0], of(&case.counts[0]));
    let (start, total): (usize, usize) = (counts[..rank].iter().sum(), counts.iter().sum());
    let mine = start..start + counts[rank];
    let (input, sum) = (noises(seed, rank, total), sums(seed, size, total));
    let (mut own, mut all) = (vec![f32::NAN; counts[rank]], input.clone());

    group.all_reduce(&mut all, ReduceOp::Sum).unwrap();
    same("all_reduce", &all, &sum);
    all.clone_from(&input);
    group.broadcast(&mut all, root).unwrap();
    same("broadcast", &all, &noises(seed, root, total));
    all.clone_from(&input);
    group.reduce(&mut all, ReduceOp::Sum, root).unwrap();
    same("reduce", &all, if rank == root { &sum } else { &input });

    // From pool memory, peers on this host read in place.
    let pooled = group.transport().tensor_from(&input, [total]).unwrap();
    for input in [&input, pooled.as_slice().unwrap()] {
        own.fill(f32::NAN);
        group
            .reduce_scatter(input, &mut own, parts, ReduceOp::Sum)
            .unwrap();
        same("reduce_scatter", &own, &sum[mine.clone()]);
        group
            .scatter(
                if rank == root { input } else { &[] },
                &mut own,
                parts,
                root,
            )
            .unwrap();
        same("scatter", &own, &noises(seed, root, total)[mine.clone()]);
    }
    let (halves, mut averages) = (
        Vec::from_iter(input.iter().copied().map(bf16::from_f32)),
        vec![bf16::NAN; own.len()],
    );
    group
        .reduce_scatter(&halves, &mut averages, parts, ReduceOp::Avg)
        .unwrap();
    let average = |index| {
        bf16::from_f32(
            tree_sum(size, |rank| {
                bf16::from_f32(noise(seed, rank, index)).to_f32()
            }) / size as f32,
        )
    };
    assert!(
        averages.into_iter().eq(mine.clone().map(average)),
        "bf16 reduce_scatter on rank {rank} in {case:?}"
    );

    let gathered = Vec::from_iter((0..size).flat_map(|from| noises(seed + 1, from, counts[from])));
    let own = noises(seed + 1, rank, counts[rank]);
    group.all_gather(&own, &mut all, parts).unwrap();
    same("all_gather", &all, &gathered);
    all.clone_from(&input);
    group.gather(&own, &mut all, parts, root).unwrap();
    same(
        "gather",
        &all,
        if rank == root { &gathered } else { &input },
    );

    let piece = |from: usize, to: usize| noises(seed + to, from, case.counts[from][to]);
    let send = Vec::from_iter((0..size).flat_map(|to| piece(rank, to)));
    let expected = Vec::from_iter((0..size).flat_map(|from| piece(from, rank)));
    let (column, mut received) = (
        Vec::from_iter(case.counts.iter().map(|row| row[rank])),
        vec![f32::NAN; expected.len()],
    );
    group
        .all_to_all(&send, of(&case.counts[rank]), &mut received, of(&column))
        .unwrap();
    same("all_to_all", &received, &expected);

    // The same once more on tensors, all in flight at once.
    let tensor = |values: &[f32]| {
        group
            .transport()
            .tensor_from(values, [values.len()])
            .unwrap()
    };
    let blank = |count| tensor(&vec![f32::NAN; count]);
    let (op, at_root) = (ReduceOp::Sum, |count| if rank == root { count } else { 0 });
    let in_place = [
        (group.start_all_reduce(tensor(&input), op), &sum),
        (
            group.start_broadcast(tensor(&input), root),
            &noises(seed, root, total),
        ),
        (
            group.start_reduce(tensor(&input), op, root),
            if rank == root { &sum } else { &input },
        ),
    ];
    let apart = [
        (
            group.start_reduce_scatter(tensor(&input), blank(own.len()), parts, op),
            &sum[mine.clone()],
        ),
        (
            group.start_scatter(
                tensor(&input[..at_root(total)]),
                blank(own.len()),
                parts,
                root,
            ),
            &in_place[1].1[mine],
        ),
        (
            group.start_all_gather(tensor(&own), blank(total), parts),
            &gathered,
        ),
        (
            group.start_gather(tensor(&own), blank(at_root(total)), parts, root),
            &gathered[..at_root(total)],
        ),
        (
            group.start_all_to_all(
                tensor(&send),
                of(&case.counts[rank]),
                blank(expected.len()),
                of(&column),
            ),
            &expected,
        ),
    ];
    let apart = apart.map(|(call, expected)| (call.wait().unwrap().1, expected));
    let in_place = in_place.map(|(call, expected)| (call.wait().unwrap(), &expected[..]));
    for (index, (actual, expected)) in in_place.into_iter().chain(apart).enumerate() {
        same(
            &format!("started call {index}"),
            actual.as_slice().unwrap(),
            expected,
        );
    }
}

fn every_collective_matches_the_model(link: Link) {
    let (sizes, rounds) = if link == Link::Rdma {
        (3..=3, 8)
    } else {
        (1..=9, 12)
    };
    Job::new(link, *sizes.end()).run(|world| {
        // Every rank draws the same cases.
        let mut runner = TestRunner::deterministic();
        for size in sizes {
            let drawn = Vec::from_iter(
                (0..rounds).map(|_| cases(size).new_tree(&mut runner).unwrap().current()),
            );
            if let Some(group) = world.split((world.rank() < size).then_some(0)).unwrap() {
                drawn.iter().for_each(|case| check(&group, case));
            }
        }
    });
}

fn the_known_cases_give_their_results(link: Link) {
    Job::new(link, 3).run(|group| {
        let rank = group.rank();
        let mut received = vec![0; [0, 9, 0][rank]];
        let expected = if rank == 1 { [3; 3] } else { [0; 3] };
        group
            .all_to_all(
                &[rank, rank + 10, rank + 20].map(|n| n as u8),
                Parts::Of(&[0, 3, 0]),
                &mut received,
                Parts::Of(&expected),
            )
            .unwrap();
        assert_eq!(
            received,
            [0, 10, 20, 1, 11, 21, 2, 12, 22][..received.len()]
        );

        if let Some(pair) = group.split((rank < 2).then_some(0)).unwrap() {
            let mut values = [[1, 2, 3, 4], [4, 5, 6, 7]][rank];
            pair.reduce(&mut values, ReduceOp::Sum, 0).unwrap();
            assert_eq!(values, [[5, 7, 9, 11], [4, 5, 6, 7]][rank]);
        }
    });
}

fn disagreements_and_bad_parts_fail_every_rank(link: Link) {
    type Call = fn(&Group, bool) -> Result<(), Error>;
    // Rank 2 is the odd one.
    let cases: [(Call, &[&str]); 7] = [
        (
            |group, odd| match odd {
                true => group.all_gather(&[0u8; 30_000], &mut [0; 90_000], Parts::Even),
                false => group.all_reduce(&mut [0u8; 90_000], ReduceOp::Sum),
            },
            &[
                "rank 0 called all_reduce(u8[90000], sum)",
                "rank 2 called all_gather(u8[90000])",
            ],
        ),
        (
            |group, odd| group.reduce(&mut [0u8; 4], ReduceOp::Sum, odd.into()),
            &["reduce(u8[4], sum, root 0)", "reduce(u8[4], sum, root 1)"],
        ),
        (
            |group, odd| {
                group.all_gather(
                    &[0u8; 2],
                    &mut [0; 6],
                    if odd {
                        Parts::Of(&[1, 3, 2])
                    } else {
                        Parts::Of(&[2; 3])
                    },
                )
            },
            &[
                "rank 0 called all_gather(u8[6]),",
                "rank 2 called all_gather(u8[6], uneven parts",
            ],
        ),
        (
            |group, odd| {
                let expected = if odd { [5000, 4999, 5001] } else { [5000; 3] };
                group.all_to_all(
                    &[0f32; 15_000],
                    Parts::Even,
                    &mut [0.0; 15_000],
                    Parts::Of(&expected),
                )
            },
            &["rank 1 sends 5000 elements to rank 2, which expects 4999"],
        ),
        (
            |group, odd| {
                group.gather(
                    &[0u8; 2],
                    &mut [0; 7][..5 + usize::from(!odd)],
                    Parts::Even,
                    2,
                )
            },
            &["the whole has a length of 5", "call for 6"],
        ),
        (
            |group, odd| {
                group.reduce_scatter(
                    &[0u8; 3],
                    &mut [0],
                    Parts::Of(&[1; 3][usize::from(odd)..]),
                    ReduceOp::Sum,
                )
            },
            &["the list of parts has a length of 2"],
        ),
        (
            |group, odd| group.scatter(&[0u8; 3], &mut [0], Parts::Even, if odd { 3 } else { 0 }),
            &["no rank 3 in a group of 3"],
        ),
    ];
    Job::new(link, 3).run(|world| {
        for (call, mentions) in cases {
            let group = world.split(Some(0)).unwrap().unwrap();
            // A failure may interrupt a rank that is still in the call before.
            world.barrier().unwrap();
            assert_mentions(call(&group, group.rank() == 2).unwrap_err(), mentions);
            assert_mentions(group.barrier().unwrap_err(), &["the group has failed"]);
            world.barrier().unwrap();
        }
    });
}
