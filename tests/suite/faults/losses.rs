//! What a collective that fails, or whose handle is dropped, leaves of its tensors.

use std::thread;
use std::time::Duration;

use tensorverbs::{Error, Group, Link, Parts, ReduceOp, Tensor};

use crate::support::traffic::pattern;
use crate::support::{Job, assert_mentions};

on_every_link!(
    a_call_that_is_refused_gives_its_tensors_back_untouched,
    a_dropped_broadcast_finishes_though_its_program_ends,
);

fn numbers(group: &Group, count: usize) -> Vec<i32> {
    Vec::from_iter((0..count).map(|at| (at * 3 + group.rank()) as i32))
}

fn tensor(group: &Group, count: usize) -> Tensor {
    (group
        .transport()
        .tensor_from(&numbers(group, count), [count]))
    .unwrap()
}

#[track_caller]
fn assert_intact(group: &Group, tensors: Vec<Tensor>, counts: &[usize]) {
    let actual = tensors.iter().map(|it| it.to_vec::<i32>().unwrap());
    assert!(actual.eq(counts.iter().map(|&count| numbers(group, count))));
}

fn a_call_that_is_refused_gives_its_tensors_back_untouched(link: Link) {
    Job::new(link, 2).run(|world| {
        let fresh = || world.split(Some(0)).unwrap().unwrap();
        // The second has been lent for writing by the time that the ranks find that they disagree.
        let cases = [
            (ReduceOp::Avg, 100_000, "not defined"),
            (ReduceOp::Sum, 100_000 + world.rank(), "disagree"),
        ];
        for (op, count, words) in cases {
            let blocking = fresh().all_reduce_tensor(tensor(&world, count), op);
            let started = fresh().start_all_reduce(tensor(&world, count), op).wait();
            for failure in [blocking, started].map(Result::unwrap_err) {
                assert_mentions(&failure, &[words]);
                assert_intact(&world, failure.into_tensors(), &[count]);
            }
        }
        let group = fresh();
        let [own, all] = [3, 7].map(|count| tensor(&world, count));
        let wrong = group.start_all_gather(own, all, Parts::Even);
        let later = group.start_broadcast(tensor(&world, 5), 0);
        assert_intact(&world, wrong.wait().unwrap_err().into_tensors(), &[3, 7]);
        assert_intact(&world, later.wait().unwrap_err().into_tensors(), &[5]);

        let group = fresh();
        if world.rank() == 0 {
            // One thread waits in its call, so the other's calls are refused.
            let call = || {
                let failure = group
                    .all_reduce_tensor(tensor(&world, 9), ReduceOp::Max)
                    .err()?;
                let started = group
                    .start_broadcast(tensor(&world, 4), 0)
                    .wait()
                    .unwrap_err();
                assert!(matches!(
                    (failure.error(), started.error()),
                    (Error::Busy, Error::Busy)
                ));
                assert_intact(&world, failure.into_tensors(), &[9]);
                assert_intact(&world, started.into_tensors(), &[4]);
                world.barrier().ok()
            };
            let calls = thread::scope(|scope| {
                [(); 2]
                    .map(|()| scope.spawn(call))
                    .map(|it| it.join().unwrap())
            });
            assert_eq!(calls.iter().flatten().count(), 1);
        } else {
            world.barrier().unwrap();
            (group.all_reduce_tensor(tensor(&world, 9), ReduceOp::Max)).unwrap();
        }
        world.barrier().unwrap();
    });
}

fn a_dropped_broadcast_finishes_though_its_program_ends(link: Link) {
    const LEN: usize = 2 << 20;
    Job::new(link, 2).run(|group| {
        let mut bytes = pattern(LEN, group.rank());
        let tensor = group.transport().tensor_from(&bytes, [LEN]).unwrap();
        group.barrier().unwrap();
        if group.rank() == 0 {
            return drop(group.start_broadcast(tensor, 0));
        }
        thread::sleep(Duration::from_millis(100));
        group.broadcast(&mut bytes, 0).unwrap();
        assert!(bytes == pattern(LEN, 0));
    });
}

#[test]
fn a_refused_call_that_is_then_queued_waits_for_the_blocking_one() {
    Job::new(Link::Shm, 2).run(|world| {
        let group = world.split(Some(0)).unwrap().unwrap();
        let sum = |group: &Group, value: u8| {
            let mut values = [value];
            (group.all_reduce(&mut values, ReduceOp::Sum)).map(|()| values[0])
        };
        if world.rank() == 1 {
            world.barrier().unwrap();
            assert_eq!([10, 20].map(|it| sum(&group, it).unwrap()), [11, 22]);
            return world.barrier().unwrap();
        }
        // One thread waits in its call until the other has been refused.
        let call = || {
            sum(&group, 1).unwrap_or_else(|_| {
                let two = || world.transport().tensor_from(&[2u8], [1]).unwrap();
                let refused = group.start_all_reduce(two(), ReduceOp::Sum).wait();
                assert!(matches!(*refused.unwrap_err(), Error::Busy));
                let _lets_the_other_rank_go_on = world.start_barrier();
                let queued = group.with_queueing().start_all_reduce(two(), ReduceOp::Sum);
                queued.wait().unwrap().as_bytes().unwrap()[0]
            })
        };
        let mut sums = thread::scope(|scope| {
            let threads = [(); 2].map(|()| scope.spawn(call));
            threads.map(|it| it.join().unwrap())
        });
        sums.sort();
        assert_eq!(sums, [11, 22]);
        world.barrier().unwrap();
    });
}
