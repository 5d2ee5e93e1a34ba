//! `cargo xtask fuzz`: runs the fuzzers in `xtask/fuzz`, one after the other.
//!
//! A panic, a leak, a control character in an error, or an allocation of 16 MiB is a fault.
//! `cargo test --lib fuzz` gives the same drivers seeded inputs, with no nightly toolchain.
//!
//! RDMA runs on the simulated NIC, and the GPU is a stand-in that opens no peer's memory. Nothing
//! fuzzes rdma_cm's events, or the RDMA set-up's list of ports, which `postcard` reads.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use lexopt::prelude::*;

use crate::cargo;
use crate::packages::{self, Unavailable};
use crate::process::{self, Output, Process};

const TARGETS: [&str; 5] = [
    "frames",
    "messages",
    "collectives",
    "addresses",
    "manifests",
];
/// Beyond its minutes, for a fuzzer to start and to report.
const SLACK: Duration = Duration::from_secs(600);
/// Inputs are short, so an allocation of this many MiB follows from a length that one has claimed.
const LARGEST_ALLOCATION: usize = 16;

pub fn main(mut args: lexopt::Parser) -> Result<()> {
    let (mut minutes, mut targets) = (10u32, Vec::new());
    while let Some(arg) = args.next()? {
        match arg {
            Long("minutes") => minutes = args.value()?.parse::<std::num::NonZero<_>>()?.get(),
            Value(name) => targets.push(name.parse_with(target_named)?),
            other => return Err(other.unexpected().into()),
        }
    }
    if targets.is_empty() {
        targets.extend(TARGETS);
    }
    packages::require(&[packages::CXX])?;
    let remedy = "run `rustup toolchain install nightly` and `cargo install --locked cargo-fuzz`";
    process::read(cargo_fuzz().arg("--version")).context(Unavailable(remedy.into()))?;
    // The versions that everything else is tested with.
    let root = cargo::workspace_root();
    fs::copy(root.join("Cargo.lock"), root.join("xtask/fuzz/Cargo.lock"))?;

    let time = Duration::from_secs(60 * u64::from(minutes));
    let summaries = targets.iter().map(|target| fuzz(target, time));
    println!("{}", summaries.collect::<Result<Vec<_>>>()?.join("\n"));
    Ok(())
}

fn target_named(name: &str) -> Result<&'static str, String> {
    let known = TARGETS.into_iter().find(|target| *target == name);
    known.ok_or_else(|| format!("the targets are {}", TARGETS.join(", ")))
}

/// Through rustup, since the Cargo that runs xtask is a stable one.
fn cargo_fuzz() -> Command {
    let mut command = Command::new("rustup");
    command
        .args(["run", "nightly", "cargo", "fuzz"])
        .current_dir(cargo::workspace_root());
    command
}

fn fuzz(target: &str, time: Duration) -> Result<String> {
    let on_target = |action: &str| {
        let mut command = cargo_fuzz();
        command.args([
            action,
            "--fuzz-dir=xtask/fuzz",
            "--codegen-units",
            "16",
            target,
        ]);
        command
    };
    process::run(&mut on_target("build"))?;
    println!("fuzzing {target} for {time:?}");
    let mut run = on_target("run");
    // A run reaches thousands of edges, and weighing them for rarity would take longer than it does.
    run.args([
        "--",
        "-entropic=0",
        "-len_control=0",
        "-max_len=1024",
        "-timeout=30",
    ])
    // Leaks are looked for at the exit. A look after each run races with the libraries' threads.
    .arg("-detect_leaks=0")
    .arg(format!("-malloc_limit_mb={LARGEST_ALLOCATION}"))
    .arg(format!("-max_total_time={}", time.as_secs()));
    let mut fuzzer = Process::spawn(format!("the fuzzer {target}"), run, Output::Kept)?;
    let verdict = fuzzer.wait(time + SLACK);
    let lines = fuzzer.finish();
    if verdict.is_err() {
        let report = lines
            .iter()
            .rposition(|line| line.starts_with('#') && line.contains("cov:"));
        eprintln!("{}", lines[report.unwrap_or(0)..].join("\n"));
    }
    verdict?;
    let (runs, edges) = (lines.iter().find_map(|line| totals(line)))
        .with_context(|| format!("the fuzzer {target} did not say what it ran"))?;
    Ok(format!("{target}: {runs} runs, {edges} edges, no fault"))
}

/// The runs and the edges covered, from libFuzzer's last line of progress.
fn totals(line: &str) -> Option<(&str, &str)> {
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [runs, "DONE", "cov:", edges, ..] => Some((runs.strip_prefix('#')?, edges)),
        _ => None,
    }
}
