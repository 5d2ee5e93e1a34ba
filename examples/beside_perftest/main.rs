//! The bandwidth of one-sided reads and writes between two hosts, beside perftest's.
//!
//! `cargo xtask bench rdma` runs it. By hand, name one device in `TENSORVERBS_NICS`, and start it
//! as the two ranks of a job. Rank 0 lends memory and is perftest's server. Rank 1 measures, and
//! fails if the target is missed.

mod one_sided;
mod perftest;

use std::env;

use anyhow::{Context, Result, ensure};
use tensorverbs::{Group, GroupBuilder, Link};

use self::perftest::Perftest;

const MIB: usize = 1 << 20;
/// The largest is the most that one of perftest's requests can move on Soft-RoCE.
const SIZES: [usize; 3] = [64 << 10, MIB, 8 * MIB];
/// The share of perftest's bandwidth to reach, from 1 MiB up.
const TARGET: f64 = 0.9;
const USAGE: &str = "usage: beside_perftest [MIB_IN_A_RUN [ROUNDS]]";

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

/// `count` operations of `bytes` each.
#[derive(Clone, Copy)]
struct Run {
    direction: Direction,
    bytes: usize,
    count: usize,
}

impl Run {
    fn name(self) -> &'static str {
        match self.direction {
            Direction::Read => "read",
            Direction::Write => "write",
        }
    }
}

fn main() -> Result<()> {
    let mut args = env::args().skip(1);
    let mut number = |default| match args.next() {
        Some(text) => text.parse().ok().filter(|&it| it > 0).context(USAGE),
        None => Ok(default),
    };
    let (mib_in_a_run, rounds): (usize, usize) = (number(8192)?, number(3)?);

    let perftest = Perftest::from_env()?;
    let group = GroupBuilder::from_env()?.link(Link::Rdma).join()?;
    ensure!(group.size() == 2, "the job must have two ranks");

    let mut rows = Vec::new();
    for direction in [Direction::Read, Direction::Write] {
        for bytes in SIZES {
            let count = (mib_in_a_run.saturating_mul(MIB) / bytes).max(perftest::FEWEST_OPERATIONS);
            let run = Run {
                direction,
                bytes,
                count,
            };
            rows.extend(compare(&group, &perftest, run, rounds)?.map(|rates| (run, rates)));
        }
    }
    group.barrier()?;
    if group.rank() == 1 {
        judge(&rows)
    } else {
        Ok(())
    }
}

/// On rank 1, our median bytes a second and perftest's. The two take turns at going first.
fn compare(
    group: &Group,
    perftest: &Perftest,
    run: Run,
    rounds: usize,
) -> Result<Option<[f64; 2]>> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        for turn in round..round + 2 {
            match turn % 2 {
                0 => ours.extend(one_sided::measure(group, run, round)?),
                _ => theirs.extend(perftest.measure(group, run)?),
            }
        }
    }
    if group.rank() == 1 {
        let in_mb = |rates: &[f64]| Vec::from_iter(rates.iter().map(|rate| rate / 1e6));
        let (name, bytes, ours, theirs) = (run.name(), run.bytes, in_mb(&ours), in_mb(&theirs));
        eprintln!("{name} {bytes}: ours {ours:.1?}, perftest's {theirs:.1?} MB/s");
    }
    Ok(median(ours).zip(median(theirs)).map(Into::into))
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

fn judge(rows: &[(Run, [f64; 2])]) -> Result<()> {
    println!("| Gb/s | KiB | tensorverbs | perftest | ratio |\n|---|--:|--:|--:|--:|");
    let mut misses = 0;
    for &(run, rates) in rows {
        let [ours, theirs] = rates.map(|rate| rate * 8e-9);
        let (name, kib, ratio) = (run.name(), run.bytes >> 10, ours / theirs);
        println!("| {name} | {kib} | {ours:.3} | {theirs:.3} | {ratio:.2} |");
        misses += usize::from(run.bytes >= MIB && ratio < TARGET);
    }
    ensure!(
        misses == 0,
        "from 1 MiB up, {misses} ratios are under {TARGET}"
    );
    Ok(())
}
