//! What a rank costs in a job of many processes on this host.

use std::fs;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use tensorverbs::{Group, ReduceOp};

use crate::{LINKS, job, median};

pub const RANK: &str = "one-of-ranks";
const ELEMENTS: usize = 1 << 20;
const RUNS: usize = 5;

pub fn table(counts: &[usize]) -> Result<()> {
    println!("\nRanks: after the join → after all-reduces of 4 MiB, on the rank with the most\n");
    println!(
        "| link | ranks | join, ms | first all-reduce, ms | later ones, ms | connections \
         | descriptors | threads | MiB beside the tensor |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    for link in LINKS {
        (counts.iter()).try_for_each(|&count| job::run(RANK, count, link))?;
    }
    Ok(())
}

pub fn rank() -> Result<()> {
    let started = wall_clock()?;
    let group = tensorverbs::join_from_env()?;
    // The time runs from when the last process started until the last one had joined.
    let [started, joined] = most(&group, [started, wall_clock()?])?;
    let before = most(&group, holdings(&group, 0)?)?;

    let size = group.size();
    let mut tensor = group.transport().zeros::<f32>([ELEMENTS])?;
    let mut times = Vec::new();
    for run in 0..=RUNS {
        let value = |rank: usize, index: usize| ((index + run) % 251 + rank) as f32;
        for (index, element) in tensor.as_mut_slice()?.iter_mut().enumerate() {
            *element = value(group.rank(), index);
        }
        group.barrier()?;
        let start = Instant::now();
        tensor = group.all_reduce_tensor(tensor, ReduceOp::Sum)?;
        times.extend(most(&group, [start.elapsed().as_secs_f64() * 1e3])?);
        let sum = |index| value(0, index) * size as f32 + (size * (size - 1) / 2) as f32;
        let expected = (0..ELEMENTS).map(sum);
        let is_right = tensor.as_slice::<f32>()?.iter().copied().eq(expected);
        ensure!(is_right, "the sum is wrong");
    }
    group.barrier()?;
    let after = most(&group, holdings(&group, tensor.byte_len())?)?;

    let (_, link) = group.links().next().context("it takes two ranks")?;
    let (join, first) = ((joined - started) * 1e3, times.remove(0));
    let change = |(before, after): (&f64, f64)| format!(" {before:.0} → {after:.0} |");
    println!(
        "| {link} | {size} | {join:.0} | {first:.1} | {:.1} |{}",
        median(times),
        String::from_iter(before.iter().zip(after).map(change)),
    );
    Ok(group.barrier()?)
}

fn wall_clock() -> Result<f64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64())
}

fn most<const N: usize>(group: &Group, mut values: [f64; N]) -> Result<[f64; N]> {
    group.all_reduce(&mut values, ReduceOp::Max)?;
    Ok(values)
}

/// Connections, descriptors, threads and MiB. Shared pages are divided among those who map them.
fn holdings(group: &Group, tensor_bytes: usize) -> Result<[f64; 4]> {
    let entries = |folder| fs::read_dir(folder).map(Iterator::count);
    let rollup = fs::read_to_string("/proc/self/smaps_rollup")?;
    let kib = rollup.lines().find_map(|line| line.strip_prefix("Pss:"));
    let kib = kib.context("there is no Pss")?.trim_end_matches("kB");
    Ok([
        group.links().count() as f64,
        // One of them is the folder itself.
        (entries("/proc/self/fd")? - 1) as f64,
        entries("/proc/self/task")? as f64,
        (kib.trim().parse::<f64>()? - tensor_bytes as f64 / 1024.0) / 1024.0,
    ])
}
