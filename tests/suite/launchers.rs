//! Finding rank 0 with no `MASTER_PORT` of its own: through a launcher, or through a store.

mod nested;
mod real;
mod shell;
mod slurm;

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

use tensorverbs::gradient_sync::Store;
use tensorverbs::{Config, Group, GroupBuilder, Node, ReduceOp, Secret};

use crate::support::{assert_mentions, reserve_port};

const PROGRAM: &str = env!("CARGO_BIN_EXE_tensorverbs");
const BENCH: [&str; 5] = ["bench", "allreduce", "--bytes=64KiB", "--runs=3", "--csv"];
const ROW: &str = "tensorverbs-shm-pool,allreduce,65536,";

/// Runs ranks 1 and 0, each with these variables and with its rank under `rank_name`.
fn run_two(rank_name: &str, variables: &[(&str, &str)]) -> [Output; 2] {
    let start = |rank| {
        let mut command = Command::new(PROGRAM);
        command
            .args(BENCH)
            .env_clear()
            .env("TENSORVERBS_KEY", "launchers")
            .env("TENSORVERBS_TIMEOUT", "60");
        command.env(rank_name, rank).envs(variables.iter().copied());
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    ["1", "0"]
        .map(start)
        .map(|rank| rank.wait_with_output().unwrap())
}

#[track_caller]
fn assert_one_row(outputs: &[Output]) {
    assert!(
        outputs.iter().all(|output| output.status.success()),
        "{outputs:?}"
    );
    let rows = outputs
        .iter()
        .map(|output| String::from_utf8_lossy(&output.stdout).matches(ROW).count());
    assert_eq!(rows.sum::<usize>(), 1, "{outputs:?}");
}

#[test]
fn slurms_and_kubernetes_variables_are_enough() {
    let job = std::process::id().to_string();
    // An address of its own keeps the port, which Slurm's numbers fix, clear of other listeners.
    assert_one_row(&run_two(
        "SLURM_PROCID",
        &[
            ("SLURM_NTASKS", "2"),
            ("SLURM_JOB_ID", &job),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_STEP_NODELIST", "127.0.0.[23-24]"),
        ],
    ));
    let (_reservation, master) = reserve_port(Ipv4Addr::LOCALHOST.into());
    assert_one_row(&run_two(
        "JOB_COMPLETION_INDEX",
        &[
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "localhost"),
            ("MASTER_PORT", &master.port().to_string()),
        ],
    ));
    let [output, _] = run_two("RANK", &[("WORLD_SIZE", "2")]);
    assert_mentions(
        String::from_utf8_lossy(&output.stderr),
        &["MASTER_ADDR is not set"],
    );
}

#[test]
fn mpiruns_hosts_meet_through_a_shared_home_or_are_told_what_to_set() {
    let home = tempfile::tempdir().unwrap();
    let run = |home: &str, timeout| {
        let mpirun = [
            ("OMPI_COMM_WORLD_SIZE", "2"),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", "1"),
            ("PMIX_NAMESPACE", "prterun-head-7@1"),
        ];
        let own = [
            ("HOME", home),
            ("TENSORVERBS_BIND", "127.0.0.1"),
            ("TENSORVERBS_TIMEOUT", timeout),
        ];
        run_two("OMPI_COMM_WORLD_RANK", &[mpirun, own].concat())
    };
    assert_one_row(&run(home.path().to_str().unwrap(), "60"));
    assert_eq!(
        home.path()
            .join(".cache/tensorverbs")
            .read_dir()
            .unwrap()
            .count(),
        0
    );
    for output in run("/dev/null", "1") {
        assert_mentions(
            String::from_utf8_lossy(&output.stderr),
            &[
                "/dev/null/.cache/tensorverbs",
                "MASTER_ADDR and MASTER_PORT",
            ],
        );
    }
}

#[derive(Clone, Default)]
struct SharedMap(Arc<Mutex<HashMap<String, Vec<u8>>>>);

impl Store for SharedMap {
    /// It forgets nothing, so each join starts with the last one's address in it.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        if !value.is_empty() {
            self.0.lock().unwrap().insert(key.into(), value.into());
        }
        Ok(())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

fn through(store: &SharedMap, rank: usize) -> GroupBuilder {
    let node = Node::builder(Config::new(Secret::new("a store"))).bind([127, 0, 0, 22].into());
    Group::builder(rank, 3).node(node).store(store.clone())
}

#[test]
fn a_callers_store_serves_join_after_join() {
    let store = SharedMap::default();
    let error = through(&store, 1)
        .timeout(Duration::from_millis(100))
        .join()
        .unwrap_err();
    assert_mentions(error, &["rank 0 did not answer", "posted no address"]);
    let member = |rank: usize| {
        for round in 1..4 {
            thread::sleep(Duration::from_millis(if rank == 0 { 50 } else { 0 }));
            let (group, mut sum) = (
                through(&store, rank).join().unwrap(),
                [round * (rank as u32 + 1)],
            );
            group.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
            assert_eq!(sum, [6 * round]);
        }
    };
    thread::scope(|scope| (0..3).for_each(|rank| drop(scope.spawn(move || member(rank)))));
}

#[test]
fn through_a_store_each_rank_needs_only_one_port() {
    let (store, ip) = (SharedMap::default(), Ipv4Addr::new(127, 0, 0, 22));
    let member = |rank| {
        let (_reservation, own) = reserve_port(ip.into());
        let node = Node::builder(Config::new(Secret::new("a store"))).listen(own);
        let builder = through(&store, rank).node(node);
        let group = builder.timeout(Duration::from_secs(60)).join().unwrap();
        assert_eq!(group.transport().peer().address(), Some(own));
    };
    thread::scope(|scope| (0..3).for_each(|rank| drop(scope.spawn(move || member(rank)))));
}
