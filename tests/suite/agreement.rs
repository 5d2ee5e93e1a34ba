//! Ranks that disagree all fail, with both sides named.

use tensorverbs::{Error, Group, Link, ReduceOp, Result};

use crate::support::{Job, Memory, assert_mentions};

on_every_link!(
    different_sizes_are_named_on_every_rank,
    different_calls_are_named_on_every_rank,
    a_call_too_many_names_a_rank_that_has_left,
    bad_arguments_fail_on_every_rank,
);

/// Of three ranks, `odd` makes the second call and the others the first.
fn assert_all_refuse(
    link: Link,
    odd: usize,
    shown: [&str; 2],
    call: impl Fn(&Group, usize) -> Result<()>,
) {
    Job::new(link, 3).run(|group| {
        let error = call(&group, usize::from(group.rank() == odd)).unwrap_err();
        assert!(matches!(error, Error::Mismatch { .. }), "{error}");
        let usual = format!("rank {} called {}", usize::from(odd == 0), shown[0]);
        assert_mentions(error, &[&usual, &format!("rank {odd} called {}", shown[1])]);
        assert_mentions(
            group.barrier().unwrap_err(),
            &["the group has failed", &usual],
        );
    });
}

fn different_sizes_are_named_on_every_rank(link: Link) {
    for (odd, counts, memory) in [
        (0, [409_598, 409_600], Memory::Tensor),
        (2, [409_598, 409_600], Memory::Heap),
        (1, [4, 0], Memory::Heap),
        (2, [4, 409_600], Memory::Tensor),
        (1, [409_600, 4], Memory::PoolSlice),
    ] {
        let shown = counts.map(|count| format!("all_reduce(f32[{count}], sum)"));
        assert_all_refuse(
            link,
            odd,
            shown.each_ref().map(String::as_str),
            |group, side| {
                memory
                    .all_reduce(group, &vec![1f32; counts[side]], ReduceOp::Sum)
                    .map(drop)
            },
        );
    }
}

fn different_calls_are_named_on_every_rank(link: Link) {
    let shown = ["all_reduce(f32[4], sum)", "all_reduce(f32[4], max)"];
    assert_all_refuse(link, 1, shown, |group, side| {
        group.all_reduce(&mut [1f32; 4], [ReduceOp::Sum, ReduceOp::Max][side])
    });
    // The odd rank's call is wrong by itself too, and the others must still hear of it.
    let shown = ["all_reduce(f32[4], avg)", "all_reduce(i32[4], avg)"];
    assert_all_refuse(link, 2, shown, |group, side| match side {
        0 => group.all_reduce(&mut [1f32; 4], ReduceOp::Avg),
        _ => group.all_reduce(&mut [1i32; 4], ReduceOp::Avg),
    });
    let shown = [
        "broadcast(u8[70000], root 0)",
        "broadcast(u8[70000], root 1)",
    ];
    assert_all_refuse(link, 1, shown, |group, root| {
        group.broadcast(&mut vec![1u8; 70000], root)
    });
    let shown = ["all_reduce(u8[0], sum)", "barrier"];
    assert_all_refuse(link, 0, shown, |group, side| match side {
        0 => group.all_reduce(&mut [0u8; 0], ReduceOp::Sum),
        _ => group.barrier(),
    });
}

fn a_call_too_many_names_a_rank_that_has_left(link: Link) {
    Job::new(link, 2).run(|group| {
        group.all_reduce(&mut [1f32], ReduceOp::Sum).unwrap();
        if group.rank() == 0 {
            let error = group.all_reduce(&mut [1f32], ReduceOp::Sum).unwrap_err();
            assert_eq!(error.rank(), Some(1), "{error}");
            assert_mentions(error, &["all_reduce", "rank 1"]);
        }
    });
}

fn bad_arguments_fail_on_every_rank(link: Link) {
    Job::new(link, 2).run(|group| {
        assert_mentions(group.peer(2).unwrap_err(), &["no rank 2 in a group of 2"]);
        let error = group.broadcast(&mut [1u8], usize::MAX).unwrap_err();
        assert!(
            matches!(
                error,
                Error::NoSuchRank {
                    rank: usize::MAX,
                    size: 2,
                    ..
                }
            ),
            "{error}"
        );
    });
    Job::new(link, 2).run(|group| {
        let error = group.all_reduce(&mut [1f32], ReduceOp::Xor).unwrap_err();
        assert_eq!(error.to_string(), "xor is not defined for f32");
    });
    Job::new(link, 2).run(|group| {
        let mut tensor = group.transport().zeros::<f32>([5000]).unwrap();
        let _makes_it_read_only = (group.rank() == 1).then(|| tensor.share());
        let error = group
            .start_all_reduce(tensor, ReduceOp::Sum)
            .wait()
            .unwrap_err();
        assert_mentions(error, &["read-only"]);
    });
}
