//! Signals, and programs that end without a goodbye.

use std::time::Duration;
use std::{fs, mem, process, ptr, thread};

use rustix::process::{Signal, getpid, kill_process};
use tensorverbs::{Group, Link, ReduceOp};

use crate::support::traffic::{Round, Training};
use crate::support::{Job, SharedFolder, clock};

on_every_link!(
    ctrl_c_ends_a_wait_within_a_second,
    a_signal_every_millisecond_has_no_effect,
    a_program_ends_within_two_seconds_whatever_is_pending,
);

/// With no `SA_RESTART`, so that system calls are interrupted.
fn set_handler(signal: i32, handler: libc::sighandler_t) {
    // SAFETY: all zeros is a valid `sigaction`, and the handlers of this file do nothing.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler;
        assert_eq!(libc::sigaction(signal, &action, ptr::null_mut()), 0);
    }
}

/// Waits until the other of two ranks has gone.
fn outlive(group: &Group) {
    let other = group.peer(1 - group.rank()).unwrap();
    group.transport().recv(other, "never").wait().unwrap_err();
}

fn ctrl_c_ends_a_wait_within_a_second(link: Link) {
    let folder = SharedFolder::new();
    let pressed = folder.join("pressed");
    let press_soon = || {
        // A shell has its background jobs ignore the signal.
        set_handler(libc::SIGINT, libc::SIG_DFL);
        let pressed = pressed.clone();
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(200));
            clock::mark(&pressed);
            kill_process(getpid(), Signal::INT).unwrap();
        });
    };
    let job = |size| {
        Job::new(link, size)
            .sharing(&folder)
            .dying_of(0, Signal::INT)
    };
    let assert_prompt = || clock::assert_within(Duration::from_secs(1), &pressed);

    for rank in ["0", "1"] {
        let alone = job(1).env("WORLD_SIZE", "2").env("RANK", rank);
        alone.run_unjoined(|_| {
            press_soon();
            tensorverbs::join_from_env().unwrap();
        });
        if !Job::is_rank() {
            assert_prompt();
        }
    }
    for wait in [outlive, |group: &Group| group.barrier().unwrap()] {
        job(2).run(|group| {
            if group.rank() == 0 {
                press_soon();
                return wait(&group);
            }
            outlive(&group);
            assert_prompt();
        });
    }
}

fn a_signal_every_millisecond_has_no_effect(link: Link) {
    extern "C" fn ignore(_: i32) {}
    // A signal for the process would go to the harness's thread, which does nothing else.
    let signal_every_thread = || {
        for entry in fs::read_dir("/proc/self/task").unwrap().flatten() {
            let id: libc::c_long = entry.file_name().to_str().unwrap().parse().unwrap();
            // SAFETY: the call takes no pointer, and reaches only threads of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, libc::SIGUSR1) };
        }
    };
    Job::new(link, 2).run_unjoined(|rank| {
        set_handler(libc::SIGUSR1, ignore as extern "C" fn(i32) as usize);
        thread::spawn(move || {
            loop {
                signal_every_thread();
                thread::sleep(Duration::from_millis(1));
            }
        });
        let group = tensorverbs::join_from_env().unwrap();
        assert!(group.links().eq([(1 - rank, link)]));
        let (largest, rounds) = match link {
            Link::Rdma => (300_000, 1),
            _ => (4 << 20, 4),
        };
        let mut training = Training::new(&group, largest / 16).unwrap();
        for seed in 0..rounds {
            // The other rank is then asleep in its wait.
            thread::sleep(Duration::from_millis(50 * rank as u64));
            Round { seed, largest }.everything(&group).unwrap();
            training.step().unwrap();
        }
    });
}

fn a_program_ends_within_two_seconds_whatever_is_pending(link: Link) {
    let folder = SharedFolder::new();
    let ending = folder.join("ending");
    for drops_everything in [false, true] {
        // The job requires each rank's own status.
        Job::new(link, 2).sharing(&folder).run(|group| {
            if group.rank() == 1 {
                outlive(&group);
                return clock::assert_within(Duration::from_secs(2), &ending);
            }
            let (node, other) = (group.transport(), group.peer(1).unwrap());
            let tensor = || node.zeros::<f32>([100_000]).unwrap();
            let pending = (
                group.start_all_reduce(tensor(), ReduceOp::Sum),
                node.send(other, "unwanted", tensor()),
                node.recv_into(other, "unsent", tensor()),
                node.export(tensor()).unwrap(),
                node.pair(other, "unwritten", tensor()).unwrap(),
            );
            clock::mark(&ending);
            if drops_everything {
                drop((pending, group));
            }
            process::exit(Job::FINISHED);
        });
    }
}
