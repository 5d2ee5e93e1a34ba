//! A framework's memory, which peers open and the framework frees.

use std::time::Duration;

use rustix::process::Signal;
use tensorverbs::mr_registry::Worker;
use tensorverbs::{Link, ReduceOp, Tensor};
use tracing::Level;

use super::driver::count;
use super::framework::{Allocation, adopted};
use super::{LONG, Pair, assert_pattern, pattern, while_stopped, with_a_peer_that_wakes_or_dies};
use crate::shortages::release::other_process;
use crate::support::{Job, eventually, log};

const COUNT: usize = 100_000;

fn plain(pair: &Pair, count: usize, seed: usize) -> Tensor {
    Allocation::plain(&pair.gpu, 4 * count).into_tensor(&pair.gpu, seed)
}

/// Sends what rank 0 makes to rank 1's pool, and gives it back to rank 0.
fn pass(pair: &Pair, count: usize, seed: usize, make: impl FnOnce() -> Tensor) -> Option<Tensor> {
    if pair.rank == 0 {
        return Some(pair.device.send(pair.other, "x", make()).wait().unwrap());
    }
    assert_pattern(
        &pair.device.recv(pair.other, "x").wait().unwrap(),
        count,
        seed,
    );
    None
}

/// Takes the maximum of the patterns with `seed` and the next, and drops it.
#[track_caller]
fn assert_is_most(tensor: Tensor, seed: usize) {
    let values = tensor.to_vec::<u32>().unwrap();
    let [first, second] = [seed, seed + 1].map(|seed| pattern(values.len(), seed));
    assert!(values == Vec::from_iter(first.into_iter().zip(second).map(|(a, b)| a.max(b))));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn each_all_reduce_s_tensor_is_freed_before_the_next() {
    Job::new(Link::Shm, 2).run(|group| {
        let pair = Pair::new(group);
        let group = &pair.group;
        // A heartbeat comes once a second, so waiting for one in each round would outlast the job.
        for round in 0..300 {
            let tensor = plain(&pair, COUNT, round + pair.rank);
            assert_is_most(
                group.all_reduce_tensor(tensor, ReduceOp::Max).unwrap(),
                round,
            );
            eventually(|| Allocation::live() == 0);
        }
        group.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn an_owner_is_dropped_only_once_its_peer_has_closed_the_memory_or_died() {
    with_a_peer_that_wakes_or_dies(|pair, signal| {
        let process = other_process(&pair.group);
        let sent = pass(pair, COUNT, 1, || plain(pair, COUNT, 1));
        pair.group.barrier().unwrap();
        if pair.rank == 0 {
            let kept = while_stopped(process, signal, || {
                drop(sent);
                Worker::wait_for_all(Duration::from_secs(10));
                Allocation::live()
            });
            assert_eq!(kept, 1);
            eventually(|| Allocation::live() == 0);
        }
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn more_tensors_than_the_socket_holds_messages_are_freed_together() {
    const TENSORS: usize = 400;
    Job::new(Link::Shm, 2).run(|group| {
        let pair = Pair::new(group);
        let process = other_process(&pair.group);
        let send = |seed| pass(&pair, 5000, seed, || plain(&pair, 5000, seed));
        let sent = Vec::from_iter((0..TENSORS).flat_map(send));
        pair.group.barrier().unwrap();
        if pair.rank == 0 {
            let kept = while_stopped(process, Signal::CONT, || {
                drop(sent);
                Allocation::live()
            });
            assert_eq!(kept, TENSORS);
            eventually(|| Allocation::live() == 0);
        }
        pair.group.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn memory_that_cannot_be_exported_goes_through_the_pool_and_not_the_host() {
    Job::new(Link::Shm, 2).run(|group| {
        let pair = Pair::new(group);
        let (node, other) = (&pair.device, pair.other);
        let pooled = |seed| Allocation::of_stream(&pair.gpu, 4 * LONG).into_tensor(&pair.gpu, seed);
        let operation = match pair.rank {
            0 => node.send(other, "x", pooled(1)),
            _ => node.recv_into(other, "x", pooled(2)),
        };
        assert_pattern(&operation.wait().unwrap(), LONG, 1);

        let buffer = (pair.rank == 1).then(|| node.pair(other, "y", pooled(3)).unwrap());
        match buffer {
            None => drop(node.write_paired(&[other], "y", pooled(4)).wait().unwrap()),
            Some(_) => assert_pattern(node.next_arrival().wait().unwrap().tensor(), LONG, 4),
        }

        for tensor in [pooled(5 + pair.rank), pooled(5 + pair.rank).transient()] {
            assert_is_most(
                pair.group.all_reduce_tensor(tensor, ReduceOp::Max).unwrap(),
                5,
            );
        }
        assert_eq!(pair.report().staged_bytes, 0);
        pair.group.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_switch_at_either_end_stages_between_gpus() {
    for rank in [0, 1] {
        let job = Job::new(Link::Shm, 2).env_of(rank, "TENSORVERBS_GPU_P2P", "off");
        job.run(|group| {
            let pair = Pair::new(group);
            pair.assert_sends(LONG, [true, true]);
            assert!(pair.rank == 1 || pair.report().staged_bytes == 4 * LONG as u64);
            let tensor = plain(&pair, LONG, 5 + pair.rank);
            assert_is_most(
                pair.group.all_reduce_tensor(tensor, ReduceOp::Max).unwrap(),
                5,
            );
            pair.group.barrier().unwrap();
        });
    }
}

#[test]
#[ignore = "needs the CUDA test double"]
fn on_the_double_a_new_allocation_at_a_stale_address_is_opened_once_the_old_is_closed() {
    Job::new(Link::Shm, 2).run(|group| {
        let pair = Pair::new(group);
        // SAFETY: this breaks the promise to keep the memory, but nothing uses the first tensor again.
        let unowned = |memory: &Allocation, seed| unsafe {
            adopted(&pair.gpu, memory.as_ptr(), 4 * COUNT, (), seed)
        };
        let first = Allocation::plain(&pair.gpu, 4 * COUNT);
        let (start, _stale) = (first.as_ptr(), pass(&pair, COUNT, 1, || unowned(&first, 1)));
        drop(first);
        let second = Allocation::plain(&pair.gpu, 4 * COUNT);
        assert_eq!(second.as_ptr(), start);

        let tensor = pass(&pair, COUNT, 2, || unowned(&second, 2));
        if pair.rank == 1 {
            eventually(|| count(c"closes") == 1);
        }
        pair.group.barrier().unwrap();
        let staged = pair.report().staged_bytes;
        assert_eq!(staged, [4 * COUNT as u64, 0][pair.rank]);
        let _kept = pass(&pair, COUNT, 2, || tensor.unwrap());
        assert_eq!(pair.report().staged_bytes, staged);
        assert_eq!(count(c"opens"), [0, 2][pair.rank]);
        pair.group.barrier().unwrap();
    });
}

#[test]
#[ignore = "needs the CUDA test double"]
fn on_the_double_gpus_whose_link_loses_bytes_stage_and_warn_once() {
    Job::new(Link::Shm, 2)
        .env("CUDA_DOUBLE_BROKEN_PEER", "1")
        .run(|group| {
            log::record_from(Level::WARN);
            let ordinal = group.rank();
            let pair = Pair::on(group, ordinal);
            for seed in 0..5 {
                pass(&pair, COUNT, seed, || plain(&pair, COUNT, seed));
            }
            let warnings = log::recorded().matches("wrong bytes").count();
            assert_eq!((warnings, count(c"opens")), (pair.rank, pair.rank as u64));
            let tensor = plain(&pair, LONG, 5 + pair.rank);
            assert_is_most(
                pair.group.all_reduce_tensor(tensor, ReduceOp::Max).unwrap(),
                5,
            );
            let pooled = || Allocation::of_stream(&pair.gpu, 4 * LONG).into_tensor(&pair.gpu, 7);
            pass(&pair, LONG, 7, pooled);
            pair.group.barrier().unwrap();
        });
}

#[test]
#[ignore = "needs the CUDA test double"]
fn on_the_double_a_failed_export_is_not_tried_again() {
    // A second attempt would succeed, and the peer would open that memory and then the pool.
    Job::new(Link::Shm, 2)
        .env("CUDA_DOUBLE_FAIL", "cuIpcGetMemHandle:1")
        .run(|group| {
            let pair = Pair::new(group);
            let mut tensor = pass(&pair, COUNT, 1, || plain(&pair, COUNT, 1));
            for _ in 0..3 {
                tensor = pass(&pair, COUNT, 1, || tensor.unwrap());
            }
            assert_eq!(count(c"opens"), pair.rank as u64);
            assert_eq!(pair.report().staged_bytes, 0);
            pair.group.barrier().unwrap();
        });
}

#[test]
#[ignore = "needs the CUDA test double"]
fn on_the_double_the_pool_is_tried_again_after_a_slab_that_could_not_be_exported() {
    // The first call is for the tensor, which has no handle, and the second for the slab.
    Job::new(Link::Shm, 2)
        .env_of(0, "CUDA_DOUBLE_FAIL", "cuIpcGetMemHandle:2")
        .run(|group| {
            let pair = Pair::new(group);
            let pooled = || Allocation::of_stream(&pair.gpu, 4 * COUNT).into_tensor(&pair.gpu, 1);
            let mut tensor = pass(&pair, COUNT, 1, pooled);
            if pair.rank == 0 {
                eventually(|| pair.gpu.pool().trim() > 0);
            }
            for _ in 0..70 {
                tensor = pass(&pair, COUNT, 1, || tensor.unwrap());
            }
            let staged = pair.report().staged_bytes as usize;
            assert_eq!(staged, [65 * 4 * COUNT, 0][pair.rank]);
            pair.group.barrier().unwrap();
        });
}
