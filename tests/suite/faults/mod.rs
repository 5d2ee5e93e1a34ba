//! Ranks that die or stall.

mod freezes;
mod idling;
mod lateness;
mod losses;
mod signals;
mod stalls;

use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process};
use tensorverbs::tensor_transport::ErrorKind;
use tensorverbs::{Error, Group, Link, Optimizer, ParameterServer, Parts, ReduceOp, Step};

use crate::support::{Job, Memory, SharedFolder, assert_mentions, clock, eventually};

on_every_link!(
    every_survivor_names_a_killed_rank,
    a_rank_that_stays_away_is_named_at_the_timeout,
    a_rank_that_wakes_after_a_failed_step_writes_to_nothing_in_use,
);

fn kind(error: &Error) -> &ErrorKind {
    match error {
        Error::Transport(error) => error.kind(),
        other => panic!("not the transport's error: {other}"),
    }
}

/// Lets every rank know every other's process.
fn processes(group: &Group) -> Vec<Pid> {
    let mut ids = vec![0; group.size()];
    (group.all_gather(&[getpid().as_raw_pid()], &mut ids, Parts::Even)).unwrap();
    ids.into_iter()
        .map(|id| Pid::from_raw(id).unwrap())
        .collect()
}

fn every_survivor_names_a_killed_rank(link: Link) {
    let cases = [
        (Memory::Tensor, 200_000),
        (Memory::Heap, 300_000),
        (Memory::PoolSlice, 200_000),
        (Memory::Heap, 10),
    ];
    let folder = SharedFolder::new();
    let killed = folder.join("killed");
    for (victim, (memory, count)) in cases.into_iter().enumerate() {
        let job = Job::new(link, 4).sharing(&folder).victim(victim);
        job.run(|group| {
            let input = vec![group.rank() as f32; count];
            let reduce = || memory.all_reduce(&group, &input, ReduceOp::Sum);
            reduce().unwrap();
            group.barrier().unwrap();
            if group.rank() == victim {
                let killed = killed.clone();
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(200));
                    clock::mark(&killed);
                    kill_process(getpid(), Signal::KILL).unwrap();
                });
            }
            let error = loop {
                match reduce() {
                    Ok(sums) => assert!(sums.iter().all(|&sum| sum == 6.0)),
                    Err(error) => break error,
                }
            };
            assert_eq!(error.rank(), Some(victim), "{error}");
            assert_mentions(&error, &["all_reduce", &format!("rank {victim}"), "died"]);

            let later = group.barrier().unwrap_err();
            assert!(matches!(kind(&later), ErrorKind::Poisoned(_)), "{later}");
            assert_mentions(later, &[&format!("rank {victim}")]);
            clock::assert_within(Duration::from_secs(2), &killed);
        });
    }
}

#[test]
fn a_long_letter_to_a_dead_rank_names_the_rank_and_not_the_length() {
    for link in [Link::Shm, Link::Tcp] {
        Job::new(link, 2).victim(1).run(|group| {
            let node = group.transport();
            signal(&group, 1, "joined");
            if group.rank() == 1 {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            eventually(|| node.peers().is_empty());
            // These links take it in one letter, which is longer than RDMA's.
            let error = (group.all_reduce(&mut [1f32; 4096], ReduceOp::Sum)).unwrap_err();
            assert_eq!(error.rank(), Some(1), "{error}");
        });
    }
}

/// Lets `waker` end a wait of the other rank, outside the group, which may have failed.
fn signal(group: &Group, waker: usize, name: &str) {
    let node = group.transport().with_timeout(Duration::from_secs(90));
    let other = group.peer(1 - group.rank()).unwrap();
    match group.rank() == waker {
        true => node.send_from(other, name, &[1u8]).unwrap(),
        false => node.recv_slice(other, name, &mut [0u8]).unwrap(),
    }
}

fn impatient(link: Link) -> Job {
    Job::new(link, 2).env_of(0, "TENSORVERBS_TIMEOUT", "5")
}

fn a_rank_that_stays_away_is_named_at_the_timeout(link: Link) {
    impatient(link).run(|group| {
        if group.rank() == 0 {
            // The other thread's call is refused for as long as this one waits.
            let errors = thread::scope(|scope| {
                let calls = [(); 2].map(|()| scope.spawn(|| group.barrier().unwrap_err()));
                calls.map(|call| call.join().unwrap())
            });
            let ([Error::Busy, error] | [error, Error::Busy]) = &errors else {
                panic!("{errors:?}");
            };
            assert!(matches!(kind(error), ErrorKind::Timeout(_)), "{error}");
            assert_mentions(error, &["barrier", "rank 1"]);
        }
        signal(&group, 0, "failed");
        assert_mentions(group.barrier().unwrap_err(), &["the group has failed"]);
    });
}

/// On rank 1, stops in the middle of a step until rank 0 has given up.
struct Stalling(Group, std::sync::Once);

impl Optimizer for Stalling {
    fn learning_rate(&self) -> f64 {
        1.0
    }

    fn update(&self, _: Step, weights: &mut [f32], _gradients: &[f32], _state: &mut [&mut [f32]]) {
        if self.0.rank() == 1 {
            self.1.call_once(|| signal(&self.0, 0, "refilled"));
        }
        weights.fill(1.0);
    }
}

fn a_rank_that_wakes_after_a_failed_step_writes_to_nothing_in_use(link: Link) {
    const COUNT: usize = 20_000;
    impatient(link).run(|group| {
        let mut server = ParameterServer::builder(&group)
            .parameter("w", vec![0f32; COUNT])
            .optimizer(Stalling(group.clone(), std::sync::Once::new()))
            .build()
            .unwrap();
        server.split().unwrap().1.get_mut("w").unwrap();
        let outcome = server.step();
        if group.rank() == 1 {
            // It may have had all that it needed from rank 0 before it stalled.
            if outcome.is_ok() {
                assert_eq!(server.weights().unwrap().get("w").unwrap(), [1.0; COUNT]);
            }
            return signal(&group, 1, "woken");
        }
        let error = outcome.unwrap_err();
        assert!(matches!(server.weights(), Err(Error::StepFailed)));
        assert!(matches!(server.split(), Err(Error::StepFailed)));
        assert!(matches!(server.step(), Err(Error::StepFailed)));
        drop(server);

        assert_eq!(error.rank(), Some(1), "{error}");
        // The pool would give the server's memory to one of these, were it free.
        let filled = |_| {
            group
                .transport()
                .tensor_from(&[0xABu8; 8 * COUNT], [8 * COUNT])
                .unwrap()
        };
        let reused = Vec::from_iter((0..4).map(filled));
        signal(&group, 0, "refilled");
        signal(&group, 1, "woken");
        for tensor in reused {
            assert!(tensor.as_bytes().unwrap().iter().all(|&byte| byte == 0xAB));
        }
    });
}
