//! Trains the `digits` example in four processes, on this machine or on two emulated RDMA hosts.

mod chaos;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lexopt::prelude::*;
use serde::{Deserialize, Serialize};

pub use self::chaos::in_chaos;
use crate::cargo;
use crate::device::Counters;
use crate::process::{self, Output, Process};
use crate::soft_roce::{self, Guests};

/// The command with which xtask starts one guest's ranks.
pub const GUEST_COMMAND: &str = "guest-demo";

const RANKS: usize = 4;
const HOSTS: usize = 2;
const LIMIT: Duration = Duration::from_secs(600);

/// Runs `cargo xtask demo`.
pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let mut run: fn() -> Result<String> = on_this_machine;
    while let Some(arg) = args.next()? {
        match arg {
            Long("soft-roce") => run = on_soft_roce,
            Long("chaos") => run = in_chaos,
            other => return Err(other.unexpected().into()),
        }
    }
    println!("{}", run()?);
    Ok(())
}

/// Starts the ranks with `tensorverbs launch`. The example checks its own results.
pub fn on_this_machine() -> Result<String> {
    let [launcher, example] = build("digits")?;
    let mut launch = Command::new(launcher);
    launch.args(["launch", "--ranks", &RANKS.to_string(), "--"]);
    launch.arg(example);
    Process::spawn("the demo", launch, Output::Inherited)?.wait(LIMIT)?;
    Ok(format!("{RANKS} ranks succeeded"))
}

/// Has torchrun restart the ranks after one is killed, and compares the weights with those of a run
/// that nothing disturbed.
pub fn killed_under_torchrun(torchrun: &Path) -> Result<String> {
    const FIRST_EPOCH: &str = "epoch  1/";
    // In its first life, rank 0 is killed as soon as it reports the third epoch. torchrun would
    // take `$$` for an escape.
    const RANK_SCRIPT: &str = r#"
        [ "$TORCHELASTIC_RESTART_COUNT$RANK" = 00 ] || exec "$0" "$1"
        bash -c 'echo $BASHPID; exec "$0" "$1"' "$0" "$1" |
            { read -r id; while read -r line; do case $line in "epoch  3/"*) kill -9 "$id";; esac; done; }
        exit 1"#;
    let [launcher, example] = build("digits")?;
    let (folder, key, ranks) = (tempfile::tempdir()?, random_key()?, RANKS.to_string());
    let run = |mut command: Command| {
        let output = process::read(
            command
                .env("TENSORVERBS_KEY", &key)
                .env("TENSORVERBS_TIMEOUT", "60"),
        )?;
        let hash = output.lines().find_map(|line| {
            Some(
                line.split_once("(hash ")?
                    .1
                    .trim_end_matches(')')
                    .to_owned(),
            )
        });
        anyhow::Ok((hash.context("the demo printed no hash")?, output))
    };
    let mut plain = Command::new(launcher);
    plain
        .args(["launch", "--ranks", &ranks, "--"])
        .arg(&example);
    let (expected, _) = run(plain)?;

    let mut torchrun = Command::new(torchrun);
    torchrun.args([
        "--standalone",
        "--local-addr=127.0.0.1",
        "--max-restarts=1",
        "--no-python",
    ]);
    torchrun
        .args(["--nproc-per-node", &ranks, "sh", "-c", RANK_SCRIPT])
        .arg(&example)
        .arg(folder.path());
    let (actual, output) = run(torchrun)?;
    let epochs = output.matches("epoch ").count();
    ensure!(!output.contains(FIRST_EPOCH), "the demo started afresh");
    ensure!(epochs > 0, "the demo was over before the kill");
    ensure!(
        actual == expected,
        "the weights have the hash {actual}, not {expected}"
    );
    Ok(format!(
        "the demo resumed for its last {epochs} epochs, and ended with the same weights"
    ))
}

/// Puts two ranks on each guest.
pub fn on_soft_roce() -> Result<String> {
    let [_, example] = build("digits")?;
    run_on_soft_roce(vec![example], RANKS / HOSTS)
}

/// Runs a job on two guests, and requires that packets crossed both guests' devices.
pub fn run_on_soft_roce(command: Vec<PathBuf>, ranks_per_host: usize) -> Result<String> {
    soft_roce::prepare()?;
    let key = random_key()?;
    println!("booting {HOSTS} Soft-RoCE guests");
    let reports = Guests::new(HOSTS, LIMIT).call(
        GUEST_COMMAND,
        &Job {
            command,
            ranks_per_host,
            key,
        },
    )?;
    Ok(format!(
        "{} ranks succeeded; {}",
        HOSTS * ranks_per_host,
        reports.join("; ")
    ))
}

#[derive(Serialize, Deserialize)]
struct Job {
    command: Vec<PathBuf>,
    ranks_per_host: usize,
    key: String,
}

/// Runs this guest's share of the ranks.
pub fn guest_main() -> Result<()> {
    soft_roce::serve(|host, job: Job| {
        let before = Counters::read();
        let ranks = (host - 1) * job.ranks_per_host..host * job.ranks_per_host;
        let mut ranks: Vec<_> = ranks.map(|rank| job.start(rank)).collect::<Result<_>>()?;
        process::wait_for_all(&mut ranks, LIMIT, process::by_exit_status)?;
        let traffic = Counters::read().require_rise_since(&before);
        let on_host = format!("host {host}");
        Ok(format!("{on_host}: {}", traffic.context(on_host.clone())?))
    })
}

impl Job {
    fn start(&self, rank: usize) -> Result<Process> {
        let mut command = Command::new(&self.command[0]);
        command
            .args(&self.command[1..])
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", (HOSTS * self.ranks_per_host).to_string())
            .env("MASTER_ADDR", soft_roce::FIRST_ADDRESS)
            .env("MASTER_PORT", "29500")
            .env("TENSORVERBS_KEY", &self.key)
            .env("TENSORVERBS_LINK", "rdma")
            // Two ranks may share one emulated core.
            .env("TENSORVERBS_TIMEOUT", "300")
            .env("TENSORVERBS_PEER_TIMEOUT", "120");
        let name = format!("rank {rank}");
        let prefix = format!("[{name}] ");
        Process::spawn(name, command, Output::Echoed(prefix))
    }
}

/// Builds the command line and the examples together, so that all demos share one build.
fn build(example: &str) -> Result<[PathBuf; 2]> {
    let built = cargo::build(&mut cargo::command(
        "build --release --package tensorverbs --bin tensorverbs --example digits --example elastic_digits",
    ))?;
    let path_of = |name: &str| {
        let executable = built.iter().find(|executable| executable.name == name);
        let path = executable.map(|executable| executable.path.clone());
        path.with_context(|| format!("Cargo did not build {name}"))
    };
    Ok([path_of("tensorverbs")?, path_of(example)?])
}

fn random_key() -> Result<String> {
    let mut bytes = [0; 32];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes.map(|byte| format!("{byte:02x}")).concat())
}
