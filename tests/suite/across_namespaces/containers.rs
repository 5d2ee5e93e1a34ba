//! Ranks in containers that hide or withhold what a host has.

use std::fs;

use tensorverbs::{GroupBuilder, Link};

use crate::sandboxes::{assert_works, reason};
use crate::shortages::assert_survives;
use crate::support::two_hosts::with_two_hosts;
use crate::support::{Job, SharedFolder, assert_mentions};

const HIDE_SYSTEM_FOLDERS: &str =
    "for folder in /sys /dev /proc; do mount -n -t tmpfs -o ro none $folder; done";

/// Starts these ranks as process 1 of containers of their own, which `script` has prepared.
fn contained(job: Job, ranks: &[usize], script: &str) -> Job {
    let unshare = "unshare --map-root-user --mount --pid --ipc --uts --kill-child sh -ec";
    let script = format!(r#"{script}; exec "$@""#);
    let words = Vec::from_iter(unshare.split(' ').chain([&script, "sh"]));
    (ranks.iter()).fold(job, |job, &rank| job.under(rank, &words))
}

fn auto() -> Job {
    Job::new(Link::Shm, 2).env("TENSORVERBS_LINK", "auto")
}

#[test]
#[ignore = "needs user namespaces"]
fn bare_containers_on_one_network_share_memory() {
    let job = auto().env("HOME", "/nowhere").env("TMPDIR", "/nowhere");
    contained(job, &[0, 1], HIDE_SYSTEM_FOLDERS).run_unjoined(|_| {
        assert_eq!(std::process::id(), 1);
        for folder in ["/sys", "/dev", "/proc"] {
            assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
        }
        assert_works(&tensorverbs::join_from_env().unwrap(), Link::Shm);
    });
}

/// The leader of such a process's session has no number in its namespace.
#[test]
#[ignore = "needs user namespaces"]
fn a_container_may_be_a_task_of_srun_with_a_terminal() {
    let slurm = "export SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_PROCID=$RANK SLURM_NTASKS=2 \
        SLURM_PTY_PORT=1 SLURM_TASK_PID=7";
    contained(auto(), &[0, 1], slurm).run(|group| group.barrier().unwrap());
}

#[test]
#[ignore = "needs user namespaces"]
fn a_bare_container_works_with_a_rank_outside() {
    contained(auto(), &[1], HIDE_SYSTEM_FOLDERS).run_unjoined(|_| {
        let group = tensorverbs::join_from_env().unwrap();
        assert_mentions(reason(&group), &["not shm"]);
        assert_works(&group, Link::Tcp);
    });
}

#[test]
#[ignore = "needs iproute2 and user namespaces"]
fn containers_with_networks_of_their_own_take_tcp_and_say_why() {
    with_two_hosts(|| {
        let job = auto().env("MASTER_ADDR", "192.0.2.1");
        contained(job.in_namespaces(&["1", "2"]), &[0, 1], "true").run_unjoined(|_| {
            let group = tensorverbs::join_from_env().unwrap();
            assert_mentions(reason(&group), &["not shm", "Unix socket"]);
            assert_works(&group, Link::Tcp);
            let named = GroupBuilder::from_env().unwrap().link(Link::Shm);
            assert_mentions(named.join().unwrap_err(), &["no link", "Unix socket"]);
        });
    });
}

#[test]
#[ignore = "needs user namespaces"]
fn a_read_only_home_serves_if_it_has_a_key_and_is_named_if_not() {
    const HOME: &str = r#"export HOME="$SUITE_FOLDER""#;
    const READ_ONLY: &str = r#"mount --bind "$HOME" "$HOME"; mount -o remount,bind,ro "$HOME""#;
    let home = SharedFolder::new();
    let job = |script: &str| {
        let keyless = auto().env("TENSORVERBS_KEY", "").env("XDG_CONFIG_HOME", "");
        contained(
            keyless.sharing(&home),
            &[0, 1],
            &format!("{HOME}; {script}"),
        )
    };
    for script in [READ_ONLY, &format!("{READ_ONLY}; HOME=$HOME/missing")] {
        job(script).run_unjoined(|_| {
            let error = tensorverbs::join_from_env().unwrap_err();
            assert_mentions(error, &["Read-only file system", "set TENSORVERBS_KEY"]);
        });
    }
    for script in ["true", READ_ONLY] {
        job(script).run(|group| group.barrier().unwrap());
    }
}

#[test]
#[ignore = "needs user namespaces"]
fn a_control_groups_memory_limit_is_an_error_and_not_a_kill() {
    // Only the files are there, so nothing enforces the limit.
    const SCRIPT: &str = "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory
        echo 0 | tee /sys/fs/cgroup/memory.swap.max > /sys/fs/cgroup/memory/memory.memsw.limit_in_bytes";
    contained(auto(), &[1], SCRIPT).run_unjoined(|_| {
        let join = || tensorverbs::join_from_env().unwrap();
        assert_survives(join, &["memory limit of the container"], |_, room| {
            for file in ["memory.max", "memory/memory.limit_in_bytes"] {
                let limit = room.map_or("max".into(), |bytes| bytes.to_string());
                fs::write(format!("/sys/fs/cgroup/{file}"), limit).unwrap();
            }
        });
    });
}
