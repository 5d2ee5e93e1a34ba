//! A rank that is stopped wherever it happens to be, as by a debugger or a stalled host.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, process, thread};

use rustix::process::{Pid, Signal, kill_process};
use tensorverbs::{Group, Link, ReduceOp, Result, Tensor};

use crate::support::traffic::{pattern, swap};
use crate::support::{Job, SharedFolder, assert_mentions, eventually};

on_every_link!(a_brief_freeze_changes_nothing_and_a_long_one_writes_nothing_afterwards);

const LEN: usize = 1 << 20;

/// Memory that a call has been given, and that is the caller's again when it has failed.
struct Held {
    heap: Vec<u8>,
    pool: Option<Tensor>,
}

type Call = fn(&Group, &mut Held, usize) -> Result<()>;

fn reduce(group: &Group, bytes: &mut [u8], seed: usize) -> Result<()> {
    bytes.copy_from_slice(&pattern(LEN, seed));
    bytes[group.rank() * LEN / 2..][..LEN / 2].fill(0);
    group.all_reduce(bytes, ReduceOp::Max)?;
    assert!(bytes == pattern(LEN, seed));
    Ok(())
}

/// Each leaves the peer another kind of access to this rank's memory.
const CALLS: [Call; 4] = [
    |group, held, seed| reduce(group, &mut held.heap, seed),
    |group, held, seed| reduce(group, held.pool.as_mut().unwrap().as_bytes_mut()?, seed),
    |group, held, seed| {
        let mut tensor = held.pool.take().unwrap();
        (tensor.as_bytes_mut()?).copy_from_slice(&pattern(LEN, seed));
        let tensor = group.all_reduce_tensor(tensor, ReduceOp::Min)?;
        assert!(held.pool.insert(tensor).as_bytes()? == pattern(LEN, seed));
        Ok(())
    },
    |group, held, seed| {
        let (node, other) = (group.transport(), group.peer(1 - group.rank())?);
        let mut tensor = held.pool.take().unwrap();
        let operation = if group.rank() == 0 {
            node.recv_into(other, "x", tensor)
        } else {
            (tensor.as_bytes_mut()?).copy_from_slice(&pattern(LEN, seed));
            node.send(other, "x", tensor)
        };
        match operation.wait() {
            Ok(tensor) => assert!(held.pool.insert(tensor).as_bytes()? == pattern(LEN, seed)),
            Err(failure) => {
                let error = failure.error().clone();
                held.pool = failure.into_tensor();
                return Err(error.into());
            }
        }
        Ok(())
    },
];

fn a_brief_freeze_changes_nothing_and_a_long_one_writes_nothing_afterwards(link: Link) {
    let folder = SharedFolder::new();
    let peer_timeout = if link == Link::Rdma { "7" } else { "3" };
    let job = Job::new(link, 2).sharing(&folder);
    job.env_of(0, "TENSORVERBS_PEER_TIMEOUT", peer_timeout)
        .run(|world| {
            let (node, other) = (world.transport(), world.peer(1 - world.rank()).unwrap());
            let id = swap(node, other, &process::id().to_le_bytes()).unwrap();
            let id = Pid::from_raw(i32::from_le_bytes(id.try_into().unwrap())).unwrap();
            let groups = CALLS.map(|_| world.split(Some(0)).unwrap().unwrap());
            let rounds = CALLS.map(|_| AtomicUsize::new(0));
            let repeat = |lane: usize| {
                let (heap, pool) = (vec![0; LEN], node.zeros::<u8>([LEN]).ok());
                let mut held = Held { heap, pool };
                loop {
                    let seed = rounds[lane].fetch_add(1, Relaxed);
                    if let Err(error) = CALLS[lane](&groups[lane], &mut held, seed) {
                        break (held, error);
                    }
                }
            };
            let await_a_whole_round = || {
                for (count, before) in rounds.each_ref().map(|it| (it, it.load(Relaxed))) {
                    eventually(|| count.load(Relaxed) > before + 1);
                }
            };
            let failures = thread::scope(|scope| {
                let lanes = [0, 1, 2, 3].map(|lane| scope.spawn(move || repeat(lane)));
                if world.rank() == 0 {
                    await_a_whole_round();
                    kill_process(id, Signal::STOP).unwrap();
                    thread::sleep(Duration::from_millis(500));
                    kill_process(id, Signal::CONT).unwrap();
                    await_a_whole_round();
                    kill_process(id, Signal::STOP).unwrap();
                }
                lanes.map(|lane| lane.join().unwrap())
            });
            if world.rank() == 1 {
                return fs::write(folder.join("woken"), "").unwrap();
            }

            let (mut heaps, mut tensors) = (Vec::new(), Vec::new());
            for (held, error) in failures {
                assert_mentions(error, &["silent", "TENSORVERBS_PEER_TIMEOUT"]);
                heaps.push(held.heap);
                tensors.extend(held.pool);
            }
            // These take whatever the pool has been given back.
            drop(groups);
            while node.pool().stats().largest_free_bytes >= LEN / 16 {
                tensors.push(node.zeros::<u8>([LEN / 16]).unwrap());
            }
            let in_pool = tensors.iter_mut().map(|it| it.as_bytes_mut().unwrap());
            let mut all = Vec::from_iter(in_pool.chain(heaps.iter_mut().map(Vec::as_mut_slice)));
            all.iter_mut().for_each(|bytes| bytes.fill(0xAB));
            // Or a send that it starts after waking would connect anew, and wait.
            node.abort_peer(other, "it was frozen");
            kill_process(id, Signal::CONT).unwrap();
            eventually(|| folder.join("woken").exists());
            assert!(all.iter().all(|it| it.iter().all(|&byte| byte == 0xAB)));
        });
}
