//! What a framework's binding uses: lists, calls in place, members-only groups, queueing and abort.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use tensorverbs::mr_registry::{Access, Buffer, Region, Subregion};
use tensorverbs::tensor_transport::interrupt;
use tensorverbs::{DType, Group, GroupBuilder, Layout, Link, Parts, ReduceOp, Request, Tensor};

use crate::support::{Job, assert_mentions};

on_every_link!(lists_and_calls_in_place_give_the_plain_calls_results);

/// A tensor over heap memory that no registry lists, as a framework's is.
fn transient(mut values: Vec<u32>) -> Tensor {
    let (len, layout) = (
        4 * values.len(),
        Layout::new(DType::U32, [values.len()]).unwrap(),
    );
    // SAFETY: the buffer keeps the vector, and is the only way to its elements.
    let buffer = unsafe {
        let region = Region::from_raw(values.as_mut_ptr().cast(), len, Access::Local, true);
        Buffer::from_subregion(&Subregion::new(region, 0..len).unwrap(), values)
    };
    Tensor::from_buffer(buffer, layout).unwrap().transient()
}

fn lists_and_calls_in_place_give_the_plain_calls_results(link: Link) {
    Job::new(link, 3).run(|group| {
        let (rank, op) = (group.rank(), ReduceOp::Sum);
        for unit in [2, 40_000] {
            let counts = [unit, 0, 2 * unit];
            let (parts, own) = (
                Parts::Of(&counts),
                [0..unit, unit..unit, unit..3 * unit][rank].clone(),
            );
            let of = |rank: u32| Vec::from_iter((0..3 * unit as u32).map(|it| it * 7 + rank));
            let sums = Vec::from_iter((0..3 * unit as u32).map(|it| it * 21 + 3));
            let gathered = [&of(0)[..unit], &of(2)[unit..]].concat();
            let mut scattered = of(rank as u32);
            scattered[own.clone()].copy_from_slice(&sums[own.clone()]);

            // Each rank has another form in each turn.
            for form in (rank..rank + 3).map(|it| it % 3) {
                let list = |values: &[u32]| match form {
                    0 => vec![
                        group
                            .transport()
                            .tensor_from(values, [values.len()])
                            .unwrap(),
                    ],
                    1 => vec![transient(values.into())],
                    _ => Vec::from_iter(values.chunks(unit - 1).map(|it| transient(it.into()))),
                };
                let output_of = |request, input: Vec<Tensor>, output: &[u32]| {
                    let skipped = input.len();
                    let tensors = match form {
                        1 => group.start_call(request, input, list(output)).wait(),
                        _ => group.call(request, input, list(output)),
                    };
                    let outputs = tensors.unwrap().into_iter().skip(skipped);
                    Vec::from_iter(outputs.flat_map(|it| it.to_vec::<u32>().unwrap()))
                };
                let mine = of(rank as u32);
                assert!(output_of(Request::AllReduce { op }, vec![], &mine) == sums);
                assert!(output_of(Request::Broadcast { root: 2 }, vec![], &mine) == of(2));
                assert!(output_of(Request::AllGatherInPlace { parts }, vec![], &mine) == gathered);
                let request = Request::ReduceScatterInPlace { parts, op };
                assert!(output_of(request, vec![], &mine) == scattered);
                let part = &mine[own.clone()];
                assert!(output_of(Request::AllGather { parts }, list(part), &mine) == gathered);
                let request = Request::ReduceScatter { parts, op };
                assert!(output_of(request, list(&mine), part) == sums[own.clone()]);
            }
        }
        for (rank, _) in group.links() {
            let report = group.transport().report(group.peer(rank).unwrap()).unwrap();
            assert_eq!(report.registrations, 0);
        }
        group.barrier().unwrap();
    });
}

#[test]
fn a_list_of_two_dtypes_fails_every_rank_and_comes_back() {
    Job::new(Link::Tcp, 2).run(|group| {
        let second = match group.rank() {
            0 => group.transport().zeros::<f32>([1]).unwrap(),
            _ => transient(vec![2]),
        };
        let request = Request::Broadcast { root: 0 };
        let failure = group
            .call(request, [], [transient(vec![1]), second])
            .unwrap_err();
        assert_mentions(&failure, &["f32", "u32"]);
        assert_eq!(failure.into_tensors().len(), 2);
    });
}

#[test]
fn an_all_to_all_tells_each_rank_its_counts() {
    Job::new(Link::Shm, 3).run(|group| {
        let piece = |from: usize, to: usize| vec![(10 * from + to) as u16; from * to * 3000];
        let sent = Vec::from_iter((0..3).map(|to| piece(group.rank(), to)));
        let counts = Vec::from_iter(sent.iter().map(Vec::len));
        let (received, counts) = group.all_to_all_counted(&sent.concat(), &counts).unwrap();
        let expected = Vec::from_iter((0..3).map(|from| piece(from, group.rank())));
        assert_eq!(counts, Vec::from_iter(expected.iter().map(Vec::len)));
        assert!(received == expected.concat());
    });
}

fn ranks_in(group: &Group, own: usize) -> Vec<u8> {
    let mut all = vec![0; group.size()];
    group
        .all_gather(&[own as u8], &mut all, Parts::Even)
        .unwrap();
    all
}

#[test]
fn members_alone_make_groups_over_the_node_that_they_have() {
    Job::new(Link::Tcp, 3).run(|world| {
        let rank = world.rank();
        for ranks in [[2, 0], [2, 0], [1, 2]]
            .iter()
            .filter(|it| it.contains(&rank))
        {
            assert_eq!(
                ranks_in(&world.subgroup(ranks).unwrap(), rank),
                ranks.map(|it| it as u8)
            );
        }
        assert_mentions(
            world.subgroup(&[rank, rank]).unwrap_err(),
            &["different ranks"],
        );
        assert_mentions(
            world.subgroup(&[(rank + 1) % 3]).unwrap_err(),
            &["with this one"],
        );
        world.barrier().unwrap();

        // Rank 1 comes with a new node.
        let again = match (GroupBuilder::from_env().unwrap(), rank) {
            (builder, 1) => builder.join().unwrap(),
            (builder, _) => builder.over(world.transport()).join().unwrap(),
        };
        assert_eq!(ranks_in(&again, rank), [0, 1, 2]);
        let is_same = |rank| again.peer(rank).unwrap() == world.peer(rank).unwrap();
        assert_eq!([0, 1, 2].map(is_same), [true, false, true]);
        world.barrier().unwrap();
    });
}

#[test]
fn calls_from_several_threads_queue_if_asked_to() {
    Job::new(Link::Shm, 2).run(|group| {
        let group = group.with_queueing();
        let sums = |starts: bool| {
            for _ in 0..300 {
                let tensor = transient(vec![1; 5000]);
                let sums = match starts {
                    true => group.start_all_reduce(tensor, ReduceOp::Sum).wait(),
                    false => group.all_reduce_tensor(tensor, ReduceOp::Sum),
                };
                assert!(sums.unwrap().to_vec::<u32>().unwrap() == [2; 5000]);
            }
        };
        thread::scope(|scope| {
            [true, false, true, false]
                .map(|it| scope.spawn(move || sums(it)))
                .len()
        });
    });
}

#[test]
fn a_stuck_call_ends_by_its_own_timeout_an_abort_leaving_or_an_interrupt() {
    static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    const BRIEF: Duration = Duration::from_millis(100);
    Job::new(Link::Tcp, 2).run(|world| {
        let groups = [(); 4].map(|()| world.subgroup(&[0, 1]).unwrap());
        let [timed, aborted, left, interrupted] = &groups;
        if world.rank() == 0 {
            assert_mentions(
                timed.with_timeout(BRIEF).barrier().unwrap_err(),
                &["after 100.0ms"],
            );
            let barrier = aborted.start_barrier();
            assert!(!barrier.wait_for(BRIEF));
            aborted.abort("no more");
            assert!(barrier.wait_for(Duration::MAX));
            assert_mentions(barrier.wait().unwrap_err(), &["no more"]);
            left.leave();
            assert_mentions(left.barrier().unwrap_err(), &["has left"]);
            interrupt::set_check(|| IS_INTERRUPTED.swap(false, Relaxed));
            IS_INTERRUPTED.store(true, Relaxed);
            assert_mentions(interrupted.barrier().unwrap_err(), &["interrupted"]);
        }
        world.barrier().unwrap();
        if world.rank() == 1 {
            for (group, cause) in
                groups
                    .iter()
                    .zip(["timed out", "no more", "has left", "interrupted"])
            {
                assert_mentions(group.barrier().unwrap_err(), &[cause]);
            }
        }
        world.barrier().unwrap();
    });
}
