//! Kills ranks of the `elastic_digits` example while it trains. The launcher starts them again.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::{LIMIT, RANKS, build, random_key};
use crate::process::{Output, Process};

/// The ranks to kill, each once the job is whole again.
const VICTIMS: [usize; 6] = [0, 2, 3, 0, 1, 0];

/// The rank and the process in a line such as "step 7: process 123 is rank 0 of 4", of a whole job.
fn member_in(line: &str) -> Option<(usize, Pid)> {
    let (process, place) = line.split_once(": process ")?.1.split_once(" is rank ")?;
    let rank = place.strip_suffix(&format!(" of {RANKS}"))?;
    Some((rank.parse().ok()?, Pid::from_raw(process.parse().ok()?)?))
}

/// The example checks its own results.
pub fn in_chaos() -> Result<String> {
    let [launcher, example] = build("elastic_digits")?;
    let mut launch = Command::new(launcher);
    launch.args(["launch", "--ranks", &RANKS.to_string()]);
    launch.args(["--restarts", &VICTIMS.len().to_string(), "--"]);
    launch.arg(example).env("TENSORVERBS_KEY", random_key()?);
    let mut job = Process::spawn("the demo", launch, Output::Echoed(String::new()))?;
    for victim in VICTIMS {
        let mut processes = [None; RANKS];
        while processes.contains(&None) {
            let line = job.next_line(LIMIT).context("the demo ended too soon")?;
            if let Some((rank, process)) = member_in(&line) {
                processes[rank] = Some(process);
            }
        }
        println!("killing rank {victim}");
        processes[victim].map_or(Ok(()), |it| kill_process(it, Signal::KILL))?;
    }
    job.wait(LIMIT)?;
    let lines = job.finish();
    let results = Vec::from_iter(
        lines
            .iter()
            .filter_map(|it| Some(it.split_once("] after ")?.1)),
    );
    ensure!(results.len() == RANKS, "{} ranks finished", results.len());
    Ok(format!(
        "with {} ranks killed, and after {}",
        VICTIMS.len(),
        results[0]
    ))
}
