//! Groups made from a group.

use std::thread;

use tensorverbs::{Error, Group, Link, ReduceOp};

use crate::support::{Job, assert_mentions};

on_every_link!(
    subgroups_work_at_once_and_fail_apart,
    a_rank_that_exits_before_a_subgroups_first_call_is_named
);

fn sum_of_ranks(group: &Group, world_rank: usize, count: usize) -> u64 {
    let mut values = Vec::from_iter((1..=count as u64).map(|index| index << world_rank));
    group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
    assert!(
        (1..)
            .zip(&values)
            .all(|(index, &value)| value == index * values[0])
    );
    values[0]
}

fn subgroups_work_at_once_and_fail_apart(link: Link) {
    Job::new(link, 4).run(|world| {
        let rank = world.rank();
        let row = world.split(Some(rank as u32 / 2)).unwrap().unwrap();
        let column = world.split(Some(rank as u32 % 2)).unwrap().unwrap();
        assert_eq!(
            (row.rank(), row.size(), column.rank(), column.size()),
            (rank % 2, 2, rank / 2, 2)
        );
        let expected = [
            (&row, 0b11 << (rank / 2 * 2)),
            (&column, 0b101 << (rank % 2)),
            (&world, 0b1111),
        ];
        thread::scope(|scope| {
            for (group, ranks) in expected {
                scope.spawn(move || {
                    [1, 20_000, 3].map(|count| assert_eq!(sum_of_ranks(group, rank, count), ranks))
                });
            }
        });

        let rest = world.split((rank > 0).then_some(u32::MAX)).unwrap();
        assert_eq!(rest.is_some(), rank > 0);
        if let Some(rest) = rest {
            let nested = rest.split(Some(u32::from(rank == 2))).unwrap().unwrap();
            assert_eq!(
                sum_of_ranks(&nested, rank, 5),
                if rank == 2 { 0b100 } else { 0b1010 }
            );
        }

        let error = if rank % 2 == 0 {
            row.barrier()
        } else {
            row.split(None).map(drop)
        }
        .unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }));
        assert_mentions(error, &["rank 0 called barrier", "rank 1 called split"]);
        assert_eq!(sum_of_ranks(&world, rank, 5), 0b1111);
    });
}

fn a_rank_that_exits_before_a_subgroups_first_call_is_named(link: Link) {
    for leaver in [0, 2] {
        Job::new(link, 3).run(|world| {
            let pair = world.split((world.rank() != 1).then_some(0)).unwrap();
            world.barrier().unwrap();
            if let Some(pair) = pair.filter(|_| world.rank() != leaver) {
                let error = pair
                    .all_reduce(&mut [1.0f32; 50_000], ReduceOp::Sum)
                    .unwrap_err();
                assert_eq!(error.rank(), Some(leaver / 2), "{error}");
            }
        });
    }
}
