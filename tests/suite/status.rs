//! What a group says of its ranks, when asked and at a timeout. The program's tests need hosts to
//! themselves, and are in `across_namespaces`.

use std::time::{Duration, Instant};
use std::{fs, process, thread};

use rustix::process::{Pid, Signal, getpid, kill_process};
use serde_json::Value;
use tensorverbs::status::{self, ANSWER_TIMEOUT, State};
use tensorverbs::{Group, Link, Parts, ReduceOp, Status};

use crate::support::{Job, SharedFolder, assert_mentions, eventually};

on_every_link!(
    a_stuck_group_shows_who_waits_and_who_is_late_and_then_goes_on,
    frozen_and_dead_ranks_are_told_apart,
    a_timeout_comes_with_the_report,
);

pub fn processes(group: &Group) -> Vec<u32> {
    let mut ids = vec![0; group.size()];
    (group.all_gather(&[process::id()], &mut ids, Parts::Even)).unwrap();
    ids
}

pub fn signal(process: u32, signal: Signal) {
    kill_process(Pid::from_raw(process as i32).unwrap(), signal).unwrap();
}

/// A barrier that is no call of the group's.
pub fn meet(folder: &SharedFolder, name: &str, rank: usize, size: usize) {
    let file = |rank| folder.join(format!("{name} {rank}"));
    fs::write(file(rank), "").unwrap();
    eventually(|| (0..size).all(|rank| file(rank).exists()));
}

fn states(status: &Status) -> Vec<State> {
    status.ranks.iter().map(|it| it.state).collect()
}

/// The first report in which the ranks have these states.
#[track_caller]
fn once(group: &Group, expected: &[State]) -> Status {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let status = group.status().unwrap();
        if states(&status) == expected {
            return status;
        }
        assert!(Instant::now() < deadline, "not {expected:?}: {status}");
        thread::sleep(Duration::from_millis(2));
    }
}

fn a_stuck_group_shows_who_waits_and_who_is_late_and_then_goes_on(link: Link) {
    let folder = SharedFolder::new();
    Job::new(link, 3).sharing(&folder).run(|group| {
        let (ids, mut values) = (processes(&group), [1f32; 1000]);
        let look = || {
            // A rank may still be waiting in the call before.
            let has_begun = |rank: usize| group.status().unwrap().ranks[rank].sequence == Some(3);
            eventually(|| has_begun(0) && has_begun(2));
            let status = once(&group, &[State::Waiting, State::Late, State::Waiting]);
            let ranks = status.ranks.iter();
            let calls = Vec::from_iter(ranks.map(|it| (it.sequence.unwrap(), it.call.as_deref())));
            let (awaited, last) = ("all_reduce(f32[1000], sum)", "all_gather(u32[3])");
            assert_eq!(
                calls,
                [(3, Some(awaited)), (2, Some(last)), (3, Some(awaited))]
            );
            let host = rustix::system::uname().nodename().to_owned();
            for (rank, &id) in status.ranks.iter().zip(&ids) {
                assert_eq!((rank.process, &*rank.links), (Some(id), &[link][..]));
                assert_eq!(rank.host.as_deref(), host.to_str().ok());
                assert_eq!(rank.waits_for.is_some(), rank.rank != 1);
            }
            let pause = Duration::from_millis(50);
            thread::sleep(pause);
            let [before, after] = [&status, &group.status().unwrap()].map(|it| it.ranks[2].elapsed);
            assert!(after.unwrap() > before.unwrap() + pause.mul_f64(0.9));
            assert_mentions(&status, &[&format!("Rank 1 is late for call 3, {awaited}")]);
            meet(&folder, "seen", group.rank(), 2);
        };
        // One looks from beside its own stuck call, and one in place of making the call.
        thread::scope(|scope| {
            match group.rank() {
                0 => drop(scope.spawn(look)),
                1 => look(),
                _ => {}
            }
            group.all_reduce(&mut values, ReduceOp::Sum).unwrap();
        });
        assert_eq!(values, [3.0; 1000]);
        once(&group, &[State::Outside; 3]);
        meet(&folder, "ended", group.rank(), 3);
    });
}

fn frozen_and_dead_ranks_are_told_apart(link: Link) {
    let folder = SharedFolder::new();
    let job = Job::new(link, 4).sharing(&folder).victim(2);
    job.run(|group| {
        let (rank, ids) = (group.rank(), processes(&group));
        meet(&folder, "ready", rank, 4);
        match rank {
            0 => {}
            2 => return kill_process(getpid(), Signal::KILL).unwrap(),
            _ => {
                (rank == 3).then(|| group.leave());
                return eventually(|| folder.join("seen").exists());
            }
        }
        signal(ids[1], Signal::STOP);
        let expected = [State::Outside, State::Frozen, State::Dead, State::Left];
        let status = once(&group, &expected);
        signal(ids[1], Signal::CONT);
        assert_eq!(status.ranks[1].process, Some(ids[1]));
        let words = ["Rank 1 is frozen", "Rank 2 is dead", "Rank 3 has left"];
        assert_mentions(status, &words);

        group.abort("a reason");
        let status = once(
            &group,
            &[State::Failed, State::Failed, State::Dead, State::Left],
        );
        assert_mentions(status, &["The group has failed: on rank 0", "a reason"]);
        fs::write(folder.join("seen"), "").unwrap();
    });
}

fn a_timeout_comes_with_the_report(link: Link) {
    let folder = SharedFolder::new();
    Job::new(link, 4).sharing(&folder).run(|group| {
        let (rank, ids) = (group.rank(), processes(&group));
        let seconds = if link == Link::Rdma { 10 } else { 4 };
        meet(&folder, "ready", rank, 4);
        if rank < 2 {
            (rank == 0).then(|| signal(ids[3], Signal::STOP));
            // Rank 1 fails of rank 0's timeout, well before its own.
            let timeout = Duration::from_millis(seconds * [1000, 1250][rank]);
            let error = group.with_timeout(timeout).barrier().unwrap_err();
            meet(&folder, "timed out", rank, 2);
            signal(ids[3], Signal::CONT);
            let status = error.status().unwrap();
            let expected = [State::Waiting, State::Waiting, State::Late, State::Frozen];
            assert_eq!(states(status), expected, "{status}");
            assert_eq!(status.ranks[2].process, Some(ids[2]));
            assert_eq!(status.ranks[2].links, [link]);
            assert_eq!(format!("{error:?}"), format!("{error}\n{status}"));
            assert_mentions(status, &["Rank 2 is late for call 3, barrier"]);
            assert!(group.barrier().unwrap_err().status().is_none());
        }
        meet(&folder, "failed", rank, 4);
    });
}

#[test]
fn the_rank_that_the_others_wait_for_is_named_and_the_trace_has_every_call() {
    const STEPS: usize = 12;
    let folder = SharedFolder::new();
    // Rank 3 is not connected to every other, so some wait for it only through a neighbour.
    Job::new(Link::Tcp, 5).sharing(&folder).run(|group| {
        for step in 0..STEPS {
            // The others have all begun the call by then, however busy the machine is.
            if group.rank() == 3 {
                let mut expected = [State::Waiting; 5];
                expected[3] = State::Late;
                once(&group, &expected);
                thread::sleep(Duration::from_millis(100));
            }
            (group.all_reduce(&mut vec![0u8; step + 1], ReduceOp::Max)).unwrap();
        }
        let status = once(&group, &[State::Outside; 5]);
        assert_eq!(status.straggler, Some(3), "{status}");
        assert_eq!(status.compared_calls, STEPS + 1);
        assert_mentions(&status, &["The others usually wait for rank 3"]);

        let trace: Value = serde_json::from_str(&status::trace(&[status])).unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        let slices = Vec::from_iter(events.iter().filter(|it| it["ph"] == "X"));
        let tracks = Vec::from_iter(slices.chunk_by(|a, b| a["tid"] == b["tid"]));
        assert_eq!(tracks.len(), 5);
        let time = |slice: &Value, field: &str| slice[field].as_f64().unwrap();
        let end = |slice: &Value| time(slice, "ts") + time(slice, "dur");
        for track in &tracks {
            assert_eq!(track.len(), STEPS + 1);
            for number in 1..=STEPS {
                let (slice, call) = (track[number], format!("all_reduce(u8[{number}], max)"));
                assert_eq!(slice["name"], "all_reduce");
                assert_eq!(slice["args"]["call"], call);
                assert_eq!(slice["args"]["sequence"], number + 1);
                assert!(end(track[number - 1]) <= time(slice, "ts"));
                // The ranks are on one time line.
                assert!(time(slice, "ts") <= time(tracks[3][number], "ts"));
                assert!(end(slice) > time(tracks[3][number - 1], "ts"));
            }
        }
        meet(&folder, "seen", group.rank(), 5);
    });
}

#[test]
fn a_node_shows_its_groups_until_they_are_left_or_have_failed_and_been_replaced() {
    let folder = SharedFolder::new();
    Job::new(Link::Shm, 2).sharing(&folder).run(|world| {
        let shown = || world.transport().status(ANSWER_TIMEOUT).unwrap();
        let ids = || Vec::from_iter(shown().iter().map(|it| it.id));
        let reversed = world.subgroup(&[1, 0]).unwrap();
        assert_eq!(ids(), [world.id(), reversed.id()]);
        assert_mentions(&shown()[1], &["0 (job 1)", "1 (job 0)"]);
        meet(&folder, "made", world.rank(), 2);

        reversed.abort("a reason");
        assert_mentions(&shown()[1], &["The group has failed", "a reason"]);
        let next = world.subgroup(&[0, 1]).unwrap();
        assert_eq!(ids(), [world.id(), next.id()]);
        assert!(reversed.status().unwrap().failure.is_some());
        drop(next);
        assert_eq!(ids(), [world.id()]);
        world.barrier().unwrap();
    });
}
