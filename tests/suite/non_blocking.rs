//! Collectives that are started, and waited for later or never.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread;

use rustix::process::{Signal, getpid, kill_process};
use tensorverbs::gradient_sync::Failure;
use tensorverbs::tensor_transport::Layout;
use tensorverbs::{DType, Error, Group, Link, Parts, ReduceOp, Tensor};

use crate::support::model::{noises, sums};
use crate::support::{Job, assert_mentions, assert_same_bits, eventually};

on_every_link!(
    started_calls_end_however_they_are_waited_for,
    a_failure_ends_every_call_in_flight
);

/// Runs its closure on the thread that wakes it.
struct OnTheSpot(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Wake for OnTheSpot {
    fn wake(self: Arc<Self>) {
        self.0.lock().unwrap().take().unwrap()();
    }
}

#[test]
fn a_waker_may_wait_for_the_next_call_on_the_spot() {
    Job::new(Link::Shm, 2).run(|group| {
        let (node, other) = (group.transport(), group.peer(1 - group.rank()).unwrap());
        if group.rank() == 1 {
            node.recv_slice(other, "awaited", &mut [0u8]).unwrap();
            return (0..3).for_each(|_| group.barrier().unwrap());
        }
        let (mut first, second) = (group.start_barrier(), group.start_barrier());
        let (sender, outcome) = std::sync::mpsc::channel();
        let then = Box::new(move || sender.send(second.wait()).unwrap());
        let waker = Waker::from(Arc::new(OnTheSpot(Mutex::new(Some(then)))));
        assert!(
            Pin::new(&mut first)
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        node.send_from(other, "awaited", &[1u8]).unwrap();
        outcome.recv().unwrap().unwrap();
        group.barrier().unwrap();
    });
}

const COUNTS: [usize; 6] = [90_001, 3, 0, 20_000, 1000, 70_000];

fn start_sums(group: &Group) -> [tensorverbs::Collective<Tensor>; 6] {
    COUNTS.map(|count| {
        let tensor = group
            .transport()
            .tensor_from(&noises(count, group.rank(), count), [count]);
        group.start_all_reduce(tensor.unwrap(), ReduceOp::Sum)
    })
}

#[track_caller]
fn assert_summed(group: &Group, tensor: Result<Tensor, Failure>) {
    let tensor = tensor.unwrap();
    let count = tensor.element_count();
    assert_same_bits(
        tensor.as_slice().unwrap(),
        &sums(count, group.size(), count),
        count,
    );
}

fn started_calls_end_however_they_are_waited_for(link: Link) {
    Job::new(link, 3).run(|group| {
        let (rank, node) = (group.rank(), group.transport());
        // Starting waits for nobody: rank 1 starts only once rank 0 has started them all.
        if rank == 1 {
            node.recv_slice(group.peer(0).unwrap(), "started", &mut [0u8])
                .unwrap();
        }
        let mut calls = Vec::from(start_sums(&group));
        if rank == 0 {
            assert!(!calls[0].is_finished());
            node.send_from(group.peer(1).unwrap(), "started", &[1u8])
                .unwrap();
        }
        calls.rotate_left(2 * rank);
        calls
            .into_iter()
            .for_each(|call| assert_summed(&group, call.wait()));

        let calls = start_sums(&group);
        eventually(|| calls[5].is_finished());
        calls
            .into_iter()
            .for_each(|call| assert_summed(&group, pollster::block_on(call)));
        start_sums(&group)
            .into_iter()
            .rev()
            .for_each(|call| assert_summed(&group, pollster::block_on(call)));

        // A blocking call comes after those that were started, even if their handles are gone.
        let [.., last] = start_sums(&group);
        let mut ranks = [rank as u8];
        group.all_reduce(&mut ranks, ReduceOp::Sum).unwrap();
        assert!(ranks == [3] && last.is_finished());

        // Waiting for one group drives another, as does waiting on another thread.
        let other = group.split(Some(0)).unwrap().unwrap();
        let calls = start_sums(&group);
        if rank == 0 {
            other.barrier().unwrap();
        }
        thread::scope(|scope| {
            calls
                .map(|call| scope.spawn(|| assert_summed(&group, call.wait())))
                .len()
        });
        if rank != 0 {
            other.start_barrier().wait().unwrap();
        }

        let flags = |bytes: &[u8]| {
            let mut tensor = node
                .zeros_of(Layout::new(DType::Bool, [bytes.len()]).unwrap())
                .unwrap();
            tensor.as_bytes_mut().unwrap().copy_from_slice(bytes);
            tensor
        };
        let all = flags(&[[9, 0, 0], [1, 7, 0], [2, 0, 0]][rank]).share();
        let (_, own) = group
            .start_reduce_scatter(all, flags(&[5]), Parts::Even, ReduceOp::Sum)
            .wait()
            .unwrap();
        assert_eq!(own.as_bytes().unwrap(), [[1], [1], [0]][rank]);

        let refused = other.start_all_gather(own, node.zeros::<u8>([3]).unwrap(), Parts::Even);
        assert_mentions(refused.wait().unwrap_err(), &["holds u8, not bool"]);
        group.barrier().unwrap();
    });
}

fn a_failure_ends_every_call_in_flight(link: Link) {
    Job::new(link, 3).victim(2).run(|world| {
        let group = world.split(Some(0)).unwrap().unwrap();
        let op = [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Sum][group.rank()];
        let first = group.start_all_reduce(group.transport().zeros::<f32>([50_000]).unwrap(), op);
        let later = start_sums(&group);
        assert!(matches!(*first.wait().unwrap_err(), Error::Mismatch { .. }));
        for call in later {
            assert_mentions(
                call.wait().unwrap_err(),
                &["the group has failed", "rank 1 called"],
            );
        }

        // A rank that drops a group with calls in flight leaves it, and does not wait for them.
        let group = world.split(Some(0)).unwrap().unwrap();
        world.barrier().unwrap();
        let calls = (group.rank() != 1).then(|| start_sums(&group));
        let calls = calls.filter(|_| group.rank() == 2);
        let group = (group.rank() != 0).then_some(group);
        for call in calls.into_iter().flatten() {
            assert_eq!(call.wait().unwrap_err().rank(), Some(0));
        }
        world.barrier().unwrap();
        drop(group);

        if world.rank() == 2 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        let calls = start_sums(&world);
        eventually(|| calls[5].is_finished());
        for call in calls {
            assert_eq!(call.wait().unwrap_err().rank(), Some(2));
        }
    });
}
