//! What one user of a node costs the others, and what a job that is well writes to its log.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fs, thread};

use tensorverbs::{Health, Link, Node, Peer, ReduceOp};
use tracing::Level;

use crate::support::traffic::{Round, pattern};
use crate::support::{Job, eventually, log};

on_every_link!(
    a_node_answers_while_it_grows_its_pool_and_registers_memory,
    threads_that_wait_sleep_through_other_traffic,
    a_healthy_job_warns_of_nothing_and_logs_true_sizes,
);

/// Each growth and each long registration lasts until a ping has been answered.
fn a_node_answers_while_it_grows_its_pool_and_registers_memory(link: Link) {
    const LEN: usize = 9 << 20;
    static ENDS: OnceLock<(Node, Peer)> = OnceLock::new();
    static HELD: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    Job::new(link, 2).run_unjoined(|rank| {
        log::on_each(Level::DEBUG, |event| {
            let is_long = event
                .lines()
                .nth(2)
                .is_some_and(|len| len.parse().is_ok_and(|len: usize| len >= LEN));
            let kind = ["new slab", "registered"]
                .iter()
                .position(|it| event.starts_with(it));
            if let (Some(kind), Some((node, other)), true) = (kind, ENDS.get(), is_long) {
                // Nobody waits for it, so the node's own thread has to be free.
                let ping = thread::scope(|it| {
                    it.spawn(|| node.check(*other, Duration::MAX))
                        .join()
                        .unwrap()
                });
                eventually(|| ping.is_finished());
                assert!(matches!(ping.wait().unwrap(), Health::Alive));
                HELD[kind].fetch_add(1, Relaxed);
            }
        });
        let group = tensorverbs::join_from_env().unwrap();
        let (node, other) = (group.transport(), group.peer(1 - rank).unwrap());
        ENDS.set((node.clone(), other)).unwrap();
        let (bytes, tensor) = (pattern(LEN, 1), || {
            node.tensor_from(&pattern(LEN, 1), [LEN]).unwrap()
        });
        let mut kept = Vec::new();
        if rank == 0 {
            node.send_from(other, "heap", &bytes).unwrap();
            let export = node.export(tensor()).unwrap();
            node.notify(other, &export.descriptor().to_bytes())
                .wait()
                .unwrap();
            kept.push(export.released().wait().unwrap());
        } else {
            kept.push(node.recv(other, "heap").wait().unwrap());
            let notice = node.next_notice().wait().unwrap();
            let descriptor = tensorverbs::Descriptor::from_bytes(notice.bytes()).unwrap();
            kept.push(node.fetch(&descriptor).wait().unwrap());
        }
        let started = group.start_all_reduce(node.zeros::<u8>([2 * LEN]).unwrap(), ReduceOp::Max);
        started.wait().unwrap();
        assert!(kept.iter().all(|it| it.as_bytes().unwrap() == bytes));
        let [growths, registrations] = HELD.each_ref().map(|it| it.load(Relaxed));
        assert!(
            growths >= 2 && (registrations >= 2) == (link == Link::Rdma),
            "{HELD:?}"
        );
        group.barrier().unwrap();
    });
}

/// How often the threads of this name have gone to sleep, if all of them sleep now.
fn sleeps_of(name: &str) -> Option<usize> {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let tables = threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
    let of_thread = |table: String| {
        let row = (table.lines()).find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"))?;
        table
            .contains("(sleeping)")
            .then(|| row.trim().parse::<usize>().unwrap())
    };
    tables
        .filter(|table| table.starts_with(&format!("Name:\t{name}\n")))
        .map(of_thread)
        .sum()
}

fn threads_that_wait_sleep_through_other_traffic(link: Link) {
    const WAITERS: u64 = 64;
    const ROUNDS: usize = 500;
    Job::new(link, 2).run(|world| {
        let (node, other) = (world.transport(), world.peer(1 - world.rank()).unwrap());
        let groups = [(); 4].map(|()| world.split(Some(0)).unwrap().unwrap());
        let meet = |index: usize| match index % 2 {
            0 => groups[index].barrier().unwrap(),
            _ => groups[index].start_barrier().wait().unwrap(),
        };
        let round_trips = || {
            for _ in 0..ROUNDS {
                let receiving = node.recv(other, "ball");
                node.send_from(other, "ball", &[1u8]).unwrap();
                receiving.wait().unwrap();
            }
        };
        if world.rank() == 1 {
            round_trips();
            world.barrier().unwrap();
            (0..WAITERS).for_each(|step| node.send_from(other, (step, "x"), &[step]).unwrap());
            return (0..groups.len()).for_each(meet);
        }
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        let (before, begun) = (descriptors(), Arc::new(AtomicUsize::new(0)));
        let all = WAITERS as usize + groups.len();
        thread::scope(|scope| {
            for index in 0..all as u64 {
                let (begun, meet) = (begun.clone(), &meet);
                let wait = move || {
                    begun.fetch_add(1, Relaxed);
                    match index.checked_sub(WAITERS) {
                        Some(group) => meet(group as usize),
                        None => assert_eq!(
                            node.recv(other, (index, "x"))
                                .wait()
                                .unwrap()
                                .to_vec::<u64>()
                                .unwrap(),
                            [index]
                        ),
                    }
                };
                thread::Builder::new()
                    .name("waiter".into())
                    .spawn_scoped(scope, wait)
                    .unwrap();
            }
            eventually(|| begun.load(Relaxed) == all);
            let sleeps = || {
                std::iter::repeat_with(|| sleeps_of("waiter"))
                    .flatten()
                    .next()
                    .unwrap()
            };
            thread::sleep(Duration::from_millis(100));
            let asleep = sleeps();
            round_trips();
            let (woken, more) = (sleeps() - asleep, descriptors() - before);
            world.barrier().unwrap();
            assert!(
                woken < ROUNDS && more <= 4,
                "{woken} wake-ups, {more} descriptors"
            );
        });
    });
}

fn a_healthy_job_warns_of_nothing_and_logs_true_sizes(link: Link) {
    Job::new(link, 3).run_unjoined(|rank| {
        log::record_from(Level::WARN);
        let group = tensorverbs::join_from_env().unwrap();
        let largest = 100_000;
        Round { seed: 1, largest }.everything(&group).unwrap();
        group.barrier().unwrap();
        // One rank leaves in order, one just exits, and one sees both.
        match rank {
            0 => eventually(|| group.transport().peers().is_empty()),
            1 => drop(group),
            _ => std::mem::forget(group),
        }
        assert_eq!(log::recorded(), "");
    });
    Job::new(link, 2).run(|group| {
        const LEN: usize = 5 << 20;
        let (own, mut all) = (pattern(LEN, group.rank()), vec![0u8; 2 * LEN]);
        let own = group.transport().tensor_from(&own, [LEN]).unwrap();
        log::record();
        (group.all_gather(own.as_bytes().unwrap(), &mut all, tensorverbs::Parts::Even)).unwrap();
        let text = log::recorded();
        let sizes = text
            .split("done\n")
            .skip(1)
            .map(|it| it.lines().next().unwrap());
        // It reads the other rank's part.
        assert_eq!(
            sizes.map(|it| it.parse::<usize>().unwrap()).sum::<usize>(),
            LEN
        );
        group.barrier().unwrap();
    });
}
